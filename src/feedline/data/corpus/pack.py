"""Pack: documents of any length, in rows of one length."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from feedline.data.corpus.base import Columns, Corpus, Types, identity_of, steps_of, types_of
from feedline.data.corpus.fitting import Fit, fit
from feedline.data.corpus.packing import Documents, Packing, Stretches, documents_in, split
from feedline.data.corpus.read_plan import Measure, ReadPlan
from feedline.data.corpus.shards.dataset import Shards
from feedline.data.order.counted import Pieces
from feedline.data.order.permutation import Rows
from feedline.data.table import Table
from feedline.data.table.table import storage
from feedline.errors import ArgumentError, DataError

if TYPE_CHECKING:
    from feedline.data.corpus.shards.pipeline import Pipeline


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
        self._fitted: Shards | None = None
        """The rows of shards whose examples stay whole."""
        self._bounds: Rows | None = None
        """Where each block begins among the joined tokens, if that is known. A Table is one."""
        if isinstance(data, Table):
            self._types = packing.types(types_of(storage(data).columns))
            self._bounds = self._whole_table.bounds[[0, -1]]
            if whole:
                self._fit = fit(packing, self._whole_table, truncate, _table_row)
        elif whole:
            from feedline.data.corpus.steps.best_fit import BestFit

            step = BestFit(packing.columns, length, separator, truncate)
            self._fitted = data._over(data._source.then(step))
        elif data._source.is_counted and not data._source.steps:
            packing.types(data.types)
            self._bounds = data._source.token_bounds(packing.columns[0], packing.gap)
        if self._bounds is not None and not self.size:
            raise DataError(
                f"The column {packing.columns[0]!r} has {self._bounds[-1]:,} tokens in all, too "
                f"few for one row of {packing.length:,}. Choose a shorter length."
            )

    @property
    def size(self) -> int | None:
        if self._bounds is None:
            return None
        return self._fit.size if self._fit else int(self._bounds[-1]) // self._packing.length

    @property
    def types(self) -> Types:
        if self._fitted is not None:
            return self._fitted.types
        if isinstance(self._data, Table):
            return self._types
        return self._packing.types(self._pipeline.types)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_whole_table"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_column" in state:  # The releases pickled one column's settings.
            packing = Packing((state["_column"],), state["_length"], state["_separator"])
            state = {**state, "_packing": packing, "_fit": None, "_fitted": None}
        vars(self).update(state)

    def _fingerprint(self) -> str:
        whole = ", whole=True" if self._fit or self._fitted is not None else ""
        return f"Pack({identity_of(self._data)}, {self._packing.describe()}{whole})"

    def _identity(self) -> object:
        has_steps = isinstance(self._data, Shards) and self._data._source.steps
        return (self._fingerprint(), self._data) if has_steps else self._fingerprint()

    def refresh(self) -> tuple[str, ...]:
        data = self._data if self._fitted is None else self._fitted
        return steps_of(data)

    def read_plan(self, seed: int | None) -> ReadPlan | None:
        if self._fitted is not None:
            return self._fitted.read_plan(seed)
        if not isinstance(self._data, Shards):
            return None
        self.types  # noqa: B018  It refuses a column that cannot be packed.
        return self._data._source.packed_plan(self._pipeline, seed, self._measure, self._bounds)

    def take(self, rows: Rows) -> Columns:
        if self._fit:
            return self._fit.take(rows, self._packing, self._types, self._whole_table)
        assert self._bounds is not None
        length = self._packing.length
        starts, places = rows * length, np.arange(0, len(rows) * length, length)
        blocks, pieces = split(Stretches(starts, starts + length, places), self._bounds)
        if isinstance(self._data, Table):
            return self._copy(len(rows), blocks, pieces, lambda _: [self._whole_table])
        layout, read = self._pipeline.layout, self._pipeline.cache.read
        assert layout is not None
        return self._copy(len(rows), layout.named(blocks), pieces, partial(self._documents, read))

    def located(self, pieces: Pieces) -> Table:
        if self._fitted is not None:
            return self._fitted.located(pieces)
        assert isinstance(self._data, Shards)
        blocks = self._data._source.verified(self._pipeline, pieces, self._measure)
        places = pieces.rows * self._packing.length + pieces.offsets
        stretches = Stretches(pieces.starts, pieces.stops, places)
        count, read = int(pieces.rows.max()) + 1, partial(self._documents, lambda _: blocks)
        return Table(self._copy(count, pieces.blocks, stretches, read), copy=False)

    def _table_rows(self, rows: Rows) -> tuple[Table, list[Rows]]:
        """Return the Table that is packed, and those of its rows that each of `rows` holds."""
        assert isinstance(self._data, Table)
        if fit := self._fit:
            return self._data, [fit.examples[fit.bounds[n] : fit.bounds[n + 1]] for n in rows]
        bounds, length = self._whole_table.bounds, self._packing.length
        return self._data, [documents_in(bounds, n * length, (n + 1) * length) for n in rows]

    @property
    def _pipeline(self) -> "Pipeline":
        assert isinstance(self._data, Shards)
        return self._data._source.pipeline(self._packing.columns)

    @property
    def _measure(self) -> Measure:
        return Measure(self._packing.columns[0], self._packing.gap, self._packing.length)

    def _copy(
        self,
        count: int,
        blocks: Rows,
        pieces: Stretches,
        read: Callable[[list[int]], Iterable[Documents]],
    ) -> Columns:
        return self._packing.copy(self.types, count, blocks, pieces, read)

    def _documents(
        self, read: Callable[[list[int]], Iterator[Columns]], blocks: list[int]
    ) -> Iterator[Documents]:
        where = self._pipeline.where
        for block, columns in zip(blocks, read(blocks), strict=True):
            yield self._packing.documents(columns, partial(where, block))

    @cached_property
    def _whole_table(self) -> Documents:
        assert isinstance(self._data, Table)
        columns, rows = storage(self._data)
        return self._packing.documents(columns, _table_row, rows)


def _table_row(row: int) -> str:
    return f"row {row:,} of the table"
