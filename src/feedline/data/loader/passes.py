"""One pass over the data, and what `gather` needs to know of it."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Self, cast
from weakref import WeakSet

import numpy as np

from feedline.data.loader.devices import BatchStream
from feedline.data.loader.failures import FailedBatch
from feedline.data.loader.history import History
from feedline.data.loader.layout import RankLayout
from feedline.data.loader.options import Options
from feedline.data.order.permutation import Rows
from feedline.data.order.steps import Position, Step
from feedline.errors import ArgumentError


class LoaderIterator(chain[Any]):
    """The iterator of one pass, which is a chain of runs of batches.

    A generator ends at its first error. A chain continues with its next run, as torch's iterator
    does with its next batch, and adds no Python call to a batch.
    """

    _runs: Generator[Iterator[Any], None, None]
    loader: Sized

    @classmethod
    def over(cls, runs: Generator[Iterator[Any], None, None], loader: Sized) -> Self:
        iterator = cast(Self, cls.from_iterable(runs))
        iterator._runs, iterator.loader = runs, loader
        return iterator

    def __len__(self) -> int:
        return len(self.loader)

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._runs.close()


class Moves:
    """Tells a loader's running loops of a `seek` or a loaded state, at no cost to a batch.

    It closes their present runs. The loop that next asks for a batch takes the move.
    """

    def __init__(self) -> None:
        self.count = self._taken = 0
        self._runs: WeakSet[Generator[Any, None, None]] = WeakSet()

    def watch(self, run: Generator[Any, None, None]) -> None:
        self._runs.add(run)

    def announce(self) -> None:
        self.count += 1
        for run in list(self._runs):
            with suppress(ValueError):  # A run that is making a batch will ask `awaits` itself.
                run.close()

    def awaits(self, this: "Pass") -> bool:
        """Tell whether a move that no pass has taken came after the start of this one."""
        return self.count > max(self._taken, this.moves)

    def take(self, this: "Pass") -> None:
        self._taken = max(self._taken, this.moves)


@dataclass(eq=False, slots=True)
class Pass:
    """One loop over a loader. Unless its order is pure, `trail` records the rows that it visits.

    After one of the loader's `moves`, another pass `continues` the same loop. `weight` replaces
    that of the step `delivered`, if the loader has a `count`. `failed` is the batch whose error is
    raised next.
    """

    layout: RankLayout
    start: Position
    history: History
    moves: int
    continues: bool
    delivered: Step | None = None
    weight: float | None = None
    failed: FailedBatch | None = None
    ended: bool = False
    trail: list[Rows | range] | None = field(default=None, repr=False)

    @property
    def left_after_one(self) -> bool:
        last = self.delivered
        return last is not None and last.step == self.start.step and not self.is_whole

    @property
    def is_whole(self) -> bool:
        last = self.delivered
        return self.ended or (last is not None and last.last and last.sync)

    def prefetched(
        self, feed: BatchStream, deliver: Callable[["Pass", BatchStream], Iterator[Any]]
    ) -> Generator[Any, None, None]:
        """Yield to a reader that holds one batch back: each is delivered when the next is taken."""
        held: deque[Any] = deque()
        delivering, weight = deliver(self, iter(held.popleft, None)), None
        for step, batch in feed:
            if type(batch) is FailedBatch:
                batch.reraise()
            weight, self.weight = self.weight, weight
            if held:
                next(delivering, None)
            held.append((step, batch))
            yield batch
        self.weight = weight
        held.append(None)
        deque(delivering, maxlen=0)

    def tracing(self, feed: BatchStream, limit: int | None) -> BatchStream:
        """Note each step's rows, but no more than `limit`: a sampler may be endless."""
        self.trail, seen, consecutive = [], 0, not self.layout.order.indexed
        for step, batch in feed:
            rows = step.real_rows
            if consecutive:
                self.trail.append(range(step.rows[0], step.rows[0] + len(rows)))
            elif limit is None or seen <= limit:
                self.trail.append(rows)
            else:
                self.trail = None
                yield step, batch
                yield from feed
                return
            seen += len(rows)
            yield step, batch


def visited(last: Pass | None, options: Options) -> Sequence[Rows]:
    """Return the rows of each step on this rank, or raise why they cannot be gathered."""
    if last is None or options.repeat:
        raise ArgumentError(
            "gather needs a whole pass, and none has ended. Run a loop over a loader "
            "without repeat=True first."
        )
    if options.drop_last and not last.layout.order.indexed:
        raise ArgumentError("gather needs every row. Evaluate without drop_last=True.")
    if last.start.offset:
        raise ArgumentError(
            f"gather needs a whole pass, but this one began at step {last.start.step}, in the "
            f"middle of epoch {last.start.epoch}. Evaluate from the start of an epoch."
        )
    if not last.is_whole:
        count = last.delivered.step - last.start.step + 1 if last.delivered else 0
        raise ArgumentError(
            f"gather needs a whole pass, but this one is partial: it stopped after {count} "
            "steps. Run the loop to its end."
        )
    if last.layout.order.pure:
        return [step.real_rows for step in last.layout.steps(last.start)]
    if last.trail is None:
        raise ArgumentError(
            "gather needs each row once, but the sampler repeated rows: it gave more than "
            "the dataset has. Evaluate with a loader that has no such sampler."
        )
    return [np.array(rows, np.int64) if isinstance(rows, range) else rows for rows in last.trail]
