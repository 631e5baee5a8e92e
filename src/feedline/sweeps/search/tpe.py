"""Proposing a trial's parameters from the results so far, with Optuna's TPE."""

from typing import Any

import optuna

from feedline.data.order import derive_seed
from feedline.sweeps.runs.study import Study
from feedline.sweeps.search.optuna_bridge import (
    WINDOW,
    distributions_of,
    frozen,
    lagged_window,
    new_study,
)
from feedline.sweeps.settings.spaces import Choice, Dimension, Int, Point, SearchSpace

# Optuna would wait for ten results, which leaves little to a sweep of 8 or 16 trials.
_RESULTS_BEFORE_LEARNING = 5
_BEST_KEPT = 25


class Tpe:
    """Proposes points from the study's trials, and so has no state of its own to save."""

    def __init__(self, space: SearchSpace, study: Study, lag: int | None) -> None:
        self._space, self._study, self._lag = space, study, lag
        self._window = range(-1, -1)
        self._rebuild()

    def _rebuild(self) -> None:
        self._optuna = new_study(self._study.mode)
        self._results = 0
        records = self._study.trials
        running = {number for number in records if records[number].state == "unfinished"}
        best = {record.number for record in self._study.leaderboard()[:_BEST_KEPT]}
        self._awaited = running | best | set(list(records)[_BEST_KEPT - WINDOW :])
        self._known = len(records)

    def _move_window(self, window: range) -> None:
        """Await the trials of `window`, and the best of those before it, but no others."""
        if window.start != self._window.start:
            self._optuna, self._results = new_study(self._study.mode), 0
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
            trial = frozen(record, record.picks, distributions_of(record, self._space))
            if record.state == "failed":
                trial.state, trial.intermediate_values = optuna.trial.TrialState.PRUNED, {}
            self._optuna.add_trial(trial)
            self._results += 1

    def propose(self, number: int) -> Point:
        if self._lag:
            self._move_window(lagged_window(number, self._lag))
        elif self._results >= 2 * WINDOW:
            self._rebuild()
        else:
            self._awaited.update(range(self._known, number))
        self._known = number
        self._catch_up()
        if self._results < _RESULTS_BEFORE_LEARNING:
            return self._space.random_point(number)
        seed = derive_seed(self._space.seed, "tpe", number) % 2**32
        self._optuna.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=0)
        trial = self._optuna.ask()

        def pick(key: str, dimension: Dimension) -> Any:
            if isinstance(dimension, Choice):
                return trial.suggest_categorical(key, range(dimension.size))
            if isinstance(dimension, Int):
                return trial.suggest_int(key, dimension.low, dimension.high)
            return trial.suggest_float(key, dimension.low, dimension.high, log=dimension.log)

        point = self._space.resolve(pick)
        # The result comes in from the study, like those of an earlier process.
        self._optuna.tell(trial, state=optuna.trial.TrialState.FAIL)
        return point
