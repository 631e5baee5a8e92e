"""Files of tokens. Their one column is `tokens`, as int64, which embeddings and losses take.

Megatron's `.bin` has a row for each sequence that its `.idx` lists, and a `.npy` file with two
dimensions has its own rows. A flat file marks no documents, so each of its blocks is one row.
"""

import io
import json
import math
import struct
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from feedline.data.corpus.base import Columns
from feedline.data.corpus.shards.formats.base import Block, Listing, ShardFile, ShardFormat, damaged
from feedline.data.corpus.shards.formats.streams import RangedFile, fingerprint
from feedline.data.corpus.shards.schemas import choose
from feedline.data.corpus.values import schema_of
from feedline.data.table.columns import Array, Dense, Ragged, offsets_of
from feedline.data.table.content import StoredType, little_endian
from feedline.errors import DataError

COLUMN = "tokens"
SUFFIXES = (".bin", ".npy")

_BLOCK_BYTES = 1 << 22
"""The order of the rows depends on this, so it can never change."""

_LISTS = StoredType("ragged", "int64", ())

# Megatron's index has this header, and then each sequence's length and each one's first byte.
_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_MAGIC = b"MMIDIDX\0\0"
_INDEX_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_POINTERS_READ = 1 << 20

# The files of llm.c begin with 256 numbers, of which the first tells the tokens' type.
_LLM_C_HEADER = 1024
_LLM_C_DTYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}


