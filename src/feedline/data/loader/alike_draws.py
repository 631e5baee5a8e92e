"""Stopping two datasets that would give the same random rows, though their user expects others.

A row's seed follows from the loader's seed, the dataset's size and the seeds that its generators
show. If those are equal, a second dataset draws as the first does. That is right for one that is
built again, and a leak for a validation set. So only loaders that are in use together are compared.
"""

import inspect
from contextlib import suppress
from itertools import count
from typing import Any
from weakref import WeakSet

from feedline.common.generators import is_foreground, seeded_generators
from feedline.common.identity import identify
from feedline.common.own_generators import OwnGenerators, are_seeded_alike, find_generators
from feedline.data.loader.options import Options
from feedline.data.rows import RowSeeds, read_row
from feedline.errors import ArgumentError

_PROBES = 4
_clock = count(1)
_checks: WeakSet["DrawCheck"] = WeakSet()


class DrawCheck:
    """Compares a loader's dataset with those of the loaders that were read since it was built."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._built, self._began = next(_clock), 0
        self._key: tuple[Any, ...] = ()
        self._order = ""
        self._compared = WeakSet([self])

    def begin_pass(self, options: Options, size: int | None, order: str) -> None:
        self._order = order
        self._key = options.seed, options.dataset_seeds, size
        if not is_foreground():
            return
        for other in set(_checks).difference(self._compared):
            if other._began > self._built and other._key == self._key:
                # A seed belongs to a place in the order, where another order has another row.
                if _draw_alike(self._dataset, other._dataset, 0 if order == other._order else 1):
                    raise ArgumentError(
                        f"This {type(self._dataset).__name__} would give the same random rows as "
                        f"another loader's dataset. Both loaders have the seed {options.seed}, "
                        "and seed the datasets' own generators from it. Give the loaders different "
                        "seeds. Or give each dataset a generator of its own with a seed below "
                        "131072: two seeds for different rows, or one for the same rows."
                    )
                self._compared.add(other)
                other._compared.add(self)
        self._began = next(_clock)
        _checks.add(self)


def _draw_alike(first: Any, second: Any, index: int) -> bool:
    """Tell whether row 0 of the first is random, and equals the second's row at `index`."""
    first, second = inspect.unwrap(first), inspect.unwrap(second)  # Without `fl.cached`.
    generators = find_generators(first), find_generators(second)
    if first is second or not any(generators) or are_seeded_alike(*generators):
        return False
    rows = set()
    with suppress(Exception):  # Its keys may be no numbers. The pass raises any other error.
        for seed in range(_PROBES):
            rows.add(row := _digest_of_row(first, 0, seed))
            if row != _digest_of_row(second, index, seed):
                return False
    return len(rows) > 1


def _digest_of_row(dataset: Any, index: int, seed: int) -> str:
    with seeded_generators(0), OwnGenerators() as own:
        row = read_row(dataset, index, RowSeeds([seed], (0, 0), lambda _: None, own), seed)
    return identify(row=row).digest
