"""A row as bytes, without pickle: the size of its outline, the outline as JSON, and its buffers.

In the outline, None, booleans, numbers and text stand for themselves. All else is a list that
begins with its kind. Buffers follow in the order in which the outline names them.
"""

import dataclasses
import enum
import json
import math
import sys
from collections import OrderedDict, UserDict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from types import NoneType, SimpleNamespace
from typing import Any, cast

import numpy as np
import torch

from feedline.errors import DataError

_PLAIN = frozenset({NoneType, bool, int, float, str})
_SIZE_BYTES = 4
_ALIGNMENT = 16
_to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_from_json = json.JSONDecoder().raw_decode

Classes = dict[str, Any]
"""The classes of the containers that a dataset's rows have had in this process, by name."""


class UnknownClass(Exception):
    """A record names a class that this process has not met. Records never cause an import."""


def encode(row: Any, index: Any, classes: Classes) -> bytearray:
    """Turn the row into a record, and add the classes that it uses to `classes`."""
    writer = _Writer(classes)
    try:
        outline = _to_json(writer.outline(row)).encode()
    except _Unstorable as error:
        raise DataError(
            f"row {index!r}{error.place} is {error.what}, which fl.cached cannot store. Rows hold "
            "dense CPU tensors, arrays, numbers, text, bytes and Pillow images, in dicts, lists "
            "and tuples. Convert it, or add it in a dataset around the cached one."
        ) from None
    record = bytearray(len(outline).to_bytes(_SIZE_BYTES, "little") + outline)
    for buffer in writer.buffers:
        record += bytes(-len(record) % _ALIGNMENT)
        record += buffer
    return record


def decode(record: bytearray, classes: Classes) -> Any:
    """Rebuild a row, whose arrays and tensors are views of the record."""
    end = _SIZE_BYTES + int.from_bytes(record[:_SIZE_BYTES], "little")
    return _Reader(record, end, classes).value(_from_json(record[_SIZE_BYTES:end].decode())[0])


class _Unstorable(Exception):
    def __init__(self, what: str) -> None:
        self.what, self.place = what, ""


class _Writer:
    def __init__(self, classes: Classes) -> None:
        self.buffers: list[bytes | memoryview] = []
        self._classes = classes

    def outline(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is list and _PLAIN.issuperset(map(type, value)):
            return ["plain", value]
        if kind is tuple or kind is list:
            return [kind.__name__, self._parts(enumerate(value), "[{!r}]")]
        if kind is dict:
            keys = [self.outline(key) for key in value]
            return ["dict", keys, self._parts(value.items(), "[{!r}]")]
        if kind is torch.Tensor:
            return self._tensor(value)
        if isinstance(value, torch.Tensor):
            return self._tensor_subclass(value)
        if isinstance(value, enum.Enum):
            return ["enum", self._name(kind), self.outline(value.value)]
        if kind is np.ndarray or kind is np.memmap:
            return self._array(value)
        if isinstance(value, np.str_ | np.bytes_):  # As arrays, they would lose trailing zeros.
            return ["string", self.outline(value[:])]
        if isinstance(value, np.generic):
            return ["scalar", self._array(np.asarray(value))]
        if kind is bytes or kind is bytearray:
            self.buffers.append(value)
            return [kind.__name__, len(value)]
        if kind is torch.Size:
            return ["size", list(value)]
        if kind is torch.dtype:
            return ["dtype", str(value).removeprefix("torch.")]
        if isinstance(value, np.dtype):
            return ["dtype_of", self._array(np.empty(0, value))]
        if kind is complex:
            return ["complex", value.real, value.imag]
        if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
            return self._image(value)
        return self._instance(value)

    def _parts(self, parts: Iterable[tuple[Any, Any]], place: str) -> list[Any]:
        outlines = []
        for name, part in parts:
            try:
                outlines.append(self.outline(part))
            except _Unstorable as error:
                error.place = place.format(name) + error.place
                raise
        return outlines

    def _instance(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, OrderedDict | UserDict):  # Such as a tokenizer's output.
            return ["mapping", self._name(kind), self.outline(dict(value))]
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return ["namedtuple", self._name(kind), self._parts(value._asdict().items(), ".{}")]
        if kind is SimpleNamespace or dataclasses.is_dataclass(kind):
            names = list(
                getattr(value, "__dict__", None) or getattr(kind, "__dataclass_fields__", ())
            )
            parts = self._parts(((name, getattr(value, name)) for name in names), ".{}")
            return ["object", self._name(kind), names, parts]
        raise _Unstorable(f"a {kind.__name__}")

    def _name(self, kind: type) -> str:
        self._classes[kind.__name__] = kind
        return kind.__name__

    def _tensor_subclass(self, tensor: torch.Tensor) -> Any:
        """Store such a tensor as its class, its values and its attributes."""
        kind, attributes = type(tensor), vars(tensor)
        has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
        if has_slots or kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise _Unstorable(f"a {kind.__name__}")  # Its state is not all in those three.
        values = self._tensor(torch.Tensor.as_subclass(tensor, torch.Tensor))
        parts = self._parts(attributes.items(), ".{}")
        return ["subclass", self._name(kind), values, list(attributes), parts]

    def _tensor(self, tensor: torch.Tensor) -> Any:
        try:
            return ["tensor", self._array(tensor.numpy())]
        except (TypeError, RuntimeError):
            pass
        if tensor.requires_grad:
            raise _Unstorable("a tensor that requires a gradient")
        if not tensor.is_cpu:
            raise _Unstorable(f"a tensor on {tensor.device}")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise _Unstorable("a tensor that is not dense")
        if tensor.is_conj() or tensor.is_neg():
            return self._tensor(tensor.resolve_conj().resolve_neg())
        bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))  # NumPy lacks the dtype.
        return ["view", str(tensor.dtype).removeprefix("torch."), self._tensor(bits)]

    def _array(self, array: np.ndarray) -> Any:
        """Keep the order of the axes in memory, on which the rounding of later sums depends."""
        dtype = array.dtype
        if dtype.hasobject or dtype.names:
            raise _Unstorable(f"an array of dtype {dtype}")
        if array.flags.c_contiguous and dtype.kind in "biufc":
            self.buffers.append(array.data)
        else:
            array = array.copy("K")
            self.buffers.append(array.ravel("K").view(np.uint8).data)
        return ["array", dtype.str, array.shape, array.strides]

    def _image(self, image: Any) -> Any:
        pixels = self.outline(image.tobytes())
        palette = image.palette and [image.getpalette(None), image.palette.mode]
        info = []
        for item in image.info.items():
            with suppress(_Unstorable):
                _Writer({}).outline(item)
                info.append(item)
        return ["image", image.mode, image.size, palette, pixels, self.outline(dict(info))]


