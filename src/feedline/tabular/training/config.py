"""The `train` settings, and everything else that decides one trial's result apart from the data.

A setting is declared here alone. The experiment's checks and JSON Schema derive from `TrainConfig`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import ConfigDict, Discriminator, Field, Tag, field_validator, with_config
from typing_extensions import TypedDict

from feedline.sweeps.events import Mode
from feedline.sweeps.objective import Limit
from feedline.sweeps.settings.sections import Count, ScalarOr, Settings, name_of

if TYPE_CHECKING:
    from feedline.tabular.encoding.schema import Fold

TABULAR = "tabular"
"""The `model.class` of the default model."""
MLP_NAME = "mlp"
"""The `model.class` of the other built-in model."""

_Amount = Annotated[float, Field(ge=0)]
_NonEmpty = Annotated[str, Field(min_length=1)]
_LabelKey = Annotated[str, *name_of("label")]
_InputKey = Annotated[str, *name_of("input")]


@with_config(ConfigDict(extra="allow", strict=True))
class _Named(TypedDict):
    name: _NonEmpty


class _OptimizerKeywords(_Named, total=False):
    lr: _Amount
    weight_decay: _Amount
    momentum: _Amount


def _loss_form(value: object) -> str:
    return "<by label>" if isinstance(value, dict) and "name" not in value else "<one>"


_OneLoss = ScalarOr[_NonEmpty, _Named]
_Loss = Annotated[
    Annotated[_OneLoss, Tag("<one>")] | Annotated[dict[_LabelKey, _OneLoss], Tag("<by label>")],
    Discriminator(_loss_form),
]


class TrainConfig(Settings):
    """How each trial trains. Any value may be a search space, or hold some."""

    model_config = ConfigDict(strict=True)

    epochs: Count | None = None
    """The most passes over the training rows. Default: by the number of rows."""
    batch_size: Count | None = None
    """Rows per batch, over all of a trial's workers. Default: by the number of rows."""
    accumulate: Count = 1
    """Batches per optimizer step. A step learns from batch_size * accumulate rows."""
    optimizer: ScalarOr[_NonEmpty, _OptimizerKeywords] = "AdamW"
    """A name from torch.optim, or {name: ..., keywords}. Default: AdamW, with a searched rate."""
    loss: _Loss | None = None
    """A name from torch.nn, {name: ..., keywords}, or one of those per label."""
    loss_weights: dict[_LabelKey, _Amount] = {}
    """By label, the factor of its loss in the sum. Default: 1."""
    schedule: Literal["none", "linear", "cosine", "one_cycle"] = "none"
    """How the learning rate changes from step to step."""
    warmup: _Amount = 0
    """The steps over which the learning rate first rises. Below 1, a share of all steps."""
    clip: Annotated[float, Field(gt=0)] | None = None
    """The largest norm of the gradient."""
    ema: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Validate and keep a moving average of the weights, with this decay for each step."""
    validate_every: Count | None = None
    """Validate after this many steps, and after the last. Default: after each epoch."""
    patience: Count | None = None
    """End a trial after this many validations without a better metric."""
    balance: bool = False
    """Draw training rows so that each class comes up equally often."""
    precision: Literal["float32", "bf16"] = "float32"
    """bf16 runs the model under autocast."""
    blocks: Count | None = None
    """Shuffle in blocks of this many rows, for a table that is larger than memory."""
    augment: dict[_InputKey, list[_Named]] = {}
    """By input column, a list of {name: ..., parameters}, applied to training batches."""

    @field_validator("*", mode="wrap")
    @classmethod
    def _keep_as_written(cls, value: Any, check: Callable[[Any], Any]) -> Any:
        """A value is checked but not converted, so that 1 stays 1 and keys keep their order."""
        check(value)
        return value


class TrialConfig(TrainConfig):
    """An experiment's `model` and `train` sections with every search space and default resolved."""

    model_config = ConfigDict(use_attribute_docstrings=False)

    epochs: Count
    batch_size: Count
    optimizer: Mapping[str, Any] = {"name": "AdamW"}  # type: ignore[assignment]
    optimizer_names: Sequence[str] = ()
    """The sweep chooses from these. A keyword that only some of them take reaches only those."""
    number: int = 0
    seed: int = 0
    model: str = MLP_NAME
    """The name of a built-in model, or the `file.py:Class` of the user's own."""
    params: Mapping[str, Any] = {}
    variant: Mapping[str, str] = {}
    """By searched input, the name of the option that this trial takes from the encoded tables."""
    states_shapes: bool = False
    """Whether the experiment gives any input a `shape`."""
    metric: str = "val_loss"
    mode: Mode = "min"
    limits: tuple[Limit, ...] = ()
    """The best report is the best of those that meet these constraints, if any does."""
    thresholds: Mapping[str, float | str] = {}
    """By label, the decision threshold of its metrics, or the metric for which that is chosen."""
    links: Mapping[str, str] = {}
    """By label, how the model's own loss reads the output, if not as the logits of a softmax."""
    repeats: int = 1
    shuffle_labels: bool = False
    """The control trains on labels that belong to other rows."""
    stop_after: int | None = None
    """The final fit has no validation rows. It ends after this many reports, with those weights."""

    def steps_per_epoch(self, rows: int, workers: int) -> int:
        """The steps over `rows`. A last one that leaves a worker under two rows is skipped.

        The default model skips any short one, so that the batches of all its folds are alike.
        """
        full, rest = divmod(rows, self.batch_size * self.accumulate)
        if full and self.model == TABULAR:
            return full
        return full + 1 if rest >= 2 * workers else full

    def fewest_steps(self, folds: Sequence["Fold"], workers: int) -> int:
        """The steps of all epochs on the smallest fold."""
        return self.epochs * self.steps_per_epoch(min(len(fold.train) for fold in folds), workers)

    def validations(self, folds: Sequence["Fold"], workers: int) -> int:
        """How often a trial that runs to its end is validated."""
        if self.validate_every is None:
            return self.epochs
        return math.ceil(self.fewest_steps(folds, workers) / self.validate_every)

    def members(self, folds: int) -> list[tuple[int, int]]:
        """The fold and the repeat of each of the trial's models, in the order of their weights."""
        return [(fold, repeat) for repeat in range(self.repeats) for fold in range(folds)]
