"""Which trial runs next."""

from collections import deque
from collections.abc import Sequence
from functools import cached_property
from itertools import count, takewhile
from typing import TYPE_CHECKING, Any

from feedline.errors import ArgumentError
from feedline.sweeps.events import Event, Failed
from feedline.sweeps.runs.agenda import Agenda
from feedline.sweeps.runs.manifest import Manifest
from feedline.sweeps.runs.study import Study, TrialRecord, entry_for
from feedline.sweeps.runs.suggestion import Parameter, Suggestion
from feedline.sweeps.settings.mistakes import shown
from feedline.sweeps.settings.sections import SweepSettings
from feedline.sweeps.settings.spaces import Choice, pick_of

if TYPE_CHECKING:
    from feedline.sweeps.search.tpe import Tpe

FAILURES_THAT_STOP = 5


class TrialQueue:
    """Unfinished trials come first, then new ones. Each is a job of its own."""

    def __init__(self, manifest: Manifest, study: Study) -> None:
        settings, self._agenda = manifest.experiment, Agenda.of(manifest, study)
        self.study, self.trial_count = study, self._agenda.trial_count
        self._space, self._search = settings.space, settings.search
        self._tpe = _tpe_for(settings, study)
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
        begun = len(self.study.trials)
        for number in range(begun, min(begun + count, self.trial_count)):
            if self._must_wait(number):
                return
            self.waiting += self.study.log([{"event": "start", **self._proposal(number)}])

    def _proposal(self, number: int) -> dict[str, Any]:
        space, first, extras = self._space, self._agenda.start_with, dict[str, Any]()
        index = number - self._agenda.first
        if index < len(first) and space.is_empty:
            point, extras = space.random_point(number), {"fixed": first[index]}
        elif index < len(first):
            point = space.point_with(first[index], number)
        elif self._tpe is not None:
            point, drafts = self._tpe.propose(number)
            extras = {"drafts": [draft.to_dict() for draft in drafts]} if drafts else {}
        elif self._search.sampler == "grid":
            point = space.grid_point(self._agenda.grid[index])
        else:
            point = space.random_point(number)
        return {"trial": number, "picks": point.picks, "params": point.params, **extras}

    def suggest(self, record: TrialRecord, parameter: Parameter) -> float:
        """Pick what a trial asks for. It gets the same answer whenever it asks again."""
        known = record.suggestions.get(parameter.name)
        if known is None or known.parameter != parameter:
            known = Suggestion(parameter, self._pick(record, parameter))
            self.study.log([entry_for(record, "suggest", **known.to_dict())])
        pick: float = known.pick
        return pick

    def _pick(self, record: TrialRecord, parameter: Parameter) -> float:
        name, space = parameter.name, parameter.space
        if self._search.sampler == "grid":
            raise ArgumentError(
                f"The function asks for {name!r}, which the grid lacks. List its values in the "
                f"space, as in {{{name!r}: {{'choice': [...]}}}}, or use another sampler."
            )
        # Accepted changes may have given another range to a trial that has already used a value.
        earlier = record.suggestions.get(name)
        if earlier and (pick := pick_of(space, earlier.value)) is not None:
            return pick
        if name in record.fixed:
            if (pick := pick_of(space, record.fixed[name])) is None:
                raise ArgumentError(
                    f"start_with has {name}: {shown(record.fixed[name])}, but the function asks "
                    f"for it from {space}. Give one of those values, or let it offer this one."
                )
            return pick
        pick = next((draft.pick for draft in record.drafts if draft.parameter == parameter), None)
        if pick is None and self._tpe is not None:
            pick = self._tpe.suggest(record.number, parameter)
        if pick is None:
            pick = self._space.draw(record.number, parameter.key, parameter.dimension)
        return pick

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
        asked = [each.parameter for each in failed[0].suggestions.values()]
        for key in [*self._searched, *(each.key for each in asked if _has_several_values(each))]:
            pick, *others = {record.all_picks.get(key) for record in failed}
            if (
                not others
                and pick is not None
                and all(r.all_picks.get(key) != pick for r in worked)
            ):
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


def _has_several_values(parameter: Parameter) -> bool:
    dimension = parameter.dimension
    return dimension.size > 1 if isinstance(dimension, Choice) else dimension.low < dimension.high


def _tpe_for(settings: SweepSettings, study: Study) -> "Tpe | None":
    if (tpe := settings.search.tpe) is None:
        return None
    from feedline.sweeps.search.tpe import Tpe  # Optuna is slow to import, and not always needed.

    return Tpe(settings.space, study, tpe, settings.search.lag)
