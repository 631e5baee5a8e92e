"""The files that hold shared objects: where they go, who owns them, and sweeping them up.

An owner keeps its file locked. The system drops the lock however the owner ends, so a file that
is not locked is garbage, and so are the scratch files whose names begin with its name.
"""

import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import psutil

from feedline.common import locks
from feedline.common.reads import leave_out
from feedline.errors import SharingError

FOLDER_VARIABLE = "FEEDLINE_SHARED_DIR"
_SUFFIX = ".shared"
_MEMORY = Path("/dev/shm")


@dataclass(frozen=True)
class OpenFile:
    """A file that a process holds open. On Linux others can reach it even if it has no name."""

    pid: int
    descriptor: int
    inode: tuple[int, int]

    @classmethod
    def of(cls, file: BinaryIO) -> "OpenFile":
        status = os.fstat(file.fileno())
        return cls(os.getpid(), file.fileno(), (status.st_dev, status.st_ino))

    def path(self) -> Path | None:
        """Return a path to the file, or None if the process has closed it or runs elsewhere."""
        path = Path(f"/proc/{self.pid}/fd/{self.descriptor}")
        try:
            status = path.stat()
        except OSError:
            return None
        return path if (status.st_dev, status.st_ino) == self.inode else None


def store(size: int, write: Callable[[BinaryIO], None], *, named: bool) -> BinaryIO:
    """Create a file and let `write` fill it, in the first folder with room for `size` bytes.

    A named file is locked, and its owner must `remove` it. A nameless one ends when it is closed.
    It is written and not mapped, so running out of room is an error and never a bus error.
    """
    problems = []
    for root in roots():
        try:
            folder = _folder(root)
            _sweep(folder)
            free = shutil.disk_usage(folder).free
            # Ray and torch map their shared memory first, and crash if it turns out to be taken.
            if size > (free // 2 if root == _MEMORY else free):
                problems.append(f"{root} has {free:,} bytes free")
                continue
            file = _create(folder) if named else tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            try:
                write(file)
                file.flush()
            except BaseException:
                remove(file)
                raise
            return file
        except OSError as error:
            problems.append(f"{root}: {error.strerror or error}")
    raise SharingError(
        f"There is no room for a shared object of {size:,} bytes ({'; '.join(problems)}). "
        f"Free some space, or set {FOLDER_VARIABLE} to a local folder that has enough."
    )


def reserve(size: int, *, named: bool) -> BinaryIO:
    """Create an empty file where there is room for `size` bytes, or else about the most room."""
    rooms = [0]
    for root in roots():
        with suppress(OSError):
            rooms.append(room(root))
    return store(min(size, max(rooms) * 9 // 10), lambda file: None, named=named)


def room(place: Path | int) -> int:
    """Return how many more bytes may be written beside a path or an open file."""
    disk = os.statvfs(place)
    free = disk.f_bavail * disk.f_frsize
    if _MEMORY.is_dir() and os.stat(place).st_dev == _MEMORY.stat().st_dev:  # noqa: PTH116
        return min(free, psutil.virtual_memory().available) // 2
    return free


def remove(file: BinaryIO) -> None:
    if isinstance(file.name, str):
        _unlink(Path(file.name))
    with suppress(OSError):  # Closing tries once more to write what did not fit.
        file.close()


def is_owned(path: Path) -> bool:
    """Tell whether the file exists and its owner is alive."""
    return locks.is_refused(path, shared=True)


def sweep() -> None:
    """Remove the files of owners that were killed."""
    for root in roots():
        if (root / _folder_name()).is_dir():
            with suppress(OSError):
                _sweep(_folder(root))


def roots() -> Iterator[Path]:
    if chosen := os.environ.get(FOLDER_VARIABLE):
        yield Path(chosen).absolute()
    else:
        usual = dict.fromkeys([_MEMORY, Path(tempfile.gettempdir()), Path("/var/tmp")])
        yield from filter(Path.is_dir, usual)


def lasting_root() -> Path:
    """Return the folder for caches that outlast a process: `FEEDLINE_CACHE`, or else the user's."""
    if chosen := os.environ.get("FEEDLINE_CACHE"):
        root = Path(chosen).expanduser().resolve()
    else:
        from platformdirs import user_cache_path

        root = user_cache_path("feedline")
    leave_out(root)
    return root


def _folder_name() -> str:
    return f"feedline-{os.getuid()}"


def _folder(root: Path) -> Path:
    folder = root / _folder_name()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    # The files hold pickles, so whoever could replace one could run code as this user.
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(f"{folder.name} is not a folder that only this user can use")
    return folder


def _create(folder: Path) -> BinaryIO:
    return locks.acquire(folder / f"{os.getpid()}-{secrets.token_hex(8)}{_SUFFIX}", wait=True)


def _sweep(folder: Path) -> None:
    for path in folder.glob(f"*{_SUFFIX}"):
        with suppress(OSError), locks.acquire(path, shared=True, create=False):
            _unlink(path)


def _unlink(path: Path) -> None:
    for scratch in path.parent.glob(f"{path.name}.*"):
        scratch.unlink(missing_ok=True)
    path.unlink(missing_ok=True)
