"""The type `date` holds dates and times, which are parsed to seconds since 1970."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import polars as pl

from feedline.common.usercode import Code
from feedline.tabular.encoding.cells.dates import (
    is_day_first,
    parse_dates,
    parse_formatted,
    typed_seconds,
)
from feedline.tabular.encoding.cells.spelling import Floats, Mask
from feedline.tabular.encoding.column_types.base import ColumnType, Encoded, InputLayout
from feedline.tabular.encoding.column_types.number import moments, scaled
from feedline.tabular.encoding.schema import Input
from feedline.tabular.encoding.spec import InputSpec
from feedline.tabular.encoding.staging.column import Keep, StagedColumn, absent, is_date, text_of
from feedline.tabular.encoding.staging.parsing import ParseHints
from feedline.tabular.encoding.staging.spool import Piece

_DAY = 86_400
PERIODS = np.array([365.2425 * _DAY, 7 * _DAY, _DAY])


@dataclass(frozen=True)
class DateColumn(ColumnType):
    """A row is the scaled time, then the sines and cosines of its phase in year, week and day."""

    keep = Keep.DATE
    mean: float
    scale: float

    @classmethod
    def parse(
        cls, column: StagedColumn, spec: InputSpec, known: ParseHints, found: ParseHints
    ) -> None:
        def typed(piece: Piece) -> bool:
            return isinstance(piece, pl.Series) and is_date(piece.dtype)

        def seconds(piece: Piece) -> Floats:
            if typed(piece):
                return typed_seconds(pl.Series(piece))
            if spec.format:
                return parse_formatted(text_of(piece), spec.format)
            return parse_dates(text_of(piece), day_first)

        day_first = known.day_first.get(column.name, column.read.day_first)
        if not spec.format:
            texts = ((start, text_of(p)) for start, p in column.placed() if not typed(p))
            with column.blamed():
                day_first = is_day_first(texts, day_first)
        column.convert(seconds)
        if day_first is not None:
            found.day_first[column.name] = day_first

    @classmethod
    def fit(cls, column: StagedColumn, spec: InputSpec, training: Mask, code: Code) -> Self:
        (mean,), (scale,) = moments(piece[:, None] for piece in column.among(training))
        return cls(mean, max(scale, _DAY) if scale == 1 else scale)

    @property
    def layout(self) -> InputLayout:
        return InputLayout("vector", (1 + 2 * len(PERIODS),))

    def transform(self, piece: Floats) -> Encoded:
        angles = piece[:, None] % PERIODS / PERIODS * math.tau
        features = np.column_stack(
            [(piece - self.mean) / self.scale, np.sin(angles), np.cos(angles)]
        )
        return Encoded(scaled(features, 0.0, 1.0, 0.0), absent(piece))

    @classmethod
    def describe(cls, column: Input, low: float, high: float) -> dict[str, Any]:
        ends = (np.datetime64(round(seconds), "s") for seconds in (low, high))
        return {"range": [str(end).removesuffix("T00:00:00") for end in ends]}
