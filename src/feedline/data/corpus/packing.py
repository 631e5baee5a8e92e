"""Copying pieces of documents into rows of one length. The callers decide which pieces go where."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np

from feedline.data.corpus.base import Columns, Types, by_value, copy_runs, joined
from feedline.data.order.inputs import whole
from feedline.data.order.permutation import Rows
from feedline.data.order.streams import spread
from feedline.data.table.columns import Array, Column, Dense, Ragged, offsets_of
from feedline.data.table.content import StoredType
from feedline.errors import ArgumentError, DataError, suggest

LABELS = "labels"
IGNORED = -100
"""The label that torch's losses leave out."""

# The documents' bounds in each column that is in memory, without and with a separator.
_bounds: list[WeakKeyDictionary[Ragged, Rows]] = [WeakKeyDictionary(), WeakKeyDictionary()]


class Documents(NamedTuple):
    """Document `i` has its tokens at `values[name][firsts[name][i]:]`. With its separator, it fills
    the places from `bounds[i]` to `bounds[i + 1]` once all are joined.
    """

    values: Mapping[str, Array]
    firsts: Mapping[str, Rows]
    bounds: Rows


class Stretches(NamedTuple):
    """The joined tokens from each of `starts` to its stop, and their `places` in a flat batch."""

    starts: Rows
    stops: Rows
    places: Rows


@dataclass(frozen=True)
class Packing:
    """The columns that are packed, into rows of `length`, with a `separator` after each document.

    The separator goes into the first column that is not the labels, and the others get a 0. Padding
    is 0, also in the positions. Labels are ignored at separators and wherever the position is 0.
    """

    columns: tuple[str, ...]
    length: int
    separator: int | None

    @classmethod
    def of(cls, column: str | Sequence[str], length: int, separator: int | None) -> Self:
        """Check the arguments of `fl.Pack`, as far as that needs no data."""
        names = [column] if isinstance(column, str) else column
        if not (isinstance(names, Sequence) and names and all(isinstance(n, str) for n in names)):
            raise ArgumentError(f"column must be a name or a list of names, not {column!r:.80}.")
        separator = None if separator is None else whole("separator", separator)
        packing = cls(tuple(names), whole("length", length, 1), separator)
        if len({*names, packing.positions}) <= len(names):
            raise ArgumentError(
                f"The columns {list(names)} would give two of one name. Name each once, and leave "
                f"out {packing.positions!r}, which fl.Pack adds."
            )
        return packing

    @property
    def gap(self) -> int:
        return int(self.separator is not None)

    @property
    def positions(self) -> str:
        return f"{self.columns[0]}_positions"

    def describe(self) -> str:
        """Return the settings as loader states hold them, so the text may never change."""
        names = self.columns[0] if len(self.columns) == 1 else list(self.columns)
        return f"{names!r}, {self.length}, separator={self.separator}"

    def types(self, stored: Types) -> Types:
        """Return the types of the packed rows, or raise if such columns cannot be packed."""
        types = {}
        for name in self.columns:
            if name not in stored:
                raise ArgumentError(f"The data has no column {name!r}. {suggest(name, stored)}")
            kind = stored[name]
            if kind.kind != "ragged" and not (kind.kind == "dense" and kind.shape):
                raise ArgumentError(
                    f"The column {name!r} holds {kind}, and fl.Pack needs a list of numbers in "
                    "each row. Tokenize text first."
                )
            dtype = _signed(kind.dtype) if self._is_labels(name) else kind.dtype
            inner = kind.shape[1:] if kind.kind == "dense" else kind.shape
            types[name] = StoredType("dense", dtype, (self.length, *inner))
        if self.separator is not None:
            _check_separator(self.separator, self._tokens, types[self._tokens].dtype)
        return {**types, self.positions: StoredType("dense", "int64", (self.length,))}

    def documents(
        self, columns: Columns, where: Callable[[int], str], rows: Rows | None = None
    ) -> Documents:
        """Return all documents of a block, or some `rows`. `where` names one by its number."""
        lists = {name: _as_ragged(columns[name]) for name in self.columns}
        first = lists[self.columns[0]]
        for name in self.columns[1:]:
            ours, theirs = first.lengths(rows), lists[name].lengths(rows)
            if len(unequal := np.flatnonzero(ours != theirs)):
                row = int(unequal[0])
                raise DataError(
                    f"In {where(row)}, the column {self.columns[0]!r} has {ours[row]:,} values and "
                    f"{name!r} has {theirs[row]:,}. Columns that are packed together must be "
                    "equally long in each row."
                )
        if rows is not None:
            bounds = offsets_of(first.lengths(rows) + self.gap)
        elif not (self.gap or first.offsets[0]):
            bounds = first.offsets
        elif (known := _bounds[self.gap].get(first)) is not None:
            bounds = known
        else:
            bounds = _bounds[self.gap][first] = offsets_of(first.lengths() + self.gap)
        firsts = {n: c.offsets if rows is None else c.offsets[rows] for n, c in lists.items()}
        return Documents({name: column.values for name, column in lists.items()}, firsts, bounds)

    def copy(
        self,
        types: Types,
        count: int,
        blocks: Rows,
        pieces: Stretches,
        read: Callable[[list[int]], Iterable[Documents]],
    ) -> Columns:
        """Return `count` rows of these `types`. What the pieces do not cover is padding.

        Piece `i` counts among the joined tokens of the block `blocks[i]`, and stays within one row.
        `read` is called once, with the blocks' distinct numbers in ascending order.
        """
        size = count * self.length
        is_padded = int((pieces.stops - pieces.starts).sum()) < size
        new = np.zeros if is_padded else np.empty
        flat = {n: new((size, *types[n].shape[1:]), types[n].dtype) for n in self.columns}
        wanted = by_value(blocks)
        documents, order = list(read(list(wanted))), joined(wanted.values())
        edges = np.stack([pieces.starts, pieces.stops - 1], 1)
        # Only the lookups are made block by block, since a block may have just one piece.
        pairs = zip(documents, wanted.values(), strict=True)
        found = joined(d.bounds.searchsorted(edges[own].ravel(), "right") for d, own in pairs)
        counts = np.maximum(found[1::2] - found[::2] + 1, 0)
        numbers = spread(found[::2] - 1, counts)
        cuts = offsets_of(counts)[offsets_of(list(map(len, wanted.values())))]
        chosen = [(d, numbers[a:b]) for d, (a, b) in zip(documents, pairwise(cuts), strict=True)]
        origins = joined(d.bounds[own] for d, own in chosen)
        ends = joined(d.bounds[1:][own] for d, own in chosen)
        runs = _within(Stretches(*(part[order] for part in pieces)), counts, origins, ends)
        lengths = runs.stops - runs.starts
        beginnings = runs.places[(runs.starts == 0) & (lengths > 0)]
        if self.separator is not None:
            lengths -= (is_last := runs.stops == ends - origins)
            separators = (runs.places + lengths)[is_last]
            for name, values in flat.items():
                other = IGNORED if self._is_labels(name) else 0
                values[separators] = self.separator if name == self._tokens else other
        for name, values in flat.items():
            firsts = joined(d.firsts[name][own] for d, own in chosen) + runs.starts
            sources = [d.values[name] for d in documents]
            copy_runs(sources, cuts, firsts, values, runs.places, lengths)
        restarts = np.union1d(beginnings, np.arange(0, size, self.length))
        if is_padded:
            is_padding = np.ones(size, bool)
            is_padding[spread(pieces.places, pieces.stops - pieces.starts)] = False
            is_padding[restarts] = True
            restarts = np.flatnonzero(is_padding)
        if self._is_labels(LABELS) and LABELS in flat:
            flat[LABELS][restarts] = IGNORED
        begun = (restarts % self.length).repeat(np.diff(restarts, append=size))
        flat[self.positions] = positions = begun.reshape(count, self.length)
        np.subtract(np.arange(self.length), positions, out=positions)
        return {name: Dense(flat[name].reshape(count, *types[name].shape)) for name in flat}

    @property
    def _tokens(self) -> str:
        return next(name for name in self.columns if not self._is_labels(name))

    def _is_labels(self, name: str) -> bool:
        """A column that is packed alone holds the tokens, whatever its name."""
        return name == LABELS and len(self.columns) > 1


