"""Undoing what a trial does to the user's imported modules, so that the next does not inherit it.

Otherwise a trial's history would depend on which trials its worker has run before. Objects are
restored in place, because other modules and libraries may hold them too. Caches stay filled if
nothing else has changed. Otherwise they are emptied too, as filling one may have set other values.

Large arrays and data are known only by a digest. A trial that changes them costs a fresh worker.
"""

import functools
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import PosixPath
from types import FunctionType, ModuleType, NoneType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from feedline.common.generators import GENERATORS
from feedline.common.usercode import is_installed, is_users
from feedline.sweeps.function.environ import Environ
from feedline.sweeps.function.saved_objects import (
    SavedAttributes,
    SavedBytes,
    SavedCachedFunction,
    SavedDigest,
    SavedGenerator,
    SavedItems,
    SavedObject,
    SavedTensor,
    items_of,
)
from feedline.sweeps.script.module_values import digest_of_value

_MOST_ITEMS_TO_FOLLOW = 1000  # A longer container holds data, whose rows are not saved one by one.
_MOST_BYTES_TO_COPY = 1 << 28  # More may not fit into memory twice.
_IMMUTABLE = {NoneType, bool, int, float, str, bytes, PosixPath}
_OPEN = (
    *(SimpleNamespace, Namespace, torch.nn.Module, ConcatDataset, Subset, TensorDataset),
    *(torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
)
"""The libraries' classes whose attributes are saved."""
_CACHED_FUNCTION = type(functools.cache(int))


class ModuleState:
    """The values of these modules, and of those of the user's that a trial imports."""

    def __init__(self, modules: Iterable[str], environ: Environ) -> None:
        self._environ = environ
        self._modules, self._is_importing = set(modules), False
        self._caches: set[int] = set()
        """The ids of the containers that began as unfilled caches."""
        self._saved = self._save()

    @contextmanager
    def restored(self, retire: Callable[[], None]) -> Iterator[None]:
        """Call `retire` if something cannot be put back."""
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            if not self._restore():
                retire()

    def _restore(self) -> bool:
        changed = self._changed()
        if self._modules.isdisjoint(self._environ.setters) and all(
            at in self._caches or saved.is_filled_cache() for (at, _), saved in changed.items()
        ):
            return True
        restorable = [saved for saved in changed.values() if saved.can_restore()]
        for saved in restorable:
            saved.restore()
        return len(restorable) == len(changed)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Find a module as Python would, and have its import count as part of the saved state."""
        spec = PathFinder.find_spec(name, path, target)
        loader = spec and spec.loader
        if type(loader) is SourceFileLoader and not is_installed(loader.path):
            vars(loader)["exec_module"] = lambda module: self._execute(loader, module)
        return spec

    def _execute(self, loader: SourceFileLoader, module: ModuleType) -> None:
        """A module is imported only once, so what it adds to another's registry has to stay."""
        del vars(loader)["exec_module"]
        if not is_users(module):  # It is feedline's own.
            return loader.exec_module(module)
        self._modules.add(module.__name__)
        if self._is_importing:
            return loader.exec_module(module)
        self._is_importing, by_trial = True, self._changed()
        try:
            return loader.exec_module(module)
        finally:
            self._is_importing, self._saved = False, self._save() | by_trial

    def _changed(self) -> dict[tuple[int, type], SavedObject]:
        return {key: saved for key, saved in self._saved.items() if saved.has_changed()}

    def _save(self) -> dict[tuple[int, type], SavedObject]:
        modules = [sys.modules[name] for name in self._modules if name in sys.modules]
        found: dict[tuple[int, type], SavedObject] = {}
        met: dict[int, Any] = {}
        waiting: list[Any] = list(modules)
        self._bytes_to_copy = _MOST_BYTES_TO_COPY
        while waiting:
            if type(value := waiting.pop()) in _IMMUTABLE or id(value) in met:
                continue
            met[id(value)] = value
            if type(value) is tuple and len(value) <= _MOST_ITEMS_TO_FOLLOW:
                waiting += value
            elif isinstance(value, np.ndarray) and isinstance(value.base, np.ndarray):
                waiting += [value.base] * value.flags.writeable
                continue
            for saved in self._saved_parts_of(value):
                found[id(value), type(saved)] = saved
                if isinstance(saved, SavedAttributes):
                    self._caches.update(map(id, saved.caches.values()))
                if isinstance(saved, SavedAttributes) or len(saved.parts) <= _MOST_ITEMS_TO_FOLLOW:
                    waiting += saved.parts
                if type(value) is FunctionType:
                    waiting += value.__defaults__ or ()
        return found

    def _saved_parts_of(self, value: Any) -> Iterator[SavedObject]:
        kind = type(value)
        if issubclass(kind, torch.Tensor | torch.UntypedStorage | np.ndarray):
            yield from self._saved_array(value)
        elif kind is _CACHED_FUNCTION:
            if value.__module__ in self._modules:
                yield SavedCachedFunction(value)
        elif kind in GENERATORS:
            yield SavedGenerator(value)
        elif issubclass(kind, dict | list | set | deque | tuple):
            if kind.__module__ in ("builtins", "collections") or is_users(kind):
                yield from () if issubclass(kind, tuple) else [SavedItems(value)]
                if len(value) > _MOST_ITEMS_TO_FOLLOW and _has_mutable_items(value):
                    yield SavedDigest(value, _digest_of_items)
        elif issubclass(kind, type | FunctionType):
            if value.__module__ in self._modules:
                yield SavedAttributes(value)
        elif kind is ModuleType:
            if value.__name__ in self._modules:
                yield SavedAttributes(value)
        elif (pandas := sys.modules.get("pandas")) and kind in (pandas.DataFrame, pandas.Series):
            yield SavedDigest(value, _digest_of_frame)
        elif issubclass(kind, _OPEN) or (kind.__module__ in self._modules and kind.__dictoffset__):
            yield SavedAttributes(value)

    def _saved_array(self, value: Any) -> Iterator[SavedObject]:
        if isinstance(value, torch.Tensor):
            is_plain = type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
            if is_lazy(value):
                yield SavedDigest(value, is_lazy)
            elif is_plain and value.layout == torch.strided and not value.is_nested:
                yield from [SavedTensor(value)] if value.is_leaf else ()
            return
        if isinstance(value, np.ndarray):
            is_file = isinstance(value, np.memmap) and value.mode != "c"  # It is never restored.
            if is_file or not (value.flags.writeable and value.nbytes):
                return
            if value.dtype.hasobject or not value.flags.forc:
                yield SavedDigest(value, digest_of_value)
                return
        size = value.nbytes if isinstance(value, np.ndarray) else value.nbytes()
        keeps_copy = size <= self._bytes_to_copy
        self._bytes_to_copy -= size * keeps_copy
        yield SavedBytes(value, keeps_copy=keeps_copy)


def _has_mutable_items(container: Any) -> bool:
    items = items_of(container)
    while (kinds := set(map(type, items)) - _IMMUTABLE) == {tuple}:
        items = [cell for item in items if type(item) is tuple for cell in item]
    return bool(kinds)


def _digest_of_items(container: Any) -> str:
    return digest_of_value(items_of(container))


def _digest_of_frame(frame: Any) -> str:
    """Its pickle would change with the way in which pandas has arranged the columns."""
    columns = frame.items() if frame.ndim == 2 else [(frame.name, frame)]
    return digest_of_value([frame.index.array, *((name, each.array) for name, each in columns)])
