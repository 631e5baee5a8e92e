"""When a trial takes a checkpoint."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from feedline.errors import ArgumentError


def checkpoint_seconds() -> float:
    text = os.environ.get("FEEDLINE_CHECKPOINT_SECONDS") or "10"
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise ArgumentError(f"FEEDLINE_CHECKPOINT_SECONDS is {text!r}. Use a number, 0 or more.")


class CheckpointTimer:
    """It says when to take a checkpoint: by elapsed time, or because the sweep is being stopped."""

    # A worker waits for 2% of its time at most. The driver's writing may cost as much again.
    _WORK_PER_CHECKPOINT = 50

    def __init__(self, stopping: Callable[[], bool] = lambda: False) -> None:
        self.stopping = stopping
        self._seconds = checkpoint_seconds()
        self.restart(cost=0)

    def restart(self, cost: float) -> None:
        self._due = time.monotonic() + max(self._seconds, self._WORK_PER_CHECKPOINT * cost)

    def due(self) -> bool:
        return time.monotonic() >= self._due or self.stopping()