def split(stretches: Stretches, bounds: Rows) -> tuple[Rows, Stretches]:
    """Cut the stretches at the `bounds` of some parts. Return each piece's part, and the pieces,
    whose starts and stops count from the beginning of their part.
    """
    firsts = bounds.searchsorted(stretches.starts, "right") - 1
    counts = np.maximum(bounds.searchsorted(stretches.stops, "left") - firsts, 0)
    parts = spread(firsts, counts)
    return parts, _within(stretches, counts, bounds[parts], bounds[parts + 1])


def documents_in(bounds: Rows, start: int, stop: int) -> Rows:
    """Return the documents that have some of the joined tokens from `start` to `stop`.

    >>> documents_in(np.array([0, 3, 3, 5, 9]), 2, 5)
    array([0, 2])
    """
    numbers = np.arange(bounds.searchsorted(start, "right") - 1, bounds.searchsorted(stop, "left"))
    return numbers[bounds[numbers + 1] > bounds[numbers]]


def _within(stretches: Stretches, counts: Rows, origins: Rows, ends: Rows) -> Stretches:
    """Cut each stretch into so many pieces, whose parts reach from `origins` to `ends`."""
    starts, stops, places = (np.repeat(values, counts) for values in stretches)
    begins, ends = np.maximum(starts, origins), np.minimum(stops, ends)
    return Stretches(begins - origins, ends - origins, places + begins - starts)


def _as_ragged(column: Column) -> Ragged:
    column = Ragged.from_dense(column.values) if isinstance(column, Dense) else column
    assert isinstance(column, Ragged)
    return column


def _signed(dtype: str) -> str:
    return "int64" if dtype == "uint64" else np.promote_types(dtype, np.int8).name


def _check_separator(separator: int, column: str, dtype: str) -> None:
    if not -(2**63) <= separator < 2**63 or np.array(separator).astype(dtype).item() != separator:
        raise ArgumentError(
            f"The column {column!r} holds {dtype}, which cannot hold separator={separator}. "
            "Choose another token, or store a wider type."
        )
