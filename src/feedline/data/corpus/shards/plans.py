"""The read plans of corpora whose counts are known, and choosing the plan for any corpus."""

import re
from abc import abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np

from feedline.data.corpus.read_plan import (
    Expect,
    Measure,
    Place,
    Prefetch,
    RankPass,
    ReadPlan,
    in_turn,
)
from feedline.data.corpus.shards.counting import CountingPlan
from feedline.data.corpus.shards.pipeline import Layout, Pipeline
from feedline.data.corpus.shards.prefetch import Prefetcher
from feedline.data.corpus.shards.provenance import ShardProvenance
from feedline.data.order.lanes import EqualLanes
from feedline.data.order.mixing import Mixing
from feedline.data.order.permutation import Rows
from feedline.data.order.streams import sequential, spread
from feedline.data.order.windows import Windows
from feedline.data.table.columns import offsets_of
from feedline.errors import ArgumentError

_HORIZON = 1024
_RUN = 16
"""Packed blocks stay in runs of up to so many neighbours. One in each run is fetched twice."""
_FETCHED_AHEAD, _PROCESSED_AHEAD = 8, 32
_ONE_LANE = re.compile(r"shuffle\(window=([1-9]\d*), run=\d+\)")


@dataclass(frozen=True)
class PlanRequest:
    """What a corpus's plan follows from. `lanes`, `window` and `limit` are the user's arguments.

    A row has `measure.length` items. Where their counts are known, the `i`th block of the
    pipeline's layout has the items from `bounds[i]` to `bounds[i + 1]`.
    """

    pipeline: Pipeline
    measure: Measure
    bounds: Rows | None
    seed: int | None
    lanes: int | None
    window: int | None
    limit: int | None

    def plan(self, sources: int = 1, saved: str | None = None) -> ReadPlan:
        plan = self._new_plan(sources, saved or "")
        plan.remake = self.plan
        plan.provenance = ShardProvenance(self.pipeline, self.measure, self.bounds)
        return plan

    def _new_plan(self, sources: int, saved: str) -> ReadPlan:
        pipeline, seed = self.pipeline, self.seed
        if self.bounds is None:
            mixing = Mixing(1, 1, 1) if seed is None else self._mixing(sources, saved)
            return CountingPlan(pipeline, self.measure, mixing, seed)
        assert pipeline.layout is not None
        items = _Items(pipeline.layout, self.bounds, self.measure)
        if seed is None:
            plan: _KnownPlan = _StoredPlan(pipeline, items)
        elif window := self._one_lane(saved):
            plan = _WindowPlan(pipeline, items, window, seed)
        else:
            plan = _LanePlan(pipeline, items, self._mixing(sources, saved), seed)
        if self.window and self.limit and pipeline.is_direct:
            self._check_limit(items, 1 if seed is None else self.window, self.limit)
        return plan

    def _one_lane(self, saved: str) -> int | None:
        """Return the window, if the order is the one without lanes."""
        if self.lanes is not None or self.pipeline.steps:
            return None
        found = _ONE_LANE.fullmatch(saved)
        return self.window or (int(found[1]) if found else None)

    def _mixing(self, sources: int, saved: str) -> Mixing:
        pipeline, is_known = self.pipeline, self.bounds is not None
        chosen = Mixing.choose(
            pipeline.units.size,
            self.lanes,
            self.window,
            is_gradual=bool(pipeline.steps) or not is_known,
            sources=sources,
            most_lanes=None if is_known else len(pipeline.units),
        )
        # What the user left open depends on the other sources of a Mix, which a resume may change.
        if (mixing := Mixing.named(saved)) is None:
            return chosen
        lanes_fit = mixing.lanes == chosen.lanes or not (self.lanes or self.window)
        return mixing if lanes_fit and self.window in (None, mixing.window) else chosen

    def _check_limit(self, items: "_Items", window: int, limit: int) -> None:
        firsts = np.arange(len(reach := items.reach))
        ends = offsets_of(self.pipeline.sizes(items.layout.named(firsts)))
        largest = np.sort(ends[firsts + reach] - ends[firsts])[-window:].sum()
        needed = int(min(largest, ends[-1]))
        if limit < needed:
            raise ArgumentError(
                f"cache_limit is {limit:,} bytes, but one window of row groups takes up to "
                f"{needed:,} once it is decoded. Raise it, best to three times that, or choose "
                "fewer columns= or a smaller window=."
            )


