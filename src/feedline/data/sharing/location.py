"""Where a shared object's files are, so that any process can find them."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path

from feedline.data.sharing import files
from feedline.data.table.format import TableFile, reopen
from feedline.errors import DataError, SharingError


@dataclass(frozen=True)
class Machine:
    """A host and its shared folder. Processes that agree on both should see the same files."""

    host: str
    folder: str | None

    @classmethod
    def here(cls) -> "Machine":
        return cls(socket.gethostname(), os.environ.get(files.FOLDER_VARIABLE))


@dataclass(frozen=True)
class SharedTable:
    """A saved table. The owner holds it open, so it outlives being deleted or replaced."""

    path: str
    fingerprint: str
    held: files.OpenFile

    def in_place(self) -> TableFile | None:
        """Open the table, if this machine has the same content at the same path."""
        try:
            return reopen(self.path, self.fingerprint)
        except DataError:
            return None


@dataclass(frozen=True)
class Location:
    """Where the owner's file is. `scratch` names files beside it that no other machine copies."""

    machine: Machine
    path: str
    tables: tuple[SharedTable, ...]
    scratch: tuple[str, ...] = ()
    scratch_size: int = 0

    @property
    def name(self) -> str:
        return Path(self.path).stem

    def is_live(self) -> bool:
        """Tell whether this process sees the owner's file, and the owner still has it."""
        return files.is_owned(Path(self.path))

    def is_local(self) -> bool:
        return self.machine == Machine.here() and self.is_live()

    def table(self, fingerprint: str) -> SharedTable:
        return next(table for table in self.tables if table.fingerprint == fingerprint)

    def locate(self, fingerprint: str | None) -> Path:
        """Return the owner's file for a table or a scratch name, or for the object if None."""
        if fingerprint is None:
            return Path(self.path)
        if fingerprint in self.scratch:
            return Path(f"{self.path}.{fingerprint}")
        table = self.table(fingerprint)
        if held := table.held.path():
            return held
        if table.in_place():
            return Path(table.path)
        raise SharingError(
            f"The shared table {table.path} has been deleted or replaced. "
            "Keep the file for as long as it is shared."
        )

    def gone(self) -> SharingError:
        elsewhere = (
            f" If it is still open, note that it is stored on {self.machine.host}: other machines "
            "reach it only through a Ray cluster of which that machine is a node, which rules "
            "out a ray:// address."
        )
        return SharingError(
            f"The shared object {self.name} is gone: it was closed, its handle was collected, or "
            "the process that shared it has ended. Keep the result of fl.share or "
            "fl.with_parameters in a variable for as long as it is used, and after a restart "
            f"make it anew.{elsewhere if self.machine != Machine.here() else ''}"
        )
