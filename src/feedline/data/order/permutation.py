"""A random permutation that can be read at any place without being held in memory."""

import numpy as np
from numpy.typing import NDArray

from feedline.data.order.counter import Bits, bits_at, bits_between

Rows = NDArray[np.int64]

# A cipher on a few bits reaches only some permutations, and those unevenly. Sorting is exact.
_SORT_UP_TO = 1 << 12
_ROUNDS = 6
# These two change the speed alone: both keep the working set in the processor's cache.
_TABULATE_UP_TO = 1 << 14
_PIECE = 1 << 13


class Permutation:
    """The permutation of `range(size)` named by `key`.

    Beyond a few thousand rows it is a Feistel network. A row's number is split into its low bits
    and the rest, and each round adds a random function of one part to the other. The high part is
    reduced by its true range, not by a power of two, so few results fall outside `size`; those go
    through the network again.

    >>> sorted(Permutation(5, key=1).between(0, 5).tolist())
    [0, 1, 2, 3, 4]
    """

    def __init__(self, size: int, key: int) -> None:
        self._size = size
        if size <= _SORT_UP_TO:
            # With the row in the low bits there are no ties, so any sort gives the same result.
            rows = np.arange(size, dtype=np.uint64)
            tagged = bits_at(key, rows) << np.uint64(12) | rows
            tagged.sort()
            self._sorted = tagged.view(np.int64) & (_SORT_UP_TO - 1)
            return
        self._low_bits = (size - 1).bit_length() // 2
        self._lows = 1 << self._low_bits
        self._highs = -(-size // self._lows)
        self._keys = bits_between(key, 0, _ROUNDS)
        self._tables: list[Rows] | None = None
        if (longest := max(self._lows, self._highs)) <= _TABULATE_UP_TO:
            ranges = np.array([[self._highs], [self._lows]] * (_ROUNDS // 2), np.uint64)
            self._tables = list(_below(bits_at(self._keys[:, None], np.arange(longest)), ranges))

    def between(self, start: int, stop: int) -> Rows:
        """The values at the places from `start` to `stop`, in a new array."""
        if self._size <= _SORT_UP_TO:
            return self._sorted[start:stop].copy()
        return self.at(np.arange(start, stop, dtype=np.int64))

    def at(self, places: Rows) -> Rows:
        """The values at `places`, in a new array."""
        if self._size <= _SORT_UP_TO:
            return self._sorted[places]
        rows = np.empty_like(places)
        for first in range(0, len(places), _PIECE):
            rows[first : first + _PIECE] = self._encipher(places[first : first + _PIECE])
        outside = np.flatnonzero(rows >= self._size)
        while len(outside):
            rows[outside] = again = self._encipher(rows[outside])
            outside = outside[again >= self._size]
        return rows

    def _encipher(self, values: Rows) -> Rows:
        high, low = values >> self._low_bits, values & (self._lows - 1)
        unsigned, highs = high.view(np.uint64), np.uint64(self._highs)
        for turn in range(0, _ROUNDS, 2):
            high += self._round(turn, low, self._highs)
            # A remainder without a division: below `highs`, the difference wraps and is larger.
            np.minimum(unsigned, unsigned - highs, out=unsigned)
            low ^= self._round(turn + 1, high, self._lows)
        high <<= self._low_bits
        high |= low
        return high

    def _round(self, turn: int, part: Rows, limit: int) -> Rows:
        if self._tables is not None:
            return self._tables[turn].take(part, mode="wrap")
        return _below(bits_at(self._keys[turn], part), np.uint64(limit))


def _below(bits: Bits, limit: Bits | np.uint64) -> Rows:
    return ((bits >> np.uint64(32)) * limit >> np.uint64(32)).view(np.int64)
