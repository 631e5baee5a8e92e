"""Arrow's two formats: streams, as Hugging Face saves them, and files, which Feather also writes.

Neither tells its numbers of rows in one place. A stream is read in order, and a file at random.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import pyarrow as pa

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
from feedline.errors import FeedlineError

MAGIC = b"ARROW1"
SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")

_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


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
    return Listing(fingerprint(file), None, blocks, reader.schema)


def _read_block(file: ShardFile, footer: bytes, number: int, wanted: Sequence[str] | None) -> Any:
    with _decoding(file, f"block {number}"):
        reader, bounds = _open_file(file)
        return _table(file, list(map(reader.get_batch, range(*bounds[number : number + 2]))))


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
