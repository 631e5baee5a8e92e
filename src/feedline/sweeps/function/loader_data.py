"""What may change in a tracked loader's data, which no state of the loader holds.

Data changes only through code that holds it. If a variable does, it counts as that variable. That
leaves code that takes `loader.dataset`, and the dataset's own code. The arrays and containers may
be large, so they are compared only if there is such code, and only when a checkpoint is taken.
"""

import re
from collections.abc import Iterator
from itertools import chain
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch

from feedline.common.bytecode import FunctionCode, instructions, nested
from feedline.common.generators import GENERATORS
from feedline.common.identity import Identified, StandIn
from feedline.common.usercode import is_users
from feedline.data.loader.loader import Loader
from feedline.sweeps.function.uses import Uses
from feedline.sweeps.function.variables import SCALARS

_OPTIONS = ("sampler", "batch_sampler", "collate_fn", "transform", "drop_last")
_READING = ("__getitem__", "__getitems__", "__call__")
_WRAPPERS = ("torch.utils.data.dataset.", "torchvision.transforms.")
_CONTAINERS = (np.ndarray, torch.Tensor, dict, list, tuple, set)
_FEW_ITEMS, _DEPTH = 32, 6
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR", "STORE_GLOBAL")
_CHANGES = re.compile(
    r"[a-z]\w*[a-z]_|out|inplace|append|extend|insert|pop\w*|remove|clear|update|setdefault|add"
    r"|shuffle|sort|reverse|rotate|fill|put|copyto|at"
)
_DRAWS = re.compile(r"rand|choice|shuffle|uniform|normal$|bernoulli", re.IGNORECASE)


