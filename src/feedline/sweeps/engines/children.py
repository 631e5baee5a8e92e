"""The processes that a trial starts. They take signals as in a script, and end with the worker."""

import fcntl
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import psutil

_DEFAULTS: dict[int, Callable[[int, FrameType | None], object] | int] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
_private_descriptors: list[int] = []


def lead_process_group() -> None:
    """Put this worker and its future children in a group that is killed when the worker ends."""
    with suppress(PermissionError):  # It leads a session, and so a group too.
        os.setpgid(0, 0)
    # A terminal would suspend a group in the background for using it.
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    if sys.platform != "linux":
        return
    # When one end of this pipe closes, the kernel signals the owner of the other end. Only this
    # process holds them, so that happens however it ends, and no watcher has to survive it.
    for end in os.pipe():
        fcntl.fcntl(end, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        keep_from_children(end)


def keep_from_children(descriptor: int) -> None:
    """Keep children from holding this file open after the worker has ended."""
    os.set_inheritable(descriptor, False)
    _private_descriptors.append(descriptor)


def _drop_private_descriptors() -> None:
    # They are replaced and not closed, so that their numbers are never those of other files.
    while _private_descriptors:
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, _private_descriptors.pop(), inheritable=False)
        os.close(nothing)


os.register_at_fork(after_in_child=_drop_private_descriptors)


def stop_on_sigterm(stop: Callable[[], None]) -> None:
    """Have SIGTERM call `stop`, and SIGINT do nothing, in this process but not in its children."""

    def handle(number: int, frame: FrameType | None) -> None:
        if number == signal.SIGTERM:
            stop()

    def reset() -> None:
        for number, default in _DEFAULTS.items():
            if signal.getsignal(number) is handle:
                signal.signal(number, default)
        unblock()

    for number in _DEFAULTS:
        signal.signal(number, handle)
    # A child would lose a signal that came before its handlers were reset.
    block = partial(signal.pthread_sigmask, signal.SIG_BLOCK, _DEFAULTS)
    unblock = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, _DEFAULTS)
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=reset)
    unblock()  # A private Ray instance starts its workers with SIGTERM blocked.


def for_spawned_children() -> dict[str, Any]:
    """Return the dict that multiprocessing pickles for every process that it spawns."""
    return getattr(multiprocessing.current_process(), "_config", {})


def signal_group(worker: int, number: int) -> None:
    """Send a signal to the worker with this id and to its children, if any are left."""
    with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies.
        os.killpg(worker, number)


def signal_descendants(worker: int, number: int) -> None:
    """Signal what a running worker has started, even if that has left its process group."""
    with suppress(psutil.Error):
        for process in psutil.Process(worker).children(recursive=True):
            with suppress(psutil.Error):
                process.send_signal(number)
