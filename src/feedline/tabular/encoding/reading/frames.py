"""This module reads data frames, which are in memory or scan a file."""

import io
from collections import deque
from collections.abc import Callable, Iterator, Sequence, Sized, ValuesView
from itertools import islice
from typing import Any

import numpy as np
import polars as pl

from feedline.data.table.convert import is_sparse_matrix
from feedline.errors import ArgumentError, DataError
from feedline.tabular.encoding.cells.objects import is_column, is_value, listed, needs_listing
from feedline.tabular.encoding.cells.sparse import (
    Entries,
    SparseRows,
    is_sparse,
    sparse_series,
)
from feedline.tabular.encoding.cells.spelling import as_text
from feedline.tabular.encoding.cells.typed import unwrapped
from feedline.tabular.encoding.reading.arrays import MayStack, never, stacked
from feedline.tabular.encoding.reading.chunk import (
    CHUNK_BYTES,
    Chunk,
    Likely,
    Omission,
    SourceLocation,
    chunk_bytes,
)
from feedline.tabular.encoding.reading.header import TIME_INDEX, checked_names
from feedline.tabular.encoding.reading.records import records_frame
from feedline.tabular.encoding.rules import Rules

FRAME_NAME = "the data frame"
_PROBE_ROWS = 256
_MOST_DENSIFIED = 1 << 27
_POLARS_ERRORS = pl.exceptions.PolarsError, pl.exceptions.PanicException


