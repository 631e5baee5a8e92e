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
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path`, flushed to disk, if the block succeeds.

    It gets the permissions and the group of the file that it replaces. One that is not `durable`
    is not waited for, so a power cut may damage it.
    """
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            with suppress(FileNotFoundError, PermissionError):
                before = path.stat()
                os.fchmod(file.fileno(), before.st_mode & 0o777)
                os.fchown(file.fileno(), -1, before.st_gid)
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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


def write(path: Path, content: bytes) -> None:
    """Replace `path` with `content`."""
    with replacing(path) as file:
        file.write(content)
