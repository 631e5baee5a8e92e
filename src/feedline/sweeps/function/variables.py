"""Digests of what a trial's variables hold beyond the objects that a checkpoint restores."""

import io
import re
import sys
import threading
import time
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache, partial
from itertools import chain
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from feedline.common.bytecode import instructions, nested
from feedline.common.generators import GENERATORS
from feedline.common.identity import Walker, digest_of
from feedline.common.usercode import is_users
from feedline.data.loader.access import has_equal_passes, place_of, seed_of
from feedline.data.loader.loader import Loader
from feedline.sweeps.function import tracking
from feedline.sweeps.function.frames import CLOCKS, UNKNOWN, is_bar, is_feeding, is_trial
from feedline.sweeps.function.tracked_generators import spawned_by
from feedline.sweeps.function.uses import Uses

# What these libraries' objects hold goes out of the trial, and never back into its results.
_OUTPUTS = ("_csv.", "_thread.", "logging.", "tensorboardX.", "torch.distributed.")
_IN_MEMORY, _CACHED_FUNCTION = (io.BytesIO, io.StringIO), type(cache(int))
_READING_BACK = {"getbuffer", "getvalue", "seek"}
_DRAWING = re.compile(r"rand.*|(choice|normal|uniform|shuffle|permutation|multinomial)_?")
SCALARS = (type(None), int, float, str)
_FEW_ITEMS = 64
_OF_EVERY_MODULE = {*vars(nn.Module()), "_compiled_call_impl"}
_OF_EVERY_OPTIMIZER = {
    *("state", "param_groups", "step", "_opt_called", "_numel_cache", "_zero_grad_profile_name"),
    "_warned_capturable_if_run_uncaptured",
}
_OF_MODULES_WITH_MODES = ("p", "dropout", "running_mean")
_OF_EVERY_TRIAL = {"_run", "params", "number", "seed", "device"}
_HOOKS = (
    *("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"),
    *("_post_accumulate_grad_hooks", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"),
)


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
        self.fixes: dict[str, str] = {}
        """What to do about each variable that does not belong in a tracked dict."""
        self.uses = Uses()
        self._arguments = tracked, loader, began
        self._name, self._meets_tracked = "", False
        self._in_doubt: dict[int, tuple[str, Any]] = {}
        """The bars, buffers, caches and tensors with gradients, each with its variable."""

    def add(self, name: str, value: Any) -> None:
        """Add a variable. A plain object of the user's gets a digest for each attribute."""
        is_trackable = hasattr(type(value), "load_state_dict") or type(value) in GENERATORS
        if id(value) not in self._restored and is_trackable:
            key = name.rpartition(".")[2]
            self.fixes[name] = f"Add trial.track({key}={name}) before the loop."
        elif id(value) not in self._restored and "." not in name and _is_plain_object(value):
            for key, item in vars(value).items():
                self.add(f"{name}.{key}", item)
            value = type(value)
        self.identity.is_complete, self._name = True, name
        self.add_variables({name: "unbound" if value is UNKNOWN else value})
        if not self.identity.is_complete:
            self.unreadable.append(name)

    def digest(self, value: Any) -> tuple[str, bool]:
        """Return one digest of a value and all that it uses, and whether that is all its state."""
        alone = Variables(*self._arguments)
        alone.add_variables({"value": value})
        return digest_of(alone.identity.values.items()), alone.identity.is_complete

    @property
    def restored(self) -> set[int]:
        """The ids of the tracked objects and of their parts."""
        return set(self._restored)

    def note_code(
        self, code: CodeType, namespace: Mapping[str, Any], own: Mapping[str, Any]
    ) -> None:
        """Note what some code uses, and add the globals that it sets, which others may read."""
        hidden = {name for each in nested(code) for name in each.co_varnames}
        self.uses.note(code, ChainMap({**dict.fromkeys(hidden), **own}, namespace))  # type: ignore[arg-type]
        for step in chain.from_iterable(map(instructions, nested(code))):
            if step.opname == "STORE_GLOBAL":
                self.add_variables({step.argval: namespace.get(step.argval)})

    def add_structure(self, name: str, obj: Any) -> None:
        """Add the classes and the hooks in a tracked object, which no `state_dict` holds."""
        parts = [obj, *tracking.parts_of(obj).values()]
        if isinstance(obj, nn.Module):
            parts = list(obj.modules())
        if spawned := sum(spawned_by(part) for part in parts if type(part) in GENERATORS):
            self.add(path := f"{name}'s children", spawned)
            self.fixes[path] = "Spawn generators before the loop, and track them."
        if functions := _functions_in(obj):
            self.add(f"{name}'s functions", functions)
        kinds = [k for k in map(type, parts) if issubclass(k, nn.Module) or is_users(k)]
        parts += obj.parameters() if isinstance(obj, nn.Module) else ()
        hooks = [(index, found) for index, part in enumerate(parts) if (found := _hooks(part))]
        for key, value in (("layers", kinds), ("hooks", hooks)):
            path = f"{name}'s {key}"
            if value or isinstance(obj, nn.Module):
                self.add(path, value)
            self.fixes[path] = (
                f"Set up the {key} before the loop, and keep what they change in a tracked dict."
            )

    def add_dicts(self) -> None:
        """Add what a checkpoint loses of the tracked dicts, since it restores plain copies."""
        tracked = self._arguments[0]
        for name, obj in tracked.items():
            if kinds := tracking.special_dicts(obj):
                self.add(path := f"{name}'s classes", kinds)
                self.fixes[path] = "Put only plain dicts into a tracked dict during the loop."
            if paths := tracking.views_of_weights(obj, tracked.values()):
                self.add(path := f"{name}[{paths[0][0]!r}]", repr(paths))
                self.fixes[path] = (
                    "It shares its memory with a tracked model or optimizer, and so follows the "
                    "training. Keep a copy, as from copy.deepcopy(model.state_dict())."
                )

    def add_read_back(self) -> None:
        """Add what the code that was met may read of bars, buffers, caches and gradients."""
        for name, value in list(self._in_doubt.values()):
            if isinstance(value, _IN_MEMORY):
                is_log = _READING_BACK.isdisjoint(self.uses.attributes)
                content = value.getvalue()[value.tell() if is_log else 0 :]
                self.add_part(name, self.tokens([content, is_log or value.tell()]))
            elif type(value) is _CACHED_FUNCTION:
                if self._depends_on_the_moment(value.__wrapped__):
                    path = f"{value.__name__}'s cache"
                    self.add(path, value.cache_info().currsize)
                    self.fixes[path] = "Keep what that function returns in a tracked dict."
            elif type(value) is torch.Tensor:
                if "grad" in self.uses.attributes:
                    self.add(f"{name}.grad", value.grad)
            elif self.uses.reads_a_count:
                self.add(path := f"{name}.n", getattr(value, "n", None))
                self.fixes[path] = "Count with loader.current.step, or in a tracked dict."

    def _depends_on_the_moment(self, function: Any) -> bool:
        alone = Variables(*self._arguments)
        alone.add_variables({"function": function})
        return alone._meets_tracked or any(map(_DRAWING.fullmatch, alone.uses.attributes))

    def add_modules(self) -> None:
        """Add what the code that was met may use of the user's modules that were met."""
        done, uses = None, self.uses
        while done != (done := (len(uses.modules), len(uses.attributes))):
            for module in list(uses.modules.values()):
                self._add_attributes(module, sorted(uses.attributes), set())

    def _function(self, function: FunctionType) -> Iterator[Any]:
        self.note_code(function.__code__, function.__globals__, _closure_of(function))
        yield from super()._function(function)
        yield from self.tokens(vars(function))

    def tokens(self, value: Any) -> Iterator[Any]:
        if type(value) is datetime and value.year > 1970:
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
        is_buffer = isinstance(value, _IN_MEMORY) and not _is_closed_or_standard(value)
        has_grad = kind is torch.Tensor and value.is_leaf and value.grad is not None
        if is_buffer or has_grad or kind is _CACHED_FUNCTION or is_bar(kind):
            self._in_doubt.setdefault(id(value), (self._name, value))
        if id(value) in self._restored:
            self._meets_tracked = True
            yield self._restored[id(value)]
        elif is_feeding(value, self._loader):
            yield "the loader's iterator"
        elif isinstance(value, nn.parallel.DistributedDataParallel):
            yield from self.tokens(value.module)
        elif isinstance(value, nn.Module):
            own = [*value.parameters(recurse=False), *value.buffers(recurse=False)]
            hooks = list(map(_hooks, [value, *own]))
            has_modes = is_users(kind) or any(hasattr(value, n) for n in _OF_MODULES_WITH_MODES)
            yield from ["eval"] if has_modes and not value.training else ()
            yield from self.tokens([kind, own, hooks, _attributes(value), list(value.children())])
        elif isinstance(value, ModuleType):
            yield self.uses.modules.setdefault(value.__name__, value).__name__
        elif isinstance(value, threading.local):
            yield from self.tokens([kind, vars(value)])
        elif f"{kind.__module__}.".startswith(_OUTPUTS) or _is_output_file(value):
            yield kind.__name__
        elif isinstance(value, Loader):
            yield None if has_equal_passes(value) else (place_of(value), seed_of(value))
            yield from super().compound(value)
        elif kind in (dict, list, tuple) and len(value) <= _FEW_ITEMS:  # It may hold a reading.
            yield kind.__name__, len(value)
            for item in chain.from_iterable(value.items()) if kind is dict else value:
                yield from self.tokens(item)
        elif is_trial(value):
            yield from self.tokens(value.params)
            added = vars(value).keys() - _OF_EVERY_TRIAL
            self.add_variables({f"trial.{key}": vars(value)[key] for key in sorted(added)})
        else:
            yield from super().compound(value)


def attributes_of(name: str, obj: Any, used: Container[str]) -> Iterator[tuple[str, Any, bool]]:
    """Yield what a tracked object holds that its `state_dict` may lack.

    Each is a dotted name, a value, and whether the object's own code seems to restore it.
    `used` has the attributes that the user's code names.
    """
    owners: list[tuple[str, Any]] = []
    if isinstance(obj, nn.Module):
        owners += obj.named_modules(prefix=name)
        for path, parameter in obj.named_parameters(prefix=name):
            yield from ((f"{path}.{k}", v, False) for k, v in vars(parameter).items() if k in used)
    elif is_users(type(obj)) or isinstance(obj, torch.optim.Optimizer):
        owners.append((name, obj))
    for path, owner in owners:
        loads = (getattr(type(owner), m, None) for m in ("load_state_dict", "set_extra_state"))
        codes = filter(None, (getattr(load, "__code__", None) for load in loads))
        named = {key for code in codes for key in code.co_names}
        is_own = not isinstance(owner, nn.Module) and _loads_by_itself(owner)
        loads_all = is_own and not named.isdisjoint({"__dict__", "setattr", "vars"})
        for key, value in _attributes(owner, used).items():
            yield f"{path}.{key}", value, loads_all or key in named


def _loads_by_itself(obj: Any) -> bool:
    return getattr(type(obj), "load_state_dict", None) is not torch.optim.Optimizer.load_state_dict


def _attributes(obj: Any, used: Container[str] = ()) -> dict[str, Any]:
    """Return an object's attributes, without those that torch keeps in a module or scheduler."""
    items = dict(getattr(obj, "__dict__", {}))
    if isinstance(obj, nn.parallel.DistributedDataParallel):
        return {}
    if isinstance(obj, torch.optim.Optimizer):
        return _attributes_of_optimizer(obj, used)
    if isinstance(obj, nn.Module):
        if not is_users(type(obj)):
            items = {
                key: value
                for key, value in items.items()
                if key[0] != "_" and (isinstance(value, SCALARS) or key in used)
                if getattr(value, "grad_fn", None) is None  # As `weight_norm` computes a weight.
            }
        items |= dict(obj.named_buffers(recurse=False))
    return {key: value for key, value in items.items() if key not in _OF_EVERY_MODULE}


def _attributes_of_optimizer(optimizer: Any, used: Container[str]) -> dict[str, Any]:
    """Return those such as a counter, slow weights, or an inner optimizer with its own state."""
    items: dict[str, Any] = {}
    for key, value in vars(optimizer).items():
        if key in _OF_EVERY_OPTIMIZER or key.startswith("_optimizer_"):
            continue
        if isinstance(value, torch.optim.Optimizer):
            items |= {} if value.state is optimizer.state else {key: value}
        elif key == "defaults":  # Loading a state adds that entry.
            kept = {k: v for k, v in value.items() if k != "differentiable"}
            items |= {key: kept} if key in used else {}
        elif key in used or is_users(type(optimizer)):
            items[key] = value
    return items


def _functions_in(obj: Any) -> list[Any]:
    """Return the user's functions that a scheduler or an averaged model calls."""
    calls = torch.optim.lr_scheduler.LRScheduler, torch.optim.swa_utils.AveragedModel
    held = vars(obj).values() if isinstance(obj, calls) else ()
    items = chain.from_iterable(each if type(each) is list else [each] for each in held)
    return [
        found
        for item in items
        for found in ([item] if type(item) is FunctionType else _functions_in(item))
        if is_users(found)
    ]


def _hooks(owner: Any) -> list[Any]:
    """Return the hooks of a module, a tensor or an optimizer. A library's count by their class."""
    if not isinstance(owner, nn.Module | torch.Tensor | torch.optim.Optimizer):
        return []
    found = []
    for name in _HOOKS:
        for hook in (getattr(owner, name, None) or {}).values():
            kind = type(getattr(hook, "__self__", hook))
            is_read = kind in (FunctionType, partial) or is_users(kind)
            if not kind.__module__.startswith("torch.distributed."):  # Those come and go.
                found.append((name, hook if is_read else kind))
    return found


def _closure_of(function: FunctionType) -> dict[str, Any]:
    values = dict.fromkeys(function.__code__.co_freevars)
    for name, cell in zip(values, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    return values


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
    if not isinstance(value, io.IOBase):
        return False
    if _is_closed_or_standard(value):
        return True
    return value.writable() and not (value.readable() and hasattr(value, "name"))


def _is_closed_or_standard(stream: Any) -> bool:
    return bool(stream.closed) or stream is sys.stdout or stream is sys.stderr
