"""The orders that form whole batches: of one group, or of similar lengths."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from feedline.data.order.counter import derive_seed
from feedline.data.order.inputs import (
    DatasetView,
    PerRow,
    amounts,
    capture,
    codes,
    digest,
    vector,
    whole,
)
from feedline.data.order.permutation import Permutation, Rows
from feedline.data.order.plans import BatchPlan
from feedline.data.order.streams import spread
from feedline.errors import ArgumentError

# Lengths that agree in this many leading bits, so to a sixteenth, count as equal. Without such
# ties, a dataset of all different lengths would form the same batches in every epoch.
_LENGTH_BITS = 5


@dataclass(frozen=True)
class BatchOrder:
    """An order of whole batches, applied to a dataset. `plan` takes the global batch size."""

    name: str
    plan: Callable[[int | None], BatchPlan]


class _Cuts(NamedTuple):
    """Batches among sorted rows. A short one may borrow the `spare` rows just before its start."""

    starts: Rows
    sizes: Rows
    spare: Rows


class Grouped:
    """Shuffle so that each global batch holds rows of one group, such as one aspect ratio.

    `groups` has each row's group, or names a column. Each group may end in a short batch, which
    `drop_last` drops, and `repeat` fills up with rows of that group.
    """

    def __init__(self, groups: PerRow) -> None:
        self._groups = capture(groups, "groups")

    def _apply(self, data: DatasetView, seed: int, drop_last: bool, repeat: bool) -> BatchOrder:
        groups = codes(data.resolve(self._groups, "groups"), "groups")
        counts = np.bincount(groups)
        name = f"grouped(groups={digest(groups)}, drop_last={drop_last})"

        def plan(batch_size: int | None) -> BatchPlan:
            full = batch_size or 1
            steps = counts // full if drop_last else -(-counts // full)
            within = spread(np.zeros_like(steps), steps) * full
            starts = np.repeat(np.cumsum(counts) - counts, steps) + within
            sizes = np.minimum(full, np.repeat(counts, steps) - within)
            cuts = _Cuts(starts, sizes, within)
            key = derive_seed("grouped", seed)
            return _batches(key, groups, data.size, cuts, full if repeat else 0, repeat)

        return BatchOrder(name, plan)


class Bucketed:
    """Shuffle so that each global batch holds rows of similar length, and needs little padding.

    `lengths` has each row's length, or names a ragged, text or integer column. With `max_tokens`,
    a global batch takes rows as long as their number times the longest length stays within that
    budget. The loader's batch size, if it has one, is then only an upper limit.
    """

    def __init__(self, lengths: PerRow, *, max_tokens: int | None = None) -> None:
        self._lengths = capture(lengths, "lengths")
        self._max_tokens = None if max_tokens is None else whole("max_tokens", max_tokens, 1)

    def _apply(self, data: DatasetView, seed: int, drop_last: bool, repeat: bool) -> BatchOrder:
        given, budget = self._lengths, self._max_tokens
        if isinstance(given, str):
            given = vector(data.lengths(given), "lengths")
        lengths = np.ceil(amounts(data.resolve(given, "lengths"), "lengths")).astype(np.int64)
        if budget is not None:
            _check_budget(lengths, budget, drop_last)
        coarse = np.maximum(np.frexp(lengths)[1] - _LENGTH_BITS, 0)
        buckets = lengths >> coarse << coarse
        name = f"bucketed(lengths={digest(lengths)}, max_tokens={budget}, drop_last={drop_last})"

        def plan(batch_size: int | None) -> BatchPlan:
            used = data.size
            if budget is None:
                used -= used % (batch_size or 1) if drop_last else 0
                starts = np.arange(0, used, batch_size or 1, dtype=np.int64)
            else:
                starts = _within_budget(lengths, buckets, budget, batch_size or used)
            cuts = _Cuts(starts, np.diff(starts, append=used), starts)
            full = (batch_size or 1) if repeat and budget is None else 0
            return _batches(derive_seed("bucketed", seed), buckets, used, cuts, full, repeat)

        return BatchOrder(name, plan)


def _check_budget(lengths: Rows, budget: int, drop_last: bool) -> None:
    if drop_last:
        raise ArgumentError(
            f"drop_last=True contradicts max_tokens={budget}: batches that fill a token budget "
            "have no full size. Leave one of them out."
        )
    if len(over := np.flatnonzero(lengths > budget)):
        raise ArgumentError(
            f"Row {over[0]} has the length {lengths[over[0]]}, above max_tokens={budget}. "
            f"Raise max_tokens to {lengths.max()} or more, or shorten such rows."
        )


def _within_budget(lengths: Rows, buckets: Rows, budget: int, most_rows: int) -> Rows:
    """Find where batches start among the rows sorted by bucket, however each is shuffled."""
    ends = np.cumsum(np.unique(buckets, return_counts=True)[1])
    longest = np.sort(lengths)[ends - 1]
    starts: list[int] = []
    begin = 0
    for end, length in zip(ends.tolist(), longest.tolist(), strict=True):
        fits = min(most_rows, budget // max(length, 1))
        # The last batch of the shorter buckets continues into this one if it has room.
        first = starts[-1] + fits if starts and starts[-1] + fits > begin else begin
        starts.extend(range(first, end, fits))
        begin = end
    return np.array(starts, np.int64)


def _batches(key: int, labels: Rows, used: int, cuts: _Cuts, full: int, repeat: bool) -> BatchPlan:
    """Shuffle the rows, keep `used`, sort those by label, cut them, and shuffle the cuts.

    A batch of fewer than `full` rows borrows the nearest, and repeats them if they are too few.
    """
    sizes = np.maximum(cuts.sizes, full)
    borrowed = np.minimum(sizes - cuts.sizes, cuts.spare)
    starts, distinct = cuts.starts - borrowed, cuts.sizes + borrowed
    # NumPy sorts 16-bit values by radix, several times faster.
    narrow = labels.astype(np.uint16) if labels.max(initial=0) < 1 << 16 else labels

    def batches(epoch: int, offset: int) -> Iterator[tuple[int, Rows]]:
        rows = Permutation(len(labels), derive_seed(key, epoch, "rows")).between(0, used)
        rows = rows[narrow[rows].argsort(kind="stable")]
        turns = Permutation(len(sizes), derive_seed(key, epoch, "batches")).between(0, len(sizes))
        counts = sizes[turns]
        within = spread(np.zeros_like(counts), counts)
        if full:
            within %= np.repeat(distinct[turns], counts)
        rows = rows[np.repeat(starts[turns], counts) + within]
        bounds = np.concatenate([[0], np.cumsum(counts)])
        return ((start, rows[start:stop]) for start, stop in pairwise(bounds[offset:].tolist()))

    return BatchPlan(batches, len(sizes), repeat, sizes)
