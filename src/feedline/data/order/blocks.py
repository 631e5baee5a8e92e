"""A shuffle that reads from a few places of the disk at a time."""

from functools import lru_cache

import numpy as np

from feedline.data.order.counter import derive_seed
from feedline.data.order.inputs import DatasetView, whole
from feedline.data.order.permutation import Permutation, Rows
from feedline.data.order.streams import EpochRows, RowOrder


class Blocks:
    """Shuffle blocks of `size` neighbouring rows, then the rows within each `window` of blocks.

    It is meant for a table that is larger than memory, since only `size * window` rows are in use
    at any time. Every row comes once per epoch, but a batch mixes only `window` blocks.
    """

    def __init__(self, size: int, *, window: int = 32) -> None:
        self._size = whole("size", size, 1)
        self._window = whole("window", window, 1)

    def _apply(self, data: DatasetView, seed: int) -> RowOrder:
        def stretch(epoch: int) -> EpochRows:
            return _epoch(data.size, self._size, self._window, derive_seed("blocks", seed, epoch))

        return RowOrder(f"blocks(size={self._size}, window={self._window})", data.size, stretch)


def _epoch(total: int, size: int, window: int, key: int) -> EpochRows:
    # The full blocks are permuted, and the rest (perhaps no rows) is put into a random slot
    # among them. Knowing that slot, any window's place is found without looking at the others.
    full, rest = divmod(total, size)
    blocks = Permutation(full, derive_seed(key, "blocks"))
    short_slot = derive_seed(key, "rest") % (full + 1) if rest else full
    lacking = size - rest

    def place_of(slot: int) -> int:
        return min(total, slot * size - (lacking if slot > short_slot else 0))

    @lru_cache(maxsize=1)
    def layout(number: int) -> tuple[Rows, Permutation]:
        """Return each block's first row in a window, the short one last, and their shuffle."""
        low, high = number * window, (number + 1) * window
        firsts = blocks.between(low - (low > short_slot), min(full, high - (high > short_slot)))
        count = place_of(high) - place_of(low)
        return np.append(firsts, full) * size, Permutation(count, derive_seed(key, number))

    def between(start: int, stop: int) -> Rows:
        pieces = [np.empty(0, np.int64)]
        while start < stop:
            number = (start + (lacking if start >= place_of(short_slot + 1) else 0)) // size
            number //= window
            firsts, shuffle = layout(number)
            begin, end = place_of(number * window), min(stop, place_of((number + 1) * window))
            block, offset = np.divmod(shuffle.between(start - begin, end - begin), size)
            pieces.append(firsts[block] + offset)
            start = end
        return np.concatenate(pieces)

    return between
