"""What the driver and its workers say to each other, and the transport that carries it."""

import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from feedline.sweeps.engines.assets import WorkerAssets
from feedline.sweeps.engines.job import Job
from feedline.sweeps.events import Event


@dataclass(frozen=True)
class Setup:
    """A new worker's first command. `open_assets` is what `Backend.pack` returned."""

    open_assets: Callable[[], WorkerAssets]
    rendezvous: tuple[str, int] | None


@dataclass(frozen=True)
class Task:
    """Rank 0 is to call a method of its runner, and to send the `Result`."""

    method: str
    arguments: Sequence[Any]


@dataclass(frozen=True)
class PruneDecision:
    """These trials are to end now."""

    pruned: Collection[int]


@dataclass(frozen=True)
class Answer:
    """What the scheduler has replied to a `Question`."""

    value: Any


@dataclass(frozen=True)
class Stop:
    """The job is to take a checkpoint and end. This command overtakes the others."""


Command = Setup | Job | Task | PruneDecision | Answer | Stop


@dataclass(frozen=True)
class Started:
    """Rank 0 runs. Any other ranks will find it at `rendezvous`."""

    rendezvous: tuple[str, int] | None


@dataclass(frozen=True)
class Idle:
    """A worker has carried out a `Setup`, a `Job` or a `Task`."""

    retires: bool = False
    """Whether its group must be replaced before it is given more work."""


@dataclass(frozen=True)
class Events:
    events: Sequence[Event]
    awaits_decision: bool = False


@dataclass(frozen=True)
class Printed:
    """Output of a worker or its children. It arrives before the messages that were sent later."""

    text: str


@dataclass(frozen=True)
class Question:
    """A job waits for the scheduler's `Answer` to this."""

    content: Any


@dataclass(frozen=True)
class Result:
    """A call returned `value`, or raised it if it is a FeedlineError."""

    value: Any


@dataclass(frozen=True)
class Died:
    """A worker is gone, or can do no more work."""

    reason: str


NODE_LEFT = "its node left the cluster"
"""The reason of a death for which the trial is seldom to blame."""

Message = Started | Idle | Events | Printed | Question | Result | Died
Deliver = Callable[[Any, Message], None]
"""Receives each message, with the worker group that sent it."""


class Channel(Protocol):
    """A worker's end of the transport."""

    stopping: threading.Event
    """Set when a `Stop` arrives."""

    def send(self, message: Message) -> None: ...

    def receive(self) -> Command:
        """Wait for the next command other than `Stop`."""


class Backend(Protocol):
    """Where workers run. It carries commands and messages in order, and decides nothing.

    A worker group is the one or several ranks that run a job together.
    """

    def pack(self, assets: WorkerAssets) -> Callable[[], WorkerAssets]:
        """Return a function that gives the assets in any worker while the backend is open."""

    def start(self, slot: int) -> Hashable:
        """Start the group for one of the plan's jobs, without waiting for it."""

    def send(self, group: Any, command: Command) -> None:
        """Send to all of the group's ranks. If one is dead, `poll` will say so."""

    def poll(self, deliver: Deliver) -> None:
        """Deliver the messages that have come, after waiting a tenth of a second at most."""

    def stop(self, group: Any) -> None:
        """End the group's workers at once, and free their resources."""

    def close(self) -> None:
        """Stop all groups."""
