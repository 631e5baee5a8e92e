"""What the footers of all shards tell, and fetching a row group by its number among them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
from xxhash import xxh3_128

from feedline.data.corpus.base import Columns, Types, difference
from feedline.data.corpus.shards import parquet, tables
from feedline.data.corpus.shards.files import FileSystems, Shard, in_parallel
from feedline.data.corpus.shards.footer import UNKNOWN, Footer, RowGroup, damaged
from feedline.data.order.permutation import Rows
from feedline.data.table import Table
from feedline.data.table.columns import Ragged, offsets_of
from feedline.data.table.content import StoredType
from feedline.data.table.format import HEADER, MAGIC
from feedline.errors import DataError

_SHORTEST_TAIL, _LONGEST_TAIL = 1 << 11, 1 << 16
_CHUNK = 256


def read_footers(
    systems: FileSystems, shards: Sequence[Shard], wanted: Sequence[str] | None
) -> Iterator[dict[str, Any]]:
    """Yield chunks of the Table that a `Catalog` is made from. It has a row for each shard."""
    footers = in_parallel(partial(_read_footer, systems, wanted), shards)
    while some := list(islice(footers, _CHUNK)):
        yield {
            "footer": [footer.content for footer in some],
            "types": [json.dumps({n: astuple(t) for n, t in f.types.items()}) for f in some],
            "groups": [json.dumps([list(vars(g).values()) for g in f.groups]) for f in some],
        }


class Catalog:
    """The row groups of all shards, numbered in the shards' order.

    Group `n` has the rows from `starts[n]` to `starts[n + 1]`, and about `sizes[n]` decoded bytes.
    """

    def __init__(self, systems: FileSystems, shards: Sequence[Shard], footers: Table) -> None:
        self._systems, self._shards, self._footers = systems, shards, footers
        self.types = _common_types(shards, footers["types"])
        self._groups = [
            (number, RowGroup(*values))
            for number, text in enumerate(footers["groups"])
            for values in json.loads(text)
        ]
        self.starts = offsets_of([group.rows for _, group in self._groups])
        self.sizes = np.array([group.size for _, group in self._groups], np.int64)
        # A footer has each column chunk's size and range of values, and is the same in any copy.
        digest = xxh3_128(json.dumps(sorted(self.types)).encode())
        for row in footers:
            digest.update(row["footer"])
        self.digest = digest.hexdigest()

    def items(self, column: str) -> Rows:
        """Return the number of values that each group has in a ragged column, or `UNKNOWN`."""
        return np.array([group.items[column] for _, group in self._groups], np.int64)

    def fetch(self, number: int, patient: bool) -> Columns:
        place, group = self._groups[number]
        shard, footer = self._shards[place], self._footers[place]["footer"]
        read = partial(self._systems.read, shard, patient=patient, verify=True)
        module = parquet if footer.endswith(parquet.MAGIC) else tables
        columns: Columns = module.read_group(shard, footer, group.number, list(self.types), read)
        for name, count in group.items.items():
            column = columns[name]
            if isinstance(column, Ragged) and count not in (UNKNOWN, found := len(column.flat)):
                raise damaged(
                    shard,
                    f"row group {group.number} has {found:,} values in the column {name!r}, and "
                    f"its footer tells of {count:,}",
                )
        return columns


def _read_footer(
    systems: FileSystems, wanted: Sequence[str] | None, shard: Shard, patient: bool
) -> Footer:
    if shard.size < HEADER.size:
        raise damaged(shard, f"it has only {shard.size} bytes")
    read = partial(systems.read, shard, patient=patient)
    # One request often brings the whole footer, and little else.
    length = min(max(shard.size // 64, _SHORTEST_TAIL), _LONGEST_TAIL, shard.size)
    [tail] = read([(shard.size - length, shard.size)])
    if tail.endswith(parquet.MAGIC):
        return parquet.read_footer(shard, tail, read, wanted)
    [header] = read([(0, HEADER.size)])
    if header.startswith(MAGIC):
        return tables.read_footer(shard, header, read, wanted)
    if header.startswith(parquet.MAGIC):
        raise damaged(shard, f"its {shard.size:,} bytes do not end in a Parquet footer")
    raise DataError(
        f"The shard {shard} is neither a Parquet file nor a saved Table. Choose the shards with a "
        "pattern such as 'folder/*.parquet'."
    )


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
