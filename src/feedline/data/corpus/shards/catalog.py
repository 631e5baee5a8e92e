"""The list of all shards' units, and reading their blocks.

A unit is what is dealt whole to a lane. It is one block that can be read at random, such as a row
group, or else a file that must be read in order, whose number of blocks is unknown until then.

The list is kept in Tables that a machine's processes map, so none does any work for each unit.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_128

from feedline.data.corpus.base import Columns, Types, types_of
from feedline.data.corpus.shards import schemas
from feedline.data.corpus.shards.decoders import DECODERS, Decoder
from feedline.data.corpus.shards.files import FileSystems, Shard, in_parallel
from feedline.data.corpus.shards.formats import FORMATS, format_of
from feedline.data.corpus.shards.formats.base import (
    UNKNOWN,
    Chunk,
    Locate,
    ShardFile,
    ShardFormat,
    damaged,
    rows_from,
)
from feedline.data.corpus.values import (
    VALUES,
    preload,
    schema_of,
    to_arrow,
    to_columns,
    without_columns,
)
from feedline.data.order.permutation import Rows
from feedline.data.table import Table
from feedline.data.table.columns import Array, Ragged, offsets_of
from feedline.data.table.content import StoredType
from feedline.data.table.table import storage
from feedline.errors import DataError, suggest

Index = Callable[[str, Callable[[], Iterable[Mapping[str, Any]]]], Table]
"""A function that returns the Table with a name, and makes it from some chunks if there is none."""

_CHUNK = 32
_FEW_UNITS, _FEW_BYTES = 8, 1 << 24


class Catalog:
    """The units of all shards, numbered in the shards' order, with only the `wanted` columns.

    `rows`, `stored`, `sizes` and `is_sequential` have an entry for each unit: its number of rows or
    `UNKNOWN`, its stored bytes, and an estimate of its decoded bytes. If the metadata tells all
    counts, then `is_counted` is true, unit `n` has the rows from `starts[n]` to `starts[n + 1]`,
    and `types` is not None. `dtype` is that of token files without a header.
    """

    def __init__(
        self,
        systems: FileSystems,
        shards: Sequence[Shard],
        wanted: Sequence[str] | None,
        index: Index,
        dtype: str | None = None,
    ) -> None:
        self._systems, self._shards, self._wanted, self._dtype = systems, shards, wanted, dtype
        self._key = object()
        self._located: tuple[int, int, Locate] | None = None
        self._listed = _columns(index("shards", self._list))
        self.rows: Rows = self._listed["rows"].flat
        self.stored: Rows = self._listed["stored"].flat
        self.sizes: Rows = self._listed["sizes"].flat
        self.is_sequential: Array = self._listed["is_sequential"].flat
        self.starts: Rows = self._listed["starts"].flat
        self._firsts: Rows = self._listed["rows"].offsets

        summary = _columns(index("summary", self._summarise))
        self.digest: str = summary["digest"].row(0)
        self.types = _types(summary["types"].row(0))
        self.is_counted = self.types is not None
        self._path_types = _types(summary["path_types"].row(0)) or {}
        self._conflicts: dict[str, str] = json.loads(summary["conflicts"].row(0))
        self._schema = _schema(summary["schema"].row(0))
        if self.types is None or self._path_types or VALUES in self.types.values():
            preload()

    def shard(self, unit: int) -> Shard:
        return self._shards[self._place(unit)]

    def items(self, column: str, units: Rows) -> Rows:
        """Return the number of values in a ragged column of ascending units, or `UNKNOWN`."""
        first, last = self._place(units[0]), self._place(units[-1])
        firsts = self._firsts[first : last + 2] - self._firsts[first]
        items = np.full(firsts[-1], UNKNOWN)
        for place, (start, stop) in enumerate(pairwise(firsts.tolist()), first):
            items[start:stop] = self._items(place).get(column, UNKNOWN)
        found: Rows = items.take(units - self._firsts[first])
        return found

    def arrow(self, unit: int, number: int, patient: bool) -> Any:
        """Return block `number` of a unit as an Arrow table, or None past the unit's end."""
        if self.is_sequential[unit]:
            chunk = self._chunk(unit, number, patient)
            block = chunk and chunk.decode()
        else:
            block = None if number else self._block(unit, patient)
        if block is None:
            return None
        table = self._completed(unit, block)
        if self._wanted is None or self.types is not None:
            return table
        table, present = schemas.project(table, self._wanted), dict(schemas.leaves(table.schema))
        if unit == number == 0 and len(table) and not table.num_columns:
            raise _no_column(self._shards[0], self._wanted[0], present)
        for name in self._wanted:  # Other blocks may have it.
            if not schemas.choose(present, [name]):
                table = table.append_column(name, pa.nulls(len(table)))
        return table

    def crowd(self, unit: int) -> int:
        """If a sequential unit has lost its decoder, return about how many files share the pool."""
        return DECODERS.crowd((self._key, unit))

    def fetch(self, unit: int, patient: bool, names: Sequence[str] | None = None) -> Columns:
        """Return the columns of a unit, if the `types` are known. With `names`, read only those."""
        assert self.types is not None
        types = self.types if names is None else {name: self.types[name] for name in names}
        if conflict := next((text for n, text in self._conflicts.items() if n in types), None):
            raise DataError(conflict)
        columns: Columns = self._block(unit, patient, names)
        place = self._place(unit)
        if not (isinstance(columns, Mapping) and types_of(columns) == types):
            table = schemas.project(self._completed(unit, columns), names)
            columns = to_columns(table, types, partial(self.where, unit, 0))
        for name, counts in self._items(place).items():
            column, count = columns.get(name), counts[unit - self._firsts[place]]
            if isinstance(column, Ragged) and count not in (UNKNOWN, found := len(column.flat)):
                raise damaged(
                    self._shards[place],
                    f"row group {self._listed['numbers'].flat[unit]} has {found:,} values in the "
                    f"column {name!r}, and its footer claims {count:,}",
                )
        return columns

    def where(self, unit: int, number: int, row: int) -> str:
        """Name a block's row by its file and its place there."""
        if (located := self._located) is None or located[:2] != (unit, number):
            located = self._located = unit, number, self.locator(unit, number)
        return f"{located[2](row)} of {self.shard(unit)}"

    def locator(self, unit: int, number: int) -> Locate:
        """Return what finds a block's rows in its file. This may read the file up to the block."""
        if self.is_sequential[unit]:
            chunk = self._chunk(unit, number, True)
            assert chunk is not None
            return chunk.locate
        first = int(self._firsts[place := self._place(unit)])
        if locator := self._format(place).locator:
            return locator(self._file(self._shards[place], True), unit - first)
        counts = enumerate(self.rows[first:unit].tolist(), first)
        return rows_from(sum(len(self._block(n, True)) if c == UNKNOWN else c for n, c in counts))

    def _place(self, unit: int) -> int:
        """Return the number of the unit's shard."""
        return int(self._firsts.searchsorted(unit, "right")) - 1

    def _format(self, place: int) -> ShardFormat:
        name = self._listed["format"].row(place)
        return next(each for each in FORMATS if each.name == name)

    def _file(self, shard: Shard, patient: bool, *, verify: bool = True) -> ShardFile:
        read = partial(self._systems.read, shard, patient=patient, verify=verify)

        def beside(suffix: str) -> ShardFile | None:
            found = self._systems.beside(shard, suffix, patient)
            return self._file(found, patient, verify=False) if found else None

        return ShardFile(shard, read, beside, self._dtype)

    def _items(self, place: int) -> dict[str, Rows]:
        names = json.loads(self._listed["counted"].row(place))
        units = self._firsts[place + 1] - self._firsts[place]
        counts = self._listed["items"].row(place).reshape(len(names), units)
        return dict(zip(names, counts, strict=True))

    def _block(self, unit: int, patient: bool, names: Sequence[str] | None = None) -> Any:
        place, number = self._place(unit), int(self._listed["numbers"].flat[unit])
        file, footer = self._file(self._shards[place], patient), self._listed["footer"].row(place)
        read = self._format(place).read_block
        assert read is not None
        return read(file, footer, number, names or self._wanted)

    def _chunk(self, unit: int, number: int, patient: bool) -> Chunk | None:
        systems, shard, wanted = self._systems, self.shard(unit), self._wanted
        cut = self._format(self._place(unit)).read_in_order
        assert cut is not None

        def start(decoder: Decoder) -> Iterator[Chunk]:
            def read(spans: Sequence[tuple[int, int]]) -> list[bytes]:
                return systems.read(shard, spans, decoder.patient, verify=True)

            return cut(ShardFile(shard, read), wanted)

        return DECODERS.read((self._key, unit), number, patient, start)

    def _completed(self, unit: int, block: Any) -> Any:
        """Return a block as an Arrow table with the columns and types of the other shards."""
        table = to_arrow(block) if isinstance(block, Mapping) else block
        if not table.num_columns and self.rows[unit] != UNKNOWN:
            table = without_columns(self.rows[unit])
        if self._path_types:
            table = schemas.with_path_columns(table, self.shard(unit), self._path_types)
        return table if self._schema is None else schemas.promoted(table, self._schema)

    def _list(self) -> Iterator[dict[str, Any]]:
        """Yield chunks of a Table that has a row for each shard."""
        rows, total = in_parallel(self._describe, self._shards), 0
        begin = 0  # Only the first shard adds its own start to `starts`, and each adds its ends.
        while some := list(islice(rows, _CHUNK)):
            for row in some:
                starts = total + offsets_of(row["rows"])
                row["starts"], total, begin = starts[begin:], int(starts[-1]), 1
            yield {name: _joined([row[name] for row in some]) for name in some[0]}

    def _describe(self, shard: Shard, patient: bool) -> dict[str, Any]:
        file = self._file(shard, patient, verify=False)
        found = format_of(file)
        listing = found.list_blocks(file, self._wanted)
        blocks, schema = listing.blocks, listing.schema
        if schema is None and listing.types:
            schema = schema_of(listing.types)
        counted = list(blocks[0].items) if blocks else []
        return {
            "format": found.name,
            "footer": listing.footer,
            "types": _types_text(listing.types),
            "schema": _schema_bytes(schema),
            "counted": json.dumps(counted),
            "items": np.array([b.items[name] for name in counted for b in blocks], np.int64),
            "numbers": np.array([block.number for block in blocks], np.int32),
            "rows": np.array([block.rows for block in blocks], np.int64),
            "sizes": np.array([block.size for block in blocks], np.int64),
            "stored": np.array([block.stored or block.size for block in blocks], np.int64),
            "is_sequential": np.full(len(blocks), listing.is_sequential),
            "may_have_nulls": np.array([block.may_have_nulls for block in blocks], bool),
        }

    def _summarise(self) -> Iterator[dict[str, Any]]:
        """Yield the one row of a Table that describes all shards together."""
        listed, wanted = self._listed, self._wanted
        firsts: dict[tuple[str, bytes], Shard] = {}
        for place in np.flatnonzero(np.diff(self._firsts)).tolist():
            described = listed["types"].row(place), listed["schema"].row(place)
            firsts.setdefault(described, self._shards[place])
        if not firsts:
            raise DataError(f"The shard {self._shards[0]} has no rows, and neither has any other.")
        known: list[Any] = [(s, _types(text), _schema(data)) for (text, data), s in firsts.items()]
        tables = [pa.Table.from_batches([], schema) for *_, schema in known if schema is not None]
        present = dict(leaf for table in tables for leaf in schemas.leaves(table.schema))
        from_paths = schemas.path_types(self._shards, wanted)
        from_paths = {name: kind for name, kind in from_paths.items() if name not in present}
        for name in wanted if wanted and len(tables) == len(known) else ():
            if not schemas.choose([*present, *from_paths], [name]):
                raise _no_column(known[0][0], name, [*present, *from_paths])
        types, conflicts = None, dict[str, str]()
        if all(own is not None for _, own, _ in known):
            types, conflicts = schemas.common_types(known)
            types |= dict.fromkeys(self._with_nulls(), VALUES)
        digest = xxh3_128(json.dumps(wanted if types is None else sorted(types)).encode())
        for place in range(len(self._shards)):
            digest.update(listed["footer"].row(place))
        common = schemas.common_schema([schemas.project(table, wanted).schema for table in tables])
        yield {
            "digest": [digest.hexdigest()],
            "conflicts": [json.dumps(conflicts)],
            "types": [_types_text(None if types is None else types | from_paths)],
            "path_types": [_types_text(from_paths)],
            "schema": [_schema_bytes(common)],
        }

    def _with_nulls(self) -> list[str]:
        """Name the columns that no tensor can hold, because of nulls that the metadata hides.

        Only a small corpus is read for that. In another, such a null is an error at its row.
        """
        names: list[str] = []
        if len(self.stored) <= _FEW_UNITS and self.stored.sum() <= _FEW_BYTES:
            for unit in np.flatnonzero(self._listed["may_have_nulls"].flat).tolist():
                with suppress(DataError):  # Damage is reported to the batch that needs the block.
                    types = types_of(to_columns(self._block(unit, True), None, str))
                    names += [name for name, kind in types.items() if kind == VALUES]
        return names


def _columns(table: Table) -> Mapping[str, Any]:
    return storage(table).columns


def _joined(rows: list[Any]) -> Any:
    if not isinstance(rows[0], np.ndarray):
        return rows
    return Ragged(np.concatenate(rows), offsets_of(list(map(len, rows))))


def _no_column(shard: Shard, name: str, present: Iterable[str]) -> DataError:
    return DataError(f"The shard {shard} has no column {name!r}. {suggest(name, list(present))}")


def _types_text(types: Types | None) -> str:
    return json.dumps(types and {name: astuple(kind) for name, kind in types.items()})


def _types(text: str) -> Types | None:
    if (described := json.loads(text)) is None:
        return None
    return {n: StoredType(kind, dtype, tuple(s)) for n, (kind, dtype, s) in described.items()}


def _schema_bytes(schema: Any) -> bytes:
    return b"" if schema is None else schema.remove_metadata().serialize().to_pybytes()


def _schema(content: bytes) -> Any:
    return pa.ipc.read_schema(pa.py_buffer(content)) if content else None
