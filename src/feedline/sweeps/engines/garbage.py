"""When a worker collects its garbage.

Python's collector counts objects and ignores their size. Left to it, models with a reference cycle
would pile up, one for each trial. But a full collection can take longer than a quick trial.
"""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import psutil

if TYPE_CHECKING:
    import torch

_GROWTH_BYTES = 32 << 20
_WORK_PER_COLLECTION = 200
_SECONDS_BETWEEN_LOOKS = 0.01  # Memory cannot grow by much in so short a time.


@contextmanager
def without_collecting() -> Iterator[None]:
    """Importing torch makes millions of objects that live for good. Collecting there is waste."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


class GarbageCollector:
    """Collects between jobs: when memory has grown, and otherwise for 0.5% of the time at most.

    Growth alone would miss the garbage that fills memory which the allocator has kept.
    """

    def __init__(self, device: "torch.device") -> None:
        self._device, self._process = device, psutil.Process()
        self._lowest, self._due = self._used(), 0.0
        self._next_look = 0.0

    def collect_if_due(self) -> None:
        if (began := time.monotonic()) < self._next_look:
            return
        used, self._next_look = self._used(), began + _SECONDS_BETWEEN_LOOKS
        self._lowest = min(self._lowest, used)
        if used - self._lowest > _GROWTH_BYTES or began >= self._due:
            gc.collect()
            self._lowest = self._used()
            self._due = began + max(1, _WORK_PER_COLLECTION * (time.monotonic() - began))

    def _used(self) -> int:
        import torch

        on_device = torch.cuda.memory_allocated(self._device) if self._device.type == "cuda" else 0
        return self._process.memory_info().rss + on_device
