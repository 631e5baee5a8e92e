"""Telling a row's own part of a dataset from what all of its rows share.

Most datasets list their rows' paths and labels, and read those lists only as `self.labels[index]`.
Where the bytecode proves that, a row's key needs only its own entries. So a corrected label costs
one row, and no pass has to hash the lists.
"""

import copyreg
import dis
import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import PosixPath
from types import CodeType, FunctionType, NoneType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from feedline.common.bytecode import instructions
from feedline.common.identity import Identified, StandIn, identify
from feedline.data.rows import SeededDataset, length_of, reads_like

_PLAIN = {NoneType, bool, int, float, str, bytes, PosixPath}
_NUMBERS = {int, float}
_DEEPEST = 6
_SEES_VARIABLES = {"eval", "exec", "locals", "super", "vars", "_getframe", "currentframe"}
_CUSTOM = ("__getattribute__", "__getitems__", "__reduce__", "__reduce_ex__")


@dataclass(frozen=True)
class Parts:
    """A row depends on `shared`, and on what `entries` returns for its index.

    `caches` are the cached datasets that `shared` leaves out.
    """

    shared: Any
    entries: Callable[[Any], Any] | None = None
    caches: list[Any] = field(default_factory=list)


def parts_of(dataset: Any, depth: int = _DEEPEST) -> Parts:
    kind = type(dataset)
    if kind is list or kind is tuple:
        if dataset and _is_plain(dataset[0]):
            return Parts("rows", dataset.__getitem__)
    elif kind is np.ndarray or kind is torch.Tensor:
        if dataset.ndim == 1 and len(dataset) and _is_plain(dataset[:1].tolist()):
            return Parts((kind, str(dataset.dtype)), lambda index: dataset[index].tolist())
    elif not depth:
        pass
    elif isinstance(dataset, SeededDataset) and hasattr(kind, "__wrapped__"):
        inner = parts_of(dataset.__wrapped__, depth - 1)  # type: ignore[attr-defined]
        return Parts(inner.shared, inner.entries, [dataset, *inner.caches])
    elif reads_like(dataset, Subset):
        inner, rows = parts_of(dataset.dataset, depth - 1), dataset.indices
        if (entries := inner.entries) is not None:
            return Parts(
                (kind, inner.shared), lambda at: [int(rows[at]), entries(rows[at])], inner.caches
            )
    elif found := _parts_of_attributes(dataset, depth):
        return found
    return Parts(dataset)


def written(entry: Any) -> str:
    """Write a row's entries in a way that all processes agree on."""
    is_plain = type(entry) in _PLAIN or _is_plain(entry)
    return ascii(entry) if is_plain else identify(entry=entry).digest


def texts_in(entry: Any, depth: int = _DEEPEST) -> list[str]:
    """Return the strings and paths among a row's entries."""
    if isinstance(entry, (str, PosixPath)):
        return [str(entry)]
    if depth and isinstance(entry, (list, tuple, dict)):
        items = entry.values() if isinstance(entry, dict) else entry
        if not _NUMBERS.issuperset(map(type, items)):
            return [text for item in items for text in texts_in(item, depth - 1)]
    return []


def _is_plain(value: Any, depth: int = _DEEPEST) -> bool:
    """Whether `ascii` shows all of the value."""
    kind = type(value)
    if kind is dict:
        value = [*value, *value.values()]
    elif kind is not list and kind is not tuple:
        return kind in _PLAIN or (isinstance(value, np.number) and value.itemsize <= 8)
    if _PLAIN.issuperset(map(type, value)):
        return True
    return depth > 0 and all(_is_plain(item, depth - 1) for item in value)


def _parts_of_attributes(dataset: Any, depth: int) -> Parts | None:
    if (state := _state_of(dataset)) is None or (uses := _uses(dataset)) is None:
        return None
    shared, readers, caches = dict(state), [], []
    for name, value in state.items():
        # A list that no row reads, such as ImageFolder's `targets`, is corrected with the others.
        is_beside = name not in uses and type(value) is list and len(value) == length_of(dataset)
        if (is_beside or uses.get(name)) and value is vars(dataset).get(name):
            inner = parts_of(value, depth - 1)
            if inner.entries is not None:
                shared[name] = inner.shared
                readers += [] if is_beside else [inner.entries]
                caches += inner.caches
    if not readers:
        return None
    if len(readers) == 1:
        return Parts((type(dataset), shared), readers[0], caches)
    return Parts((type(dataset), shared), lambda at: [read(at) for read in readers], caches)


def _state_of(dataset: Any) -> Mapping[str, Any] | None:
    """Return the attributes that the dataset would pickle, if they are all that identifies it."""
    kind = type(dataset)
    is_custom = any(
        getattr(kind, name, None) is not getattr(object, name, None) for name in _CUSTOM
    )
    is_special = isinstance(dataset, Identified | StandIn | list | dict | tuple)
    if not (is_custom or is_special or kind in copyreg.dispatch_table):
        with suppress(Exception):
            if type(state := dataset.__getstate__()) is dict:
                return state
    return None


def _uses(dataset: Any) -> dict[str, bool] | None:
    """Return the attributes that `__getitem__` can reach, or None if it may reach any.

    Each comes with whether it is only ever read at the row's index.
    """
    kind, own = type(dataset), getattr(dataset, "__dict__", {})
    uses: dict[str, bool] = {}
    methods = [inspect.getattr_static(kind, "__getitem__", None)]
    for method in methods:  # The list grows by those that they call.
        if type(method) is not FunctionType or (found := _uses_in(method.__code__)) is None:
            return None
        for name, at_index in found.items():
            uses[name] = uses.get(name, True) and at_index and method is methods[0]
            member = inspect.getattr_static(kind, name, None)
            if name == "__getitem__" or (name not in own and not hasattr(kind, name)):
                return None
            if isinstance(member, property | cached_property):
                member = member.fget if isinstance(member, property) else member.func
            if hasattr(member, "__get__") and not isinstance(member, staticmethod | classmethod):
                uses[name] = False
                methods += [] if member in methods else [member]
    return uses


@lru_cache(maxsize=256)
def _uses_in(code: CodeType) -> dict[str, bool] | None:
    """Return the attributes of `self` that a method names, or None if it passes `self` on."""
    self, index, *_ = *code.co_varnames[: code.co_argcount], None, None
    if self is None or self in code.co_cellvars or _SEES_VARIABLES.intersection(code.co_names):
        return None
    steps = [step for instruction in instructions(code) for step in _steps(instruction)]
    keeps_index = index not in code.co_cellvars and ("store", index) not in steps
    uses: dict[str, bool] = {}
    for place, step in enumerate(steps):
        if step == ("store", self):
            return None
        if step == ("load", self):
            (action, name), following = steps[place + 1], steps[place + 2 : place + 4]
            if action != "attribute":
                return None
            at_index = keeps_index and following == [("load", index), ("subscript", None)]
            uses[name] = uses.get(name, True) and at_index
    return uses


def _steps(instruction: dis.Instruction) -> list[tuple[str, Any]]:
    """Describe an instruction alike for all versions of Python, some of which join two in one."""
    name, value = instruction.opname, instruction.argval
    if "_FAST" in name:
        actions = ["load" if "LOAD" in part else "store" for part in name.split("_FAST")[:-1]]
        return list(zip(actions, value if isinstance(value, tuple) else [value], strict=False))
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        return [("attribute", value)]
    if name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
        return [("subscript", None)]
    return [("other", None)]
