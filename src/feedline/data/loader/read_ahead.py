"""Telling the caches of a loader's corpora which blocks this rank's pass needs next."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, proxy

from feedline.data.corpus.exchange import CountExchange
from feedline.data.corpus.read_plan import Place, RankPass, ReadPlan, overlap
from feedline.data.loader.devices import BatchStream
from feedline.data.loader.store import GroupStore, group_store
from feedline.data.order.steps import LanedStep, Position, RankShare, Step

_OBSERVED_STEPS = 64

_exchanges: WeakKeyDictionary[GroupStore, CountExchange] = WeakKeyDictionary()


@dataclass(frozen=True)
class ReadAhead:
    """The read `plans` of a loader's data. `places` turns a position into a place in each plan,
    or into None where that plan gives no rows.

    A reader looks at most `stride()` rows of the order ahead, so that ranks stay in one window.
    A batch lists its rows by so many `lanes`.
    """

    plans: Sequence[ReadPlan]
    places: Callable[[Position], Sequence[Place | None]]
    stride: Callable[[], int]
    lanes: int
    repeat: bool

    def around(
        self,
        read: Callable[[Iterator[Step]], BatchStream],
        steps: Iterator[Step],
        share: RankShare,
        group: Any,
    ) -> BatchStream:
        """Yield `read(steps)`, and tell the caches which steps it has begun and not delivered."""
        own = _OwnLanes(share, self.lanes)
        exchange = None if all(plan.is_counted for plan in self.plans) else _exchange(share, group)
        this = RankPass(share.rank, share.world_size, self.lanes, own.usual, self.repeat, exchange)
        pending: deque[Step] = deque()
        errors: list[Exception] = []

        def until_error() -> Iterator[Step]:
            """An order that cannot count a block fails after the batches that come before that."""
            try:
                yield from steps
            except Exception as error:
                errors.append(error)

        def announced() -> Iterator[Step]:
            for step in until_error():
                pending.append(step)
                if share.world_size > 1 and isinstance(step, LanedStep):
                    this.own = own.after(step)
                starts = self.places(Position(pending[0].epoch, pending[0].place))
                stops = self.places(step.after())
                for expect, start, stop in zip(expects, starts, stops, strict=True):
                    if start and stop:
                        expect(start, stop)
                yield step

        with ExitStack() as stack:
            expects = [stack.enter_context(plan.reading(this)) for plan in self.plans]
            for item in read(announced()):
                yield item
                pending.popleft()
                this.is_running = True
        if errors:
            raise errors.pop()


class _OwnLanes:
    """The lanes that a rank reads. They differ from its `usual` ones where a batch is smaller than
    the number of lanes, where a Mix fills them unevenly, and once other lanes have ended.
    """

    def __init__(self, share: RankShare, lanes: int) -> None:
        self._own = self.usual = frozenset(overlap(share.rank, share.world_size, lanes))
        self._last_seen: dict[int, int] = {}
        self._others: dict[int, int] = {}

    def after(self, step: LanedStep) -> frozenset[int]:
        """Return the usual lanes, and those that this rank has lately read from more than once."""
        first, last = step.lanes[step.skipped], step.lanes[step.skipped + len(step.rows) - 1]
        if first in self.usual and last in self.usual and not self._others:
            return self._own
        since = step.step - _OBSERVED_STEPS
        for lane in set(step.lanes[step.skipped :][: len(step.rows)].tolist()) - self.usual:
            if since < self._last_seen.get(lane, since) < step.step:
                self._others[lane] = step.step
            self._last_seen[lane] = step.step
        self._others = {lane: seen for lane, seen in self._others.items() if seen > since}
        self._own = self.usual.union(self._others)
        return self._own


def _exchange(share: RankShare, group: Any) -> CountExchange | None:
    if (store := group_store(group, (share.rank, share.world_size))) is None:
        return None
    return _exchanges.setdefault(store, CountExchange(proxy(store)))
