"""With `embed`, a frozen model turns each of a column's cells into a vector."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from feedline.common.usercode import Code
from feedline.tabular.encoding.cells.spelling import Floats, Mask, refuse
from feedline.tabular.encoding.column_types.base import ColumnType, Encoded
from feedline.tabular.encoding.column_types.vector import VectorColumn
from feedline.tabular.encoding.pretrained import Pretrained
from feedline.tabular.encoding.spec import InputSpec
from feedline.tabular.encoding.staging.column import StagedColumn, absent, text_of

BATCH_ROWS = 32
"""A frozen model gets this many rows at once."""


@dataclass(frozen=True)
class Embeddable(ColumnType):
    """The vectors take the place of the staged cells, so the model runs once for all folds."""

    pretrained: Pretrained | None
    vector: VectorColumn | None
    """This scales the vectors. A column without `embed` has none."""

    @classmethod
    def locate(cls, spec: InputSpec, code: Code) -> Pretrained | None:
        name = spec.embed or spec.tokenizer
        return Pretrained.locate(name, code, weights=bool(spec.embed)) if name else None

    def needs(self) -> list[Pretrained]:
        return [self.pretrained] if self.pretrained else []

    def with_copies(self, folders: Sequence[Path]) -> Self:
        return replace(self, pretrained=self.pretrained and self.pretrained.copy_in(folders))

    @abstractmethod
    def embedder(self, column: StagedColumn) -> tuple[Callable[[pl.Series], np.ndarray], int]:
        """Return a function that gives a vector for each cell with a value, and their width."""

    def fit_vector(self, column: StagedColumn, spec: InputSpec, training: Mask, code: Code) -> Self:
        if not spec.embed:
            return self
        self._embed(column)
        # A model's outputs hold no slip of the pen, so they need no bounds.
        vector = replace(
            VectorColumn.fit(column, spec, training, code), low=(), high=(), shares=None
        )
        return replace(self, vector=vector)

    def transform_for(self, column: StagedColumn) -> Callable[[Any], Encoded]:
        if self.vector is None:
            return self.transform
        self._embed(column)
        return self.vector.transform

    def _embed(self, column: StagedColumn) -> None:
        if isinstance(column[0], np.ndarray):
            return
        assert self.pretrained
        name, done = self.pretrained.name, 0
        step = f"Embedding {column.name!r} with {name}"
        column.progress(step, done, len(column))
        embed, width = self.embedder(column)

        def vectors(piece: pl.Series) -> Floats:
            nonlocal done
            present, values = ~absent(piece), np.full((len(piece), width), np.nan)
            if present.any():
                values[present] = embed(text_of(piece))
            broken = present & ~np.isfinite(values).all(axis=1)
            refuse(broken, f"becomes NaN or infinite in {name}. Give another model.")
            column.progress(step, done := done + len(piece), len(column))
            return values

        column.convert(vectors)
