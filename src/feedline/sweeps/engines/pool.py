"""The driver loop: it keeps workers alive, hands them jobs, and brings back their events."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from feedline.common.usercode import Code
from feedline.errors import FeedlineError, WorkFailed
from feedline.sweeps.engines.assets import WorkerAssets
from feedline.sweeps.engines.backend import (
    NODE_LEFT,
    Answer,
    Backend,
    Died,
    Events,
    Idle,
    Message,
    Printed,
    PruneDecision,
    Question,
    Result,
    Setup,
    Started,
    Stop,
    Task,
)
from feedline.sweeps.engines.job import Job
from feedline.sweeps.engines.plan import WorkerPlan
from feedline.sweeps.engines.printing import echo
from feedline.sweeps.events import Event

_FAILED_STARTS = 3
_SECONDS_TO_RECOUNT = 1


class WorkerDied(WorkFailed):
    """A worker ended in the middle of a call."""


class Scheduler(Protocol):
    """Decides which jobs run, and receives their events."""

    @property
    def stopping(self) -> bool:
        """Whether the running jobs should take a checkpoint and end."""

    def wind_down(self) -> float:
        """Return the `time.monotonic` until which the pool waits for jobs to stop."""

    def overdue(self) -> Collection[Job]:
        """The running jobs that it has given up on. Their workers are replaced."""

    def next_job(self) -> Job | None:
        """None while there is nothing to start. The work is done if no job runs either."""

    def report(self, job: Job, events: Sequence[Event]) -> Collection[int]:
        """Keep the job's events, and return the numbers of the trials that it must end."""

    def printed(self, job: Job, text: str) -> None:
        """Keep what the job has printed."""

    def answer(self, job: Job, question: Any) -> Any:
        """Reply to what the job's runner has asked."""

    def ended(self, job: Job) -> None:
        """The job's workers are free."""

    def lost(self, job: Job, reason: str) -> None:
        """One of the job's workers is gone, and the job with it."""


@dataclass
class _GroupState:
    slot: int
    busy_ranks: int
    work: Job | Task | None = None
    has_started: bool = False
    """Whether all of its ranks have been idle once."""
    retires: bool = False


