"""The course of a trial: epochs, its best weights, checkpoints, and how it ends."""

import copy
import os
import time
import traceback
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from feedline.encoding.encoded import Fold
from feedline.errors import RunError
from feedline.training.checkpoint import pack, unpack
from feedline.training.cohort import Cohort, Solo
from feedline.training.events import (
    Checkpointed,
    Completed,
    EpochEnded,
    Event,
    Failed,
    Metrics,
    Remark,
    best_index,
)
from feedline.training.learner import Diverged
from feedline.training.place import Place
from feedline.training.recipe import Recipe
from feedline.training.scores import summarise
from feedline.usercode import Code

Course = Generator[list[Event], Collection[int] | None, None]
"""Yields what has happened, and is sent the numbers of the trials that the pruner has ended."""


class Pacer:
    """Says when to take a checkpoint: by elapsed time, or because the sweep is being stopped."""

    _WORK_PER_CHECKPOINT = 25  # Keeps checkpoints under 4% of the time, however large the model.

    def __init__(self, stopping: Callable[[], bool] = lambda: False) -> None:
        self.stopping = stopping
        self._seconds = float(os.environ.get("FEEDLINE_CHECKPOINT_SECONDS", "10"))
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
            self.best_weights = copy.deepcopy(cohort.weights(number))
        stale = epoch - 1 - (best or 0)
        last = epoch >= recipe.epochs or (recipe.patience is not None and stale >= recipe.patience)
        events: list[Event] = [EpochEnded(number, epoch, metrics, spread, seconds, last)]
        if last and best is None:
            reason = f"{recipe.metric} is undefined in every epoch. Choose another search.metric."
            events.append(Failed(number, reason))
        elif last:
            events.append(Completed(number, [pack(weights) for weights in self.best_weights]))
        return events


def run_trials(
    recipes: Sequence[Recipe],
    checkpoints: Mapping[int, bytes],
    folds: Sequence[Fold],
    code: Code,
    place: Place,
    pacer: Pacer,
    *,
    catch: bool = True,
) -> Course:
    """Train until every trial has ended, or until the pacer stops them with a checkpoint.

    A trial that raises ends as `Failed`, unless `catch` is false.
    """
    for recipe in recipes:
        standing = Standing(recipe)
        if recipe.number in checkpoints:
            try:
                standing = Standing.restore(recipe, checkpoints[recipe.number])
            except RunError as error:
                text = f"The checkpoint of trial {recipe.number} cannot be used: {error}."
                yield [Remark(f"{text} The trial starts over, and comes to the same result.")]
        try:
            cohort = Solo(recipe, folds, code, place, standing.restored)
            yield from advance(cohort, [standing], place, pacer)
        except Diverged as error:
            yield [diverged(recipe.number, error)]
        except Exception as error:
            # The other ranks may be waiting for this one, and only their engine can end them.
            if not catch or place.world_size > 1:
                raise
            yield [failure(error, recipe, folds[0], code, place)]
        if place.any(pacer.stopping()):
            return


def advance(cohort: Cohort, standings: Iterable[Standing], place: Place, pacer: Pacer) -> Course:
    """Take a cohort through its epochs."""
    running = {standing.recipe.number: standing for standing in standings}
    pacer.restart(cost=0)
    while running:
        if cohort.train(pacer.due):
            outcomes = cohort.finish_epoch()
            seconds = {name: total / len(running) for name, total in cohort.take_seconds().items()}
            events: list[Event] = []
            for number, outcome in outcomes.items():
                if isinstance(outcome, Diverged):
                    events.append(diverged(number, outcome))
                else:
                    events += running[number].record(outcome, cohort, seconds)
            pruned = yield events
            ended = {event.trial for event in events if isinstance(event, Completed | Failed)}
            for number in ended.union(pruned or ()):
                cohort.drop(number)
                del running[number]
        if running and place.any(pacer.due()):
            began, stopping = time.monotonic(), place.any(pacer.stopping())
            yield [Checkpointed(number, running[number].checkpoint(cohort)) for number in running]
            if stopping:
                return
            pacer.restart(cost=time.monotonic() - began)


def diverged(trial: int, error: Diverged) -> Failed:
    return Failed(trial, f"diverged: {error}. A lower learning rate or train.clip may help.")


def failure(error: Exception, recipe: Recipe, fold: Fold, code: Code, place: Place) -> Failed:
    from feedline.training.diagnosis.probe import explain_failure

    reason = explain_failure(error, recipe, fold, code, place.device)
    return Failed(recipe.number, reason, "".join(traceback.format_exception(error)))
