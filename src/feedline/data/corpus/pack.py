"""Pack: documents of any length, in rows of one length."""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from feedline.data.corpus.base import Columns, Corpus, identity_of, types_of
from feedline.data.corpus.fitting import Fit, fit
from feedline.data.corpus.packing import Documents, Packing, Stretches, split
from feedline.data.corpus.read_plan import ReadPlan
from feedline.data.corpus.shards.dataset import Shards
from feedline.data.order.permutation import Rows
from feedline.data.table import Table
from feedline.data.table.columns import offsets_of
from feedline.data.table.table import storage
from feedline.errors import ArgumentError, DataError

_RUN = 16
"""So many neighbouring row groups are read in their order. One in each run is fetched twice."""


class Pack(Corpus):
    """The documents in a `column` of a Table or Shards, joined and cut into rows of `length`.

    A `separator` follows each document. Only the last short row is dropped. `<column>_positions`
    count from 0 at the start of each document, and of each row. A list of columns is cut at the
    same places, and a `labels` column among them is -100 at separators and at position 0.

    With `whole=True` no document is cut or dropped: rows are filled by best fit, and padded with
    0 at position 0. A document longer than `length` is an error, unless `truncate` is set.

    >>> pack = Pack(Table({"tokens": [[1, 2, 3], [4], [5, 6]]}), "tokens", 4, separator=0)
    >>> pack[:]["tokens"].tolist(), pack[:]["tokens_positions"].tolist()
    ([[1, 2, 3, 0], [4, 0, 5, 6]], [[0, 1, 2, 3], [0, 1, 0, 1]])
    """

    def __init__(
        self,
        data: Table | Shards,
        column: str | Sequence[str],
        length: int,
        *,
        separator: int | None = None,
        whole: bool = False,
        truncate: bool = False,
    ) -> None:
        if not isinstance(data, Table | Shards):
            raise ArgumentError(
                f"fl.Pack takes a Table or Shards, not a {type(data).__name__}. Make a Table with "
                "Table(columns) or Table.from_dataset."
            )
        if truncate and not whole:
            raise ArgumentError(
                "truncate=True needs whole=True. Without it, a long document continues in the "
                "next row."
            )
        packing = Packing.of(column, length, separator)
        self._data, self._packing = data, packing
        self._fit: Fit | None = None
        stored = data.types if isinstance(data, Shards) else types_of(storage(data).columns)
        self._types = packing.types(stored)
        # Where each row group begins among the joined tokens. A Table is one group.
        if isinstance(data, Shards):
            if whole:
                raise ArgumentError("whole=True takes a Table.")
            separators = packing.gap * data._groups.catalog.starts
            self._bounds = offsets_of(data._items(packing.columns[0])) + separators
        else:
            self._bounds = self._whole_table.bounds[[0, -1]]
            if whole:
                self._fit = fit(packing, self._whole_table, truncate, _table_row)
        if not len(self):
            raise DataError(
                f"The column {packing.columns[0]!r} has {self._bounds[-1]:,} tokens in all, too "
                f"few for one row of {packing.length:,}. Choose a shorter length."
            )

    def __len__(self) -> int:
        return self._fit.size if self._fit else int(self._bounds[-1]) // self._packing.length

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_whole_table"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_column" in state:  # The releases pickled one column's settings.
            packing = Packing((state["_column"],), state["_length"], state["_separator"])
            state = {**state, "_packing": packing, "_fit": None}
        vars(self).update(state)

    def _identity(self) -> str:
        whole = ", whole=True" if self._fit else ""
        return f"Pack({identity_of(self._data)}, {self._packing.describe()}{whole})"

    def read_plan(self, seed: int | None) -> ReadPlan | None:
        if not isinstance(self._data, Shards):
            return None
        length = self._packing.length
        starts = np.minimum(-(-self._bounds // length), len(self))
        lasts = self._bounds.searchsorted(starts[1:] * length - 1, "right") - 1
        reach = np.where(np.diff(starts) > 0, lasts - np.arange(len(lasts)) + 1, 0)
        return self._data._read_plan_of(starts, reach, _RUN, seed)

    def take(self, rows: Rows) -> Columns:
        if self._fit:
            return self._fit.take(rows, self._packing, self._types, self._whole_table)
        length = self._packing.length
        starts, places = rows * length, np.arange(0, len(rows) * length, length)
        groups, pieces = split(Stretches(starts, starts + length, places), self._bounds)
        return self._packing.copy(self._types, len(rows), groups, pieces, self._read)

    def _read(self, groups: list[int]) -> Iterator[Documents]:
        if not isinstance(self._data, Shards):
            yield self._whole_table
            return
        for group, columns in zip(groups, self._data._groups.read(groups), strict=True):
            yield self._packing.documents(
                columns, partial(self._data._groups.catalog.where, group, 0)
            )

    @cached_property
    def _whole_table(self) -> Documents:
        assert isinstance(self._data, Table)
        columns, rows = storage(self._data)
        return self._packing.documents(columns, _table_row, rows)


def _table_row(row: int) -> str:
    return f"row {row:,} of the table"
