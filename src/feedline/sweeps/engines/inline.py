"""The backend that runs one worker in this very thread, where a debugger works."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

from feedline.common.generators import borrowed_generators
from feedline.common.reads import unrecorded
from feedline.sweeps.engines.assets import WorkerAssets
from feedline.sweeps.engines.backend import Command, Deliver, Idle, Message, Stop
from feedline.sweeps.engines.health import forget_failures
from feedline.sweeps.engines.plan import WorkerPlan
from feedline.sweeps.engines.pool import WorkerPool
from feedline.sweeps.engines.worker import Worker, WorkerSpec

if TYPE_CHECKING:
    from feedline.sweeps.settings.sections import ResourcesSpec


class _InlineGroup:
    """One worker and its channel. The driver answers a message before `send` returns."""

    def __init__(self, spec: WorkerSpec, device: torch.device) -> None:
        self.stopping = threading.Event()
        self.commands: deque[Command] = deque()
        self.deliver: Deliver | None = None
        self.worker = Worker(self, spec, device)

    def send(self, message: Message) -> None:
        assert self.deliver is not None
        with unrecorded():  # The driver's files are not the trial's.
            self.deliver(self, message)

    def receive(self) -> Command:
        return self.commands.popleft()


class InlineBackend:
    """Its workers take turns during `poll`. What they raise reaches the caller."""

    def __init__(self, spec: WorkerSpec, device: torch.device) -> None:
        self._spec, self._device = spec, device
        self._groups: list[_InlineGroup] = []

    def pack(self, assets: WorkerAssets) -> Callable[[], WorkerAssets]:
        return lambda: assets

    def start(self, slot: int) -> _InlineGroup:
        self._groups.append(_InlineGroup(self._spec, self._device))
        return self._groups[-1]

    def send(self, group: _InlineGroup, command: Command) -> None:
        if isinstance(command, Stop):
            group.stopping.set()
        else:
            group.commands.append(command)

    def poll(self, deliver: Deliver) -> None:
        for group in self._groups:
            if group.deliver is None:
                group.deliver = deliver
                group.worker.start("localhost")
            while group.commands:
                group.worker.handle(group.receive())
                group.send(Idle())

    def stop(self, group: _InlineGroup) -> None:
        self._groups.remove(group)

    def close(self) -> None:
        self._groups.clear()


@contextmanager
def in_foreground(resources: "ResourcesSpec") -> Iterator[torch.device]:
    """The device for work in the user's own process, whose threads and generators are put back."""
    on_gpu = resources.gpus != 0 and torch.cuda.is_available()
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    threads = torch.get_num_threads()
    torch.set_num_threads(resources.cpus)
    try:
        with borrowed_generators(device), torch.enable_grad():
            yield device
    finally:
        torch.set_num_threads(threads)
        forget_failures()


@contextmanager
def open_inline(runner: str, resources: "ResourcesSpec") -> Iterator[WorkerPool]:
    """A pool whose trials have one rank each, whatever `resources.workers` says."""
    plan = WorkerPlan(cpus=resources.cpus)
    with (
        in_foreground(resources) as device,
        WorkerPool(InlineBackend(WorkerSpec(runner, plan), device), plan) as pool,
    ):
        yield pool
