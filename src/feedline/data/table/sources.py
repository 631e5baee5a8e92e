"""Columns from other libraries' data: frames, torch datasets and Ray datasets."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.data.table.columns import Array, Bytes, Column, Dense, Ragged, Text, offsets_of
from feedline.data.table.convert import as_array, as_column, is_instance
from feedline.errors import ArgumentError, DataError

if TYPE_CHECKING:
    import polars as pl


def frame_columns(frame: Any) -> dict[str, Column]:
    """The columns of a polars, pandas or Arrow table. They may share its memory."""
    if is_instance(frame, "pandas", "DataFrame"):
        return _unique((str(name), _from_pandas(str(name), data)) for name, data in frame.items())
    if is_instance(frame, "pyarrow", "Table") or is_instance(frame, "pyarrow", "RecordBatch"):
        pairs = zip(frame.column_names, frame.columns, strict=True)
        return _unique((name, _from_arrow(name, data)) for name, data in pairs)
    if is_instance(frame, "polars", "LazyFrame"):
        frame = frame.collect()
    if is_instance(frame, "polars", "DataFrame"):
        return {series.name: _from_polars(series.name, series) for series in frame}
    raise ArgumentError(
        f"Table.from_frame takes a polars, pandas or Arrow table, not a {type(frame).__name__}. "
        "For a dict of columns, use Table(columns)."
    )


def ray_columns(dataset: Any) -> dict[str, Column]:
    if not hasattr(dataset, "iter_batches"):
        raise ArgumentError(
            f"Table.from_ray takes a Ray dataset or a shard of one, not a {type(dataset).__name__}."
        )
    # Ray's own batching reconciles blocks whose types or tensor shapes differ.
    for batch in ray_batches(dataset, sys.maxsize):
        return frame_columns(batch)
    schema = dataset.schema()
    if schema is None or not schema.names:
        raise DataError("The Ray dataset has no rows and no schema, so its columns are unknown.")
    return frame_columns(schema.base_schema.empty_table())


def ray_batches(data: Any, batch_size: int | None) -> Iterator[Any]:
    """Yield a Ray dataset or shard as Arrow tables: whole blocks, if `batch_size` is None."""
    batches = partial(data.iter_batches, batch_size=batch_size, batch_format="pyarrow")
    if not hasattr(data, "context"):  # A shard, whose order its owner has set.
        yield from batches()
        return
    # Ranks and resumed runs each execute the dataset, and must find its rows in the same order.
    options = data.context.execution_options
    before, options.preserve_order = options.preserve_order, True
    try:
        yield from batches()
    finally:
        options.preserve_order = before


def dataset_columns(
    dataset: Any, names: Sequence[str] | None, num_workers: int
) -> dict[str, list[Any]]:
    # An IterableDataset inherits a __getitem__ that only raises.
    is_stream = is_instance(dataset, "torch.utils.data", "IterableDataset")
    if is_stream or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise ArgumentError(
            f"Table.from_dataset needs a dataset with __len__ and __getitem__, which a "
            f"{type(dataset).__name__} lacks. Write a stream of rows with TableWriter."
        )
    if not isinstance(num_workers, int | np.integer) or num_workers < 0:
        raise ArgumentError(f"num_workers is {num_workers!r}, but must be 0 or more.")
    if len(dataset) == 0:
        raise DataError("The dataset has no samples, so its columns are unknown.")
    columns: dict[str, list[Any]] = {}
    for row, sample in enumerate(_samples(dataset, num_workers)):
        if row == 0:
            if names is not None and (isinstance(names, str) or len(names) != len(sample)):
                raise ArgumentError(
                    f"columns is {names!r}, but a sample has the {len(sample)} fields "
                    f"{list(sample)}. Give a list with a name for each."
                )
            columns = {name: [] for name in sample}
        if sample.keys() != columns.keys():
            raise DataError(
                f"Sample 0 has the fields {list(columns)}, but sample {row} has {list(sample)}. "
                "All samples must have the same."
            )
        for name, value in sample.items():
            columns[name].append(value)
    return columns if names is None else _unique(zip(names, columns.values(), strict=True))


class _Flattened:
    """A dataset that copies each sample of another into a flat dict."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> dict[str, Any]:
        sample = self.dataset[row]
        fields = sample if isinstance(sample, Mapping | tuple) else (sample,)
        if isinstance(sample, list) and not all(isinstance(item, int | float) for item in sample):
            fields = tuple(sample)
        return _unique(_leaves("", fields))


