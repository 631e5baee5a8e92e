"""Which trial runs next."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import count, takewhile
from typing import Any

from feedline.sweeps.events import Event, Failed
from feedline.sweeps.runs.study import Study, TrialRecord
from feedline.sweeps.settings.sections import SweepSettings
from feedline.sweeps.settings.spaces import Point

FAILURES_THAT_STOP = 5


class TrialQueue:
    """Unfinished trials come first, then new ones. Each is a job of its own."""

    def __init__(self, settings: SweepSettings, study: Study) -> None:
        self.study, self.trial_count = study, settings.trial_count
        self._space, self._search = settings.space, settings.search
        self._sample = _sampler(settings, study)
        self._resumed = [r for r in study.trials.values() if r.state == "unfinished"]
        self._held = deque(self._resumed)
        """The resumed trials that `lag` does not allow to continue yet."""
        self.waiting: deque[TrialRecord] = deque()
        self._release()

    def take(self, running_jobs: int) -> list[TrialRecord]:
        """The trials of the next job. It is empty if none can start now."""
        if not self.waiting:
            self.propose(1)
        return [self.waiting.popleft()] if self.waiting else []

    def propose(self, count: int) -> None:
        """Add this many new trials to those that wait, or all that may start by now."""
        if self._held:
            self._release()
            return
        begun, first = len(self.study.trials), self._search.start_with
        for number in range(begun, min(begun + count, self.trial_count)):
            if self._must_wait(number):
                return
            if number < len(first):
                point = self._space.point_with(first[number], number)
            else:
                point = self._sample(number)
            entry = {"trial": number, "picks": point.picks, "params": point.params}
            self.waiting += self.study.log([{"event": "start", **entry}])

    def restart(self, record: TrialRecord, reason: str) -> None:
        """Take note that the trial has lost its checkpoint, and will be handed out again."""

    def give_up(self, record: TrialRecord, failed: Failed) -> Event:
        """What becomes of a trial whose workers keep dying, or that is overdue."""
        return failed

    def outage(self, record: TrialRecord) -> list[TrialRecord]:
        """The failures in a row around this one, if they are a reason to spare the other trials.

        Neighbours are taken by number, because failures end sooner than the trials between them.
        A retry does not count, so that points which always fail cannot block the sweep.
        """
        trials = self.study.trials
        if not record.is_ranked or not (self.waiting or len(trials) < self.trial_count):
            return []

        def counts(number: int) -> bool:
            trial = trials.get(number)
            return trial is not None and trial.machine_failed and "retry" not in trial.attrs

        numbers = {n for step in (-1, 1) for n in takewhile(counts, count(record.number, step))}
        row = [trials[number] for number in sorted(numbers)]
        return [] if len(row) < FAILURES_THAT_STOP or self.one_value_explains(row) else row

    def one_value_explains(self, failed: Sequence[TrialRecord]) -> bool:
        """Whether these trials share a value of a searched parameter that has never worked."""
        worked = [r for r in self.study.trials.values() if r.state in ("complete", "pruned")]
        for key in self._searched:
            pick, *others = {record.picks.get(key) for record in failed}
            if not others and pick is not None and all(r.picks.get(key) != pick for r in worked):
                return True
        return False

    @cached_property
    def _searched(self) -> list[str]:
        """The parameters that can take several values."""
        picks: dict[str, set[Any]] = {}
        for point in self._space.corner_points():
            for key, pick in point.picks.items():
                picks.setdefault(key, set()).add(pick)
        return [key for key in picks if len(picks[key]) > 1]

    def _release(self) -> None:
        while self._held and not self._must_wait(self._held[0].number):
            self.waiting.append(self._held.popleft())

    def _must_wait(self, number: int) -> bool:
        """Whether a trial whose result this one depends on under `lag` has yet to end."""
        if not (lag := self._search.lag):
            return False
        earlier = [self.study.trials.get(number - lag), *self._resumed]
        return any(r and r.number <= number - lag and r.state == "unfinished" for r in earlier)


def _sampler(settings: SweepSettings, study: Study) -> Callable[[int], Point]:
    if settings.search.sampler == "grid":
        return settings.space.grid_point
    if settings.search.sampler == "random":
        return settings.space.random_point
    from feedline.sweeps.search.tpe import Tpe  # Optuna is slow to import, and not always needed.

    return Tpe(settings.space, study, settings.search.lag).propose
