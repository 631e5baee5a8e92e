"""A worker's log of the data files that its trials use, also in their threads and children."""

import fcntl
import inspect
import marshal
import os
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from io import BytesIO
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any, Self

from feedline.common.compiled_io import announce_compiled_io
from feedline.common.named_files import MANY_FILES, find_files, suffix_of
from feedline.common.reads import FOLDER, Reads, Stamp, stamp_of, unrecorded
from feedline.common.usercode import is_installed
from feedline.sweeps.engines.children import for_spawned_children
from feedline.sweeps.events import FileUse

# Libraries keep their settings, their credentials and their compiled code in these.
_HOUSEKEEPING = re.compile(
    r"^(/var)?/run/(?!media/)|/torchinductor_|/ray/session_|/huggingface/(stored_)?token"
    r"|/\.(aws|azure|config|databrickscfg|env|git|gitconfig|kube|netrc|ray|ssh|triton)(/|$)"
    r"|/\.cache/(fontconfig|matplotlib|torch_extensions|wandb)/"
)
_DATABASES = (".db", ".sqlite", ".sqlite3")
_KEY = "feedline_file_log"


class FileLog(Reads):
    """Tells of each file once, and again whenever it is opened with another stamp.

    A child appends its entries to a file without a name, from which the worker takes them.
    """

    def __init__(self, spool: int | None = None) -> None:
        super().__init__(all_threads=True)
        self._worker = os.getpid() if spool is None else None
        if spool is None:
            with tempfile.TemporaryFile() as file:
                spool = os.dup(file.fileno())
            fcntl.fcntl(spool, fcntl.F_SETFL, os.O_APPEND)
            weakref.finalize(self, os.close, spool)
        self._spool, self._taken = spool, 0
        self._entries: list[FileUse] = []
        self._told: set[int] = set()
        self.code: Path | None = None
        """The folder with the worker's copy of the code, which is no data."""
        self.send_now: Callable[[], None] | None = None
        """Called before a write that would look like another's edit if the sweep were killed."""
        self._listed: set[str] = set()
        self._named: list[str] = []
        self._suffixes_read: set[str] = set()

    def __enter__(self) -> Self:
        announce_compiled_io()
        self._sender = os.getpid(), threading.get_ident()
        for_spawned_children()[_KEY] = self
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        for_spawned_children().pop(_KEY, None)
        super().__exit__(*exception)

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_spawned_child, (DupFd(self._spool),)

    def on_read(self, path: str) -> None:
        if (stamp := stamp_of(path)) and stamp.size != FOLDER:
            self.on_reuse(path, stamp)

    def on_reuse(self, path: str, stamp: Stamp) -> None:
        if self._tell_read(path, stamp):
            self._suffixes_read.add(suffix_of(path))

    def _tell_read(self, path: str, stamp: Stamp) -> bool:
        if hash(("wrote", path, None)) in self._told or not self._is_news("read", path, stamp):
            return False
        self._tell(("read", path, tuple(stamp)))
        announce_compiled_io()  # The trial may later overwrite the file.
        if path.endswith(_DATABASES):
            self.on_update(path)
        return True

    def on_name(self, texts: Sequence[str]) -> None:
        """Many wait for the next `take`, when it is known whether Python is seen to read them."""
        if len(texts) > MANY_FILES:
            self._named += texts
        else:
            self._tell_named(texts)

    def _tell_named(self, texts: Sequence[str]) -> None:
        for path, stamp in find_files(texts).items():
            self._tell_read(path, stamp)

    def on_list(self, path: str) -> None:
        if (stamp := stamp_of(path)) and self._is_news("listed", path, stamp):
            self._listed.add(path)
            with unrecorded():
                self._tell(("listed", path, os.listdir(path)))  # noqa: PTH208

    def on_write(self, path: str) -> None:
        if not self._is_news("wrote", path, None):
            return
        if (stamp := stamp_of(path)) and stamp.size == FOLDER:
            return  # `tempfile` passes its folder to `open`.
        self._tell(("wrote", path, None))
        may_count = stamp or path.rpartition("/")[0] in self._listed
        if may_count and self.send_now and self._sender == (os.getpid(), threading.get_ident()):
            self.send_now()

    def on_update(self, path: str) -> None:
        if self._is_news("may write", path, None):
            self._tell(("may write", path, None))

    def _is_news(self, kind: str, path: str, stamp: Stamp | None) -> bool:
        if (key := hash((kind, path, stamp))) in self._told:
            return False
        is_code = self.code and f"{path}/".startswith(f"{self.code}/")
        if is_code or _HOUSEKEEPING.search(path) or (stamp and _is_importing()):
            return False
        self._told.add(key)
        return True

    def _tell(self, entry: FileUse) -> None:
        if os.getpid() == self._worker:
            self._entries.append(entry)
        else:
            os.write(self._spool, marshal.dumps(entry))

    def take(self) -> list[FileUse]:
        """Return the entries since the last call."""
        entries = self._take()
        if self._named:
            texts, self._named = self._named, []
            self._tell_named([text for text in texts if suffix_of(text) not in self._suffixes_read])
            entries += self._take()
        return entries

    def _take(self) -> list[FileUse]:
        entries = self._entries[:]
        del self._entries[: len(entries)]  # Another thread may have added more.
        if size := os.fstat(self._spool).st_size - self._taken:
            stream, whole = BytesIO(os.pread(self._spool, size, self._taken)), 0
            while whole < size:
                try:
                    kind, path, detail = entry = marshal.load(stream)
                except (EOFError, ValueError, TypeError):  # A child is writing it.
                    break
                whole = stream.tell()
                entries.append(entry)
                if kind == "read":
                    self._suffixes_read.add(suffix_of(path))
                if kind != "listed":  # Later children inherit this, and need not tell it again.
                    self._told.add(hash((kind, path, detail)))
            self._taken += whole
        return entries

    def empty_spool(self) -> None:
        """Free what `take` has read, between two jobs."""
        if self._taken:
            os.ftruncate(self._spool, 0)
            self._taken = 0


def _in_spawned_child(spool: Any) -> FileLog:
    return FileLog(spool.detach()).__enter__()


def _is_importing() -> bool:
    """Whether a library is being imported, or a module whose values the identity covers.

    It covers those that the worker imports itself, but not one that a running function imports.
    """
    frame, is_in_module = inspect.currentframe(), False
    while frame and (name := frame.f_globals.get("__name__")) != "feedline.sweeps.engines.worker":
        code = frame.f_code
        if code.co_name == "<module>" and name != "__main__":
            if is_installed(code.co_filename):
                return True
            is_in_module = True
        elif is_in_module and not str(name).startswith(("feedline.", "importlib", "_frozen")):
            is_in_module = is_installed(code.co_filename)
        frame = frame.f_back
    return is_in_module
