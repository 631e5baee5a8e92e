"""Proposing a trial's parameters from the results so far, with Optuna's TPE."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import optuna
from optuna.samplers import TPESampler
from optuna.trial import FrozenTrial, TrialState, create_trial

from feedline.data.order import derive_seed
from feedline.sweeps.objective import front_of
from feedline.sweeps.runs.study import Study, TrialRecord
from feedline.sweeps.runs.suggestion import Parameter, Suggestion
from feedline.sweeps.runs.upgrade import avoids_running_trials
from feedline.sweeps.search.optuna_bridge import (
    WINDOW,
    distribution_of,
    distributions_of,
    frozen,
    lagged_window,
    new_study,
)
from feedline.sweeps.settings.sections import TpeSpec
from feedline.sweeps.settings.spaces import Choice, Dimension, Int, Point, SearchSpace, nearest

_BEST_KEPT, _FRONT_KEPT = 25, 100


class _SeededSampler(TPESampler):
    """The sampler of one draw. A new one would read all trials again to find their common space."""

    def __init__(self, lasting: TPESampler, **options: Any) -> None:
        super().__init__(**options)
        self.lasting = lasting

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> Any:
        return self.lasting.infer_relative_search_space(study, trial)


class Tpe:
    """Proposes points from the study's trials, and so has no state of its own to save."""

    def __init__(self, space: SearchSpace, study: Study, spec: TpeSpec, lag: int | None) -> None:
        self._space, self._study, self._spec, self._lag = space, study, spec, lag
        # Optuna's ten would leave little to a sweep of 8 or 16 trials. Its own objectives keep it.
        self._startup = spec.startup or (10 if space.is_empty else 5)
        self._window: range | None = None
        self._earlier: dict[int, Tpe] = {}
        """Under `lag`, a sampler for each running trial that a later one has overtaken."""
        self._rebuild()

    def _forget(self) -> None:
        self._optuna, self._results, self._size = new_study(*self._study.objective.modes), 0, 0
        self._lasting = TPESampler(multivariate=self._spec.multivariate)
        self._common: list[Parameter] | None = None
        """What all trials with a result have asked for."""

    def _rebuild(self) -> None:
        self._forget()
        records = self._study.trials
        running = {number for number in records if records[number].state == "unfinished"}
        best = self._leaders(len(records))
        self._awaited = running | best | set(list(records)[_BEST_KEPT - WINDOW :])
        self._known = len(records)

    def _move_window(self, window: range) -> None:
        """Await the trials of `window`, and the best of those before it, but no others."""
        if self._window is None or window.start != self._window.start:
            self._forget()
            self._awaited = self._leaders(window.start) | set(window)
        else:
            self._awaited.update(range(self._window.stop, window.stop))
        self._window = window

    def _leaders(self, end: int) -> set[int]:
        """Return the best of the trials before number `end`, and some all along their front."""
        records, front = [r for r in self._study.leaderboard() if r.number < end], []
        if self._study.objective.has_several:
            front = front_of({r: r.rank for r in records if r.state == "complete"})
        spaced = front[:: len(front) // _FRONT_KEPT + 1]
        return {record.number for record in [*records[:_BEST_KEPT], *spaced]}

    def _catch_up(self) -> None:
        for number in sorted(self._awaited):
            record = self._study.trials.get(number)
            if record is None or record.state == "unfinished":
                continue
            self._awaited.remove(number)
            # TPE ignores failed trials, and would return to where they fail. As pruned ones
            # without a result, they count as the worst.
            trial = frozen(record, record.all_picks, distributions_of(record, self._space))
            if trial.state == TrialState.FAIL:
                trial.state, trial.intermediate_values = TrialState.PRUNED, {}
            else:
                asked = [each.parameter for each in record.suggestions.values()]
                common = asked if self._common is None else self._common
                self._common = [parameter for parameter in common if parameter in asked]
            self._add(trial)
            self._results += 1

    def _add(self, trial: FrozenTrial) -> int:
        """Return the trial's number in Optuna's study."""
        self._optuna.add_trial(trial)
        self._size += 1
        return self._size - 1

    @contextmanager
    def _avoiding_others(self, number: int) -> Iterator[None]:
        """Show TPE the trials that have no result for this one. It takes them for poor ones."""
        others = range(max(number - self._lag + 1, 0), number) if self._lag else self._awaited
        if not avoids_running_trials(self._study.first_format):
            others = range(0)
        records = [self._study.trials[other] for other in sorted(others) if other != number]
        added = [self._add(self._as_running(record)) for record in records[-WINDOW:]]
        yield
        for each in added:  # Their results come in from the study, in the order of the trials.
            self._optuna.tell(each, state=TrialState.FAIL)

    def _as_running(self, record: TrialRecord) -> FrozenTrial:
        # Under `lag`, only what was fixed at a trial's start is known whatever the timing.
        known = [*record.drafts, *(() if self._lag else record.suggestions.values())]
        picks = record.present_picks | {each.parameter.key: each.pick for each in known}
        every = distributions_of(record, self._space)
        every |= {each.parameter.key: distribution_of(each.parameter.dimension) for each in known}
        distributions = {key: every[key] for key in picks}
        return create_trial(state=TrialState.RUNNING, params=picks, distributions=distributions)

    def propose(self, number: int) -> tuple[Point, list[Suggestion]]:
        """Pick a point of the space, and with it what the trial will probably ask for."""
        if self._lag:
            self._move_window(lagged_window(number, self._lag))
        elif self._results >= 2 * WINDOW:
            self._rebuild()
        else:
            self._awaited.update(range(self._known, number))
        self._known = number
        self._catch_up()
        if self._results < self._startup:
            return self._space.random_point(number), []
        self._optuna.sampler = self._sampler(number)
        trial, self._size = self._optuna.ask(), self._size + 1

        def pick(key: str, dimension: Dimension) -> Any:
            if isinstance(dimension, Choice):
                return trial.suggest_categorical(key, range(dimension.size))
            suggest: Any = trial.suggest_int if isinstance(dimension, Int) else trial.suggest_float
            value = suggest(
                key, dimension.low, dimension.high, step=dimension.step, log=dimension.log
            )
            return nearest(dimension, value)

        with self._avoiding_others(number):
            point = self._space.resolve(pick)
            drafts = [
                Suggestion(each, pick(each.key, each.dimension)) for each in self._common or ()
            ]
        # The result comes in from the study, like those of an earlier process.
        self._optuna.tell(trial, state=TrialState.FAIL)
        return point, drafts

    def suggest(self, number: int, parameter: Parameter) -> float | None:
        """Pick a parameter that `propose` did not foresee, unless there are too few results."""
        if self._lag and self._window != lagged_window(number, self._lag):
            return self._as_it_was_for(number, self._lag).suggest(number, parameter)
        self._catch_up()
        if self._results < self._startup:
            return None
        trial = create_trial(state=TrialState.RUNNING)
        with self._avoiding_others(number):
            value = self._sampler(number, parameter.key).sample_independent(
                self._optuna, trial, parameter.key, distribution_of(parameter.dimension)
            )
        return nearest(parameter.dimension, value)

    def _as_it_was_for(self, number: int, lag: int) -> "Tpe":
        if number not in self._earlier:
            trials = self._study.trials
            self._earlier = {
                n: t for n, t in self._earlier.items() if trials[n].state == "unfinished"
            }
            self._earlier[number] = Tpe(self._space, self._study, self._spec, lag)
            self._earlier[number]._move_window(lagged_window(number, lag))
        return self._earlier[number]

    def _sampler(self, *place: int | str) -> TPESampler:
        seed = derive_seed(self._space.seed, "tpe", *place) % 2**32
        return _SeededSampler(
            self._lasting,
            seed=seed,
            n_startup_trials=0,
            n_ei_candidates=self._spec.candidates,
            multivariate=self._spec.multivariate,
        )
