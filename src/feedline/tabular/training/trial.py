"""The training loop of a trial, with its best weights, its checkpoints and its end."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from feedline.sweeps.engines.distributed import DistributedContext
from feedline.sweeps.events import (
    Checkpointed,
    Completed,
    Event,
    EventStream,
    Failed,
    Metrics,
)
from feedline.sweeps.objective import Objective
from feedline.sweeps.runs.checkpoint import pack, unpack
from feedline.sweeps.runs.recorder import Recorder
from feedline.sweeps.runs.timer import CheckpointTimer
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.group import TrialGroup
from feedline.tabular.training.learner import Diverged
from feedline.tabular.training.scores import summarise
from feedline.tabular.training.upgrade import upgraded

# A guess, until the first checkpoint is timed. It holds about four tensors for each parameter.
_MODEL_BYTES_SAVED_PER_SECOND = 60e6


class TrialState:
    """A trial's reports and best weights. They are restored from `checkpoint`, if there is one."""

    def __init__(self, config: TrialConfig, checkpoint: bytes | None = None) -> None:
        self.config = config
        objective = Objective((config.metric,), (config.mode,), config.limits)
        self.recorder = Recorder[list[dict[str, Any]]](
            config.number, objective, [], config.patience
        )
        self._history: list[Metrics] = []
        self.restored: Any = None
        """The group's state in the checkpoint."""
        if checkpoint is not None:
            saved = unpack(checkpoint)
            self._history, self.restored = saved["history"], upgraded(saved["cohort"])
            self.recorder.restore(self._history, saved["best_weights"])

    def checkpoint(self, group: TrialGroup) -> bytes:
        state = group.state(self.config.number)  # The stored format calls the group "cohort".
        weights = self.recorder.best_state
        return pack({"history": self._history, "best_weights": weights, "cohort": state})

    def record(
        self, members: list[Metrics], group: TrialGroup, seconds: dict[str, float]
    ) -> list[Event]:
        """Record a validation's metrics. If it was the last, the events say how the trial ended."""
        config, number, recorder = self.config, self.config.number, self.recorder
        metrics, spread = summarise(members)
        self._history.append(metrics)
        weights = partial(group.weights, number)
        last = group.finished or len(self._history) == config.stop_after
        report = recorder.record(metrics, weights, last=last, seconds=seconds, spread=spread)
        if config.validate_every:
            rows = report.step * config.validate_every * config.batch_size * config.accumulate
            report = replace(report, rows=rows, in_pass=True)
        if not report.last:
            return [report]
        if config.stop_after:
            return [report, Completed(number, list(map(pack, weights())))]
        if recorder.best_rank is not None:
            return [report, Completed(number, list(map(pack, recorder.best_state)))]
        unit = "validation" if config.validate_every else "epoch"
        reason = f"{config.metric} is undefined in every {unit}. Choose another search.metric."
        return [report, Failed(number, reason)]


def advance(
    group: TrialGroup,
    trials: Iterable[TrialState],
    dist: DistributedContext,
    timer: CheckpointTimer,
) -> EventStream:
    """Take a group of trials through its epochs."""
    running = {trial.config.number: trial for trial in trials}
    timer.restart(cost=group.nbytes / _MODEL_BYTES_SAVED_PER_SECOND)
    training = 0.0
    while True:
        began = time.perf_counter()
        validation_due = group.train(timer.due)
        dist.synchronize()
        training += time.perf_counter() - began
        if validation_due:
            events = _validate(group, running, training)
            training = 0.0
            pruned = yield events
            ended = {event.trial for event in events if isinstance(event, Completed | Failed)}
            ended.update(pruned or ())
            running = {number: running[number] for number in running if number not in ended}
            if not running:
                return
            if ended:
                group.drop(ended)
        if dist.any(timer.due()):
            with timer.saving():
                stopping = dist.any(timer.stopping())
                yield [Checkpointed(n, trial.checkpoint(group)) for n, trial in running.items()]
            if stopping:
                return


def _validate(group: TrialGroup, running: Mapping[int, TrialState], training: float) -> list[Event]:
    began = time.perf_counter()
    outcomes = group.validate()
    validation = time.perf_counter() - began
    loading = sum(batches.take_seconds() for batches in group.batches)
    totals = {"loading": loading, "compute": training - loading, "validation": validation}
    seconds = {activity: total / len(running) for activity, total in totals.items()}
    events: list[Event] = []
    for number, outcome in outcomes.items():
        if isinstance(outcome, Diverged):
            events.append(diverged(number, outcome))
        else:
            events += running[number].record(outcome, group, seconds)
    return events


def diverged(trial: int, error: Diverged) -> Failed:
    return Failed(trial, f"diverged: {error}. A lower learning rate or train.clip may help.")
