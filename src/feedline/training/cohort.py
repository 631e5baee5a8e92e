"""The models that one worker trains together, epoch by epoch."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from feedline.encoding.encoded import Fold
from feedline.loading import all_gather
from feedline.order import derive_seed
from feedline.training.events import Metrics
from feedline.training.generators import generator_states, restore_generators, seed_generators
from feedline.training.learner import Diverged, Learner
from feedline.training.place import Place
from feedline.training.recipe import Recipe
from feedline.usercode import Code


class Cohort(Protocol):
    """One or several trials, each with a model for every fold and repeat."""

    def train(self, pause: Callable[[], bool]) -> bool:
        """Train to the end of the epoch and return True, or until `pause()` and return False."""

    def finish_epoch(self) -> dict[int, list[Metrics] | Diverged]:
        """Validate, and give by trial the metrics of each of its models."""

    def take_seconds(self) -> dict[str, float]:
        """The time by activity since the last call."""

    def weights(self, trial: int) -> list[dict[str, Any]]:
        """The `state_dict` of each of the trial's models, valid until the next step."""

    def state(self, trial: int) -> Any:
        """All that the trial needs to go on from this step, as a tree for `checkpoint.pack`."""

    def drop(self, trial: int) -> None:
        """Train this trial no further."""


class Solo:
    """A cohort of one trial, whose folds and repeats take turns."""

    def __init__(
        self, recipe: Recipe, folds: Sequence[Fold], code: Code, place: Place, state: Any = None
    ) -> None:
        self._number, self._place = recipe.number, place
        self._learners = [
            Learner(recipe, folds[member[0]], code, place, member)
            for member in recipe.members(len(folds))
        ]
        self._training = self._validation = 0.0
        seed = derive_seed(recipe.seed, "training", recipe.number, place.rank)
        seed_generators(seed, place.device)
        if state is not None:
            for learner, saved in zip(self._learners, state["learners"], strict=True):
                learner.load_state_dict(saved)
            if place.rank < len(state["generators"]):
                restore_generators(state["generators"][place.rank], place.device)

    def train(self, pause: Callable[[], bool]) -> bool:
        began = time.perf_counter()
        agreed = pause if self._place.world_size == 1 else lambda: self._place.any(pause())
        ended = all(learner.train(agreed) for learner in self._learners)
        self._training += time.perf_counter() - began
        return ended

    def finish_epoch(self) -> dict[int, list[Metrics] | Diverged]:
        began = time.perf_counter()
        metrics = [learner.finish_epoch() for learner in self._learners]
        self._validation += time.perf_counter() - began
        return {self._number: metrics}

    def take_seconds(self) -> dict[str, float]:
        loading = sum(learner.batches.seconds for learner in self._learners)
        seconds = {
            "loading": loading,
            "compute": self._training - loading,
            "validation": self._validation,
        }
        self._training = self._validation = 0.0
        for learner in self._learners:
            learner.batches.seconds = 0.0
        return seconds

    def weights(self, trial: int) -> list[dict[str, Any]]:
        return [learner.network.model.state_dict() for learner in self._learners]

    def state(self, trial: int) -> Any:
        generators = generator_states(self._place.device)
        return {
            "learners": [learner.state_dict() for learner in self._learners],
            "generators": all_gather(generators) if self._place.world_size > 1 else [generators],
        }

    def drop(self, trial: int) -> None:
        self._learners.clear()
