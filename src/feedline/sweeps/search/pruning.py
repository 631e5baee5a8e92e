"""Ending unpromising trials early, with Optuna's pruners."""

import math
from abc import ABC, abstractmethod

import optuna

from feedline.sweeps.events import Mode, Reported
from feedline.sweeps.runs.study import Study, TrialRecord
from feedline.sweeps.runs.upgrade import prunes_by_steps_alone
from feedline.sweeps.search.optuna_bridge import STATES, WINDOW, lagged_window, new_study
from feedline.sweeps.search.pruning_rule import PruningRule
from feedline.sweeps.search.row_pruning import prunes_by_rows


class _Comparison:
    """Trials that one of Optuna's pruners compares with each other."""

    def __init__(self, rule: PruningRule, mode: Mode) -> None:
        pruner = (
            optuna.pruners.SuccessiveHalvingPruner(rule.grace, reduction_factor=rule.reduction)
            if rule.name == "asha"
            else optuna.pruners.MedianPruner(n_startup_trials=rule.startup)
        )
        self.optuna = new_study(mode, pruner=pruner, sampler=optuna.samplers.RandomSampler(0))
        self.ended: list[int] = []
        self._rule, self._worst = rule, -math.inf if mode == "max" else math.inf
        self._running: dict[int, tuple[optuna.Trial, int]] = {}

    def prunes(self, number: int, step: int, at: int | None, value: float | None) -> bool:
        """Take in report number `step`. ASHA's rungs count reports, whatever step they name."""
        trial, seen = self._running.get(number) or (self.optuna.ask(), 0)
        self._running[number] = trial, max(step, seen)
        if step <= seen:
            return False
        place = step if at is None or self._rule.name == "asha" else at
        trial.report(self._worst if value is None else value, place)
        return step >= self._rule.grace and trial.should_prune()

    def add(self, record: TrialRecord) -> None:
        """Take in a trial's history. One that failed is no yardstick: it could prune sound ones."""
        if record.state == "failed":
            return
        for step, (at, row) in enumerate(zip(record.named_steps, record.history, strict=True), 1):
            if record.metric in row and self._rule.judges(record, step, at):
                self.prunes(record.number, step, at, row[record.metric])
        if record.state != "unfinished":
            self.close(record)

    def close(self, record: TrialRecord) -> None:
        if record.number in self._running:
            trial, _ = self._running.pop(record.number)
            value = record.value if record.state == "complete" else None
            self.optuna.tell(trial, value, STATES[record.state])
            self.ended.append(record.number)


class _BasePruner(ABC):
    def __init__(self, rule: PruningRule, study: Study) -> None:
        self._rule, self._study = rule, study

    def prunes(self, event: Reported) -> bool:
        """Whether to end the trial at this report. A step that it once passed, it passes again."""
        study, number = self._study, event.trial
        if not self._rule.judges(study.trials[number], event.step, event.at):
            return False
        value = event.metrics[study.metric]
        by_steps = self._comparison(number).prunes(number, event.step, event.at, value)
        if not event.rows or prunes_by_steps_alone(study.first_format):
            return by_steps
        others = [study.trials[other] for other in self._rivals(number)]
        by_rows = prunes_by_rows(self._rule, study.trials[number], event, others)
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
        return _Comparison(self._rule, self._study.mode)


class Pruner(_BasePruner):
    """Starts from the study's histories, so that a resumed sweep prunes in the same way."""

    def __init__(self, rule: PruningRule, study: Study) -> None:
        super().__init__(rule, study)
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

    def __init__(self, rule: PruningRule, study: Study, lag: int) -> None:
        super().__init__(rule, study)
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
