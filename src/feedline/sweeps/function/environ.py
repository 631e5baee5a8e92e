"""Undoing what a trial does to `os.environ`, so that the next trial does not inherit it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from feedline.common.audit import listening
from feedline.sweeps.function.frames import running_frames

_IMPORTING = ("importlib._bootstrap", "_frozen_importlib")


class Environ:
    """What an import sets stays, since the module will not be imported again for the next trial."""

    def __init__(self) -> None:
        self._before: dict[str, str | None] = {}
        self.setters: set[str] = set()
        """The modules whose code was running when the last call changed a variable."""

    @contextmanager
    def restored(self) -> Iterator[None]:
        self._before, self.setters = {}, set()
        try:
            with listening(("os.putenv", "os.unsetenv"), self._before_change):
                yield
        finally:
            for name, value in self._before.items():
                if value is not None:
                    os.environ[name] = value
                elif os.environ.pop(name, None) is None:
                    os.unsetenv(name)  # `os.putenv` leaves `os.environ` as it is.

    def _before_change(self, event: str, arguments: tuple[Any, ...]) -> None:
        name = os.fsdecode(arguments[0])
        modules = {str(frame.f_globals.get("__name__")) for frame in running_frames()}
        if not modules.isdisjoint(_IMPORTING):
            self._before.pop(name, None)
        elif name and "=" not in name:  # Otherwise the call itself fails.
            self._before.setdefault(name, os.environ.get(name))
            self.setters |= modules
