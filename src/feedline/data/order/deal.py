"""One epoch's sequence of a corpus's units, which is read at any place and never held whole."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from feedline.data.order.permutation import Permutation, Rows

_PAGE = 1 << 13
"""This changes the speed alone."""


class Deal:
    """A sequence of `count` units, shuffled by `key` unless that is None, and laid end to end.

    A unit is as long as its weight, such as its rows or its bytes. Lanes are equal stretches of
    the `total` length.

    >>> deal = Deal(3, np.array([5, 1, 4]).take, None)
    >>> deal.total, deal.between(5, 7)
    (10, (array([1, 2]), array([ 5,  6, 10])))
    """

    def __init__(self, count: int, weights: Callable[[Rows], Rows], key: int | None) -> None:
        order = None if key is None else Permutation(count, key)

        @lru_cache(maxsize=32)
        def page(number: int) -> tuple[Rows, Rows]:
            """Return a page's units, and the places within the page at which they begin."""
            low, high = number * _PAGE, min((number + 1) * _PAGE, count)
            units = np.arange(low, high) if order is None else order.between(low, high)
            return units, np.concatenate([[0], weights(units).cumsum()])

        self._page = page
        self._origins = np.cumsum([0, *(page(n)[1][-1] for n in range(-(-count // _PAGE)))])
        self.count, self.total = count, int(self._origins[-1])

    def unit(self, index: int) -> int:
        number, within = divmod(index, _PAGE)
        return int(self._page(number)[0][within])

    def between(self, start: int, stop: int) -> tuple[Rows, Rows]:
        """Return the units that overlap a stretch, and the places of their starts and their end."""
        first, last = self._origins.searchsorted([start, stop - 1], "right") - 1
        pages = [(*self._page(n), self._origins[n]) for n in range(first, last + 1)]
        units = np.concatenate([units for units, _, _ in pages])
        ends = [places[1:] + origin for _, places, origin in pages]
        places = np.concatenate([self._origins[first : first + 1], *ends])
        low, high = places.searchsorted([start, stop - 1], "right") - 1
        return units[low : high + 1], places[low : high + 2]

    def nearest(self, place: int) -> int:
        """Return the index of the unit whose start is nearest to `place`."""
        if place >= self.total:
            return self.count
        number = int(self._origins.searchsorted(place, "right")) - 1
        places = self._page(number)[1] + self._origins[number]
        return number * _PAGE + int(np.abs(places - place).argmin())