class _Reader:
    def __init__(self, record: bytearray, position: int, classes: Classes) -> None:
        self._record, self._position, self._classes = record, position, classes

    def value(self, outline: Any) -> Any:
        if type(outline) is not list:
            return outline
        return _READERS[outline[0]](self, *outline[1:])

    def _take(self, size: int) -> int:
        """Return where the next buffer begins."""
        start = self._position + -self._position % _ALIGNMENT
        self._position = start + size
        return start

    def _class(self, name: str) -> Any:
        if name not in self._classes:
            raise UnknownClass(name)
        return self._classes[name]

    def _read_plain(self, items: list[Any]) -> list[Any]:
        return items

    def _read_list(self, parts: list[Any]) -> list[Any]:
        for place, part in enumerate(parts):
            if type(part) is list:
                parts[place] = _READERS[part[0]](self, *part[1:])
        return parts

    def _read_tuple(self, parts: list[Any]) -> tuple[Any, ...]:
        return tuple(self._read_list(parts))

    def _read_dict(self, keys: list[Any], parts: list[Any]) -> dict[Any, Any]:
        return dict(zip(self._read_list(keys), self._read_list(parts), strict=True))

    def _read_mapping(self, name: str, content: Any) -> Any:
        return self._class(name)(self.value(content))

    def _read_namedtuple(self, name: str, parts: list[Any]) -> Any:
        return self._class(name)._make(map(self.value, parts))

    def _read_object(self, name: str, names: list[str], parts: list[Any]) -> Any:
        kind = self._class(name)
        made = kind.__new__(kind)
        for attribute, part in zip(names, parts, strict=True):
            object.__setattr__(made, attribute, self.value(part))
        return made

    def _read_array(self, code: str, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
        dtype = np.dtype(code)
        if dtype.hasobject:
            raise UnknownClass(code)
        start = self._take(dtype.itemsize * math.prod(shape))
        return np.ndarray(shape, dtype, self._record, start, strides)

    def _read_tensor(self, array: Any) -> torch.Tensor:
        _, code, shape, strides = array
        return torch.from_numpy(self._read_array(code, shape, strides))

    def _read_subclass(self, name: str, values: Any, names: list[str], parts: list[Any]) -> Any:
        tensor = self.value(values).as_subclass(self._class(name))
        vars(tensor).update(zip(names, map(self.value, parts), strict=True))
        return tensor

    def _read_enum(self, name: str, value: Any) -> Any:
        return self._class(name)(self.value(value))

    def _read_size(self, sizes: list[int]) -> torch.Size:
        return torch.Size(sizes)

    def _read_dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def _read_dtype_of(self, array: Any) -> Any:
        return self.value(array).dtype

    def _read_view(self, dtype: str, tensor: Any) -> Any:
        return self.value(tensor).view(getattr(torch, dtype))

    def _read_scalar(self, array: Any) -> Any:
        return self.value(array)[()]

    def _read_string(self, outline: Any) -> Any:
        text = self.value(outline)
        return np.str_(text) if isinstance(text, str) else np.bytes_(text)

    def _read_complex(self, real: float, imaginary: float) -> complex:
        return complex(real, imaginary)

    def _buffer(self, size: int) -> memoryview:
        start = self._take(size)
        return memoryview(self._record)[start : start + size]

    def _read_bytes(self, size: int) -> bytes:
        return bytes(self._buffer(size))

    def _read_bytearray(self, size: int) -> bytearray:
        return bytearray(self._buffer(size))

    def _read_image(self, mode: str, size: Any, palette: Any, pixels: Any, info: Any) -> Any:
        from PIL import Image

        image = Image.new(mode, size, None)
        image.frombytes(cast(bytes, self._buffer(pixels[1])))
        if palette:
            image.putpalette(*palette)
        image.info = self.value(info)
        return image


_READERS = {
    name.removeprefix("_read_"): read
    for name, read in vars(_Reader).items()
    if name.startswith("_read_")
}
