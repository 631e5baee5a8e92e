"""A place in training, a step, and a rank's share of a step."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from feedline.data.order.counter import Bits, bits_between, derive_seed
from feedline.data.order.permutation import Rows


class Position(NamedTuple):
    """A place between two batches.

    `offset` counts the epoch's delivered rows, or its batches for an order that forms them.
    `step` counts from the start of training. At offset 0, `arrived` is true if the loader came
    here by finishing the epoch before.
    """

    epoch: int = 0
    offset: int = 0
    step: int = 0
    arrived: bool = False


START = Position()


class Span(NamedTuple):
    """The places from `start` to `stop` in one epoch's order."""

    epoch: int
    start: int
    stop: int


@dataclass(slots=True)
class Step:
    """A global batch, or one rank's part of it after `RankShare.narrow`.

    The global batch begins at `place` in the epoch's order and leaves the position at offset `end`,
    or at the next epoch if it is the `last`. One that continues in later epochs lists its `spans`.
    `rows` begin `skipped` rows into it. A step of weight 0 holds a filler. Of the micro-batches
    that share a global batch, only the last has `sync`.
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
    sync: bool = True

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


@dataclass(slots=True)
class LanedStep(Step):
    """A step whose global batch lists its rows by lane, so that a rank's rows are in a few lanes.

    `lanes` has the lane of each row of the global batch. Where rows are places, `epochs` has their
    epochs likewise, and a reader may add the `request` that finds this rank's rows.
    """

    lanes: Rows = field(kw_only=True)
    epochs: Rows | None = None
    request: Any = None

    @classmethod
    def of(cls, step: Step, lanes: Rows, epochs: Rows | None = None) -> "LanedStep":
        order = lanes.argsort(kind="stable")
        rest = step.place, step.end, step.last, step.spans
        own = None if epochs is None else epochs[order]
        return cls(step.epoch, step.step, step.rows[order], *rest, lanes=lanes[order], epochs=own)


S = TypeVar("S", bound=Step)


@dataclass(frozen=True)
class RankShare:
    """One rank's part of every global batch. The lower ranks take the rows that do not divide.

    With a `micro_batch_size`, that part comes in nearly equal pieces of at most so many rows.
    """

    rank: int = 0
    world_size: int = 1
    even: bool = True
    micro_batch_size: int | None = None

    @property
    def is_whole(self) -> bool:
        return self.world_size == 1 and self.micro_batch_size is None

    def count(self, total: int) -> int:
        """Return the number of this rank's rows in a global batch of `total` rows."""
        return (total + self.world_size - 1 - self.rank) // self.world_size

    def pieces(self, total: int) -> int:
        """Return the number of batches that this rank gets of a global batch of `total` rows."""
        most = -(-total // self.world_size)
        pieces = -(-most // (self.micro_batch_size or most or 1))
        return pieces if self.even else min(pieces, self.count(total))

    def narrow(self, step: S) -> S:
        """Cut a global batch down to this rank's rows, or to a filler row if it gets none."""
        total = len(step.rows)
        each, extra = divmod(total, self.world_size)
        count = each + (self.rank < extra)
        step.skipped = self.rank * each + min(self.rank, extra) if count else 0
        step.rows = step.rows[step.skipped : step.skipped + max(count, 1)]
        step.weight = count * self.world_size / total
        return step

    def split(self, step: S) -> list[S]:
        """Cut a global batch into this rank's micro-batches. Fillers make up their number."""
        total, own = len(step.rows), self.narrow(step)
        if self.micro_batch_size is None or (pieces := self.pieces(total)) < 2:
            return [own]
        each, extra = divmod(self.count(total), pieces)
        parts = []
        for piece in range(pieces):
            count = each + (piece < extra)
            first = piece * each + min(piece, extra) if count else 0
            part = replace(own, rows=own.rows[first : first + max(count, 1)])
            part.skipped, part.weight = own.skipped + first, count * self.world_size / total
            part.sync = piece == pieces - 1
            parts.append(part)
        return parts

    def of(self, steps: Iterable[Step]) -> Iterator[Step]:
        if self.is_whole:
            return iter(steps)
        if self.micro_batch_size is None:
            parts: Iterable[Step] = map(self.narrow, steps)
        else:
            parts = (part for step in steps for part in self.split(step))
        return (part for part in parts if self.even or part.weight)
