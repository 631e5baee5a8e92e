"""Telling whether this process waits for other ranks in a collective call."""

import threading
import time
from contextlib import suppress
from types import FrameType

from torch.distributed import distributed_c10d

from feedline.common.threads import current_frames

_COMMUNICATING = ("torch.distributed.", "torch.nn.parallel.", "torch.autograd.")
_BETWEEN_TWO_RANKS = ("send", "recv")


def collective_counts() -> dict[str, int]:
    """Return how many collective calls this process has begun in each of its groups."""
    counts: dict[str, int] = {}
    for group, name in list(distributed_c10d._world.pg_names.items()):
        with suppress(RuntimeError):  # Some backends keep no count.
            counts[name] = group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return counts


def is_ahead(counts: dict[str, int], of: dict[str, int]) -> bool:
    """Tell whether one rank has begun a collective call that another has not."""
    return any(count > of.get(name, count) for name, count in counts.items())


class ThreadWatch:
    """Looks at the thread that runs the training loop, from another thread."""

    def __init__(self) -> None:
        self.thread = threading.main_thread()
        self._place: object = None
        self._since = 0.0

    def seconds_in_collective(self, counts: dict[str, int]) -> float:
        """Return how long it has been seen in one call that waits for other ranks."""
        thread = self.thread if self.thread.is_alive() else threading.main_thread()
        frame = current_frames().get(thread.ident or 0)
        place = (frame.f_code, frame.f_lasti, counts) if frame and _may_wait(frame) else None
        if place is None or place != self._place:
            self._place, self._since = place, time.monotonic()
            return 0.0
        return time.monotonic() - self._since


def _may_wait(frame: FrameType) -> bool:
    # gloo counts a message between two ranks like a collective call.
    if frame.f_code.co_name in _BETWEEN_TWO_RANKS:
        return False
    module = str(frame.f_globals.get("__name__"))
    return module.startswith(_COMMUNICATING) or "wait" in frame.f_code.co_names
