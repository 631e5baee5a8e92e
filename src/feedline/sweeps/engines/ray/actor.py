"""The actor that each of the Ray backend's workers is. It imports little, to start at once."""

import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

import ray

from feedline.sweeps.engines import children
from feedline.sweeps.engines.assets import PortableAssets, WorkerAssets
from feedline.sweeps.engines.backend import Command, Died, Message, Printed, Stop
from feedline.sweeps.engines.printing import OwnOutput
from feedline.sweeps.engines.worker import WorkerSpec, serve

if TYPE_CHECKING:
    import torch

    from feedline.data.sharing.handle import Shared

_SECONDS_TO_POLL = 0.05


class WorkerActor:
    """Works in a thread, so that it receives a `Stop` in the middle of a job."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._channel = _QueueChannel()
        children.stop_on_sigterm(self._channel.stopping.set)
        children.lead_process_group()
        signal.signal(signal.SIGCHLD, self._check_loader_workers)
        threading.Thread(target=self._serve, args=(spec,), daemon=True).start()

    def _check_loader_workers(self, number: int, frame: object) -> None:
        """torch checks only in the main thread. Another could wait for ever for half a batch."""
        if handling := sys.modules.get("torch.utils.data._utils.signal_handling"):
            try:
                handling._error_if_any_worker_fails()
            except RuntimeError as error:
                self._channel.send(Died(str(error).strip()))

    def _serve(self, spec: WorkerSpec) -> None:
        serve(self._channel, spec, _device, ray.util.get_node_ip_address())

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def deliver(self, command: Command, after: object) -> None:
        """`after` is the previous call's result. Ray's waiting for it keeps the calls in order."""
        if isinstance(command, Stop):
            self._channel.stopping.set()
        else:
            self._channel.inbox.put(command)

    def collect(self) -> list[Message]:
        """Wait for messages, and return all that there is."""
        messages = [self._channel.outbox.get()]
        with suppress(Empty):
            while True:
                messages.append(self._channel.outbox.get_nowait())
        return messages


class _QueueChannel:
    """It also carries the process's output. Ray's forwarding would mix that with the results."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        self.inbox: SimpleQueue[Command] = SimpleQueue()
        self.outbox: SimpleQueue[Message] = SimpleQueue()
        self._output, self._reading = OwnOutput(), threading.RLock()
        threading.Thread(target=self._follow_output, daemon=True).start()

    def send(self, message: Message) -> None:
        self._forward_output()
        self.outbox.put(message)

    def receive(self) -> Command:
        return self.inbox.get()

    def _follow_output(self) -> None:
        while True:
            time.sleep(_SECONDS_TO_POLL)
            self._forward_output()

    def _forward_output(self) -> None:
        with self._reading:
            if text := self._output.read():
                self.outbox.put(Printed(text))


def _device() -> "torch.device":
    from feedline.data.loader.ranks import ray_device

    return ray_device()


def open_assets(assets: "Shared[PortableAssets]") -> WorkerAssets:
    # A killed actor cannot tidy up, so its files go where Ray keeps this session's own.
    here = ray.get_runtime_context().get_node_id()
    [node] = [node for node in ray.nodes() if node["NodeID"] == here]
    return assets.get().open(Path(node["RayletSocketName"]).parents[1] / "feedline")
