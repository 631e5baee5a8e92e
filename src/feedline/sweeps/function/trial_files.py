"""The files that a trial writes, and whether a repeated call reads back what it should.

No checkpoint restores a file. After a kill, one may hold what the lost stretch wrote, or what the
resumed call's set-up did. That is harmless until the trial reads it, so a checkpoint records each
written file's digest, and a resumed call compares it when it first touches that file.
"""

import functools
import hashlib
import inspect
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import IO, Any

import xxhash

from feedline.common.compiled_io import announce_compiled_io
from feedline.common.identity import digest_of
from feedline.common.reads import FOLDER, Reads, Stamp, stamp_of, unrecorded
from feedline.common.usercode import is_installed
from feedline.sweeps.engines.children import for_spawned_children

_STALE, _MISSING = "stale", "missing"
_KEY = "feedline_trial_files"
_MOST_BYTES_TO_HASH, _LONGEST_PATH = 1 << 28, 4096
# What these read back are caches and logs, which never reach a trial's results.
_KEEPERS = (
    *("torch._inductor.", "torch._dynamo.", "triton.", "numba.", "matplotlib.", "filelock."),
    *("huggingface_hub.", "datasets.", "joblib.memory.", "feedline.data.cache.", "ray."),
    *("mlflow.", "wandb.", "tensorboard", "logging.", "lightning.fabric.loggers."),
    *("lightning_fabric.loggers.", "lightning.pytorch.loggers.", "pytorch_lightning.loggers."),
)


