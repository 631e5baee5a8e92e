"""The way from a stored block through a corpus's steps, with a cache after each costly one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from feedline.common import stages
from feedline.data.corpus.base import Columns, Types, no_rows
from feedline.data.corpus.shards.blocks import ARROW, COLUMNS, BlockCache
from feedline.data.corpus.shards.catalog import Catalog
from feedline.data.corpus.shards.folder import CacheFolder, padded_size
from feedline.data.corpus.shards.inputs import noting_inputs, shared_identity
from feedline.data.corpus.shards.ledger import Ledger
from feedline.data.corpus.shards.units import StoredUnits
from feedline.data.corpus.steps.base import ORIGIN, BlockContext, BlockStep
from feedline.data.corpus.steps.purity import is_transient
from feedline.data.corpus.values import common_types, to_all_columns, to_columns
from feedline.data.order.counter import derive_seed
from feedline.data.order.permutation import Rows
from feedline.data.table.columns import offsets_of
from feedline.errors import ArgumentError, DataError, suggest

_SAMPLED, _SAMPLED_WITH_STEPS = 8, 4
"""So many blocks decide the types where the files do not. Every machine reads them."""


class Output(NamedTuple):
    """What a pipeline's blocks are: Arrow tables, or else all columns or those of some `names`."""

    is_arrow: bool = False
    names: tuple[str, ...] | None = None


class Layout(NamedTuple):
    """The `i`th block has the rows from `starts[i]` to `starts[i + 1]`.

    It is the block `blocks[i]`, or else `i`. The units, of which some may be cut into several
    blocks, begin at the rows `unit_starts`.
    """

    starts: Rows
    blocks: Rows | None = None
    unit_starts: Rows | None = None

    def named(self, places: Rows) -> Rows:
        return places if self.blocks is None else self.blocks[places]


