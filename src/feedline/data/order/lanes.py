"""The shuffle of a corpus whose counts of rows are known.

The shuffled blocks are laid end to end, and cut into lanes of equal length. So all lanes end
together, place `p` is always in lane `p % lanes`, and any place is found without those before it.
"""

from functools import lru_cache
from itertools import accumulate

import numpy as np

from feedline.data.order.counter import derive_seed
from feedline.data.order.deal import Deal
from feedline.data.order.mixing import Mixing
from feedline.data.order.permutation import Permutation, Rows
from feedline.data.order.streams import EpochRows, RowOrder


class EqualLanes:
    """Lanes over runs of rows that stay together. Run `n` is from `starts[n]` to `starts[n + 1]`.

    The rows are in so many `blocks`, and a window has the rows of `mixing.window` average ones.

    >>> lanes = EqualLanes(np.array([0, 2, 4, 6, 8]), 4, Mixing(2, 1, 1), seed=0)
    >>> rows = lanes.order.epoch(0)(0, 8) // 2
    >>> rows[0] == rows[2] != rows[1] == rows[3], sorted(rows.tolist())
    (np.True_, [0, 0, 1, 1, 2, 2, 3, 3])
    """

    def __init__(self, starts: Rows, blocks: int, mixing: Mixing, seed: int) -> None:
        size, self.count = int(starts[-1]), mixing.lanes
        self._starts, self._seed = starts, seed
        each, extra = divmod(size, self.count)
        self._firsts = [lane * each + min(lane, extra) for lane in range(self.count + 1)]
        self._bounds = _window_bounds(self._firsts[1], -(-size // blocks), mixing)
        self._deal = lru_cache(maxsize=3)(self._new_deal)
        self.order = RowOrder(mixing.name, size, self._epoch)
        self.windows = len(self._bounds) - 1
        """The number of windows in each lane."""

    def window_at(self, place: int) -> int:
        return int(self._bounds.searchsorted(place // self.count, "right")) - 1

    def stretches(self, epoch: int, lane: int, window: int) -> tuple[Rows, Rows]:
        """Return the starts and the stops of the rows in a window."""
        first, end = self._firsts[lane : lane + 2]
        low, high = np.minimum(self._bounds[window : window + 2] + first, end).tolist()
        if low == high:
            return self._starts[:0], self._starts[:0]
        runs, places = self._deal(epoch).between(low, high)
        shifts, places = self._starts[runs] - places[:-1], places.clip(low, high)
        return places[:-1] + shifts, places[1:] + shifts

    def _new_deal(self, epoch: int) -> Deal:
        starts, key = self._starts, derive_seed("lanes", self._seed, epoch)
        return Deal(len(starts) - 1, lambda runs: starts[runs + 1] - starts[runs], key)

    def _epoch(self, epoch: int) -> EpochRows:
        @lru_cache(maxsize=self.count)
        def layout(lane: int, window: int) -> tuple[Permutation, Rows, Rows]:
            starts, stops = self.stretches(epoch, lane, window)
            ends = (stops - starts).cumsum()
            key = derive_seed("lanes", self._seed, epoch, lane, window)
            return Permutation(int(ends[-1]), key), ends, stops - ends

        def of_lane(lane: int, start: int, stop: int) -> Rows:
            pieces = []
            while start < stop:
                window = self.window_at(start * self.count)
                begin, end = self._bounds[window : window + 2].tolist()
                shuffle, ends, shifts = layout(lane, window)
                drawn = shuffle.between(start - begin, min(stop, end) - begin)
                pieces.append(drawn + shifts[ends.searchsorted(drawn, "right")])
                start = end
            return np.concatenate(pieces)

        def between(start: int, stop: int) -> Rows:
            rows = np.empty(stop - start, np.int64)
            for place in range(start, min(start + self.count, stop)):
                (index, lane), own = divmod(place, self.count), rows[place - start :: self.count]
                own[:] = of_lane(lane, index, index + len(own))
            return rows

        return between


def _window_bounds(length: int, block_rows: int, mixing: Mixing) -> Rows:
    """Cut a lane into windows. The full ones share their rows evenly, so that none is small."""
    opening = accumulate((size * block_rows for size in mixing.opening()), initial=0)
    *firsts, start = (bound for bound in opening if bound < length)
    count = -(-(length - start) // (mixing.window * block_rows))
    each, extra = divmod(length - start, count)
    numbers = np.arange(count + 1)
    return np.append(np.array(firsts, np.int64), start + numbers * each + numbers.clip(max=extra))
