"""The objects that a trial tracks: what can be tracked, and their state."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feedline.common.generators import GENERATORS
from feedline.common.identity import identify
from feedline.data.loader.access import delivered_rows, restore_delivered_rows
from feedline.data.loader.loader import Loader
from feedline.errors import ModelError
from feedline.sweeps.function import sharded
from feedline.sweeps.function.tracked_generators import (
    generator_from,
    generator_state,
    set_generator_state,
)
from feedline.sweeps.runs.checkpoint import pack

DictParts = Mapping[tuple[Any, ...], Any]
"""The containers, tensors, arrays and generators in a plain dict, by the keys that lead to each."""

_FACTORIES: dict[str, Any] = {kind.__name__: kind for kind in (dict, float, int, list)}


class PerRank:
    """An object whose `state_dict` differs between the ranks, so that each keeps its own."""


class CountsRows:
    """A framework's tracked state, which counts the rows for the pruner as a loader does."""

    rows, in_pass = 0, False
    """This rank's rows so far, and whether they end short of a whole pass over the data."""


def require_trackable(name: str, obj: object) -> None:
    methods = ("state_dict", "load_state_dict")
    has_state = not isinstance(obj, type) and all(callable(getattr(obj, m, None)) for m in methods)
    if not has_state and not isinstance(obj, dict) and type(obj) not in GENERATORS:
        is_loader = isinstance(obj, torch.utils.data.DataLoader)
        raise ModelError(
            f"trial.track got {name} of type {type(obj).__name__}, which has no state_dict and "
            "load_state_dict. "
            + (
                "Use fl.Loader in its place, or leave it out and call trial.checkpoint()."
                if is_loader
                else f"Keep numbers and tensors in a dict, and track that: state={{{name!r}: ...}}."
            )
        )


def is_plain(obj: object) -> bool:
    return isinstance(obj, dict) and not hasattr(obj, "state_dict")


def state_of(obj: Any) -> Any:
    if sharded.is_sharded(obj):
        return sharded.whole_state(obj)
    return _saveable(obj) if is_plain(obj) or type(obj) in GENERATORS else obj.state_dict()


def digest_of_state(obj: Any) -> str:
    return "" if sharded.is_sharded(obj) else identify(state=state_of(obj)).digest


def _saveable(node: Any) -> Any:
    """Return a plain value with each generator's state in place of the generator."""
    if type(node) in GENERATORS:
        return generator_state(node)
    if type(node) in (list, tuple):
        return type(node)(map(_saveable, node))
    if isinstance(node, dict) and not isinstance(node, Counter):
        return {key: _saveable(item) for key, item in node.items()}
    return node


