"""The program that each of the local backend's processes runs."""

import ctypes
import json
import os
import pickle
import signal
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from feedline.common.streams import SafeStream
from feedline.sweeps.engines import children
from feedline.sweeps.engines.plan import WorkerPlan
from feedline.sweeps.engines.worker import WorkerSpec, serve

_PR_SET_PDEATHSIG = 1


class _SocketChannel:
    """An error in mid-message ends the process, since the two ends would be out of step.

    A signal's handler may raise one at any moment, as torch's does for a dead loader worker.
    """

    def __init__(self, descriptor: int) -> None:
        self.stopping = threading.Event()
        self._connection: Connection[Any, Any] = Connection(descriptor)
        children.keep_from_children(descriptor)

    def send(self, message: Any) -> None:
        content = pickle.dumps(message)
        try:
            self._connection.send_bytes(content)
        except BaseException:
            _end()

    def receive(self) -> Any:
        try:
            content = self._connection.recv_bytes()
        except BaseException:
            _end()
        return pickle.loads(content)


def main() -> None:
    channel, device, spec = _SocketChannel(int(sys.argv[1])), sys.argv[2], json.loads(sys.argv[3])
    children.stop_on_sigterm(channel.stopping.set)
    children.lead_process_group()
    _end_with_driver()
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    sys.stdout, sys.stderr = SafeStream(sys.stdout), SafeStream(sys.stderr)
    spec["plan"] = WorkerPlan(**spec["plan"])
    serve(channel, WorkerSpec(**spec), lambda: device, "127.0.0.1")


def _end_with_driver() -> None:
    if sys.platform == "linux":  # The thread below cannot run while a model is stuck in C code.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        _end()

    threading.Thread(target=watch, daemon=True).start()


def _end() -> NoReturn:
    if sys.platform != "linux":  # The driver may be gone, and nothing else would end the children.
        children.signal_descendants(os.getpid(), signal.SIGKILL)
    os._exit(1)


if __name__ == "__main__":
    main()
