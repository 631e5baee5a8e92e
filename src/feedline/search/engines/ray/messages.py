"""What the driver and a worker say to each other."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from feedline.search.engines.ray.parcel import Parcel
    from feedline.search.events import Event
    from feedline.search.jobs import Job, Task
    from feedline.sharing.handle import Shared


@dataclass(frozen=True)
class Order:
    """Work for an idle worker, which opens the parcel with its first."""

    request: "Job | Task"
    parcel: "Shared[Parcel]"


@dataclass(frozen=True)
class Verdict:
    pruned: Collection[int]


@dataclass(frozen=True)
class Stop:
    """Take a checkpoint and end the job."""


Command = Order | Verdict | Stop


@dataclass(frozen=True)
class Idle:
    """The worker has started, or has carried out its order."""


@dataclass(frozen=True)
class Told:
    events: Sequence["Event"]
    awaits_verdict: bool = False


@dataclass(frozen=True)
class Answered:
    """A task's result, or the FeedlineError that it raised."""

    value: Any


@dataclass(frozen=True)
class Printed:
    text: str


@dataclass(frozen=True)
class Died:
    reason: str


Message = Idle | Told | Answered | Printed | Died
