"""Datasets that never hold a whole column in memory, but can copy out any rows as columns."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple, TypeAlias, TypeGuard, cast

import numpy as np

from feedline.common.identity import Identified
from feedline.data.corpus.read_plan import ReadPlan
from feedline.data.order.counted import Pieces
from feedline.data.order.permutation import Rows
from feedline.data.order.streams import RowOrder, sequential, shuffled, spread
from feedline.data.table import Table
from feedline.data.table.columns import TEXT_KINDS, Array, Column, Dense, Ragged, Text, offsets_of
from feedline.data.table.content import StoredType
from feedline.data.table.selection import as_rows, narrow
from feedline.errors import ArgumentError, DataError

Columns: TypeAlias = Mapping[str, Column]
Types: TypeAlias = Mapping[str, StoredType]

# From this many values in a row, one copy for each row beats one index for each value.
_SLICE_FROM = 48
_ITERATED_ROWS = 256


class UnknownLength(ArgumentError, TypeError):
    """The corpus has no length. Python and the frameworks recognise that by the TypeError."""


class PlannedRows(Identified, ABC):
    """Rows that are made from blocks, and so have an order of their own."""

    @property
    @abstractmethod
    def size(self) -> int | None:
        """The number of rows, or None if that is found only by reading them."""

    @abstractmethod
    def _fingerprint(self) -> str:
        """Return the text by which a loader's state recognises the data."""

    @abstractmethod
    def __getitems__(self, rows: Sequence[int]) -> list[Any]: ...

    def _identity(self) -> object:
        return self._fingerprint()

    def read_plan(self, seed: int | None) -> ReadPlan | None:
        """Return an order that needs few blocks at a time, or None if nothing is fetched.

        Without a `seed`, it is the stored order.
        """
        return None

    def located(self, pieces: Pieces) -> Any:
        """Return a dataset of the rows that a plan has found, where the `size` is unknown."""
        raise NotImplementedError

    def refresh(self) -> tuple[str, ...]:
        """Return the steps' identities, and start anew if something that they use has changed."""
        return ()

    def __len__(self) -> int:
        if (size := self.size) is None:
            raise UnknownLength(
                "This corpus has no length and no indices, since its files' metadata do not tell "
                "how many rows it gives. Iterate over it, or pass it to fl.Loader."
            )
        return size

    def __bool__(self) -> bool:
        return self.size != 0

    def __iter__(self) -> Iterator[Any]:
        self.refresh()
        if (size := self.size) is not None:
            for start in range(0, size, _ITERATED_ROWS):
                yield from self._rows(range(start, min(start + _ITERATED_ROWS, size)))
            return
        plan = self.read_plan(None)
        assert plan is not None
        for chunk in plan.chunks(0, 0):
            for start in range(0, len(chunk), _ITERATED_ROWS):
                places = chunk[start : start + _ITERATED_ROWS]
                rows = self.located(plan.pieces(np.zeros_like(places), places))
                yield from (rows[row] for row in range(len(places)))

    def _rows(self, rows: range) -> Iterable[Any]:
        return (self.__getitems__([row])[0] for row in rows)


