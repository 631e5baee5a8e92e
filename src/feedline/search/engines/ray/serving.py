"""Carrying out the driver's orders, as a trial's only worker or as one of its ranks."""

import gc
import io
import threading
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from feedline.errors import FeedlineError, WorkFailed
from feedline.search.engines.ray.messages import (
    Answered,
    Command,
    Idle,
    Message,
    Order,
    Printed,
    Stop,
    Told,
)

if TYPE_CHECKING:
    from feedline.loading.distributed import DistributedContext
    from feedline.search.jobs import Job, Setting

Recover = Callable[[Exception, "Job", "Setting", "DistributedContext"], None]


class Line:
    """A worker's end of its connection to the driver. A `Stop` overtakes the other commands."""

    def __init__(self, send: Callable[[Message], object]) -> None:
        self.send = send
        self.stopping = threading.Event()
        self._inbox: SimpleQueue[Command] = SimpleQueue()

    def deliver(self, command: Command) -> None:
        if isinstance(command, Stop):
            self.stopping.set()
        else:
            self._inbox.put(command)

    def receive(self) -> Any:
        return self._inbox.get()


class _Output(io.TextIOBase):
    """Passes on what a model prints, by lines. Ray's own way would mix it with the results."""

    def __init__(self, line: Line) -> None:
        self._line, self._rest = line, ""

    def write(self, text: str) -> int:
        lines, end, self._rest = (self._rest + text).rpartition("\n")
        if end:
            self._line.send(Printed(lines + end))
        return len(text)

    def fileno(self) -> int:
        return 2


def serve(line: Line, scratch: Path, recover: Recover | None = None) -> None:
    """Work until the process ends. `recover` gets what a data-parallel trial raises."""
    # Importing torch makes millions of objects that live for good. Collecting among them is waste.
    gc.disable()
    import torch

    from feedline.loading import topology
    from feedline.loading.distributed import DistributedContext

    import_module("feedline.search.work")
    gc.freeze()
    gc.enable()
    assigned = topology()
    place = DistributedContext(assigned.device, assigned.rank, assigned.world_size)
    if place.device.type == "cuda":
        torch.cuda.set_device(place.device)
    output: Any = _Output(line)
    with redirect_stdout(output), redirect_stderr(output):
        _take_orders(line, place, scratch, recover)


def _take_orders(
    line: Line, place: "DistributedContext", scratch: Path, recover: Recover | None
) -> None:
    from feedline.loading.distributed import DistributedContext
    from feedline.search import work
    from feedline.search.jobs import Job

    setting = None
    while True:
        line.send(Idle())
        order: Order = line.receive()
        if isinstance(order.request, Job):
            setting = setting or order.parcel.get().open(scratch)
            try:
                _train(order.request, setting, place, line)
            except Exception as error:
                if recover is None:
                    raise
                recover(error, order.request, setting, place)
            continue
        try:
            setting = setting or order.parcel.get().open(scratch)
            line.send(
                Answered(work.perform(order.request, setting, DistributedContext(place.device)))
            )
        except FeedlineError as error:
            line.send(Answered(error))
        except Exception as error:
            failure = WorkFailed(f"A worker raised {type(error).__name__}: {error}")
            failure.add_note(traceback.format_exc())
            line.send(Answered(failure))


def _train(job: "Job", setting: "Setting", place: "DistributedContext", line: Line) -> None:
    from feedline.search import work
    from feedline.search.timer import CheckpointTimer

    course = work.train(job, setting, place, CheckpointTimer(line.stopping.is_set))
    pruned = None
    with suppress(StopIteration):
        while True:
            events = course.send(pruned)
            line.send(told := Told(events, job.awaits_verdict(events)))
            pruned = line.receive().pruned if told.awaits_verdict else None
