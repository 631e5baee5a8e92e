"""The orders that list rows one after another, whatever the batch size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from feedline.data.order.counter import derive_seed
from feedline.data.order.permutation import Permutation, Rows

_FIRST_CHUNK, _FIRST_RESUMED_CHUNK = 1 << 12, 1 << 9
_LARGEST_CHUNK = 1 << 16

EpochRows = Callable[[int, int], Rows]
"""A function that returns an epoch's rows from one place up to another, in a new array."""


@dataclass(frozen=True)
class RowOrder:
    """An order applied to a dataset. `name` identifies it in a saved state."""

    name: str
    size: int
    epoch: Callable[[int], EpochRows]

    def chunks(self, epoch: int, start: int) -> Iterator[Rows]:
        """Yield the rest of an epoch in growing pieces, so that the first comes without delay."""
        stretch, count = self.epoch(epoch), _FIRST_RESUMED_CHUNK if start else _FIRST_CHUNK
        while start < self.size:
            yield stretch(start, min(start + count, self.size))
            start += count
            count = min(4 * count, _LARGEST_CHUNK)


def spread(starts: Rows, lengths: Rows) -> Rows:
    """Return `lengths[i]` consecutive numbers from each `starts[i]`, end to end.

    >>> spread(np.array([5, 0]), np.array([2, 3])).tolist()
    [5, 6, 0, 1, 2]
    """
    numbers = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
    numbers += np.arange(len(numbers))
    return numbers


def sequential(size: int) -> RowOrder:
    return RowOrder("sequential", size, lambda epoch: partial(np.arange, dtype=np.int64))


def shuffled(size: int, seed: int) -> RowOrder:
    def stretch(epoch: int) -> EpochRows:
        return Permutation(size, derive_seed("shuffle", seed, epoch)).between

    return RowOrder("shuffle", size, stretch)
