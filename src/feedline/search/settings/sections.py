"""The `search` and `resources` settings, which every sweep has, and the base of all settings."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
)

from feedline.errors import suggest
from feedline.search.settings.mistakes import shown

MAX_TRIALS = 100_000

Count = Annotated[int, Field(ge=1)]
Depth = Annotated[int, Field(ge=0, le=100)]

_One = TypeVar("_One")
_Many = TypeVar("_Many")
ScalarOr = Annotated[
    Annotated[_One, Tag("<one>")] | Annotated[_Many, Tag("<many>")],
    Discriminator(lambda value: "<many>" if isinstance(value, dict | list) else "<one>"),
]
"""A scalar, or else a list or mapping. Only the one that is written is checked."""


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


class SearchSpec(Settings):
    """How trials are proposed, compared and stopped."""

    model_config = ConfigDict(strict=True)

    trials: int = Field(default=16, ge=1, le=MAX_TRIALS)
    """How many to run. With the grid sampler, the default and the most is the grid's size."""
    sampler: Literal["tpe", "random", "grid"] = "tpe"
    """tpe learns from finished trials; random and grid do not depend on them."""
    pruner: Literal["asha", "median", "none"] = "asha"
    """What stops unpromising trials early."""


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
