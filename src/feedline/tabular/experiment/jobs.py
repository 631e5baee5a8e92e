"""The messages between the table workload and its runner. Only the runner imports torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from feedline.errors import FeedlineError
from feedline.sweeps.events import Metrics
from feedline.tabular.encoding.schema import Fold
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.findings import Probe


@dataclass(frozen=True)
class TableData:
    """What the workload provides to every worker."""

    folds: Sequence[Fold]
    final: Fold | None = None
    """It trains on all rows, if the run has a final fit."""


@dataclass(frozen=True)
class TableJob:
    configs: Sequence[TrialConfig]
    fused: bool = False
    catch: bool = True
    """Whether an error in the model fails its trial. Otherwise it is raised."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The global options that the script has, for the user's own code."""


@dataclass(frozen=True)
class Checked:
    """The outcome of trying one configuration on a small batch."""

    probe: Probe | None = None
    error: FeedlineError | None = None
    traceback: str = ""
    missed_file: bool = False
    """Whether the model looked for a file beside its code that is not there."""


@dataclass(frozen=True)
class Chosen:
    """An ensemble, with its validation metrics."""

    weights: list[float]
    """Each candidate has one, and they sum to 1."""
    metrics: Metrics
    spread: Metrics


@dataclass(frozen=True)
class Tested:
    metrics: Metrics
    predictions: bytes
    """A safetensors file of `truth/<label>` and `predicted/<label>`, for the rows that have it."""
