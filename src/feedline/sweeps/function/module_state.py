"""Undoing what a trial does to the user's imported modules, so that the next does not inherit it.

Otherwise a trial's history would depend on which trials its worker has run before. Objects are
restored in place, because other modules and libraries may hold them too. Caches stay filled if
nothing else has changed. Otherwise they are emptied too, as filling one may have set other values.
"""

import functools
import pickle
import random
import sys
from abc import ABC, abstractmethod
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from feedline.common.reach import are_same_objects
from feedline.common.usercode import is_installed, is_users
from feedline.sweeps.script.module_values import is_unfilled_cache

_MOST_ITEMS_TO_FOLLOW = 1000  # A longer container holds data, whose rows are not visited.
_MOST_BYTES = 1 << 28  # A larger model is not copied, since it may not fit twice.
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    torch.Generator: (
        lambda generator: generator.get_state().numpy(),
        lambda generator, state: generator.set_state(torch.from_numpy(state)),
    ),
    np.random.Generator: (
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
}


_CACHED_FUNCTION = type(functools.cache(int))


class _Saved(ABC):
    """An object's own content. `parts` are the objects in it, which are saved separately."""

    parts: Sequence[Any] = ()

    @abstractmethod
    def has_changed(self) -> bool: ...

    @abstractmethod
    def restore(self) -> None: ...

    def is_filled_cache(self) -> bool:
        """Whether that is all that has changed."""
        return False


class _CachedFunction(_Saved):
    def __init__(self, function: Any) -> None:
        self._function, self._misses = function, function.cache_info().misses

    def has_changed(self) -> bool:
        return bool(self._function.cache_info().misses != self._misses)

    def restore(self) -> None:
        self._function.cache_clear()
        self._misses = 0

    def is_filled_cache(self) -> bool:
        return True


class _Generator(_Saved):
    def __init__(self, generator: Any) -> None:
        self._get, self._put = _GENERATORS[type(generator)]
        self._generator, self._state = generator, self._get(generator)

    def has_changed(self) -> bool:
        return pickle.dumps(self._get(self._generator)) != pickle.dumps(self._state)

    def restore(self) -> None:
        self._put(self._generator, self._state)


class _Weights(_Saved):
    """The parameters and buffers of one layer."""

    def __init__(self, layer: torch.nn.Module) -> None:
        tensors = (*layer.parameters(recurse=False), *layer.buffers(recurse=False))
        plain = [each for each in tensors if type(each) in (torch.Tensor, torch.nn.Parameter)]
        plain = [each for each in plain if each.layout == torch.strided and each.is_leaf]
        self._copies = [(each, each.detach().clone(), each.requires_grad) for each in plain]

    def has_changed(self) -> bool:
        return not all(
            tensor.grad is None
            and (tensor.requires_grad, tensor.dtype) == (requires_grad, copy.dtype)
            and (tensor.is_meta or torch.equal(tensor.to(copy.device), copy))
            for tensor, copy, requires_grad in self._copies
        )

    def restore(self) -> None:
        for tensor, copy, requires_grad in self._copies:
            tensor.grad, tensor.data = None, copy.clone()
            tensor.requires_grad_(requires_grad)


class _Items(_Saved):
    def __init__(self, container: Any) -> None:
        self._container, self.parts = container, self._values(container)
        self._keys = list(container) if isinstance(container, dict) else None

    @staticmethod
    def _values(container: Any) -> list[Any]:
        return list(container.values() if isinstance(container, dict) else container)

    def has_changed(self) -> bool:
        is_renamed = self._keys is not None and self._keys != list(self._container)
        return is_renamed or not are_same_objects(self.parts, self._values(self._container))

    def restore(self) -> None:
        self._container.clear()
        if self._keys is not None:
            self._container.update(dict(zip(self._keys, self.parts, strict=True)))
        elif isinstance(self._container, set):
            self._container.update(self.parts)
        else:
            self._container.extend(self.parts)


class _Attributes(_Saved):
    """Leaves out modules, which an import may add."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._values = self._current()
        self.caches = {k: v for k, v in self._values.items() if is_unfilled_cache((k,), v)}
        self.parts = list(self._values.values())

    def _current(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self._owner).items()
            if not (name.startswith("__") or type(value) is ModuleType)
        }

    def has_changed(self) -> bool:
        return not are_same_objects(self.parts, list(self._current().values()))

    def is_filled_cache(self) -> bool:
        return are_same_objects(self.parts, list((self._current() | self.caches).values()))

    def restore(self) -> None:
        owner, now = self._owner, self._current()
        is_class = isinstance(owner, type)
        for name in now.keys() - self._values.keys():
            type.__delattr__(owner, name) if is_class else vars(owner).pop(name)
        if not is_class:
            vars(owner).update(self._values)
            return
        for name, value in self._values.items():
            if name not in now or now[name] is not value:
                type.__setattr__(owner, name, value)


class ModuleState:
    """The values of these modules, and of those of the user's that a trial imports."""

    def __init__(self, modules: Iterable[str]) -> None:
        self._modules, self._is_importing = set(modules), False
        self._caches: set[int] = set()
        """The ids of the containers that began as unfilled caches."""
        self._saved = self._save()

    @contextmanager
    def restored(self) -> Iterator[None]:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._restore()

    def _restore(self) -> None:
        changed = self._changed()
        if any(
            at not in self._caches and not s.is_filled_cache() for (at, _), s in changed.items()
        ):
            for saved in changed.values():
                saved.restore()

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

    def _changed(self) -> dict[tuple[int, type], _Saved]:
        return {key: saved for key, saved in self._saved.items() if saved.has_changed()}

    def _save(self) -> dict[tuple[int, type], _Saved]:
        modules = [sys.modules[name] for name in self._modules if name in sys.modules]
        found: dict[tuple[int, type], _Saved] = {}
        waiting: list[Any] = list(modules)
        while waiting:
            value = waiting.pop()
            if type(value) is tuple and len(value) <= _MOST_ITEMS_TO_FOLLOW:
                waiting += value
            for kind in self._kinds_of(value):
                if (key := (id(value), kind)) not in found:
                    found[key] = saved = kind(value)
                    if kind is _Attributes:
                        self._caches.update(map(id, saved.caches.values()))
                    if kind is _Attributes or len(saved.parts) <= _MOST_ITEMS_TO_FOLLOW:
                        waiting += saved.parts
                    if type(value) is FunctionType:
                        waiting += value.__defaults__ or ()
        return found

    def _kinds_of(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if issubclass(kind, torch.nn.Module):
            if sum(each.nbytes for each in value.parameters() if not is_lazy(each)) <= _MOST_BYTES:
                yield from (_Attributes, _Weights)
        elif kind is _CACHED_FUNCTION:
            if value.__module__ in self._modules:
                yield _CachedFunction
        elif kind in _GENERATORS:
            yield _Generator
        elif issubclass(kind, dict | list | set | deque):
            if kind.__module__ in ("builtins", "collections") or is_users(kind):
                yield _Items
        elif issubclass(kind, type | FunctionType):
            if value.__module__ in self._modules:
                yield _Attributes
        elif kind is ModuleType:
            if value.__name__ in self._modules:
                yield _Attributes
        elif kind in (SimpleNamespace, Namespace) or (
            kind.__module__ in self._modules and kind.__dictoffset__
        ):
            yield _Attributes
