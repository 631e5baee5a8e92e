"""The encoders of numbers, ranks, vectors and dates."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from feedline.encoding.cells.numbers import LARGEST
from feedline.encoding.cells.spelling import Floats
from feedline.encoding.encoders.contract import Encoded, InputLayout
from feedline.encoding.staging import absent
from feedline.table.columns import Dense

_DAY = 86_400
_PERIODS = np.array([365.2425 * _DAY, 7 * _DAY, _DAY])
_QUANTILES = 1001
_RANKED_ROWS = 1_000_000
_BLOCK_VALUES = 1 << 16


@dataclass(frozen=True)
class Number:
    """`(value - mean) / scale`, with `fill` for a missing value."""

    mean: float
    scale: float
    fill: float
    kind: Literal["number"] = "number"

    @classmethod
    def fit(cls, pieces: Iterable[Floats], standardize: bool) -> Self:
        (mean,), (scale,) = moments(piece[:, None] for piece in pieces)
        return cls(mean, scale, mean) if standardize else cls(0.0, 1.0, mean)

    @property
    def layout(self) -> InputLayout:
        return InputLayout("number")

    def transform(self, piece: Floats) -> Encoded:
        return Encoded(_scaled(piece, self.mean, self.scale, self.fill), absent(piece))


@dataclass(frozen=True)
class Vector:
    """A `Number` for each position."""

    mean: tuple[float, ...]
    scale: tuple[float, ...]
    fill: tuple[float, ...]
    kind: Literal["vector"] = "vector"

    @classmethod
    def fit(cls, pieces: Iterable[Floats], standardize: bool) -> Self:
        mean, scale = moments(pieces)
        if standardize:
            return cls(mean, scale, mean)
        return cls((0.0,) * len(mean), (1.0,) * len(mean), mean)

    @property
    def layout(self) -> InputLayout:
        return InputLayout("vector", (len(self.mean),))

    def transform(self, piece: Floats) -> Encoded:
        return Encoded(_scaled(piece, self.mean, self.scale, self.fill), absent(piece))


@dataclass(frozen=True)
class Rank:
    """A value's place among the training rows, from 0 to 1. Equal values share their mean place."""

    values: tuple[float, ...]
    ranks: tuple[float, ...]
    kind: Literal["rank"] = "rank"

    @classmethod
    def fit(cls, pieces: Iterable[Floats], rows: int) -> Self:
        stride, seen, sampled = -(-rows // _RANKED_ROWS), 0, []
        for piece in pieces:
            sampled.append(piece[-seen % stride :: stride].copy())
            seen += len(piece)
        ordered = np.sort(np.concatenate(sampled))
        ordered = ordered[~np.isnan(ordered)]
        if len(ordered) < 2:
            return cls((0.0,), (0.5,))
        values = np.unique(ordered[np.arange(_QUANTILES) * (len(ordered) - 1) // (_QUANTILES - 1)])
        places = (ordered.searchsorted(values) + ordered.searchsorted(values, "right") - 1) / 2
        return cls(tuple(values.tolist()), tuple((places / (len(ordered) - 1)).tolist()))

    @property
    def layout(self) -> InputLayout:
        return InputLayout("number")

    def transform(self, piece: Floats) -> Encoded:
        ranks = np.interp(piece, self.values, self.ranks)
        return Encoded(_scaled(ranks, 0.0, 1.0, 0.5), absent(piece))


@dataclass(frozen=True)
class Date:
    """The standardised time, then the sines and the cosines of its place in year, week and day."""

    mean: float
    scale: float
    kind: Literal["date"] = "date"

    @classmethod
    def fit(cls, pieces: Iterable[Floats]) -> Self:
        (mean,), (scale,) = moments(piece[:, None] for piece in pieces)
        return cls(mean, max(scale, _DAY) if scale == 1 else scale)

    @property
    def layout(self) -> InputLayout:
        return InputLayout("vector", (1 + 2 * len(_PERIODS),))

    def transform(self, piece: Floats) -> Encoded:
        angles = piece[:, None] % _PERIODS / _PERIODS * math.tau
        features = np.column_stack(
            [(piece - self.mean) / self.scale, np.sin(angles), np.cos(angles)]
        )
        return Encoded(_scaled(features, 0.0, 1.0, 0.0), absent(piece))


def moments(pieces: Iterable[Floats]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and the standard deviation of each column of these matrices, NaN aside.

    A column that does not vary has deviation 1. Both are rounded, far below what float32 shows, so
    that a machine's order of summation seldom reaches them.
    """
    count: Any = 0
    mean: Any = 0.0
    squares: Any = 0.0
    origin: Any = 0.0
    for piece in _blocks(pieces):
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
    means, scales = zip(*map(_rounded, (origin + mean).tolist(), deviation.tolist()), strict=True)
    return means, scales


def _blocks(pieces: Iterable[Floats]) -> Iterator[Floats]:
    """The rows in blocks of one size, so that no sum depends on where a file's chunks end."""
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


def _rounded(mean: float, deviation: float) -> tuple[float, float]:
    # 0.1 + 0.2 beside 0.3 is no variation, and as a scale it would blow up any other value.
    if deviation <= 2 * math.ulp(mean):
        return mean, 1.0
    digits = 9 - math.floor(math.log10(deviation))
    return round(mean, digits) + 0.0, round(deviation, digits)


def _scaled(piece: Floats, mean: Any, scale: Any, fill: Any) -> Dense:
    missing = np.isnan(piece)
    values = (np.where(missing, fill, piece) if missing.any() else piece) - mean
    values /= scale
    return Dense(values.clip(-LARGEST, LARGEST, out=values).astype(np.float32))
