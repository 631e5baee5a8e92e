"""The type `category` gives each class a code."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from feedline.common.usercode import Code
from feedline.data.table.columns import Dense
from feedline.errors import DataError
from feedline.tabular.encoding.cells.categories import (
    ABSENT,
    CATEGORIES_UNASKED,
    MAX_CATEGORIES,
    UNKNOWN,
    Vocabulary,
    count_spellings,
)
from feedline.tabular.encoding.cells.spelling import Mask
from feedline.tabular.encoding.column_types.base import ColumnType, Encoded, InputLayout
from feedline.tabular.encoding.schema import FIRST_CLASS_CODE, MISSING_CODE, OPTIONAL, UNSEEN_CODE
from feedline.tabular.encoding.spec import InputSpec
from feedline.tabular.encoding.staging.column import StagedColumn

# So that one addition turns a vocabulary's indices into codes.
assert (ABSENT + FIRST_CLASS_CODE, UNKNOWN + FIRST_CLASS_CODE) == (MISSING_CODE, UNSEEN_CODE)


@dataclass(frozen=True)
class CategoryColumn(ColumnType):
    classes: tuple[str, ...]
    aliases: tuple[str, ...] = field(default=(), metadata=OPTIONAL)

    @classmethod
    def fit(cls, column: StagedColumn, spec: InputSpec, training: Mask, code: Code) -> Self:
        name, most, pieces = column.name, spec.max_categories, column.among(training)
        counts = count_spellings(pieces, MAX_CATEGORIES if most else CATEGORIES_UNASKED)
        if counts is None and most:
            raise DataError(
                f"The column {name!r} has over {MAX_CATEGORIES:,} categories, which is the limit. "
                "Leave it out, or give it an encoder of your own that hashes them."
            )
        if counts is None:
            raise DataError(
                f"The column {name!r} has over {CATEGORIES_UNASKED:,} categories, and each would "
                "be a column of the model's input. Say how many of the most frequent to keep, as "
                "in {type: category, max_categories: 100}, or leave it out of data.inputs."
            )
        if not spec.merge_spellings:
            return cls(Vocabulary.of(counts, most).classes)
        merged = Vocabulary.merged(counts, most, count_spellings(column, MAX_CATEGORIES) or ())
        return cls(merged.classes, merged.aliases)

    @property
    def layout(self) -> InputLayout:
        return InputLayout("category", classes=self.classes)

    def transform(self, piece: pl.Series) -> Encoded:
        indices = self.vocabulary.indices(piece)
        unseen = int(np.count_nonzero(indices == UNKNOWN))
        return Encoded(Dense(indices + np.int32(FIRST_CLASS_CODE)), indices == ABSENT, unseen)

    def describe_unknown(self) -> str:
        return "row(s) with a category that is unseen in training"

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.classes, self.aliases)
