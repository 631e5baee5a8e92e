"""Telling the caches of a loader's corpora which row groups a pass needs next."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Self

from feedline.data.corpus.read_plan import ReadPlan
from feedline.data.loader.devices import BatchStream
from feedline.data.order.steps import Position, Step


@dataclass(frozen=True)
class ReadAhead:
    """The read `plans` of a loader's data. `places` turns a position into a place in each plan.

    A reader looks at most `stride` rows of the order ahead, so that ranks stay in one window.
    """

    plans: Sequence[ReadPlan]
    places: Callable[[Position], Sequence[int]]
    stride: int
    repeat: bool

    @classmethod
    def of(cls, plan: ReadPlan, repeat: bool) -> Self:
        size = plan.order.size
        return cls([plan], lambda at: [at.epoch * size + at.offset], plan.window_rows // 4, repeat)

    def around(
        self, read: Callable[[Iterator[Step]], BatchStream], steps: Iterator[Step]
    ) -> BatchStream:
        """Yield `read(steps)`, and tell the caches which steps it has begun and not delivered."""
        pending: deque[Step] = deque()
        ahead = False  # Until the first batch is ready, only its own window is fetched.

        def announced() -> Iterator[Step]:
            for step in steps:
                pending.append(step)
                starts = self.places(Position(pending[0].epoch, pending[0].place))
                spans = zip(prefetchers, self.plans, starts, self.places(step.after()), strict=True)
                for prefetcher, plan, start, stop in spans:
                    prefetcher.expect(plan.prefetch(start, stop, repeat=self.repeat), ahead=ahead)
                yield step

        with ExitStack() as stack:
            prefetchers = [stack.enter_context(closing(plan.prefetcher())) for plan in self.plans]
            for item in read(announced()):
                yield item
                pending.popleft()
                ahead = True
