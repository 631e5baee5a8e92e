"""Keeping a loader that is read in a background thread away from the global generators."""

import threading
import warnings

from feedline.common.generators import unseeded
from feedline.data.loader.devices import BatchStream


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

    def guarding(self, feed: BatchStream, warning: str | None) -> BatchStream:
        """Seed nothing for the batches that another thread reads, and give the `warning` once."""
        while True:
            if self.claim():
                item = next(feed, None)
            else:
                if warning is not None and not self._warned:
                    self._warned = True
                    warnings.warn(warning, stacklevel=2)
                with unseeded():
                    item = next(feed, None)
            if item is None:
                return
            yield item


def thread_warning(*, data: bool, sampler: bool) -> str | None:
    """Say what is left unseeded in another thread: the user's `data` code, or their `sampler`."""
    if not (data or sampler):
        return None
    what = "dataset, collate_fn and transform" if data else "sampler"
    return (
        "The loader is read in another thread than the one that built it, so it leaves the global "
        f"random generators alone. What its {what} may draw from them is not repeated after a "
        "resume, nor agreed on by the ranks. To prefetch, pass num_workers=1 and drop the thread."
    )