class Corpus(PlannedRows):
    """The base of `Shards` and `Pack`. Rows and batches are those of a Table with these columns.

    A loader reads it through `types`, `take` and `read_plan`, which a wrapper can pass on.
    """

    @property
    @abstractmethod
    def types(self) -> Types:
        """The type of each column. Unless the files tell them, the first rows are read for it."""

    @abstractmethod
    def take(self, rows: Rows) -> Columns:
        """Copy the rows into new columns."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns."""
        return tuple(self.types)

    def __getitem__(self, key: Any) -> Any:
        """One row or several, as from a Table."""
        if isinstance(key, str):
            raise ArgumentError(
                f"A {type(self).__name__} does not give the whole column {key!r}, which it would "
                f"have to fetch. Choose rows first, as in data[:100][{key!r}]."
            )
        if hasattr(key, "__index__") and not getattr(key, "ndim", 0):
            return self._table([key])[0]
        return self._table(key)[:]

    def __getitems__(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        if not is_corpus(self):
            return [self[row] for row in rows]
        return self._table(rows).__getitems__(range(len(rows)))

    def __repr__(self) -> str:
        rows = "an unknown number of" if self.size is None else self.size
        return f"{type(self).__name__}({rows} rows; {describe(self.types)})"

    def _rows(self, rows: range) -> Iterable[dict[str, Any]]:
        return self._table(slice(rows.start, rows.stop))

    def _table(self, rows: Any) -> Table:
        self.refresh()
        chosen = as_rows(narrow(range(len(self)), rows))
        return Table(self.take(chosen) if len(chosen) else no_rows(self.types), copy=False)


class Part(NamedTuple):
    """Some `rows` of `columns`, and the `places` that they get among the rows of other parts."""

    columns: Columns
    rows: Rows
    places: Rows


def is_corpus(dataset: Any) -> TypeGuard[Corpus]:
    """Tell whether the dataset is a corpus, and no subclass that makes its rows in its own way."""
    return isinstance(dataset, Corpus) and type(dataset).__getitem__ is Corpus.__getitem__


def is_uncounted(dataset: Any) -> TypeGuard[PlannedRows]:
    """Tell whether the dataset is a corpus of feedline's own whose length is unknown."""
    is_own = is_corpus(dataset) if isinstance(dataset, Corpus) else isinstance(dataset, PlannedRows)
    return is_own and dataset.size is None


def steps_of(dataset: Any) -> tuple[str, ...]:
    """Return a value that differs once something has changed that a corpus's steps use."""
    return dataset.refresh() if isinstance(dataset, PlannedRows) else ()


def own_order(dataset: Any, seed: int | None) -> ReadPlan | RowOrder:
    """Return the order of `shuffle=True` for a `seed`, or else the stored order, or its plan.

    Any dataset whose class has a `read_plan` method decides its own order. So a wrapper that keeps
    a corpus's rows in their places keeps its order too, by passing that one method on.
    """
    if not hasattr(type(dataset), "read_plan") or (plan := dataset.read_plan(seed)) is None:
        return sequential(len(dataset)) if seed is None else shuffled(len(dataset), seed)
    assert isinstance(plan, ReadPlan)
    if plan.is_counted and plan.order.size != len(dataset):
        raise DataError(
            f"The {type(dataset).__name__} has {len(dataset)} rows, but its read_plan has "
            f"{plan.order.size}. Only a wrapper that keeps every row can pass that method on."
        )
    if not (plan.is_counted or is_uncounted(dataset)):
        raise ArgumentError(
            f"The {type(dataset).__name__} passes on the read_plan of a corpus whose rows have no "
            "indices. Use the corpus's map(..., cache=False) in place of the wrapper."
        )
    return plan


def identity_of(dataset: Any) -> str | None:
    """Return what a loader's state holds of a dataset whose content is known."""
    if isinstance(dataset, Table):
        return dataset.fingerprint
    return dataset._fingerprint() if isinstance(dataset, PlannedRows) else None


def merge(parts: Sequence[Part], types: Types) -> Columns:
    """Copy the parts' rows into new columns of these `types`."""
    cuts = offsets_of([len(part.rows) for part in parts])
    count, places = cuts[-1], joined(part.places for part in parts)
    merged: dict[str, Column] = {}
    for name, kind in types.items():
        columns: list[Any] = [part.columns[name] for part in parts]
        if kind.kind == "dense":
            values = np.empty((count, *kind.shape), kind.dtype)
            for column, part in zip(columns, parts, strict=True):
                values[part.places] = column.gather(part.rows)
            merged[name] = Dense(values)
            continue
        columns = [column.utf8 if isinstance(column, Text) else column for column in columns]
        pairs = [(column.offsets, part.rows) for column, part in zip(columns, parts, strict=True)]
        starts = joined(own[rows] for own, rows in pairs)
        taken = joined(own[1:][rows] for own, rows in pairs) - starts
        lengths = np.empty(count, np.int64)
        lengths[places] = taken
        offsets = offsets_of(lengths)
        values = np.empty((offsets[-1], *kind.shape), kind.dtype)
        copy_runs([c.values for c in columns], cuts, starts, values, offsets[places], taken)
        merged[name] = typed(Ragged(values, offsets), kind)
    return merged


def joined(arrays: Iterable[Rows]) -> Rows:
    return np.concatenate([np.empty(0, np.int64), *arrays])


def typed(ragged: Ragged, kind: StoredType) -> Column:
    """Return the column of this `kind` that a ragged one holds."""
    return ragged if kind.kind == "ragged" else TEXT_KINDS[kind.kind](ragged)


def copy_runs(
    sources: Sequence[Array], cuts: Rows, starts: Rows, target: Array, places: Rows, lengths: Rows
) -> None:
    """Copy `lengths[i]` values from `source[starts[i]:]` to `target[places[i]:]`, for each `i`.

    Source `n` is that of the runs from `cuts[n]` to `cuts[n + 1]`. A shuffle takes a few runs from
    each of hundreds of sources, so little is done for each source.
    """
    is_flat = all(each.dtype == target.dtype and each.flags.c_contiguous for each in sources)
    if lengths.sum() < _SLICE_FROM * len(lengths):
        to, of = spread(places, lengths), spread(starts, lengths)
        spans = pairwise(offsets_of(lengths)[cuts].tolist())
        for source, (low, high) in zip(sources, spans, strict=True):
            target[to[low:high]] = source.take(of[low:high], 0)
        return
    # Python's own buffers are sliced in half the time that arrays take.
    into, *out_of = (
        array.reshape(-1).view(np.uint8).data if is_flat else cast(Any, array)
        for array in (target, *sources)
    )
    width = target[:1].nbytes if is_flat else 1
    edges = np.stack([places, places + lengths, starts, starts + lengths]) * width
    runs = zip(*edges.tolist(), strict=True)
    for values, count in zip(out_of, np.diff(cuts).tolist(), strict=True):
        for place, end, start, stop in islice(runs, count):
            into[place:end] = values[start:stop]


def by_value(numbers: Rows) -> dict[int, Rows]:
    """Return the places of each distinct number, from the lowest number up.

    >>> by_value(np.array([5, 2, 5]))
    {2: array([1]), 5: array([0, 2])}
    """
    order = numbers.argsort(kind="stable")
    ascending = numbers[order]
    firsts = [0, *(np.flatnonzero(ascending[1:] != ascending[:-1]) + 1).tolist()]
    spans = zip(ascending[firsts].tolist(), firsts, [*firsts[1:], None], strict=True)
    return {number: order[start:stop] for number, start, stop in spans}


def no_rows(types: Types) -> Columns:
    return merge([], types)


def types_of(columns: Columns) -> dict[str, StoredType]:
    return without_sparse({name: StoredType.of(column) for name, column in columns.items()})


def without_sparse(types: dict[str, StoredType]) -> dict[str, StoredType]:
    for name, kind in types.items():
        if kind.kind == "sparse":
            raise DataError(
                f"The column {name!r} is sparse, which Shards, Mix and Pack do not take. Give its "
                "Table to a Loader directly."
            )
    return types


def describe(types: Types) -> str:
    shown = [f"{name}: {kind}" for name, kind in list(types.items())[:8]]
    return ", ".join(shown) + (f" and {len(types) - 8} more" if len(types) > 8 else "")


def difference(one: Types, other: Types) -> tuple[str, str] | None:
    """Say what each side has of the first column in which they differ.

    >>> difference({"x": StoredType("text", "uint8", ())}, {})
    ("the column 'x' as str", "no column 'x'")
    """
    name = next((name for name in {**one, **other} if one.get(name) != other.get(name)), None)
    if name is None:
        return None
    first, second = (
        f"the column {name!r} as {types[name]}" if name in types else f"no column {name!r}"
        for types in (one, other)
    )
    return first, second
