"""Finding the part of an object that cannot be pickled."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType, MethodType
from typing import Any

from feedline.data.sharing.deferred import Lazy
from feedline.data.sharing.packing import Packer
from feedline.errors import SharingError


def unpicklable(named: Mapping[str, Any], error: Exception) -> SharingError:
    """Build the error for objects that failed to pickle, with the path to the part at fault."""
    path, offender = " and ".join(named), None
    parts: Iterator[tuple[str, Any]] = iter(named.items())
    ancestors: dict[int, Any] = {}
    while not isinstance(error, RecursionError) and (found := _first_failure(parts, ancestors)):
        step, offender = found
        path = path + step if ancestors else step
        ancestors[id(offender)] = offender
        parts = _parts(offender)
    kind = f", a {type(offender).__qualname__}," if ancestors else ""
    return SharingError(
        f"{path}{kind} cannot be pickled ({type(error).__name__}: {error}), so it cannot be "
        "shared. Pass fl.lazy(factory, *args) in its place, or in place of the object that holds "
        "it, and each process will build its own."
    )


class _PartPacker(Packer):
    """A packer that stops at the ancestors of a part, so that a cycle does not blame that part."""

    def __init__(self, ancestors: Mapping[int, Any]) -> None:
        self._ancestors = ancestors
        super().__init__()

    def persistent_id(self, obj: object) -> int | None:
        return id(obj) if id(obj) in self._ancestors else None


def _first_failure(
    parts: Iterator[tuple[str, Any]], ancestors: Mapping[int, Any]
) -> tuple[str, Any] | None:
    for step, part in parts:
        if type(part) not in (str, bytes, int, float):
            try:
                _PartPacker(ancestors).dump(part)
            except Exception:
                return step, part
    return None


def _parts(obj: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(obj, dict):
        for number, (key, value) in enumerate(obj.items()):
            yield from [(f".keys()[{number}]", key), (f"[{key!r}]", value)]
    elif isinstance(obj, tuple) and hasattr(obj, "_fields"):
        yield from ((f".{name}", getattr(obj, name)) for name in obj._fields)
    elif isinstance(obj, list | tuple | set | frozenset):
        yield from ((f"[{number}]", item) for number, item in enumerate(obj))
    elif isinstance(obj, Lazy):
        yield from [(".factory", obj._factory), (".args", obj._args), (".kwargs", obj._kwargs)]
    elif isinstance(obj, functools.partial):
        yield from [(".func", obj.func), (".args", obj.args), (".keywords", obj.keywords)]
    elif isinstance(obj, MethodType):
        yield ".__self__", obj.__self__
    elif isinstance(obj, FunctionType):
        with suppress(ValueError):  # A variable that has no value yet.
            used = inspect.getclosurevars(obj)
            variables = {**used.globals, **used.nonlocals}
            yield from ((f".<variable {name}>", value) for name, value in variables.items())
    yield from ((f".{name}", value) for name, value in _attributes(obj).items())


def _attributes(obj: Any) -> dict[str, Any]:
    """The attributes that pickle would store, slots included."""
    try:
        state = obj.__getstate__()
    except Exception:
        return {}
    halves = state if isinstance(state, tuple) else (state,)
    return {name: part for half in halves if isinstance(half, dict) for name, part in half.items()}
