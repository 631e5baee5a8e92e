"""A corpus's order together with the blocks that each part of it needs, on each rank."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache
from itertools import zip_longest
from typing import Any, NamedTuple, Protocol

import numpy as np

from feedline.data.corpus.exchange import CountExchange
from feedline.data.order.counted import Pieces
from feedline.data.order.permutation import Rows
from feedline.data.order.steps import Span
from feedline.data.order.streams import RowOrder
from feedline.data.table.columns import Ragged


@dataclass(frozen=True, eq=False)
class Prefetch:
    """The `blocks` that a reader will need, in the order in which it needs them.

    The first `due` of them are in use now, and the first `soon` should be made ahead.
    """

    blocks: Rows
    due: int
    soon: int


class Measure(NamedTuple):
    """A row is `length` items. Those are rows, or a `column`'s values with a `gap` per row."""

    column: str | None = None
    gap: int = 0
    length: int = 1

    def of(self, block: Any) -> int:
        """Return the number of items in some columns, or in an Arrow table."""
        if not isinstance(block, Mapping):
            return len(block)
        if self.column is None:
            return len(next(iter(block.values())))
        column = block[self.column]
        is_ragged = isinstance(column, Ragged)
        values = len(column.flat) if is_ragged else column.values.shape[1] * len(column)
        return int(values + self.gap * len(column))


class Place(NamedTuple):
    """The place after `count` rows from the start of `epoch`, which may lie in a later epoch."""

    epoch: int
    count: int  # type: ignore[assignment]


@dataclass
class RankPass:
    """One rank's pass. Its rows come from the `own` of the batches' so many `lanes`.

    Until it `is_running`, only what the first batch needs is fetched.
    """

    rank: int
    world_size: int
    lanes: int
    own: frozenset[int]
    repeat: bool
    exchange: CountExchange | None
    is_running: bool = False

    def own_of(self, count: int) -> list[int]:
        """Return those of a source's `count` lanes that flow into this rank's."""
        return _flowing_into(self.own, count, self.lanes)

    def usual_of(self, count: int) -> list[int]:
        """Return those of a source's `count` lanes that are this rank's in a usual batch."""
        usual = frozenset(overlap(self.rank, self.world_size, self.lanes))
        return _flowing_into(usual, count, self.lanes)

    def owner(self, lane: int, count: int) -> int:
        """Return the rank that tells the others the counts of one of `count` lanes."""
        return (2 * lane + 1) * self.world_size // (2 * count)


class SavedOrder(NamedTuple):
    """What a loader's state holds of a plan: its order's `name`, and the result of `dump`."""

    name: str
    windows: Any = None


class StoredRow(NamedTuple):
    """A row of a `file`, counted from 0. Without a file, it is an index into the data."""

    file: str | None
    row: Any


class Provenance(Protocol):
    """What has become of a corpus's stored rows."""

    def of_rows(self, rows: Rows) -> list[list[StoredRow]]:
        """Return the stored rows that went into each of these rows, if the plan `is_counted`."""

    def of_pieces(self, pieces: Pieces, count: int) -> list[list[StoredRow]]:
        """Return the stored rows that went into each of the pieces' `count` rows."""

    def skipped(self) -> Mapping[int, int]:
        """Return the number of rows that each step has left out after errors, by the step's key."""


Expect = Callable[[Place, Place], None]
"""A function that is told between which places a pass is reading."""


class ReadPlan(ABC):
    """An `order` of rows in so many `lanes`, whose windows have about `window_rows` in all.

    `remake(sources, name)` gives the plan for a corpus that is one of so many in a Mix. If the
    corpus's arguments leave it open, that plan has the order of this `name`.
    """

    order: RowOrder
    window_rows: int
    remake: Callable[[int, str | None], "ReadPlan"]
    provenance: Provenance
    lanes = 1
    is_counted = True
    """Whether the order's size is known. Otherwise its rows are places, which `pieces` finds."""

    @abstractmethod
    def reading(self, share: RankPass) -> AbstractContextManager[Expect]:
        """Return a context in which the blocks that a pass expects are made ahead."""

    def chunks(self, epoch: int, start: int) -> Iterator[Rows]:
        return self.order.chunks(epoch, start)

    def spans(self, start: Place, count: int) -> Iterator[Span]:
        """Yield the places of `count` rows in their epochs."""
        size = self.order.size
        first = start.epoch * size + start.count
        for epoch in range(first // size, (first + count - 1) // size + 1):
            yield Span(epoch, max(first - epoch * size, 0), min(first + count - epoch * size, size))

    def epochs(self, place: Place) -> float:
        """Return how many epochs have been read at `place`."""
        return place.epoch + place.count / self.order.size

    def lanes_of(self, span: Span, lanes: int) -> Rows:
        """Return the lane of each place, in a batch with so many `lanes`."""
        indices, own = np.divmod(np.arange(span.start, span.stop), self.lanes)
        return own if lanes == self.lanes else dealt(own, indices, self.lanes, lanes)

    def pieces(self, epochs: Rows, places: Rows) -> Pieces:
        """Find the rows at these places of these epochs, unless the plan `is_counted`."""
        raise NotImplementedError

    def prepare(self, pieces: Pieces) -> None:
        """Make the pieces' blocks now, so that a loader's workers only have to map them."""
        raise NotImplementedError

    def dump(self, place: Place) -> Any:
        """Return JSON values from which the order continues at `place` without counting anew."""
        return None

    def restore(self, dumped: Any) -> None:  # noqa: B027
        """Continue from the result of `dump`, or raise a `ValueError`."""


@lru_cache
def _flowing_into(own: frozenset[int], count: int, lanes: int) -> list[int]:
    return [lane for lane in range(count) if not own.isdisjoint(overlap(lane, count, lanes))]


def dealt(own: Rows | int, indices: Rows, count: int, lanes: int) -> Rows:
    """Spread the rows at these `indices` of `count` lanes over a batch's `lanes`, in their order.

    >>> dealt(1, np.arange(4), 2, 4).tolist(), dealt(0, np.arange(5), 1, 4).tolist()
    ([2, 2, 3, 3], [0, 1, 2, 3, 0])
    """
    return (own * lanes + indices % lanes) // count


def in_turn(lanes: Iterable[Iterable[int]]) -> list[int]:
    """List the lanes' blocks in the order in which a reader needs them.

    >>> in_turn([[1, 2, 3], [7]])
    [1, 7, 2, 3]
    """
    return [block for turn in zip_longest(*lanes) for block in turn if block is not None]


def overlap(part: int, parts: int, lanes: int) -> range:
    """Return the `lanes` that one of so many equal `parts` of a batch has rows of."""
    return range(part * lanes // parts, ((part + 1) * lanes - 1) // parts + 1)
