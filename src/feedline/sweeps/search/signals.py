"""Ctrl-C and SIGTERM: the first asks a sweep for a checkpoint, and a second ends it at once."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupted(KeyboardInterrupt):
    """A signal has stopped the work."""

    def __init__(self, number: int) -> None:
        super().__init__(
            f"Stopped by {signal.Signals(number).name}. "
            "The work so far is kept: run the same command again to resume."
        )
        self.number = number


@contextmanager
def stopped_by_signals(stop: Callable[[], None] | None = None) -> Iterator[None]:
    """Raise `Interrupted` on a signal: at once, or given `stop`, after the block has wound down."""
    received: list[int] = []

    def handle(number: int, frame: FrameType | None) -> None:
        # A batch system may repeat SIGTERM, or send it by two routes. Only a person insists.
        if stop is None or (received and number == signal.SIGINT):
            raise Interrupted(number)
        received.append(number)
        stop()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if received:
        raise Interrupted(received[0])
