"""An object as one file: a pickle, and beside it the bytes of its arrays and tensors.

Loading maps the file copy-on-write. All readers share its pages, and a page that one of them
writes to becomes that reader's own.
"""

import importlib
import io
import marshal
import mmap
import pickle
import struct
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from operator import attrgetter
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, BinaryIO, Literal

import cloudpickle
import numpy as np

from feedline.data.sharing.deferred import Lazy, build, reduce_lazy
from feedline.data.table.columns import Array
from feedline.data.table.format import TableFile, parse, reopen
from feedline.errors import DataError

_HEADER = struct.Struct("<QQ")  # The size of the pickle, and the number of buffers.
_ALIGNMENT = 64
_CachedFunction: Any = type(lru_cache(len))


class Resource:
    """An object that must stay alive for as long as a shared object that refers to it."""

    def reduce_shared(self) -> Any:
        """Return what `__reduce__` would, if a shared object needs another form."""
        return NotImplemented


@dataclass(frozen=True)
class Packed:
    """A pickled object whose buffers are still the caller's memory."""

    stream: bytes
    buffers: list[memoryview]
    tables: list[TableFile]
    resources: list[object]

    @property
    def size(self) -> int:
        """An upper bound of the file's size."""
        buffers = sum(buffer.nbytes + _ALIGNMENT + 8 for buffer in self.buffers)
        return _HEADER.size + len(self.stream) + buffers

    def write(self, file: BinaryIO) -> None:
        sizes = np.array([buffer.nbytes for buffer in self.buffers], "<i8")
        position = file.write(_HEADER.pack(len(self.stream), len(sizes)) + sizes.tobytes())
        position += file.write(self.stream)
        for buffer in self.buffers:
            position += file.write(bytes(-position % _ALIGNMENT)) + file.write(buffer)


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, which sends a script's code by value, with the cases that it lacks."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # cloudpickle would drop the file's name from tracebacks.
            return marshal.loads, (marshal.dumps(obj),)
        # cloudpickle refuses a module that has a class of its own, such as torch.backends.cudnn.
        is_module = isinstance(obj, ModuleType) and obj.__name__ in sys.modules
        if is_module and type(obj) is not ModuleType:
            return importlib.import_module, (obj.__name__,)
        if type(obj) is _CachedFunction and not _is_importable(obj):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if type(obj) is cached_property:  # It holds a lock before Python 3.12.
            return cached_property, (obj.func,), {"attrname": obj.attrname}
        # Only Ray's own pickler records a reference's owner, without which `ray.get` never returns.
        if type(obj) is getattr(sys.modules.get("ray"), "ObjectRef", None):
            return pickle.loads, (importlib.import_module("ray.cloudpickle").dumps(obj),)
        return super().reducer_override(obj)


def _is_importable(function: Any) -> bool:
    """Whether another process is to find the function by its name."""
    if function.__module__ in {"__main__", *cloudpickle.list_registry_pickle_by_value()}:
        return False
    try:
        return attrgetter(function.__qualname__)(sys.modules[function.__module__]) is function
    except (AttributeError, KeyError):
        return False


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


class Packer(CodePickler):
    """A pickler for one object, which sets aside its buffers and its opened tables."""

    def __init__(self) -> None:
        self._stream = io.BytesIO()
        self._buffers: list[pickle.PickleBuffer] = []
        self._tables: dict[str, TableFile] = {}
        self._storages: dict[tuple[int, int], _StorageBytes] = {}
        self._resources: list[object] = []
        super().__init__(self._stream, protocol=5, buffer_callback=self._buffers.append)

    def pack(self, obj: object) -> Packed:
        self.dump(obj)
        buffers = [buffer.raw() for buffer in self._buffers]
        return Packed(self._stream.getvalue(), buffers, [*self._tables.values()], self._resources)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, np.ndarray):
            return _reduce_array(obj)
        if isinstance(obj, TableFile):
            return self._reduce_table(obj)
        if isinstance(obj, Lazy | Resource):
            self._resources.append(obj)
            return reduce_lazy(obj) if isinstance(obj, Lazy) else obj.reduce_shared()
        torch = sys.modules.get("torch")
        if torch and isinstance(obj, torch.UntypedStorage | torch.TypedStorage):
            return self._reduce_storage(obj)
        return super().reducer_override(obj)

    def _reduce_table(self, file: TableFile) -> Any:
        if file.fingerprint not in self._tables:
            try:
                reopen(str(file.path), file.fingerprint)
            except DataError:  # Only this process's mapping is left of it.
                return parse, (file.content, file.path)
        self._tables.setdefault(file.fingerprint, file)
        return _table, (file.fingerprint,)

    def _reduce_storage(self, storage: Any) -> Any:
        # Storages and not tensors, so that torch itself keeps strides, dtypes and subclasses.
        # It pickles them as TypedStorage, all of whose public methods warn of deprecation.
        import torch

        typed = isinstance(storage, torch.TypedStorage)
        untyped = storage._untyped_storage if typed else storage
        if untyped.device.type != "cpu" or untyped.nbytes() == 0:
            return NotImplemented
        # Views of one tensor get one object here, which pickle then stores once.
        memory = untyped.data_ptr(), untyped.nbytes()
        content = self._storages.setdefault(memory, _StorageBytes(untyped))
        # To rebuild a tensor, torch expects a typed storage even where it gave an untyped one.
        return _typed_storage, (content, storage.dtype if typed else torch.uint8)


