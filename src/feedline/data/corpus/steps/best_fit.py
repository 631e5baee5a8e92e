"""The step that packs a block's examples whole."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa

from feedline.common.identity import digest_of
from feedline.data.corpus.base import Types
from feedline.data.corpus.fitting import Fit, fit
from feedline.data.corpus.packing import Documents, Packing
from feedline.data.corpus.steps.base import ORIGIN, BlockContext, BlockStep
from feedline.data.corpus.steps.conversion import is_list
from feedline.data.corpus.values import stored_type, to_arrow, to_columns
from feedline.data.table.columns import Dense
from feedline.data.table.content import StoredType


class BestFit(BlockStep):
    """Fills rows of `length` with whole examples, and pads them. Other columns are dropped."""

    keeps_origins = False

    def __init__(
        self,
        columns: str | Sequence[str],
        length: int,
        separator: int | None = None,
        truncate: bool = False,
    ) -> None:
        self.packing, self.truncate = Packing.of(columns, length, separator), bool(truncate)

    def identity(self) -> str:
        return digest_of([self.describe(), self.truncate])

    def describe(self) -> str:
        # `truncate` changes no row that could have been delivered, so it may be set for a resume.
        return f"best_fit({self.packing.describe()})"

    def apply(self, rows: pa.Table, block: BlockContext) -> pa.Table:
        packing, origins = self.packing, rows[ORIGIN].to_numpy()
        fitted, types, documents = self._fit(rows, block)
        if not fitted.size:
            return rows.select([ORIGIN])[:0]
        packed = fitted.take(np.arange(fitted.size), packing, types, documents)
        firsts = origins[fitted.examples[fitted.bounds[:-1]]]
        return to_arrow({**packed, ORIGIN: Dense(firsts)})

    def inputs(self, rows: pa.Table, block: BlockContext) -> Sequence[Sequence[int]]:
        fitted = self._fit(rows, block)[0]
        origins = rows[ORIGIN].to_numpy()[fitted.examples].tolist()
        return [origins[start:stop] for start, stop in pairwise(fitted.bounds.tolist())]

    def _fit(self, rows: pa.Table, block: BlockContext) -> tuple[Fit, Types, Documents]:
        def where(row: int) -> str:
            return block.where(rows[ORIGIN][row].as_py())

        packing, stored = self.packing, _types(rows)
        types, own = packing.types(stored), {name: stored[name] for name in packing.columns}
        documents = packing.documents(to_columns(rows.select(list(own)), own, where), where)
        return fit(packing, documents, self.truncate, where), types, documents


def _types(rows: pa.Table) -> Types:
    types = {field.name: stored_type(field.type) for field in rows.schema if field.name != ORIGIN}
    for field in rows.schema:
        if is_list(field.type) and pa.types.is_null(field.type.value_type):  # All are empty.
            types[field.name] = StoredType("ragged", "int64", ())
    return types
