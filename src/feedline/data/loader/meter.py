"""Measuring how long a loop waits for its loader, for `Loader.stats` and for a sweep's trials."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain, islice
from time import perf_counter, process_time
from typing import Any, NamedTuple

from feedline.common import stages
from feedline.common.machine import idle_seconds, local_ranks, usable_cpus
from feedline.data.loader.advice import Measured, Setup, advise
from feedline.data.loader.devices import BatchStream

_FAST_STEP = 50e-6
"""Timing each batch would slow a loop by a percent or more, if its steps are shorter than this."""
_TIMED, _LEAST_TIMED = 1024, 8
"""Such a loop has a run of so many batches timed, or else the rest of a pass."""
_UNTIMED, _UNTIMED_FOR = 256, 20
"""Runs of so many untimed batches follow, for so many times as long as the timed one took."""
_RECENT = 300.0
"""The advice looks back at least so many seconds, and forgets what is much older."""
_CPU_INTERVAL = 0.02


class _Cpu(NamedTuple):
    """At the time `now`, the CPU seconds of the loader's processes, and the cores' idle seconds."""

    now: float
    used: float
    idle: float | None


@dataclass(slots=True)
class _TimedFeed:
    """A pass's feed. `count` is the number of batches in its last timed run."""

    feed: BatchStream
    watch: stages.Stopwatch
    count: int = 0
    has_ended: bool = False

    def run(self, most: int) -> BatchStream:
        feed, watch, thread = self.feed, self.watch, stages.thread
        for count in range(most):
            outer, thread.stopwatch = thread.stopwatch, watch
            watch.stage = stages.ROWS
            watch.since = perf_counter()
            try:
                item = next(feed, None)
            finally:
                watch.seconds[watch.stage] += perf_counter() - watch.since
                thread.stopwatch = outer
            if item is None:
                self.count, self.has_ended = count, True
                return
            yield item
        self.count = most


