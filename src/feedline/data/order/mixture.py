"""An endless order over several sources, each of which runs through its own epochs."""

import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from operator import add, sub
from typing import NamedTuple

import numpy as np

from feedline.data.order.interleave import Interleave, whole_parts
from feedline.data.order.permutation import Rows
from feedline.data.order.plans import RowPlan
from feedline.data.order.steps import START, Position
from feedline.data.order.streams import RowOrder
from feedline.errors import ArgumentError

_CHUNK = 1 << 13


@dataclass(frozen=True)
class Phase:
    """The sources' `weights` from the place `start` on."""

    start: int
    weights: tuple[float, ...]

    @cached_property
    def parts(self) -> list[int]:
        # As they are written, 0.7 and 0.3 are in the ratio of 7 to 3.
        return whole_parts([Fraction(repr(float(weight))) for weight in self.weights])


def merged(phases: Iterable[Phase]) -> tuple[Phase, ...]:
    """Leave out each phase that has the ratio of the one before, so that the turns continue."""
    kept: list[Phase] = []
    for phase in phases:
        if not kept or kept[-1].parts != phase.parts:
            kept.append(phase)
    return tuple(kept)


@dataclass(frozen=True)
class WeightRecord:
    """The `phases` of an `epoch` in which a resume changed the weights, last at `changed_at`.

    The sources' `counts` at one `place` decide their counts at all others.
    """

    epoch: int
    place: int
    counts: tuple[int, ...]
    phases: tuple[Phase, ...] = ()
    changed_at: int = 0


class _Opening(NamedTuple):
    """At a phase's start, the sources' `counts` and the rows `owed` to them, since the first phase.

    `repaid` has the sources of the turns with which the phase begins.
    """

    counts: tuple[int, ...]
    owed: tuple[float, ...]
    repaid: tuple[int, ...]


@lru_cache(maxsize=1024)  # Each resume and each trace goes through a run's phases again.
def _following(opening: _Opening, phase: Phase, following: Phase) -> _Opening:
    """Return the opening of the phase after this one."""
    length, total = following.start - phase.start, sum(phase.parts)
    taken = Interleave(phase.parts).counts_anew(max(length - len(opening.repaid), 0))
    for source in opening.repaid[:length]:
        taken[source] += 1
    owed = tuple(
        before + (length * part - count * total) / total
        for before, part, count in zip(opening.owed, phase.parts, taken, strict=True)
    )
    due = sorted(
        (row - rows, source)
        for source, rows in enumerate(owed)
        for row in range(int(rows) if following.parts[source] else 0)
    )
    return _Opening(tuple(map(add, opening.counts, taken)), owed, tuple(n for _, n in due))


class Schedule:
    """The sources' turns through some `phases`, given their `counts` at one `place`.

    Each phase begins its turns anew, so short ones would never come to a small source. Therefore
    a phase first gives the whole rows that the earlier ones still owe to its sources.

    >>> schedule = Schedule([Phase(0, (1, 1)), Phase(4, (0, 1))], 6, [2, 4])
    >>> schedule.counts(3), schedule.counts(100)
    ([2, 1], [2, 98])
    """

    def __init__(self, phases: Sequence[Phase], place: int, counts: Sequence[int]) -> None:
        self.phases, self._starts = phases, [phase.start for phase in phases]
        self._lengths = [*map(sub, self._starts[1:], self._starts), sys.maxsize]
        self._turns = lru_cache(maxsize=4)(lambda n: Interleave(phases[n].parts, self._lengths[n]))
        self._given = place, counts
        self._openings = {0: _Opening((0,) * len(counts), (0.0,) * len(counts), ())}

    def number_at(self, place: int) -> int:
        """Return the number of the phase that `place` is in."""
        if place < self._starts[0]:
            raise ArgumentError(
                f"The Mix's weights changed at row {self._starts[0]}, and the state has no record "
                f"of those before, so it cannot go back to row {place}. Load an earlier state."
            )
        return bisect_right(self._starts, place) - 1

    def counts(self, place: int) -> list[int]:
        """Return how many turns each source has had before `place`."""
        return list(map(add, self._first_counts, self._since_first(place)))

    def sources(self, place: int, most: int) -> Rows:
        """Return the sources of up to `most` turns from `place`, which all are in one phase."""
        number = self.number_at(place)
        repaid, start = self._opening(number).repaid, place - self._starts[number]
        stop = min(start + most, self._lengths[number])
        if start < len(repaid):
            return np.array(repaid[start:stop], np.int64)
        return self._turns(number).between(start - len(repaid), stop - len(repaid))

    @cached_property
    def _first_counts(self) -> list[int]:
        place, counts = self._given
        return list(map(sub, counts, self._since_first(place)))

    def _since_first(self, place: int) -> list[int]:
        number = self.number_at(place)
        (before, _, repaid), within = self._opening(number), place - self._starts[number]
        counts = list(map(add, before, self._turns(number).counts(max(within - len(repaid), 0))))
        for source in repaid[:within]:
            counts[source] += 1
        return counts

    def _opening(self, number: int) -> _Opening:
        openings = self._openings
        for n in range(len(openings), number + 1):
            openings[n] = _following(openings[n - 1], self.phases[n - 1], self.phases[n])
        return openings[number]


class Mixture:
    """Sources with these `orders` take turns by the weights of the `phases`, or of a `record`.

    Rows are numbered through the sources, one after another. An epoch never ends, and epoch `e`
    begins with epoch `e` of each source.
    """

    def __init__(
        self, orders: Sequence[RowOrder], phases: Sequence[Phase], record: WeightRecord | None
    ) -> None:
        self._sizes = [order.size for order in orders]
        self._epochs = [lru_cache(maxsize=1)(order.epoch) for order in orders]
        self._starts = np.cumsum([0, *self._sizes])
        self._planned = Schedule(phases, 0, [0] * len(orders))
        self._recorded = {
            each.epoch: Schedule(each.phases, each.place, each.counts) for each in [record] if each
        }

    def schedule(self, epoch: int) -> Schedule:
        return self._recorded.get(epoch, self._planned)

    def counts(self, epoch: int, place: int) -> list[int]:
        """Return how many rows each source has given in this epoch before `place`."""
        return self.schedule(epoch).counts(place)

    def locate(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return each row's source, and its number within that."""
        sources = self._starts.searchsorted(rows, "right") - 1
        return sources, rows - self._starts[sources]

    def chunks(self, epoch: int, start: int) -> Iterator[Rows]:
        schedule = self.schedule(epoch)
        counts = schedule.counts(start)
        while True:
            sources = schedule.sources(start, _CHUNK)
            rows, start = np.empty(len(sources), np.int64), start + len(sources)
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


class MixturePlan(RowPlan):
    """The batches of a mixture. All are in one epoch, so their numbers need no `extent`."""

    def step_at(self, epoch: int, offset: int, since: Position = START) -> int:
        return since.step + (offset - since.offset) // self.batch_size

    def locate(self, step: int, since: Position = START) -> Position:
        return Position(since.epoch, since.offset + (step - since.step) * self.batch_size, step)
