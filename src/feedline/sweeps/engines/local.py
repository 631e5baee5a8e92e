"""The default backend: reused processes on this machine, which all map the same data."""

import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from multiprocessing.connection import Connection, wait
from typing import Any

from feedline.errors import RunError
from feedline.sweeps.engines.assets import WorkerAssets
from feedline.sweeps.engines.backend import Command, Deliver, Died, Message, Printed, Stop
from feedline.sweeps.engines.children import signal_descendants, signal_group
from feedline.sweeps.engines.job import Work
from feedline.sweeps.engines.plan import WorkerPlan, plan_for, this_machine
from feedline.sweeps.engines.pool import WorkerPool
from feedline.sweeps.engines.printing import OutputPipe
from feedline.sweeps.engines.worker import WorkerSpec

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_SECONDS_OF_STALL = 30
"""A worker that pauses for this long in the middle of a message is replaced."""


class _Process:
    """It runs `local_worker`. Unlike multiprocessing's processes, it never imports `__main__`."""

    def __init__(self, spec: WorkerSpec, device: str) -> None:
        ours, theirs = socket.socketpair()
        ours.setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _SECONDS_OF_STALL, 0)
        )
        environment = {
            "PYTHONPATH": os.pathsep.join(entry or os.curdir for entry in sys.path),
            # Sets of text, as of a vocabulary's words, then have one order in all workers.
            "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0"),
            "OPENBLAS_NUM_THREADS": "1",
            **dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(spec.plan.cpus)),
            **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], _LOOPBACK),
        }
        arguments = [str(theirs.fileno()), device, json.dumps(asdict(spec))]
        self.output = OutputPipe()
        with theirs, os.fdopen(self.output.writer, "wb") as output:
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-m", "feedline.sweeps.engines.local_worker", *arguments],
                env=os.environ | environment,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,  # The worker ends when this closes, however we end.
                stdout=output,
                stderr=output,
                process_group=0,  # Ctrl-C is for the driver, which says when to stop.
            )
        self.connection: Connection[Any, Any] = Connection(ours.detach())

    def has_ended(self) -> bool:
        return self.popen.poll() is not None

    def receive(self, *, is_readable: bool) -> Message:
        with suppress(EOFError, OSError):
            if is_readable or self.connection.poll():
                message: Message = self.connection.recv()
                return message
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(5)
        if (status := self.popen.returncode) is None:
            return Died("it stopped answering")
        if status >= 0:
            return Died(f"exit status {status}")
        names = {int(number): number.name for number in signal.Signals}
        hint = ", as when memory runs out" if -status == signal.SIGKILL else ""
        return Died(f"killed by {names.get(-status, f'signal {-status}')}{hint}")

    def kill(self) -> None:
        """End the worker and the processes that its trials have started."""
        if not self.has_ended():
            signal_descendants(self.popen.pid, signal.SIGKILL)
        signal_group(self.popen.pid, signal.SIGKILL)
        self.popen.kill()


_LocalGroup = tuple[_Process, ...]


class LocalBackend:
    def __init__(self, spec: WorkerSpec, gpus: int) -> None:
        self._spec, self._devices = spec, assign_devices(spec.plan, gpus)
        self._groups: list[_LocalGroup] = []

    def pack(self, assets: WorkerAssets) -> Callable[[], WorkerAssets]:
        return assets.pickled()

    def start(self, slot: int) -> _LocalGroup:
        ranks = enumerate(self._devices[slot])
        group = tuple(_Process(replace(self._spec, rank=rank), device) for rank, device in ranks)
        self._groups.append(group)
        return group

    def send(self, group: _LocalGroup, command: Command) -> None:
        for process in group:
            if isinstance(command, Stop):
                process.popen.terminate()
            else:
                with suppress(ConnectionError):
                    process.connection.send(command)

    def poll(self, deliver: Deliver) -> None:
        senders = {each.connection: (group, each) for group in self._groups for each in group}
        outputs = [each.output for _, each in senders.values() if not each.output.has_ended]
        readable = wait([*senders, *(output.fileno() for output in outputs)], timeout=0.1)
        for connection, (group, process) in senders.items():
            # A child that a library has forked in C may keep a dead worker's connection open.
            has_message = connection in readable or process.has_ended()
            if group in self._groups and (has_message or process.output.fileno() in readable):
                if text := process.output.read():
                    deliver(group, Printed(text))
                if has_message:
                    deliver(group, process.receive(is_readable=connection in readable))

    def stop(self, group: _LocalGroup) -> None:
        self._groups.remove(group)
        _kill(group)

    def close(self) -> None:
        _kill(sum(self._groups, ()))
        self._groups.clear()

    @contextmanager
    def suspended_with_driver(self) -> Iterator[None]:
        """Pass Ctrl-Z on to the workers, since a terminal signals only the driver's group."""

        def signal_workers(number: int) -> None:
            for process in sum(self._groups, ()):
                signal_group(process.popen.pid, number)
                signal_descendants(process.popen.pid, number)

        def suspend(number: int, frame: object) -> None:
            signal_workers(signal.SIGSTOP)
            signal.signal(number, signal.SIG_DFL)
            try:
                signal.raise_signal(number)  # It returns when the driver is continued.
            finally:
                signal.signal(number, suspend)  # First, or the next Ctrl-Z could miss the workers.
                signal_workers(signal.SIGCONT)

        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGTSTP) != signal.SIG_DFL:
            yield
            return
        signal.signal(signal.SIGTSTP, suspend)
        try:
            yield
        finally:
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)


def _kill(processes: tuple[_Process, ...]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.connection.close()
        process.output.close()
        process.popen.communicate()


def assign_devices(plan: WorkerPlan, gpus: int) -> list[list[str]]:
    """The device of each rank of each job, on a machine with this many GPUs."""
    if plan.gpus and not gpus:
        raise RunError(
            f"resources.gpus is {plan.gpus}, but torch finds 0 GPUs here. Set it to auto or 0."
        )
    if plan.gpus == 1 and plan.workers > gpus:
        raise RunError(
            f"Each of a trial's {plan.workers} workers needs a GPU, but torch finds {gpus} here. "
            "Lower resources.workers, or set resources.gpus to a fraction, to share them, or to 0."
        )
    workers = range(plan.jobs * plan.workers)
    devices = [f"cuda:{index % gpus}" if plan.gpus else "cpu" for index in workers]
    return [devices[first : first + plan.workers] for first in workers[:: plan.workers]]


@contextmanager
def open_local(jobs: int | None, workload: Work) -> Iterator[WorkerPool]:
    machine = this_machine(workload.settings)
    plan = plan_for(workload.settings, jobs, [machine])
    backend = LocalBackend(WorkerSpec(workload.runner, plan), machine["GPU"])
    with backend.suspended_with_driver(), WorkerPool(backend, plan) as pool:
        yield pool
