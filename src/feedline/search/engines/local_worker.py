"""A worker process of the local engine.

It says `None` when it is ready for work: once after it has started, and after each job. For a job
it sends lists of events, and for a task one answer.
"""

import ctypes
import gc
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from feedline.errors import FeedlineError, WorkFailed
from feedline.search.streams import SafeStream

_PR_SET_PDEATHSIG = 1


def main() -> None:
    # A terminal's Ctrl-C reaches us too, but the driver says when to stop, by SIGTERM.
    stopping = threading.Event()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, frame: stopping.set())
    _end_with_driver()
    sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    sys.stdout, sys.stderr = SafeStream(sys.stdout), SafeStream(sys.stderr)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])), sys.argv[2], stopping)


def _end_with_driver() -> None:
    if sys.platform == "linux":  # The thread below cannot run while a model is stuck in C code.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _serve(driver: "Connection[Any, Any]", device: str, stopping: threading.Event) -> None:
    # Importing torch makes millions of objects that live for good. Collecting among them is waste.
    gc.disable()
    import torch

    from feedline.loading.distributed import DistributedContext
    from feedline.search import work
    from feedline.search.jobs import Job
    from feedline.search.timer import CheckpointTimer

    gc.freeze()
    gc.enable()
    place = DistributedContext(torch.device(device))
    if place.device.type == "cuda":
        torch.cuda.set_device(place.device)
    driver.send(None)
    setting, objects = driver.recv()
    if objects is not None:
        setting = replace(setting, code=replace(setting.code, objects=pickle.loads(objects)))

    while True:
        request = driver.recv()
        if not isinstance(request, Job):
            try:
                driver.send(work.perform(request, setting, place))
            except FeedlineError as error:
                driver.send(error)
            except Exception as error:
                failure = WorkFailed(f"A worker raised {type(error).__name__}: {error}")
                failure.add_note(traceback.format_exc())
                driver.send(failure)
            continue
        course = work.train(request, setting, place, CheckpointTimer(stopping.is_set))
        verdict = None
        with suppress(StopIteration):
            while True:
                events = course.send(verdict)
                driver.send(events)
                verdict = driver.recv() if request.awaits_verdict(events) else None
        stopping.clear()
        driver.send(None)


if __name__ == "__main__":
    main()
