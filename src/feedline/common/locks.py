"""Locks on files, which the system releases when their holder ends, however it ends."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from feedline.common.reads import unrecorded


def acquire(
    path: Path, *, shared: bool = False, wait: bool = False, create: bool = True
) -> BinaryIO:
    """Open a file and lock it until it is closed. A holder may delete the file.

    If another process holds the lock, this raises `BlockingIOError`, unless `wait` is true.
    """
    operation = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
    while True:
        with ExitStack() as stack:
            # NFS gives an exclusive lock only on a file that is open for writing.
            file = stack.enter_context(path.open("a+b" if create else "rb" if shared else "r+b"))
            fcntl.flock(file, operation)
            with suppress(FileNotFoundError):  # The holder before us may have deleted it.
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    stack.pop_all()
                    return file


@contextmanager
def locked(path: Path, *, wait: bool = False) -> Iterator[None]:
    """Hold the exclusive lock for a block."""
    with acquire(path, wait=wait) as file:
        try:
            yield
        finally:
            # A process that was forked meanwhile would keep the lock beyond the close.
            fcntl.flock(file, fcntl.LOCK_UN)


def is_refused(path: Path, *, shared: bool = False) -> bool:
    """Tell whether the file exists, and someone holds a lock that excludes one of this kind."""
    try:
        with unrecorded():
            acquire(path, shared=shared, create=False).close()
    except (BlockingIOError, FileNotFoundError, NotADirectoryError, PermissionError) as error:
        return isinstance(error, BlockingIOError)
    return False
