"""The type `tags` turns a set of tags into a multi-hot vector."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from feedline.common.usercode import Code
from feedline.data.table.columns import Dense
from feedline.errors import DataError
from feedline.tabular.encoding.cells.categories import CATEGORIES_UNASKED
from feedline.tabular.encoding.cells.spelling import Mask
from feedline.tabular.encoding.cells.tags import count_tags, most_frequent, multi_hot, separator_of
from feedline.tabular.encoding.column_types.base import ColumnType, Encoded, InputLayout
from feedline.tabular.encoding.spec import InputSpec
from feedline.tabular.encoding.staging.column import StagedColumn, absent, text_of


@dataclass(frozen=True)
class TagsColumn(ColumnType):
    tags: tuple[str, ...]
    separator: str

    @classmethod
    def complete(cls, column: StagedColumn, spec: InputSpec) -> InputSpec:
        if spec.separator:
            return spec
        cells = pl.concat(cells.drop_nulls().unique() for cells in column.texts())
        return spec.model_copy(update={"separator": separator_of(cells.to_list())})

    @classmethod
    def fit(cls, column: StagedColumn, spec: InputSpec, training: Mask, code: Code) -> Self:
        assert spec.separator
        cells: Counter[str] = Counter()
        for piece in column.among(training):
            cells.update(text_of(piece).drop_nulls().to_list())
        if not (counts := count_tags(cells, spec.separator)):
            raise DataError(
                f"No training row has a tag in {column.name!r}. Leave it out of data.inputs."
            )
        return cls(most_frequent(counts, spec.max_categories or CATEGORIES_UNASKED), spec.separator)

    @property
    def layout(self) -> InputLayout:
        return InputLayout("vector", (len(self.tags),), self.tags)

    def transform(self, piece: pl.Series) -> Encoded:
        hot, unknown = multi_hot(text_of(piece), self.tags, self.separator)
        return Encoded(Dense(hot.astype(np.float32)), absent(piece), unknown)

    def describe_unknown(self) -> str:
        return "row(s) with a tag that is unseen in training or too rare, and is ignored"
