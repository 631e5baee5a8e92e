"""The handle to a shared object, and the life of its storage."""

import os
import sys
from collections.abc import Callable, Mapping
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, BinaryIO, Generic, Self, TypeVar, cast

from feedline.common.identity import StandIn
from feedline.data.sharing import files
from feedline.data.sharing.deferred import Lazy, build
from feedline.data.sharing.location import Location, Machine, SharedTable
from feedline.data.sharing.packing import Packer, Resource, unpack
from feedline.data.sharing.pickle_errors import unpicklable
from feedline.data.table.format import TableFile, open_file
from feedline.errors import SharingError

T = TypeVar("T")

# For each object that this process owns: its file, then those of its tables.
_owned: dict[str, list[BinaryIO]] = {}


class Shared(Resource, StandIn, Generic[T]):
    """A small, picklable handle to a shared object.

    The handle that `share` returned owns the storage. Those unpickled from it only borrow it.
    """

    def __init__(self, location: Location) -> None:
        self._location = location
        self._release: Callable[[], object] | None = None

    def get(self) -> T:
        """Return a fresh view of the object. Writes to it are private, and it survives `close`."""
        return self._view(build)

    def _stands_for(self) -> T:
        """Return a view of the object in which `lazy` parts are not built."""
        return self._view(Lazy)

    def _view(self, make_lazy: Callable[..., Any]) -> T:
        location, locate = self._location, _locator(self._location)
        tables: dict[str, TableFile] = {}

        def table(fingerprint: str) -> TableFile:
            if fingerprint not in tables:
                shared = location.table(fingerprint)
                tables[fingerprint] = shared.in_place() or _copy_of(shared, locate(fingerprint))
            return tables[fingerprint]

        path = locate(None)
        try:
            return cast(T, unpack(path, table, make_lazy))
        except FileNotFoundError as error:
            if error.filename == str(path):
                raise location.gone() from None
            raise

    def close(self) -> None:
        """Free the storage, on all machines. On a borrowed handle it does nothing."""
        if self._release:
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Shared, (self._location,)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<shared object {self._location.name}>"


def share(obj: T) -> Shared[T]:
    """Capture `obj` as it is now, for any process on this machine or on its Ray cluster.

    Dense CPU arrays and tensors at any depth, and opened Tables, are held once per machine.
    Each `get` unpickles everything else again. The storage lasts until the handle is closed or
    collected, or this process ends.

    >>> import numpy as np
    >>> with share({"x": np.zeros(3)}) as handle:
    ...     handle.get()["x"][0] = 1
    ...     handle.get()
    {'x': array([0., 0., 0.])}
    """
    return share_named(obj, {"obj": obj})


def share_named(obj: T, named: Mapping[str, Any]) -> Shared[T]:
    """Share `obj`. An error calls its parts by the names in `named`."""
    try:
        packed = Packer().pack(obj)
    except MemoryError:
        raise
    except Exception as error:
        raise unpicklable(named, error) from error
    files.sweep()
    held = [table.path.open("rb") for table in packed.tables]
    file = files.store(packed.size, packed.write, named=True)
    tables = tuple(
        SharedTable(str(table.path), table.fingerprint, files.OpenFile.of(opened))
        for table, opened in zip(packed.tables, held, strict=True)
    )
    return own(Location(Machine.here(), file.name, tables), [file, *held], packed.resources)


def own(location: Location, held: list[BinaryIO], resources: list[object]) -> Shared[Any]:
    """Return the handle that keeps the object's file, the first of `held`, until it is closed."""
    handle: Shared[Any] = Shared(location)
    _owned[location.path] = held
    # Unlike weakref.finalize, this never runs in a forked child, and does run when a pool's worker
    # exits. At a negative priority it waits for this process's children, which may need the file.
    handle._release = Finalize(handle, _release, (location.path, resources), exitpriority=-1)
    return handle


def _release(path: str, resources: list[object]) -> None:
    file, *tables = _owned.pop(path)
    files.remove(file)
    for table in tables:
        table.close()
    resources.clear()


def _disown() -> None:
    """Close a forked child's descriptors, which would keep the owner's lock and memory alive."""
    while _owned:
        for file in _owned.popitem()[1]:
            file.close()


os.register_at_fork(after_in_child=_disown)


def _locator(location: Location) -> Callable[[str | None], Path]:
    """Return a function that finds this machine's file for a table, or for the object itself."""
    on_ray = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    if location.is_local() if on_ray else location.is_live():
        return location.locate
    if not on_ray:
        raise location.gone()
    from feedline.data.sharing import transfer

    return lambda fingerprint: transfer.locate(location, fingerprint)


def _copy_of(table: SharedTable, path: Path) -> TableFile:
    file = open_file(path)
    if file.fingerprint != table.fingerprint:
        raise SharingError(
            f"The table {table.path} was replaced while it was being shared. Share it again."
        )
    return file
