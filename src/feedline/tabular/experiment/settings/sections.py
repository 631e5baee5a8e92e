"""The sections of an experiment that trains on a table, other than `data` and `resources`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    WithJsonSchema,
    create_model,
    field_validator,
)

from feedline.common.usercode import is_reference
from feedline.errors import suggest
from feedline.sweeps.settings.mistakes import KeyPath, Mistake, shown
from feedline.sweeps.settings.sections import (
    Count,
    Depth,
    MetricSetting,
    ScalarOr,
    SearchSpec,
    Settings,
)
from feedline.sweeps.settings.spaces import spaces_in
from feedline.sweeps.settings.validation import mapping_at
from feedline.tabular.training.config import MLP_NAME, TABULAR, TrainConfig
from feedline.tabular.training.metrics import CATEGORY_METRICS, NUMBER_METRICS

_METRICS = {"category": ("loss", *CATEGORY_METRICS), "number": ("loss", *NUMBER_METRICS)}
_METRICS["multilabel"] = _METRICS["category"]

_TRAIN_FIELDS: dict[str, Any] = {
    name: (Any, field.get_default(call_default_factory=True))
    for name, field in TrainConfig.model_fields.items()
}
TrainSection: Any = create_model("TrainSection", __base__=Settings, **_TRAIN_FIELDS)
"""The settings of `TrainConfig` as they are written, when each may still hold search spaces."""


class MlpParams(Settings):
    """The built-in mlp accepts these. The defaults that count are those of its constructor."""

    model_config = ConfigDict(strict=True, use_attribute_docstrings=False)

    width: ScalarOr[Count, list[Count]] = 1
    depth: Depth = 0
    dropout: float = Field(default=0, ge=0, lt=1)


class TabularParams(MlpParams):
    """The default model accepts these."""

    bins: int = Field(default=1, ge=1, le=1000)
    frequency: float = Field(default=0, ge=0)


BUILT_IN_PARAMS: dict[str, type[Settings]] = {MLP_NAME: MlpParams, TABULAR: TabularParams}


class ModelSpec(Settings):
    """The model to train."""

    reference: str = Field(default=TABULAR, alias="class", strict=True)
    """Your torch.nn.Module, as file.py:Name, or the built-in tabular or mlp."""
    params: dict[str, Any] = {}
    """Its constructor's arguments; each may be a search space. Built in: width, depth, dropout."""
    allow: list[Literal["batch_dependence", "random_output", "lightning_module"]] = []
    """What the check of the model would refuse, but is meant."""

    @field_validator("reference")
    @classmethod
    def _check_reference(cls, reference: str) -> str:
        if reference not in BUILT_IN_PARAMS and not is_reference(reference):
            raise ValueError(
                f"{shown(reference)} does not name a class. Write it as 'model.py:Net', "
                "or name a built-in model: tabular or mlp."
            )
        return reference


def _checked_folds(folds: Any) -> Any:
    if folds == "auto" or (type(folds) is int and 1 <= folds <= 100):
        return folds
    hint = " All trials have the same folds." if any(spaces_in(folds)) else ""
    raise ValueError(
        f"Expected auto or a whole number from 1 to 100, but found {shown(folds)}.{hint}"
    )


_Folds = Annotated[
    int | Literal["auto"],
    PlainValidator(_checked_folds),
    WithJsonSchema(
        {"anyOf": [{"const": "auto"}, {"type": "integer", "minimum": 1, "maximum": 100}]}
    ),
]


def _checked_threshold(threshold: Any) -> Any:
    values = threshold.values() if isinstance(threshold, dict) else [threshold]
    if threshold is None or all(
        type(value) in (int, float) and 0 <= value <= 1 for value in values
    ):
        return threshold
    raise ValueError(
        f"Expected a probability from 0 to 1, or one by label, but found {shown(threshold)}."
    )


_PROBABILITY = {"type": "number", "minimum": 0, "maximum": 1}
_Threshold = Annotated[
    float | dict[str, float] | None,
    PlainValidator(_checked_threshold),
    WithJsonSchema(
        {
            "anyOf": [
                _PROBABILITY,
                {"type": "object", "additionalProperties": _PROBABILITY},
                {"type": "null"},
            ]
        }
    ),
]


class TableSearchSpec(SearchSpec):
    """How trials are proposed, compared and stopped."""

    metric: MetricSetting = "val_loss"
    """val_<metric>, or val_<label>_<metric> with several labels. A list gives a front."""
    threshold: _Threshold = None
    """The probability from which the positive class is predicted, or one by label."""
    folds: _Folds = 1
    """Cross-validation: a trial's metrics are means over this many folds. auto: by the data."""
    repeats: int = Field(default=1, ge=1, le=100)
    """A trial's metrics are also means over this many seeds."""
    ensemble: bool = False
    """Predict with a weighted mean of complete trials, chosen greedily on the validation rows."""
    control: bool = False
    """Also train the best parameters on shuffled labels."""
    fuse: bool = False
    """Train trials of one shape together, as one vectorised model."""

    @field_validator("fuse")
    @classmethod
    def _check_fuse(cls, fuse: bool, info: ValidationInfo) -> bool:
        if fuse and info.data.get("lag"):
            raise ValueError("Fused trials start together, which search.lag rules out. Drop one.")
        return fuse

    @property
    def may_fill_its_time(self) -> bool:
        """The control runs after the last trial, so there must be one."""
        return super().may_fill_its_time and not self.control


def metric_mistakes(
    search: dict[str, Any], types: dict[str, str | None], train: dict[str, Any]
) -> Iterator[Mistake]:
    """Check the metrics against the labels' `types`, and against what `train` searches."""
    given = search.get("metric", "val_loss")
    for metric in given if isinstance(given, list) else [given]:
        if isinstance(metric, str):
            yield from _mistakes_of(metric, ("search", "metric"), types, train)
    for metric in mapping_at(search, "constraints"):
        yield from _mistakes_of(metric, ("search", "constraints", metric), types, train)


def _mistakes_of(
    metric: str, path: KeyPath, types: dict[str, str | None], train: dict[str, Any]
) -> Iterator[Mistake]:
    # Each metric's name, with the searched settings that would change its scale between trials.
    known = {"val_loss": ["loss", "loss_weights"]}
    for label, kind in types.items():
        prefix = f"val_{label}_" if len(types) > 1 else "val_"
        for name in _METRICS[kind] if kind else sum(_METRICS.values(), ()):
            known.setdefault(prefix + name, ["loss"] if name == "loss" else [])
    if metric not in known:
        other_rows = metric.startswith(("test_", "train_"))
        why = "Trials are compared on validation rows. " if other_rows else ""
        for label, kind in types.items():
            other = "category" if kind == "number" else "number"
            name = metric.removeprefix("val_").removeprefix(f"{label}_" if len(types) > 1 else "")
            if kind and name in _METRICS[other] and (len(types) == 1 or label in metric):
                why = f"{label!r} is a {kind}, and that is a metric for a {other}. "
        yield Mistake(path, f"There is no metric {metric!r}. {why}{suggest(metric, known)}")
    elif searched := [key for key in known[metric] if any(spaces_in(train.get(key)))]:
        neutral = next(name for name, scaled_by in known.items() if not scaled_by)
        yield Mistake(
            path,
            f"{metric} cannot compare trials while train.{searched[0]} is searched, "
            f"since each has a loss of its own. Set a metric such as {neutral}.",
        )
