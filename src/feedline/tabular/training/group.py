"""The models that one worker trains together."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from feedline.common.generators import generator_states, restore_generators, seed_generators
from feedline.common.usercode import Code
from feedline.data.loader import all_gather
from feedline.data.order import derive_seed
from feedline.sweeps.engines.distributed import DistributedContext
from feedline.sweeps.events import Metrics
from feedline.tabular.encoding.schema import Fold
from feedline.tabular.training.batches import TrainingBatches
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.learner import Diverged, Learner


class TrialGroup(Protocol):
    """A group holds one or several trials, each with a model for every fold and repeat."""

    batches: list[TrainingBatches]
    nbytes: int
    """The size of all its models' trained parameters."""

    @property
    def finished(self) -> bool:
        """Whether the last step of the last epoch is taken."""

    def train(self, pause: Callable[[], bool]) -> bool:
        """Train until a validation is due and return True, or until `pause()` and return False."""

    def validate(self) -> dict[int, list[Metrics] | Diverged]:
        """Validate, and return the metrics of each trial's models."""

    def weights(self, trial: int) -> list[dict[str, Any]]:
        """Return a copy of the `state_dict` of each of the trial's models."""

    def state(self, trial: int) -> Any:
        """Return what the trial needs to resume at this step, as a tree for `checkpoint.pack`."""

    def drop(self, trials: Collection[int]) -> None:
        """Remove these trials from the group. At least one other must remain."""


class SingleTrial:
    """Trains one trial, whose folds and repeats take turns."""

    def __init__(
        self,
        config: TrialConfig,
        folds: Sequence[Fold],
        code: Code,
        dist: DistributedContext,
        state: Any = None,
    ) -> None:
        self._number, self._dist = config.number, dist
        self._learners = [
            Learner(config, folds, code, dist, member) for member in config.members(len(folds))
        ]
        self.batches = [learner.batches for learner in self._learners]
        self.nbytes = sum(p.nbytes for learner in self._learners for p in learner.parameters)
        seed = derive_seed(config.seed, "training", config.number, dist.rank)
        seed_generators(seed, dist.device)
        if state is not None:
            for learner, saved in zip(self._learners, state["learners"], strict=True):
                learner.load_state_dict(saved)
            if dist.rank < len(state["generators"]):
                restore_generators(state["generators"][dist.rank], dist.device)

    @property
    def finished(self) -> bool:
        return self._learners[0].position.finished

    def train(self, pause: Callable[[], bool]) -> bool:
        agreed = pause if self._dist.world_size == 1 else lambda: self._dist.any(pause())
        return all(learner.train(agreed) for learner in self._learners)

    def validate(self) -> dict[int, list[Metrics] | Diverged]:
        return {self._number: [learner.validate() for learner in self._learners]}

    def weights(self, trial: int) -> list[dict[str, Any]]:
        return [learner.weights() for learner in self._learners]

    def state(self, trial: int) -> Any:
        generators = generator_states(self._dist.device)
        return {
            "learners": [learner.state_dict() for learner in self._learners],
            "generators": all_gather(generators) if self._dist.world_size > 1 else [generators],
        }

    def drop(self, trials: Collection[int]) -> None:
        raise ValueError(f"Trials {trials} cannot leave a group of one.")
