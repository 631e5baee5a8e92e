"""Saved Tables as shards. Each is cut into blocks, which are read as ranges of its streams."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from feedline.data.corpus.base import Columns, typed, without_sparse
from feedline.data.corpus.shards.formats.base import (
    Block,
    Listing,
    ShardFile,
    ShardFormat,
    damaged,
    read_joined,
)
from feedline.data.corpus.shards.schemas import choose
from feedline.data.corpus.values import schema_of
from feedline.data.table.columns import Array, Column, Dense, Ragged
from feedline.data.table.content import StoredType, little_endian
from feedline.data.table.format import HEADER, MAGIC, VERSION
from feedline.errors import DataError

_GROUP_BYTES = 1 << 24
"""The order of the rows depends on this, so it can never change."""

_OFFSET = StoredType("dense", "int64", ())


def _accepts(file: ShardFile) -> bool:
    return file.head.startswith(MAGIC)


def _list_blocks(file: ShardFile, wanted: Sequence[str] | None) -> Listing:
    """Read the index that the header points to, and the offsets at which the blocks begin."""
    shard, read = file.shard, file.read
    if shard.size < HEADER.size:
        raise damaged(shard, f"it has only {shard.size} bytes")
    _, version, start, size, checksum = HEADER.unpack_from(file.head)
    if version > VERSION:
        raise DataError(
            f"The shard {shard} has format version {version}, and this feedline reads up to "
            f"version {VERSION}. Upgrade feedline."
        )
    if shard.size != start + size:
        raise damaged(shard, f"it has {shard.size:,} bytes instead of {start + size:,}")
    [content] = read([(start, start + size)])
    if xxh3_64_intdigest(content) != checksum:
        raise damaged(shard, "its index has changed")
    bounds, streams = _parse(content, shard.size)
    if not bounds[-1]:
        return Listing(content, {}, [])
    types = without_sparse({name: streams[name][0] for name in choose(streams, wanted)})
    rows, items = np.diff(bounds), {}
    sizes = np.zeros_like(rows)
    for name, kind in types.items():
        if kind.kind == "dense":
            sizes += rows * _width(kind)
            continue
        spans = [_span(streams[name][1][1], _OFFSET, row, row + 1) for row in bounds[1:]]
        counts = np.diff(_values(b"".join(read(spans)), _OFFSET, len(spans)), prepend=0)
        sizes += counts * _width(kind) + (rows + 1) * _width(_OFFSET)
        if kind.kind == "ragged":
            items[name] = counts.tolist()
    groups = [
        Block(number, int(rows[number]), size, {name: items[name][number] for name in items})
        for number, size in enumerate(sizes.tolist())
    ]
    schema = schema_of({name: kind for name, (kind, _) in streams.items()})
    return Listing(content, types, groups, schema)


def _read_block(
    file: ShardFile, footer: bytes, number: int, wanted: Sequence[str] | None
) -> Columns:
    """Read in two rounds, since the offsets of a ragged column tell where its values are."""
    bounds, streams = _parse(footer, file.shard.size)
    first, stop = bounds[number : number + 2]
    chosen = {name: streams[name] for name in choose(streams, wanted)}

    def read(ranges: dict[str, tuple[int, StoredType, int, int]]) -> dict[str, Array]:
        contents = read_joined(file, [_span(*each) for each in ranges.values()]) if ranges else []
        found = zip(ranges.items(), contents, strict=True)
        return {n: _values(data, kind, high - low) for (n, (_, kind, low, high)), data in found}

    offsets = read({n: (s[1], _OFFSET, first, stop + 1) for n, (_, s) in chosen.items() if s[1:]})
    for name, own in offsets.items():
        if own[0] < 0 or (np.diff(own) < 0).any():
            raise damaged(file.shard, f"the offsets of the column {name!r} are out of order")
    ends = {name: (int(own[0]), int(own[-1])) for name, own in offsets.items()}
    values = read({n: (s[0], kind, *ends.get(n, (first, stop))) for n, (kind, s) in chosen.items()})
    columns: dict[str, Column] = {}
    for name, (kind, _) in chosen.items():
        if name in offsets:
            columns[name] = typed(Ragged(values[name], offsets[name] - offsets[name][0]), kind)
        else:
            columns[name] = Dense(values[name])
    return columns


FORMAT = ShardFormat("saved Table", (".table",), _accepts, _list_blocks, _read_block)


def _parse(content: bytes, size: int) -> tuple[list[int], dict[str, tuple[StoredType, Any]]]:
    """Return the rows at which blocks begin, and each column's type and where it is stored."""
    index = json.loads(content)
    rows, streams = index["rows"], {}
    for entry in index["columns"]:
        kind = StoredType(entry["kind"], entry["dtype"], tuple(entry["shape"]))
        streams[entry["name"]] = kind, entry["starts"]
    for block in index.get("blocks", ()):
        kind = StoredType("dense", block["dtype"], ())
        for number, name in enumerate(block["names"]):
            streams[name] = kind, [block["start"] + number * rows * _width(kind)]
    count = max(min(-(-size // _GROUP_BYTES), rows), 1)
    bounds = [number * rows // count for number in range(count + 1)]
    return bounds, {name: streams[name] for name in index.get("order", streams)}


def _width(kind: StoredType) -> int:
    return np.dtype(kind.dtype).itemsize * math.prod(kind.shape)


def _span(start: int, kind: StoredType, low: int, high: int) -> tuple[int, int]:
    return start + low * _width(kind), start + high * _width(kind)


def _values(content: bytes | memoryview, kind: StoredType, count: int) -> Array:
    values = np.frombuffer(content, little_endian(kind.dtype))
    return values.astype(kind.dtype, copy=False).reshape(count, *kind.shape)