class _Layout(NamedTuple):
    """Tokens of a `dtype` from the byte `start` on, in rows of a `shape` if the file has rows.

    Megatron's files also have the sequences at which their blocks begin and end, as `bounds`.
    """

    dtype: str
    start: int = 0
    shape: Sequence[int] = ()
    bounds: Sequence[int] = ()

    @property
    def width(self) -> int:
        return np.dtype(self.dtype).itemsize * math.prod(self.shape)

    def starts(self, size: int) -> range:
        """Return the bytes at which the blocks of a file without an index begin."""
        return range(self.start, size, max(_BLOCK_BYTES // self.width, 1) * self.width)


def _accepts(file: ShardFile) -> bool:
    return file.name.endswith((*SUFFIXES, ".idx"))


def _list_blocks(file: ShardFile, wanted: Sequence[str] | None) -> Listing:
    shard = file.shard
    if file.name.endswith(".idx"):  # A pattern has matched it beside its .bin file.
        if file.beside(".bin") is None:
            raise DataError(f"The index {shard} has no .bin file beside it. Leave it out.")
        return Listing(b"", {}, [])
    if file.name.endswith(".bin") and (index := file.beside(".idx")):
        return _list_sequences(file, index, wanted)
    layout, blocks = _layout(file), []
    if (shard.size - layout.start) % layout.width:
        name = np.dtype(layout.dtype).name
        raise damaged(shard, f"its {shard.size:,} bytes are no whole number of {name} tokens")
    for number, (start, stop) in enumerate(pairwise([*layout.starts(shard.size), shard.size])):
        tokens = (stop - start) // np.dtype(layout.dtype).itemsize
        rows = (stop - start) // layout.width if layout.shape else 1
        items = {} if layout.shape else dict.fromkeys(choose([COLUMN], wanted), tokens)
        blocks.append(Block(number, rows, 8 * (tokens + 2), items, stop - start))
    kind = StoredType("dense", "int64", tuple(layout.shape)) if layout.shape else _LISTS
    return _listing(layout, fingerprint(file), kind, blocks, wanted)


def _read_block(
    file: ShardFile, footer: bytes, number: int, wanted: Sequence[str] | None
) -> Columns:
    layout = _Layout(*json.loads(footer)[1:])
    if not choose([COLUMN], wanted):
        return {}
    if layout.bounds:
        return {COLUMN: _read_sequences(file, layout, number)}
    starts = layout.starts(file.shard.size)
    stop = min(starts[number] + starts.step, file.shard.size)
    tokens = _numbers(file, starts[number], stop, layout.dtype)
    if layout.shape:
        return {COLUMN: Dense(tokens.reshape(-1, *layout.shape))}
    return {COLUMN: Ragged(tokens, offsets_of([len(tokens)]))}


FORMAT = ShardFormat("token file", SUFFIXES, _accepts, _list_blocks, _read_block)


def _listing(
    layout: _Layout,
    digest: bytes,
    kind: StoredType,
    blocks: list[Block],
    wanted: Sequence[str] | None,
) -> Listing:
    footer = json.dumps([digest.hex(), *layout]).encode()
    types = dict.fromkeys(choose([COLUMN], wanted), kind)
    return Listing(footer, types, blocks, schema_of({COLUMN: kind}))


def _layout(file: ShardFile) -> _Layout:
    if file.head.startswith(npy.MAGIC_PREFIX):
        return _npy_layout(file)
    if dtype := _LLM_C_DTYPES.get(file.head[:8]):
        layout = _Layout(dtype, _LLM_C_HEADER)
        _check_size(file, layout.start + int.from_bytes(file.head[8:12], "little") * layout.width)
        return layout
    if file.dtype is None:
        raise DataError(
            f"The shard {file.shard} has no header and no .idx file beside it, so the type of its "
            "tokens is unknown. Give it, as in fl.Shards(location, dtype='uint16')."
        )
    return _Layout(little_endian(file.dtype).str)


def _npy_layout(file: ShardFile) -> _Layout:
    stream = io.BufferedReader(RangedFile(file, expected=0))
    try:
        is_first = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
        shape, by_column, dtype = read(stream)
    except ValueError as error:
        raise damaged(file.shard, error) from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or 0 in shape[1:] or by_column:
        order = " in Fortran order" if by_column else ""
        raise DataError(
            f"The shard {file.shard} holds {dtype} of shape {shape}{order}, and a token file holds "
            "integers in one or two dimensions, row by row. For other arrays, use "
            "fl.Table({'x': np.load(path, mmap_mode='r')})."
        )
    _check_size(file, stream.tell() + math.prod(shape) * dtype.itemsize)
    return _Layout(dtype.str, stream.tell(), shape[1:])


def _check_size(file: ShardFile, expected: int) -> None:
    if file.shard.size != expected:
        raise damaged(file.shard, f"it has {file.shard.size:,} bytes instead of {expected:,}")


def _numbers(file: ShardFile, start: int, stop: int, dtype: str) -> Array:
    return np.frombuffer(file.read([(start, stop)])[0], dtype).astype(np.int64)


def _lengths(index: ShardFile, first: int, stop: int) -> Array:
    return _numbers(index, _INDEX_HEADER.size + 4 * first, _INDEX_HEADER.size + 4 * stop, "<i4")


def _pointers(index: ShardFile, count: int, first: int, stop: int) -> Array:
    start = _INDEX_HEADER.size + 4 * count
    return _numbers(index, start + 8 * first, start + 8 * stop, "<i8")


def _list_sequences(file: ShardFile, index: ShardFile, wanted: Sequence[str] | None) -> Listing:
    """A block has the sequences that begin in one stretch of the file."""
    magic, version, code, count, _ = _INDEX_HEADER.unpack_from(index.head.ljust(64))
    if (magic, version) != (_INDEX_MAGIC, 1) or code not in _INDEX_DTYPES:
        raise DataError(
            f"{index.shard} is not an index of integer tokens in Megatron's mmap format. Write it "
            "with Megatron's preprocess_data.py, or move it away and give dtype=."
        )
    if index.shard.size < _INDEX_HEADER.size + 12 * count:
        raise damaged(index.shard, f"it is too short for its {count:,} sequences")
    layout, bounds, starts, end = _Layout(_INDEX_DTYPES[code]), list[int](), list[int](), 0
    for first in range(0, count, _POINTERS_READ):
        pointers = _pointers(index, count, first, min(first + _POINTERS_READ, count))
        before = starts[-1] // _BLOCK_BYTES if starts else -1
        begins = np.flatnonzero(np.diff(pointers // _BLOCK_BYTES, prepend=before))
        bounds += (first + begins).tolist()
        starts += pointers[begins].tolist()
        end = int(pointers[-1])
    _check_size(file, end + int(_lengths(index, max(count - 1, 0), count).sum()) * layout.width)
    blocks, spans = [], np.diff([[*bounds, count], [*starts, file.shard.size]])
    for number, (rows, size) in enumerate(spans.T.tolist()):
        items = dict.fromkeys(choose([COLUMN], wanted), tokens := size // layout.width)
        blocks.append(Block(number, rows, 8 * (tokens + rows + 1), items, size))
    digest = fingerprint(file, fingerprint(index))
    return _listing(layout._replace(bounds=[*bounds, count]), digest, _LISTS, blocks, wanted)


def _read_sequences(file: ShardFile, layout: _Layout, number: int) -> Ragged:
    if (index := file.beside(".idx")) is None:
        raise DataError(f"The .idx file of the shard {file.shard} is missing. Put it back.")
    first, stop = layout.bounds[number : number + 2]
    offsets = offsets_of(lengths := _lengths(index, first, stop))
    pointers = _pointers(index, layout.bounds[-1], first, stop)
    places = pointers[0] + offsets * layout.width
    if lengths.min() < 0 or (places[:-1] != pointers).any() or places[-1] > file.shard.size:
        raise damaged(index.shard, f"the rows from {first} to {stop} do not follow each other")
    return Ragged(_numbers(file, int(places[0]), int(places[-1]), layout.dtype), offsets)
