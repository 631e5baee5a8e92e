"""The read plan of a corpus whose counts are found while it is read."""

from bisect import bisect_right, insort
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import lru_cache, partial
from itertools import chain
from typing import Any

import numpy as np

from feedline.common import stages
from feedline.data.corpus.read_plan import (
    Expect,
    Measure,
    Place,
    Prefetch,
    RankPass,
    ReadPlan,
    dealt,
    in_turn,
)
from feedline.data.corpus.shards.pipeline import Pipeline, no_rows_left
from feedline.data.corpus.shards.prefetch import Prefetcher
from feedline.data.order.counted import ENDED, CountedEpoch, Cursor, Pieces, Window
from feedline.data.order.counter import derive_seed
from feedline.data.order.mixing import Mixing
from feedline.data.order.permutation import Rows
from feedline.data.order.steps import Span
from feedline.data.order.streams import RowOrder, sequential
from feedline.errors import DataError

_MOST_PLACES = 1 << 44
"""A Mix numbers its sources' rows end to end, and leaves this much room for such a corpus."""
_CHUNK = 1 << 16
_LEAST_AHEAD = 32
"""At least so many blocks are processed ahead, which keeps that many cores busy."""
_LEAST_WINDOW = 8
"""A reader may take a window of fewer blocks for one of so many."""
_EPOCHS_REMEMBERED = 4096


class Counts:
    """The number of items in each block, from the machine's ledger, or else from the block."""

    def __init__(self, pipeline: Pipeline, measure: Measure) -> None:
        self._pipeline, self._measure = pipeline, measure
        self._ledger = pipeline.ledger("counts", str(measure.column), measure.gap)

    def shared_key(self) -> int:
        """Return a key that is the same on all machines that have this corpus."""
        return derive_seed(self._pipeline.shared_key, str(self._measure.column), self._measure.gap)

    def known(self, block: int) -> int | None:
        """Return the count if that needs no step to be run. Any thread may ask."""
        if (count := self._ledger.get(block)) is not None:
            return count
        if self._pipeline.units.is_past_end(block):
            return ENDED
        found = self._pipeline.cache.find(block)
        return None if found is None else self.note(block, self._measure.of(found))

    def make(self, block: int) -> int:
        found = self._pipeline.cache.get(block)
        return self.note(block, ENDED if found is None else self._measure.of(found))

    def note(self, block: int, count: int) -> int:
        if count == ENDED:
            self._pipeline.units.note_end(block)
        else:
            self._ledger.put(block, count)
        return count

    def of(self, blocks: Rows) -> list[int]:
        """Return the counts of many blocks, and fetch together those that are needed for it."""
        counts = {block: self._ledger.get(block) for block in blocks.tolist()}
        missing = [block for block, count in counts.items() if count is None]
        for block, found in zip(missing, self._pipeline.cache.read(missing), strict=True):
            counts[block] = self.note(block, self._measure.of(found))
        return [count or 0 for count in counts.values()]

    def verified(self, pieces: Pieces) -> Iterator[Any]:
        """Read the blocks, and check that they have the counts that the order was made from."""
        expected = dict(zip(pieces.blocks.tolist(), pieces.counts.tolist(), strict=True))
        blocks = sorted(expected)
        for block, found in zip(blocks, self._pipeline.cache.read(blocks), strict=True):
            if (count := ENDED if found is None else self._measure.of(found)) != expected[block]:
                self.note(block, count)
                what = "rows" if self._measure.column is None else "tokens"
                where = "a shard" if found is None else self._pipeline.units.where(block, 0)
                raise DataError(
                    f"The block at {where} now gives {max(count, 0):,} {what}, but gave "
                    f"{expected[block]:,} when the order was made. So the files or a step differ "
                    "from those of the saved state, of another rank or of an earlier run. Use the "
                    "same ones everywhere, or start at an epoch with set_epoch and load no state."
                )
            yield found


