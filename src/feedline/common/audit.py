"""feedline's one audit hook. Python calls a hook for every event, even `id()`, so it is short."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Handler = Callable[[str, tuple[Any, ...]], None]
"""Is given an event's name and its arguments."""

_handlers: dict[str, Handler] = {}


def listen(events: Iterable[str], handler: Handler) -> None:
    """Call the handler for these events from now on. An event has only one handler."""
    _add_hook()
    _handlers.update(dict.fromkeys(events, handler))


@contextmanager
def listening(events: Iterable[str], handler: Handler) -> Iterator[None]:
    outer = {event: _handlers.get(event) for event in events}
    listen(outer, handler)
    try:
        yield
    finally:
        for event, earlier in outer.items():
            if earlier is None:
                del _handlers[event]
            else:
                _handlers[event] = earlier


@functools.cache
def _add_hook() -> None:
    """A hook cannot be removed, so it is added only once it is needed."""
    sys.addaudithook(_hook)


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _handlers and (handler := _handlers.get(event)):
        handler(event, arguments)
