"""Ending unpromising trials early, with Optuna's pruners."""

import math
from abc import ABC, abstractmethod

import optuna

from feedline.sweeps.events import Mode, Reported
from feedline.sweeps.runs.study import Study, TrialRecord
from feedline.sweeps.runs.upgrade import prunes_by_steps_alone
from feedline.sweeps.search.optuna_bridge import STATES, WINDOW, lagged_window, new_study
from feedline.sweeps.search.row_pruning import REDUCTION, STARTUP_TRIALS, prunes_by_rows


class _Comparison:
    """Trials that one of Optuna's pruners compares with each other."""

    def __init__(self, name: str, grace: int, mode: Mode) -> None:
        pruner = (
            optuna.pruners.SuccessiveHalvingPruner(min_resource=grace, reduction_factor=REDUCTION)
            if name == "asha"
            else optuna.pruners.MedianPruner(n_startup_trials=STARTUP_TRIALS, n_warmup_steps=grace)
        )
        self.optuna = new_study(mode, pruner=pruner, sampler=optuna.samplers.RandomSampler(0))
        self.ended: list[int] = []
        self._worst = -math.inf if mode == "max" else math.inf
        self._running: dict[int, tuple[optuna.Trial, int]] = {}

    def prunes(self, number: int, step: int, value: float | None) -> bool:
        trial, seen = self._running.get(number) or (self.optuna.ask(), 0)
        self._running[number] = trial, max(step, seen)
        if step <= seen:
            return False
        trial.report(self._worst if value is None else value, step)
        return trial.should_prune()

    def add(self, record: TrialRecord) -> None:
        """Take in a trial's history. One that failed is no yardstick: it could prune sound ones."""
        if record.state == "failed":
            return
        for step, metrics in enumerate(record.history, 1):
            if record.metric in metrics:
                self.prunes(record.number, step, metrics[record.metric])
        if record.state != "unfinished":
            self.close(record)

    def close(self, record: TrialRecord) -> None:
        if record.number in self._running:
            trial, _ = self._running.pop(record.number)
            value = record.value if record.state == "complete" else None
            self.optuna.tell(trial, value, STATES[record.state])
            self.ended.append(record.number)


class _BasePruner(ABC):
    def __init__(self, name: str, steps: int, study: Study) -> None:
        # The first epochs favour a high learning rate more than a good one.
        self._name, self._grace, self._study = name, math.ceil(steps / 5), study

    def prunes(self, event: Reported) -> bool:
        """Whether to end the trial at this report. A step that it once passed, it passes again."""
        study, number = self._study, event.trial
        by_steps = self._comparison(number).prunes(number, event.step, event.metrics[study.metric])
        if not event.rows or prunes_by_steps_alone(study.first_format):
            return by_steps
        others = [study.trials[other] for other in self._rivals(number)]
        by_rows = prunes_by_rows(self._name, self._grace, study.trials[number], event, others)
        return by_steps if by_rows is None else by_rows

    @abstractmethod
    def ended(self, record: TrialRecord) -> None:
        """Take note of a trial that the study shows as ended."""

    @abstractmethod
    def _comparison(self, number: int) -> _Comparison:
        """Return the trials that this one is compared with at equal steps."""

    @abstractmethod
    def _rivals(self, number: int) -> range:
        """Return the trials that this one is compared with at equal rows."""

    def _new(self) -> _Comparison:
        return _Comparison(self._name, self._grace, self._study.mode)


class Pruner(_BasePruner):
    """Starts from the study's histories, so that a resumed sweep prunes in the same way."""

    def __init__(self, name: str, steps: int, study: Study) -> None:
        super().__init__(name, steps, study)
        self._rebuild()

    def _comparison(self, number: int) -> _Comparison:
        return self._all

    def _rivals(self, number: int) -> range:
        return range(len(self._study.trials))[-WINDOW:]

    def ended(self, record: TrialRecord) -> None:
        if len(self._all.ended) >= 2 * WINDOW or (record.state == "failed" and record.history):
            self._rebuild()
        else:
            self._all.close(record)

    def _rebuild(self) -> None:
        self._all = self._new()
        records = [record for record in self._study.trials.values() if record.state != "failed"]
        for index, record in enumerate(records):
            if index >= len(records) - WINDOW or record.state == "unfinished":
                self._all.add(record)


class LaggedPruner(_BasePruner):
    """Compares each trial with the ended trials of its own window, taken in their order."""

    def __init__(self, name: str, steps: int, study: Study, lag: int) -> None:
        super().__init__(name, steps, study)
        self._lag = lag
        self._own: dict[int, _Comparison] = {}
        self._earlier, self._window = self._new(), range(0)

    def _comparison(self, number: int) -> _Comparison:
        if number not in self._own:
            self._own[number] = own = self._new()
            own.optuna.add_trials(self._trials_of(lagged_window(number, self._lag)))
            own.add(self._study.trials[number])
        return self._own[number]

    def _rivals(self, number: int) -> range:
        return lagged_window(number, self._lag)

    def ended(self, record: TrialRecord) -> None:
        self._own.pop(record.number, None)

    def _trials_of(self, window: range) -> list[optuna.trial.FrozenTrial]:
        # A later trial does not change an earlier one, so windows of one start share their work.
        if window.start != self._window.start:
            self._earlier, self._window = self._new(), range(window.start, window.start)
        for number in range(self._window.stop, window.stop):
            self._earlier.add(self._study.trials[number])
        self._window = range(window.start, max(window.stop, self._window.stop))
        trials = zip(self._earlier.ended, self._earlier.optuna.get_trials(False), strict=True)
        return [trial for number, trial in trials if number in window]
