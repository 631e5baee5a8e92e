"""The list of all shards' row groups, and fetching one by its number in that list."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from xxhash import xxh3_128

from feedline.data.corpus.base import Columns, Types, difference
from feedline.data.corpus.shards.files import FileSystems, Shard, in_parallel
from feedline.data.corpus.shards.formats import FORMATS, format_of
from feedline.data.corpus.shards.formats.base import UNKNOWN, Block, ShardFile, damaged
from feedline.data.order.permutation import Rows
from feedline.data.table import Table
from feedline.data.table.columns import Ragged, offsets_of
from feedline.data.table.content import StoredType
from feedline.errors import DataError

_CHUNK = 256


def list_shards(
    systems: FileSystems, shards: Sequence[Shard], wanted: Sequence[str] | None
) -> Iterator[dict[str, Any]]:
    """Yield chunks of the Table that a `Catalog` is made from. It has a row for each shard."""
    rows = in_parallel(partial(_describe, systems, wanted), shards)
    while some := list(islice(rows, _CHUNK)):
        yield {name: [row[name] for row in some] for name in some[0]}


class Catalog:
    """The row groups of all shards, numbered in the shards' order.

    Group `n` has the rows from `starts[n]` to `starts[n + 1]`, and about `sizes[n]` decoded bytes.
    """

    def __init__(self, systems: FileSystems, shards: Sequence[Shard], listings: Table) -> None:
        self._systems, self._shards, self._listings = systems, shards, listings
        self.types = _common_types(shards, listings["types"])
        self._groups = [
            (number, Block(*values))
            for number, text in enumerate(listings["blocks"])
            for values in json.loads(text)
        ]
        self.starts = offsets_of([group.rows for _, group in self._groups])
        self.sizes = np.array([group.size for _, group in self._groups], np.int64)
        digest = xxh3_128(json.dumps(sorted(self.types)).encode())
        for row in listings:
            digest.update(row["footer"])
        self.digest = digest.hexdigest()

    def items(self, column: str) -> Rows:
        """Return the number of values that each group has in a ragged column, or `UNKNOWN`."""
        return np.array([group.items[column] for _, group in self._groups], np.int64)

    def where(self, number: int, row: int) -> str:
        """Name a row of a group by its file, and its place in that file."""
        place = self._groups[number][0]
        before = sum(group.rows for shard, group in self._groups[:number] if shard == place)
        return f"row {before + row:,} of {self._shards[place]}"

    def fetch(self, number: int, patient: bool) -> Columns:
        place, group = self._groups[number]
        shard, listed = self._shards[place], self._listings[place]
        file = ShardFile(shard, partial(self._systems.read, shard, patient=patient, verify=True))
        read = next(each.read_block for each in FORMATS if each.name == listed["format"])
        columns = read(file, listed["footer"], group.number, list(self.types))
        for name, count in group.items.items():
            column = columns[name]
            if isinstance(column, Ragged) and count not in (UNKNOWN, found := len(column.flat)):
                raise damaged(
                    shard,
                    f"row group {group.number} has {found:,} values in the column {name!r}, and "
                    f"its footer claims {count:,}",
                )
        return columns


def _describe(
    systems: FileSystems, wanted: Sequence[str] | None, shard: Shard, patient: bool
) -> dict[str, Any]:
    file = ShardFile(shard, partial(systems.read, shard, patient=patient))
    found = format_of(file)
    listing = found.list_blocks(file, wanted)
    return {
        "format": found.name,
        "footer": listing.footer,
        "types": json.dumps({name: astuple(kind) for name, kind in listing.types.items()}),
        "blocks": json.dumps([list(vars(block).values()) for block in listing.blocks]),
    }


def _common_types(shards: Sequence[Shard], texts: Sequence[str]) -> Types:
    firsts: dict[str, Shard] = {}
    for shard, text in zip(shards, texts, strict=True):
        firsts.setdefault(text, shard)
    firsts.pop("{}", None)
    if not firsts:
        raise DataError(f"The shard {shards[0]} has no rows, and neither has any other.")
    (types, first), *others = [(_types(text), shard) for text, shard in firsts.items()]
    for other, shard in others:
        if found := difference(types, other):
            raise DataError(
                f"The shards' columns differ: {first} has {found[0]}, but {shard} has {found[1]}. "
                "Write them alike, or choose the columns that they share with columns=."
            )
    return types


def _types(text: str) -> Types:
    described = json.loads(text).items()
    return {name: StoredType(kind, dtype, tuple(shape)) for name, (kind, dtype, shape) in described}