class WorkerPool:
    def __init__(
        self, backend: Backend, plan: WorkerPlan, room: Callable[[], int] | None = None
    ) -> None:
        """`room` gives the number of jobs that fit by now. The pool grows to that."""
        self.backend, self.plan = backend, plan
        self._room, self._recount_at = room, 0.0
        self._groups: dict[Any, _GroupState] = {}
        self._failed_starts = 0
        self._scheduler: Scheduler
        self._results: list[Any] = []
        self._deadline = math.inf

    def __enter__(self) -> Self:
        try:
            for slot in range(self.plan.jobs):
                self._start(slot)
        except BaseException:
            self.backend.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.backend.close()

    def provide(self, data: Any, code: Code) -> None:
        """Make the data and the code available to all workers. Call it once, before any work."""
        self._assets = self.backend.pack(WorkerAssets(data, code))

    def call(self, method: str, *arguments: Any, retries: int = 3) -> Any:
        """Call a method of some worker's runner. Raises its FeedlineError, or `WorkerDied`.

        If the worker's node leaves, another worker is asked, up to `retries` times.
        """
        while not (idle := self._idle()):
            self.backend.poll(self._receive)
        group = idle[0]
        self._assign(group, Task(method, arguments))
        while group in self._groups and self._groups[group].work is not None:
            self.backend.poll(self._receive)
        result, self._results = self._results[0], []  # A worker may retire after it has answered.
        if isinstance(result, WorkerDied) and str(result) == NODE_LEFT and retries:
            return self.call(method, *arguments, retries=retries - 1)
        if isinstance(result, FeedlineError):
            raise result
        return result

    def run(self, scheduler: Scheduler) -> None:
        """Run jobs until there are no more, or until those that run have stopped."""
        self._scheduler, self._deadline = scheduler, math.inf
        while time.monotonic() < self._deadline:
            exhausted = scheduler.stopping
            for group in self._idle():
                if exhausted or (job := scheduler.next_job()) is None:
                    exhausted = True
                    break
                self._assign(group, job)
            if exhausted and not self._working():
                return
            if not exhausted:
                self._grow()
            self._stop_if_asked()
            self.backend.poll(self._receive)
            self._end(scheduler.overdue(), "it was overdue")
        self._end([self._groups[group].work for group in self._working()], "it did not stop")

    def _grow(self) -> None:
        if self._room is not None and time.monotonic() >= self._recount_at:
            for slot in range(len(self._groups), self._room()):
                self._start(slot)
            self._recount_at = time.monotonic() + _SECONDS_TO_RECOUNT

    def _end(self, jobs: Collection[Any], reason: str) -> None:
        for group in self._working():
            if self._groups[group].work in jobs:
                self._replace(group, reason)

    def _start(self, slot: int) -> None:
        self._groups[self.backend.start(slot)] = _GroupState(slot, self.plan.workers)

    def _idle(self) -> list[Any]:
        return [group for group, state in self._groups.items() if not state.busy_ranks]

    def _working(self) -> list[Any]:
        return [group for group, state in self._groups.items() if state.work is not None]

    def _assign(self, group: Any, work: Job | Task) -> None:
        state = self._groups[group]
        state.work, state.busy_ranks = work, self.plan.workers
        self.backend.send(group, work)

    def _stop_if_asked(self) -> None:
        if self._scheduler.stopping and self._deadline == math.inf:
            self._deadline = self._scheduler.wind_down()
            for group in self._working():
                self.backend.send(group, Stop())

    def _receive(self, group: Any, message: Message) -> None:
        if (state := self._groups.get(group)) is None:
            return  # Another of its ranks has died.
        match message, state.work:
            case Started(rendezvous), _:
                self.backend.send(group, Setup(self._assets, rendezvous))
            case Events(events, awaits_decision), Job() as job:
                pruned = self._scheduler.report(job, events)
                self._stop_if_asked()
                if awaits_decision:
                    self.backend.send(group, PruneDecision(pruned))
            case Printed(text), work:
                echo(text)
                if isinstance(work, Job):
                    self._scheduler.printed(work, text)
            case Question(content), Job() as job:
                self.backend.send(group, Answer(self._scheduler.answer(job, content)))
            case Result(value), _:
                self._results.append(value)
            case Idle(retires), _:
                # Replacing a worker that has run no job would gain nothing, and might never end.
                state.retires |= retires and isinstance(state.work, Job)
                self._count_idle_rank(state)
                if state.retires and not state.busy_ranks:
                    self._replace(group, "it has retired")
            case Died(reason), _:
                self._replace(group, reason)

    def _count_idle_rank(self, state: _GroupState) -> None:
        state.busy_ranks -= 1
        if state.busy_ranks:
            return
        if not state.has_started:
            state.has_started, self._failed_starts = True, 0
        work, state.work = state.work, None
        if isinstance(work, Job):
            self._scheduler.ended(work)

    def _replace(self, group: Any, reason: str) -> None:
        state = self._groups.pop(group)
        self.backend.stop(group)
        if isinstance(state.work, Job):
            self._scheduler.lost(state.work, reason)
        elif state.work is not None:
            self._results.append(WorkerDied(reason))
        elif not state.has_started and reason != NODE_LEFT:
            self._failed_starts += 1
        if self._failed_starts >= _FAILED_STARTS * (len(self._groups) + 1):
            on_cpu = (
                " If torch cannot use the GPUs, set resources.gpus to 0." if self.plan.gpus else ""
            )
            raise WorkFailed(
                f"The workers cannot start ({reason}). Check that `import torch` works in this "
                f"Python, and on a cluster that every node has this version of feedline.{on_cpu}"
            )
        self._start(state.slot)
