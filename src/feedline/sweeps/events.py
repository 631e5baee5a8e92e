"""What a running trial tells the sweep."""

from collections.abc import Collection, Generator
from dataclasses import dataclass, field
from typing import Any, Literal

Metrics = dict[str, float | None]
"""Values by name. None stands for a value that is undefined or not finite."""
Mode = Literal["min", "max"]
"""Whether a lower or a higher value of a metric is the better one."""


@dataclass(frozen=True)
class Reported:
    """The trial has new metrics, as after an epoch."""

    trial: int
    step: int
    """The number of this report, counted from 1."""
    metrics: Metrics
    spread: Metrics = field(default_factory=dict)
    """The standard deviations of metrics that are means over several models."""
    seconds: dict[str, float] = field(default_factory=dict)
    """The time since the last report, by activity."""
    last: bool = False
    """Whether the trial ends here of its own accord, so that there is nothing left to prune."""
    rows: int | None = None
    """The rows that its loader has delivered so far, if it has one."""
    in_pass: bool = False
    """Whether that loader's pass has not ended, so that the steps of trials may be unlike."""
    advice: str | None = None
    """What makes the trial wait for its data, and the remedy. Like `seconds`, it is no result."""
    at: int | None = None
    """The step that a report in Optuna's form names. The pruner then only advises the trial."""


@dataclass(frozen=True)
class Annotated:
    """The trial has set one of its user attributes."""

    trial: int
    name: str
    value: Any


@dataclass(frozen=True)
class Pruned:
    """The trial's function has given it up."""

    trial: int


@dataclass(frozen=True)
class Checkpointed:
    """The trial can be resumed from `content`."""

    trial: int
    content: bytes


@dataclass(frozen=True)
class Completed:
    trial: int
    weights: list[bytes]
    """The state that had the trial's value, as one safetensors file for each of its models."""
    returned: bool = False
    """Whether its value is its last report, which its function returned, and not its best one."""


@dataclass(frozen=True)
class Failed:
    trial: int
    reason: str
    traceback: str = ""
    machine: bool = False
    """Whether the machine may be at fault, so that a resume tries the trial again."""


@dataclass(frozen=True)
class Restarted:
    """The trial cannot continue in this job, and must start over without its checkpoint."""

    trial: int
    reason: str


@dataclass(frozen=True)
class Notice:
    """A warning that the user should read once."""

    text: str
    stops: bool = False
    """Whether the sweep must stop for it, since every further trial would do the same harm."""


FileUse = tuple[Literal["read", "listed", "wrote", "may write"], str, Any]
"""What was done, to which path, and for a read the file's stamp, or for a listing the entries."""


@dataclass(frozen=True)
class UsedFiles:
    """What a worker has done with data files. It precedes the results that depend on them."""

    uses: list[FileUse]


Event = (
    Reported
    | Annotated
    | Checkpointed
    | Completed
    | Pruned
    | Failed
    | Restarted
    | Notice
    | UsedFiles
)
EventStream = Generator[list[Event], Collection[int] | None, None]
"""Yields events, and is sent the numbers of the trials that the pruner has ended."""


def cost(value: float, mode: Mode) -> float:
    """A metric's value with the sign by which less is better."""
    return -value if mode == "max" else value
