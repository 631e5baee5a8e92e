"""A quick look at what some objects refer to, which costs the same for any number of rows.

It follows attributes, containers and closures, and the globals that the user's code reads. Unlike
`identify`, it calls none of the objects' methods, and visits only a few items of a long container.
"""

import functools
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from operator import is_
from pathlib import PosixPath
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any, Protocol

import numpy as np
import torch

from feedline.common.bytecode import FunctionCode
from feedline.common.identity import StandIn
from feedline.common.usercode import is_users

_ATOMS = {NoneType, bool, int, float, str, bytes, PosixPath, np.ndarray, torch.Tensor}
LONG = 128
"""Of a longer container, only the first few items are visited."""

_SAMPLED = 8
_CONTAINERS = (list, tuple, dict, deque)
_HELD: dict[type, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    BuiltinMethodType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
}


class Namespace(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Any]: ...


class Reach:
    """What the `roots` refer to, in an order that is the same for their copies.

    `found` lists the objects of the `wanted` types, and `namespaces` has live views of the
    variables and the short containers. The user's own objects come before a library's.
    """

    def __init__(self, roots: Iterable[Any], wanted: tuple[type, ...] = ()) -> None:
        self.found: list[Any] = []
        self.namespaces: list[Namespace] = []
        self.attributes: dict[int, dict[str, Any]] = {}
        """The dict behind each namespace that is an instance's, by the namespace's id."""
        self.functions: list[FunctionType] = []
        """The user's functions and methods."""
        self._wanted = wanted
        self._met: dict[int, Any] = {}
        # Each value is queued with the id of the long container that it was sampled from.
        self._users: deque[tuple[Any, int]] = deque()
        self._others: deque[tuple[Any, int]] = deque()
        self._found_in: Counter[int] = Counter()
        self._queue(roots, 0)
        while queue := self._users or self._others:
            self._visit(*queue.popleft())

    def _queue(self, values: Iterable[Any], origin: int) -> None:
        for value in tuple(values):
            if type(value) in _ATOMS:
                continue
            if hasattr(type(value), "__wrapped__"):  # Such as a static method, or `fl.cached`.
                value = getattr(value, "__wrapped__", None)
            if id(value) not in self._met:
                self._met[id(value)] = value
                is_near = type(value).__module__ == "builtins" or is_users(type(value))
                (self._users if is_near else self._others).append((value, origin))

    def _watch(self, namespace: Namespace, origin: int) -> None:
        if not origin and (type(namespace) is not _Variables or len(namespace)):
            self.namespaces.append(namespace)
        self._queue(namespace, origin)

    def _visit(self, value: Any, origin: int) -> None:
        kind = type(value)
        if issubclass(kind, self._wanted):
            self.found.append(value)
            self._found_in[origin] += 1
            if origin and self._found_in[origin] == _SAMPLED // 2:  # Its items each have their own.
                self._queue(_items(self._met[origin]), origin)
        elif kind is FunctionType:
            self._visit_function(value, origin)
        elif issubclass(kind, type):
            self._visit_class(value, origin)
        elif kind in _HELD:
            self._queue([getattr(value, name) for name in _HELD[kind]], origin)
        elif not issubclass(kind, ModuleType | StandIn):
            if issubclass(kind, _CONTAINERS):
                self._visit_container(value, origin)
            if kind not in _CONTAINERS:
                self._visit_instance(value, origin)

    def _visit_container(self, container: Any, origin: int) -> None:
        if len(items := _items(container)) <= LONG:
            self._watch(items, origin)
        else:
            self._queue(islice(items, _SAMPLED), id(container))

    def _visit_instance(self, value: Any, origin: int) -> None:
        with suppress(AttributeError, TypeError):
            attributes = object.__getattribute__(value, "__dict__")
            self._watch(namespace := attributes.values(), origin)
            if not origin:
                self.attributes[id(namespace)] = attributes
        for kind in type(value).__mro__:
            if "__slots__" in vars(kind):
                slots = [each for each in vars(kind).values() if type(each) is MemberDescriptorType]
                self._watch(_Variables(functools.partial(_in_slot, value), slots), origin)
        self._queue(type(value).__mro__[:-1], 0)

    def _visit_class(self, kind: type, origin: int) -> None:
        members = vars(kind)
        if is_users(kind):
            names = sorted(n for n, m in members.items() if callable(m) or not n.startswith("__"))
            self._watch(_Variables(members.get, names), origin)
            self._queue(kind.__bases__, origin)
        else:
            self._queue((m for m in members.values() if issubclass(type(m), self._wanted)), origin)

    def _visit_function(self, function: FunctionType, origin: int) -> None:
        self._queue([*(function.__defaults__ or ()), function.__kwdefaults__], origin)
        if function.__closure__:
            self._watch(_Variables(_content, function.__closure__), origin)
        if not is_users(function):
            return
        self.functions.append(function)
        code = FunctionCode.of(function)
        names = [name for name in code.variables if name in function.__globals__]
        self._watch(_Variables(function.__globals__.get, names), origin)
        used = [*code.variables.values(), *map(sys.modules.get, sorted(code.imports))]
        modules = [value for value in used if type(value) is ModuleType]
        for module in filter(is_users, modules):  # The list grows by their submodules.
            members = vars(module)
            variables = _Variables(members.get, [n for n in code.attributes if n in members])
            self._watch(variables, origin)
            modules += [v for v in variables if type(v) is ModuleType and v not in modules]


class _Variables:
    """The current values of some variables, which `get` reads."""

    def __init__(self, get: Callable[[Any], Any], names: Sequence[Any]) -> None:
        self._get, self._names = get, names

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return map(self._get, self._names)


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # It has no value yet.
        return None


def _in_slot(instance: Any, slot: MemberDescriptorType) -> Any:
    try:
        return slot.__get__(instance)
    except AttributeError:
        return None


def _items(container: Any) -> Namespace:
    return dict.values(container) if isinstance(container, dict) else container


def are_same_objects(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))
