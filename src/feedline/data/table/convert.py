"""Turning what a user passes as a column into a `Dense`, `Ragged` or `Text`, or refusing it."""

import mmap
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from feedline.data.table.columns import (
    Array,
    Bytes,
    Column,
    Dense,
    Ragged,
    Sparse,
    Text,
    offsets_of,
)
from feedline.errors import ArgumentError, DataError

_NUMBERS = (int, float, complex, np.number, np.bool_)

_USUAL = np.dtype(np.float32), np.dtype(bool)
"""Most columns of a wide table have these dtypes, which need no second look."""


def as_columns(given: Mapping[str, Any], *, copy: bool) -> dict[str, Column]:
    """Check and convert the columns. With `copy`, the caller's later writes cannot reach them."""
    if not isinstance(given, Mapping):
        raise ArgumentError(
            f"A table is made from a dict of columns, not from a {type(given).__name__}. "
            "See also Table.from_frame and Table.from_dataset."
        )
    if not given:
        raise DataError("A table needs at least one column, but none was given.")
    for name in given:
        if not isinstance(name, str):
            raise DataError(f"The column name {name!r} is not a str. Use {str(name)!r}.")
    columns = {str(name): as_column(name, values, copy=copy) for name, values in given.items()}
    first, *others = columns
    for name in others:
        if len(columns[name]) != len(columns[first]):
            raise DataError(
                f"Column {first!r} has {len(columns[first])} rows, but {name!r} has "
                f"{len(columns[name])}. All columns must have the same length."
            )
    return columns


def as_column(name: str, values: Any, *, copy: bool) -> Column:
    """Convert one column. A list of lists is dense if its rows have one shape, or else ragged."""
    if isinstance(values, Dense):
        if not copy and values.values.dtype in _USUAL and values.values.flags.c_contiguous:
            return values
        values = values.values
    if isinstance(values, Sparse):  # Only feedline makes one, and never writes into it.
        return values
    if isinstance(values, Text):
        return type(values)(_ragged(name, values.utf8, copy))
    if isinstance(values, Ragged):
        return _ragged(name, values, copy)
    if is_instance(values, "torch", "Tensor") and values.is_nested:
        return _from_rows(name, values.unbind())
    if isinstance(values, Sequence) and not isinstance(values, str | bytes):
        return _from_rows(name, values)
    if is_sparse_matrix(values):
        raise DataError(
            f"Column {name!r} is a sparse matrix. Make it dense, or use fl.encode(columns, "
            "labels=...), whose tables keep it sparse and give a Loader dense batches."
        )
    if not hasattr(values, "__array__") or (array := as_array(name, values)).ndim == 0:
        raise DataError(
            f"Column {name!r} is a single {type(values).__name__}. "
            "Give an array, a tensor or a list, with an entry for each row."
        )
    if array.dtype.kind in "OUT":
        return _from_rows(name, array.tolist()) if len(array) else Text.from_strings([])
    return Dense(_numbers(name, array, copy))


def as_array(name: str, values: Any) -> Array:
    """Return `values` as an array, without a copy if it is an array or a CPU tensor."""
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        raise DataError(f"Column {name!r} has masked values. Replace them with .filled(value).")
    if not is_instance(values, "torch", "Tensor"):
        return np.asarray(values)
    try:
        return np.asarray(values.numpy(force=True))
    except (TypeError, RuntimeError) as error:
        raise DataError(
            f"Column {name!r} is a {values.dtype} tensor that NumPy cannot hold ({error}). Store "
            "a dense tensor of a standard dtype; the loader's dtypes= can cast each batch."
        ) from error


