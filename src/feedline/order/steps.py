"""A place in training, a step, and a rank's share of a step."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from feedline.order.counter import Bits, bits_between, derive_seed
from feedline.order.permutation import Rows


class Position(NamedTuple):
    """A place between two batches.

    `offset` counts what is behind it in the epoch: rows, or batches for an order that forms them.
    `step` counts from the start of training. At offset 0, `arrived` tells the end of the epoch
    before from a plain start.
    """

    epoch: int = 0
    offset: int = 0
    step: int = 0
    arrived: bool = False


class Span(NamedTuple):
    """The places from `start` to `stop` in one epoch's order."""

    epoch: int
    start: int
    stop: int


@dataclass(slots=True)
class Step:
    """A global batch, or one rank's part of it after `RankShare.narrow`.

    The global batch begins at `place` in the epoch's order and leaves the position at offset `end`,
    or at the next epoch if it is the `last`. One that runs on into later epochs lists its `spans`.
    `rows` begin `skipped` rows into it. A step of weight 0 holds a filler.
    """

    epoch: int
    step: int
    rows: Rows
    place: int
    end: int
    last: bool = False
    spans: tuple[Span, ...] = ()
    skipped: int = 0
    weight: float = 1.0

    @property
    def real_rows(self) -> Rows:
        return self.rows if self.weight else self.rows[:0]

    def after(self) -> Position:
        epoch = self.spans[-1].epoch if self.spans else self.epoch
        if self.last:
            return Position(epoch + 1, 0, self.step + 1, arrived=True)
        return Position(epoch, self.end, self.step + 1)

    def row_keys(self, key: int) -> Bits:
        """Return random bits for each row, which depend only on `key`, its epoch and its place."""
        first, stop = self.skipped, self.skipped + len(self.rows)
        if not self.spans:
            return bits_between(derive_seed(key, self.epoch), self.place + first, self.place + stop)
        keys = [bits_between(derive_seed(key, epoch), *places) for epoch, *places in self.spans]
        return np.concatenate(keys)[first:stop]


@dataclass(frozen=True)
class RankShare:
    """One rank's part of every global batch. The lower ranks take the rows that do not divide."""

    rank: int = 0
    world_size: int = 1
    even: bool = True

    def count(self, total: int) -> int:
        """Return the number of this rank's rows in a global batch of `total` rows."""
        return (total + self.world_size - 1 - self.rank) // self.world_size

    def narrow(self, step: Step) -> Step:
        """Cut a global batch down to this rank's rows, or to a filler row if it gets none."""
        total = len(step.rows)
        each, extra = divmod(total, self.world_size)
        count = each + (self.rank < extra)
        step.skipped = self.rank * each + min(self.rank, extra) if count else 0
        step.rows = step.rows[step.skipped : step.skipped + max(count, 1)]
        step.weight = count * self.world_size / total
        return step

    def of(self, steps: Iterable[Step]) -> Iterator[Step]:
        if self.world_size == 1:
            return iter(steps)
        return (step for step in map(self.narrow, steps) if self.even or step.weight)
