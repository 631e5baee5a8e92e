"""Counting the rows that a framework trains on, so that a pruner compares like with like."""

from typing import Any

from torch import Tensor

from feedline.data.loader import Loader
from feedline.data.loader.nested import map_leaves
from feedline.data.rows import length_of


def rows_in(batch: Any, loader: Any, size: int | None, number: int, world_size: int = 1) -> int:
    """Return this rank's rows in batch `number` of an epoch, whose full batches have `size` rows.

    The shapes are the last resort, since a collator may put time first, or join all rows into one.
    """
    if isinstance(loader, Loader):
        return len(loader.current.rows)
    if size is None:
        leaves: list[Any] = []
        map_leaves(batch, leaves.append)
        return next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), 0)
    rows = length_of(getattr(loader, "sampler", None)) or length_of(
        getattr(loader, "dataset", None)
    )
    left = -(-(rows or 0) // world_size) - number * size
    return left if 0 < left < size else size
