"""This module notices vectors that were preprocessed in another way than the training rows.

Counts, their logarithms and z-scores have much the same range, so bounds do not tell them apart.
The shares of whole and of negative numbers among a row's nonzero values do.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from feedline.tabular.encoding.cells.sparse import Entries
from feedline.tabular.encoding.cells.spelling import Floats

_FEWEST_VALUES = 10
"""The shares of a row with fewer nonzero values say nothing."""
_FEWEST_ROWS = 20
_LEAST_MARGIN = 0.2
_GLANCE = 64


@dataclass(frozen=True)
class Shares:
    """These are the lowest and the highest share that a training row had."""

    whole: tuple[float, float]
    negative: tuple[float, float]

    @classmethod
    def fit(cls, pieces: Iterable[Floats | pl.Series]) -> Self | None:
        shares = np.hstack([_shares(piece)[0] for piece in pieces])
        if shares.shape[1] < _FEWEST_ROWS:
            return None
        return cls(*((float(each.min()), float(each.max())) for each in shares))

    def count_unlike(self, piece: Floats | pl.Series) -> int:
        """Count the nonzero values of the rows that are unlike any training row, if most are."""
        low, high = np.transpose([self.whole, self.negative])[..., None]
        for rows in (piece[:_GLANCE], piece):  # The glance spares correct rows a pass.
            shares, sizes = _shares(rows)
            margin = np.maximum(1.5 / np.sqrt(sizes), _LEAST_MARGIN)  # Three standard errors.
            unlike = ((shares < low - margin) | (shares > high + margin)).any(axis=0)
            if 2 * np.count_nonzero(unlike) <= len(unlike):
                return 0
        return int(sizes[unlike].sum())

    def describe(self) -> str:
        """
        >>> Shares(whole=(0, 0.1), negative=(0, 0)).describe()
        'fractions, and none is negative'
        """
        whole = "whole numbers" if self.whole[0] > 0.5 else "numbers"
        kind = "fractions" if self.whole[1] < 0.5 else whole
        return f"{kind}, and {'some are' if self.negative[1] else 'none is'} negative"


def _shares(piece: Floats | pl.Series) -> tuple[Floats, Floats]:
    """Return both shares, and the count of nonzero values, of each row that has enough of them."""
    entries = Entries.of(piece) if isinstance(piece, pl.Series) else None
    values = entries.values if entries else np.asarray(piece)
    nonzero = abs(values) > 0
    marks = nonzero, nonzero & (values == np.rint(values)), values < 0
    counts = np.array([entries.row_sums(m) if entries else m.sum(axis=1) for m in marks])
    counts = counts[:, counts[0] >= _FEWEST_VALUES]
    return counts[1:] / counts[0], counts[0]
