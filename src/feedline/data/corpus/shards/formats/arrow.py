"""Arrow's two formats: streams, as Hugging Face saves them, and files, which Feather also writes.

A file has an index of its record batches, so it is read at random and its counts are known. A
stream has none, and is read in order.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data.corpus.shards.formats.arrow_index import Counts, record_batches
from feedline.data.corpus.shards.formats.base import (
    UNKNOWN,
    Block,
    Chunk,
    Listing,
    ShardFile,
    ShardFormat,
    damaged,
)
from feedline.data.corpus.shards.formats.streams import (
    BLOCK_BYTES,
    RangedFile,
    fingerprint,
    opened,
    sequential_listing,
)
from feedline.data.corpus.shards.schemas import choose, project
from feedline.data.corpus.values import has_fields, stored_type
from feedline.errors import FeedlineError

MAGIC = b"ARROW1"
SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")

_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_MOST_COUNTED = 4096
"""Each record batch costs a request at opening, so a file with more is not counted."""


def _accepts(file: ShardFile) -> bool:
    return file.head.startswith(MAGIC) or file.name.endswith(SUFFIXES)


def _list_blocks(file: ShardFile, wanted: Sequence[str] | None) -> Listing:
    with _decoding(file, "its schema"):
        if not file.head.startswith(MAGIC):
            start = io.BufferedReader(RangedFile(file, expected=0))
            return sequential_listing(file, pa.ipc.open_stream(start, options=_OPTIONS).schema)
        reader, bounds = _open_file(file)
    size, count = file.shard.size, reader.num_record_batches
    blocks = [
        Block(number, UNKNOWN, size * (stop - first) // count, {})
        for number, (first, stop) in enumerate(pairwise(bounds))
    ]
    if count > _MOST_COUNTED:
        return Listing(fingerprint(file), None, blocks, reader.schema)
    columns = dict(_columns(reader.schema))
    counts = record_batches(file, sum(map(_count_nodes, reader.schema.types)))
    types, items = {}, {}
    for name in choose(columns, wanted):
        kind, outer, own = columns[name]
        is_ragged = stored_type(kind).kind == "ragged"
        holders = own[1:] if is_ragged else [*outer, *own]  # A null list is an empty one.
        types[name] = stored_type(kind, has_nulls=bool(counts.nulls[:, holders].any()))
        if types[name].kind == "ragged":
            items[name] = _items(counts, kind, outer, own)
    for number, (first, stop) in enumerate(pairwise(bounds)):
        own_items = {name: _total(each[first:stop]) for name, each in items.items()}
        rows = int(counts.rows[first:stop].sum())
        blocks[number] = Block(number, rows, blocks[number].size, own_items)
    return Listing(fingerprint(file), types, [b for b in blocks if b.rows], reader.schema)


def _read_block(file: ShardFile, footer: bytes, number: int, wanted: Sequence[str] | None) -> Any:
    with _decoding(file, f"block {number}"):
        reader, bounds = _open_file(file)
        batches = list(map(reader.get_batch, range(*bounds[number : number + 2])))
    return project(_table(file, batches), wanted)


def _read_in_order(file: ShardFile, wanted: Sequence[str] | None) -> Iterator[Chunk]:
    """Join small batches and cut large ones, by the bytes that they take in the file."""
    stream, batches, first, rows, start = opened(file), [], 0, 0, 0
    with _decoding(file, "its schema"):
        reader = pa.ipc.open_stream(stream, options=_OPTIONS)
    while True:
        with _decoding(file, f"row {first + rows}"):
            batch = next(iter(reader), None)
        if batch is not None:
            batches.append(batch)
            rows += len(batch)
        if rows and (batch is None or stream.tell() - start >= BLOCK_BYTES):
            table = _table(file, batches)
            step = -(-rows // max((stream.tell() - start) // BLOCK_BYTES, 1))
            for row in range(0, rows, step):
                yield Chunk.of_rows(partial(table.slice, row, step), first + row)
            batches, first, rows, start = [], first + rows, 0, stream.tell()
        if batch is None:
            return


FORMAT = ShardFormat("Arrow file", SUFFIXES, _accepts, _list_blocks, _read_block, _read_in_order)


def _open_file(file: ShardFile) -> tuple[Any, list[int]]:
    """Return a reader, and the numbers of the record batches at which blocks begin and end."""
    reader = pa.ipc.open_file(RangedFile(file), options=_OPTIONS)
    batches = reader.num_record_batches
    count = min(-(-file.shard.size // BLOCK_BYTES), batches)
    return reader, [*(number * batches // count for number in range(count)), batches]


def _columns(
    fields: Any, prefix: str = "", outer: Sequence[int] = (), node: int = 0
) -> Iterator[tuple[str, tuple[Any, Sequence[int], range]]]:
    """Yield each column's name, its type, the nodes of the structs around it, and its own nodes."""
    for field in fields:
        own = range(node, node := node + _count_nodes(field.type))
        if has_fields(field.type):
            yield from _columns(field.type, f"{prefix}{field.name}.", (*outer, own[0]), own[0] + 1)
        else:
            yield prefix + field.name, (field.type, outer, own)


def _count_nodes(kind: Any) -> int:
    kind = getattr(kind, "storage_type", kind)
    return 1 + sum(_count_nodes(kind.field(n).type) for n in range(kind.num_fields))


def _items(counts: Counts, kind: Any, outer: Sequence[int], own: range) -> Any:
    """Return a list column's values in each record batch. Nulls and views may leave some out."""
    if not isinstance(kind, pa.ListType | pa.LargeListType):
        return np.full_like(counts.rows, UNKNOWN)
    has_nulls = counts.nulls[:, [*outer, own[0]]].any(1)
    return np.where(has_nulls, UNKNOWN, counts.lengths[:, own[1]])


def _total(items: Any) -> int:
    return UNKNOWN if (items == UNKNOWN).any() else int(items.sum())


def _table(file: ShardFile, batches: list[Any]) -> Any:
    """Check the offsets, which Arrow would otherwise follow wherever they point."""
    with _decoding(file, "a record batch"):
        table = pa.Table.from_batches(batches).replace_schema_metadata()
        table.validate(full=True)
    return table


@contextmanager
def _decoding(file: ShardFile, part: str) -> Iterator[None]:
    try:
        yield
    except FeedlineError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise damaged(file.shard, f"{part} cannot be decoded ({error})") from None
