"""Looking at what the process's threads are running."""

import gc
import operator
import sys
from types import FrameType
from typing import Any


def current_frames() -> dict[int, FrameType]:
    """Return each thread's frame, and let no garbage be collected meanwhile.

    Python 3.11 holds a lock in this call that it needs again to free a `threading.local`, and the
    whole process then hangs. The three calls are made from C, so no other thread comes between.
    """
    calls: list[Any] = [gc.disable, sys._current_frames, gc.enable if gc.isenabled() else int]
    frames: dict[int, FrameType] = list(map(operator.call, calls))[1]
    return frames
