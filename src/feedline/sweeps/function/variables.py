"""Digests of what a trial's variables hold beyond the objects that a checkpoint restores."""

import io
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from feedline.common.identity import Walker
from feedline.common.usercode import is_users
from feedline.data.loader.loader import Loader, has_equal_passes, place_of
from feedline.sweeps.function import tracking
from feedline.sweeps.function.frames import CLOCKS, UNKNOWN, is_feeding, is_trial

# What these libraries' objects hold goes out of the trial, and never back into its results.
_OUTPUTS = ("_csv.", "_thread.", "logging.", "tensorboardX.", "torch.distributed.")
SCALARS = (type(None), int, float, str)
_FEW_ITEMS = 64
_OF_EVERY_MODULE = {*vars(nn.Module()), "_compiled_call_impl"}


def read_clocks() -> list[Any]:
    """Read those whose values are too large to be mistaken for a setting or a loss."""
    return [clock() for clock in CLOCKS if clock not in (time.process_time, datetime.now)]


class Variables(Walker):
    """Walks values as `identify` does, but a tracked object counts by its name alone.

    A clock's reading counts as none, if it was taken after `began`. An untracked loader counts
    with its position, which its identity leaves out.
    """

    def __init__(
        self, tracked: Mapping[str, Any], loader: Loader | None, began: Sequence[Any]
    ) -> None:
        super().__init__({})
        self._loader, self._times = loader, list(zip(began, read_clocks(), strict=True))
        self._restored = {
            id(part): (name, path, type(part).__name__)
            for name, obj in tracked.items()
            for path, part in _restored_parts(obj)
        }
        self.unreadable: list[str] = []
        """The variables that hold something whose state cannot be read, such as a generator."""
        self.stateful: set[str] = set()
        """The variables that could be tracked as they are."""

    def add(self, name: str, value: Any) -> None:
        """Add a variable. A plain object of the user's gets a digest for each attribute."""
        if id(value) not in self._restored and hasattr(type(value), "load_state_dict"):
            self.stateful.add(name)
        elif id(value) not in self._restored and "." not in name and _is_plain_object(value):
            for key, item in vars(value).items():
                self.add(f"{name}.{key}", item)
            value = type(value)
        self.identity.is_complete = True
        self.add_variables({name: "unbound" if value is UNKNOWN else value})
        if not self.identity.is_complete:
            self.unreadable.append(name)

    def tokens(self, value: Any) -> Iterator[Any]:
        if isinstance(value, np.number):  # A checkpoint gives it back as Python's number.
            value = value.item()
        elif type(value) is datetime and value.year > 1970:
            value = value.timestamp()
        if self._is_reading(value):
            yield "a clock's reading"
        else:
            yield from super().tokens(value)

    def _is_reading(self, value: Any) -> bool:
        # A clock that counts from the machine's start may pass a round setting, such as 1000.0.
        if type(value) is not int and (type(value) is not float or value == round(value, 2)):
            return False
        return any(type(value) is type(now) and then <= value <= now for then, now in self._times)

    def compound(self, value: Any) -> Iterator[Any]:
        kind = type(value)
        if id(value) in self._restored:
            yield self._restored[id(value)]
        elif is_feeding(value, self._loader):
            yield "the loader's iterator"
        elif isinstance(value, nn.parallel.DistributedDataParallel):
            yield from self.tokens(value.module)
        elif isinstance(value, nn.Module):
            own = [*value.parameters(recurse=False), *value.buffers(recurse=False)]
            yield from self.tokens([kind, own, _attributes(value), list(value.children())])
        elif f"{kind.__module__}.".startswith(_OUTPUTS) or _is_output_file(value):
            yield kind.__name__
        elif isinstance(value, Loader):
            yield None if has_equal_passes(value) else place_of(value)
            yield from super().compound(value)
        elif kind in (dict, list, tuple) and len(value) <= _FEW_ITEMS:  # It may hold a reading.
            yield kind.__name__, len(value)
            for item in chain.from_iterable(value.items()) if kind is dict else value:
                yield from self.tokens(item)
        elif is_trial(value):
            yield from self.tokens(value.params)
        else:
            yield from super().compound(value)


def attributes_of(name: str, obj: Any) -> Iterator[tuple[str, Any, bool]]:
    """Yield what a tracked object holds that its `state_dict` may lack.

    Each is a dotted name, a value, and whether the object's own code seems to restore it.
    """
    owners: list[tuple[str, Any]] = []
    if isinstance(obj, nn.Module):
        owners += obj.named_modules(prefix=name)
    elif isinstance(obj, Loader) and not hasattr(obj.dataset, "state_dict"):
        for key, value in getattr(obj.dataset, "__dict__", {}).items():
            if not key.startswith("_") and (isinstance(value, SCALARS) or callable(value)):
                yield f"{name}.dataset.{key}", value, False
    elif is_users(type(obj)) and not isinstance(obj, torch.optim.Optimizer):
        owners.append((name, obj))
    for path, owner in owners:
        loads = (getattr(type(owner), m, None) for m in ("load_state_dict", "set_extra_state"))
        codes = filter(None, (getattr(load, "__code__", None) for load in loads))
        named = {key for code in codes for key in code.co_names}
        is_module = isinstance(owner, nn.Module)
        loads_all = not is_module and not named.isdisjoint({"__dict__", "setattr", "vars"})
        for key, value in _attributes(owner).items():
            yield f"{path}.{key}", value, loads_all or key in named


def _attributes(obj: Any) -> dict[str, Any]:
    """Return an object's attributes, without those that torch keeps in a module or scheduler."""
    items = dict(getattr(obj, "__dict__", {}))
    if isinstance(obj, nn.parallel.DistributedDataParallel):
        return {}
    if isinstance(obj, nn.Module):
        items |= dict(obj.named_buffers(recurse=False))
        if not is_users(type(obj)):
            return {
                key: value
                for key, value in items.items()
                if key[0] != "_" and key != "training" and isinstance(value, SCALARS)
            }
    return {key: value for key, value in items.items() if key not in _OF_EVERY_MODULE}


def _restored_parts(obj: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the objects that are restored in place with a tracked one, each with its path."""
    yield (), obj
    yield from tracking.parts_of(obj).items()
    if isinstance(obj, nn.Module):
        yield from obj.named_modules()
        yield from obj.named_parameters()
        saved = obj.state_dict().keys()
        yield from ((path, buffer) for path, buffer in obj.named_buffers() if path in saved)
    elif isinstance(obj, torch.optim.Optimizer):
        yield from enumerate(obj.param_groups)


def _is_plain_object(value: Any) -> bool:
    """Whether it is an instance of the user's classes alone, and all its state is in attributes."""
    kind: Any = type(value)
    is_plain = hasattr(value, "__dict__") and kind.__getstate__ is object.__getstate__
    return is_plain and all(map(is_users, kind.__mro__[:-1]))


def _is_output_file(value: Any) -> bool:
    return isinstance(value, io.IOBase) and (value.closed or value.writable())
