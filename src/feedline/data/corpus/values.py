"""Arrow tables as the columns of a batch, and back.

Numbers and lists of numbers become tensors, in which a null float is NaN and a null list is empty.
All else becomes Python values, with None for null, and so do integers that have nulls.

This runs in threads beside forks, where an import can hang the child. pyarrow imports pandas when
it first converts Python values, so tensors, text and bytes are converted through their buffers.
"""

from bisect import bisect_left
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data.corpus.base import Columns, Types, no_rows, typed
from feedline.data.table.columns import (
    NULL,
    Array,
    Column,
    Dense,
    Ragged,
    Text,
    Values,
    offsets_of,
)
from feedline.data.table.content import StoredType
from feedline.data.table.tagged_json import decode, encode
from feedline.errors import DataError

TEXT = StoredType("text", "uint8", ())
BYTES = StoredType("bytes", "uint8", ())
VALUES = StoredType("values", "uint8", ())

_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.ListViewType, pa.LargeListViewType)
_MISFITS = (pa.ArrowException, ValueError, TypeError, OverflowError)


class _MixedScalar(pa.ExtensionScalar):  # type: ignore[misc]
    def as_py(self, **options: Any) -> Any:
        return self.value and decode(self.value.as_py().decode("utf-8", "surrogatepass"))


class MixedType(pa.ExtensionType):  # type: ignore[misc]
    """The Arrow type of Python values that share no other, such as numbers beside text."""

    def __init__(self) -> None:
        super().__init__(pa.large_binary(), "feedline.mixed")

    def __arrow_ext_serialize__(self) -> bytes:
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage: Any, serialized: bytes) -> "MixedType":
        return cls()

    def __arrow_ext_scalar_class__(self) -> type:
        return _MixedScalar


MIXED = MixedType()
pa.register_extension_type(MIXED)


def binary_array(rows: Sequence[bytes | memoryview | None]) -> Any:
    """Return an Arrow array of bytes. It copies them only once, unlike `pa.array`."""
    is_valid = np.packbits([row is not None for row in rows] or [False], bitorder="little")
    offsets = offsets_of([0 if row is None else len(row) for row in rows])
    buffers = is_valid, offsets, b"".join(filter(None, rows))
    return pa.Array.from_buffers(pa.large_binary(), len(rows), list(map(pa.py_buffer, buffers)))


def mixed_array(values: Iterable[Any]) -> Any:
    """Return an Arrow array that gives back exactly these values.

    >>> mixed_array([1, "a", None, 2**70]).to_pylist()
    [1, 'a', None, 1180591620717411303424]
    """
    rows = [None if v is None else encode(v).encode("utf-8", "surrogatepass") for v in values]
    return MIXED.wrap_array(binary_array(rows))


def exact_array(values: list[Any]) -> Any:
    """Return an Arrow array of the values, which is a mixed one if another would change them."""
    kinds = set(map(type, values)) - {type(None)}
    # pyarrow would turn a boolean among floats into one of them.
    if (len(kinds) < 2 or kinds == {int, float}) and not {bool, float} <= _kinds_within(values):
        with suppress(*_MISFITS):
            return pa.array(values)
    return mixed_array(values)


def _kinds_within(value: Any) -> set[type]:
    if not isinstance(value, list | dict):
        return {type(value)}
    return set().union(*map(_kinds_within, value.values() if isinstance(value, dict) else value))


@cache
def preload() -> None:
    """Make pyarrow import now what it needs to convert Python values. Call it before threads do."""
    pa.array([{"a": 0.5}]).to_pylist()
    with suppress(*_MISFITS):  # The machine may know no time zones.
        pa.array([0], pa.timestamp("ns", "Europe/Paris")).to_pylist()


def to_columns(table: Any, types: Types | None, where: Callable[[int], str]) -> Columns:
    """Turn an Arrow table into columns, in which a struct's fields have dotted names.

    With `types`, the columns are those. A value that they cannot hold exactly is an error, for
    which `where` names the place of a row.
    """
    found = _by_name(table, types)
    if types is None:
        types = {name: _type_of(array) for name, array in found.items()}
    return {name: _conformed(name, found[name], kind, where) for name, kind in types.items()}


