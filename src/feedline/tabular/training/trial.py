"""The training loop of a trial, with its best weights, its checkpoints and its end."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from feedline.data.loader.distributed import DistributedContext
from feedline.sweeps.events import (
    Checkpointed,
    Completed,
    Event,
    EventStream,
    Failed,
    Metrics,
    Reported,
    best_index,
)
from feedline.sweeps.runs.checkpoint import pack, unpack
from feedline.sweeps.runs.timer import CheckpointTimer
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.group import TrialGroup
from feedline.tabular.training.learner import Diverged
from feedline.tabular.training.scores import summarise

# A guess, until the first checkpoint is timed. It holds about four tensors for each parameter.
_MODEL_BYTES_SAVED_PER_SECOND = 60e6


@dataclass
class TrialState:
    """Holds a trial's metrics so far, and the weights of its best validation."""

    config: TrialConfig
    history: list[Metrics] = field(default_factory=list)
    best_weights: list[dict[str, Any]] = field(default_factory=list)
    restored: Any = None
    """The group's state in the checkpoint from which the trial goes on."""

    @classmethod
    def restore(cls, config: TrialConfig, checkpoint: bytes) -> "TrialState":
        saved = unpack(checkpoint)
        return cls(config, saved["history"], saved["best_weights"], saved["cohort"])

    def checkpoint(self, group: TrialGroup) -> bytes:
        state = group.state(self.config.number)  # The stored format calls the group "cohort".
        return pack({"history": self.history, "best_weights": self.best_weights, "cohort": state})

    def record(
        self, members: list[Metrics], group: TrialGroup, seconds: dict[str, float]
    ) -> list[Event]:
        """Record a validation's metrics. If it was the last, the events say how the trial ended."""
        config, number = self.config, self.config.number
        metrics, spread = summarise(members)
        self.history.append(metrics)
        count, best = len(self.history), best_index(self.history, config.metric, config.mode)
        if best == count - 1:
            self.best_weights = group.weights(number)
        stale = count - 1 - (best or 0)
        last = group.finished or (config.patience is not None and stale >= config.patience)
        events: list[Event] = [Reported(number, count, metrics, spread, seconds, last)]
        if last and best is None:
            unit = "validation" if config.validate_every else "epoch"
            reason = f"{config.metric} is undefined in every {unit}. Choose another search.metric."
            events.append(Failed(number, reason))
        elif last:
            events.append(Completed(number, [pack(weights) for weights in self.best_weights]))
        return events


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
            began, stopping = time.perf_counter(), dist.any(timer.stopping())
            yield [Checkpointed(number, running[number].checkpoint(group)) for number in running]
            if stopping:
                return
            timer.restart(cost=time.perf_counter() - began)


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
