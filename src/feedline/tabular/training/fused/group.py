"""A group of several trials, which differ in their learning rate and weight decay at most."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from feedline.common.generators import generator_states, restore_generators, seed_generators
from feedline.common.usercode import Code
from feedline.data.order import derive_seed
from feedline.sweeps.engines.distributed import DistributedContext
from feedline.sweeps.events import Metrics
from feedline.tabular.encoding.schema import Fold
from feedline.tabular.training.config import TABULAR, TrainConfig, TrialConfig
from feedline.tabular.training.fused.learner import StackedLearner
from feedline.tabular.training.fused.optimizer import require_fusable
from feedline.tabular.training.fused.stack import NotFusable, layout
from feedline.tabular.training.learner import Diverged, Learner

# Fused trials have a training step of their own, which honours these `train` settings.
SUPPORTED_SETTINGS = {
    *("epochs", "batch_size", "optimizer", "loss", "loss_weights", "schedule", "warmup"),
    *("clip", "validate_every", "patience", "balance", "precision", "blocks", "augment"),
    "ema",
}


class FusedTrials:
    """Trains fused trials. Folds share a stack unless they differ in input width or in steps."""

    def __init__(
        self,
        configs: Sequence[TrialConfig],
        folds: Sequence[Fold],
        code: Code,
        dist: DistributedContext,
        states: Sequence[Any] = (),
    ) -> None:
        for config in configs:
            _require_supported(config)
        self._numbers, self._device = [config.number for config in configs], dist.device
        members = configs[0].members(len(folds))
        learners = [
            [Learner(config, folds, code, dist, member) for member in members] for config in configs
        ]
        self.batches = [learner.batches for learner in learners[0]]
        self.nbytes = len(configs) * sum(p.nbytes for each in learners[0] for p in each.parameters)
        alike: dict[str, list[int]] = {}
        for lane, learner in enumerate(learners[0]):
            widths = [
                (column.width, column.shape) for column in learner.fold.schema.inputs.values()
            ]
            if learner.config.model == TABULAR:
                widths = []
            key = repr([learner.batches.steps, layout(learner.network.model), widths])
            alike.setdefault(key, []).append(lane)
        self._lanes = [lane for lanes in alike.values() for lane in lanes]
        self._stacks = [
            StackedLearner([[trial[lane] for lane in lanes] for trial in learners])
            for lanes in alike.values()
        ]
        seed_generators(derive_seed(configs[0].seed, "fused training"), dist.device)
        if states:
            for index, stack in enumerate(self._stacks):
                stack.load([state["stacks"][index] for state in states])
            restore_generators(states[0]["generators"], dist.device)

    @staticmethod
    def wrote(state: Any) -> bool:
        """Whether `state` is that of a fused trial."""
        return "stacks" in state

    @staticmethod
    def position(state: Any) -> str:
        """Return a key that is equal for the states of trials that can resume together."""
        return str(state and [stack["position"] for stack in state["stacks"]])

    @property
    def finished(self) -> bool:
        return self._stacks[0].position.finished

    def train(self, pause: Callable[[], bool]) -> bool:
        return all(stack.train(pause) for stack in self._stacks)

    def validate(self) -> dict[int, list[Metrics] | Diverged]:
        by_stack = [stack.validate() for stack in self._stacks]
        outcomes: dict[int, list[Metrics] | Diverged] = {}
        for index, number in enumerate(self._numbers):
            lanes = self._in_order([trials[index] for trials in by_stack])
            outcomes[number] = next((lane for lane in lanes if isinstance(lane, Diverged)), lanes)
        return outcomes

    def weights(self, trial: int) -> list[dict[str, Any]]:
        return self._in_order([stack.weights(self._numbers.index(trial)) for stack in self._stacks])

    def _in_order(self, by_stack: list[list[Any]]) -> list[Any]:
        """Put the values of each stack's lanes into the order of `TrialConfig.members`."""
        values = [value for values in by_stack for value in values]
        return [values[self._lanes.index(lane)] for lane in range(len(values))]

    def state(self, trial: int) -> Any:
        return {
            "stacks": [stack.state([self._numbers.index(trial)]) for stack in self._stacks],
            "generators": generator_states(self._device),
        }

    def drop(self, trials: Collection[int]) -> None:
        kept = [index for index, number in enumerate(self._numbers) if number not in trials]
        self._numbers = [self._numbers[index] for index in kept]
        for stack in self._stacks:
            stack.keep(kept)


def batches_its_folds(config: TrialConfig, folds: int, workers: int) -> bool:
    """Whether a trial trains as a fused group of one. The answer depends on no other trial."""
    if config.model != TABULAR or workers > 1 or len(config.members(folds)) == 1:
        return False
    try:
        _require_supported(config)
    except NotFusable:
        return False
    return True


def _require_supported(config: TrialConfig) -> None:
    for name, field in TrainConfig.model_fields.items():
        default = field.get_default(call_default_factory=True)
        if name not in SUPPORTED_SETTINGS and getattr(config, name) != default:
            raise NotFusable(f"fusing does not support train.{name}")
    require_fusable(config)
