"""Drawing rows with replacement, by weight."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from feedline.data.order.counter import bits_between, derive_seed, fractions
from feedline.data.order.inputs import DatasetView, PerRow, amounts, capture, codes, digest, whole
from feedline.data.order.permutation import Rows
from feedline.data.order.streams import EpochRows, RowOrder
from feedline.errors import ArgumentError


class Weighted:
    """Draw each row with a probability in proportion to its weight, with replacement.

    `weights` has one number for each row, or names the column that does. A row of weight 0 is
    never drawn. An epoch has `size` draws, by default as many as the dataset has rows.
    """

    def __init__(self, weights: PerRow, *, size: int | None = None) -> None:
        self._weights = capture(weights, "weights")
        self._size = None if size is None else whole("size", size, 1)
        self._balance = False
        if not isinstance(self._weights, str):
            _relative(self._weights)

    @classmethod
    def balanced(cls, classes: PerRow, *, size: int | None = None) -> Self:
        """Draw every class equally often. `classes` has each row's class, or names a column."""
        given = capture(classes, "classes")
        order = cls(given if isinstance(given, str) else _balancing(given), size=size)
        order._balance = isinstance(given, str)
        return order

    def _apply(self, data: DatasetView, seed: int) -> RowOrder:
        values = data.resolve(self._weights, "weights or classes")
        weights = _relative(_balancing(values) if self._balance else values)
        ends = np.cumsum(weights)

        def stretch(epoch: int) -> EpochRows:
            key = derive_seed("weighted", seed, epoch)

            def draw(start: int, stop: int) -> Rows:
                points = fractions(bits_between(key, start, stop)) * ends[-1]
                # Ascending points share most of their search path, which then stays in the cache.
                ascending, rows = points.argsort(), np.empty(len(points), np.int64)
                rows[ascending] = ends.searchsorted(points[ascending], side="right")
                return rows

            return draw

        size = self._size or data.size
        return RowOrder(f"weighted(size={size}, weights={digest(weights)})", size, stretch)


def _balancing(classes: NDArray[Any]) -> NDArray[Any]:
    numbered = codes(classes, "classes")
    return 1 / np.bincount(numbered)[numbered]


def _relative(values: NDArray[Any]) -> NDArray[np.float64]:
    """Divide the weights by the largest, so that their sum neither overflows nor vanishes."""
    weights = amounts(values, "weights")
    if not weights.any():
        raise ArgumentError(f"None of the {len(weights)} weights is above 0: no row can be drawn.")
    weights /= weights.max()
    return weights
