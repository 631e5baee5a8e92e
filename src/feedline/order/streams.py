"""The orders that list rows one after another, whatever the batch size."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from feedline.order.counter import derive_seed
from feedline.order.permutation import Permutation, Rows

_FIRST_CHUNK = 1 << 12
_LARGEST_CHUNK = 1 << 16

Stretch = Callable[[int, int], Rows]
"""One epoch's order: gives the rows from one place up to another, in a new array."""


@dataclass(frozen=True)
class Stream:
    """An order applied to a dataset. `name` tells it from any other in a saved state."""

    name: str
    size: int
    epoch: Callable[[int], Stretch]

    def chunks(self, epoch: int, start: int) -> Iterator[Rows]:
        """The rest of an epoch, in pieces that grow: the first comes soon, the later ones cheap."""
        stretch, count = self.epoch(epoch), _FIRST_CHUNK
        while start < self.size:
            yield stretch(start, min(start + count, self.size))
            start += count
            count = min(4 * count, _LARGEST_CHUNK)


def sequential(size: int) -> Stream:
    return Stream("sequential", size, lambda epoch: partial(np.arange, dtype=np.int64))


def shuffled(size: int, seed: int) -> Stream:
    def stretch(epoch: int) -> Stretch:
        return Permutation(size, derive_seed("shuffle", seed, epoch)).between

    return Stream("shuffle", size, stretch)