def gathered(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return the states of the sharded objects. All ranks must call this together."""
    return {name: state_of(obj) for name, obj in objects.items() if sharded.is_sharded(obj)}


def states_of(objects: Mapping[str, Any], whole: Mapping[str, Any]) -> dict[str, Any]:
    """Return the states of all objects, on rank 0. `whole` is what `gathered` returned."""
    return {name: whole[name] if name in whole else state_of(obj) for name, obj in objects.items()}


def packed(objects: Mapping[str, Any], whole: Mapping[str, Any]) -> bytes:
    return pack(states_of(objects, whole)) if objects else b""


def parts_of(obj: object) -> DictParts:
    def walk(node: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Any]]:
        if isinstance(node, dict | list | Tensor | np.ndarray) or type(node) in GENERATORS:
            yield path, node
        if isinstance(node, dict | list | tuple):
            for key, item in node.items() if isinstance(node, dict) else enumerate(node):
                yield from walk(item, (*path, key))

    return dict(walk(obj, ())) if is_plain(obj) else {}


def special_dicts(obj: object) -> list[str]:
    """Describe the dicts inside a plain dict whose class a checkpoint cannot make again."""
    return [
        f"{path} {type(part).__name__}"
        for path, part in parts_of(obj).items()
        if path and isinstance(part, dict) and type(part) not in (dict, Counter, OrderedDict)
        if not _factory_of(part)
    ]


def _factory_of(part: Any) -> str | None:
    factory = part.default_factory if type(part) is defaultdict else None
    return next((name for name, kind in _FACTORIES.items() if kind is factory), None)


def views_of_weights(obj: object, tracked: Iterable[Any]) -> list[tuple[Any, ...]]:
    """Return the paths in a plain dict that lead to memory which training changes in place."""
    held = {path: at for path, part in parts_of(obj).items() if (at := _memory_of(part))}
    live: list[Any] = []
    for each in tracked if held else ():
        if isinstance(each, nn.Module):
            live += [*each.parameters(), *each.buffers(), *(p.grad for p in each.parameters())]
        elif isinstance(each, torch.optim.Optimizer):
            live += parts_of(dict(enumerate(each.state.values()))).values()
    changing = set(map(_memory_of, live))
    return [path for path, at in held.items() if at in changing]


def _memory_of(part: Any) -> int:
    """Return the address of the storage behind a tensor or its array, or 0 if there is none."""
    while isinstance(part, np.ndarray):
        part = part.base
    is_plain = type(part) in (Tensor, nn.Parameter) and part.layout == torch.strided
    return int(part.untyped_storage().data_ptr()) if is_plain else 0


def own_state(obj: Any, tracked: DictParts) -> Any:
    """What each rank keeps for itself in a checkpoint, beside rank 0's `state_of`.

    `tracked` has the parts that `obj` had when it was tracked.
    """
    if isinstance(obj, PerRank) or type(obj) in GENERATORS:
        return state_of(obj)
    if isinstance(obj, nn.Module):
        sharded.reshard(obj)
        return {
            "training": [module.training for module in obj.modules()],
            "requires_grad": [parameter.requires_grad for parameter in obj.parameters()],
            "grads": [sharded.local_part(parameter.grad) for parameter in obj.parameters()],
        }
    if is_plain(obj):
        parts = parts_of(obj).items()
        moved = [path for path, part in parts if isinstance(part, Tensor) and not part.is_cpu]
        kept = [path for path, part in parts if tracked.get(path) is part]
        drawing = [path for path, part in parts if type(part) in GENERATORS]
        first: dict[int, tuple[Any, ...]] = {id(tracked[path]): path for path in kept}
        same = [(path, first.setdefault(id(part), path)) for path, part in parts]
        return {
            "items": _saveable(obj),
            "on_device": moved,
            "kept": kept,
            "generators": drawing,
            "same": [pair for pair in same if pair[0] != pair[1]],
            "factories": [(path, name) for path, part in parts if (name := _factory_of(part))],
        }
    return {"rows": delivered_rows(obj)} if isinstance(obj, Loader) else None


def restore(obj: Any, state: Any, own: Any, tracked: DictParts, device: torch.device) -> None:
    if is_plain(obj):
        _restore_dict(own, tracked, device)
        return
    if sharded.is_sharded(obj):
        sharded.load_whole_state(obj, state)
    elif type(obj) in GENERATORS:
        set_generator_state(obj, own)
    else:
        obj.load_state_dict(own if isinstance(obj, PerRank) else state)
    if isinstance(obj, Loader) and own:
        restore_delivered_rows(obj, own["rows"])
    if isinstance(obj, nn.Module):
        for module, training in zip(obj.modules(), own["training"], strict=True):
            module.training = training
        saved = zip(obj.parameters(), own["requires_grad"], own["grads"], strict=True)
        for parameter, requires_grad, grad in saved:
            parameter.requires_grad_(requires_grad)
            parameter.grad = None if grad is None else sharded.gradient_for(parameter, grad)


def _restore_dict(own: Any, tracked: DictParts, device: torch.device) -> None:
    """The parts that the function never replaced are filled in place, since it may hold them."""
    kept = {path: tracked[path] for path in own["kept"] if path in tracked}
    on_device, generators = set(own["on_device"]), set(own.get("generators", ()))
    same, factories = dict(own.get("same", ())), dict(own.get("factories", ()))
    done: dict[tuple[Any, ...], Any] = {}

    def restored(saved: Any, path: tuple[Any, ...]) -> Any:
        """Several paths may lead to one object."""
        if (path := same.get(path, path)) not in done:
            done[path] = rebuilt(saved, path)
        return done[path]

    def rebuilt(saved: Any, path: tuple[Any, ...]) -> Any:
        if path in generators:
            generator = kept[path] if path in kept else generator_from(saved, device)
            set_generator_state(generator, saved)
            return generator
        if isinstance(saved, dict):
            for key in saved:
                saved[key] = restored(saved[key], (*path, key))
        elif isinstance(saved, list | tuple):
            saved = type(saved)(restored(item, (*path, i)) for i, item in enumerate(saved))
        if (part := kept.get(path)) is None:
            if path in factories:
                return defaultdict(_FACTORIES[factories[path]], saved)
            return saved.to(device) if path in on_device else saved
        if isinstance(part, dict):
            part.clear()
            part.update(saved)
        elif isinstance(part, Tensor):
            part.detach().copy_(saved)
        elif isinstance(part, list):
            part[:] = saved
        elif part.flags.writeable:
            part[...] = saved
        return part

    restored(own["items"], ())
