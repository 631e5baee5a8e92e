"""What an engine runs: jobs, and the `Runner` that trains them in a worker."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from feedline.sweeps.events import Event, EventStream, Failed, Metrics, Reported

if TYPE_CHECKING:
    from feedline.common.usercode import Code
    from feedline.sweeps.engines.distributed import DistributedContext
    from feedline.sweeps.settings.sections import SweepSettings


class Work(Protocol):
    """What an engine needs to know of a workload in order to start its workers."""

    runner: str
    """Its `Runner` as `module:Class`, which only the workers import."""
    slow_imports: Sequence[str]
    """Modules that the driver needs, which an engine may import while it waits."""

    @property
    def settings(self) -> "SweepSettings": ...


@dataclass(frozen=True, eq=False)
class Job:
    """Trials for one worker group to train."""

    payload: Any
    checkpoints: Mapping[int, bytes] = field(default_factory=dict)
    prunable: bool = False
    histories: Mapping[int, Sequence[Metrics]] = field(default_factory=dict)
    """The reports that the journal has of each trial. A checkpoint must match them."""

    def awaits_decision(self, events: Sequence[Event]) -> bool:
        """Whether the worker must hear from the pruner before it continues."""
        reports = (e for e in events if isinstance(e, Reported) and not e.last)
        return any(self.prunable or report.at is not None for report in reports)


@dataclass(frozen=True)
class WorkerContext:
    """What a runner is built from, once in each worker."""

    data: Any
    """What the workload gave to `WorkerPool.provide`."""
    code: "Code"
    dist: "DistributedContext"
    emit: Callable[[Sequence[Event]], Collection[int]]
    """Tells the sweep of events, and returns the trials that the pruner has ended."""
    ask: Callable[[Any], Any]
    """Returns the scheduler's answer to a question. All ranks must ask, and rank 0's counts."""
    stopping: Callable[[], bool]
    """Says whether the job should take a checkpoint and return."""
    retire: Callable[[], None]
    """Has the worker replaced after this job, which has changed what cannot be put back."""

    def relay(self, stream: EventStream) -> None:
        """Emit all that `stream` yields, and send it the pruner's decisions."""
        with closing(stream), suppress(StopIteration):
            events = next(stream)
            while True:
                events = stream.send(self.emit(events))


class Runner(Protocol):
    """A worker's side of what a sweep trains. `WorkerPool.call` reaches its other methods."""

    def __init__(self, context: WorkerContext) -> None: ...

    def run(self, job: Job) -> None:
        """Emit the job's events, until its trials have ended or the sweep is stopping."""

    def failure(self, error: Exception, job: Job) -> Failed:
        """Explain what `run` raised on one of several ranks."""