def to_all_columns(table: Any, types: Types, where: Callable[[int], str]) -> Columns:
    """Like `to_columns`, but what `types` lacks or cannot hold is kept as Python values."""
    columns = {}
    for name, array in _by_name(table, types).items():
        if name in types or not _is_empty(array):
            try:
                columns[name] = _column(array, types.get(name, VALUES))
            except _MISFITS:
                columns[name] = _conformed(name, array, VALUES, where)
    return columns


def from_python(values: list[Any], usual: StoredType) -> Column:
    """Return a column of the `usual` type if that holds the values, or else of a wider one.

    >>> integers = StoredType("dense", "int64", ())
    >>> [str(StoredType.of(from_python([1, x], integers))) for x in (2.0, 0.5, None)]
    ['int64', 'float64', 'object']
    """
    array = exact_array(values)
    with suppress(*_MISFITS):
        return _column(array, usual)
    # A null alone makes no floats of integers.
    if usual.kind in ("dense", "ragged") and float in _kinds_within(values):
        with suppress(*_MISFITS):
            return _column(array, replace(usual, dtype="float64"))
    return Values.from_values(values)


def _by_name(table: Any, types: Types | None) -> dict[str, Any]:
    """Return the table's arrays and its structs' fields, with nulls for those that it lacks."""
    found: dict[str, Any] = {}
    for outer, whole in flattened(table.column_names, table.columns, types or ()):
        for name, array in _mixed_fields(outer, whole, types or {}):
            if found.setdefault(name, array) is not array and (types is None or name in types):
                raise DataError(f"Two columns or fields are named {name!r}. Rename one in a map().")
    return dict.fromkeys(types or (), pa.nulls(len(table))) | found


def _mixed_fields(name: str, array: Any, types: Types) -> Iterator[tuple[str, Any]]:
    """Yield the fields of a mixed array's objects if `types` has some, and its other values."""
    if array.type == MIXED and name not in types and any(n.startswith(f"{name}.") for n in types):
        rows = array.to_pylist()
        objects = [row if isinstance(row, dict) else {} for row in rows]
        for key in dict.fromkeys(key for each in objects for key in each):
            field = mixed_array(each.get(key) for each in objects)
            yield from _mixed_fields(f"{name}.{key}", field, types)
        array = mixed_array(None if isinstance(row, dict) else row for row in rows)
    yield name, array


def common_types(tables: Sequence[Any]) -> dict[str, StoredType]:
    """Return the columns of all the tables, each with the first of its types that fits them all.

    >>> types = common_types([pa.table({"x": [1]}), pa.table({"x": [0.5], "y": ["a"]})])
    >>> {name: str(kind) for name, kind in types.items()}
    {'x': 'float64', 'y': 'str'}
    """
    names: dict[str, None] = {}
    for table in tables:
        own = flattened(table.column_names, table.columns, names)
        names |= {name: None for name, array in own if table is tables[0] or not _is_empty(array)}
    found = [dict(flattened(table.column_names, table.columns, names)) for table in tables]
    types = {}
    for name in names:
        if any(name in own for own in found):  # Otherwise it is a field of a column that is whole.
            arrays = [own.get(name, pa.nulls(1)) for own in found]
            kinds = (kind for kind in dict.fromkeys(map(_type_of, arrays)) if kind != VALUES)
            types[name] = next((k for k in kinds if all(_fits(a, k) for a in arrays)), VALUES)
    return types


def _is_empty(array: Any) -> bool:
    return bool(array.null_count == len(array) or array.type == pa.struct([]))


def to_arrow(columns: Columns) -> Any:
    """Return columns that have no nulls as an Arrow table. A complex number becomes a pair."""
    return pa.Table.from_arrays(list(map(_arrow_array, columns.values())), list(columns))


def schema_of(types: Types) -> Any:
    return to_arrow(no_rows(types)).schema


def without_columns(rows: int) -> Any:
    return pa.Table.from_arrays([pa.nulls(rows)], [""]).select([])