class Pipeline:
    """The blocks of the `chosen` units after some `steps`, as they are when this is made.

    `key` covers the stored blocks on this machine. `shared(name, pieces)` joins an array that the
    machine's processes need to make only once.
    """

    def __init__(
        self,
        catalog: Catalog,
        folder: CacheFolder,
        key: int,
        chosen: Rows | None,
        steps: Sequence[BlockStep],
        output: Output,
        shared: Callable[[str, Callable[[], Iterable[Rows]]], Rows],
    ) -> None:
        self.steps, self._output, self._shared = steps, output, shared
        self._catalog, self._folder, self._chosen = catalog, folder, chosen
        self.units = StoredUnits(catalog, folder, key, chosen, is_cut=bool(steps))
        self.is_direct = catalog.is_counted and not steps and not output.is_arrow
        """Whether a block is just a unit's decoded columns."""
        self.identities = tuple(step.identity() for step in steps)
        self._keys = [derive_seed(key, *self.identities[:n]) for n in range(len(steps) + 1)]
        self._caches = {
            n: BlockCache(folder, self._keys[n], partial(self._apply, n), ARROW, False, 1)
            for n, step in enumerate(steps, 1)
            if step.is_costly and not (output.is_arrow and n == len(steps))
        }

    @cached_property
    def shared_key(self) -> int:
        """A key for the output, which is the same on all machines."""
        return derive_seed(self._catalog.digest, *map(shared_identity, self.steps))

    @cached_property
    def layout(self) -> Layout | None:
        """The blocks' rows, if the files' metadata give them."""
        if not is_counted(self._catalog, self.steps):
            return None
        if self._chosen is None and not self.steps:
            return Layout(self._catalog.starts)
        shared, listed = self._shared, self._list_blocks
        starts = shared("starts", lambda: running_offsets(rows for _, rows, _ in listed()))
        if not self.steps:
            return Layout(starts, self._chosen)
        blocks = shared("blocks", lambda: (blocks for blocks, _, _ in listed()))
        return Layout(
            starts, blocks, shared("units", lambda: running_offsets(u for *_, u in listed()))
        )

    def _list_blocks(self) -> Iterator[tuple[Rows, Rows, Rows]]:
        """Yield stretches of the blocks, with their rows and those of their units."""
        for blocks, stored, lengths in map(self.units.blocks_of, self.units.stretches()):
            rows = stored
            for step in self.steps:
                rows = np.asarray(step.count(rows, blocks))
            yield blocks, rows, np.diff(offsets_of(rows)[offsets_of(lengths)])

    @cached_property
    def types(self) -> Types:
        """The output's types. Where the files do not tell them, a sample of the rows decides."""
        names, stored = self._output.names, self._catalog.types
        if stored is not None and all(step.keeps_columns for step in self.steps):
            wanted = stored if names is None else names
            return {name: stored[self._present(name, stored)] for name in wanted}
        first, table = self._first_rows()
        later = self._sample(first) if stored is None and names is None else []
        types = common_types([self._wanted(each) for each in (table, *later)])
        return {name: types[self._present(name, types, table)] for name in names or types}

    @cached_property
    def cache(self) -> BlockCache:
        """The cache of the output."""
        folder, key, is_safe = self._folder, self._keys[-1], not self.steps
        if self._output.is_arrow:
            last = partial(self._apply, len(self.steps))
            return BlockCache(folder, key, last, ARROW, False) if self.steps else self.units.cache
        fetch = partial(self._catalog.fetch, names=self._output.names)
        make = fetch if self.is_direct else self._columns
        key = derive_seed(key, str(self.types))
        return BlockCache(folder, key, make, COLUMNS, is_safe)

    def table(self, block: int, patient: bool = True, level: int | None = None) -> pa.Table | None:
        """Return a block after the first `level` steps, or after all. None is past a unit's end."""
        level = len(self.steps) if level is None else level
        if not level:
            return self.units.table(block, patient)
        if self._output.is_arrow and level == len(self.steps):
            return self.cache.get(block, patient)
        if level in self._caches:
            return self._caches[level].get(block, patient)
        return self._apply(level, block, patient)

    def fetch_input(self, block: int) -> bool:
        """Store what the steps need for a block, in any thread. Return whether the block exists."""
        is_there = any(cache.has(block) for cache in self._caches.values())
        return is_there or self.units.table(block, False) is not None

    def sizes(self, blocks: Rows) -> Rows:
        """Estimate the sizes of the blocks' files."""
        names = () if self._output.is_arrow else self.types
        sizes: Rows = padded_size(self.units.sizes(blocks), names)
        return sizes

    def where(self, block: int, row: int) -> str:
        """Name the stored row that a row of the output was made from."""
        if not self.is_direct and (table := self.table(block)) is not None:
            row = table[ORIGIN][row].as_py()
        return self.units.where(block, row)

    def ledger(self, *name: str | int) -> Ledger:
        """Return a ledger for numbers that follow from the output."""
        return Ledger(derive_seed(self._keys[-1], *name))

    def skipped(self) -> dict[int, int]:
        """Return the rows that each step has left out on this machine, by the step's key."""
        return {key: Ledger(derive_seed(key, "skipped")).total() for key in self._keys[1:]}

    def _apply(self, level: int, block: int, patient: bool) -> pa.Table | None:
        if (table := self.table(block, patient, level - 1)) is None or not len(table):
            return table
        step, context = self.steps[level - 1], BlockContext(block, partial(self.units.where, block))
        if step.identity() != self.identities[level - 1]:
            raise DataError(
                f"Something that the corpus's step {step.describe()} uses has changed during a "
                "pass, so its rows would be a mixture of old and new. Change it between passes, "
                "or run the function in map(..., cache=False)."
            )
        with noting_inputs(step), stages.stage(stages.STEPS):
            table = step.apply(table, context)
        if context.skipped:
            Ledger(derive_seed(self._keys[level], "skipped")).put(block, len(context.skipped))
        return table

    def _first_rows(self) -> tuple[int, pa.Table]:
        """Return the first block that has rows, after the number of its unit."""
        for unit in range(len(self.units)):
            length, is_exact = self.units.length(unit)
            for number in range(length if is_exact else 1 << 62):
                if (table := self.table(self.units.block(unit, number))) is None:
                    break
                if len(table):
                    return unit, table
        raise no_rows_left(self.steps)

    def _sample(self, first: int) -> Iterator[pa.Table]:
        """Yield the first blocks of a few later units, which are spread evenly up to the last."""
        count = _SAMPLED_WITH_STEPS if self.steps else _SAMPLED
        units = np.linspace(first, len(self.units) - 1, count).round().astype(np.int64)
        for unit in np.unique(units)[1:].tolist():
            try:
                if table := self.table(self.units.block(unit, 0)):
                    yield table
            except DataError as error:  # A bad row is reported by the batch that needs it.
                if is_transient(error):
                    raise

    def _columns(self, block: int, patient: bool) -> Columns | None:
        if (table := self.table(block, patient)) is None:
            return None
        if not len(table):
            return no_rows(self.types)

        def where(row: int) -> str:
            return self.units.where(block, table[ORIGIN][row].as_py())

        convert = to_all_columns if self._output.names is None else to_columns
        return convert(self._wanted(table), self.types, where)

    def _wanted(self, table: pa.Table) -> pa.Table:
        names = self._output.names
        kept = [
            own
            for own in table.column_names
            if own != ORIGIN and (not names or any(f"{n}.".startswith(f"{own}.") for n in names))
        ]
        return table.select(kept)

    def _present(self, name: str, types: Types, table: Any = None) -> str:
        if name not in types:
            names = [*types, *(table.column_names[:-1] if table is not None else ())]
            raise ArgumentError(f"The data has no column {name!r}. {suggest(name, names)}")
        return name


def is_counted(catalog: Catalog, steps: Sequence[BlockStep]) -> bool:
    """Tell whether the files' metadata give each block's rows after these steps."""
    none = np.empty(0, np.int64)
    return catalog.is_counted and all(step.count(none, none) is not None for step in steps)


def running_offsets(lengths: Iterable[Rows]) -> Iterator[Rows]:
    """Yield the pieces of `offsets_of` for lengths that come in pieces, of which none is empty."""
    yield (ends := np.zeros(1, np.int64))
    for piece in lengths:
        yield (ends := ends[-1] + piece.cumsum())


def no_rows_left(steps: Sequence[BlockStep]) -> DataError:
    if not steps:
        return DataError("The shards have no rows.")
    return DataError(
        f"No row of the shards is left after {', '.join(step.describe() for step in steps)}. "
        "Check the filters, and that a split's share is large enough."
    )
