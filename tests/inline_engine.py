"""The engine behind the `foreground` fixture."""

from contextlib import contextmanager

from feedline.sweeps.engines import default_engine
from feedline.sweeps.engines.backend import Died, Events
from feedline.sweeps.engines.inline import InlineBackend, in_foreground
from feedline.sweeps.engines.job import Job
from feedline.sweeps.engines.plan import WorkerPlan
from feedline.sweeps.engines.pool import WorkerPool
from feedline.sweeps.engines.worker import WorkerSpec
from feedline.sweeps.events import UsedFiles


class Killed(BaseException):
    """It passes through an inline worker, which would take a SystemExit for the trial's own."""


class WorkerKilled(BaseException):
    """Raised in a trial, it ends the worker as a kill does, and the sweep continues."""


class Foreground:
    """An engine whose workers take turns in this thread, which spares a test their start."""

    def __init__(self):
        self.jobs = 1
        self.history = []
        """The jobs that it ran."""
        self.reports_left = None
        """After this many, it ends as a killed driver would."""
        self.last_event = None

    @contextmanager
    def __call__(self, options, workload, observer):
        resources = workload.settings.resources.model_copy(update={"gpus": 0})
        plan = WorkerPlan(self.jobs, cpus=resources.cpus)
        with in_foreground(resources) as device:
            backend = _WatchedBackend(self, WorkerSpec(workload.runner, plan), device)
            self._backend = backend
            try:
                with WorkerPool(backend, plan) as pool:
                    yield pool
            except Killed:
                raise SystemExit from None

    def stop_job(self):
        """Stop the running jobs, as a SIGTERM to their workers does. The sweep continues."""
        for group in self._backend.jobs:
            group.stopping.set()

    def reported(self, job):
        if job not in self.history:
            self.history.append(job)
        if self.reports_left is not None:
            self.reports_left -= 1
            if not self.reports_left:
                self.reports_left = None
                raise Killed

    @contextmanager
    def installed(self):
        """Be the engine of the sweeps in the block that name no other."""
        token = default_engine.set(self)
        try:
            yield self
        finally:
            default_engine.reset(token)


class _WatchedBackend(InlineBackend):
    """It tells the engine of each report that the sweep has taken in."""

    def __init__(self, engine, spec, device):
        super().__init__(spec, device)
        self.engine, self.jobs = engine, {}

    def send(self, group, command):
        if isinstance(command, Job):
            self.jobs[group] = command
        super().send(group, command)

    def poll(self, deliver):
        def deliver_and_tell(group, message):
            deliver(group, message)
            if isinstance(message, Events) and not isinstance(message.events[-1], UsedFiles):
                self.engine.last_event = message.events[-1]
                self.engine.reported(self.jobs[group])

        try:
            super().poll(deliver_and_tell)
        except WorkerKilled as error:
            deliver(list(self.jobs)[-1], Died(str(error) or "killed"))
