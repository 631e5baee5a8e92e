"""A table's content as streams of bytes, and the hashes of those streams.

Saving and fingerprinting read the same streams, which do not depend on how the rows were cut
into chunks. So equal content has one fingerprint, however it was made.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import repeat
from operator import itemgetter
from typing import Any, Literal

import numpy as np
from xxhash import xxh3_128, xxh3_128_hexdigest

from feedline.data.order.permutation import Rows
from feedline.data.table.columns import Array, Bytes, Column, Dense, Ragged, Sparse, Text, Values

CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class StoredType:
    """The kind and dtype that all chunks of a column share, and the shape of one value."""

    kind: Literal["dense", "ragged", "text", "bytes", "values", "sparse"]
    dtype: str
    shape: tuple[int, ...]

    @classmethod
    def of(cls, column: Column) -> "StoredType":
        if isinstance(column, Values):
            return cls("values", "uint8", ())
        if isinstance(column, Text):
            return cls("bytes" if isinstance(column, Bytes) else "text", "uint8", ())
        if isinstance(column, Sparse):
            return cls("sparse", column.default.dtype.name, column.default.shape)
        dtype, shape = column.values.dtype, column.values.shape[1:]
        return _numeric("dense" if isinstance(column, Dense) else "ragged", dtype, shape)

    def __str__(self) -> str:
        if self.kind in ("text", "bytes", "values"):
            return {"text": "str", "bytes": "bytes", "values": "object"}[self.kind]
        sizes = ("*", *self.shape) if self.kind == "ragged" else self.shape
        dtype = f"sparse {self.dtype}" if self.kind == "sparse" else self.dtype
        return f"{dtype}[{', '.join(map(str, sizes))}]" if sizes else dtype


@lru_cache  # Thousands of columns share a few types, and NumPy is slow to work out `name`.
def _numeric(
    kind: Literal["dense", "ragged"], dtype: np.dtype, shape: tuple[int, ...]
) -> StoredType:
    return StoredType(kind, dtype.name, shape)


@lru_cache
def little_endian(dtype: np.dtype | str) -> np.dtype:
    return np.dtype(dtype).newbyteorder("<")


class ColumnStreams:
    """An encoder that turns a column's chunks into streams of bytes, and hashes them on the way.

    Stream 0 is the values. A ragged or text column also has stream 1, its offsets from 0.
    A sparse column has those two for its entries, and stream 2, its default row.
    What is kept for each column is in tuples, which the garbage collector soon stops visiting.
    """

    def __init__(self, column_type: StoredType) -> None:
        self.type = column_type
        self.streams = {"dense": 1, "sparse": 3}.get(column_type.kind, 2)
        self._hashes = tuple([xxh3_128() for _ in range(self.streams)])
        self._end: int | None = None

    def feed(self, column: Column, rows: Rows | None = None) -> Iterator[tuple[int, memoryview]]:
        """Yield the bytes that `rows` of `column` add, each piece with its stream's number."""
        for stream, array in self._arrays(column, rows):
            little = np.ascontiguousarray(array, little_endian(array.dtype))
            piece = little.ravel().view(np.uint8).data
            self._hashes[stream].update(piece)
            yield stream, piece

    def hashes(self) -> tuple[str, ...]:
        return tuple(map(xxh3_128.hexdigest, self._hashes))

    def _arrays(self, column: Column, rows: Rows | None) -> Iterator[tuple[int, Array]]:
        if isinstance(column, Dense):
            for dense in _chunks(column, rows):
                yield 0, dense.values
            return
        if self._end is None:
            self._end = 0
            yield 1, np.zeros(1, np.int64)
            if isinstance(column, Sparse):
                yield 2, column.default
        column = column.entries if isinstance(column, Sparse) else column
        for chunk in _chunks(column.utf8 if isinstance(column, Text) else column, rows):
            assert isinstance(chunk, Ragged)
            yield 0, chunk.flat
            yield 1, chunk.offsets[1:] + (self._end - chunk.offsets[0])
            self._end += len(chunk.flat)


class BlockStream:
    """An encoder that turns a block into its columns' streams, end to end, and hashes each.

    `slabs` are the block's `[columns, N]` array, cut between columns.
    """

    def __init__(self, names: Sequence[str], dtype: np.dtype, slabs: Iterable[Array]) -> None:
        self.names, self.type, self._slabs = names, _numeric("dense", dtype, ()), slabs
        self.hashes: list[str] = []

    def __iter__(self) -> Iterator[memoryview]:
        for slab in self._slabs:
            little = np.ascontiguousarray(slab, little_endian(slab.dtype))
            self.hashes += block_hashes(little)
            yield little.ravel().view(np.uint8).data


def block_hashes(values: Array) -> list[str]:
    """Return the hash that each column of a block has on its own."""
    little: Iterable[Any] = np.ascontiguousarray(values, little_endian(values.dtype))
    return list(map(xxh3_128_hexdigest, little))


def _chunks(column: Dense | Ragged, rows: Rows | None) -> Iterator[Dense | Ragged]:
    count = len(column if rows is None else rows)
    if rows is None and count and column.nbytes <= CHUNK_BYTES:
        yield column
        return
    step = max(1, CHUNK_BYTES * len(column) // max(1, column.nbytes))
    for start in range(0, count, step):
        stop = start + step
        yield column.slice(start, stop) if rows is None else column.take(rows[start:stop])


def hashed(column: Column, rows: Rows | None = None) -> ColumnStreams:
    streams = ColumnStreams(StoredType.of(column))
    for _ in streams.feed(column, rows):
        pass
    return streams


def fingerprint(
    length: int, columns: Mapping[str, ColumnStreams], blocks: Sequence[BlockStream] = ()
) -> str:
    """Hash a table. Saved tables and loader states hold the value, so it can never change."""
    parts = [(name, *vars(each.type).values(), each.hashes()) for name, each in columns.items()]
    for block in blocks:
        fields = map(repeat, vars(block.type).values())
        parts += zip(block.names, *fields, zip(block.hashes), strict=False)
    parts.sort(key=itemgetter(0))
    return xxh3_128_hexdigest(json.dumps([length, parts], check_circular=False).encode())
