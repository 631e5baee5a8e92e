"""The `search` and `resources` settings, which every sweep has, and the base of all settings."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Protocol, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    PlainValidator,
    Tag,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from feedline.errors import suggest
from feedline.sweeps.events import Mode
from feedline.sweeps.objective import Limit, Objective
from feedline.sweeps.settings.mistakes import shown
from feedline.sweeps.settings.spaces import SearchSpace

DEFAULT_TRIALS, MAX_TRIALS = 16, 100_000

Count = Annotated[int, Field(ge=1)]
Depth = Annotated[int, Field(ge=0, le=100)]

_One = TypeVar("_One")
_Many = TypeVar("_Many")
ScalarOr = Annotated[
    Annotated[_One, Tag("<one>")] | Annotated[_Many, Tag("<many>")],
    Discriminator(
        lambda value: "<many>" if isinstance(value, dict | list | BaseModel) else "<one>"
    ),
]
"""A scalar, or else a list or mapping. Only the one that is written is checked."""


_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = re.compile(r"(\d+(?:\.\d+)?) ?(s(?:ec)?|m(?:in)?|h|d) ?")


def seconds_of(duration: str | float | None) -> float:
    """Return a duration in seconds, which are endless for None.

    >>> seconds_of("1h30m"), seconds_of("0.5 min"), seconds_of(20)
    (5400.0, 30.0, 20.0)
    """
    if duration is None:
        return math.inf
    text = str(duration).strip().lower()
    text = f"{text}s" if text[-1:].isdigit() and not _SPAN.search(text) else text
    seconds = sum(float(count) * _UNITS[unit[0]] for count, unit in _SPAN.findall(text))
    if _SPAN.sub("", text) or not seconds:
        raise ValueError(
            f"Expected a duration such as 90s, 10m, 1h30m or 2d, but found {shown(duration)}."
        )
    return seconds


def _checked_duration(duration: Any) -> Any:
    seconds_of(duration)
    return duration


Duration = Annotated[
    str | int | float,
    PlainValidator(_checked_duration),
    WithJsonSchema({"type": ["string", "number"]}),
]


def name_of(role: str) -> tuple[AfterValidator, WithJsonSchema]:
    """Annotate a key that must be among the names that the context lists for `role`."""

    def check(name: str, info: ValidationInfo) -> str:
        known = (info.context or {}).get(role)
        if known is not None and name not in known:
            raise ValueError(f"There is no such {role}. {suggest(name, known)}")
        return name

    return AfterValidator(check), WithJsonSchema({"type": "string", "description": role})


class Settings(BaseModel):
    """Fields' docstrings go into the JSON Schema. Parsing them is slow, so some models opt out."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True
    )
    newest_version: ClassVar[int] = 1
    """The latest format, if these settings are a whole file's."""


class TpeSpec(Settings):
    """The settings of TPE. The other samplers have none."""

    model_config = ConfigDict(strict=True)

    name: Literal["tpe"]
    startup: int | None = Field(default=None, ge=1, le=175)
    """Trials are random until this many have ended. Default: 5, or 10 without a space."""
    candidates: int = Field(default=24, ge=1, le=10_000)
    """It proposes the most promising of this many draws. With fewer, it explores more."""
    multivariate: bool | None = None
    """Whether it models the parameters jointly. Default: yes, with one metric."""

    @field_validator("name", mode="before")
    @classmethod
    def _check_name(cls, name: Any) -> Any:
        if name != "tpe":
            raise ValueError(f"Only tpe takes settings, but found {shown(name)}. Drop them.")
        return name


