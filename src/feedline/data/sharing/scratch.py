"""Files that the processes of a machine write together, with the lifetime of a shared object."""

import sys
from contextlib import suppress
from pathlib import Path

from feedline.data.sharing import files
from feedline.data.sharing.handle import Shared, own
from feedline.data.sharing.location import Location, Machine
from feedline.errors import SharingError


class Scratch:
    """A picklable handle to files with these `names`, which begin empty on each machine.

    They are stored in the first folder with room for `size` bytes, or else in the emptiest.
    """

    def __init__(self, names: tuple[str, ...], size: int) -> None:
        files.sweep()
        file = files.reserve(size, named=True)
        location = Location(Machine.here(), file.name, (), scratch=names, scratch_size=size)
        self._handle: Shared[None] = own(location, [file], [])
        self._mirrored: tuple[Machine, list[files.OpenFile]] | None = None
        for name in names:
            location.locate(name).touch(0o600)

    def paths(self) -> list[Path]:
        """Return this machine's files, or raise a `SharingError` if the owner has closed them."""
        location = self._handle._location
        if self._mirrored and self._mirrored[0] == Machine.here():
            paths = [path for file in self._mirrored[1] if (path := file.path())]
            if len(paths) == len(location.scratch):
                return paths
        if not location.is_live():
            raise location.gone()
        return [location.locate(name) for name in location.scratch]

    def close(self) -> None:
        self._handle.close()

    def __deepcopy__(self, memo: object) -> "Scratch":
        return self

    def __setstate__(self, state: dict[str, object]) -> None:
        """Ask Ray for another node's files now, since a loader's workers cannot ask later."""
        vars(self).update(state)
        location, ray = self._handle._location, sys.modules.get("ray")
        if ray and ray.is_initialized() and not location.is_local():
            from feedline.data.sharing import transfer

            with suppress(SharingError):  # `paths` reports it.
                held = [transfer.held(location, name) for name in location.scratch]
                self._mirrored = Machine.here(), held
