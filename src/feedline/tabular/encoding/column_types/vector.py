"""The type `vector` holds lists of numbers of one length, such as embeddings."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import polars as pl

from feedline.common.usercode import Code
from feedline.data.table.columns import Dense
from feedline.errors import DataError
from feedline.tabular.encoding.cells.numbers import LARGEST, finite
from feedline.tabular.encoding.cells.sparse import Entries, SparseRows, is_sparse
from feedline.tabular.encoding.cells.spelling import Floats, Mask
from feedline.tabular.encoding.cells.vectors import as_lists, as_matrix, holds_vectors, layout_of
from feedline.tabular.encoding.column_types.base import Encoded, InputLayout
from feedline.tabular.encoding.column_types.number import Bounded, extremes_of, fit_bounds, moments
from feedline.tabular.encoding.column_types.preprocessing import Shares
from feedline.tabular.encoding.column_types.sparse import (
    encode_sparse,
    match_features,
    parse_sparse,
    sparse_statistics,
)
from feedline.tabular.encoding.schema import OPTIONAL, Schema
from feedline.tabular.encoding.spec import InputSpec
from feedline.tabular.encoding.staging.column import Keep, StagedColumn, text_of
from feedline.tabular.encoding.staging.parsing import ParseHints
from feedline.tabular.encoding.staging.spool import Piece
from feedline.tabular.encoding.staging.stage import Stage


@dataclass(frozen=True)
class VectorColumn(Bounded):
    """Each position is scaled as a `NumberColumn` is."""

    keep = Keep.VALUE
    mean: tuple[float, ...]
    scale: tuple[float, ...]
    fill: tuple[float, ...]
    shape: tuple[int, ...] = field(default=(), metadata=OPTIONAL)
    """The model gets a row in this shape, or else flat."""
    given_shapes: tuple[tuple[int, ...], ...] = field(default=(), metadata=OPTIONAL)
    """The training data had arrays of these other shapes, which new rows may have too."""
    shares: Shares | None = field(default=None, metadata=OPTIONAL)

    @classmethod
    def parse(
        cls, column: StagedColumn, spec: InputSpec, known: ParseHints, found: ParseHints
    ) -> None:
        def lists(piece: Piece) -> pl.Series:
            typed = isinstance(piece, pl.Series) and holds_vectors(piece.dtype)
            return as_lists(pl.Series(piece) if typed else text_of(piece))

        width = known.widths.get(column.name)
        if names := match_features(column, known.features.get(column.name, ()) if width else None):
            found.features[column.name] = names
        widths = [dtype.width for dtype in column.dtypes if isinstance(dtype, SparseRows)]
        width = width or max(widths, default=None)
        if width is None:
            for start, piece in column.placed():
                with column.blamed(start):
                    if len(lengths := lists(piece).list.len().drop_nulls()):
                        width = int(lengths[0])
                        break
        if width is None:
            raise DataError(
                f"The column {column.name!r} holds no vector. Leave it out of data.inputs."
            )
        if spec.shape and math.prod(spec.shape) != width:
            raise DataError(
                f"The shape {spec.shape} of {column.name!r} holds {math.prod(spec.shape):,} "
                f"numbers, but its vectors have {width:,}. Correct the shape."
            )
        found.widths[column.name] = size = width

        def parsed(piece: Piece) -> Piece:
            if is_sparse(piece):
                return parse_sparse(piece, size, column.read.infinity)
            matrix = finite(as_matrix(lists(piece), size), column.read.infinity)
            return Entries.of(matrix).series() if widths else matrix

        column.convert(parsed)

    @classmethod
    def fit(cls, column: StagedColumn, spec: InputSpec, training: Mask, code: Code) -> Self:
        if any(isinstance(dtype, SparseRows) for dtype in column.dtypes):
            mean, scale, lowest, highest = sparse_statistics(column, training)
        else:
            mean, scale = moments(column.among(training))
            lowest, highest = extremes_of(column.among(training))
        scaling = (mean, scale) if spec.standardize else ((0.0,) * len(mean), (1.0,) * len(mean))
        given = _array_shapes(column, len(mean))
        shape = tuple(spec.shape or (given[0] if len(given) == 1 else ()))
        others = tuple(each for each in given if each != shape)
        rules = column.read.rules
        low, high = fit_bounds(lowest, highest, scale, spec.standardize, rules)
        shares = Shares.fit(column.among(training)) if rules.compares_preprocessing else None
        return cls(scaling[0], scaling[1], mean, shape, others, shares, low=low, high=high)

    @property
    def layout(self) -> InputLayout:
        return InputLayout("vector", self.shape or (len(self.mean),))

    def accepts(self, shape: tuple[int, ...]) -> bool:
        """Return whether arrays of this shape order their values as the training rows did."""
        known = {layout_of(each) for each in (self.shape, *self.given_shapes)}
        return known == {()} or layout_of(shape) in {(), *known}

    def transform_for(self, column: StagedColumn) -> Callable[[Any], Encoded]:
        for shape in _array_shapes(column, len(self.mean)):
            if not self.accepts(shape):
                trained = (*self.given_shapes, self.shape)[0]
                raise DataError(
                    f"The column {column.name!r} has arrays of the shape {list(shape)}, but the "
                    f"training rows had {list(trained)}. Transpose or reshape them to that shape."
                )
        return self.transform

    def transform(self, piece: Floats | pl.Series) -> Encoded:
        values, missing, wild = self._scaled(piece)
        unlike = self.shares.count_unlike(piece) if self.shares else 0
        return Encoded(values, missing, max(wild, unlike))

    def _scaled(self, piece: Floats | pl.Series) -> Encoded:
        if isinstance(piece, pl.Series):
            widest = (LARGEST,) * len(self.mean)
            bounds = self.low or np.negative(widest), self.high or widest
            settings = np.array([*bounds, self.mean, self.scale, self.fill])
            return encode_sparse(piece, settings, self.layout.shape)
        rows, missing, bounded = self.encode(piece, self.mean, self.scale, self.fill)
        assert isinstance(rows, Dense)
        return Encoded(Dense(rows.values.reshape(len(piece), *self.layout.shape)), missing, bounded)


def refuse_misordered_shapes(stage: Stage, schema: Schema) -> None:
    """Refuse a stated shape that has the dimensions of its arrays in another order."""
    for name, column in schema.inputs.items():
        for given in _array_shapes(stage[name], column.size) if column.type == "vector" else ():
            found, stated = layout_of(given), layout_of(column.shape)
            if found != stated and sorted(found) == sorted(stated):
                raise DataError(
                    f"{name!r} has arrays of the shape {list(given)}, and data.inputs.{name}.shape "
                    f"is {list(column.shape)}. A reshape would scramble their values. To swap "
                    "their axes, transpose the data. To reshape them anyway, give them flat."
                )


def _array_shapes(column: StagedColumn, width: int) -> list[tuple[int, ...]]:
    """Return the shapes of the column's arrays of several dimensions, if the rules keep them."""
    if not column.read.rules.keeps_array_shapes:
        return []
    shapes = {dtype.shape for dtype in column.dtypes if isinstance(dtype, pl.Array)}
    return sorted(shape for shape in shapes if len(shape) > 1 and math.prod(shape) == width)
