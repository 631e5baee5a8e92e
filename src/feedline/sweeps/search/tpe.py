"""Proposing a trial's parameters from the results so far, with Optuna's TPE."""

from typing import Any

import optuna

from feedline.data.order import derive_seed
from feedline.sweeps.runs.study import Study
from feedline.sweeps.runs.suggestion import Parameter, Suggestion
from feedline.sweeps.search.optuna_bridge import (
    WINDOW,
    distribution_of,
    distributions_of,
    frozen,
    lagged_window,
    new_study,
)
from feedline.sweeps.settings.spaces import Choice, Dimension, Int, Point, SearchSpace, nearest

# Optuna would wait for ten results, which leaves little to a sweep of 8 or 16 trials.
_RESULTS_BEFORE_LEARNING = 5
_BEST_KEPT = 25


class Tpe:
    """Proposes points from the study's trials, and so has no state of its own to save."""

    def __init__(self, space: SearchSpace, study: Study, lag: int | None) -> None:
        self._space, self._study, self._lag = space, study, lag
        self._window: range | None = None
        self._earlier: dict[int, Tpe] = {}
        """Under `lag`, a sampler for each running trial that a later one has overtaken."""
        self._rebuild()

    def _forget(self) -> None:
        self._optuna, self._results = new_study(self._study.mode), 0
        self._common: list[Parameter] | None = None
        """What all trials with a result have asked for."""

    def _rebuild(self) -> None:
        self._forget()
        records = self._study.trials
        running = {number for number in records if records[number].state == "unfinished"}
        best = {record.number for record in self._study.leaderboard()[:_BEST_KEPT]}
        self._awaited = running | best | set(list(records)[_BEST_KEPT - WINDOW :])
        self._known = len(records)

    def _move_window(self, window: range) -> None:
        """Await the trials of `window`, and the best of those before it, but no others."""
        if self._window is None or window.start != self._window.start:
            self._forget()
            earlier = [r for r in self._study.leaderboard() if r.number < window.start]
            self._awaited = {record.number for record in earlier[:_BEST_KEPT]} | set(window)
        else:
            self._awaited.update(range(self._window.stop, window.stop))
        self._window = window

    def _catch_up(self) -> None:
        for number in sorted(self._awaited):
            record = self._study.trials.get(number)
            if record is None or record.state == "unfinished":
                continue
            self._awaited.remove(number)
            # TPE ignores failed trials, and would return to where they fail. As pruned ones
            # without a result, they count as the worst.
            trial = frozen(record, record.all_picks, distributions_of(record, self._space))
            if record.state == "failed":
                trial.state, trial.intermediate_values = optuna.trial.TrialState.PRUNED, {}
            else:
                asked = [each.parameter for each in record.suggestions.values()]
                common = asked if self._common is None else self._common
                self._common = [parameter for parameter in common if parameter in asked]
            self._optuna.add_trial(trial)
            self._results += 1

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
        if self._results < _RESULTS_BEFORE_LEARNING:
            return self._space.random_point(number), []
        self._optuna.sampler = self._sampler(number)
        trial = self._optuna.ask()

        def pick(key: str, dimension: Dimension) -> Any:
            if isinstance(dimension, Choice):
                return trial.suggest_categorical(key, range(dimension.size))
            suggest: Any = trial.suggest_int if isinstance(dimension, Int) else trial.suggest_float
            value = suggest(
                key, dimension.low, dimension.high, step=dimension.step, log=dimension.log
            )
            return nearest(dimension, value)

        point = self._space.resolve(pick)
        drafts = [Suggestion(each, pick(each.key, each.dimension)) for each in self._common or ()]
        # The result comes in from the study, like those of an earlier process.
        self._optuna.tell(trial, state=optuna.trial.TrialState.FAIL)
        return point, drafts

    def suggest(self, number: int, parameter: Parameter) -> float | None:
        """Pick a parameter that `propose` did not foresee, unless there are too few results."""
        if self._lag and self._window != lagged_window(number, self._lag):
            return self._as_it_was_for(number, self._lag).suggest(number, parameter)
        self._catch_up()
        if self._results < _RESULTS_BEFORE_LEARNING:
            return None
        trial = optuna.trial.create_trial(state=optuna.trial.TrialState.RUNNING)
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
            self._earlier[number] = Tpe(self._space, self._study, lag)
            self._earlier[number]._move_window(lagged_window(number, lag))
        return self._earlier[number]

    def _sampler(self, *place: int | str) -> optuna.samplers.TPESampler:
        seed = derive_seed(self._space.seed, "tpe", *place) % 2**32
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=0)
