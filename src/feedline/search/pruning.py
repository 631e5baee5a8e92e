"""Ending unpromising trials early, with Optuna's pruners."""

import math

import optuna

from feedline.search.optuna_bridge import STATES, WINDOW, new_study
from feedline.search.study import Study, TrialRecord


class Pruner:
    """It is told the study's histories when it is made, and so remembers across a resume."""

    def __init__(self, name: str, steps: int, study: Study) -> None:
        self._study = study
        # The first epochs favour a high learning rate more than a good one.
        grace = math.ceil(steps / 5)
        self._pruner: optuna.pruners.BasePruner = (
            optuna.pruners.SuccessiveHalvingPruner(min_resource=grace, reduction_factor=3)
            if name == "asha"
            else optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=grace)
        )
        self._worst = -math.inf if study.mode == "max" else math.inf
        self._rebuild()

    def _rebuild(self) -> None:
        sampler = optuna.samplers.RandomSampler(0)
        self._optuna = new_study(self._study.mode, pruner=self._pruner, sampler=sampler)
        self._running: dict[int, tuple[optuna.Trial, int]] = {}
        self._ended = 0
        # A trial that failed is no yardstick: it could get all the sound ones pruned.
        records = [record for record in self._study.trials.values() if record.state != "failed"]
        for index, record in enumerate(records):
            if index >= len(records) - WINDOW or record.state == "unfinished":
                for epoch, metrics in enumerate(record.history, 1):
                    self.prunes(record.number, epoch, metrics[record.metric])
                if record.state != "unfinished":
                    self._close(record)

    def prunes(self, number: int, epoch: int, value: float | None) -> bool:
        """Whether to end the trial after `epoch`. An epoch that it once passed, it passes again."""
        trial, seen = self._running.get(number) or (self._optuna.ask(), 0)
        self._running[number] = trial, max(epoch, seen)
        if epoch <= seen:
            return False
        trial.report(self._worst if value is None else value, epoch)
        return trial.should_prune()

    def ended(self, record: TrialRecord) -> None:
        """Take note of a trial that the study shows as ended."""
        if self._ended >= 2 * WINDOW or (record.state == "failed" and record.history):
            self._rebuild()
        else:
            self._close(record)

    def _close(self, record: TrialRecord) -> None:
        if record.number in self._running:
            trial, _ = self._running.pop(record.number)
            value = record.value if record.state == "complete" else None
            self._optuna.tell(trial, value, STATES[record.state])
            self._ended += 1
