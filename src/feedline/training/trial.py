"""The course of a trial: epochs, its best weights, checkpoints, and how it ends."""

import time
from collections.abc import Callable, Collection, Generator, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from feedline.training.checkpoint import pack, unpack
from feedline.training.cohort import Cohort
from feedline.training.events import (
    Checkpointed,
    Completed,
    EpochEnded,
    Event,
    Failed,
    Metrics,
    best_index,
)
from feedline.training.interval import checkpoint_seconds
from feedline.training.learner import Diverged
from feedline.training.place import Place
from feedline.training.recipe import Recipe
from feedline.training.scores import summarise

Course = Generator[list[Event], Collection[int] | None, None]
"""Yields what has happened, and is sent the numbers of the trials that the pruner has ended."""

# A guess, until the first checkpoint is timed. It holds about four tensors for each parameter.
_MODEL_BYTES_SAVED_PER_SECOND = 60e6


class Pacer:
    """Says when to take a checkpoint: by elapsed time, or because the sweep is being stopped."""

    # A worker waits for 2% of its time at most. The driver's writing may cost as much again.
    _WORK_PER_CHECKPOINT = 50

    def __init__(self, stopping: Callable[[], bool] = lambda: False) -> None:
        self.stopping = stopping
        self._seconds = checkpoint_seconds()
        self.restart(cost=0)

    def restart(self, cost: float) -> None:
        self._due = time.monotonic() + max(self._seconds, self._WORK_PER_CHECKPOINT * cost)

    def due(self) -> bool:
        return time.monotonic() >= self._due or self.stopping()


@dataclass
class Standing:
    """How far a trial has come, and the weights of its best epoch so far."""

    recipe: Recipe
    history: list[Metrics] = field(default_factory=list)
    best_weights: list[dict[str, Any]] = field(default_factory=list)
    restored: Any = None
    """The cohort's state in the checkpoint from which the trial goes on."""

    @classmethod
    def restore(cls, recipe: Recipe, checkpoint: bytes) -> "Standing":
        saved = unpack(checkpoint)
        return cls(recipe, saved["history"], saved["best_weights"], saved["cohort"])

    def checkpoint(self, cohort: Cohort) -> bytes:
        state = cohort.state(self.recipe.number)
        return pack({"history": self.history, "best_weights": self.best_weights, "cohort": state})

    def record(
        self, members: list[Metrics], cohort: Cohort, seconds: dict[str, float]
    ) -> list[Event]:
        """Note an epoch's metrics. If it was the last, the events say how the trial ended."""
        recipe, number = self.recipe, self.recipe.number
        metrics, spread = summarise(members)
        self.history.append(metrics)
        epoch, best = len(self.history), best_index(self.history, recipe.metric)
        if best == epoch - 1:
            self.best_weights = cohort.weights(number)
        stale = epoch - 1 - (best or 0)
        last = epoch >= recipe.epochs or (recipe.patience is not None and stale >= recipe.patience)
        events: list[Event] = [EpochEnded(number, epoch, metrics, spread, seconds, last)]
        if last and best is None:
            reason = f"{recipe.metric} is undefined in every epoch. Choose another search.metric."
            events.append(Failed(number, reason))
        elif last:
            events.append(Completed(number, [pack(weights) for weights in self.best_weights]))
        return events


def advance(cohort: Cohort, standings: Iterable[Standing], place: Place, pacer: Pacer) -> Course:
    """Take a cohort through its epochs."""
    running = {standing.recipe.number: standing for standing in standings}
    pacer.restart(cost=cohort.nbytes / _MODEL_BYTES_SAVED_PER_SECOND)
    training = 0.0
    while True:
        began = time.perf_counter()
        epoch_ended = cohort.train(pacer.due)
        training += time.perf_counter() - began
        if epoch_ended:
            events = _finish_epoch(cohort, running, training)
            training = 0.0
            pruned = yield events
            ended = {event.trial for event in events if isinstance(event, Completed | Failed)}
            ended.update(pruned or ())
            running = {number: running[number] for number in running if number not in ended}
            if not running:
                return
            if ended:
                cohort.drop(ended)
        if place.any(pacer.due()):
            began, stopping = time.perf_counter(), place.any(pacer.stopping())
            yield [Checkpointed(number, running[number].checkpoint(cohort)) for number in running]
            if stopping:
                return
            pacer.restart(cost=time.perf_counter() - began)


def _finish_epoch(cohort: Cohort, running: Mapping[int, Standing], training: float) -> list[Event]:
    began = time.perf_counter()
    outcomes = cohort.finish_epoch()
    validation = time.perf_counter() - began
    loading = sum(batches.take_seconds() for batches in cohort.batches)
    totals = {"loading": loading, "compute": training - loading, "validation": validation}
    seconds = {activity: total / len(running) for activity, total in totals.items()}
    events: list[Event] = []
    for number, outcome in outcomes.items():
        if isinstance(outcome, Diverged):
            events.append(diverged(number, outcome))
        else:
            events += running[number].record(outcome, cohort, seconds)
    return events


def diverged(trial: int, error: Diverged) -> Failed:
    return Failed(trial, f"diverged: {error}. A lower learning rate or train.clip may help.")