def flattened(
    names: Iterable[str], arrays: Iterable[Any], whole: Container[str] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield the arrays by name, with the fields of each struct that is not to stay `whole`."""
    for name, array in zip(names, arrays, strict=True):
        if has_fields(array.type) and name not in whole:
            inner = [f"{name}.{field.name}" for field in array.type]
            yield from flattened(inner, array.flatten(), whole)
        else:
            yield name, array


def has_fields(kind: Any) -> bool:
    return bool(pa.types.is_struct(kind) and kind.num_fields)


def stored_type(kind: Any, *, has_nulls: bool = False) -> StoredType:
    """Return the type that a column of an Arrow type has in a batch."""
    kind = decoded_type(kind)
    if kind in _TEXT:
        return TEXT
    if kind in _BINARY or pa.types.is_fixed_size_binary(kind):
        return BYTES
    is_ragged = _is_list(kind)
    inner, shape = _shaped(kind.value_type if is_ragged else kind)
    if not _is_number(inner) or (has_nulls and not pa.types.is_floating(inner)):
        return VALUES
    return StoredType("ragged" if is_ragged else "dense", _dtype(inner).name, shape)


def decoded_type(kind: Any) -> Any:
    is_encoded = pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind)
    return kind.value_type if is_encoded else kind


def _is_list(kind: Any) -> bool:
    return isinstance(kind, _LISTS) and not pa.types.is_map(kind)


def _is_number(kind: Any) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def _dtype(kind: Any) -> np.dtype:
    dtype: np.dtype = np.dtype(kind.to_pandas_dtype())
    return dtype


def _shaped(kind: Any) -> tuple[Any, tuple[int, ...]]:
    """Return the type of the numbers in a value of fixed shape, and that shape."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return kind.value_type, tuple(kind.shape[axis] for axis in _axes(kind))
    if not pa.types.is_fixed_size_list(kind):
        return kind, ()
    inner, shape = _shaped(kind.value_type)
    return inner, (kind.list_size, *shape)


def _axes(tensor: Any) -> Sequence[int]:
    return tensor.permutation or range(len(tensor.shape))


def _type_of(array: Any) -> StoredType:
    kind = stored_type(array.type)
    if kind.kind in ("dense", "ragged") and not _fits(array, kind):
        return VALUES
    return kind


def _fits(array: Any, kind: StoredType) -> bool:
    try:
        _column(array, kind)
    except _MISFITS:
        return False
    return True


def _conformed(name: str, array: Any, kind: StoredType, where: Callable[[int], str]) -> Column:
    try:
        return _column(array, kind)
    except _MISFITS as error:
        cause = error
    row = bisect_left(range(len(array) - 1), True, key=lambda n: not _fits(array[: n + 1], kind))
    try:
        value = array[row].as_py()
    except _MISFITS:
        raise DataError(
            f"The column {name!r} has a {array.type} in {where(row)} that Python cannot hold "
            f"({cause}). Leave the column out with columns=."
        ) from None
    found = "a missing value" if value is None else f"the value {value!r:.60}"
    raise DataError(
        f"The column {name!r} holds {kind}, but has {found} in {where(row)}. Give it one type in "
        "a map(), drop such rows with filter(), or leave the column out with columns=."
    )


def _column(array: Any, kind: StoredType) -> Column:
    """Convert an array, or raise one of `_MISFITS`."""
    if kind == VALUES:
        return Values.from_values(array.to_pylist())
    array = _plain(array)
    if kind in (TEXT, BYTES):
        return typed(_strings(array, kind), kind)
    if array.type == MIXED:
        array = exact_array(array.to_pylist())
    if kind.kind == "dense":
        return Dense(_numbers(array, kind.shape, np.dtype(kind.dtype)))
    if array.null_count == len(array):
        return Ragged(np.empty((0, *kind.shape), kind.dtype), np.zeros(len(array) + 1, np.int64))
    lengths, items = _lists(array)
    return Ragged(_numbers(items, kind.shape, np.dtype(kind.dtype)), offsets_of(lengths))


def _plain(array: Any) -> Any:
    """Return the values in one chunk, without a dictionary or runs."""
    if pa.types.is_run_end_encoded(array.type):
        array = pc.run_end_decode(array)
    if pa.types.is_dictionary(array.type):
        array = array.cast(array.type.value_type)
    if not isinstance(array, pa.ChunkedArray):
        return array
    if not len(array):
        return pa.nulls(0)
    if array.num_chunks > 1 and array.type in _TEXT + _BINARY:  # They may pass 2 GB together.
        array = array.cast(pa.large_string() if array.type in _TEXT else pa.large_binary())
    return array.chunk(0) if array.num_chunks == 1 else pa.concat_arrays(array.chunks)


def _strings(array: Any, kind: StoredType) -> Ragged:
    if array.null_count == len(array):
        return Text.from_bytes([NULL] * len(array)).utf8
    if array.type == MIXED and kind == TEXT:
        rows = array.to_pylist()
        texts = (NULL if row is None else str.encode(row, "utf-8", "surrogatepass") for row in rows)
        return Text.from_bytes(list(texts)).utf8
    if stored_type(array.type) not in (TEXT, kind):
        raise TypeError
    array = array.cast(pa.large_binary())
    if array.null_count:
        array = pc.coalesce(array, binary_array([NULL])[0])
    _, offsets, content = array.buffers()
    return Ragged(
        np.frombuffer(content or b"", np.uint8),
        np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset),
    )


