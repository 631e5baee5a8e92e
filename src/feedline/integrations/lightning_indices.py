"""The `batch_indices` that Lightning gives a prediction writer, for an `fl.Loader`.

Lightning reads them only from a batch sampler of one private class. A loader loads this module by
itself once Lightning is imported, under either of its two package names.
"""

import sys
from collections import defaultdict
from dataclasses import dataclass, make_dataclass
from functools import cache
from typing import Any, NoReturn

_MODULES = ("lightning.pytorch.overrides.distributed", "pytorch_lightning.overrides.distributed")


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
        rows = self._loader.current.rows.tolist()
        return defaultdict(lambda: rows, {0: rows})


def batch_sampler(loader: Any) -> Any:
    """Return a batch sampler of the one class that Lightning asks, or None without Lightning."""
    found = (getattr(sys.modules.get(m), "_IndexBatchSamplerWrapper", None) for m in _MODULES)
    bases = tuple(filter(None, found))
    return _extended(bases)(loader) if bases else None


@cache
def _extended(bases: tuple[type, ...]) -> type:
    return make_dataclass("BatchIndices", [], bases=(_BatchIndices, *bases), frozen=True)
