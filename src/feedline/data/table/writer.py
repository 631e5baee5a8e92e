"""Writing a table that is larger than memory, a chunk of rows at a time."""

import os
import tempfile
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from feedline.data.table.blocks import Block, BlockedColumns
from feedline.data.table.columns import Array, Column, Dense, Ragged
from feedline.data.table.content import CHUNK_BYTES, BlockStream, ColumnStreams, StoredType
from feedline.data.table.convert import as_columns
from feedline.data.table.format import prepare_path, write_streams
from feedline.data.table.table import Table
from feedline.errors import ArgumentError, DataError


class TableWriter:
    """Streams rows to the file `path`, which appears whole at `finish`, or not at all.

    Memory holds one chunk. Until `finish`, the rows wait in a nameless file beside `path`, so
    finishing needs room for the table twice, and a killed writer leaves no rows behind.

    >>> with tempfile.TemporaryDirectory() as folder, TableWriter(f"{folder}/table") as writer:
    ...     writer.append({"x": np.zeros((2, 3)), "id": ["a", "b"]})
    ...     writer.append({"x": np.ones((1, 3)), "id": ["c"]})
    ...     writer.finish()["id"]
    ['a', 'b', 'c']
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path).resolve()
        prepare_path(self._path)
        self._spool = tempfile.TemporaryFile(dir=self._path.parent)  # noqa: SIM115
        self._length = 0
        self._columns: dict[str, ColumnStreams] = {}
        # For each stream, where its pieces are in the spool: start, size, start, size, ...
        self._places: dict[tuple[str, int], array[int]] = defaultdict(lambda: array("q"))
        self._blocks: list[_SpooledBlock] = []
        self._order: Sequence[str] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.discard()

    def append(self, chunk: Mapping[str, Any]) -> None:
        """Add rows, given as for `Table`. The first chunk, even if empty, fixes names and types.

        A chunk that is refused adds nothing, and the writer stays usable.
        """
        self._check_open()
        blocks: Sequence[Block] = ()
        if isinstance(chunk, BlockedColumns):
            self._order, blocks, chunk = chunk.names, chunk.blocks, chunk.others
        columns = as_columns(chunk, copy=False)
        count = len(next(iter(columns.values())))
        if not self._columns:
            self._blocks = [_SpooledBlock(block, self._spool) for block in blocks]
            self._columns = {
                name: ColumnStreams(StoredType.of(data)) for name, data in columns.items()
            }
        elif columns.keys() != self._columns.keys():
            raise DataError(
                f"The chunk at row {self._length} lacks the columns "
                f"{sorted(self._columns.keys() - columns.keys())} and adds "
                f"{sorted(columns.keys() - self._columns.keys())}. "
                "Give every chunk the columns of the first."
            )
        elif count == 0:
            return
        else:
            columns = {name: self._conforming(name, column) for name, column in columns.items()}
        try:
            position = self._spool.tell()
            for name, column in columns.items():
                for stream, piece in self._columns[name].feed(column):
                    self._places[name, stream].extend((position, len(piece)))
                    position += self._spool.write(piece)
            for spooled, block in zip(self._blocks, blocks, strict=True):
                spooled.append(block)
        except BaseException:
            self.discard()  # Some columns have the chunk and some do not.
            raise
        self._length += count

    def finish(self) -> Table:
        """Put the table in place, and return it opened."""
        self._check_open()
        if not self._columns:
            raise DataError(
                f"Nothing was appended to {self._path}, so its columns are unknown. "
                "For a table without rows, append a chunk of empty columns."
            )
        with self._spool:
            self._spool.flush()
            write_streams(
                self._path,
                self._length,
                self._columns,
                self._pieces,
                blocks=[block.stream() for block in self._blocks],
                order=self._order,
            )
        self._columns.clear()
        self._places.clear()
        return Table.open(self._path)

    def discard(self) -> None:
        """Drop an unfinished table. Whatever was at the path stays."""
        self._spool.close()

    def _check_open(self) -> None:
        if self._spool.closed:
            raise ArgumentError(
                f"The writer of {self._path} was finished or discarded. Make a new TableWriter."
            )

    def _conforming(self, name: str, column: Column) -> Column:
        expected, found = self._columns[name].type, StoredType.of(column)
        if expected.kind == "ragged" and isinstance(column, Dense) and column.values.ndim > 1:
            # The rows of this chunk happen to have one length. If that is 0, they have no dtype.
            column = Ragged.from_dense(column.values)
            if not len(column.values):
                column = Ragged(np.empty((0, *expected.shape), expected.dtype), column.offsets)
            found = StoredType.of(column)
        if found != expected:
            raise DataError(
                f"Column {name!r} is {expected} in the first chunk, but {found} in the chunk at "
                f"row {self._length}. Give it one type; if its rows differ in length, pass the "
                "first chunk as a feedline.table.Ragged(values, offsets)."
            )
        return column

    def _pieces(self, name: str, stream: int) -> Iterator[bytes]:
        places = self._places[name, stream]
        for index in range(0, len(places), 2):
            self._spool.seek(places[index])
            yield self._spool.read(places[index + 1])


class _SpooledBlock:
    """A block's chunks wait in the spool, and come back as whole columns."""

    def __init__(self, first: Block, spool: IO[bytes]) -> None:
        self._names, self._dtype, self._spool = first.names, first.values.dtype, spool
        self._chunks: list[tuple[int, int]] = []
        """Each chunk has its start in the spool, and its number of rows."""

    def append(self, block: Block) -> None:
        assert (block.names, block.values.dtype) == (self._names, self._dtype)
        self._chunks.append((self._spool.tell(), block.values.shape[1]))
        self._spool.write(block.values.ravel().data)

    def stream(self) -> BlockStream:
        width, size = len(self._names), sum(rows for _, rows in self._chunks) * self._dtype.itemsize
        step = max(CHUNK_BYTES // max(size, 1), 1)
        slabs = (self._slab(first, min(step, width - first)) for first in range(0, width, step))
        return BlockStream(self._names, self._dtype, slabs)

    def _slab(self, first: int, count: int) -> Array:
        parts = []
        for start, rows in self._chunks:
            size = rows * self._dtype.itemsize
            self._spool.seek(start + first * size)
            content = self._spool.read(count * size)
            parts.append(np.frombuffer(content, self._dtype).reshape(count, rows))
        return np.concatenate(parts, axis=1)
