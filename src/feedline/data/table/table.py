"""The Table, and the access to its storage that the other layers need."""

import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from feedline.common.identity import Identified
from feedline.data.order.permutation import Rows
from feedline.data.table import content, sources
from feedline.data.table.columns import Column, Dense, Sparse, Text, read_only
from feedline.data.table.convert import as_columns
from feedline.data.table.format import TableFile, open_file, write_file
from feedline.data.table.selection import Selection, as_rows, narrow, out_of_range
from feedline.errors import ArgumentError, suggest


class ColumnError(ArgumentError, KeyError):
    """A column that the table does not have."""

    __str__ = ArgumentError.__str__  # KeyError would put the message in quotes.


class Table(Identified):
    """Immutable, named columns of equal length: numeric, text, bytes or ragged.

    A column is an array, a tensor or a list. A list of str is text, and a list of rows that differ
    in length is ragged. The values are copied, unless they are in a file mapped read-only. With
    `copy=False` contiguous arrays are used in place, and the caller must never write into them.

    >>> table = Table({"y": [0, 1, 1], "id": ["a", "b", "c"], "tokens": [[1], [2, 3], []]})
    >>> table
    Table(3 rows; y: int64, id: str, tokens: int64[*])
    >>> table[1]
    {'y': np.int64(1), 'id': 'b', 'tokens': array([2, 3])}
    >>> table.select([2, 0])["id"]
    ['c', 'a']
    """

    def __init__(self, columns: Mapping[str, Any], *, copy: bool = True) -> None:
        self.__setstate__((as_columns(columns, copy=copy), None, None))

    @classmethod
    def from_frame(cls, frame: Any) -> "Table":
        """The columns of a polars, pandas or Arrow table, without a pandas index.

        Strings and categories become text, lists ragged, and fixed-size lists dense. A missing
        float becomes NaN. Any other missing value is an error.
        """
        return cls(sources.frame_columns(frame))

    @classmethod
    def from_dataset(
        cls, dataset: Any, *, columns: Sequence[str] | None = None, num_workers: int = 0
    ) -> "Table":
        """Read each sample of a map-style dataset once, in order, and keep the results in memory.

        A dict's keys and a named tuple's fields name the columns, nested ones as "outer.inner".
        A tuple's items are "0", "1" and so on, unless `columns` names them.
        """
        return cls(sources.dataset_columns(dataset, columns, num_workers), copy=False)

    @classmethod
    def from_ray(cls, dataset: Any) -> "Table":
        """Run a Ray dataset, or a worker's shard of one, and keep its rows in memory."""
        return cls(sources.ray_columns(dataset))

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, verify: bool = False) -> "Table":
        """Map a saved table, which may be larger than memory. It pickles as a reference.

        A missing, truncated or foreign file raises `DataError` without the values being read.
        `verify=True` also reads them all, and compares them with the hashes that were saved.
        """
        if "://" in os.fspath(path):
            raise ArgumentError("Table.open maps a local file. Open a URL with feedline.Shards.")
        file = open_file(Path(os.path.realpath(path)))
        if verify:
            file.verify()
        return cls._over(file, None, file.fingerprint)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table as one file, atomically. It replaces a saved table, but nothing else."""
        write_file(Path(path).resolve(), len(self), *storage(self))

    def select(self, rows: Any) -> "Table":
        """A table over the rows that a slice, some indices or a mask names. No column is copied."""
        selection = narrow(self._rows, rows)
        whole = isinstance(selection, range) and isinstance(self._rows, range)
        known = self._fingerprint if whole and len(selection) == len(self) else None
        return self._over(self._source, selection, known)

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns."""
        return tuple(self._columns)

    @property
    def nbytes(self) -> int:
        """The size of these rows' values and offsets, whether they are in memory or on disk."""
        stored = storage(self)
        return sum(_nbytes(column, stored.rows) for column in stored.columns.values())

    @property
    def fingerprint(self) -> str:
        """A hash of the names, types and values, whatever the order of the columns.

        An opened table has it stored. Any other reads its rows once to find it.
        """
        if self._fingerprint is None:
            stored = storage(self)
            hashed = {name: content.hashed(c, stored.rows) for name, c in stored.columns.items()}
            self._fingerprint: str | None = content.fingerprint(len(self), hashed)
        return self._fingerprint

    def _identity(self) -> str:
        return self.fingerprint

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._row, range(len(self)))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._columns

    def __getitem__(self, key: Any) -> Any:
        """One row or several, as copies, or a whole column by its name, read-only.

        Several rows of text are a list of str, and of a ragged column a list of arrays.
        """
        if isinstance(key, str):
            return self._column(key)
        if hasattr(key, "__index__") and not isinstance(key, bool) and not getattr(key, "ndim", 0):
            with suppress(TypeError):  # Arrays have the method, whatever their dtype.
                return self._row(operator.index(key))
        if isinstance(key, tuple):
            raise ArgumentError(
                f"Cannot index a table by the tuple {key!r:.60}. Use a list of rows."
            )
        rows = as_rows(narrow(self._rows, key))
        return {name: column.gather(rows) for name, column in self._columns.items()}

    def __getitems__(self, rows: Sequence[int]) -> list[dict[str, Any]]:
        """Return the rows one by one, as torch's DataLoader asks for them."""
        batch = self[list(rows)]
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def __repr__(self) -> str:
        shown = [
            f"{name}: {content.StoredType.of(self._columns[name])}" for name in self.columns[:8]
        ]
        rest = len(self._columns) - len(shown)
        return f"Table({len(self)} rows; {', '.join(shown)}{f' and {rest} more' if rest else ''})"

    def __getstate__(self) -> tuple[Any, ...]:
        return self._source, self._rows, self._fingerprint

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        source, rows, self._fingerprint = state
        self._source: TableFile | Mapping[str, Column] = source
        self._columns: Mapping[str, Column] = (
            source.columns if isinstance(source, TableFile) else source
        )
        self._rows: Selection = (
            range(len(next(iter(self._columns.values())))) if rows is None else rows
        )

    @classmethod
    def _over(
        cls,
        source: TableFile | Mapping[str, Column],
        rows: Selection | None,
        fingerprint: str | None,
    ) -> "Table":
        table = cls.__new__(cls)
        table.__setstate__((source, rows, fingerprint))
        return table

    def _row(self, row: int) -> dict[str, Any]:
        if not -len(self) <= row < len(self):
            raise out_of_range(row, len(self))
        place = int(self._rows[row])
        return {name: column.row(place) for name, column in self._columns.items()}

    def _column(self, name: str) -> Any:
        if name not in self._columns:
            raise ColumnError(f"The table has no column {name!r}. {suggest(name, self._columns)}")
        column, rows = self._columns[name], self._rows
        if not isinstance(column, Dense):
            return column.gather(as_rows(rows))
        if isinstance(rows, range):
            return column.values[rows.start : rows.stop]
        return read_only(column.gather(rows))


