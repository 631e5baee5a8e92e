"""Which data files Python code reads, and the stamps that tell whether a file has changed.

An audit hook sees `open`, `os.open`, `sqlite3.connect` and the listing of folders, whichever
library calls them. It does not see what compiled code opens by itself, as `cv2.imread` does.
"""

import functools
import gc
import os
import re
import sys
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter
from stat import S_ISDIR, S_ISREG
from types import FrameType
from typing import Any, NamedTuple, Self

from feedline.common import audit

FOLDER = -1
"""The size in a folder's stamp."""

_STAMPS_AT_ONCE, _SLOW_STAMP_SECONDS, _THREADS = 256, 100e-6, 16
_PATHS_FOR_ARROW, _PATHS_OF_A_THREAD = 200_000, 4096
_SYSTEM = ("/proc/", "/sys/", "/etc/", "/usr/lib/", "/usr/share/fonts/", "/usr/share/zoneinfo/")
_NO_DATA = re.compile(
    r"^/dev/(?!shm/)|/(?:(?:site|dist)-packages|__pycache__|feedline-\d+|[^/]+\.(?:egg|dist)-info)/"
)
# These modules open the files of other modules, and list the folders that may hold some.
_IMPORTING = ("importlib", "_frozen_importlib", "zipimport", "pkgutil", "linecache", "tokenize")
_WITH_DIR_FD = ("os.remove", "os.mkdir", "os.rename", "os.link", "os.symlink")
_WRITING = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
_SIZE_AND_TIME = attrgetter("size", "mtime_ns")
_stat = os.stat  # `fl.cached` wraps that name while it computes a row.


class Stamp(NamedTuple):
    """A file's size and time. A folder's time changes when an entry is added or removed."""

    size: int
    mtime_ns: int


def stamp_of(path: str | os.PathLike[str]) -> Stamp | None:
    """Return the stamp of a regular file or a folder, or None if the path is neither."""
    try:
        status = _stat(path)
    except (OSError, ValueError):
        return None
    if S_ISREG(status.st_mode):
        return tuple.__new__(Stamp, (status.st_size, status.st_mtime_ns))
    return Stamp(FOLDER, status.st_mtime_ns) if S_ISDIR(status.st_mode) else None


@contextmanager
def collector_paused() -> Iterator[None]:
    """The garbage collector would visit each of a million new stamps several times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def stamps_of(paths: Sequence[str]) -> list[Stamp | None]:
    """Return the stamp of each path. Where each call waits, as on NFS, threads make them."""

    def some(start: int) -> list[Stamp | None]:
        return list(map(stamp_of, paths[start : start + _STAMPS_AT_ONCE]))

    if len(paths) <= _STAMPS_AT_ONCE:
        return some(0)
    if len(paths) >= _PATHS_FOR_ARROW:
        return _stamps_from_arrow(paths)
    stamps: list[Stamp | None] = []
    starts, slow_in_a_row = iter(range(0, len(paths), _STAMPS_AT_ONCE)), 0
    with collector_paused():
        for start in starts:
            began = time.perf_counter()
            stamps += some(start)
            is_slow = time.perf_counter() - began > _SLOW_STAMP_SECONDS * _STAMPS_AT_ONCE
            if (slow_in_a_row := slow_in_a_row + 1 if is_slow else 0) == 3:
                with ThreadPoolExecutor(_THREADS) as threads:
                    stamps += chain.from_iterable(threads.map(some, starts))
    return stamps


@collector_paused()
def _stamps_from_arrow(paths: Sequence[str]) -> list[Stamp | None]:
    """Arrow makes many `stat` calls without the GIL, so threads use all cores, on any disk."""
    from pyarrow import ArrowException
    from pyarrow.fs import LocalFileSystem

    def some(start: int) -> list[Stamp | None]:
        part = paths[start : start + _PATHS_OF_A_THREAD]
        try:
            stamps = list(map(_SIZE_AND_TIME, LocalFileSystem().get_file_info(part)))
        except (ArrowException, OSError, ValueError):  # One of them may not be looked up.
            return list(map(stamp_of, part))
        return [
            stamp_of(path) if None in stamp else tuple.__new__(Stamp, stamp)
            for path, stamp in zip(part, stamps, strict=True)
        ]

    with ThreadPoolExecutor(_THREADS) as threads:
        parts = threads.map(some, range(0, len(paths), _PATHS_OF_A_THREAD))
        return list(chain.from_iterable(parts))


class Reads:
    """Records the data files that this thread opens, or any thread, while it is entered.

    Recorders may be nested, and each sees everything. One may be entered again, and then adds to
    what it has. Paths are absolute. Modules, installed libraries, the system's files and
    feedline's own caches are left out.

    >>> with Reads() as reads:
    ...     sys.audit("open", "a.jpg", "r", os.O_RDONLY)  # As `open` does.
    >>> list(reads.files) == [absolute("a.jpg")]
    True
    """

    def __init__(self, *, all_threads: bool = False) -> None:
        self.files: dict[str, Stamp | None] = {}
        """The files opened for reading, each with its stamp from before the first time.

        That is None if there was no such file.
        """
        self.written: set[str] = set()
        """What was opened for writing, created, renamed or removed. It may be in `files` too."""
        self._all_threads = all_threads

    def __enter__(self) -> Self:
        _listen()
        self._thread = None if self._all_threads else threading.get_ident()
        _active.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _active.remove(self)

    def on_read(self, path: str) -> None:
        if path not in self.files:
            self.files[path] = stamp_of(path)

    def on_reuse(self, path: str, stamp: Stamp) -> None:
        """A cache has served something that was made from this file, without opening it."""

    def on_name(self, texts: Sequence[str]) -> None:
        """A dataset that is about to be read holds these texts, some of which may be paths."""

    def on_list(self, path: str) -> None:
        """Called for a folder that is listed."""

    def on_write(self, path: str) -> None:
        self.written.add(path)

    def on_replace(self, path: str) -> None:
        """Called as well if nothing of the file's content will be left."""

    def on_move(self, path: str) -> None:
        """Called first if the file is renamed, and so passes its content on."""

    def on_update(self, path: str) -> None:
        """Called as well if the file may be written and keeps its content, as in appending."""


