"""The digests of code in run folders of versions 1 and 2, for the check that upgrades a run."""

import hashlib
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from feedline.common.released_identity import function_parts

__all__ = ["class_digest", "function_parts"]


def class_digest(model: Any) -> str:
    """A hash of a class's code, and of what that uses from its module. Its source may be gone."""
    return hashlib.sha256(repr(list(_parts(model, model.__module__, set()))).encode()).hexdigest()


def _parts(value: Any, module: str, seen: set[int]) -> Iterator[object]:
    value = getattr(value, "__func__", getattr(value, "fget", value))
    if value is None or isinstance(value, int | float | str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _parts(item, module, seen)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, value.co_varnames
        yield from _parts(value.co_consts, module, seen)
    elif isinstance(value, type | FunctionType) and value.__module__ == module:
        if id(value) in seen:
            return
        seen.add(id(value))
        if isinstance(value, type):
            members = vars(value).items()
            used = [item for name, item in members if callable(item) or not name.startswith("_")]
            yield from _parts([*value.__bases__, *used], module, seen)
        else:
            found = inspect.getclosurevars(value)
            used = [*found.nonlocals.values(), *dict(sorted(found.globals.items())).values()]
            yield from _parts([value.__code__, value.__defaults__, *used], module, seen)
