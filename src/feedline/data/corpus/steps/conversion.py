"""Turning what a user's function returns into Arrow arrays.

A type should not depend on the values that happen to be in one block. So an array's first axis
is always a list of any length, and a column keeps its old type wherever its new values allow.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from feedline.data.corpus.values import MIXED, mixed_array
from feedline.data.table.columns import Array, offsets_of

UNCONVERTIBLE = (ValueError, TypeError, NotImplementedError, OverflowError)
"""The errors by which `to_arrow` refuses values."""

_NUMPY_OR_TORCH = (np.ndarray, np.generic, torch.Tensor)


def to_arrow(values: Sequence[Any], old: pa.DataType | None = None) -> pa.Array:
    """Convert one column. `old` is the type of the column that the values were made from.

    >>> to_arrow([[1], None], pa.list_(pa.int8())).type.value_type, to_arrow([0.5], pa.int8()).type
    (DataType(int8), DataType(double))
    """
    if any(issubclass(kind, _NUMPY_OR_TORCH) for kind in set(map(type, values))):
        values = [_numpy(value) for value in values]
        if (joined := _from_arrays(values)) is not None:
            return joined
    elif old is not None and old != MIXED:
        with suppress(*UNCONVERTIBLE):
            return _in_old_type(values, old)
    with suppress(*UNCONVERTIBLE):
        return _whole(pa.array(values))
    values = [_plain(value) for value in values]
    with suppress(*UNCONVERTIBLE):
        return _whole(pa.array(values))
    return mixed_array(values)


def _fixed_lists(array: Array) -> pa.Array:
    """Return the rows of an array `[N, ...]` as nested lists of fixed sizes."""
    result = pa.array(array.reshape(-1))
    for size in reversed(array.shape[1:]):
        result = pa.FixedSizeListArray.from_arrays(result, size)
    return result


def is_list(kind: pa.DataType) -> bool:
    types = pa.types
    checks = (types.is_list, types.is_large_list, types.is_fixed_size_list)
    return any(check(kind) for check in (*checks, types.is_list_view, types.is_large_list_view))


def _whole(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _numpy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind in "OSTU":
        return value.tolist()
    value = value.astype(value.dtype.newbyteorder("="), copy=False)
    return value if value.ndim else value[()]


def _plain(value: Any) -> Any:
    """Replace the mappings, tensors and arrays of several axes, which pyarrow does not take."""
    value = _numpy(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range) or (
        isinstance(value, np.ndarray) and value.ndim > 1
    ):
        return [_plain(item) for item in value]
    return value


def _from_arrays(values: Sequence[Any]) -> pa.Array | None:
    """Join arrays that differ only in their first axis, or return None for other values."""
    arrays = [value for value in values if value is not None]
    if not all(isinstance(array, np.ndarray) for array in arrays):
        return None
    if len(shapes := {array.shape[1:] for array in arrays}) != 1 or 0 in shapes.pop():
        return None
    # NumPy makes an empty array float64, unless it is told otherwise.
    items = _fixed_lists(np.concatenate([array for array in arrays if len(array)] or arrays))
    offsets = pa.array(offsets_of([0 if v is None else len(v) for v in values]), pa.int32())
    missing = pa.array([value is None for value in values]) if len(arrays) < len(values) else None
    return pa.ListArray.from_arrays(offsets, items, mask=missing)


def _in_old_type(values: Sequence[Any], old: pa.DataType) -> pa.Array:
    """Convert Python values to the `old` type, or raise if that would change what they are."""
    try:
        is_alike = _is_like(pa.infer_type(values), old)
    except UNCONVERTIBLE:
        is_alike = False
    # pyarrow infers no maps, whose entries are pairs.
    if not is_alike and not _has_map(old):
        raise TypeError
    array = _whole(pa.array(values, old))
    if not is_alike and repr(array.to_pylist()) != repr(list(values)):
        raise TypeError
    return array


def _is_like(inferred: pa.DataType, old: pa.DataType) -> bool:
    """Whether values of the `old` type, once they are Python's, are inferred as this type."""
    types = pa.types
    if isinstance(old, pa.BaseExtensionType):
        return inferred == old or _is_like(inferred, old.storage_type)
    if types.is_dictionary(old):
        return _is_like(inferred, old.value_type)
    if types.is_list(inferred):
        return is_list(old) and _is_like(inferred.value_type, old.value_type)
    if types.is_struct(inferred):
        if not types.is_struct(old) or sorted(inferred.names) != sorted(old.names):
            return False
        return all(_is_like(field.type, old.field(field.name).type) for field in inferred)
    if types.is_timestamp(inferred):
        return types.is_timestamp(old) and (inferred.tz is None) == (old.tz is None)
    families = {
        pa.int64(): (types.is_integer,),
        pa.float64(): (types.is_floating,),
        pa.string(): (types.is_large_string, types.is_string_view),
        pa.binary(): (types.is_large_binary, types.is_binary_view, types.is_fixed_size_binary),
        pa.date32(): (types.is_date,),
        pa.time64("us"): (types.is_time,),
        pa.duration("us"): (types.is_duration,),
    }
    checks = (types.is_decimal,) if types.is_decimal(inferred) else families.get(inferred, ())
    return inferred in (old, pa.null()) or any(check(old) for check in checks)


def _has_map(kind: pa.DataType) -> bool:
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_map(kind) or any(map(_has_map, inner))
