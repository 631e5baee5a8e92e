"""Which trial runs next."""

from collections import deque
from collections.abc import Callable

from feedline.sweeps.events import Event, Failed
from feedline.sweeps.runs.study import Study, TrialRecord
from feedline.sweeps.settings.sections import SweepSettings
from feedline.sweeps.settings.spaces import Point


class TrialQueue:
    """Unfinished trials come first, then new ones. Each is a job of its own."""

    def __init__(self, settings: SweepSettings, study: Study) -> None:
        self.study, self.trial_count = study, settings.trial_count
        self.waiting = deque(r for r in study.trials.values() if r.state == "unfinished")
        self._space, self._search = settings.space, settings.search
        self._sample = _sampler(settings, study)

    def take(self, running_jobs: int) -> list[TrialRecord]:
        """The trials of the next job. It is empty if none can start now."""
        if not self.waiting:
            self.propose(1)
        return [self.waiting.popleft()] if self.waiting else []

    def propose(self, count: int) -> None:
        """Add this many new trials to those that wait, or all that may start by now."""
        begun, lag, first = len(self.study.trials), self._search.lag, self._search.start_with
        for number in range(begun, min(begun + count, self.trial_count)):
            awaited = self.study.trials.get(number - lag) if lag else None
            if awaited is not None and awaited.state == "unfinished":
                return
            if number < len(first):
                point = self._space.point_with(first[number], number)
            else:
                point = self._sample(number)
            entry = {"trial": number, "picks": point.picks, "params": point.params}
            self.waiting += self.study.log([{"event": "start", **entry}])

    def restart(self, record: TrialRecord, reason: str) -> None:
        """Take note that the trial has lost its checkpoint, and will be handed out again."""

    def give_up(self, record: TrialRecord, reason: str) -> Event:
        """What becomes of a trial whose workers keep dying."""
        return Failed(record.number, reason)


def _sampler(settings: SweepSettings, study: Study) -> Callable[[int], Point]:
    if settings.search.sampler == "grid":
        return settings.space.grid_point
    if settings.search.sampler == "random":
        return settings.space.random_point
    from feedline.sweeps.search.tpe import Tpe  # Optuna is slow to import, and not always needed.

    return Tpe(settings.space, study, settings.search.lag).propose
