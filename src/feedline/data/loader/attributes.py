"""The attributes that code written for torch's DataLoader reads and sets."""

import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, make_dataclass, replace
from functools import cache
from typing import Any, NoReturn

from torch.utils.data import default_collate, default_convert

from feedline.data.loader.options import Options
from feedline.data.loader.workers import NEED_WORKERS, Workers

_OF_WORKERS = tuple(field.name for field in fields(Workers))
_LIGHTNING = ("lightning.pytorch.overrides.distributed", "pytorch_lightning.overrides.distributed")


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
        # The settings that are refused without workers go with them.
        workers = Workers(0, workers.worker_init_fn, pin_memory_device=workers.pin_memory_device)
        changed = {k: v for k, v in changed.items() if k not in NEED_WORKERS}
    workers = replace(workers, **{k: v for k, v in changed.items() if k in _OF_WORKERS})
    others = {name: value for name, value in changed.items() if name not in _OF_WORKERS}
    if others.get("collate_fn") is default_collate and options.batched:
        others["collate_fn"] = None
    return replace(options, workers=workers, **others)


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class _BatchIndices:
    """A stand-in for a batch sampler, which tells Lightning's prediction writer a batch's rows."""

    _loader: Any

    def __bool__(self) -> bool:
        return False

    def __iter__(self) -> NoReturn:
        # A DataLoader built on it would lack the loader's transform, and leave its epoch behind.
        raise TypeError("An fl.Loader forms its batches itself. To skip some, call loader.seek.")

    def __len__(self) -> int:
        return len(self._loader)

    @property
    def seen_batch_indices(self) -> dict[int, list[Any]]:
        """The rows of the batch last delivered, under whatever number Lightning gives it."""
        try:
            len(self)
        except TypeError:  # Lightning has then read one batch ahead.
            warnings.warn("A loader without a length gives no batch_indices.", stacklevel=2)
            return {}
        rows = self._loader.current.rows.tolist()
        return defaultdict(lambda: rows, {0: rows})


def batch_indices_for_lightning(loader: Any) -> Any:
    """Return a batch sampler of the one class that Lightning asks, or None without Lightning."""
    found = (getattr(sys.modules.get(m), "_IndexBatchSamplerWrapper", None) for m in _LIGHTNING)
    bases = tuple(filter(None, found))
    return _extended(bases)(loader) if bases else None


@cache
def _extended(bases: tuple[type, ...]) -> type:
    return make_dataclass("BatchIndices", [], bases=(_BatchIndices, *bases), frozen=True)
