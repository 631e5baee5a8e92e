"""Keeping a loader that is read in a background thread away from the global generators."""

import pickle
import random
import re
import threading
import warnings
from typing import Any, Self

import numpy as np
from torch.overrides import TorchFunctionMode

from feedline.common.generators import unseeded
from feedline.data.loader.devices import BatchStream

_RANDOM = re.compile(
    r"rand(n|int|perm)?(_like)?|multinomial|poisson|binomial|_standard_gamma|_sample_dirichlet"
    r"|(bernoulli|normal)_?|(random|uniform|exponential|geometric|cauchy|log_normal)_"
)
_UNSEEDED = (
    "The loader is read in another thread than the one that built it, so it cannot seed the global "
    "random generators, from which its data or its sampler draws. Those draws are not repeated "
    "after a resume, nor agreed on by the ranks. To prefetch, pass num_workers=1 and drop the "
    "thread."
)


class HomeThread:
    """The one thread in which a loader may seed the generators, which all threads share.

    It is the thread that built the loader. Once that has ended, or if the loader came from a
    pickle, it is the next one to use the loader.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._warned = False

    def claim(self) -> bool:
        """Tell whether this thread is the home, after making it so if there is none."""
        current = threading.current_thread()
        if self._thread is not current and (self._thread is None or not self._thread.is_alive()):
            self._thread = current
        return self._thread is current

    def guarding(self, feed: BatchStream, *, warns: bool) -> BatchStream:
        """Seed nothing for the batches that another thread reads. Warn once if the first draws."""
        warns = warns and not self._warned
        while True:
            if self.claim():
                item = next(feed, None)
            elif warns:
                with unseeded(), _DrawsOfThread() as draws:
                    item = next(feed, None)
                if draws.drew:
                    warnings.warn(_UNSEEDED, stacklevel=2)
                self._warned, warns = draws.drew, False
            else:
                with unseeded():
                    item = next(feed, None)
            if item is None:
                return
            yield item


class _DrawsOfThread(TorchFunctionMode):
    """Tells whether a block `drew` from the global generators.

    The training thread's dropout moves torch's generator all the time, so this thread's calls of
    torch are watched in place of its state.
    """

    def __enter__(self) -> Self:
        self.drew, self._before = False, _python_and_numpy()
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        self.drew = self.drew or self._before != _python_and_numpy()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("generator") is None and _RANDOM.fullmatch(getattr(func, "__name__", "")):
            self.drew = True
        return func(*args, **kwargs)


def _python_and_numpy() -> tuple[Any, bytes]:
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))