class Storage(NamedTuple):
    """Row `i` of a table is row `rows[i]` of its `columns`, or simply row `i` if `rows` is None."""

    columns: Mapping[str, Column]
    rows: Rows | None


def storage(table: Table) -> Storage:
    """Return the columns behind `table`, without a copy. Only feedline's own layers call it."""
    rows = table._rows
    if not isinstance(rows, range):
        return Storage(table._columns, rows)
    sliced = {name: column.slice(rows.start, rows.stop) for name, column in table._columns.items()}
    return Storage(sliced, None)


def place_in_file(table: Table, row: int) -> tuple[str, int] | None:
    """Return the file that `table` was opened from, if any, and the number of its `row` there."""
    source = table._source
    return (str(source.path), int(table._rows[row])) if isinstance(source, TableFile) else None


def release_pages(table: Table) -> None:
    if isinstance(table._source, TableFile):
        table._source.release_pages()


def without(table: Table, names: frozenset[str]) -> Table:
    """Return a view of `table` without the named columns. Only feedline's own layers call it."""
    columns = {name: column for name, column in table._columns.items() if name not in names}
    return Table._over(columns, table._rows, None)


def renamed(table: Table, names: Mapping[str, str | None]) -> Table:
    """Return a view in which these columns have other names, or are left out for None."""
    columns = ((names.get(name, name), column) for name, column in table._columns.items())
    return Table._over({name: c for name, c in columns if name is not None}, table._rows, None)


def _nbytes(column: Column, rows: Rows | None) -> int:
    if rows is None:
        return column.nbytes
    column = column.entries if isinstance(column, Sparse) else column
    column = column.utf8 if isinstance(column, Text) else column
    each = column.values[:1].nbytes
    if isinstance(column, Dense):
        return each * len(rows)
    return each * int(column.lengths(rows).sum()) + column.offsets.itemsize * (len(rows) + 1)