def is_instance(value: object, module: str, name: str) -> bool:
    """Check for a class of another library, without importing that library."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def is_sparse_matrix(value: Any) -> bool:
    """Recognise scipy's and torch's, without importing either."""
    scipy, torch = sys.modules.get("scipy.sparse"), sys.modules.get("torch")
    is_tensor = torch and isinstance(value, torch.Tensor) and value.layout != torch.strided
    return bool(is_tensor or (scipy and scipy.issparse(value)))


def _numbers(name: str, array: Array, copy: bool) -> Array:
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        raise DataError(
            f"Column {name!r} has dtype {array.dtype}, which no tensor can hold. "
            "Convert it to numbers, booleans or str."
        )
    fresh = True if copy and not _is_frozen(array) else None
    # By its code, since NumPy has two 64-bit integer types and torch takes only one.
    dtype = np.dtype(f"={array.dtype.kind}{array.dtype.itemsize}")
    return np.array(array, dtype, order="C", copy=fresh).view(dtype)


def _is_frozen(array: Array) -> bool:
    """Tell whether the memory is a read-only mapping, which may be far too large to copy."""
    owner: Any = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return isinstance(owner, mmap.mmap) and memoryview(owner).readonly


def _ragged(name: str, column: Ragged, copy: bool) -> Ragged:
    offsets = column.offsets
    if not (
        column.values.ndim > 0
        and offsets.ndim == 1
        and offsets.dtype.kind in "iu"
        and len(offsets) > 0
        and 0 <= offsets[0] <= offsets[-1] <= len(column.values)
        and (offsets[1:] >= offsets[:-1]).all()
    ):
        raise DataError(
            f"Column {name!r} has the offsets {offsets} for values of shape {column.values.shape}. "
            "They must be integers, one more than there are rows, that never fall and that stay "
            "within the values."
        )
    return Ragged(_numbers(name, column.flat, copy), (offsets - offsets[0]).astype(np.int64))


def _from_rows(name: str, rows: Sequence[Any]) -> Column:
    types = set(map(type, rows))
    # An empty list is text, since that is how a table without rows hands its text out.
    if all(issubclass(kind, str) for kind in types) and not isinstance(rows, range):
        return Text.from_strings(rows)
    if types and all(issubclass(kind, bytes) for kind in types):
        return Bytes.from_bytes(rows)
    if all(issubclass(kind, _NUMBERS) for kind in types):
        return Dense(_numbers(name, _exact(name, rows), copy=False))
    if isinstance(rows[0], str | bytes):
        held, kind = ("text", str) if isinstance(rows[0], str) else ("bytes", bytes)
        number = next(number for number, row in enumerate(rows) if not isinstance(row, kind))
        raise DataError(
            f"Column {name!r} holds {held}, but row {number} is {rows[number]!r:.60}. "
            f"Give every row as {kind.__name__}."
        )

    arrays = [_row(name, number, row) for number, row in enumerate(rows)]
    # An empty list has no dtype or inner shape of its own, so it has no say in the column's.
    filled = [number for number, array in enumerate(arrays) if array.shape != (0,)] or [0]
    model = arrays[filled[0]]
    for number in filled if model.ndim else range(len(arrays)):
        if (arrays[number].ndim, arrays[number].shape[1:]) != (model.ndim, model.shape[1:]):
            raise DataError(
                f"Column {name!r} has shape {model.shape} in row {filled[0]}, but "
                f"{arrays[number].shape} in row {number}. Rows may differ only in the size of "
                "their first dimension."
            )
    if len({array.shape for array in arrays}) == 1:
        return Dense(_numbers(name, np.stack(arrays), copy=False))
    values = np.concatenate([arrays[number] for number in filled])
    return Ragged(_numbers(name, values, copy=False), offsets_of(list(map(len, arrays))))


def _row(name: str, number: int, row: Any) -> Array:
    try:
        array = _exact(name, row) if isinstance(row, list | tuple) else as_array(name, row)
    except DataError:
        raise
    except ValueError:  # Lists of unequal length within the row.
        array = np.array(None)
    if array.dtype.kind not in "biufc":
        raise DataError(
            f"Column {name!r} has {row!r:.60} in row {number}. A column holds numbers, arrays of "
            "numbers, str or bytes, and one kind throughout. Write a missing number as NaN."
        )
    return array


def _exact(name: str, numbers: Sequence[Any]) -> Array:
    array = np.array(numbers)
    inexact = array.size and array.dtype.kind in "fO"
    if inexact and all(isinstance(item, int | np.integer) for item in numbers):
        with suppress(OverflowError):  # NumPy makes floats of any mix of uint64 and int64.
            return np.array([int(item) for item in numbers], np.int64)
        raise DataError(
            f"Column {name!r} has integers from {min(numbers)} to {max(numbers)}, which do not "
            "fit in int64. Store them as str, or as an array of the dtype that you mean."
        )
    return array
