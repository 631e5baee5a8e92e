"""What the driver hands to a worker, whichever engine carries it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from feedline.encoding.schema import Fold
from feedline.errors import FeedlineError
from feedline.search.events import Event, Metrics, Reported
from feedline.training.config import TrialConfig
from feedline.usercode import Code

if TYPE_CHECKING:
    from feedline.training.findings import Probe


@dataclass(frozen=True)
class Setting:
    """What all of a sweep's work has in common. It reaches each worker once."""

    folds: Sequence[Fold]
    code: Code
    threads: int


@dataclass(frozen=True, eq=False)
class Job:
    """Trials for one worker to train, of which it tells in a stream of events."""

    configs: Sequence[TrialConfig]
    checkpoints: Mapping[int, bytes] = field(default_factory=dict)
    prunable: bool = False
    fused: bool = False

    def awaits_verdict(self, events: Sequence[Event]) -> bool:
        """Whether the worker must hear from the pruner before it goes on."""
        return self.prunable and any(isinstance(e, Reported) and not e.last for e in events)


@dataclass(frozen=True)
class CheckTask:
    """Try each recipe on a small batch. The answer is a list of `Checked`."""

    configs: Sequence[TrialConfig]
    seconds: float | None = None
    """After this long, and once a recipe has passed, the rest are left out."""
    workers: int = 1
    """How many ranks will share a batch."""


@dataclass(frozen=True)
class Checked:
    probe: "Probe | None" = None
    error: FeedlineError | None = None
    traceback: str = ""


@dataclass(frozen=True)
class TestTask:
    """Run a finished trial's models on the test rows. The answer is a `Tested`."""

    config: TrialConfig
    weights: Sequence[bytes]


@dataclass(frozen=True)
class Tested:
    metrics: Metrics
    predictions: bytes
    """A safetensors file of `truth/<label>` and `predicted/<label>`, for the rows that have it."""


Task = CheckTask | TestTask
