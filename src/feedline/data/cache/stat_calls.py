"""Seeing the paths that code asks about without opening them, as `Path.exists` does.

Python raises no audit event for these calls. So the functions of `os` that all of them end in are
wrapped, and only while a row is computed. So are the names under which the dataset's code has
imported them. The `stat` of a `DirEntry` cannot be wrapped.
"""

import functools
import os
import posix
import threading
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple, Self

from feedline.common.bytecode import FunctionCode
from feedline.common.reach import Reach
from feedline.common.usercode import is_users
from feedline.errors import DataError

Listener = Callable[[Any, bool], None]
"""A function that is told the path, and whether the call follows a link."""

Alias = tuple[dict[str, Any], str]
"""A module's variables, and the name of the one that holds such a function."""

_NAMES = ("stat", "lstat", "access")
_IN_OS = [(vars(os), name) for name in _NAMES]
_FEATURES = ("supports_dir_fd", "supports_effective_ids", "supports_fd", "supports_follow_symlinks")


class StatUses(NamedTuple):
    """How a dataset's code may ask about a path without looking the function up in `os`."""

    aliases: Sequence[Alias] = ()
    asks_entries: bool = False
    """Whether it may call the `stat` of an entry that `os.scandir` gives."""

    @classmethod
    def of(cls, dataset: Any) -> Self:
        reach = Reach([dataset], (BuiltinFunctionType,))
        aliases: list[Alias] = []
        names: set[str] = set()
        for function in reach.functions:
            code = FunctionCode.of(function)
            names.update(code.attributes)
            modules = [v for v in code.variables.values() if type(v) is ModuleType and is_users(v)]
            for namespace in (function.__globals__, *map(vars, modules)):
                aliases += [(namespace, n) for n in code.attributes if _name_of(namespace.get(n))]
        imported = {_name_of(namespace[name]) for namespace, name in aliases}
        if held := set(map(_name_of, reach.found)) - imported - {None}:
            raise DataError(
                f"The {type(dataset).__name__} keeps os.{(name := held.pop())} in an attribute, a "
                "closure or a default argument. fl.cached cannot see which paths it asks about, "
                f"and would serve stale rows. Write os.{name}(path) where you call it."
            )
        return cls(aliases, {"scandir", "stat"} <= names)


class StatCalls:
    """Tells a listener of any thread's calls, from the first `begin` to the last `end`."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._wrapped: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}
        self._entered = 0
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.Lock()

    def begin(self, aliases: Sequence[Alias]) -> None:
        with self._lock:
            for namespace, name in aliases if self._entered else (*_IN_OS, *aliases):
                if (key := (id(namespace), name)) not in self._wrapped:
                    self._wrapped[key] = namespace, (original := namespace[name])
                    namespace[name] = _telling(original, self._listener)
            self._entered += 1

    def end(self) -> None:
        with self._lock:
            self._entered -= 1
            while self._wrapped and not self._entered:
                (_, name), (namespace, original) = self._wrapped.popitem()
                namespace[name] = original


def _name_of(value: Any) -> str | None:
    """Return the name of one of these functions, also if it is wrapped at present."""
    if type(value) is FunctionType:
        value = getattr(value, "__wrapped__", None)
    return next((name for name in _NAMES if value is getattr(posix, name)), None)


@functools.cache
def _telling(original: Callable[..., Any], listener: Listener) -> Callable[..., Any]:
    follows = _name_of(original) != "lstat"

    @functools.wraps(original)
    def call(path: Any, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("dir_fd") is None:
            listener(path, follows)
        return original(path, *arguments, **keywords)

    for feature in _FEATURES:  # shutil asks these sets which arguments a function takes.
        if original in (functions := getattr(os, feature)):
            functions.add(call)
    return call