def _samples(dataset: Any, num_workers: int) -> Iterator[dict[str, Any]]:
    flattened: Any = _Flattened(dataset)
    if num_workers == 0:
        return map(flattened.__getitem__, range(len(flattened)))
    from torch.utils.data import DataLoader

    size = min(64, -(-len(flattened) // num_workers))
    loader = DataLoader(flattened, size, num_workers=num_workers, collate_fn=list)
    return (sample for batch in loader for sample in batch)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | tuple):
        keys = getattr(value, "_fields", range(len(value)))
        for key, item in (
            value.items() if isinstance(value, Mapping) else zip(keys, value, strict=True)
        ):
            yield from _leaves(f"{name}.{key}" if name else str(key), item)
    elif isinstance(value, np.generic):
        yield name, value
    elif hasattr(value, "__array_interface__") or hasattr(value, "__array__"):
        yield name, as_array(name, value).copy()  # A dataset may fill one buffer again and again.
    else:
        yield name, list(value) if isinstance(value, list) else value


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    listed = list(pairs)
    if len(columns := dict(listed)) < len(listed):
        [(name, count)] = Counter(name for name, _ in listed).most_common(1)
        raise DataError(f"{count} columns are named {name!r}. Give each a name of its own.")
    return columns


def _missing(name: str, row: int) -> DataError:
    return DataError(
        f"Column {name!r} has a missing value in row {row}, and only floats can hold one (as NaN). "
        "Fill the missing values, drop their rows, or cast the column to float."
    )


def _no_tensor(name: str, dtype: object) -> DataError:
    return DataError(
        f"Column {name!r} holds {dtype}, which no tensor can. "
        "Cast the column to numbers or strings, or drop it."
    )


def _from_pandas(name: str, series: Any) -> Column:
    if hasattr(series.dtype, "pyarrow_dtype"):
        return _from_arrow(name, series.array.__arrow_array__())
    dtype = getattr(series.dtype, "numpy_dtype", series.dtype)
    if dtype.kind == "f":
        return as_column(name, series.to_numpy(dtype, na_value=np.nan), copy=False)
    if (missing := series.isna().to_numpy()).any():
        raise _missing(name, missing.argmax())
    return as_column(name, series.to_numpy(), copy=False)


def _from_arrow(name: str, data: Any) -> Column:
    import polars as pl
    import pyarrow as pa

    from feedline.data.table.arrow import is_rare

    if is_rare(data.type):
        raise _no_tensor(name, data.type)
    if not isinstance(data.type, pa.BaseExtensionType):
        return _from_polars(name, pl.Series(data))
    # Tensors are extension types: Arrow's own, and Ray's of fixed and of varying shape.
    chunks = [chunk for chunk in getattr(data, "chunks", [data]) if len(chunk)]
    if data.null_count:
        raise _missing(name, data.is_null().index(True).as_py())
    if not chunks:
        dtype = getattr(data.type, "value_type", pa.float64()).to_pandas_dtype()
        shape = [size or 0 for size in getattr(data.type, "shape", ())]  # None is "any size".
        return Dense(np.empty((0, *shape), dtype))
    arrays = [
        chunk.to_numpy_ndarray()
        if hasattr(chunk, "to_numpy_ndarray")
        else chunk.to_numpy(zero_copy_only=False)
        for chunk in chunks
    ]
    column = as_column(name, arrays[0] if len(arrays) == 1 else np.concatenate(arrays), copy=False)
    if isinstance(column, Dense) and arrays[0].dtype == object and column.values.ndim > 1:
        return Ragged.from_dense(column.values)  # The type says ragged, whatever these rows are.
    return column


def _from_polars(name: str, series: "pl.Series") -> Column:
    import polars as pl

    if series.has_nulls() and not series.dtype.is_float():
        raise _missing(name, series.is_null().arg_true()[0])
    if series.dtype in (pl.String, pl.Categorical, pl.Enum):
        return Text.from_strings(series.cast(pl.String).to_list())
    if series.dtype == pl.Binary:
        return Bytes.from_bytes(series.to_list())
    if series.dtype == pl.Object:
        return as_column(name, series.to_list(), copy=False)
    if series.dtype == pl.List:
        values, lengths = _items(series)
        return Ragged(_block(name, values), offsets_of(lengths))
    return Dense(_block(name, series))


def _items(series: "pl.Series") -> tuple["pl.Series", Array]:
    """The items of all lists, end to end, and the length of each list."""
    lengths = series.list.len()
    return series.filter(lengths > 0).explode(), lengths.to_numpy()


def _block(name: str, series: "pl.Series") -> Array:
    """Convert a series of numbers, or of lists of equal length, to an array."""
    import polars as pl

    dtype = series.dtype
    if series.has_nulls() and not dtype.is_float():
        raise DataError(f"Column {name!r} has missing values within its lists. Fill or drop them.")
    if isinstance(dtype, pl.List | pl.Array):
        values, lengths = _items(series.arr.to_list() if isinstance(dtype, pl.Array) else series)
        length = dtype.size if isinstance(dtype, pl.Array) else int(lengths.max(initial=0))
        if (lengths != length).any():
            raise DataError(
                f"Column {name!r} has inner lists of lengths {lengths.min()} to {length}. "
                "Rows may differ only in the size of their first dimension."
            )
        block = _block(name, values)
        return block.reshape(len(series), length, *block.shape[1:])
    if dtype == pl.Null:  # Only empty lists were seen.
        return np.empty(0)
    if not (dtype.is_integer() or dtype.is_float() or dtype == pl.Boolean) or dtype in (
        pl.Int128,
        pl.UInt128,
    ):
        raise _no_tensor(name, dtype)
    return series.to_numpy()
