"""The step that packs a block's examples whole."""

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.common.identity import digest_of
from feedline.data.corpus.base import types_of
from feedline.data.corpus.fitting import fit
from feedline.data.corpus.packing import Packing
from feedline.data.corpus.steps.base import ORIGIN, BlockContext, BlockStep
from feedline.data.corpus.steps.conversion import fixed_lists, is_list
from feedline.data.table.columns import Dense, Ragged, offsets_of
from feedline.errors import ArgumentError, DataError, suggest


class BestFit(BlockStep):
    """Fills rows of `length` with whole examples, and pads them. Other columns are dropped."""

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

        def where(row: int) -> str:
            return block.where(int(origins[row]))

        columns = {name: _ragged(rows, name, where) for name in packing.columns}
        types = packing.types(types_of(columns))
        documents = packing.documents(columns, where)
        fitted = fit(packing, documents, self.truncate, where)
        if not fitted.size:
            return rows.select([ORIGIN])[:0]
        packed = fitted.take(np.arange(fitted.size), packing, types, documents)
        arrays = {n: fixed_lists(c.values) for n, c in packed.items() if isinstance(c, Dense)}
        return pa.table({**arrays, ORIGIN: origins[fitted.examples[fitted.bounds[:-1]]]})


def _ragged(rows: pa.Table, name: str, where: Callable[[int], str]) -> Ragged:
    names = [each for each in rows.column_names if each != ORIGIN]
    if name not in names:
        raise ArgumentError(f"The data has no column {name!r}. {suggest(name, names)}")
    column = rows[name].combine_chunks()
    values, shape = column.flatten() if is_list(column.type) else None, []
    while values is not None and pa.types.is_fixed_size_list(values.type) and not values.null_count:
        shape.append(values.type.list_size)
        values = values.flatten()
    if column.null_count or (values is not None and values.null_count):
        lists = enumerate(column.to_pylist())
        row = next((row for row, items in lists if items is None or None in items), 0)
        raise DataError(
            f"The column {name!r} has a null in {where(row)}, which cannot be packed. Filter such "
            "rows out."
        )
    if values is not None and pa.types.is_null(values.type):  # All of its lists are empty.
        values = values.cast(pa.int64())
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean)
    if values is None or not any(check(values.type) for check in checks):
        raise ArgumentError(
            f"The column {name!r} holds {column.type}, and fl.Pack needs a list of numbers in each "
            "row. Tokenize text first."
        )
    offsets = offsets_of(pc.list_value_length(column).to_numpy())
    return Ragged(values.to_numpy(zero_copy_only=False).reshape(offsets[-1], *shape), offsets)
