"""When a trial takes a checkpoint."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from feedline.errors import ArgumentError

# A worker spends at most 2% of its time on checkpoints. The driver may need as much again.
_WORK_PER_CHECKPOINT = 50


def checkpoint_seconds() -> float | None:
    """Return the shortest time between checkpoints, or None to take one at every safe point."""
    text = os.environ.get("FEEDLINE_CHECKPOINT_SECONDS") or "10"
    if text == "always":
        return None
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise ArgumentError(
        f"FEEDLINE_CHECKPOINT_SECONDS is {text!r}. Use a number, 0 or more, or 'always'."
    )


class CheckpointTimer:
    """Says when to take a checkpoint: after enough time, or because the sweep is being stopped."""

    def __init__(self, stopping: Callable[[], bool] = lambda: False) -> None:
        self.stopping = stopping
        self._seconds = checkpoint_seconds()
        self.restart(cost=0)

    def restart(self, cost: float) -> None:
        """Begin an interval that suits a checkpoint which takes `cost` seconds."""
        wait = 0 if self._seconds is None else max(self._seconds, _WORK_PER_CHECKPOINT * cost)
        self._due = time.monotonic() + wait

    def due(self) -> bool:
        return time.monotonic() >= self._due or self.stopping()

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Time the checkpoint that the block takes, and then begin the next interval."""
        began = time.perf_counter()
        yield
        self.restart(cost=time.perf_counter() - began)
