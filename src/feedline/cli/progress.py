"""Progress on standard error: a live display on a terminal, and plain lines in a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from feedline.search.observer import Observer


@contextmanager
def watching() -> Iterator[Observer]:
    if not sys.stderr.isatty():
        yield Observer()
        return
    from feedline.cli.live import LiveObserver

    observer = LiveObserver()
    with observer.display:
        try:
            yield observer
        finally:
            observer.clear()