class PrunerSpec(Settings):
    """A pruner with its settings."""

    model_config = ConfigDict(strict=True)

    name: Literal["asha", "median", "none"]
    grace: Count | None = None
    """The first epoch or report at which a trial may be pruned. Default: a fifth of them."""
    reduction: int | None = Field(default=None, ge=2)
    """asha keeps one in this many trials at each rung. Default: 3."""
    startup: int | None = Field(default=None, ge=1, le=200)
    """median prunes nothing until this many trials are complete."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if self.name == "none":
            raise ValueError("none takes no settings. Write it as the name alone.")
        foreign = "startup" if self.name == "asha" else "reduction"
        if getattr(self, foreign) is not None:
            raise ValueError(f"{self.name} has no {foreign}. Drop it, or name the other pruner.")
        return self


class LimitSpec(Settings):
    """The values that a metric may have."""

    model_config = ConfigDict(strict=True)

    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _check_ends(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("Give min, max or both, as in {max: 5}.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min is {self.min}, which is above max, {self.max}. Swap them.")
        return self

    def on(self, metric: str) -> Limit:
        low = -math.inf if self.min is None else self.min
        return Limit(metric, low, math.inf if self.max is None else self.max)


def _checked_metrics(names: list[str]) -> list[str]:
    if not names or len(set(names)) < len(names):
        raise ValueError(f"Found {shown(names)}. List one or more metrics, each once.")
    return names


_Name = Annotated[str, Field(min_length=1)]
MetricSetting = ScalarOr[_Name, Annotated[list[_Name], AfterValidator(_checked_metrics)]]
SamplerSetting = ScalarOr[Literal["tpe", "random", "grid"], TpeSpec]
PrunerSetting = ScalarOr[Literal["asha", "median", "none"], PrunerSpec]


class SearchSpec(Settings):
    """How trials are proposed, compared and stopped."""

    model_config = ConfigDict(strict=True)

    trials: int = Field(default=DEFAULT_TRIALS, ge=1, le=MAX_TRIALS)
    """How many to run. A grid runs its size at most and by default, and time alone has no limit."""
    sampler: SamplerSetting = "tpe"
    """tpe learns from finished trials; random and grid do not depend on them."""
    pruner: PrunerSetting = "asha"
    """What stops unpromising trials early."""
    time: Duration | None = None
    """Such as 2h or 90m. Then running trials take a checkpoint, and the sweep ends for now."""
    trial_timeout: Duration | None = None
    """A trial that reports nothing for this long fails."""
    start_with: list[dict[str, Any]] = Field(default_factory=list)
    """Points to try first, each with the values of some searched settings by name."""
    lag: Count | None = None
    """Trial n uses only the results of trials up to n - lag, so the sweep is reproducible."""
    constraints: dict[str, LimitSpec] = Field(default_factory=dict)
    """By metric, such as {latency: {max: 5}}. A trial outside them is never the best."""
    keep: Count | None = None
    """Only this many of the best trials keep their weights. Default: all do."""

    if TYPE_CHECKING:  # Each workload declares this field, with its own default and description.
        metric: str | list[str] = ""

    @property
    def metrics(self) -> list[str]:
        return [self.metric] if isinstance(self.metric, str) else self.metric

    def objective_with(self, modes: Sequence[Mode]) -> Objective:
        limits = tuple(limit.on(name) for name, limit in sorted(self.constraints.items()))
        return Objective(tuple(self.metrics), tuple(modes), limits)

    @property
    def tpe(self) -> TpeSpec | None:
        """The sampler's settings, if it is TPE."""
        if isinstance(self.sampler, TpeSpec):
            return self.sampler
        return TpeSpec(name="tpe") if self.sampler == "tpe" else None

    @property
    def may_fill_its_time(self) -> bool:
        """Whether trials are proposed until the time is up, unless `trials` is given."""
        return self.time is not None and self.sampler != "grid"

    @property
    def is_open_ended(self) -> bool:
        """Whether only the time ends the sweep, so that no number of trials is still to come."""
        return self.may_fill_its_time and self.trials == MAX_TRIALS

    def with_default_trials(self, trials: int) -> Self:
        """Return a copy that has this many trials, and remembers that they were not given."""
        values: dict[str, Any] = dict(self) | {"trials": trials}
        return self.model_construct(self.model_fields_set, **values)

    def trial_count(self, space: SearchSpace) -> int:
        """Return `trials`, or the grid's size if that is smaller."""
        return min(self.trials, space.grid_size()) if self.sampler == "grid" else self.trials


_GPUS_SCHEMA = {"anyOf": [{"const": "auto"}, {"type": "number", "minimum": 0}]}


class ResourcesSpec(Settings):
    """What each worker of a trial gets."""

    model_config = ConfigDict(strict=True)

    cpus: Count = 1
    """Cores, and so threads, per worker."""
    gpus: Annotated[Literal["auto"] | int | float, WithJsonSchema(_GPUS_SCHEMA)] = "auto"
    """GPUs per worker. A fraction lets trials share one."""
    workers: Count = 1
    """More than one makes each trial data-parallel."""

    @field_validator("gpus", mode="before")
    @classmethod
    def _check_gpus(cls, gpus: Any) -> Any:
        if gpus == "auto" or (
            type(gpus) in (int, float) and (0 <= gpus <= 1 or gpus % 1 == 0 < gpus)
        ):
            return gpus
        raise ValueError(
            f"Expected auto, a whole number or a fraction of one GPU, but found {shown(gpus)}."
        )


class SweepSettings(Protocol):
    """The part of a workload's settings that the search and the run folder use."""

    @property
    def space(self) -> SearchSpace: ...

    @property
    def search(self) -> SearchSpec: ...

    @property
    def resources(self) -> ResourcesSpec: ...

    @property
    def objective(self) -> Objective: ...

    @property
    def trial_count(self) -> int: ...

    @property
    def unit(self) -> str:
        """The word for one row of a trial's history."""

    def references(self) -> list[str]:
        """List every `file.py:name` in the settings."""

    def search_keys(self) -> list[str]:
        """List the dotted keys that `accept_changes` covers, besides those of every search."""

    def differences(self, now: Any) -> list[str]:
        """Return a line for each change that results depend on. `now` has the same type."""

    def with_overrides(self, *, trials: int) -> Self: ...

    def to_dict(self) -> dict[str, Any]: ...