class TrialFiles(Reads):
    """Follows one call.

    `is_repeating` says whether an earlier call may have come as far as this one is now, and
    `is_catching_up` whether this one is on its way to the checkpoint.
    """

    def __init__(
        self, is_repeating: Callable[[], bool], is_catching_up: Callable[[], bool]
    ) -> None:
        super().__init__()
        announce_compiled_io()
        self._is_repeating, self._is_catching_up = is_repeating, is_catching_up
        self.is_in_loop = False
        self._misread: str | None = None
        self._process = os.getpid()
        self._misread_by_child: IO[bytes] | None = None
        """A file that a resumed call shares with its children, such as a loader's workers."""
        self._own: dict[str, tuple[Stamp | None, str] | None] = {}
        """What this call has written, each with its last digest unless it was written since."""
        self._expected: dict[str, str] = {}
        """The checkpoint's digests of the files that this call has yet to touch."""
        self._of_other_ranks: set[str] = set()
        self._inherited: dict[str, set[str]] = {}
        """The other files that were there before this call, and whether it read or wrote each."""
        self._began, self._since = time.time_ns(), 0

    @property
    def misread(self) -> str | None:
        """A file that this call has read back, and that an earlier call may have left changed."""
        if self._misread is None and (shared := self._misread_by_child):
            return os.fsdecode(os.pread(shared.fileno(), _LONGEST_PATH, 0).rstrip(b"\0")) or None
        return self._misread

    def resume(self, ranks: Sequence[Mapping[str, str]], rank: int, at: int) -> None:
        """Take the `digests` of all ranks from a checkpoint, and the time when it was taken."""
        own = ranks[rank] if rank < len(ranks) else {}
        self._expected = {path: each[path] for each in (*ranks, own) for path in each}
        self._of_other_ranks, self._since = self._expected.keys() - own.keys(), at - 60 * 10**9
        if self._expected:
            with unrecorded():
                self._misread_by_child = tempfile.TemporaryFile()  # noqa: SIM115
            for_spawned_children()[_KEY] = self

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if self._misread_by_child:
            for_spawned_children().pop(_KEY, None)
            self._misread = self.misread
            self._misread_by_child.close()
            self._misread_by_child = None

    def __reduce__(self) -> tuple[Any, ...]:
        shared = self._misread_by_child and DupFd(self._misread_by_child.fileno())
        names = ("_expected", "_of_other_ranks", "_began", "_process")
        return _in_spawned_child, (shared, {name: vars(self)[name] for name in names})

    def digests(self) -> dict[str, str]:
        """Return what a checkpoint records: the written files, and the lists of their folders."""
        folders = {str(Path(path).parent): None for path in self._own}
        written = {path: self._digest(path) for path in (*folders, *self._own)}
        return {path: each for path, each in written.items() if each != _MISSING} | self._expected

    def missing(self) -> str | None:
        """Return a file that was there at the checkpoint, and is gone."""
        return next((path for path in self._expected if stamp_of(path) is None), None)

    def on_read(self, path: str) -> None:
        if path not in self._expected:
            self._use(path, "read")
        elif self._misread_by_child is not None and os.getpid() != self._process:
            # A child never learns that the call has caught up, and its batches outlast that.
            if not self._is_as_expected(path) and may_reach_results():
                name = os.fsencode(path).ljust(_LONGEST_PATH, b"\0")
                os.pwrite(self._misread_by_child.fileno(), name, 0)
        elif not self._is_catching_up() and not self._is_as_expected(path) and may_reach_results():
            self._misread = path

    def on_move(self, path: str) -> None:
        if path in self._expected:
            self.on_read(path)

    def on_list(self, path: str) -> None:
        if path in self._expected and _is_called_by_user():
            self.on_read(path)

    def on_update(self, path: str) -> None:
        if not may_reach_results():
            return
        if path not in self._expected:
            self._use(path, "written")
        elif not self._is_catching_up() and not self._is_as_expected(path):
            self._expected[path] = _STALE
        self._note_written(path)

    def on_replace(self, path: str) -> None:
        if not may_reach_results():
            return
        if path in self._inherited:
            self._use(path, "written")
        if not self._is_catching_up():
            self._expected.pop(path, None)
        self._note_written(path)

    def on_write(self, path: str) -> None:
        """The two methods above tell more."""

    def _note_written(self, path: str) -> None:
        folder = str(Path(path).parent)
        is_first = self._expected.get(folder, _STALE) != _STALE and not self._is_catching_up()
        if is_first and not self._is_as_expected(folder):
            self._expected[folder] = _STALE
        self._own[path] = None

    def _is_as_expected(self, path: str) -> bool:
        """Compare it with the checkpoint. Once it has passed, it is as in an undisturbed call."""
        stamp = stamp_of(path)
        is_rewritten = path in self._of_other_ranks and stamp and stamp.mtime_ns > self._began
        if not is_rewritten and self._expected[path] != self._digest(path):
            return False
        del self._expected[path]
        if path not in self._of_other_ranks and (stamp is None or stamp.size != FOLDER):
            self._own[path] = None
        return True

    def _use(self, path: str, how: str) -> None:
        """A file that no checkpoint knows misleads if it was there, and is read and written."""
        if path not in self._inherited:
            if path in self._own or not self._is_repeating():
                return
            if (stamp := stamp_of(path)) is None or stamp.mtime_ns < self._since:
                return
            self._inherited[path] = set()
        if how == "read" or self.is_in_loop:
            self._inherited[path].add(how)
        if len(self._inherited[path]) == 2 and may_reach_results():
            self._misread = path

    def _digest(self, path: str) -> str:
        stamp = stamp_of(path)
        if (known := self._own.get(path)) is not None and known[0] == stamp:
            return known[1]
        try:
            with unrecorded():
                digest = _MISSING if stamp is None else _digest_of_content(Path(path), stamp)
        except OSError:
            return _STALE
        if path in self._own:
            self._own[path] = stamp, digest
        return digest


def _in_spawned_child(shared: Any, attributes: Mapping[str, Any]) -> TrialFiles:
    files = TrialFiles(is_repeating=lambda: False, is_catching_up=lambda: False)
    vars(files).update(attributes, _misread_by_child=shared and os.fdopen(shared.detach(), "wb"))
    return files.__enter__()


def _digest_of_content(path: Path, stamp: Stamp) -> str:
    if stamp.size == FOLDER:
        return digest_of(sorted(os.listdir(path)))  # noqa: PTH208
    if stamp.size > _MOST_BYTES_TO_HASH:
        return digest_of(stamp)
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _callers() -> list[str]:
    """Return the modules between the user's code and the call that has opened a file."""
    frame, modules = inspect.currentframe(), []
    while frame is not None:
        module, file = f"{frame.f_globals.get('__name__')}.", frame.f_code.co_filename
        if not (module.startswith("feedline.") or file.startswith("<frozen") or _is_library(file)):
            break
        modules.append(module)
        frame = frame.f_back
    return modules


def may_reach_results() -> bool:
    return not any(module.startswith(_KEEPERS) for module in _callers())


def _is_called_by_user() -> bool:
    """Whether nothing but Python's own library lies between, as with `glob`."""
    packages = {module.partition(".")[0] for module in _callers()}
    return packages <= {"feedline", *sys.stdlib_module_names}


_is_library = functools.cache(is_installed)
