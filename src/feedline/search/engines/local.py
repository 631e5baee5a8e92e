"""The default engine: reused worker processes on this machine, which all map the same tables."""

import math
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import TYPE_CHECKING, Any

from feedline.errors import FeedlineError, RunError, WorkFailed
from feedline.experiment.settings import Experiment
from feedline.search.engines import WorkerDied
from feedline.search.machine import usable_cpus, usable_gpus

if TYPE_CHECKING:
    from feedline.search.jobs import Job, Setting, Task
    from feedline.search.sweep import Sweep

_FAILED_STARTS = 3


class Worker:
    """A process that runs `local_worker`. Unlike multiprocessing's, it never imports `__main__`."""

    def __init__(self, device: str, threads: int) -> None:
        self.device = device
        self.ready = False
        self.job: Job | None = None
        ours, theirs = socket.socketpair()
        path = os.pathsep.join(entry or os.curdir for entry in sys.path)
        limits = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(threads))
        module = "feedline.search.engines.local_worker"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(theirs.fileno()), device],
                env=os.environ | limits | {"OPENBLAS_NUM_THREADS": "1", "PYTHONPATH": path},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,  # The worker ends when this closes, however we end.
                stdout=2,  # What a model prints must not mix with the results.
            )
        self.connection: Connection[Any, Any] = Connection(ours.detach())

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # Its death shows when we next read from it.
            self.connection.send(message)

    def close(self) -> str:
        """End the process, and say how it ended."""
        self.connection.close()
        self.process.kill()
        self.process.communicate()
        status = self.process.returncode
        if status >= 0:
            return f"exit status {status}"
        hint = ", as when memory runs out" if -status == signal.SIGKILL else ""
        return f"killed by {signal.Signals(-status).name}{hint}"


class LocalEngine:
    def __init__(self, devices: list[str], threads: int) -> None:
        self.jobs = len(devices)
        self._threads = threads
        self._workers = [Worker(device, threads) for device in devices]
        self._failed_starts = 0

    def provide(self, setting: "Setting") -> None:
        objects = None
        if setting.code.objects:
            from feedline.search.engines.pickling import pickled_objects

            objects = pickled_objects(setting.code)
        self._welcome = replace(setting, code=replace(setting.code, objects={})), objects

    def perform(self, task: "Task") -> Any:
        while not (worker := next((w for w in self._workers if w.ready), None)):
            for starting in self._speaking(None):
                with suppress(WorkerDied):
                    self._receive(starting)
        worker.send(task)
        answer = self._receive(worker)
        if isinstance(answer, FeedlineError):
            raise answer
        return answer

    def run(self, sweep: "Sweep") -> None:
        deadline = math.inf
        while time.monotonic() < deadline:
            exhausted = sweep.stopping
            for worker in self._workers:
                if worker.ready and worker.job is None and not exhausted:
                    worker.job = sweep.next_job()
                    exhausted = worker.job is None
                    if worker.job is not None:
                        worker.send(worker.job)
            busy = [worker for worker in self._workers if worker.job is not None]
            if exhausted and not busy:
                return
            if sweep.stopping and deadline == math.inf:
                deadline = sweep.wind_down()
                for worker in busy:
                    worker.process.terminate()
            for worker in self._speaking(timeout=0.1):
                self._attend(worker, sweep)

    def _attend(self, worker: Worker, sweep: "Sweep") -> None:
        job = worker.job
        try:
            events = self._receive(worker)
        except WorkerDied as death:
            if job is not None:
                sweep.lost(job, str(death))
            return
        if job is not None and events is None:
            worker.job = None
            sweep.ended(job)
        elif job is not None:
            pruned = sweep.report(job, events)
            if job.awaits_verdict(events):
                worker.send(pruned)

    def _speaking(self, timeout: float | None) -> list[Worker]:
        readable = wait([worker.connection for worker in self._workers], timeout)
        return [worker for worker in self._workers if worker.connection in readable]

    def _receive(self, worker: Worker) -> Any:
        """The worker's next message. A new one is given the setting, and a dead one replaced."""
        try:
            message = worker.connection.recv()
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(5)
            ending = worker.close()
            self._failed_starts += not worker.ready
            if self._failed_starts >= _FAILED_STARTS * self.jobs:
                raise WorkFailed(
                    f"Worker processes cannot start ({ending}). See their output above, and "
                    "check that `import torch` works in this Python."
                ) from None
            self._workers[self._workers.index(worker)] = Worker(worker.device, self._threads)
            raise WorkerDied(ending) from None
        if not worker.ready:
            worker.send(self._welcome)
            worker.ready, self._failed_starts = True, 0
        return message

    def close(self) -> None:
        for worker in self._workers:
            worker.process.kill()
        for worker in self._workers:
            worker.close()


def assign_devices(jobs: int | None, experiment: Experiment, cpus: int, gpus: int) -> list[str]:
    """One device for each worker, on a machine with this many cores and GPUs."""
    share = experiment.resources.gpus
    if share == "auto":
        share = min(gpus, 1)
    if share > min(gpus, 1):
        raise RunError(
            f"resources.gpus is {share}, but "
            + (
                "a worker uses one GPU. For more, set resources.workers and use --engine ray."
                if gpus
                else "torch finds 0 GPUs here. Set it to auto or 0."
            )
        )
    if jobs is None:
        jobs = max(cpus // experiment.resources.cpus, 1)
        jobs = min(jobs, gpus * math.floor(1 / share + 1e-9)) if share else jobs
    jobs = min(jobs, experiment.trial_count)
    return [f"cuda:{index % gpus}" if share else "cpu" for index in range(jobs)]


@contextmanager
def open_local(jobs: int | None, experiment: Experiment) -> Iterator[LocalEngine]:
    gpus = 0 if experiment.resources.gpus == 0 else usable_gpus()
    devices = assign_devices(jobs, experiment, usable_cpus(), gpus)
    engine = LocalEngine(devices, experiment.resources.cpus)
    try:
        yield engine
    finally:
        engine.close()