@dataclass(frozen=True)
class _Items:
    """The items of a layout's blocks, which are cut into rows."""

    layout: Layout
    bounds: Rows
    measure: Measure

    def starts(self, blocks: Rows | slice = slice(None)) -> Rows:
        """Return the first row that begins in each block."""
        if (length := self.measure.length) == 1:
            return self.bounds[blocks]
        starts: Rows = np.minimum(-(-self.bounds[blocks] // length), self.bounds[-1] // length)
        return starts

    @property
    def reach(self) -> Rows:
        """The number of blocks that the rows which begin in each block need."""
        starts = self.starts()
        lasts = self.bounds.searchsorted(starts[1:] * self.measure.length - 1, "right") - 1
        return np.where(np.diff(starts) > 0, lasts - np.arange(len(lasts)) + 1, 0)

    def blocks(self, starts: Rows, stops: Rows) -> Rows:
        """Return the places of the blocks that some stretches of rows need."""
        firsts = self.bounds.searchsorted(starts * self.measure.length, "right") - 1
        ends = self.bounds.searchsorted(stops * self.measure.length, "left")
        return spread(firsts, np.where(stops > starts, ends - firsts, 0))


class _KnownPlan(ReadPlan):
    def __init__(self, pipeline: Pipeline, items: _Items) -> None:
        self._pipeline, self._items = pipeline, items
        self._last: tuple[Hashable, Prefetch] | None = None

    @abstractmethod
    def _prefetch(self, first: Place, last: Place, share: RankPass) -> Prefetch:
        """List the blocks for the rows from `first` to `last`, which lie within their epochs."""

    @contextmanager
    def reading(self, share: RankPass) -> Iterator[Expect]:
        size = self.order.size

        def expect(start: Place, stop: Place) -> None:
            first = start.epoch * size + start.count
            last = max(first, stop.epoch * size + stop.count - 1)
            needed = self._prefetch(Place(*divmod(first, size)), Place(*divmod(last, size)), share)
            prefetcher.expect(needed, ahead=share.is_running)

        with closing(Prefetcher(self._pipeline)) as prefetcher:
            yield expect

    def _remember(self, key: Hashable, places: Rows, due: int, soon: int) -> None:
        firsts = np.sort(np.unique(places, return_index=True)[1])
        blocks = self._items.layout.named(places[firsts])
        self._last = key, Prefetch(blocks, *firsts.searchsorted([due, soon]).tolist())


class _StoredPlan(_KnownPlan):
    """The rows as they are stored."""

    def __init__(self, pipeline: Pipeline, items: _Items) -> None:
        super().__init__(pipeline, items)
        self._count = len(items.bounds) - 1
        self._ahead = _PROCESSED_AHEAD if pipeline.steps else _FETCHED_AHEAD
        self.order = sequential(int(items.bounds[-1]) // items.measure.length)
        pipeline.cache.reserve(self._ahead)
        self.window_rows = self.order.size * min(self._ahead, self._count) // self._count

    def _prefetch(self, first: Place, last: Place, share: RankPass) -> Prefetch:
        count, length = self._count, self._items.measure.length
        edges = [first.count * length, (last.count + 1) * length - 1]
        low, high = self._items.bounds.searchsorted(edges, "right").tolist()
        due = (last.epoch - first.epoch) * count + high - low + 1
        key = low, due, share.repeat
        if self._last is None or self._last[0] != key:
            soon = due + self._ahead
            listed = min(soon + _HORIZON, count if share.repeat else count - low + 1)
            self._remember(key, (np.arange(listed) + low - 1) % count, due, soon)
        assert self._last is not None
        return self._last[1]


class _WindowPlan(_KnownPlan):
    """One lane, whose windows are whole blocks."""

    def __init__(self, pipeline: Pipeline, items: _Items, window: int, seed: int) -> None:
        super().__init__(pipeline, items)
        run = 1 if items.measure.column is None else _RUN
        self._windows = Windows(items.starts(), window, run, seed)
        self._reach, self._window, self.order = items.reach, window, self._windows.order
        pipeline.cache.reserve(window)
        self.window_rows = self.order.size * min(window, len(self._reach)) // len(self._reach)

    def _prefetch(self, first: Place, last: Place, share: RankPass) -> Prefetch:
        sequence, epoch = self._windows.sequence, first.epoch
        low = sequence(epoch).window_at(first.count)[0]
        high = sequence(last.epoch).window_at(last.count)[1]
        due = (last.epoch - epoch) * len(self._reach) + high - low
        key = epoch, low, due, share.repeat
        if self._last is None or self._last[0] != key:
            soon = due + self._window
            blocks = sequence(epoch).blocks[low : low + soon + _HORIZON]
            if share.repeat and (more := soon + _HORIZON - len(blocks)):
                blocks = np.concatenate([blocks, sequence(epoch + 1).blocks[:more]])
            reach = self._reach[blocks]
            self._remember(key, spread(blocks, reach), reach[:due].sum(), reach[:soon].sum())
        assert self._last is not None
        return self._last[1]


class _LanePlan(_KnownPlan):
    def __init__(self, pipeline: Pipeline, items: _Items, mixing: Mixing, seed: int) -> None:
        super().__init__(pipeline, items)
        blocks, starts = len(items.bounds) - 1, items.layout.unit_starts
        if items.measure.column is not None:
            run = min(max(blocks // (2 * mixing.lanes), 1), _RUN)
            starts = items.starts(np.append(np.arange(0, blocks, run), blocks))
        elif starts is None:
            starts = items.bounds
        self._lanes = EqualLanes(starts, blocks, mixing, seed)
        self.order, self.lanes = self._lanes.order, mixing.lanes
        pipeline.cache.reserve(mixing.lanes * (mixing.window + 1))
        self.window_rows = self.order.size // self._lanes.windows

    def _prefetch(self, first: Place, last: Place, share: RankPass) -> Prefetch:
        each = self._lanes.windows
        low, high = (at.epoch * each + self._lanes.window_at(at.count) for at in (first, last))
        key = low, high, share.own, share.repeat
        if self._last is None or self._last[0] != key:
            own = share.own_of(self.lanes)
            stop = high + 2 if share.repeat or (high + 1) % each else high + 1
            # A tiny corpus in a Mix may run through many epochs at once.
            windows = [self._blocks(own, n) for n in range(max(low, stop - each - 2), stop)]
            due = sum(map(len, windows[: len(windows) - (stop - high - 1)]))
            self._remember(key, places := np.concatenate(windows), due, len(places))
        assert self._last is not None
        return self._last[1]

    def _blocks(self, lanes: list[int], number: int) -> Rows:
        """List the blocks of the lanes' windows, which are numbered across epochs."""
        epoch, window = divmod(number, self._lanes.windows)
        each = [self._items.blocks(*self._lanes.stretches(epoch, n, window)) for n in lanes]
        return np.array(in_turn(each), np.int64)
