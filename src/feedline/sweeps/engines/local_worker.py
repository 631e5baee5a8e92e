"""The program that each of the local backend's processes runs."""

import ctypes
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from feedline.common.streams import SafeStream
from feedline.sweeps.engines.plan import WorkerPlan
from feedline.sweeps.engines.worker import WorkerSpec, serve

_PR_SET_PDEATHSIG = 1


class _SocketChannel:
    def __init__(self, descriptor: int) -> None:
        self.stopping = threading.Event()
        self._connection: Connection[Any, Any] = Connection(descriptor)

    def send(self, message: Any) -> None:
        self._connection.send(message)

    def receive(self) -> Any:
        return self._connection.recv()


def main() -> None:
    channel, device, spec = _SocketChannel(int(sys.argv[1])), sys.argv[2], json.loads(sys.argv[3])
    # A terminal's Ctrl-C reaches us too, but the driver says when to stop, by SIGTERM.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, frame: channel.stopping.set())
    _end_with_driver()
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    sys.stdout, sys.stderr = SafeStream(sys.stdout), SafeStream(sys.stderr)
    spec["plan"] = WorkerPlan(**spec["plan"])
    with suppress(ConnectionError):  # The driver is gone.
        serve(channel, WorkerSpec(**spec), lambda: device, "127.0.0.1")


def _end_with_driver() -> None:
    if sys.platform == "linux":  # The thread below cannot run while a model is stuck in C code.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    main()
