"""This module holds the type `number`, and the scaling that other types share with it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.common.usercode import Code
from feedline.data.table.columns import Dense
from feedline.tabular.encoding.cells.numbers import LARGEST
from feedline.tabular.encoding.cells.spelling import Floats, Mask
from feedline.tabular.encoding.column_types.base import ColumnType, Encoded, InputLayout
from feedline.tabular.encoding.rules import Rules
from feedline.tabular.encoding.schema import OPTIONAL
from feedline.tabular.encoding.spec import InputSpec
from feedline.tabular.encoding.staging.column import Keep, StagedColumn, absent

_BLOCK_VALUES = 1 << 16
_MARGIN = 2
"""The bounds are this many standard deviations beyond the training rows' range."""
_WILD = 4
"""A wild value is beyond the bounds by at least this many times their width."""
FEWEST_SHIFTED = 10

_PerColumn: TypeAlias = tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Bounded(ColumnType):
    """This type clips values far outside the training range, where a model's answers are wild.

    Labels and the encoders of format 1 have no bounds.
    """

    low: tuple[float, ...] = field(default=(), metadata=OPTIONAL)
    high: tuple[float, ...] = field(default=(), metadata=OPTIONAL)
    """`low` and `high` have a bound for each value of a row, in the file's units."""

    def encode(self, piece: Floats, mean: Any, scale: Any, fill: Any) -> Encoded:
        alarming = 0
        if self.low and ((piece < self.low) | (piece > self.high)).any():
            alarming = int(count_alarming(piece, self.low, self.high, fill).sum())
            piece = piece.clip(self.low, self.high)
        return Encoded(scaled(piece, mean, scale, fill), absent(piece), alarming)


