"""Handing a sweep's jobs to the pool's workers, and their events back to the sweep."""

import math
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from ray.tune import Callback
from ray.tune.experiment import Trial

from feedline.errors import FeedlineError, WorkFailed
from feedline.search.engines import WorkerDied
from feedline.search.engines.ray.callbacks import Audience
from feedline.search.engines.ray.messages import (
    Answered,
    Died,
    Idle,
    Message,
    Order,
    Printed,
    Stop,
    Told,
    Verdict,
)
from feedline.search.engines.ray.parcel import Parcel
from feedline.search.engines.ray.pool import Pool
from feedline.search.jobs import Job, Setting, Task
from feedline.search.observer import Observer
from feedline.search.snapshot import Snapshot
from feedline.sharing.handle import Shared, share

if TYPE_CHECKING:
    from feedline.search.sweep import Sweep

_FAILED_STARTS = 3
_SECONDS_UNTIL_WARNING = 60


class RayEngine:
    def __init__(self, pool: Pool, callbacks: Sequence[Callback]) -> None:
        self.jobs = pool.plan.jobs
        self._pool, self._callbacks = pool, callbacks
        self._parcel: Shared[Parcel] | None = None
        self._idle: list[Trial] = []
        self._busy: dict[Trial, Job | Task] = {}
        self._failed_starts = 0
        self._warn_at = math.inf

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._parcel is not None:
            self._parcel.close()

    def provide(self, setting: Setting) -> None:
        root = setting.code.root
        files = {
            path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*.py")
        }
        self._parcel = share(Parcel.of(setting, Snapshot(dict(setting.code.places), files)))
        self._warn_at = time.monotonic() + _SECONDS_UNTIL_WARNING

    def perform(self, task: Task) -> Any:
        while not self._idle:
            self._receive()
        self._assign(task)
        outcome: Any = None
        while self._busy:
            for _, _, message in self._receive():
                if isinstance(message, Answered):
                    outcome = message.value
                elif isinstance(message, Died):
                    outcome = WorkerDied(message.reason)
        if isinstance(outcome, FeedlineError):
            raise outcome
        return outcome

    def run(self, sweep: "Sweep") -> None:
        with Audience(self._callbacks, sweep) as audience:
            deadline = math.inf
            while time.monotonic() < deadline:
                exhausted = sweep.stopping
                while self._idle and not exhausted:
                    job = sweep.next_job()
                    exhausted = job is None
                    if job is not None:
                        self._assign(job)
                        audience.started(job)
                if exhausted and not self._busy:
                    return
                if sweep.stopping and deadline == math.inf:
                    deadline = sweep.wind_down()
                    for worker in self._busy:
                        self._pool.send(worker, Stop())
                for worker, job, message in self._receive():
                    if isinstance(message, Told):
                        pruned = sweep.report(job, message.events)
                        if message.awaits_verdict:
                            self._pool.send(worker, Verdict(pruned))
                    elif isinstance(message, Died):
                        sweep.lost(job, message.reason)
                    else:
                        sweep.ended(job)
                    audience.advanced(job)

    def _assign(self, request: Job | Task) -> None:
        assert self._parcel is not None
        worker = self._idle.pop(0)
        self._busy[worker] = request
        self._pool.send(worker, Order(request, self._parcel))

    def _receive(self) -> list[tuple[Trial, Any, Message]]:
        """The busy workers' messages, each with the worker and its request."""
        received: list[tuple[Trial, Any, Message]] = []
        for worker, message in self._pool.receive():
            if isinstance(message, Printed):
                print(message.text, end="", file=sys.stderr, flush=True)
            elif worker in self._busy:
                received.append((worker, self._busy[worker], message))
                if isinstance(message, Idle | Died):
                    del self._busy[worker]
            elif isinstance(message, Idle):
                self._idle.append(worker)
                self._failed_starts = 0
            elif worker in self._idle:
                self._idle.remove(worker)
            elif isinstance(message, Died):
                self._count_failed_start(message.reason)
        self._warn_if_waiting()
        return received

    def _count_failed_start(self, reason: str) -> None:
        self._failed_starts += 1
        if self._failed_starts >= _FAILED_STARTS * self.jobs:
            raise WorkFailed(
                f"Ray's workers cannot start ({reason}). Check that every node has this "
                "version of feedline, and that `import torch` works there."
            )

    def _warn_if_waiting(self) -> None:
        if self._idle or self._busy:
            self._warn_at = time.monotonic() + _SECONDS_UNTIL_WARNING
        elif time.monotonic() > self._warn_at:
            self._warn_at = math.inf
            Observer().warn(
                "Still waiting for Ray to start a worker. Other work may hold the cluster's "
                "resources, or a node may be starting: see `ray status`."
            )
