"""Proposing a trial's parameters from the results so far, with Optuna's TPE."""

from typing import Any

import optuna

from feedline.order import derive_seed
from feedline.search.experiment import Choice, Dimension, Experiment, Int, Point
from feedline.search.ledger import Ledger
from feedline.search.studies import WINDOW, distributions_of, frozen, new_study

# Optuna would wait for ten results, which leaves little to a sweep of 8 or 16 trials.
_RESULTS_BEFORE_LEARNING = 5
_BEST_KEPT = 25


class Tpe:
    """Follows the ledger, and so has no state of its own to save."""

    def __init__(self, experiment: Experiment, ledger: Ledger) -> None:
        self._experiment, self._ledger = experiment, ledger
        self._rebuild()

    def _rebuild(self) -> None:
        self._study = new_study(self._ledger.metric)
        self._results = 0
        records = self._ledger.trials
        running = {number for number in records if records[number].state == "unfinished"}
        best = {record.number for record in self._ledger.leaderboard()[:_BEST_KEPT]}
        self._awaited = running | best | set(list(records)[_BEST_KEPT - WINDOW :])

    def _catch_up(self) -> None:
        for number in sorted(self._awaited):
            record = self._ledger.trials.get(number)
            if record is None or record.state == "unfinished":
                continue
            self._awaited.remove(number)
            # TPE ignores failed trials, and would return to where they fail. As pruned ones
            # without a result, they count as the worst.
            trial = frozen(record, record.picks, distributions_of(record, self._experiment))
            if record.state == "failed":
                trial.state, trial.intermediate_values = optuna.trial.TrialState.PRUNED, {}
            self._study.add_trial(trial)
            self._results += 1

    def propose(self, number: int) -> Point:
        if self._results >= 2 * WINDOW:
            self._rebuild()
        self._catch_up()
        self._awaited.add(number)
        if self._results < _RESULTS_BEFORE_LEARNING:
            return self._experiment.random_point(number)
        seed = derive_seed(self._experiment.seed, "tpe", number) % 2**32
        self._study.sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=0)
        trial = self._study.ask()

        def pick(key: str, dimension: Dimension) -> Any:
            if isinstance(dimension, Choice):
                return trial.suggest_categorical(key, range(dimension.size))
            if isinstance(dimension, Int):
                return trial.suggest_int(key, dimension.low, dimension.high)
            return trial.suggest_float(key, dimension.low, dimension.high, log=dimension.log)

        point = self._experiment.resolve(pick)
        # The result comes in from the ledger, like those of an earlier process.
        self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
        return point
