"""The type `rank` gives a value's rank among the training rows, from 0 to 1."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from feedline.common.usercode import Code
from feedline.tabular.encoding.cells.spelling import Floats, Mask
from feedline.tabular.encoding.column_types.base import ColumnType, Encoded, InputLayout
from feedline.tabular.encoding.column_types.number import scaled
from feedline.tabular.encoding.spec import InputSpec
from feedline.tabular.encoding.staging.column import Keep, StagedColumn, absent

_QUANTILES = 1001
_RANKED_ROWS = 1_000_000


@dataclass(frozen=True)
class RankColumn(ColumnType):
    """Equal values share their mean rank."""

    keep = Keep.NUMBER
    values: tuple[float, ...]
    ranks: tuple[float, ...]

    @classmethod
    def fit(cls, column: StagedColumn, spec: InputSpec, training: Mask, code: Code) -> Self:
        rows = int(np.count_nonzero(training))
        stride, seen, sampled = -(-rows // _RANKED_ROWS), 0, []
        for piece in column.among(training):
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
        return Encoded(scaled(ranks, 0.0, 1.0, 0.5), absent(piece))
