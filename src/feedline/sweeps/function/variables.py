"""Digests of what a trial's variables hold beyond the objects that a checkpoint restores."""

import io
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from dis import Instruction
from functools import partial
from itertools import chain
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from feedline.common.bytecode import instructions
from feedline.common.identity import Identified, StandIn, Walker
from feedline.common.usercode import is_users
from feedline.data.loader.loader import Loader, has_equal_passes, place_of, seed_of
from feedline.sweeps.function import tracking
from feedline.sweeps.function.frames import CLOCKS, UNKNOWN, is_feeding, is_trial
from feedline.sweeps.function.own_generators import GENERATORS, spawned_by

# What these libraries' objects hold goes out of the trial, and never back into its results.
_OUTPUTS = ("_csv.", "_thread.", "logging.", "tensorboardX.", "torch.distributed.")
SCALARS = (type(None), int, float, str)
_FEW_ITEMS = 64
_OF_EVERY_MODULE = {*vars(nn.Module()), "_compiled_call_impl"}
_OF_EVERY_TRIAL = {"_run", "params", "number", "seed", "device"}
_NAMING = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "IMPORT_FROM")
_OF_A_LOADER = ("sampler", "batch_sampler", "collate_fn", "drop_last")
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
        self._modules: dict[str, ModuleType] = {}
        self._attribute_names: set[str] = set()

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
        self.identity.is_complete = True
        self.add_variables({name: "unbound" if value is UNKNOWN else value})
        if not self.identity.is_complete:
            self.unreadable.append(name)

    def note_code(self, code: CodeType, namespace: Mapping[str, Any]) -> None:
        """Note what some code imports, the attributes that it may use and the globals it sets."""
        steps = instructions(code)
        if not {"getattr", "setattr"}.isdisjoint(code.co_names):
            self._attribute_names.update(c for c in code.co_consts if isinstance(c, str))
        for index, step in enumerate(steps):
            if step.opname == "IMPORT_NAME" and step.argval in sys.modules:
                self._modules[step.argval] = sys.modules[step.argval]
            elif isinstance(step.argval, CodeType):
                self.note_code(step.argval, namespace)
            elif step.opname == "STORE_GLOBAL":  # Only the dataset's code may read it.
                self.add_variables({step.argval: namespace.get(step.argval)})
            elif step.opname in _NAMING and not _is_harmless(steps, index):
                self._attribute_names.add(step.argval)

    def add_structure(self, name: str, obj: Any) -> None:
        """Add the classes and the hooks in a tracked object, which no `state_dict` holds."""
        parts = [obj, *tracking.parts_of(obj).values()]
        if isinstance(obj, nn.Module):
            parts = list(obj.modules())
        if spawned := sum(spawned_by(part) for part in parts if type(part) in GENERATORS):
            self.add(path := f"{name}'s children", spawned)
            self.fixes[path] = "Spawn generators before the loop, and track them."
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

    def add_modules(self) -> None:
        """Add what the code that was met may use of the user's modules that were met."""
        done = None
        while done != (done := (len(self._modules), len(self._attribute_names))):
            for module in list(self._modules.values()):
                self._add_attributes(module, sorted(self._attribute_names), set())

    def data_of(self, name: str, loader: Loader) -> Iterator[tuple[str, Any]]:
        """Yield what may change in a tracked loader's data and options. Call this last.

        The data may be large, so it counts only if some code reaches it through a loader. If a
        variable holds it, it counts as that variable.
        """
        (dataset, options), is_reached = loader._stands_for(), "dataset" in self._attribute_names
        for key in filter(self._attribute_names.__contains__, _OF_A_LOADER):
            yield f"{name}.{key}", options.get(key)
        if hasattr(dataset, "state_dict") and hasattr(dataset, "__iter__"):
            return  # The loader's state includes it.
        if id(dataset) in self._restored:
            return
        is_opaque = isinstance(dataset, Identified | StandIn)
        attributes = {} if is_opaque else getattr(dataset, "__dict__", {})
        if is_reached and (not attributes or isinstance(dataset, dict | list)):
            yield f"{name}.dataset", dataset
        for key, value in attributes.items():
            is_own = not key.startswith("_") or (is_users(type(dataset)) and value is not None)
            if is_reached or (is_own and (isinstance(value, SCALARS) or callable(value))):
                yield f"{name}.dataset.{key}", value

    def _function(self, function: FunctionType) -> Iterator[Any]:
        self.note_code(function.__code__, function.__globals__)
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
        if id(value) in self._restored:
            yield self._restored[id(value)]
        elif is_feeding(value, self._loader):
            yield "the loader's iterator"
        elif isinstance(value, nn.parallel.DistributedDataParallel):
            yield from self.tokens(value.module)
        elif isinstance(value, nn.Module):
            own = [*value.parameters(recurse=False), *value.buffers(recurse=False)]
            hooks = list(map(_hooks, [value, *own]))
            yield from self.tokens([kind, own, hooks, _attributes(value), list(value.children())])
        elif isinstance(value, ModuleType):
            yield self._modules.setdefault(value.__name__, value).__name__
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


def attributes_of(name: str, obj: Any) -> Iterator[tuple[str, Any, bool]]:
    """Yield what a tracked object holds that its `state_dict` may lack.

    Each is a dotted name, a value, and whether the object's own code seems to restore it.
    """
    owners: list[tuple[str, Any]] = []
    if isinstance(obj, nn.Module):
        owners += obj.named_modules(prefix=name)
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


def _is_harmless(steps: Sequence[Instruction], index: int) -> bool:
    """Whether an attribute is loaded only for `len(loader.dataset)` or `sampler.set_epoch(n)`."""
    if steps[index].argval == "sampler" and steps[index + 1].argval == "set_epoch":
        return True
    if not steps[index + 1].opname.startswith(("PRECALL", "CALL")):
        return False
    while steps[index].opname == "LOAD_ATTR":
        index -= 1
    return (steps[index - 1].opname, steps[index - 1].argval) == ("LOAD_GLOBAL", "len")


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
