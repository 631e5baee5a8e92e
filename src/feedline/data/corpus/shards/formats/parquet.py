"""Parquet files, whose blocks are row groups. Forked workers run this, so it avoids polars."""

import io
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from feedline.data.corpus.base import Columns
from feedline.data.corpus.shards.files import Shard
from feedline.data.corpus.shards.formats.base import (
    UNKNOWN,
    Block,
    Listing,
    ShardFile,
    ShardFormat,
    choose,
    damaged,
)
from feedline.data.table.columns import Array, Bytes, Column, Dense, Ragged, Text, offsets_of
from feedline.data.table.content import StoredType
from feedline.errors import DataError

MAGIC = b"PAR1"
TRAILER = 8  # The footer's length, and the magic bytes.
_PANDAS_INDEX = "__index_level_"
_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())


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
        metadata, leaves = _parse(content)
    except (pa.ArrowException, OSError) as error:
        raise damaged(shard, error) from None
    if not metadata.num_rows:  # A writer without rows may know no types.
        return Listing(content, {}, [])
    names = choose(shard, (name for name in leaves if not name.startswith(_PANDAS_INDEX)), wanted)
    types = {name: _stored_type(shard, name, leaves[name][1]) for name in names}
    groups = []
    for number in range(metadata.num_row_groups):
        if (group := metadata.row_group(number)).num_rows:
            chunks = {name: group.column(leaves[name][0]) for name in names}
            if max((_span(chunk)[1] for chunk in chunks.values()), default=0) > shard.size - size:
                raise damaged(shard, f"row group {number} reaches past the end of the data")
            groups.append(_row_group(shard, number, group.num_rows, chunks, types))
    return Listing(content, types, groups)


def _read_block(file: ShardFile, footer: bytes, number: int, names: list[str]) -> Columns:
    shard, (metadata, leaves) = file.shard, _parse_recent(footer)
    group = metadata.row_group(number)
    spans = _joined(_span(group.column(leaves[name][0])) for name in names)
    source = _Fetched(shard.size, [start for start, _ in spans], file.read(spans))
    try:
        parquet = pq.ParquetFile(
            source, metadata=metadata, pre_buffer=False, page_checksum_verification=True
        )
        table = parquet.read_row_group(number, names, use_threads=False)
    except (pa.ArrowException, OSError) as error:
        raise damaged(shard, f"row group {number} cannot be decoded ({error})") from None
    if len(table) != group.num_rows:
        raise damaged(shard, f"row group {number} has {len(table)} rows of {group.num_rows}")
    while any(map(pa.types.is_struct, table.schema.types)):
        table = table.flatten()
    try:
        return {name: _column(name, table[name], leaves[name][1]) for name in names}
    except _Missing as error:
        raise _missing(shard, number, str(error)) from None


FORMAT = ShardFormat(
    "Parquet file", (".parquet", ".parq", ".pq"), _accepts, _list_blocks, _read_block
)


class _Missing(Exception):
    """A null in the column that the message names."""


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


def _parse(footer: bytes) -> tuple[Any, dict[str, tuple[int, Any]]]:
    """Return the metadata, and for each column its place among the file's leaves, and its type."""
    metadata = pq.read_metadata(pa.BufferReader(MAGIC + footer))
    leaves, place = {}, 0
    for name, kind in _flattened(metadata.schema.to_arrow_schema(), ""):
        leaves[name] = place, kind
        place += _count_leaves(kind)
    return metadata, leaves


_parse_recent = lru_cache(maxsize=16)(_parse)