class FramePart:
    """This part is a frame in memory, or a lazy one that is streamed."""

    notices: Sequence[str] = ()

    def __init__(self, frame: pl.DataFrame | pl.LazyFrame, name: str, rules: Rules) -> None:
        self._frame, self._name, self._rules = frame, name, rules
        stored = frame.collect_schema().names()
        self._positions = {name: position for position, name in enumerate(stored)}
        self._stored = dict(zip(checked_names(stored, name), stored, strict=True))
        self._stored.pop("", None)
        if len(self._stored) < len(stored):
            self.notices = [Omission("Left out a column that has no name.")]
        self.columns = list(self._stored)

    def chunks(self, columns: Sequence[str], likely: Likely) -> Iterator[Chunk]:
        stored = [self._stored[name] for name in columns]
        frame = self._frame.lazy()
        total = frame.select(pl.len()).collect().item()
        if len(stored) < len(self._positions):
            # By position, since polars takes names such as `^a$` and `*` for patterns.
            frame = frame.select(pl.nth([self._positions[name] for name in stored]))
        # A short file is read once, since the probe would read most of it.
        held = isinstance(self._frame, pl.DataFrame) or total <= 2 * _PROBE_ROWS
        whole = frame.collect() if held else None
        probe = frame.head(_PROBE_ROWS).collect() if whole is None else whole.head(_PROBE_ROWS)
        if whole is not None and any(isinstance(dtype, SparseRows) for dtype in whole.dtypes):
            probe = whole  # Its first rows may be all but empty.
        budget = chunk_bytes(len(columns), self._rules)
        size = max(int(budget * len(probe) // max(probe.estimated_size(), 1)), 1)
        if whole is None and total <= size:
            whole = frame.collect()
        pieces = (
            frame.collect_batches(chunk_size=size) if whole is None else whole.iter_slices(size)
        )
        done = 0
        for piece in pieces:
            piece = piece[stored]
            piece.columns = list(columns)
            location = SourceLocation(self._name, "row", range(done + 1, done + len(piece) + 1))
            done += len(piece)
            yield Chunk(piece, location, done / max(total, 1))


def as_frame(data: Any, may_stack: MayStack = never) -> pl.DataFrame:
    """Return a polars frame from one of polars, pandas or Arrow, a dict of columns, or records."""
    if isinstance(data, pl.DataFrame):
        return data
    if isinstance(data, pl.LazyFrame):
        return data.collect()
    if isinstance(data, list | tuple):
        return records_frame(data, may_stack)
    if hasattr(data, "iloc") and hasattr(data, "columns"):
        return _from_pandas(data, may_stack)
    if is_sparse_matrix(data):
        raise ArgumentError(
            "The data is a sparse matrix alone. Give a dict of columns, such as "
            "{'X': matrix, 'label': labels}."
        )
    if not isinstance(data, dict) and not hasattr(data, "__arrow_c_stream__"):
        raise ArgumentError(
            f"The data is a {type(data).__name__}. Give a path, a dict of columns, "
            "a list of dicts, or a data frame of polars, pandas or Arrow."
        )
    if isinstance(data, dict):
        data = {name: _column(name, cells) for name, cells in data.items()}
        _refuse_transposed(data)
    try:
        if not isinstance(data, dict) and not hasattr(data, "dtype"):  # A series is no table.
            from feedline.tabular.encoding.reading.arrow import from_stream

            return from_stream(data)
        return pl.DataFrame(data, strict=False)
    except (*_POLARS_ERRORS, TypeError, ValueError, NotImplementedError) as error:
        raise DataError(f"The data does not form a table: {error}") from error


def _column(name: str, cells: Any) -> Any:
    """polars would repeat an unknown object in every row, or spell one that is among values."""
    if is_sparse_matrix(cells):
        return sparse_series(name, cells)
    if not is_column(cells):
        raise DataError(
            f"The column {name!r} is an object ({type(cells).__name__}) that is no supported kind "
            "of column. Give a list, an array, a series or a sparse matrix, with a row for each "
            "example."
        )
    if isinstance(cells, np.matrix):  # This is what todense() gives.
        return np.asarray(cells)
    if isinstance(cells, Iterator | deque | ValuesView):
        cells = list(cells)
    if isinstance(cells, list | tuple) or str(getattr(cells, "dtype", "")) == "object":
        if any(map(needs_listing, islice(cells, _PROBE_ROWS))):
            cells = list(map(listed, cells))
        if (objects := _objects(name, cells)) is not None:
            return objects
    return cells


def _refuse_transposed(columns: dict[str, Any]) -> None:
    sized = (c for c in columns.values() if isinstance(c, Sized) and not isinstance(c, str | bytes))
    lengths = {len(cells) for cells in sized if getattr(cells, "ndim", 1)}
    for name, cells in columns.items():
        dtype = getattr(cells, "dtype", None)
        shape: Any = getattr(cells, "shape", ())
        if isinstance(dtype, SparseRows):
            shape = len(cells), dtype.width
        if len(shape) == 2 and lengths - {shape[0]} == {shape[1]}:
            raise DataError(
                f"The data does not form a table: {name!r} has the shape {list(shape)}, but "
                f"another column has {shape[1]:,} rows. Transpose it, so that a row is an example."
            )


def _objects(name: str, cells: Any) -> pl.Series | None:
    """Return the cells as objects, if one is no value. Dicts alone are left to become structs."""
    kinds = set(map(type, cells)) - {type(None), float}
    if kinds <= {str, int, bool} or kinds == {dict} or all(map(is_value, cells)):
        return None
    return pl.Series(name, list(cells), pl.Object)


def with_time_index(data: Any, rules: Rules) -> Any:
    """Give pandas' unnamed index of dates a name, so that it is read and can decide the split."""
    if not (rules.infers_split and hasattr(data, "iloc") and hasattr(data, "columns")):
        return data
    import pandas as pd

    is_time = isinstance(data.index, pd.DatetimeIndex | pd.PeriodIndex)
    return data.rename_axis(TIME_INDEX) if is_time and data.index.name is None else data


def _from_pandas(frame: Any, may_stack: MayStack) -> pl.DataFrame:
    sparse = sum(str(dtype).startswith("Sparse[") for dtype in frame.dtypes)
    if sparse * len(frame) > _MOST_DENSIFIED:
        raise DataError(
            f"The data frame's {sparse:,} sparse columns would each be made dense. Give them as "
            "one matrix in a dict of columns, as in {'X': frame[names].sparse.to_coo(), ...}."
        )
    named = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(named) if named else frame
    names = checked_names([str(name) for name in frame.columns], FRAME_NAME)
    columns = zip(names, frame.items(), strict=True)
    return pl.DataFrame(
        [_pandas_column(name, cells, may_stack).alias(name) for name, (_, cells) in columns]
    )


def _pandas_column(name: str, column: Any, may_stack: MayStack) -> pl.Series:
    if str(column.dtype).startswith("Sparse["):
        column = column.sparse.to_dense()
    may_be_arrays = column.dtype == object and may_stack(name)
    if may_be_arrays and (arrays := stacked(name, column.to_numpy())) is not None:
        return arrays
    if hasattr(column.dtype, "pyarrow_dtype"):
        from feedline.data.table.arrow import in_common_type, is_rare

        if is_rare(column.dtype.pyarrow_dtype):
            return pl.Series(in_common_type(name, column.array.__arrow_array__()))
    try:
        cells = pl.Series(column).alias("cells")
        # polars keeps a pandas category only if its values are text.
        return (
            as_text(unwrapped(cells)).cast(pl.Categorical) if column.dtype == "category" else cells
        )
    except (
        *_POLARS_ERRORS,
        TypeError,
        ValueError,
        OverflowError,
        NotImplementedError,
    ):
        # Objects of mixed types are read as a file would have them.
        pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
        spelled = [None if absent else _spelled(cell) for cell, absent in pairs]
        return pl.Series(spelled, dtype=pl.String if is_value(spelled) else pl.Object)


def _spelled(cell: Any) -> Any:
    if not is_value(cell):
        return cell
    return str(cell.tolist() if hasattr(cell, "tolist") else cell)


def feed_frame(frame: pl.DataFrame, update: Callable[[Any], object]) -> None:
    """Pass bytes to `update` that depend on the frame's content, not on its layout in memory."""
    update(repr((frame.shape, list(frame.schema.items()))).encode())
    for column in frame:
        if is_sparse(column):
            step = max(int(CHUNK_BYTES * len(column) // max(column.estimated_size(), 1)), 1)
            for start in range(0, len(column), step):
                for array in Entries.of(column[start : start + step])[:3]:
                    update(array.data)
            continue
        for piece in column.to_frame("cells").iter_slices(1 << 16):
            cells = unwrapped(piece.to_series().alias("cells"))
            update(cells.is_null().to_numpy().tobytes())
            while isinstance(cells.dtype, pl.List | pl.Array):
                cells = cells.arr.to_list() if isinstance(cells.dtype, pl.Array) else cells
                update(cells.list.len().fill_null(0).to_numpy().tobytes())
                cells = cells.explode()
            if cells.dtype.is_numeric() and not cells.dtype.is_decimal():
                update(cells.is_null().to_numpy().tobytes())
                update(cells.fill_null(0).to_numpy().tobytes())
            elif cells.dtype in (pl.Object, pl.Binary, pl.Null) or cells.dtype.is_nested():
                update(repr(cells.to_list()).encode())
            else:
                buffer = io.BytesIO()
                cells.to_frame().write_ndjson(buffer)
                update(buffer.getbuffer())
