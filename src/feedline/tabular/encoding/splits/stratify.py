"""This module draws rows, or groups of rows, at random but in proportion within each stratum."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.data.order import derive_seed
from feedline.data.order.permutation import Permutation, Rows

Codes: TypeAlias = NDArray[np.integer[Any]]

_ROWS_AT_ONCE = 1 << 20


def hold_out(strata: Codes, share: float, key: int) -> NDArray[np.bool_]:
    """Mark a share of the rows, and at least one. Each stratum keeps a row that is not marked.

    >>> held = hold_out(np.array([0] * 8 + [1] * 4), 0.25, key=0)
    >>> int(held[:8].sum()), int(held[8:].sum())
    (2, 1)
    """
    sizes = np.bincount(strata)
    # Rounding the running total keeps many small strata from all being rounded down.
    wanted = np.diff(np.floor(sizes.cumsum() * share + 0.5), prepend=0).clip(max=sizes - 1).clip(0)
    if not wanted.any() and sizes.max() > 1:
        wanted[sizes.argmax()] = 1
    held = np.zeros(len(strata), bool)
    for stratum, rows, positions in _shuffled(strata, key):
        held[rows] = positions < wanted[stratum]
    return held


def assign_folds(strata: Codes, parts: int, key: int) -> Codes:
    """Return each row's part. Parts differ by at most one row, in all and within each stratum."""
    sizes = np.bincount(strata)
    before = sizes.cumsum() - sizes
    assigned = np.empty(len(strata), np.int16)
    for stratum, rows, positions in _shuffled(strata, key):
        assigned[rows] = (before[stratum] + positions) % parts
    return assigned


def assign_groups(groups: Codes, strata: Codes, shares: Sequence[float], key: int) -> Codes:
    """Return each row's part, with the rows of a group in one, and with no part empty.

    Stratum by stratum, each group goes to the part that lags furthest behind its share. A group's
    stratum is that of its first row. There must be a group for each part.
    """
    _, first, members, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    order = _shuffled_groups(first, key)
    order = order[strata[first[order]].argsort(kind="stable")]
    held, chosen = [0.0] * len(shares), []
    for size in sizes[order].tolist():
        lags = [(rows + size / 2) / share for rows, share in zip(held, shares, strict=True)]
        chosen.append(part := lags.index(min(lags)))
        held[part] += size
    assigned = np.empty(len(first), np.int16)
    assigned[order] = chosen
    for part in range(len(shares)):
        if not held[part]:
            spare = order[assigned[order] == np.bincount(assigned).argmax()]
            assigned[spare[sizes[spare].argmin()]] = part
    return assigned[members]


def with_all_strata_in_first(parts: Codes, groups: Codes, strata: Codes) -> Codes:
    """Give the first of two parts a group of each stratum, unless the second would stay empty.

    >>> with_all_strata_in_first(np.array([1, 0, 0]), np.arange(3), np.array([0, 1, 1])).tolist()
    [0, 1, 0]
    """
    _, first, members = np.unique(groups, return_index=True, return_inverse=True)
    order, assigned, strata = first.argsort(), parts[first], strata[first]
    for stratum in np.setdiff1d(strata, strata[assigned == 0]):
        assigned[order[strata[order] == stratum][0]] = 0
    if not assigned.any():
        if (counts := np.bincount(strata)).max() == 1:
            return parts
        assigned[order[strata[order] == counts.argmax()][0]] = 1
    return assigned[members]


def with_several_strata(parts: Codes, groups: Codes, strata: Codes, kept: int, key: int) -> Codes:
    """Give a part that has one stratum a group of each other, from a part that then keeps `kept`.

    Otherwise a held-out seventh of a few cases and controls would be one case or one control.

    >>> groups, strata = np.arange(6), np.array([0, 0, 0, 1, 1, 1])
    >>> parts = with_several_strata(np.array([1, 0, 0, 0, 0, 0]), groups, strata, kept=2, key=0)
    >>> np.bincount(strata[parts == 1]).tolist()
    [1, 1]
    """
    _, first, members = np.unique(groups, return_index=True, return_inverse=True)
    order = _shuffled_groups(first, key)
    assigned, strata = parts[first], strata[first]
    for part in np.unique(assigned):
        if len(own := np.unique(strata[assigned == part])) > 1:
            continue
        for stratum in np.setdiff1d(strata, own):
            spare = order[strata[order] == stratum]
            if (counts := np.bincount(assigned[spare])).max() > kept:
                assigned[spare[assigned[spare] == counts.argmax()][0]] = part
    return assigned[members]


def rarest_in_group(groups: Codes, strata: Codes) -> Codes:
    """Give each row the rarest stratum of its group, and number the strata from the rarest on.

    `assign_groups` then deals the groups of a rare class first, so that each part gets its share.

    >>> rarest_in_group(np.array([0, 0, 1, 1]), np.array([5, 5, 5, 7])).tolist()
    [1, 1, 0, 0]
    """
    _, first, members, sizes = np.unique(
        strata, return_index=True, return_inverse=True, return_counts=True
    )
    rarest = np.full(groups.max() + 1, len(sizes))
    np.minimum.at(rarest, groups, np.lexsort((first, sizes)).argsort()[members])
    return np.asarray(rarest[groups])


def _shuffled_groups(first_rows: Rows, key: int) -> Rows:
    """Shuffle them from their order of appearance, so that their names do not matter."""
    return first_rows.argsort()[Permutation(len(first_rows), key).between(0, len(first_rows))]


def _shuffled(strata: Codes, key: int) -> Iterator[tuple[int, Rows, Rows]]:
    """Yield stretches of each stratum's rows, with each row's position in the stratum's shuffle."""
    order, end = strata.argsort(kind="stable"), 0
    for stratum, size in enumerate(np.bincount(strata).tolist()):
        rows, end = order[end : end + size], end + size
        # Named by its first row, so that renaming the classes does not change the draw.
        shuffle = Permutation(size, derive_seed(key, rows[0] if size else 0))
        for start in range(0, size, _ROWS_AT_ONCE):
            stop = min(start + _ROWS_AT_ONCE, size)
            yield stratum, rows[start:stop], shuffle.between(start, stop)