@dataclass(frozen=True)
class NumberColumn(Bounded):
    """A value becomes `(value - mean) / scale`, and a missing one counts as `fill`."""

    keep = Keep.NUMBER
    mean: float
    scale: float
    fill: float

    @classmethod
    def fit(cls, column: StagedColumn, spec: InputSpec, training: Mask, code: Code) -> Self:
        return next(cls.fit_each([column], [spec], training, code))

    @classmethod
    def fit_each(
        cls, columns: Sequence[StagedColumn], specs: Sequence[InputSpec], training: Mask, code: Code
    ) -> Iterator[Self]:
        """Fit as many columns at once as fill one block, so that each has the sums it has alone."""
        step = max(_BLOCK_VALUES // len(training), 1)
        for start in range(0, len(columns), step):
            batch = columns[start : start + step]
            means, scales = moments(_side_by_side(batch, training), order="F")
            extremes = extremes_of(_side_by_side(batch, training))
            standardized = [spec.standardize for spec in specs[start : start + step]]
            lows, highs = fit_bounds(*extremes, scales, standardized, batch[0].read.rules)
            for index, (mean, scale) in enumerate(zip(means, scales, strict=True)):
                scaling = (mean, scale) if standardized[index] else (0.0, 1.0)
                yield cls(
                    *scaling, mean, low=lows[index : index + 1], high=highs[index : index + 1]
                )

    @classmethod
    def of(cls, pieces: Iterable[Floats], standardize: bool) -> Self:
        (mean,), (scale,) = moments(piece[:, None] for piece in pieces)
        return cls(mean, scale, mean) if standardize else cls(0.0, 1.0, mean)

    @property
    def layout(self) -> InputLayout:
        return InputLayout("number")

    def transform(self, piece: Floats) -> Encoded:
        return self.encode(piece, self.mean, self.scale, self.fill)


def _side_by_side(columns: Sequence[StagedColumn], rows: Mask) -> Iterator[Floats]:
    """Yield a matrix for each chunk, with these rows of these columns."""
    for index, (start, first) in enumerate(columns[0].placed()):
        others = [column[index] for column in columns[1:]]
        pieces = np.array([first, *others]) if others else first[None]
        yield pieces.compress(rows[start : start + len(first)], 1).T


def extremes_of(pieces: Iterable[Floats]) -> tuple[Floats, Floats]:
    low: Any = np.nan
    high: Any = np.nan
    for piece in filter(len, pieces):
        rows = piece.reshape(len(piece), -1)
        low, high = np.fmin(low, np.fmin.reduce(rows)), np.fmax(high, np.fmax.reduce(rows))
    empty = np.isnan(low)
    low[empty] = high[empty] = 0
    return low, high


def fit_bounds(
    lowest: Floats, highest: Floats, deviation: Any, standardized: Any, rules: Rules
) -> tuple[_PerColumn, _PerColumn]:
    """Counts that the model gets as they are stay whole numbers when they are bounded."""
    if not rules.bounds_outliers:
        return (), ()
    low, high = bounds_of(lowest, highest, deviation)
    if rules.keeps_counts_whole:
        whole = np.logical_not(standardized) & (lowest % 1 == 0) & (highest % 1 == 0)
        low, high = np.where(whole, np.floor(low), low), np.where(whole, np.ceil(high), high)
    return tuple(low.tolist()), tuple(high.tolist())


def bounds_of(lowest: Any, highest: Any, deviation: Any) -> tuple[Any, Any]:
    # A constant gets no margin: its weights have learned nothing.
    margin = np.minimum(np.multiply(deviation, _MARGIN), highest - lowest)
    return lowest - margin, highest + margin


def is_wild(values: Floats, low: Any, high: Any, mean: Any) -> Mask:
    """Mark the values that are too far beyond the bounds to be from the column's own tail.

    Where the bounds reach further from the mean on one side, that tail is heavy and may be longer.
    Of a constant, nothing is known.

    >>> is_wild(np.array([-50, 30, 50]), -5, 5, 0), is_wild(np.array([-50, 50]), -1, 9, 0)
    (array([ True, False,  True]), array([ True, False]))
    """
    below, above = np.subtract(mean, low), np.subtract(high, mean)
    with np.errstate(all="ignore"):
        reach, skew = _WILD * (below + above), np.sqrt(above / below)
        too_high = values > high + reach * np.maximum(skew, 1)
        return np.asarray(too_high | (values < low - reach / np.minimum(skew, 1)))


def count_alarming(rows: Floats, low: Any, high: Any, mean: Any) -> NDArray[np.intp]:
    """Count each column's wild values, or all bounded ones if they are most, as in another unit."""
    bounded = np.count_nonzero((rows < low) | (rows > high), axis=0)
    if not bounded.any():
        return np.asarray(bounded)
    are_most = (bounded >= FEWEST_SHIFTED) & (bounded > len(rows) / 2)
    wild = np.count_nonzero(is_wild(rows, low, high, mean), axis=0)
    return np.asarray(np.where(are_most, bounded, wild))


def moments(
    pieces: Iterable[Floats], order: Literal["K", "F"] = "K"
) -> tuple[_PerColumn, _PerColumn]:
    """Return the mean and the standard deviation of each column of these matrices, NaN aside.

    A column that does not vary has deviation 1. Both are rounded, far below what float32 shows, so
    that a machine's order of summation seldom reaches them. In the `order` "F", a column is summed
    exactly as if it had no neighbours.
    """
    count: Any = 0
    mean: Any = 0.0
    squares: Any = 0.0
    origin: Any = 0.0
    for block in _blocks(pieces):
        piece = np.asarray(block, order=order)
        # Measured from a value of the column, a large offset costs no precision.
        if not np.all(count):
            origin = np.where(count, origin, np.nan_to_num(np.fmin.reduce(piece)))
        offsets, missing = piece - origin, np.isnan(piece)
        gaps = missing.any()
        rows = len(piece) - missing.sum(axis=0) if gaps else len(piece)
        centre = (np.nansum if gaps else np.sum)(offsets, axis=0) / np.maximum(rows, 1)
        offsets -= centre
        if gaps:
            offsets[missing] = 0
        # The pairwise update of Chan, Golub and LeVeque.
        share = rows / np.maximum(count + rows, 1)
        squares += (
            np.square(offsets, out=offsets).sum(axis=0) + (centre - mean) ** 2 * count * share
        )
        mean += (centre - mean) * share
        count += rows
    deviation = np.sqrt(squares / np.maximum(count, 1))
    means, scales = zip(*map(rounded, (origin + mean).tolist(), deviation.tolist()), strict=True)
    return means, scales


def _blocks(pieces: Iterable[Floats]) -> Iterator[Floats]:
    """Yield the rows in blocks of one size, so that no sum depends on where a file's chunks end."""
    held: list[Floats] = []
    rows = 0
    for piece in pieces:
        size = max(_BLOCK_VALUES // piece.shape[1], 1)
        while len(piece):
            held.append(piece[: size - rows])
            piece, rows = piece[size - rows :], rows + len(held[-1])
            if rows == size:
                yield np.concatenate(held) if len(held) > 1 else held[0]
                held, rows = [], 0
    if held:
        yield np.concatenate(held) if len(held) > 1 else held[0]


def rounded(mean: float, deviation: float) -> tuple[float, float]:
    # 0.1 + 0.2 beside 0.3 is no variation, and as a scale it would blow up any other value.
    if deviation <= 2 * math.ulp(mean):
        return mean, 1.0
    digits = 9 - math.floor(math.log10(deviation))
    return round(mean, digits) + 0.0, round(deviation, digits)


def scaled(piece: Floats, mean: Any, scale: Any, fill: Any) -> Dense:
    missing = np.isnan(piece)
    values = (np.where(missing, fill, piece) if missing.any() else piece) - mean
    values /= scale
    return Dense(values.clip(-LARGEST, LARGEST, out=values).astype(np.float32))
