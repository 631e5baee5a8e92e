"""Letting plain pickle find the script's functions and classes while a trial runs in a worker.

They arrive there by value, with globals of their own, but their module is still `__main__`.
"""

import multiprocessing
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.context import ForkProcess, get_spawning_popen
from typing import Any

from feedline.common.threads import current_frames


@contextmanager
def script_as_main() -> Iterator[None]:
    """Look a name that `__main__` lacks up in the globals of the script's running code."""
    names = vars(sys.modules["__main__"])
    names.setdefault("__getattr__", _from_script)
    try:
        yield
    finally:
        if names.get("__getattr__") is _from_script:
            del names["__getattr__"]


def _from_script(name: str) -> Any:
    # A spawned process has no such code, and a pool would replace it for ever if it got a name.
    are_forked = all(isinstance(each, ForkProcess) for each in multiprocessing.active_children())
    if are_forked and get_spawning_popen() is None and not name.startswith("__"):
        # A pool pickles its tasks in a thread of its own.
        for top in current_frames().values():
            for frame, _ in traceback.walk_stack(top):
                if frame.f_globals.get("__name__") == "__main__" and name in frame.f_globals:
                    return frame.f_globals[name]
    raise AttributeError(f"module '__main__' has no attribute {name!r}")
