"""Giving the workers the values that the user's modules have in the script.

A worker imports those modules afresh, so it misses whatever the script has done to them, such as
`config.RATE = 0.1`. The driver compares its values with a worker's, and sends those that differ.
"""

import inspect
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import reduce
from importlib import import_module
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from feedline.common.identity import PLAIN, Walker, digest_of
from feedline.common.usercode import is_users
from feedline.data.sharing.packing import Packer
from feedline.errors import ModelError
from feedline.sweeps.script.own_values import Place, own_places

_MISSING = object()
_DEFAULTS = ("__defaults__", "__kwdefaults__")


def loaded_modules(files: Iterable[str]) -> list[str]:
    """Return the modules with these import paths that this process has, in import order."""
    names = {re.sub(r"(/__init__)?\.py$", "", file).replace("/", ".") for file in files}
    return [name for name in list(sys.modules) if name in names]


def values_in(modules: Iterable[str]) -> dict[Place, Any]:
    """Return the modules' globals, their classes' attributes and their functions' defaults."""
    return {at: value for name in modules for at, value in _members(import_module(name), (name,))}


def _members(owner: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    for name, value in list(vars(owner).items()):
        is_submodule = isinstance(value, ModuleType) and value.__name__ == f"{place[0]}.{name}"
        if is_submodule or (name.startswith(("__", "_abc_")) and not _function_in(value)):
            continue
        yield (inner := (*place, name)), value
        if _is_defined_at(value, inner) and isinstance(value, type):
            yield from _members(value, inner)
        elif _is_defined_at(value, inner):
            function = _function_in(value)
            yield from (((*inner, each), getattr(function, each)) for each in _DEFAULTS)


def digests_in(modules: Iterable[str]) -> dict[Place, str]:
    return _digests(values_in(modules))


def digests_of_another_import(name: str) -> dict[Place, str]:
    """Run a module's file once more, without touching the module, and return those digests."""
    module, again = sys.modules[name], ModuleType(name)
    again.__file__, again.__package__ = str(module.__file__), module.__package__
    exec(compile(Path(again.__file__).read_bytes(), again.__file__, "exec"), vars(again))
    return _digests(dict(_members(again, (name,))))


def is_unfilled_cache(place: Place, value: Any) -> bool:
    """Whether a freshly imported value seems to be one that the module fills when it is used."""
    is_empty = value is None or (isinstance(value, dict | list | set) and not value)
    return is_empty and (place[-1].startswith("_") or "cache" in place[-1].lower())


def _digests(values: Mapping[Place, Any]) -> dict[Place, str]:
    return {place: digest_of_value(value) for place, value in values.items()}


def digest_of_value(value: Any) -> str:
    try:
        return digest_of(_ValueWalker({"value": value}).identity.values.items())
    except Exception:  # A module may hold anything, and the function may never use it.
        return type(value).__name__


def shared_with(modules: Iterable[str], names: Iterable[tuple[str, str]]) -> dict[Place, Any]:
    """Return the modules' mutable objects that are also among these globals of the script.

    After `from config import options`, a trial that changes its copy of `options` expects the other
    modules to see that change.
    """
    held = {id(getattr(sys.modules.get(home), name, None)) for home, name in names}
    constant = (*PLAIN, bytes, tuple, frozenset, type, ModuleType)
    return {
        place: value
        for place, value in values_in(modules).items()
        if id(value) in held and not isinstance(value, constant) and not _function_in(value)
    }


def differing_values(
    modules: Collection[str], theirs: Mapping[Place, str], only: Collection[Place] | None = None
) -> dict[Place, Any]:
    """Return the values whose digests are not `theirs`, unless they rightly differ.

    `only` limits this to some of the modules' globals.
    """
    values = {p: v for p, v in values_in(modules).items() if only is None or p[:2] in only}
    ours = _digests(values)
    differing = {place: values[place] for place in ours if ours[place] != theirs.get(place)}
    own = own_places(modules, differing)
    return {
        place: value
        for place, value in differing.items()
        if place not in own and not _is_rewritten(value, place)
        if place in theirs or place[-1] not in _DEFAULTS  # A new function brings its defaults.
    }


def values_to_send(
    modules: Collection[str],
    theirs: Mapping[Place, str],
    used: Collection[tuple[str, str]],
    sent: Collection[Place],
) -> dict[Place, Any]:
    """Return the values whose digests are not `theirs`. Refuse if a `used` one cannot be sent."""
    sendable = {}
    for place, value in differing_values(modules, theirs).items():
        if place in sent:
            continue
        if (obstacle := _obstacle(value, place)) is None:
            sendable[place] = value
        elif place[:2] in used:
            raise ModelError(
                f"The workers import {place[0]} afresh, and there {'.'.join(place)} is not as it "
                f"is here. {obstacle}"
            )
    return sendable


@contextmanager
def using_values(values: Mapping[Place, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for (module, *path, name), value in values.items():
            owner = reduce(inspect.getattr_static, path, import_module(module))
            if name in _DEFAULTS:
                before = getattr(owner := _function_in(owner), name)
            else:
                before = vars(owner).get(name, _MISSING)
            setattr(owner, name, value)
            stack.callback(_put_back, owner, name, before)
        yield


def _put_back(owner: Any, name: str, value: Any) -> None:
    if value is not _MISSING:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


class _ValueWalker(Walker):
    """Stops at classes and functions, since the values that they use have places of their own."""

    def add_code(self, code: FunctionType | type) -> None:
        if isinstance(code, FunctionType) and is_users(code):
            constants = []
            for cell in code.__closure__ or ():
                with suppress(ValueError):  # It has no value yet.
                    constants += [cell.cell_contents] * isinstance(cell.cell_contents, PLAIN)
            self.add_part(code.__name__, self.tokens([_contents(code.__code__), constants]))
        if (inner := _function_in(code)) not in (None, code):
            self.add_code(inner)


def _contents(code: CodeType) -> list[Any]:
    constants = [_contents(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return [code.co_code, code.co_names, constants]


def _function_in(value: Any) -> Any:
    """Return the function inside any decorators, or None if the value is no function."""
    if isinstance(value, property | classmethod | staticmethod):
        value = value.fget if isinstance(value, property) else value.__func__
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        value = inspect.unwrap(value)
    return value if isinstance(value, FunctionType) else None


def _is_defined_at(value: Any, place: Place) -> bool:
    code = value if isinstance(value, type) else _function_in(value)
    return code is not None and (code.__module__, *code.__qualname__.split(".")) == place


def _is_rewritten(value: Any, place: Place) -> bool:
    """Whether its bytecode differs from a worker's without any edit, as under pytest or -O."""
    is_plain = type(sys.modules[place[0]].__loader__) is SourceFileLoader and not sys.flags.optimize
    return not is_plain and _is_defined_at(value, place)


def _obstacle(value: Any, place: Place) -> str | None:
    """Say why the value cannot be sent to the workers, if that is so."""
    if _is_defined_at(value, place):  # It would be pickled by its name.
        return "If you have edited that file since it was imported, reload it or restart."
    try:
        Packer().pack(value)
    except Exception as error:
        return (
            f"It cannot be sent to them ({type(error).__name__}: {error}). Create it inside the "
            "function, or when its module is imported."
        )
    return None
