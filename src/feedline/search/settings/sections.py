"""The `search` and `resources` settings, which every sweep has."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, WithJsonSchema, field_validator

from feedline.search.settings.mistakes import shown

MAX_TRIALS = 100_000


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class SearchSpec(Section):
    """How trials are proposed, compared and stopped."""

    model_config = ConfigDict(strict=True)

    trials: int = Field(default=16, ge=1, le=MAX_TRIALS)
    """How many to run. With the grid sampler, the default and the most is the grid's size."""
    sampler: Literal["tpe", "random", "grid"] = "tpe"
    """tpe learns from finished trials; random and grid do not depend on them."""
    pruner: Literal["asha", "median", "none"] = "asha"
    """What stops unpromising trials early."""


_GPUS_SCHEMA = {"anyOf": [{"const": "auto"}, {"type": "number", "minimum": 0}]}


class ResourcesSpec(Section):
    """What each worker of a trial gets."""

    model_config = ConfigDict(strict=True)

    cpus: int = Field(default=1, ge=1)
    """Cores, and so threads, per worker."""
    gpus: Annotated[Literal["auto"] | int | float, WithJsonSchema(_GPUS_SCHEMA)] = "auto"
    """GPUs per worker. A fraction lets trials share one."""
    workers: int = Field(default=1, ge=1)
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
