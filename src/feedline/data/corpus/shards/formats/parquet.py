"""Parquet files, whose blocks are row groups. Forked workers run this, so it avoids polars."""

import io
import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from feedline.data.corpus.shards.formats.base import (
    UNKNOWN,
    Block,
    Listing,
    ShardFile,
    ShardFormat,
    damaged,
    join_spans,
)
from feedline.data.corpus.shards.schemas import choose, leaves, project
from feedline.data.corpus.values import stored_type
from feedline.data.table.content import StoredType

MAGIC = b"PAR1"
TRAILER = 8  # The footer's length, and the magic bytes.
_PANDAS_INDEX = "__index_level_"
_MISCOUNTS_LISTS = re.compile(r"Polars(?!.* version (2\.[1-9]|[3-9]|\d\d))")
"""Before version 2.1, polars leaves empty and missing lists out of a column's count of nulls."""


class _Column(NamedTuple):
    """A column's Arrow type, and the `places` of its chunks in each row group."""

    kind: Any
    places: range


def _accepts(file: ShardFile) -> bool:
    return file.tail.endswith(MAGIC) or file.head.startswith(MAGIC)


def _list_blocks(file: ShardFile, wanted: Sequence[str] | None) -> Listing:
    shard, tail = file.shard, file.tail
    if not tail.endswith(MAGIC):
        raise damaged(shard, f"its {shard.size:,} bytes do not end in a Parquet footer")
    size = int.from_bytes(tail[-TRAILER : -len(MAGIC)], "little") + TRAILER
    if size + len(MAGIC) > shard.size:
        raise damaged(shard, f"it has {shard.size:,} bytes, and its footer claims {size:,}")
    if size > len(tail):
        tail = file.read([(shard.size - size, shard.size - len(tail))])[0] + tail
    content = tail[-size:]
    try:
        metadata, schema, columns = _parse(content)
    except (pa.ArrowException, OSError) as error:
        raise damaged(shard, error) from None
    chosen = {name: columns[name] for name in choose(columns, wanted)}
    types = {name: stored_type(column.kind) for name, column in chosen.items()}
    # Some writers leave the file's total of rows at 0, so only the groups' own counts are used.
    blocks, with_nulls = [], set[str]()
    counts_lists = not _MISCOUNTS_LISTS.match(metadata.created_by or "")
    for number in range(metadata.num_row_groups):
        if (group := metadata.row_group(number)).num_rows:
            chunks = {name: list(map(group.column, each.places)) for name, each in chosen.items()}
            spans = [_span(chunk) for some in chunks.values() for chunk in some]
            if max((stop for _, stop in spans), default=0) > shard.size - size:
                raise damaged(shard, f"row group {number} reaches past the end of the data")
            nulls = {name: _nulls(some[0]) for name, some in chunks.items()}
            with_nulls.update(n for n, count in nulls.items() if count and types[n].kind == "dense")
            blocks.append(_row_group(number, group.num_rows, chunks, types, nulls, counts_lists))
    types |= {name: stored_type(chosen[name].kind, has_nulls=True) for name in with_nulls}
    return Listing(content, types, blocks, schema)


def _read_block(file: ShardFile, footer: bytes, number: int, wanted: Sequence[str] | None) -> Any:
    shard, (metadata, _, columns) = file.shard, _parse_recent(footer)
    group = metadata.row_group(number)
    places = [place for name in choose(columns, wanted) for place in columns[name].places]
    spans = join_spans(_span(group.column(place)) for place in places)
    source = _Fetched(shard.size, [start for start, _ in spans], file.read(spans))
    try:
        parquet = pq.ParquetFile(
            source, metadata=metadata, pre_buffer=False, page_checksum_verification=True
        )
        # By name, the column "a" would bring the column "a.b" with it.
        table = parquet.reader.read_row_group(number, places, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise damaged(shard, f"row group {number} cannot be decoded ({error})") from None
    if len(table) != group.num_rows:
        raise damaged(shard, f"row group {number} has {len(table)} rows of {group.num_rows}")
    return project(table, wanted)


FORMAT = ShardFormat(
    "Parquet file", (".parquet", ".parq", ".pq"), _accepts, _list_blocks, _read_block
)


class _Fetched(io.RawIOBase):
    """A file of which only some ranges were fetched. The rest reads as zeros."""

    def __init__(self, size: int, starts: list[int], contents: list[bytes]) -> None:
        self._size, self._place = size, 0
        self._spans = list(zip(starts, contents, strict=True))

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def read(self, size: int = -1) -> bytes:
        start, content = next(span for span in reversed(self._spans) if span[0] <= self._place)
        start, self._place = self._place - start, self._place + size
        # Arrow reads a little beyond a column in the files of early writers.
        return content[start : start + size].ljust(size, b"\0")


def _parse(footer: bytes) -> tuple[Any, Any, dict[str, _Column]]:
    """Return the metadata, the Arrow schema and the columns, without the index of pandas."""
    metadata = pq.read_metadata(pa.BufferReader(MAGIC + footer))
    fields, columns, place = metadata.schema.to_arrow_schema(), {}, 0
    for name, kind in leaves(fields):
        places = range(place, place := place + _count_leaves(kind))
        if not name.startswith(_PANDAS_INDEX):
            columns[name] = _Column(kind, places)
    schema = pa.schema(field for field in fields if not field.name.startswith(_PANDAS_INDEX))
    return metadata, schema, columns


_parse_recent = lru_cache(maxsize=16)(_parse)


def _count_leaves(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_count_leaves(kind.field(n).type) for n in range(kind.num_fields)) or 1


def _span(chunk: Any) -> tuple[int, int]:
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def _nulls(chunk: Any) -> int | None:
    statistics = chunk.statistics
    return statistics.null_count if statistics and statistics.has_null_count else None


def _row_group(
    number: int,
    rows: int,
    chunks: dict[str, list[Any]],
    types: dict[str, StoredType],
    nulls: dict[str, int | None],
    counts_lists: bool,
) -> Block:
    size, stored, items, may_have_nulls = 0, 0, {}, False
    for name, kind in types.items():
        stored += sum(chunk.total_compressed_size for chunk in chunks[name])
        if kind.kind != "dense":
            size += 8 * (rows + 1)
        if kind.kind not in ("dense", "ragged"):
            size += sum(chunk.total_uncompressed_size for chunk in chunks[name])
            continue
        values, count, dtype = chunks[name][0].num_values, nulls[name], np.dtype(kind.dtype)
        size += values * dtype.itemsize
        may_have_nulls |= dtype.kind != "f" and count != 0
        if kind.kind == "ragged":
            # An empty list counts as a value and as a null, and so does a null that becomes NaN.
            is_known = count == 0 or (count is not None and dtype.kind != "f")
            is_known &= counts_lists
            items[name] = (values - (count or 0)) // math.prod(kind.shape) if is_known else UNKNOWN
    return Block(number, rows, size, items, stored, may_have_nulls)