def _flattened(fields: Iterable[Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for field in fields:
        if pa.types.is_struct(field.type):
            yield from _flattened(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


def _count_leaves(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return sum(_count_leaves(kind.field(n).type) for n in range(kind.num_fields)) or 1


def _span(chunk: Any) -> tuple[int, int]:
    start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def _joined(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join spans into one request where the gap between them is small beside the data."""
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if joined and start - joined[-1][1] <= (stop - start) // 32:
            start = joined.pop()[0]
        joined.append((start, stop))
    return joined


def _row_group(
    shard: Shard, number: int, rows: int, chunks: dict[str, Any], types: dict[str, StoredType]
) -> Block:
    size, items = 0, {}
    for name, kind in types.items():
        chunk, statistics = chunks[name], chunks[name].statistics
        nulls = statistics.null_count if statistics and statistics.has_null_count else None
        if kind.kind in ("text", "bytes"):
            size += chunk.total_uncompressed_size
        else:
            size += chunk.num_values * np.dtype(kind.dtype).itemsize
        if kind.kind != "dense":
            size += 8 * (rows + 1)
        is_float = np.dtype(kind.dtype).kind == "f"
        if kind.kind == "ragged":
            # An empty list counts as a value and as a null, and so does a null that becomes NaN.
            is_known = nulls is not None and not (is_float and nulls)
            items[name] = (
                (chunk.num_values - nulls) // math.prod(kind.shape) if is_known else UNKNOWN
            )
        elif nulls and not is_float:
            raise _missing(shard, number, name)
    return Block(number, rows, size, items)


def _stored_type(shard: Shard, name: str, kind: Any) -> StoredType:
    inner = kind.value_type if pa.types.is_dictionary(kind) else kind
    if inner in _TEXT:
        return StoredType("text", "uint8", ())
    if inner in _BINARY or pa.types.is_fixed_size_binary(inner):
        return StoredType("bytes", "uint8", ())
    is_ragged = _is_list(inner)
    inner, shape = _shaped(inner.value_type if is_ragged else inner)
    if not (pa.types.is_integer(inner) or pa.types.is_floating(inner) or inner == pa.bool_()):
        raise DataError(
            f"The column {name!r} of the shard {shard} holds {kind}, which no batch can. A column "
            "holds numbers, text, bytes, or lists of numbers. Choose others with columns=."
        )
    dtype = np.dtype(inner.to_pandas_dtype()).name
    return StoredType("ragged" if is_ragged else "dense", dtype, shape)


def _is_list(kind: Any) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind))


def _shaped(kind: Any) -> tuple[Any, tuple[int, ...]]:
    """Return the type of the numbers in a value of fixed shape, and that shape."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return kind.value_type, tuple(kind.shape)
    if not pa.types.is_fixed_size_list(kind):
        return kind, ()
    inner, shape = _shaped(kind.value_type)
    return inner, (kind.list_size, *shape)


def _column(name: str, chunks: Any, kind: Any) -> Column:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    if _is_list(kind):
        lengths = _to_numpy(pc.list_value_length(chunks), missing=0)
        return Ragged(_numbers(name, pc.list_flatten(chunks)), offsets_of(lengths))
    if not (kind in _TEXT or kind in _BINARY or pa.types.is_fixed_size_binary(kind)):
        return Dense(_numbers(name, chunks.cast(kind)))
    if chunks.null_count:
        raise _Missing(name)
    array = chunks.cast(kind).cast(pa.large_binary()).combine_chunks()
    _, offsets, content = array.buffers()
    ragged = Ragged(
        np.frombuffer(content or b"", np.uint8),
        np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset),
    )
    return Text(ragged) if kind in _TEXT else Bytes(ragged)


def _numbers(name: str, chunks: Any) -> Array:
    count, (kind, shape) = len(chunks), _shaped(chunks.type)
    while chunks.type != kind:
        if chunks.null_count:
            raise _Missing(name)
        is_tensor = isinstance(chunks.type, pa.FixedShapeTensorType)
        chunks = chunks.cast(chunks.type.storage_type) if is_tensor else pc.list_flatten(chunks)
    if chunks.null_count and not pa.types.is_floating(kind):
        raise _Missing(name)
    return _to_numpy(chunks, missing=math.nan).reshape(count, *shape)


def _to_numpy(chunks: Any, missing: float) -> Array:
    """Arrow's own conversion imports pandas, and an import in a thread can hang a forked worker."""
    if chunks.type == pa.bool_():
        return _to_numpy(chunks.cast(pa.uint8()), missing).view(bool)
    array = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()
    content, dtype = array.buffers()[1] or b"", array.type.to_pandas_dtype()
    values: Array = np.frombuffer(content, dtype, array.offset + len(array))[array.offset :]
    if array.null_count:
        return np.where(_to_numpy(chunks.is_null(), 0), missing, values)
    return values


def _missing(shard: Shard, number: int, name: str) -> DataError:
    return DataError(
        f"The column {name!r} has a missing value in row group {number} of the shard {shard}, and "
        "only floats can hold one (as NaN). Fill or drop those rows, or leave the column out."
    )
