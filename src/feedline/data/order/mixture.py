"""An endless order over several sources, each of which runs through its own epochs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from feedline.data.order.interleave import Interleave
from feedline.data.order.permutation import Rows
from feedline.data.order.plans import RowPlan
from feedline.data.order.steps import Position
from feedline.data.order.streams import RowOrder
from feedline.errors import ArgumentError

_CHUNK = 1 << 13


@dataclass(frozen=True)
class WeightChange:
    """The `place` of an `epoch` at which the weights last changed, and the sources' `counts`."""

    epoch: int
    place: int
    counts: tuple[int, ...]


class Mixture:
    """Sources with these `orders` take turns in the ratio of `parts`.

    Rows are numbered through the sources, one after another. An epoch never ends, and epoch `e`
    begins with epoch `e` of each source.
    """

    def __init__(
        self, orders: Sequence[RowOrder], parts: Sequence[int], change: WeightChange | None
    ) -> None:
        self._sizes, self._change = [order.size for order in orders], change
        self._epochs = [lru_cache(maxsize=1)(order.epoch) for order in orders]
        self._starts = np.cumsum([0, *self._sizes])
        self._turns = Interleave(parts)

    def counts(self, epoch: int, place: int) -> list[int]:
        """Return how many rows each source has given in this epoch before `place`."""
        since, earlier = self._origin(epoch, place)
        later = self._turns.counts(place - since)
        return [one + other for one, other in zip(earlier, later, strict=True)]

    def locate(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return each row's source, and its number within that."""
        sources = self._starts.searchsorted(rows, "right") - 1
        return sources, rows - self._starts[sources]

    def chunks(self, epoch: int, start: int) -> Iterator[Rows]:
        counts = self.counts(epoch, start)
        turn = start - self._origin(epoch, start)[0]
        while True:
            sources = self._turns.between(turn, turn := turn + _CHUNK)
            rows = np.empty(_CHUNK, np.int64)
            for source, size in enumerate(self._sizes):
                if len(places := np.flatnonzero(sources == source)):
                    first = epoch * size + counts[source]
                    rows[places] = self._rows(source, first, first + len(places))
                    counts[source] += len(places)
            yield rows

    def _rows(self, source: int, start: int, stop: int) -> Rows:
        size, pieces = self._sizes[source], []
        while start < stop:
            epoch, offset = divmod(start, size)
            pieces.append(self._epochs[source](epoch)(offset, min(offset + stop - start, size)))
            start += len(pieces[-1])
        rows: Rows = np.concatenate(pieces) + self._starts[source]
        return rows

    def _origin(self, epoch: int, place: int) -> tuple[int, Sequence[int]]:
        if (change := self._change) is None or change.epoch != epoch:
            return 0, [0] * len(self._sizes)
        if place < change.place:
            raise ArgumentError(
                f"The Mix's weights changed at row {change.place}, so it cannot go back to row "
                f"{place}. Load an earlier state, or build a new loader."
            )
        return change.place, change.counts


class MixturePlan(RowPlan):
    """The batches of a mixture. All are in one epoch, so their numbers need no `extent`."""

    def step_at(self, epoch: int, offset: int) -> int:
        return offset // self.batch_size

    def locate(self, step: int) -> Position:
        return Position(0, step * self.batch_size, step)
