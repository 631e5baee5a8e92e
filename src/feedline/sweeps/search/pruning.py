"""Ending unpromising trials early, with Optuna's pruners."""

import math
from abc import ABC, abstractmethod

import optuna

from feedline.sweeps.events import Reported
from feedline.sweeps.runs.study import Study, TrialRecord
from feedline.sweeps.runs.upgrade import halves_by_best_report, prunes_by_steps_alone
from feedline.sweeps.search.optuna_bridge import STATES, WINDOW, lagged_window, new_study
from feedline.sweeps.search.own_pruning import counts_rows, prunes_by_front, prunes_by_rows
from feedline.sweeps.search.pruning_rule import PruningRule


class _Comparison:
    """Trials that one of Optuna's pruners compares with each other."""

    def __init__(self, rule: PruningRule, study: Study) -> None:
        mode = study.mode
        pruner = (
            optuna.pruners.SuccessiveHalvingPruner(rule.grace, reduction_factor=rule.reduction)
            if rule.name == "asha"
            else optuna.pruners.MedianPruner(n_startup_trials=rule.startup)
        )
        self.optuna = new_study(mode, pruner=pruner, sampler=optuna.samplers.RandomSampler(0))
        self.ended: list[int] = []
        self._rule, self._worst = rule, -math.inf if mode == "max" else math.inf
        self._better = max if mode == "max" else min
        self._takes_best = rule.name == "asha" and halves_by_best_report(study.first_format)
        self._running: dict[int, tuple[optuna.Trial, int, float]] = {}

    def prunes(self, number: int, step: int, at: int | None, value: float | None) -> bool:
        """Take in report number `step`. ASHA's rungs count reports, whatever step they name."""
        trial, seen, best = self._running.get(number) or (self.optuna.ask(), 0, self._worst)
        if step <= seen:
            return False
        value = self._worst if value is None else value
        if self._takes_best and at is None:  # Such a trial is ranked by its best report.
            value = self._better(value, best)
        self._running[number] = trial, step, value
        place = step if at is None or self._rule.name == "asha" else at
        trial.report(value, place)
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
            trial, _, _ = self._running.pop(record.number)
            value = record.value if record.state == "complete" else None
            self.optuna.tell(trial, value, STATES[record.state])
            self.ended.append(record.number)


class BasePruner:
    """Judges by the study's records alone, as several metrics or constraints require."""

    def __init__(self, rule: PruningRule, study: Study, lag: int | None) -> None:
        self._rule, self._study, self._lag = rule, study, lag

    def prunes(self, event: Reported) -> bool:
        """Whether to end the trial at this report. A step that it once passed, it passes again."""
        record = self._study.trials[event.trial]
        return self._rule.judges(record, event.step, event.at) and self._judge(record, event)

    def ended(self, record: TrialRecord) -> None:
        """Take note of a trial that the study shows as ended."""

    def _judge(self, record: TrialRecord, event: Reported) -> bool:
        return prunes_by_front(self._rule, record, event, self._others(record.number))

    def _others(self, number: int) -> list[TrialRecord]:
        trials = self._study.trials
        window = lagged_window(number, self._lag) if self._lag else range(len(trials))[-WINDOW:]
        return [trials[other] for other in window]


class _OptunaPruner(BasePruner, ABC):
    """Has Optuna judge one metric, unless trials must be compared at equal rows."""

    def _judge(self, record: TrialRecord, event: Reported) -> bool:
        number, value = record.number, event.metrics[record.metric]
        by_steps = self._comparison(number).prunes(number, event.step, event.at, value)
        if not event.rows or prunes_by_steps_alone(self._study.first_format):
            return by_steps
        if not counts_rows(record, event, others := self._others(number)):
            return by_steps
        return prunes_by_rows(self._rule, record, event, others)

    @abstractmethod
    def _comparison(self, number: int) -> _Comparison:
        """Return the trials that this one is compared with at equal steps."""

    def _new(self) -> _Comparison:
        return _Comparison(self._rule, self._study)


class _Pruner(_OptunaPruner):
    """Starts from the study's histories, so that a resumed sweep prunes in the same way."""

    def __init__(self, rule: PruningRule, study: Study) -> None:
        super().__init__(rule, study, None)
        self._rebuild()

    def _comparison(self, number: int) -> _Comparison:
        return self._all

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


class _LaggedPruner(_OptunaPruner):
    """Compares each trial with the ended trials of its own window, taken in their order."""

    _lag: int

    def __init__(self, rule: PruningRule, study: Study, lag: int) -> None:
        super().__init__(rule, study, lag)
        self._own: dict[int, _Comparison] = {}
        self._earlier, self._window = self._new(), range(0)

    def _comparison(self, number: int) -> _Comparison:
        if number not in self._own:
            self._own[number] = own = self._new()
            own.optuna.add_trials(self._trials_of(lagged_window(number, self._lag)))
            own.add(self._study.trials[number])
        return self._own[number]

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


def pruner_for(rule: PruningRule, study: Study, lag: int | None) -> BasePruner:
    if not study.objective.is_plain:
        return BasePruner(rule, study, lag)
    return _LaggedPruner(rule, study, lag) if lag else _Pruner(rule, study)