def reused(path: str, stamp: Stamp | None) -> None:
    """Tell the recorders that a cached result comes from this file."""
    if stamp and stamp.size != FOLDER:
        for recorder in _active:
            recorder.on_reuse(path, stamp)


def named(texts: Sequence[str]) -> None:
    """Tell the recorders of the texts in a dataset."""
    for recorder in _active:
        recorder.on_name(texts)


def leave_out(folder: str | os.PathLike[str]) -> None:
    """Have this process take a file, or all in a folder, for feedline's own and not for data."""
    global _left_out
    if (prefix := f"{absolute(os.fspath(folder))}/") not in _left_out:
        _left_out = (*_left_out, prefix)


@contextmanager
def unrecorded() -> Iterator[None]:
    """Hide from all recorders what this thread opens, because that is no input of the user's."""
    outer, _this_thread.is_hidden = _this_thread.is_hidden, True
    try:
        yield
    finally:
        _this_thread.is_hidden = outer


def is_data(path: str) -> bool:
    """Whether an absolute path may be the user's data, and is not the system's or a library's."""
    path += "/"
    return not (path.startswith(_left_out) or _NO_DATA.search(path))


def data_path(name: Any, caller: FrameType) -> str | None:
    """Return the absolute path that a call names, if recorders would count it as the user's."""
    if _this_thread.is_hidden or str(caller.f_globals.get("__name__")).startswith(_IMPORTING):
        return None
    try:
        path = absolute(str.__str__(os.fsdecode(name)))
    except (OSError, TypeError):  # It is a descriptor, or the call itself reports it.
        return None
    return path if is_data(path) and "\0" not in path else None


def absolute(path: str) -> str:
    is_normal = path.startswith("/") and not ("/." in path or "//" in path or path.endswith("/"))
    return path if is_normal else os.path.abspath(path)  # noqa: PTH100


class _Thread(threading.local):
    is_hidden = False


_this_thread = _Thread()
_active: list[Reads] = []
_left_out = (
    *_SYSTEM,
    *(f"{sysconfig.get_path(name)}/" for name in ("stdlib", "purelib", "platlib")),
    f"{os.path.dirname(os.path.dirname(__file__))}/",  # noqa: PTH120
)


def _opened(path: Any, mode: Any, flags: int) -> list[tuple[str, Any]]:
    if flags & os.O_DIRECTORY:
        return []
    found = [("on_write" if flags & _WRITING else "on_read", path)]
    if flags & (os.O_TRUNC | os.O_EXCL):
        return [*found, ("on_replace", path)]
    return found + [("on_update", path)] * bool(flags & (os.O_WRONLY | os.O_RDWR))


def _replaced(*paths: Any) -> list[tuple[str, Any]]:
    return [(method, path) for path in paths for method in ("on_write", "on_replace")]


_EVENTS: dict[str, Callable[..., list[tuple[str, Any]]]] = {
    "open": _opened,
    "sqlite3.connect": lambda path: [("on_read", path)] * (path not in ("", ":memory:")),
    **dict.fromkeys(["os.listdir", "os.scandir"], lambda path: [("on_list", path or ".")]),
    **dict.fromkeys(["os.remove", "os.truncate"], lambda path, _: _replaced(path)),
    **dict.fromkeys(["os.link", "os.symlink"], lambda _, path, *rest: _replaced(path)),
    "os.mkdir": lambda path, *_: [] if stamp_of(path) else [("on_write", path)],
    "os.rename": lambda old, new, *_: [("on_move", old), *_replaced(old, new)],
}


@functools.cache
def _listen() -> None:
    audit.listen(_EVENTS, _on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if _active and not _this_thread.is_hidden:
        try:
            _record(event, arguments, sys._getframe(2))
        except (OSError, ValueError, TypeError):  # The call itself reports a bad path.
            return


def _record(event: str, arguments: tuple[Any, ...], caller: FrameType) -> None:
    if event in _WITH_DIR_FD and arguments[-1] != -1:
        return  # Its path is relative to a folder that is not known.
    thread = threading.get_ident()
    recorders = [each for each in tuple(_active) if each._thread in (None, thread)]
    if not recorders or str(caller.f_globals.get("__name__")).startswith(_IMPORTING):
        return
    for method, name in _EVENTS[event](*arguments):
        # A subclass of str, such as NumPy's, must not reach those who store the path.
        if not isinstance(name, int) and is_data(path := absolute(str.__str__(os.fsdecode(name)))):
            for recorder in recorders:
                getattr(recorder, method)(path)
