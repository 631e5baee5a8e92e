"""The type `vector` holds lists of numbers of one length, such as embeddings."""

import math
from dataclasses import dataclass, field
from typing import Self

import polars as pl

from feedline.common.usercode import Code
from feedline.data.table.columns import Dense
from feedline.errors import DataError
from feedline.tabular.encoding.cells.numbers import finite
from feedline.tabular.encoding.cells.spelling import Floats, Mask
from feedline.tabular.encoding.cells.vectors import as_lists, as_matrix, holds_vectors
from feedline.tabular.encoding.column_types.base import Encoded, InputLayout
from feedline.tabular.encoding.column_types.number import Bounded, moments
from feedline.tabular.encoding.schema import OPTIONAL
from feedline.tabular.encoding.spec import InputSpec
from feedline.tabular.encoding.staging.column import Keep, StagedColumn, text_of
from feedline.tabular.encoding.staging.parsing import ParseHints
from feedline.tabular.encoding.staging.spool import Piece


@dataclass(frozen=True)
class VectorColumn(Bounded):
    """Each position is scaled as a `NumberColumn` is."""

    keep = Keep.VALUE
    mean: tuple[float, ...]
    scale: tuple[float, ...]
    fill: tuple[float, ...]
    shape: tuple[int, ...] = field(default=(), metadata=OPTIONAL)
    """The model gets a row in this shape, or else flat."""

    @classmethod
    def parse(
        cls, column: StagedColumn, spec: InputSpec, known: ParseHints, found: ParseHints
    ) -> None:
        def lists(piece: Piece) -> pl.Series:
            typed = isinstance(piece, pl.Series) and holds_vectors(piece.dtype)
            return as_lists(pl.Series(piece) if typed else text_of(piece))

        width = known.widths.get(column.name)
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
        column.convert(lambda piece: finite(as_matrix(lists(piece), size), column.read.infinity))

    @classmethod
    def fit(cls, column: StagedColumn, spec: InputSpec, training: Mask, code: Code) -> Self:
        mean, scale = moments(column.among(training))
        scaling = (mean, scale) if spec.standardize else ((0.0,) * len(mean), (1.0,) * len(mean))
        shape = tuple(spec.shape or _array_shape(column, len(mean)))
        return cls(*scaling, mean, shape).with_bounds(column, training, scale)

    @property
    def layout(self) -> InputLayout:
        return InputLayout("vector", self.shape or (len(self.mean),))

    def transform(self, piece: Floats) -> Encoded:
        rows, missing, bounded = self.encode(piece, self.mean, self.scale, self.fill)
        return Encoded(Dense(rows.values.reshape(len(piece), *self.layout.shape)), missing, bounded)


def _array_shape(column: StagedColumn, width: int) -> tuple[int, ...]:
    """Return the shape of a column of arrays with several dimensions, if all its parts agree."""
    arrays = (dtype for dtype in column.dtypes if isinstance(dtype, pl.Array))
    shapes = {
        each.shape for each in arrays if len(each.shape) > 1 and math.prod(each.shape) == width
    }
    return shapes.pop() if len(shapes) == 1 and column.read.rules.keeps_array_shapes else ()
