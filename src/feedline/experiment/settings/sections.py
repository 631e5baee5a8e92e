"""The sections of an experiment, other than `data`: each key, its default and its rule."""

from typing import Any

from pydantic import Field, field_validator

from feedline.search.settings.mistakes import shown
from feedline.search.settings.rules import (
    COUNT,
    DEPTH,
    Anything,
    ByColumn,
    Either,
    Keywords,
    ListOf,
    Nullable,
    Number,
    OneOf,
    Rule,
    Text,
)
from feedline.search.settings.sections import SearchSpec, Settings
from feedline.usercode import is_reference


def _named(title: str, **known: Rule) -> Keywords:
    return Keywords(title, {"name": Text(), **known}, required=("name",), others=Anything())


def _name_or(named: Keywords) -> Rule:
    return Either(named.title, lambda value: isinstance(value, dict), named, Text())


def _is_by_label(loss: object) -> bool:
    return isinstance(loss, dict) and "name" not in loss


_AMOUNT = Number("amount", least=0)
_OPTIONAL_COUNT = Number("optional_count", whole=True, least=1, nullable=True)
_OPTIMIZER = _name_or(_named("optimizer", lr=_AMOUNT, weight_decay=_AMOUNT, momentum=_AMOUNT))
_ONE_LOSS = _name_or(_named("one_loss"))
_LOSS = Either("loss", _is_by_label, ByColumn("losses", _ONE_LOSS, labels=True), _ONE_LOSS)
_AUGMENTATIONS = ListOf("augmentations", _named("augmentation"))
_WIDTH = Either("width", lambda value: isinstance(value, list), ListOf("widths", COUNT), COUNT)

OWN_PARAMS = Keywords("params", others=Anything())
MLP_PARAMS = Keywords(
    "mlp_params", {"width": _WIDTH, "depth": DEPTH, "dropout": Number("dropout", least=0, below=1)}
)
TRAIN_RULES: dict[str, Rule] = {
    "epochs": _OPTIONAL_COUNT,
    "batch_size": _OPTIONAL_COUNT,
    "optimizer": _OPTIMIZER,
    "loss": Nullable("loss", _LOSS),
    "loss_weights": ByColumn("loss_weights", _AMOUNT, labels=True),
    "schedule": OneOf("schedule", ("none", "cosine", "one_cycle")),
    "clip": Number("clip", above=0, nullable=True),
    "patience": _OPTIONAL_COUNT,
    "balance": OneOf("flag", (True, False)),
    "precision": OneOf("precision", ("float32", "bf16")),
    "blocks": _OPTIONAL_COUNT,
    "augment": ByColumn("augment", _AUGMENTATIONS, labels=False),
}


class ModelSpec(Settings):
    """The model to train."""

    reference: str | None = Field(default=None, alias="class", strict=True)
    """Your torch.nn.Module, as file.py:Name. Default: the built-in mlp."""
    params: dict[str, Any] = {}
    """Its constructor's arguments; each may be a search space. The mlp's: width, depth, dropout."""

    @field_validator("reference")
    @classmethod
    def _check_reference(cls, reference: str | None) -> str | None:
        if reference in (None, "mlp"):
            return None
        if not is_reference(reference):
            raise ValueError(
                f"{shown(reference)} does not name a class. Write it as 'model.py:Net', "
                "or leave it out for the built-in mlp."
            )
        return reference


class TrainSpec(Settings):
    """How each trial trains. Any value may be a search space, or hold some."""

    epochs: Any = None
    """The most passes over the training rows. Default: by the number of rows."""
    batch_size: Any = None
    """Rows per step, over all of a trial's workers. Default: by the number of rows."""
    optimizer: Any = None
    """A name from torch.optim, or {name: ..., keywords}. Default: AdamW, with a searched rate."""
    loss: Any = None
    """A name from torch.nn, {name: ..., keywords}, or one of those per label."""
    loss_weights: Any = {}
    """By label, the factor of its loss in the sum. Default: 1."""
    schedule: Any = "none"
    """How the learning rate changes over the epochs."""
    clip: Any = None
    """The largest norm of the gradient."""
    patience: Any = None
    """End a trial after this many epochs without a better metric."""
    balance: Any = False
    """Draw training rows so that each class comes up equally often."""
    precision: Any = "float32"
    """bf16 runs the model under autocast."""
    blocks: Any = None
    """Shuffle in blocks of this many rows, for a table that is larger than memory."""
    augment: Any = {}
    """By input column, a list of {name: ..., parameters}, applied to training batches."""


class TableSearchSpec(SearchSpec):
    """How trials are proposed, compared and stopped."""

    metric: str = "val_loss"
    """val_<metric>, or val_<label>_<metric> with several labels."""
    folds: int = Field(default=1, ge=1, le=100)
    """Cross-validation: a trial's metrics are means over this many folds."""
    repeats: int = Field(default=1, ge=1, le=100)
    """A trial's metrics are also means over this many seeds."""
    control: bool = False
    """Also train the best parameters on shuffled labels."""
    fuse: bool = False
    """Train trials of one shape together, as one vectorised model."""
