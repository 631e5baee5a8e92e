"""The actor that each of the Ray backend's workers is. It imports little, to start at once."""

import io
import signal
import sys
import threading
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

import ray

from feedline.sweeps.engines import children
from feedline.sweeps.engines.assets import PortableAssets, WorkerAssets
from feedline.sweeps.engines.backend import Command, Died, Message, Stop
from feedline.sweeps.engines.worker import WorkerSpec, serve

if TYPE_CHECKING:
    import torch

    from feedline.data.sharing.handle import Shared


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
        output: Any = _Printer(self._channel)
        with redirect_stdout(output), redirect_stderr(output):
            serve(self._channel, spec, _device, ray.util.get_node_ip_address())

    def node(self) -> str:
        return str(ray.get_runtime_context().get_node_id())

    def deliver(self, command: Command, after: object) -> None:
        """`after` is the previous call's result. Ray's waiting for it keeps the calls in order."""
        if isinstance(command, Stop):
            self._channel.stopping.set()
        else:
            self._channel.inbox.put(command)

    def collect(self) -> list[Message | str]:
        """Wait for messages or printed text, and return all that there is."""
        messages = [self._channel.outbox.get()]
        with suppress(Empty):
            while True:
                messages.append(self._channel.outbox.get_nowait())
        return messages


class _QueueChannel:
    def __init__(self) -> None:
        self.stopping = threading.Event()
        self.inbox: SimpleQueue[Command] = SimpleQueue()
        self.outbox: SimpleQueue[Message | str] = SimpleQueue()

    def send(self, message: Message) -> None:
        self.outbox.put(message)

    def receive(self) -> Command:
        return self.inbox.get()


class _Printer(io.TextIOBase):
    """Forwards a trial's output by lines. Ray's forwarding would mix it with the results."""

    def __init__(self, channel: _QueueChannel) -> None:
        self._channel, self._rest = channel, ""

    def write(self, text: str) -> int:
        lines, end, self._rest = (self._rest + text).rpartition("\n")
        if end:
            self._channel.outbox.put(lines + end)
        return len(text)

    def fileno(self) -> int:
        return 2


def _device() -> "torch.device":
    from feedline.data.loader.ranks import ray_device

    return ray_device()


def open_assets(assets: "Shared[PortableAssets]") -> WorkerAssets:
    # A killed actor cannot tidy up, so its files go where Ray keeps this session's own.
    here = ray.get_runtime_context().get_node_id()
    [node] = [node for node in ray.nodes() if node["NodeID"] == here]
    return assets.get().open(Path(node["RayletSocketName"]).parents[1] / "feedline")
