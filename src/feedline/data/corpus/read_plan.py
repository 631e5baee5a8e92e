"""Which row groups a reader needs, and when. That decides what is fetched ahead, and evicted."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from feedline.data.order.permutation import Rows
from feedline.data.order.streams import spread
from feedline.data.order.windows import Windows

_HORIZON = 1024


@dataclass(frozen=True, eq=False)
class Prefetch:
    """The row `groups` that a reader will need, in the order in which it needs them.

    The first `due` of them are in use now, and the first `soon` should be fetched ahead.
    """

    groups: Rows
    due: int
    soon: int


class Prefetcher(Protocol):
    """The object through which one pass tells a cache of row groups what it needs."""

    def expect(self, prefetch: Prefetch, *, ahead: bool) -> None:
        """Protect the groups from eviction. Fetch those that are due, and with `ahead` the next."""

    def close(self) -> None: ...


class ReadPlan:
    """An order of rows, together with the row groups that each part of that order needs.

    The rows from `starts[n]` to `starts[n + 1]` begin in group `n`, and need `reach[n]` groups.
    """

    def __init__(
        self, windows: Windows, reach: Rows, window: int, prefetcher: Callable[[], Prefetcher]
    ) -> None:
        self._windows, self._reach, self._window = windows, reach, window
        self._last: tuple[object, Prefetch] | None = None
        self.prefetcher = prefetcher
        self.order = windows.order
        self.window_rows = self.order.size * min(window, len(reach)) // len(reach)
        """The mean number of rows in a window."""

    def prefetch(self, start: int, stop: int, *, repeat: bool) -> Prefetch:
        """List the groups for the places `start` to `stop` and beyond, counted across epochs."""
        sequence, size = self._windows.sequence, self.order.size
        (epoch, first), (final, last) = divmod(start, size), divmod(max(start, stop - 1), size)
        low = sequence(epoch).window_at(first)[0]
        due = (final - epoch) * len(self._reach) + sequence(final).window_at(last)[1] - low
        key = epoch, low, due, repeat
        if self._last is None or self._last[0] != key:
            soon = due + self._window
            blocks = sequence(epoch).blocks[low : low + soon + _HORIZON]
            if repeat and (more := soon + _HORIZON - len(blocks)):
                blocks = np.concatenate([blocks, sequence(epoch + 1).blocks[:more]])
            reach = self._reach[blocks]
            groups = spread(blocks, reach)
            firsts = np.sort(np.unique(groups, return_index=True)[1])
            counts = firsts.searchsorted([reach[:due].sum(), reach[:soon].sum()])
            self._last = key, Prefetch(groups[firsts], *counts.tolist())
        return self._last[1]
