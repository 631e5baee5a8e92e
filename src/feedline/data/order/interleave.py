"""Taking turns between sources in proportion to their weights, from any place."""

import heapq
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from feedline.data.order.permutation import Rows

SMALLEST_SHARE = Fraction(1, 10**6)
"""Finding a place takes time in inverse proportion to the smallest share."""

_FINEST = 1 << 40
# These two change the speed alone.
_BLOCK, _LONGEST_PERIOD = 1 << 12, 1 << 16


def whole_parts(weights: Sequence[Fraction]) -> list[int]:
    """Return the smallest whole numbers in the weights' ratio, or in one within 2**-40 of it.

    >>> whole_parts([Fraction("0.7"), Fraction("0.3"), Fraction(0)])
    [7, 3, 0]
    """
    total = sum(weights)
    shares = [weight / total for weight in weights]
    scale = math.lcm(*(share.denominator for share in shares))
    # Rounded parts may sum to a little more, and must stay as they are when a state gives them.
    scale = scale if scale <= _FINEST + len(shares) else _FINEST
    return [round(share * scale) for share in shares]


class Interleave:
    """An endless sequence of sources, in which source `n` has `parts[n]` of `sum(parts)` turns.

    Up to any place, a source has had its share of the turns, rounded up or down. So any stretch
    is off by less than two. A turn is open from the place at which it would not be too early, and
    of the open turns, that with the earliest deadline is taken.

    >>> turns = Interleave([7, 3])
    >>> turns.between(0, 10).tolist(), turns.counts(10**12 + 4)
    ([0, 0, 1, 0, 0, 1, 0, 0, 0, 1], [700000000003, 300000000001])
    """

    def __init__(self, parts: Sequence[int], needed: int = _LONGEST_PERIOD) -> None:
        """Where only the first few turns are `needed`, no more are made at once."""
        self._parts, self._period = list(parts), sum(parts)
        short = self._period <= _LONGEST_PERIOD
        self._size = min(-(-_BLOCK // self._period) * self._period if short else _BLOCK, needed)
        # The blocks last made, by their start within the period, with the counts before them.
        self._blocks: dict[int, tuple[Rows, Rows]] = {}

    def between(self, start: int, stop: int) -> Rows:
        """Return the source at each place from `start` to `stop`."""
        firsts = range(start - start % self._size, max(stop, start + 1), self._size)
        turns = np.concatenate([self._block(first % self._period)[1] for first in firsts])
        return turns[start - firsts[0] : stop - firsts[0]]

    def counts(self, place: int) -> list[int]:
        """Return how many turns each source has had before `place`."""
        within = place % self._size
        periods, first = divmod(place - within, self._period)
        before, turns = self._block(first)
        counts = (before + np.bincount(turns[:within], minlength=len(before))).tolist()
        return [periods * part + count for part, count in zip(self._parts, counts, strict=True)]

    def _block(self, first: int) -> tuple[Rows, Rows]:
        if (block := self._blocks.get(first)) is None:
            if (earlier := self._blocks.get(first - self._size)) is None:
                before = np.array(self.counts_anew(first))
            else:
                before = earlier[0] + np.bincount(earlier[1], minlength=len(self._parts))
            block = before, self._take_turns(first, before.tolist())
            self._blocks = dict([*self._blocks.items(), (first, block)][-64:])
        return block

    def _opening(self, source: int, turn: int) -> int:
        return turn * self._period // self._parts[source]

    def _deadline(self, source: int, turn: int) -> int:
        return -(-(turn + 1) * self._period // self._parts[source])

    def _take_turns(self, first: int, counts: list[int]) -> Rows:
        waiting = sorted(
            (self._opening(source, count), source)
            for source, count in enumerate(counts)
            if self._parts[source]
        )
        ready: list[tuple[int, int]] = []
        turns = []
        for place in range(first, first + self._size):
            while waiting and waiting[0][0] <= place:
                source = heapq.heappop(waiting)[1]
                heapq.heappush(ready, (self._deadline(source, counts[source]), source))
            turns.append(source := heapq.heappop(ready)[1])
            counts[source] += 1
            heapq.heappush(waiting, (self._opening(source, counts[source]), source))
        return np.array(turns, np.int64)

    def counts_anew(self, place: int) -> list[int]:
        """Find the counts at `place` without taking the turns before it.

        Only each source's latest turn is in doubt. It has been taken if, at some place since it
        opened, all the turns left waiting were less urgent ones. How many wait follows from the
        shares alone, so the doubts are settled one by one, from the least urgent turn.
        """
        period, parts = self._period, self._parts
        counts = [place * part // period for part in parts]
        doubts = [source for source, part in enumerate(parts) if place * part % period]
        if not doubts:
            return counts
        since = min(self._opening(source, counts[source]) for source in doubts)
        later = np.arange(1, place - since + 1)
        waiting = sum(-(since * part % period + later * part) % period for part in parts) // period
        urgency = {source: (self._deadline(source, counts[source]), source) for source in doubts}
        for source in sorted(doubts, key=urgency.__getitem__, reverse=True):
            others = np.asarray(waiting)[self._opening(source, counts[source]) - since :]
            idle = np.flatnonzero(others == 0)
            others[: idle[0] if len(idle) else None] -= 1
            counts[source] += bool(len(idle))
        return counts