class Meter:
    """One loader's statistics. They outlast its passes, and are no part of its state."""

    def __init__(self) -> None:
        self.account, self.setup = stages.Account(), Setup()
        self.open_passes = 0
        self._began = self._ended = 0.0
        self._marks: list[tuple[Measured, _Cpu]] = []
        """The totals at some moments. The advice is about the time since the first."""
        self._cpu = _Cpu(-_CPU_INTERVAL, 0.0, None)
        self._estimate = (0.0, 0.0, 0.0)
        """Until when batches go untimed, the loader's share of a step, and its seconds in a run."""

    @property
    def elapsed(self) -> float:
        return (perf_counter() if self.open_passes else self._ended) - self._began

    @property
    def waiting(self) -> float:
        return sum(self.account.loop.values())

    def stats(self) -> dict[str, Any]:
        account, seconds = self.account, dict.fromkeys(stages.STAGES.values(), 0.0)
        for stage, name in stages.STAGES.items():
            seconds[name] += account.loop[stage] + account.workers[stage]
            seconds[name] += account.background[stage]
        waiting, fetched = self.waiting, account.fetched
        return {"elapsed": self.elapsed, "waiting": waiting, "stages": seconds, "fetched": fetched}

    def recent(self) -> Measured:
        """Return what has happened lately. That leaves out the first batch, which starts it all."""
        if not (marks := self._marks):
            return Measured(0.0, {})
        if not (measured := self._totals().since(marks[0][0])).matters:
            return measured
        before, after = marks[0][1], self._read_cpu() if self.open_passes else self._cpu
        seconds, ranks = max(after.now - before.now, _CPU_INTERVAL), local_ranks()
        used = (after.used - before.used) / seconds
        free = usable_cpus() / ranks - used
        if after.idle is not None and before.idle is not None:  # Other programs use cores too.
            free = min(free, (after.idle - before.idle) / seconds / ranks)
        return replace(measured, used=used, free=free)

    def around(self, feed: BatchStream, setup: Setup, *, is_steady: bool) -> BatchStream:
        """Return the feed, timed. If it `is_steady`, some batches may stand for the others."""
        timed = _TimedFeed(feed, stages.Stopwatch(self.account, self.account.loop))
        return chain.from_iterable(self._runs(timed, setup, is_steady))

    def _runs(self, timed: _TimedFeed, setup: Setup, is_steady: bool) -> Iterator[BatchStream]:
        """Yield a pass as runs of batches. An untimed run adds no Python call to a batch."""
        if setup != self.setup:
            self.setup, self._marks = setup, []
        if _trial.waits is not None and stages.thread.stopwatch is None:
            _trial.waits.follow(self)
        self._began, self.open_passes = self._began or perf_counter(), self.open_passes + 1
        is_exiting = sys.is_finalizing  # A pass may be closed after the modules were emptied.
        try:
            yield timed.run(1)
            while not timed.has_ended:
                began, (until, share, most) = perf_counter(), self._estimate
                if not self._marks or began > self._marks[-1][1].now + _RECENT:
                    self._marks = [*self._marks[-1:], (self._totals(), self._read_cpu())]
                if is_steady and began < until:
                    try:
                        yield islice(timed.feed, _UNTIMED)
                    finally:
                        if not is_exiting():
                            seconds = min(share * (perf_counter() - began), most)
                            self.account.loop[stages.ROWS] += seconds
                    yield timed.run(1)  # It shows whether the pass has ended.
                else:
                    before = self.waiting
                    yield timed.run(_TIMED)
                    self._note_run(timed.count, began, self.waiting - before)
        finally:
            if not is_exiting():
                self._ended, self.open_passes = perf_counter(), self.open_passes - 1
                if self._marks:
                    self._read_cpu()

    def _note_run(self, count: int, began: float, waited: float) -> None:
        seconds = (now := perf_counter()) - began
        if count >= _LEAST_TIMED and 0 < seconds < count * _FAST_STEP:
            most = _UNTIMED * waited / count
            self._estimate = now + _UNTIMED_FOR * seconds, min(waited / seconds, 1.0), most

    def _totals(self) -> Measured:
        account = self.account
        seconds = account.loop.copy(), account.workers.copy(), account.background.copy()
        counts = account.batches, account.made, account.remade
        waits = account.turnover, account.first_batches, account.handover
        return Measured(self.elapsed, *seconds, *waits, account.squares, *counts)

    def _read_cpu(self) -> _Cpu:
        if (now := perf_counter()) > self._cpu.now + _CPU_INTERVAL:
            self._cpu = _Cpu(now, process_time() + self.account.cpu, idle_seconds())
        return self._cpu


class TrialWaits:
    """The waiting of a trial's thread for all the loaders that it reads."""

    def __init__(self) -> None:
        self._counted: dict[Meter, float] = {}
        self._slowest: Meter | None = None
        self._total = self._advised_at = 0.0

    @contextmanager
    def applied(self) -> Iterator[None]:
        outer, _trial.waits = _trial.waits, self
        try:
            yield
        finally:
            _trial.waits = outer

    def follow(self, meter: Meter) -> None:
        self._counted.setdefault(meter, meter.waiting)

    def take_seconds(self) -> float:
        """Return the seconds of waiting since the last call."""
        counted, seconds = self._counted, 0.0
        for meter in list(counted):
            seconds += (waiting := meter.waiting) - counted.pop(meter)
            if meter.open_passes:
                counted[meter] = waiting
            if self._slowest is None or waiting > self._slowest.waiting:
                self._slowest = meter
        self._total += seconds
        return seconds

    def new_advice(self, who: str) -> str | None:
        """Return the slowest loader's advice, unless there was some at over half this waiting."""
        if (meter := self._slowest) is None or self._total < 2 * self._advised_at:
            return None
        if (advice := advise(meter.recent(), meter.setup, who)) is not None:
            self._advised_at = self._total
        return advice


class _Trial(threading.local):
    waits: TrialWaits | None = None


_trial = _Trial()


def in_trial() -> bool:
    return _trial.waits is not None
