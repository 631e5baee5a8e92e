"""What a running trial tells the sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from feedline.training.metrics import is_maximised

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class EpochEnded:
    trial: int
    epoch: int
    """Counted from 1."""
    metrics: Metrics
    """Means over the trial's folds and repeats."""
    spread: Metrics
    """Their standard deviations; empty for a trial of one model."""
    seconds: dict[str, float]
    """The epoch's time by activity: loading, compute and validation."""
    last: bool
    """Whether the trial ends here of its own accord, so that there is nothing left to prune."""


@dataclass(frozen=True)
class Checkpointed:
    trial: int
    content: bytes


@dataclass(frozen=True)
class Completed:
    trial: int
    weights: list[bytes]
    """The best epoch's, as one safetensors file for each fold and repeat."""


@dataclass(frozen=True)
class Failed:
    trial: int
    reason: str
    traceback: str = ""


@dataclass(frozen=True)
class Unfused:
    """The trial cannot be trained together with others, and must start over by itself."""

    trial: int
    reason: str


@dataclass(frozen=True)
class Remark:
    """Something that the user should read once."""

    text: str


Event = EpochEnded | Checkpointed | Completed | Failed | Unfused | Remark


def best_index(history: Sequence[Mapping[str, float | None]], metric: str) -> int | None:
    """Where `metric` is best, the earliest on ties. None if it is undefined throughout."""
    sign = -1 if is_maximised(metric) else 1
    ranked = [
        (sign * value, index)
        for index, metrics in enumerate(history)
        if (value := metrics.get(metric)) is not None
    ]
    return min(ranked)[1] if ranked else None