@dataclass(frozen=True, eq=False)
class _StorageBytes:
    """A wrapper that pickles an untyped storage as a buffer."""

    storage: Any

    def __reduce__(self) -> tuple[Any, ...]:
        import torch

        content = torch.empty(0, dtype=torch.uint8, device="cpu").set_(self.storage).numpy()
        return _storage, (pickle.PickleBuffer(content.data),)


def unpack(path: Path, table: Callable[[str], TableFile], lazy: Callable[..., Any] = build) -> Any:
    """Load a fresh view of the object in the file. `table` opens a table, given its fingerprint."""
    with path.open("rb") as file:
        size, count = _HEADER.unpack(file.read(_HEADER.size))
        sizes = np.frombuffer(file.read(8 * count), "<i8").tolist()
        buffers = _buffers(file, file.tell() + size, sizes) if count else []
        return _Unpacker(file, buffers, {_table: table, build: lazy}).load()


def _buffers(file: BinaryIO, position: int, sizes: Sequence[int]) -> list[memoryview]:
    content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    buffers = []
    for size in sizes:
        position += -position % _ALIGNMENT
        buffers.append(content[position : position + size])
        position += size
    return buffers


class _Unpacker(pickle.Unpickler):
    def __init__(
        self, file: BinaryIO, buffers: list[memoryview], stand_ins: dict[Any, Any]
    ) -> None:
        super().__init__(file, buffers=buffers)
        self._stand_ins = stand_ins

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._stand_ins.get(found, found) if isinstance(found, FunctionType) else found


def _table(fingerprint: str) -> TableFile:
    """Mark a table's place in the pickle. `_Unpacker` puts its own function there."""
    raise pickle.UnpicklingError(f"Only feedline can open the shared table {fingerprint}.")


def _reduce_array(array: Array) -> Any:
    """Pickle an array as a buffer. NumPy would copy strided views, dates and subclasses."""
    kind = type(array)
    if array.dtype.hasobject or array.nbytes == 0:
        return NotImplemented
    if isinstance(array, np.ma.MaskedArray) and kind is np.ma.MaskedArray:
        return partial(np.ma.MaskedArray, fill_value=array.fill_value), (array.data, array.mask)
    hooks = ("__reduce__", "__reduce_ex__", "__setstate__")
    if any(getattr(kind, hook) is not getattr(np.ndarray, hook) for hook in hooks):
        return NotImplemented
    order: Literal["C", "F"] = "F" if array.flags.fnc else "C"
    content = pickle.PickleBuffer(np.asarray(array).ravel(order).view(np.uint8).data)
    kind = np.ndarray if kind is np.memmap else kind
    return _array, (kind, content, array.dtype, array.shape, order)


def _array(
    kind: type[Array], content: memoryview, dtype: np.dtype, shape: Any, order: Literal["C", "F"]
) -> Array:
    return np.ndarray.__new__(kind, shape, dtype, content, order=order)


def _storage(content: memoryview) -> Any:
    import torch

    return torch.frombuffer(content, dtype=torch.uint8).untyped_storage()


def _typed_storage(untyped: Any, dtype: Any) -> Any:
    import torch

    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]