def _lists(array: Any) -> tuple[Array, Any]:
    """Return the length of each list, which is 0 for a null, and the items of all."""
    if not (_is_list(array.type) or pa.types.is_fixed_size_list(array.type)):
        raise TypeError
    lengths = _to_numpy(pc.list_value_length(array))
    if array.null_count:
        lengths = lengths * _to_numpy(array.is_valid())
    return lengths, _plain(array.flatten())


def _numbers(array: Any, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    count, kind = len(array), array.type
    if not count:
        return np.empty((0, *shape), dtype)
    if array.null_count:
        if dtype.kind != "f":
            raise ValueError
        values = np.full((count, *shape), np.nan, dtype)
        values[_to_numpy(array.is_valid())] = _numbers(array.drop_null(), shape, dtype)
        return values
    if isinstance(kind, pa.FixedShapeTensorType):
        if _shaped(kind)[1] != shape:
            raise ValueError
        values = _numbers(array.storage.flatten(), (), dtype).reshape(count, *kind.shape)
        return np.ascontiguousarray(values.transpose(0, *(axis + 1 for axis in _axes(kind))))
    if shape:
        lengths, items = _lists(array)
        if (lengths != shape[0]).any():
            raise ValueError
        return _numbers(items, shape[1:], dtype).reshape(count, *shape)
    if not _is_number(kind) or (kind == pa.bool_()) != (dtype.kind == "b"):
        raise TypeError
    return _exactly(_to_numpy(array), dtype)


def _exactly(values: Array, dtype: np.dtype) -> Array:
    if values.dtype == dtype:
        return values
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        back = cast.astype(values.dtype)
    if not np.array_equal(back, values, equal_nan=True) or ((cast < 0) != (values < 0)).any():
        raise ValueError
    return cast


def _to_numpy(array: Any) -> Array:
    """Return a view of an array of numbers, with any value in the place of a null."""
    array = _plain(array)
    if array.type == pa.bool_():
        return _to_numpy(array.cast(pa.uint8())).view(bool)
    content = array.buffers()[1] or b""
    return np.frombuffer(content, _dtype(array.type), array.offset + len(array))[array.offset :]


def _arrow_array(column: Column) -> Any:
    if isinstance(column, Values):
        return MIXED.wrap_array(_binary(column.utf8, pa.large_binary()))
    if isinstance(column, Text):
        is_text = StoredType.of(column) == TEXT
        return _binary(column.utf8, pa.large_string() if is_text else pa.large_binary())
    if isinstance(column, Dense):
        return _from_numpy(column.values)
    assert isinstance(column, Ragged)
    return pa.LargeListArray.from_arrays(_from_numpy(column.offsets), _from_numpy(column.values))


def _binary(rows: Ragged, kind: Any) -> Any:
    buffers = [pa.py_buffer(np.ascontiguousarray(part)) for part in (rows.offsets, rows.values)]
    return pa.Array.from_buffers(kind, len(rows), [None, *buffers])


def _from_numpy(values: Array) -> Any:
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag], -1)
    if values.ndim > 1:
        count, size, *rest = values.shape
        items = _from_numpy(values.reshape(count * size, *rest))
        return pa.Array.from_buffers(pa.list_(items.type, size), count, [None], children=[items])
    if values.dtype == bool:
        return _from_numpy(values.view(np.uint8)).cast(pa.bool_())
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)