class CountingPlan(ReadPlan):
    """The rows of this plan are places in an epoch, and an epoch's length is found at its end."""

    is_counted = False
    window_rows = _CHUNK
    """It follows the windows that were opened last."""

    def __init__(
        self, pipeline: Pipeline, measure: Measure, mixing: Mixing, seed: int | None
    ) -> None:
        self._pipeline, self._measure, self._mixing, self._seed = pipeline, measure, mixing, seed
        self._counts, self.lanes = Counts(pipeline, measure), mixing.lanes
        pipeline.cache.reserve(mixing.lanes * (mixing.window + 1))
        places = sequential(_MOST_PLACES)
        self.order = places if seed is None else RowOrder(mixing.name, places.size, places.epoch)
        self._epoch = lru_cache(maxsize=3)(self._new_epoch)
        self._restored: tuple[int, list[Window | None]] | None = None
        self._starts: dict[int, list[Place]] = {}
        """For a first epoch, some later epochs and the number of rows from the one to the other."""
        self._passes: list[_CountingPass] = []
        self._reached: tuple[int, int] | None = None
        self._prepared: set[int] = set()

    def chunks(self, epoch: int, start: int) -> Iterator[Rows]:
        while (known := self._reach(epoch, start)) > start:
            yield np.arange(start, start := min(known, start + _CHUNK))

    def spans(self, start: Place, count: int) -> Iterator[Span]:
        first, stop = start.count, start.count + count
        epoch, before = self._epoch_at(start)
        while first < stop:
            end = min(before + self._reach(epoch, stop - before - 1), stop)
            if first < end:
                yield Span(epoch, first - before, end - before)
            if (first := max(first, end)) < stop:
                epoch, before = epoch + 1, end
                self._note_start(start.epoch, Place(epoch, before))

    def epochs(self, place: Place) -> float:
        """The running epoch counts by the mean length of those before it, if there are any."""
        epoch, before = self._epoch_at(place)
        part = (place.count - before) * (epoch - place.epoch) / before if before else 0.0
        return epoch + min(part, 1.0)

    def lanes_of(self, span: Span, lanes: int) -> Rows:
        self._reach(span.epoch, span.stop - 1)
        order = self._epoch(span.epoch)
        return dealt(*order.lanes_at(np.arange(span.start, span.stop)), len(order.lanes), lanes)

    def pieces(self, epochs: Rows, places: Rows) -> Pieces:
        parts: list[Pieces] = []
        for epoch in np.unique(epochs).tolist():
            rows = np.flatnonzero(epochs == epoch)
            count = partial(self._count, epoch, int(places[rows].max()))
            parts += self._epoch(epoch).pieces(places[rows], rows, count)
        return Pieces(*map(np.concatenate, zip(*parts, strict=True)))

    def prepare(self, pieces: Pieces) -> None:
        cache = self._pipeline.cache
        with suppress(Exception):  # The batch that needs the block raises the error.
            for block in sorted(set(pieces.blocks.tolist()) - self._prepared):
                if not cache.has(block):
                    cache.get(block)
                self._prepared.add(block)

    def dump(self, place: Place) -> Any:
        if not place.count:
            return None
        [(epoch, _, stop)] = self.spans(Place(place.epoch, place.count - 1), 1)
        windows = self._epoch(epoch).windows_at(stop, partial(self._count, epoch, stop - 1))
        return {
            "first": place.epoch,
            "epoch": epoch,
            "before": place.count - stop,
            "windows": [[w.number, w.first, *w.start, *w.counts] if w else [] for w in windows],
        }

    def restore(self, dumped: Any) -> None:
        first, epoch, before = (_natural(dumped[key]) for key in ("first", "epoch", "before"))
        windows = [_window(numbers) if numbers else None for numbers in dumped["windows"]]
        lanes = self._epoch(epoch).lanes
        if not all(w is None or lane.fits(w) for lane, w in zip(lanes, windows, strict=True)):
            raise ValueError("A window is not in its lane.")
        self._restored = epoch, windows
        self._epoch(epoch).restore(windows)
        self._note_start(first, Place(epoch, before))

    @contextmanager
    def reading(self, share: RankPass) -> Iterator[Expect]:
        def expect(start: Place, stop: Place) -> None:
            if share.repeat or stop.epoch == start.epoch:
                epoch, before = self._epoch_at(start)
                this.release(Place(epoch, start.count - before))
                epoch, before = self._epoch_at(stop)
                this.expect(epoch, stop.count - before)

        with closing(_CountingPass(self._pipeline, self._counts, self._epoch, share)) as this:
            self._passes.append(this)
            try:
                yield expect
            finally:
                self._passes.remove(this)

    def _new_epoch(self, epoch: int) -> CountedEpoch:
        key = None if self._seed is None else derive_seed("lanes", self._seed, epoch)
        order = CountedEpoch(self._pipeline.units, self._measure.length, self._mixing, key)
        if self._restored is not None and self._restored[0] == epoch:
            order.restore(self._restored[1])
        return order

    def _epoch_at(self, place: Place) -> Place:
        """Return the last epoch that is known to begin by `place`, and the rows before it."""
        starts = self._starts.get(place.epoch, [])
        found = bisect_right(starts, place.count, key=lambda start: start.count)
        return starts[found - 1] if found else Place(place.epoch, 0)

    def _note_start(self, first: int, start: Place) -> None:
        if start not in (starts := self._starts.setdefault(first, []))[-2:]:
            insort(starts, start)
            del starts[:-_EPOCHS_REMEMBERED]

    def _reach(self, epoch: int, place: int) -> int:
        order = self._epoch(epoch)
        known = order.reach(max(place, 0), partial(self._count, epoch, place))
        if known and self._reached != (epoch, known):
            self._reached, self._prepared = (epoch, known), set()
            rows, blocks = map(sum, zip(*(lane.last_size() for lane in order.lanes), strict=True))
            self.window_rows = rows * max(blocks, _LEAST_WINDOW) // blocks
        if known:
            return known
        if (column := self._measure.column) is None:
            raise no_rows_left(self._pipeline.steps)
        raise DataError(
            f"The column {column!r} has too few tokens for one row of {self._measure.length:,}. "
            "Choose a shorter length."
        )

    def _count(self, epoch: int, place: int, lane: int, block: int) -> int:
        """Return a block's count, which the order needs to find `place`."""
        if self._passes:
            return self._passes[-1].count(epoch, place, lane, block)
        return self._counts.make(block) if (count := self._counts.known(block)) is None else count


