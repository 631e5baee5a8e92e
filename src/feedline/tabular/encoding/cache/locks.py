"""An entry has two locks. The system releases both when a process ends, however it ends.

The gate is held by whoever checks, builds or removes the entry. The lease is shared by all who use
its tables, which other processes open by their paths; it is only ever taken behind the gate.
"""

import fcntl
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

GATE, LEASE = ".gate", ".lease"


@contextmanager
def gate(entry: Path, waiting: Callable[[], None] | None) -> Iterator[None]:
    """If another process has it, call `waiting` and wait, or else raise `BlockingIOError`."""
    path = entry.with_suffix(GATE)
    while True:
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if waiting is None:
                    raise
                waiting()
                fcntl.flock(file, fcntl.LOCK_EX)
            if not _is_at(file, path):
                continue  # The holder before us removed this file.
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
                # A process that was forked meanwhile would keep the lock beyond the close.
                fcntl.flock(file, fcntl.LOCK_UN)
            return


class Lease:
    """A lease is held until it is garbage-collected."""

    def __init__(self, entry: Path) -> None:
        file = entry.with_suffix(LEASE).open("a+b")
        weakref.finalize(self, file.close)
        fcntl.flock(file, fcntl.LOCK_SH)


def is_leased(entry: Path) -> bool:
    try:
        with entry.with_suffix(LEASE).open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def _is_at(file: BinaryIO, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    return False