class LoaderData:
    """Finds the parts of one loader's data and options to compare, each with a dotted name."""

    def __init__(self, name: str, loader: Loader, uses: Uses, restored: set[int]) -> None:
        self.small: dict[str, Any] = {}
        self.large: dict[str, Any] = {}
        self.tracked: set[int] = set()
        """The ids of the tracked objects, or parts of them, that reading the data may use."""
        self.changing: dict[str, bool] = {}
        """What changes with each row that is read, and whether it is tracked."""
        workers = loader._options.workers
        self.has_workers, self.keeps_workers = bool(workers.num_workers), workers.persistent_workers
        self._restored, self._seen, self._held = restored, set[int](), dict[str, Any]()
        self._code: list[CodeType] = []
        self._words: set[str] = set()

        dataset, options = loader._stands_for()
        for key in _OPTIONS:
            if key in uses.attributes:
                self.small[f"{name}.{key}"] = options.get(key)
            elif key in ("collate_fn", "transform"):
                self._visit(f"{name}.{key}", options.get(key), 1)
        added = (vars(loader).keys() - loader._shown.keys()) & uses.attributes
        self.small |= {f"{name}.{k}": vars(loader)[k] for k in sorted(added) if k[0] != "_"}
        is_saved = hasattr(dataset, "state_dict") and hasattr(dataset, "__iter__")  # By the loader.
        if not is_saved and not self._is_tracked(f"{name}.dataset", dataset):
            self._visit_dataset(f"{name}.dataset", dataset, is_reached=uses.reaches_data)
        if self._changes_itself():
            draws = any(map(_DRAWS.search, self._words))  # A cache of draws is no mere cache.
            self.large |= {
                path: value
                for path, value in self._held.items()
                if draws or not re.search("cache|memo", path.rpartition(".")[2], re.IGNORECASE)
            }

    def _is_tracked(self, path: str, value: Any) -> bool:
        if id(value) not in self._restored:
            return False
        self.tracked.add(id(value))
        if _counts_rows(type(value)):
            self.changing[path] = True
        return True

    def _visit_dataset(self, path: str, dataset: Any, *, is_reached: bool) -> None:
        is_opaque = isinstance(dataset, Identified | StandIn)
        attributes = {} if is_opaque else getattr(dataset, "__dict__", {})
        if is_reached and (not attributes or isinstance(dataset, dict | list)):
            self.large[path] = dataset
        self._note_object(path, dataset)
        for key, value in attributes.items():
            is_own = not key.startswith("_") or (is_users(type(dataset)) and value is not None)
            if is_own and (isinstance(value, SCALARS) or callable(value)):
                self.small[f"{path}.{key}"] = value
            elif is_reached:
                self.large[f"{path}.{key}"] = value
            if is_own:
                self._visit(f"{path}.{key}", value, 1)

    def _visit(self, path: str, value: Any, depth: int) -> None:
        kind = type(value)
        if isinstance(value, SCALARS):
            if value is True:
                self._words.add(path.rpartition(".")[2])  # As in Normalize(inplace=True).
            if value is not None:
                self.small[path] = value
            return
        if id(value) in self._seen or depth > _DEPTH or _is_stored_elsewhere(value):
            return
        self._seen.add(id(value))
        if kind in GENERATORS:  # The loader seeds it for each row, so only the loop advances it.
            self.small[path] = value
        elif self._is_tracked(path, value):
            return
        elif isinstance(value, FunctionType):
            if is_users(value):
                self._note_function(value)
                if _has(value.__code__, ("STORE_DEREF", "STORE_GLOBAL")):
                    self._held[path] = value
        elif kind in (list, tuple) and len(value) <= _FEW_ITEMS and any(map(_is_open, value)):
            for index, item in enumerate(value):
                self._visit(f"{path}[{index}]", item, depth + 1)
        elif isinstance(value, _CONTAINERS):
            self._held[path] = value
        elif _is_open(value):
            self._note_object(path, value)
            for key, item in vars(value).items():
                if not (isinstance(value, torch.nn.Module) and key.startswith("_")):
                    self._visit(f"{path}.{key}", item, depth + 1)

    def _note_object(self, path: str, value: Any) -> None:
        self._words.add(type(value).__name__)
        for key, method in _methods(type(value)):
            if key not in ("__init__", "load_state_dict"):
                self._note_function(method)
        if _counts_rows(type(value)):
            self.changing[path] = False

    def _note_function(self, function: FunctionType) -> None:
        self._code += nested(function.__code__)
        for name, value in FunctionCode.of(function).variables.items():
            if isinstance(value, (*_CONTAINERS, FunctionType, *GENERATORS)):
                self._visit(f"{function.__qualname__}'s {name}", value, _DEPTH)

    def _changes_itself(self) -> bool:
        for code in self._code:
            keywords = (each for each in code.co_consts if type(each) is tuple)
            self._words.update(map(str, chain(code.co_names, *keywords)))
        return any(map(_CHANGES.fullmatch, self._words)) or any(
            _has(code, (*_STORES, "STORE_DEREF")) or any(map(_is_in_place, instructions(code)))
            for code in self._code
        )


def _is_open(value: Any) -> bool:
    """Whether its attributes are worth a look: it is the user's, or may wrap what is."""
    kind = type(value)
    is_known = is_users(kind) or f"{kind.__module__}.".startswith(_WRAPPERS)
    return isinstance(value, FunctionType) or (is_known and hasattr(value, "__dict__"))


def _is_stored_elsewhere(value: Any) -> bool:
    is_fixed = isinstance(value, np.ndarray) and not value.flags.writeable
    return is_fixed or isinstance(value, np.memmap | Identified | StandIn)


def _has(code: CodeType, opnames: tuple[str, ...]) -> bool:
    return any(step.opname in opnames for step in instructions(code))


def _is_in_place(step: Any) -> bool:
    return bool(step.opname == "BINARY_OP" and step.argrepr.endswith("="))


def _methods(kind: type) -> Iterator[tuple[str, FunctionType]]:
    for each in filter(is_users, kind.__mro__):
        yield from ((key, f) for key, f in vars(each).items() if isinstance(f, FunctionType))


def _counts_rows(kind: type) -> bool:
    return any(key in _READING and _counts(method.__code__) for key, method in _methods(kind))


def _counts(code: CodeType) -> bool:
    """Whether it has a statement such as `self.calls += 1` or `self.seen[index] += 1`."""
    lines: dict[int | None, list[Any]] = {}
    for step in instructions(code):
        lines.setdefault(step.positions and step.positions.lineno, []).append(step)
    return any(
        steps[0].argval == "self" and any(map(_is_in_place, steps)) for steps in lines.values()
    )