class _CountingPass:
    """One rank's pass. It makes its own lanes' blocks ahead, and posts their counts."""

    def __init__(self, pipeline: Pipeline, counts: Counts, epochs: Any, share: RankPass) -> None:
        self._counts, self._epoch, self._share = counts, epochs, share
        self._key = counts.shared_key() if share.exchange else 0
        self._stack, self._is_making = ExitStack(), False
        prefetcher = Prefetcher(pipeline, self._post if share.exchange else None)
        self._prefetcher = self._stack.enter_context(closing(prefetcher))
        if share.exchange:
            self._stack.enter_context(share.exchange.showing_progress(self._is_busy))
        self._windows: object = None
        self._due: list[int] = []
        self._later: list[int] = []
        self._earlier: deque[tuple[Place, list[int]]] = deque()
        """The blocks of earlier windows, which are due until the pass has delivered that place."""
        self._prefetch: Prefetch | None = None

    def close(self) -> None:
        self._stack.close()

    def expect(self, epoch: int, place: int) -> None:
        """Make the windows of `place` and those that follow."""
        order, share = self._epoch(epoch), self._share
        index = order.round_at(place)
        own = {n: order.lanes[n] for n in share.own_of(len(order.lanes))}
        key = [
            (lane, lane.window_at(index) or (lane.rows, lane.has_ended)) for lane in own.values()
        ]
        if key != self._windows:
            usual = share.usual_of(len(order.lanes))
            ahead = {
                n: lane.ahead(index, -(-_LEAST_AHEAD // len(usual))) for n, lane in own.items()
            }
            self._earlier.append((Place(epoch, place), self._due))
            # Another rank's lane may be this one's for a moment only.
            self._due = in_turn(due for due, _ in ahead.values())
            self._later = in_turn(ahead[n][1] for n in usual)
            if share.repeat and len(self._later) < len(usual):
                lanes = self._epoch(epoch + 1).lanes
                self._later += in_turn(lanes[n].ahead(0, 0)[0] for n in share.usual_of(len(lanes)))
            self._windows, self._prefetch = key, None
        if self._prefetch is None:
            due = dict.fromkeys(chain(*(blocks for _, blocks in self._earlier), self._due))
            blocks = np.array(list(due | dict.fromkeys(self._later)), np.int64)
            self._prefetch = Prefetch(blocks, len(due), len(blocks))
        self._prefetcher.expect(self._prefetch, ahead=share.is_running)

    def release(self, delivered: Place) -> None:
        while self._earlier and self._earlier[0][0] <= delivered:
            self._earlier.popleft()
            self._prefetch = None

    def count(self, epoch: int, place: int, lane: int, block: int) -> int:
        share, lanes = self._share, len(self._epoch(epoch).lanes)
        is_own = share.exchange is None or lane in share.usual_of(lanes)
        if (count := self._counts.known(block)) is None:
            self.expect(epoch, place)
            if share.exchange and not is_own:
                with stages.stage(stages.FOR_BLOCK):
                    count = share.exchange.wait(self._key, block, share.owner(lane, lanes))
            count = self._make(block) if count is None else self._counts.note(block, count)
        if share.exchange and is_own:
            share.exchange.post(self._key, block, count)
        return count

    def _make(self, block: int) -> int:
        self._is_making = True
        try:
            return self._counts.make(block)
        finally:
            self._is_making = False

    def _post(self, block: int) -> None:
        if self._share.exchange and (count := self._counts.known(block)) is not None:
            self._share.exchange.post(self._key, block, count)

    def _is_busy(self) -> bool:
        return self._is_making or self._prefetcher.is_busy


def _window(numbers: list[int]) -> Window:
    number, first, *start = map(_natural, numbers[:5])
    counts = tuple(ENDED if count == ENDED else _natural(count) for count in numbers[5:])
    return Window(number, first, Cursor(*start), counts)


def _natural(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is no count.")
    return value
