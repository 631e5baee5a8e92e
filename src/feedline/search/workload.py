"""What a sweep trains, as the search sees it: a `Workload` on the driver, a `Runner` in workers."""

import json
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from feedline.errors import RunError
from feedline.search.events import Event, EventStream, Failed, Metrics, Mode, Reported

if TYPE_CHECKING:
    from feedline.loading.distributed import DistributedContext
    from feedline.search.engines.pool import WorkerPool
    from feedline.search.folder import RunFolder
    from feedline.search.observer import Observer
    from feedline.search.queue import TrialQueue
    from feedline.search.results import Results
    from feedline.search.settings.sections import ResourcesSpec, SearchSpec
    from feedline.search.spaces import SearchSpace
    from feedline.search.study import Study, TrialRecord
    from feedline.usercode import Code


class SweepSettings(Protocol):
    """The part of a workload's settings that the search reads."""

    @property
    def space(self) -> "SearchSpace": ...

    @property
    def search(self) -> "SearchSpec": ...

    @property
    def resources(self) -> "ResourcesSpec": ...

    @property
    def mode(self) -> Mode: ...

    @property
    def trial_count(self) -> int: ...


class Workload(Protocol):
    """The driver's side of what a sweep trains. `open`, `prepare` and `finish` come in turn."""

    runner: str
    """Its `Runner` as `module:Class`, which only the workers import."""
    slow_imports: Sequence[str]
    """Modules that `prepare` needs, which an engine may import while it waits."""

    @property
    def settings(self) -> SweepSettings: ...

    def open(self, folder: "RunFolder") -> None:
        """Take an empty folder, or one with a run of the same settings. Refuse any other."""

    def prepare(self, pool: "WorkerPool", observer: "Observer") -> "Results":
        """Provide the workers with the data, check what can be checked, and write the metadata."""

    def queue(self, study: "Study", jobs: int, observer: "Observer") -> "TrialQueue":
        """The queue that forms the jobs, of which `jobs` run at once."""

    def steps(self, record: "TrialRecord | None" = None) -> int | None:
        """The most reports that this trial will make, or that a typical one will, if known."""

    def payload(self, records: Sequence["TrialRecord"]) -> Any:
        """What the runner needs to know in order to train these trials."""

    def finish(self, study: "Study", pool: "WorkerPool") -> None:
        """Do what is left once the search has found its best trial, unless that is done."""


@dataclass(frozen=True, eq=False)
class Job:
    """Trials for one worker group to train."""

    payload: Any
    checkpoints: Mapping[int, bytes] = field(default_factory=dict)
    prunable: bool = False
    histories: Mapping[int, Sequence[Metrics]] = field(default_factory=dict)
    """The reports that the journal has of each trial. See `require_journalled`."""

    def awaits_decision(self, events: Sequence[Event]) -> bool:
        """Whether the worker must hear from the pruner before it goes on."""
        return self.prunable and any(isinstance(e, Reported) and not e.last for e in events)


def digest_of(reports: Sequence[Metrics], earlier: int = 0) -> int:
    """Return a checksum of a trial's reports, which follow those with the digest `earlier`."""
    return zlib.crc32("".join(map(json.dumps, reports)).encode(), earlier)


def require_journalled(reports: int, digest: int | None, history: Sequence[Metrics]) -> None:
    """Refuse a checkpoint whose reports the journal lacks, since they would never be made again."""
    if reports > len(history):
        raise RunError(
            f"it is ahead of the journal, which has {len(history)} of its {reports} reports"
        )
    if digest not in (None, digest_of(history[:reports])):
        raise RunError("its metrics are not those in the journal")


@dataclass(frozen=True)
class WorkerContext:
    """What a runner is built from, once in each worker."""

    data: Any
    """What the workload gave to `WorkerPool.provide`."""
    code: "Code"
    dist: "DistributedContext"
    emit: Callable[[Sequence[Event]], Collection[int]]
    """It tells the sweep of events, and returns the trials that the pruner has ended."""
    stopping: Callable[[], bool]
    """It says whether the job should take a checkpoint and return."""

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
