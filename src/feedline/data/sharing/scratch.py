"""Files that the processes of a machine write together, and that last as a shared object does."""

import sys
from contextlib import suppress
from pathlib import Path

from feedline.data.sharing import files
from feedline.data.sharing.handle import Shared, own
from feedline.data.sharing.ticket import Machine, Ticket
from feedline.errors import SharingError


class Scratch:
    """A picklable handle to files with these `names`, which begin empty on each machine.

    They lie in the first folder with room for `size` bytes, or else in the one with the most.
    """

    def __init__(self, names: tuple[str, ...], size: int) -> None:
        files.sweep()
        file = files.reserve(size, named=True)
        ticket = Ticket(Machine.here(), file.name, (), scratch=names, scratch_size=size)
        self._handle: Shared[None] = own(ticket, [file], [])
        self._mirrored: tuple[Machine, list[files.OpenFile]] | None = None
        for name in names:
            ticket.locate(name).touch(0o600)

    def paths(self) -> list[Path]:
        """Return this machine's files, or raise a `SharingError` if the owner has closed them."""
        ticket = self._handle._ticket
        if self._mirrored and self._mirrored[0] == Machine.here():
            paths = [path for file in self._mirrored[1] if (path := file.path())]
            if len(paths) == len(ticket.scratch):
                return paths
        if not ticket.is_live():
            raise ticket.gone()
        return [ticket.locate(name) for name in ticket.scratch]

    def close(self) -> None:
        self._handle.close()

    def __deepcopy__(self, memo: object) -> "Scratch":
        return self

    def __setstate__(self, state: dict[str, object]) -> None:
        """Ask Ray for another node's files now, since a loader's workers cannot ask later."""
        vars(self).update(state)
        ticket, ray = self._handle._ticket, sys.modules.get("ray")
        if ray and ray.is_initialized() and not ticket.is_local():
            from feedline.data.sharing import transfer

            with suppress(SharingError):  # `paths` reports it.
                held = [transfer.held(ticket, name) for name in ticket.scratch]
                self._mirrored = Machine.here(), held
