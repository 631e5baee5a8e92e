"""Seeing the paths that code asks about without opening them, as `Path.exists` does.

Python raises no audit event for these calls. So the functions of `os` that all of them end in are
wrapped, and only while a row is computed.
"""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

Listener = Callable[[Any, bool], None]
"""A function that is told the path, and whether the call follows a link."""

_NAMES = ("stat", "lstat", "access")
_FEATURES = ("supports_dir_fd", "supports_effective_ids", "supports_fd", "supports_follow_symlinks")


class StatCalls:
    """Tells a listener of any thread's calls while it is entered. Threads may enter it together."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._originals: dict[str, Any] = {}
        self._entered = 0
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._entered:
                for name in _NAMES:
                    original = self._originals[name] = getattr(os, name)
                    setattr(os, name, _telling(original, self._listener, name != "lstat"))
            self._entered += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._entered -= 1
            if not self._entered:
                vars(os).update(self._originals)


@functools.cache
def _telling(original: Callable[..., Any], listener: Listener, follows: bool) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(path: Any, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("dir_fd") is None:
            listener(path, follows)
        return original(path, *arguments, **keywords)

    for feature in _FEATURES:  # shutil asks these sets which arguments a function takes.
        if original in (functions := getattr(os, feature)):
            functions.add(call)
    return call
