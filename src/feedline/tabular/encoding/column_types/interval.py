"""The type `interval` is a sequence whose letters the reader cuts from a genome."""

from dataclasses import dataclass
from typing import Self

from feedline.common.usercode import Code
from feedline.tabular.encoding.cells.spelling import Mask
from feedline.tabular.encoding.column_types.sequence import SequenceColumn
from feedline.tabular.encoding.reading.windows import Windows
from feedline.tabular.encoding.spec import InputSpec
from feedline.tabular.encoding.staging.column import StagedColumn


@dataclass(frozen=True)
class IntervalColumn(SequenceColumn):
    windows: Windows
    """New rows are cut in the same way."""

    @classmethod
    def complete(cls, column: StagedColumn, spec: InputSpec) -> InputSpec:
        return spec.model_copy(update={"alphabet": spec.alphabet or "ACGT"})

    @classmethod
    def fit(cls, column: StagedColumn, spec: InputSpec, training: Mask, code: Code) -> Self:
        letters = SequenceColumn.fit(column, spec, training, code)
        return cls(letters.alphabet, letters.length, letters.truncate, Windows.of(spec, code))
