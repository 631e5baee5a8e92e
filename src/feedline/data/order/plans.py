"""Cutting an order into global batches, from any position.

A plan's `extent` is the offset at which an epoch ends. It is None, as are the counts that follow
from it, if an epoch's length is unknown. Steps are numbered `since` a position from which the plan
has cut the batches.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from feedline.data.order.permutation import Rows
from feedline.data.order.steps import START, Position, RankShare, Span, Step
from feedline.errors import ArgumentError

_NO_ROWS = np.empty(0, np.int64)


@dataclass(frozen=True)
class RowPlan:
    """A plan whose batches are each the next `batch_size` rows. Its offsets count rows.

    `chunks(epoch, offset)` gives the rest of an epoch in pieces of any size. Step numbers are known
    only if the batches are `regular`, which means that none but an epoch's last can be short.
    `arrange` may list each batch's rows in another way.
    """

    chunks: Callable[[int, int], Iterator[Rows]]
    extent: int | None
    batch_size: int
    drop_last: bool
    repeat: bool
    regular: bool = True
    arrange: Callable[[Step], Step] | None = None

    def length(self, share: RankShare) -> int | None:
        """Return the number of batches that a rank gets in an epoch."""
        if self.extent is None:
            return None
        full, rest = divmod(self.extent, self.batch_size)
        rest = 0 if self.drop_last else rest
        return full * share.pieces(self.batch_size) + share.pieces(rest)

    def step_at(self, epoch: int, offset: int, since: Position = START) -> int | None:
        """Return the number of the step that begins at this position."""
        if self.extent is None or not self.regular:
            return None
        epochs, size = epoch - since.epoch, self.batch_size
        if self.repeat or not epochs:
            return since.step + (epochs * self.extent + offset - since.offset) // size
        between = self._steps_from(since.offset) + (epochs - 1) * self._steps_from(0)
        return since.step + between + offset // size

    def locate(self, step: int, since: Position = START) -> Position | None:
        """Return the position at which `step` begins."""
        if self.extent is None or not self.regular:
            return None
        steps, size = step - since.step, self.batch_size
        if self.repeat:
            epochs, offset = divmod(since.offset + steps * size, self.extent or 1)
            return Position(since.epoch + epochs, offset, step)
        if steps < max(rest := self._steps_from(since.offset), 1):
            return Position(since.epoch, since.offset + steps * size, step)
        epochs, within = divmod(steps - rest, self._steps_from(0) or 1)
        return Position(since.epoch + 1 + epochs, within * size, step)

    def _steps_from(self, offset: int) -> int:
        """Return the number of batches in the rest of an epoch."""
        full, rest = divmod(max((self.extent or 0) - offset, 0), self.batch_size)
        return full + bool(rest and not self.drop_last)

    def walk(self, start: Position) -> Iterator[Step]:
        """Yield the global batches of one pass."""
        if self.repeat:
            steps = self._endless(start)
        else:
            steps = self._cut(self.chunks(start.epoch, start.offset), start, self.drop_last)
        return steps if self.arrange is None else map(self.arrange, steps)

    def _cut(self, chunks: Iterator[Rows], start: Position, drop_last: bool) -> Iterator[Step]:
        epoch, place, number, _ = start
        size = self.batch_size
        # A batch waits until another is certain to follow, so the last is known to be the last.
        reserve = size if drop_last else 1
        waiting: list[Rows] = []
        held = 0
        for chunk in chunks:
            waiting.append(chunk)
            if (held := held + len(chunk)) < size + reserve:
                continue
            rows = _joined(waiting)
            ready = (held - reserve) // size * size
            for batch in rows[:ready].reshape(-1, size):
                yield Step(epoch, number, batch, place, place := place + size)
                number += 1
            waiting, held = [rows[ready:]], held - ready
        if held >= reserve:
            rows = _joined(waiting)[:size]
            yield Step(epoch, number, rows, place, place + len(rows), last=True)

    def _endless(self, start: Position) -> Iterator[Step]:
        chunks = self.chunks(start.epoch, start.offset)
        while True:
            step = None
            for step in self._cut(chunks, start, drop_last=False):
                if len(step.rows) < self.batch_size:
                    chunks = self._fill(step)
                yield step
            if step is None:
                raise nothing_to_repeat()
            start = step.after()
            if start.arrived:
                chunks = self.chunks(start.epoch, 0)

    def _fill(self, step: Step) -> Iterator[Rows]:
        """Fill a short batch from the next epochs, and give what is left of the last one used."""
        pieces, spans = [step.rows], [Span(step.epoch, step.place, step.end)]
        wanted = self.batch_size - len(step.rows)
        while wanted:
            epoch, rows = spans[-1].epoch + 1, _NO_ROWS
            for chunk in (chunks := self.chunks(epoch, 0)):
                if len(rows := np.concatenate([rows, chunk])) > wanted:
                    break
            if not len(rows):
                raise nothing_to_repeat()
            step.end, step.last = min(wanted, len(rows)), len(rows) <= wanted
            pieces.append(rows[: step.end])
            spans.append(Span(epoch, 0, step.end))
            wanted -= step.end
        step.rows, step.spans = np.concatenate(pieces), tuple(spans)
        return chain([rows[step.end :]], chunks)


@dataclass(frozen=True)
class BatchPlan:
    """A plan for an order that forms the batches itself. Its offsets count batches.

    `batches(epoch, offset)` gives each one's place in the epoch's order, and its rows. `sizes`
    has the batches' row counts in any order, where all epochs agree on those.
    """

    batches: Callable[[int, int], Iterator[tuple[int, Rows]]]
    extent: int | None
    repeat: bool
    sizes: Rows | None = None

    def length(self, share: RankShare) -> int | None:
        if share.micro_batch_size is None and (share.even or share.rank == 0):
            return self.extent
        if self.sizes is None:
            return None
        sizes, counts = np.unique(self.sizes, return_counts=True)
        return int(counts @ np.array([share.pieces(size) for size in sizes.tolist()], np.int64))

    def step_at(self, epoch: int, offset: int, since: Position = START) -> int | None:
        if self.extent is None:
            return None
        return since.step + (epoch - since.epoch) * self.extent + offset - since.offset

    def locate(self, step: int, since: Position = START) -> Position | None:
        if self.extent is None:
            return None
        epochs, offset = divmod(since.offset + step - since.step, self.extent or 1)
        return Position(since.epoch + epochs, offset, step)

    def walk(self, start: Position) -> Iterator[Step]:
        epoch, offset, number, _ = start
        while True:
            batches = self.batches(epoch, offset)
            if (batch := next(batches, None)) is None and self.repeat:
                raise nothing_to_repeat()
            while batch is not None:
                (place, rows), batch = batch, next(batches, None)
                yield Step(epoch, number, rows, place, offset := offset + 1, last=batch is None)
                number += 1
            if not self.repeat:
                return
            epoch, offset = epoch + 1, 0


def nothing_to_repeat() -> ArgumentError:
    return ArgumentError(
        "repeat=True found an epoch without a batch, so it would never yield one. "
        "Check that the data has rows, and that it can be read more than once."
    )


def _joined(pieces: list[Rows]) -> Rows:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
