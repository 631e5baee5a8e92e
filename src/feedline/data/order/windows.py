"""An order for blocks of rows that are costly to fetch, such as a corpus's row groups."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from feedline.data.order.counter import derive_seed
from feedline.data.order.permutation import Permutation, Rows
from feedline.data.order.streams import EpochRows, RowOrder


class BlockSequence(NamedTuple):
    """One epoch's `blocks` in their order, and the `places` of that epoch at which each begins.

    Window `n` is `blocks[bounds[n]:bounds[n + 1]]`.
    """

    blocks: Rows
    places: Rows
    bounds: Rows

    def window_at(self, place: int) -> tuple[int, int]:
        """Return where the window that holds `place` begins and ends among the `blocks`."""
        block = self.places.searchsorted(place, "right") - 1
        number = self.bounds.searchsorted(block, "right") - 1
        return int(self.bounds[number]), int(self.bounds[number + 1])


class Windows:
    """Shuffle the blocks, and then the rows within each window of at most `window` of them.

    Block `n` has the rows from `starts[n]` to `starts[n + 1]`.

    If a block's last row reaches into the next block, a plain shuffle would fetch each block twice.
    So `run` neighbours stay in their order: a window has one block of each of several runs, and the
    next window the blocks that follow those.

    >>> Windows(np.array([0, 2, 3, 6, 8]), window=2, run=1, seed=0).order.epoch(0)(0, 8).tolist()
    [3, 2, 4, 5, 6, 0, 1, 7]
    """

    def __init__(self, starts: Rows, window: int, run: int, seed: int) -> None:
        self._starts, self._seed = starts, seed
        self.sequence = lru_cache(maxsize=3)(partial(_sequence, starts, window, run, seed))
        self._name = f"shuffle(window={window}, run={run})"

    @property
    def order(self) -> RowOrder:
        return RowOrder(self._name, int(self._starts[-1]), self._epoch)

    def _epoch(self, epoch: int) -> EpochRows:
        sequence, key = self.sequence(epoch), derive_seed("windows", self._seed, epoch, "rows")

        @lru_cache(maxsize=1)
        def shuffle(first: int, size: int) -> Permutation:
            return Permutation(size, derive_seed(key, first))

        def between(start: int, stop: int) -> Rows:
            pieces = [np.empty(0, np.int64)]
            while start < stop:
                low, high = sequence.window_at(start)
                begin = int(sequence.places[low])
                within = sequence.places[low : high + 1] - begin
                end = min(stop, begin + int(within[-1]))
                drawn = shuffle(low, int(within[-1])).between(start - begin, end - begin)
                shifts = self._starts[sequence.blocks[low:high]] - within[:-1]
                pieces.append(drawn + shifts[within.searchsorted(drawn, "right") - 1])
                start = end
            return np.concatenate(pieces)

        return between


def _sequence(starts: Rows, window: int, run: int, seed: int, epoch: int) -> BlockSequence:
    count = len(starts) - 1
    key, windows, runs = derive_seed("windows", seed, epoch), -(-count // window), -(-count // run)
    firsts = Permutation(runs, derive_seed(key, "runs")).between(0, runs) * run
    # The runs of a band are read side by side.
    bands = np.array_split(firsts, -(-runs // (count // windows))) if run > 1 else [firsts]
    blocks = np.concatenate([(band + np.arange(run)[:, None]).ravel() for band in bands])
    # Each epoch cuts the runs elsewhere.
    blocks = (blocks[blocks < count] + derive_seed(key, "shift") % count) % count
    places = np.concatenate([[0], np.cumsum(np.diff(starts)[blocks])])
    return BlockSequence(blocks, places, np.arange(windows + 1) * count // windows)
