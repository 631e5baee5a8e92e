"""What a loader tells the other ranks about each pass, so that they can check each other."""

import sys
import threading
from collections import Counter
from typing import Any

from feedline.data.loader.advice import advise
from feedline.data.loader.devices import BatchStream
from feedline.data.loader.digests import content_digest
from feedline.data.loader.layout import RankLayout
from feedline.data.loader.meter import Meter
from feedline.data.loader.monitor import BegunPass, RankMonitor, monitor_of, wait_seconds
from feedline.data.loader.options import Options
from feedline.data.loader.passes import Pass
from feedline.data.loader.slow_ranks import SlowRanks
from feedline.data.loader.sources.base import Source
from feedline.data.loader.store import group_store
from feedline.data.loader.streams import shuffle_seeds
from feedline.errors import ArgumentError

_UNSEEDED = 2**64  # NumPy draws 128 bits where it is given no seed.

_built: Counter[str] = Counter()
_played: dict[str, dict[int, list[int]]] = {}


class RankCheck:
    """One loader's part in the check. Ranks know a loader by the line that built it."""

    def __init__(self, options: Options, meter: Meter) -> None:
        self._meter = meter
        self._slow_ranks: tuple[RankMonitor, SlowRanks] | None = None
        self._line = self._name = ""
        self._passes = self._looks = 0
        self._content: str | None = None
        if options.world_size != 1:
            self._line = _users_line()
            self._name = f"{self._line}/{_built[self._line]}"
            _built[self._line] += 1
            # A rank that never runs this loader must still show the others what it is doing.
            if (monitor := _monitor(options)) is not None:
                monitor.watch.thread = threading.current_thread()

    def note_look(self) -> None:
        """Count a pass that used up an epoch, though it was left after one batch."""
        self._looks += 1

    def around(self, feed: BatchStream, this: Pass, source: Source) -> BatchStream:
        """Return the feed, with the check if the loader's other ranks can be reached."""
        layout = this.layout
        monitor = _monitor(layout.order.options, (layout.rank, layout.world_size))
        if monitor is not None:
            if self._slow_ranks is None or self._slow_ranks[0] is not monitor:
                self._slow_ranks = monitor, monitor.compare_waiting(self._name, self._meter)
            return self._checked(feed, this, source, monitor)
        if wait_seconds() and (layout.shards == 1 or layout.order.is_split_by_epoch):
            self._refuse_unseeded_shuffle(layout, source)
        return feed

    def advice(self) -> str | None:
        """Return what holds the loop up, which may be another rank."""
        if self._slow_ranks is None:
            return advise(self._meter.recent(), self._meter.setup)
        return self._slow_ranks[1].advice()

    def _refuse_unseeded_shuffle(self, layout: RankLayout, source: Source) -> None:
        """Without a store, only the ranks that one process plays can be compared."""
        if not (seeds := [seed for seed in shuffle_seeds(source.dataset) if seed >= _UNSEEDED]):
            return
        if layout.order.options.rank is not None:
            played = _played.setdefault(self._line, {})
            if layout.rank in played:  # Another round of the ranks begins.
                played.clear()
            played[layout.rank] = seeds
            if all(other == seeds for other in played.values()):
                return
        raise ArgumentError(
            f"The stream is shuffled without a seed, so its {layout.world_size} ranks would lose "
            "and repeat rows. Call shuffle(seed=...) with the same number on all ranks."
        )

    def _checked(
        self, feed: BatchStream, this: Pass, source: Source, monitor: RankMonitor
    ) -> BatchStream:
        """Post the pass at its second global batch: any rank may take one batch to look at it."""
        layout, is_posted, rows = this.layout, False, None
        if not self._passes and layout.shards == 1:  # Later, a collate_fn may have changed rows.
            self._content = content_digest(source.dataset)
        for item in feed:
            if not is_posted:
                step, rows = item[0], rows or layout.order.first_rows
                # Without fillers, the other ranks may have no step at all, and wait already.
                if is_posted := step.step > this.start.step or (
                    step.last and not layout.share.even
                ):
                    monitor.begin(self._describe(this, source, rows))
            if monitor.error is not None:
                monitor.raise_error()
            yield item
        if not is_posted:
            monitor.begin(self._describe(this, source, rows))
        monitor.wait()

    def _describe(self, this: Pass, source: Source, first_rows: str | None) -> BegunPass:
        layout, name = this.layout, f"{self._name}/{self._passes}"
        self._passes += 1
        hints: dict[str, Any] = {"built": self._line}
        if layout.shards > 1:
            facts = self._facts_of_own_rows(layout, source)
            is_suspect = facts["looks"] or any(seed >= _UNSEEDED for seed in facts["shuffle"])
            return BegunPass(name, facts, hints, required=False, waits=bool(is_suspect))
        order = layout.order
        facts = {
            "sharded": False,
            "size": source.size,
            "content": self._content,
            "batch": layout.batch_size,
            "workers": order.readers,
            "order": order.name,
            "offset": this.start.offset,
            "rows": first_rows,
        }
        # Ranks may differ in a seed or an epoch that does not decide the order.
        is_random = order.options.shuffle or order.options.order
        (facts if is_random else hints)["seed"] = order.options.seed
        has_epochs = is_random or (not order.indexed and hasattr(source.dataset, "set_epoch"))
        (facts if has_epochs else hints)["epoch"] = this.start.epoch
        # A program that names the rank may play all ranks in one process.
        required = order.options.rank is None
        return BegunPass(name, facts, hints, required=required, waits=required)

    def _facts_of_own_rows(self, layout: RankLayout, source: Source) -> dict[str, Any]:
        """Ranks with rows of their own need agree only on a shuffle that comes before the split."""
        seeds = shuffle_seeds(source.dataset) if layout.order.is_split_by_epoch else []
        looks = self._looks if layout.order.is_split_by_epoch else 0
        return {"sharded": True, "shuffle": seeds, "looks": looks}


def _monitor(options: Options, ranks: tuple[int, int] | None = None) -> RankMonitor | None:
    store = group_store(options.group, ranks)
    return monitor_of(store) if store is not None and wait_seconds() else None


def _users_line() -> str:
    """Return the innermost line outside feedline, without the folder, which may vary by machine."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("feedline."):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"
