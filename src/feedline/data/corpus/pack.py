"""Pack: documents of any length, joined and cut into rows of one length."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from feedline.data.corpus.base import Columns, Corpus, by_value, copy_runs, identity_of, types_of
from feedline.data.corpus.read_plan import ReadPlan
from feedline.data.corpus.shards.dataset import Shards
from feedline.data.order.inputs import whole
from feedline.data.order.permutation import Rows
from feedline.data.order.streams import spread
from feedline.data.table import Table
from feedline.data.table.columns import Array, Dense, Ragged, offsets_of
from feedline.data.table.content import StoredType
from feedline.data.table.table import storage
from feedline.errors import ArgumentError, DataError, suggest

_RUN = 16
"""So many neighbouring row groups are read in their order. One in each run is fetched twice."""

# The documents' bounds in each column that is in memory, without and with a separator.
_bounds: list[WeakKeyDictionary[Ragged, Rows]] = [WeakKeyDictionary(), WeakKeyDictionary()]


class _Documents(NamedTuple):
    """Document `i` has its tokens at `values[firsts[i]:]`. With its separator, it fills the places
    from `bounds[i]` to `bounds[i + 1]` once all are joined.
    """

    values: Array
    firsts: Rows
    bounds: Rows


class _Stretches(NamedTuple):
    """The joined tokens from each of `starts` to its stop, and their `places` in a flat batch."""

    starts: Rows
    stops: Rows
    places: Rows


class Pack(Corpus):
    """The documents in a `column` of a Table or Shards, joined and cut into rows of `length`.

    A `separator` follows each document. Only the last short row is dropped. `<column>_positions`
    count from 0 at the start of each document, and of each row.

    >>> pack = Pack(Table({"tokens": [[1, 2, 3], [4], [5, 6]]}), "tokens", 4, separator=0)
    >>> pack[:]["tokens"].tolist(), pack[:]["tokens_positions"].tolist()
    ([[1, 2, 3, 0], [4, 0, 5, 6]], [[0, 1, 2, 3], [0, 1, 0, 1]])
    """

    def __init__(
        self, data: Table | Shards, column: str, length: int, *, separator: int | None = None
    ) -> None:
        kind = _column_type(data, column)
        self._data, self._column, self._length = data, column, whole("length", length, 1)
        self._separator = None if separator is None else _check_separator(separator, column, kind)
        self._gap = int(separator is not None)
        inner = kind.shape[1:] if kind.kind == "dense" else kind.shape
        self._types = {
            column: StoredType("dense", kind.dtype, (self._length, *inner)),
            f"{column}_positions": StoredType("dense", "int64", (self._length,)),
        }
        # Where each row group begins among the joined tokens. A Table is one group.
        if isinstance(data, Shards):
            separators = self._gap * data._groups.catalog.starts
            self._bounds = offsets_of(data._items(column)) + separators
        else:
            self._bounds = self._whole_table.bounds[[0, -1]]
        if not len(self):
            raise DataError(
                f"The column {column!r} has {self._bounds[-1]:,} tokens in all, too few for one "
                f"row of {self._length:,}. Choose a shorter length."
            )

    def __len__(self) -> int:
        return int(self._bounds[-1]) // self._length

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_whole_table"}

    def _identity(self) -> str:
        settings = f"{self._column!r}, {self._length}, separator={self._separator}"
        return f"Pack({identity_of(self._data)}, {settings})"

    def read_plan(self, seed: int | None) -> ReadPlan | None:
        if not isinstance(self._data, Shards):
            return None
        starts = np.minimum(-(-self._bounds // self._length), len(self))
        lasts = self._bounds.searchsorted(starts[1:] * self._length - 1, "right") - 1
        reach = np.where(np.diff(starts) > 0, lasts - np.arange(len(lasts)) + 1, 0)
        return self._data._read_plan_of(starts, reach, _RUN, seed)

    def take(self, rows: Rows) -> Columns:
        (name, kind), (positions_name, _) = self._types.items()
        size = len(rows) * self._length
        tokens = np.empty((size, *kind.shape[1:]), kind.dtype)
        starts = rows * self._length
        whole_rows = _Stretches(starts, starts + self._length, np.arange(0, size, self._length))
        groups, pieces = _split(whole_rows, self._bounds)
        wanted, beginnings = by_value(groups), []
        for chosen, documents in zip(wanted.values(), self._read(list(wanted)), strict=True):
            numbers, runs = _split(_Stretches(*(part[chosen] for part in pieces)), documents.bounds)
            lengths = runs.stops - runs.starts
            beginnings.append(runs.places[(runs.starts == 0) & (lengths > 0)])
            if self._separator is not None:
                ends = runs.stops == documents.bounds[numbers + 1] - documents.bounds[numbers]
                lengths -= ends
                tokens[(runs.places + lengths)[ends]] = self._separator
            firsts = documents.firsts[numbers] + runs.starts
            copy_runs(documents.values, firsts, tokens, runs.places, lengths)
        restarts = np.union1d(np.concatenate(beginnings), whole_rows.places)
        positions = spread(np.zeros_like(restarts), np.diff(restarts, append=size))
        return {
            name: Dense(tokens.reshape(len(rows), *kind.shape)),
            positions_name: Dense(positions.reshape(len(rows), self._length)),
        }

    def _read(self, groups: list[int]) -> Iterable[_Documents]:
        if not isinstance(self._data, Shards):
            return [self._whole_table]
        read: Iterator[Columns] = self._data._groups.read(groups)
        return (self._documents(columns, None) for columns in read)

    @cached_property
    def _whole_table(self) -> _Documents:
        assert isinstance(self._data, Table)
        return self._documents(*storage(self._data))

    def _documents(self, columns: Columns, rows: Rows | None) -> _Documents:
        column = columns[self._column]
        column = Ragged.from_dense(column.values) if isinstance(column, Dense) else column
        assert isinstance(column, Ragged)
        if rows is not None:
            bounds = offsets_of(column.lengths(rows) + self._gap)
            return _Documents(column.values, column.offsets[rows], bounds)
        if not (self._gap or column.offsets[0]):
            return _Documents(column.values, column.offsets, column.offsets)
        if (known := _bounds[self._gap].get(column)) is None:
            known = _bounds[self._gap][column] = offsets_of(column.lengths() + self._gap)
        return _Documents(column.values, column.offsets, known)


def _split(stretches: _Stretches, bounds: Rows) -> tuple[Rows, _Stretches]:
    """Cut the stretches at the `bounds` of some parts. Return each piece's part, and the pieces,
    whose starts and stops count from the beginning of their part.
    """
    firsts = bounds.searchsorted(stretches.starts, "right") - 1
    counts = np.maximum(bounds.searchsorted(stretches.stops, "left") - firsts, 0)
    parts = spread(firsts, counts)
    starts, stops, places = (np.repeat(values, counts) for values in stretches)
    origins = bounds[parts]
    begins, ends = np.maximum(starts, origins), np.minimum(stops, bounds[parts + 1])
    return parts, _Stretches(begins - origins, ends - origins, places + begins - starts)


def _column_type(data: Any, column: str) -> StoredType:
    if not isinstance(data, Table | Shards):
        raise ArgumentError(
            f"fl.Pack takes a Table or Shards, not a {type(data).__name__}. Make a Table with "
            "Table(columns) or Table.from_dataset."
        )
    types = data.types if isinstance(data, Shards) else types_of(storage(data).columns)
    if column not in list(types):
        raise ArgumentError(f"The data has no column {column!r}. {suggest(column, types)}")
    kind = types[column]
    if kind.kind != "ragged" and not (kind.kind == "dense" and kind.shape):
        raise ArgumentError(
            f"The column {column!r} holds {kind}, and fl.Pack needs a list of numbers in each row. "
            "Tokenize text before it is stored."
        )
    return kind


def _check_separator(given: Any, column: str, kind: StoredType) -> int:
    separator = whole("separator", given)
    if (
        not -(2**63) <= separator < 2**63
        or np.array(separator).astype(kind.dtype).item() != separator
    ):
        raise ArgumentError(
            f"The column {column!r} holds {kind.dtype}, which cannot hold separator={separator}. "
            "Choose another token, or store a wider type."
        )
    return separator
