"""The attributes that code written for torch's DataLoader reads and sets."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from pkgutil import resolve_name
from typing import Any

from torch.utils.data import default_collate, default_convert

from feedline.data.loader.options import Options
from feedline.data.loader.workers import NEED_WORKERS, Workers
from feedline.errors import ArgumentError

IN_ORDER = (
    "in_order=False would let the workers' speed decide the order. Leave it out, and raise "
    "prefetch_factor to absorb slow batches."
)

_OF_WORKERS = tuple(field.name for field in fields(Workers))


_FIXED = frozenset(
    {"shuffle", "seed", "order", "repeat", "even", "global_batch_size", "sharded", "seed_rows"}
    | {"transform", "dtypes", "pad_values", "lengths", "resident", "in_order"}
)


def refuse_fixed(assigned: dict[str, Any], options: Options) -> None:
    """Raise if an argument that is fixed when the loader is built was assigned another value."""
    for name in _FIXED.intersection(assigned):
        value, given = assigned[name], True if name == "in_order" else getattr(options, name)
        if value is not given and not (isinstance(value, int) and value == given):
            raise ArgumentError(
                f"loader.{name} was set to {value!r:.80}, but it cannot change once the loader is "
                "built. " + (IN_ORDER if name == "in_order" else f"Build a loader with {name}=.")
            )


def attributes_of(options: Options) -> dict[str, Any]:
    """Return the attributes that may be set between passes, with torch's defaults filled in."""
    workers = options.workers
    return {name: getattr(workers, name) for name in _OF_WORKERS} | {
        "prefetch_factor": workers.prefetch_factor or (2 if workers.num_workers else None),
        "collate_fn": options.collate_fn
        or (default_collate if options.batched else default_convert),
        "drop_last": options.drop_last,
        "pin_memory": options.pin_memory,
    }


def with_attributes(options: Options, changed: dict[str, Any]) -> Options:
    """Return the options with the `changed` attributes, checked as the arguments are."""
    workers = options.workers
    if changed.get("num_workers") == 0:
        # Reset the settings that are refused without workers.
        workers = Workers(0, workers.worker_init_fn, pin_memory_device=workers.pin_memory_device)
        changed = {k: v for k, v in changed.items() if k not in NEED_WORKERS}
    workers = replace(workers, **{k: v for k, v in changed.items() if k in _OF_WORKERS})
    others = {name: value for name, value in changed.items() if name not in _OF_WORKERS}
    if others.get("collate_fn") is default_collate and options.batched:
        others["collate_fn"] = None
    return replace(options, workers=workers, **others)


@dataclass(eq=False)
class SamplerView:
    """The `loader.sampler`: this rank's rows in an epoch, and the `set_epoch` of the loader.

    Any other attribute is that of the sampler which the loader was given.
    """

    set_epoch: Callable[[int], None]
    _count: Callable[[], int]
    _rows: Callable[[], Iterator[Any]]
    _given: Any

    def __len__(self) -> int:
        return self._count()

    def __iter__(self) -> Iterator[Any]:
        return self._rows()

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self._given is None:
            raise AttributeError(f"The loader's sampler has no attribute {name!r}.")
        return getattr(self._given, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dataclass_fields__:
            super().__setattr__(name, value)
        elif self._given is None:
            raise AttributeError(f"The loader was given no sampler on which to set {name!r}.")
        else:
            setattr(self._given, name, value)


def stand_in_batch_sampler(loader: Any) -> Any:
    """Return the batch sampler that Lightning expects of every loader, or None without it."""
    return _for_lightning("lightning_indices:batch_sampler", loader)


def begin_pass_for_lightning(loader: Any) -> bool:
    """Return whether Lightning reads the pass that now begins one batch ahead of its step."""
    return bool(_for_lightning("lightning_fetching:begin_pass", loader))


def set_sampler_epoch(loader: Any, epoch: int) -> None:
    if not _for_lightning("lightning_fetching:keeps_position", loader):
        loader.set_epoch(epoch)


def _for_lightning(function: str, loader: Any) -> Any:
    if "lightning.pytorch" not in sys.modules and "pytorch_lightning" not in sys.modules:
        return None
    # It is found by name, since the data layer does not depend on the integrations.
    return resolve_name(f"feedline.integrations.{function}")(loader)
