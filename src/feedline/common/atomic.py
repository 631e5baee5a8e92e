"""Writing a file so that a reader sees the old content or the new, and never a part."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"


@contextmanager
def replacing(path: Path, *, durable: bool = True, denied: int = 0) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path`, flushed to disk, if the block succeeds.

    It gets the permissions and the group of the file that it replaces, and at no moment any others,
    or those in `denied`. One that is not `durable` is not waited for, so a power cut may damage it.
    """
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    before = None
    with suppress(FileNotFoundError, PermissionError):
        before = path.stat()
    mode = 0o600 if before else 0o666 & ~denied
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if before:
                _take_permissions(file.fileno(), before, denied)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _take_permissions(descriptor: int, before: os.stat_result, denied: int) -> None:
    try:
        os.fchown(descriptor, -1, before.st_gid)
    except PermissionError:  # The file keeps another group, which gets no more than all others.
        denied |= (~before.st_mode & stat.S_IRWXO) << 3
    with suppress(PermissionError):
        os.fchmod(descriptor, before.st_mode & 0o777 & ~denied)


def output(path: Path) -> AbstractContextManager[BinaryIO]:
    """Open a destination that the user named. A link is followed, and a stream is written into."""
    for descriptor in (1, 2):
        if is_open_as(path, descriptor):
            return open(descriptor, "wb", closefd=False)
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode):
            return path.open("wb")
    return replacing(path.resolve())


def is_open_as(path: Path, descriptor: int) -> bool:
    """Whether `path` is the file behind a descriptor, as /dev/stdout is for 1."""
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError:
        return False


def write(path: Path, content: bytes, denied: int = 0) -> None:
    """Replace `path` with `content`, in a file that lacks the permissions in `denied`."""
    with replacing(path, denied=denied) as file:
        file.write(content)
