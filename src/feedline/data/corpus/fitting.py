"""Which whole examples share a row. Loader states depend on the result, so it may never change."""

from bisect import bisect_left, insort
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from feedline.data.corpus.base import Columns, Types
from feedline.data.corpus.packing import Documents, Packing, Stretches
from feedline.data.order.permutation import Rows
from feedline.data.order.streams import spread
from feedline.data.table.columns import offsets_of
from feedline.errors import DataError


class Fit(NamedTuple):
    """Row `i` holds the `examples[bounds[i]:bounds[i + 1]]`, each of which is not empty.

    The examples of a row are in their stored order, and so are the rows' first examples.
    """

    examples: Rows
    bounds: Rows

    @property
    def size(self) -> int:
        return len(self.bounds) - 1

    def take(self, rows: Rows, packing: Packing, types: Types, documents: Documents) -> Columns:
        """Copy the rows into new columns of these `types`."""
        counts = self.bounds[rows + 1] - self.bounds[rows]
        examples = self.examples[spread(self.bounds[rows], counts)]
        starts = documents.bounds[examples]
        stops = np.minimum(documents.bounds[examples + 1], starts + packing.length)
        joined = offsets_of(stops - starts)
        padding = np.arange(len(rows)) * packing.length - joined[offsets_of(counts)[:-1]]
        pieces = Stretches(starts, stops, joined[:-1] + np.repeat(padding, counts))
        return packing.copy(types, len(rows), np.zeros_like(starts), pieces, lambda _: [documents])


def fit(packing: Packing, documents: Documents, truncate: bool, where: Callable[[int], str]) -> Fit:
    """Fill rows with the documents. `where` names one that is too long, by its number."""
    lengths = np.diff(documents.bounds)
    if not truncate and len(long := np.flatnonzero(lengths > packing.length)):
        raise DataError(
            f"The example in {where(int(long[0]))} has {lengths[long[0]]:,} tokens"
            f"{' with its separator' if packing.gap else ''}, and a row holds {packing.length:,}. "
            "Pass truncate=True, raise the length, or filter such examples out."
        )
    examples = np.flatnonzero(lengths)
    rows = best_fit_decreasing(np.minimum(lengths[examples], packing.length), packing.length)
    leaders = np.unique(rows, return_index=True)[1]
    sizes = np.bincount(rows)[leaders.argsort()]
    return Fit(examples[leaders[rows].argsort(kind="stable")], offsets_of(sizes))


def best_fit_decreasing(lengths: Rows, capacity: int) -> Rows:
    """Return each example's row. From the longest down, each goes where it leaves the least room.

    >>> best_fit_decreasing(np.array([2, 7, 3, 8]), 10).tolist()
    [0, 1, 1, 0]
    """
    order = (-lengths).argsort(kind="stable")
    rooms: list[int] = []  # The distinct amounts of room that rows have left, ascending.
    rows_with: dict[int, list[int]] = {}
    chosen, opened = [], 0
    for length in lengths[order].tolist():
        if (place := bisect_left(rooms, length)) == len(rooms):
            row, room, opened = opened, capacity, opened + 1
        else:
            room = rooms[place]
            row = rows_with[room].pop()
            if not rows_with[room]:
                del rooms[place], rows_with[room]
        chosen.append(row)
        if (left := room - length) in rows_with:
            rows_with[left].append(row)
        elif left:
            rows_with[left] = [row]
            insort(rooms, left)
    rows = np.empty(len(order), np.int64)
    rows[order] = chosen
    return rows
