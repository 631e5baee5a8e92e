"""How a corpus's units are cut into blocks, and reading those as they are stored."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa

from feedline.data.corpus.shards.blocks import ARROW, PATIENCE, BlockCache, Held
from feedline.data.corpus.shards.catalog import Catalog
from feedline.data.corpus.shards.folder import CacheFolder
from feedline.data.corpus.shards.formats.streams import BLOCK_BYTES
from feedline.data.corpus.shards.ledger import Ledger
from feedline.data.corpus.steps.base import ORIGIN
from feedline.data.order.counter import derive_seed
from feedline.data.order.mixing import CorpusSize
from feedline.data.order.permutation import Rows
from feedline.data.order.streams import spread
from feedline.errors import FeedlineError

_LONGEST_GAP = 256
"""A decoder that passes up to so many blocks stores them, since their readers will come soon."""
_STRETCH = 1 << 15


class StoredUnits:
    """The `chosen` units of a catalog, or all of them.

    With `is_cut`, a large unit is cut into several blocks, so that the first is soon processed.
    Block `number` of the catalog's `unit` is known as `number * units + unit`, so the parts of a
    split share their blocks.
    """

    def __init__(
        self, catalog: Catalog, folder: CacheFolder, key: int, chosen: Rows | None, is_cut: bool
    ) -> None:
        self.catalog, self._chosen, self._is_cut = catalog, chosen, is_cut
        self._all = len(catalog.rows)
        self.cache = _StoredBlocks(catalog, folder, derive_seed(key, "stored"))
        """The blocks as the files have them, before any is cut."""
        self.is_past_end, self.note_end = self.cache.is_past_end, self.cache.note_end

    def __len__(self) -> int:
        return self._all if self._chosen is None else len(self._chosen)

    def stored(self, units: Rows) -> Rows:
        return np.maximum(self.catalog.stored[self._in_catalog(units)], 1)

    def length(self, unit: int) -> tuple[int, bool]:
        unit = self.block(unit, 0)
        return int(self._lengths(unit)), not self.catalog.is_sequential[unit]

    def block(self, unit: int, number: int) -> int:
        return number * self._all + int(self._in_catalog(unit))

    @cached_property
    def size(self) -> CorpusSize:
        totals = np.zeros(3, np.int64)
        for units in self.stretches():
            arrays = self._lengths(units), self.catalog.stored[units], self.catalog.sizes[units]
            totals += [array.sum() for array in arrays]
        return CorpusSize(*totals.tolist())

    def sizes(self, blocks: Rows) -> Rows:
        """Estimate the blocks' decoded bytes."""
        units = blocks % self._all
        sizes: Rows = self.catalog.sizes[units] // self._lengths(units)
        return sizes

    def stretches(self) -> Iterator[Rows]:
        """Yield the units by their numbers in the catalog, a few thousand neighbours at a time."""
        edges = np.append(np.arange(0, self._all, _STRETCH), self._all)
        edges = edges if self._chosen is None else self._chosen.searchsorted(edges)
        for start, stop in pairwise(np.unique(edges).tolist()):
            yield self._in_catalog(np.arange(start, stop))

    def blocks_of(self, units: Rows) -> tuple[Rows, Rows, Rows]:
        """Return the blocks of counted units, their rows, and each unit's number of blocks."""
        lengths = self._lengths(units)
        numbers = spread(np.zeros_like(lengths), lengths)
        units, rows, pieces = (
            a.repeat(lengths) for a in (units, self.catalog.rows[units], lengths)
        )
        counts = (numbers + 1) * rows // pieces - numbers * rows // pieces
        return numbers * self._all + units, counts, lengths

    def table(self, block: int, patient: bool) -> pa.Table | None:
        """Return a block's rows with their `ORIGIN`, or None if it is past the end of its unit."""
        number, unit = divmod(block, self._all)
        if self.catalog.is_sequential[unit]:
            return self.cache.get(block, patient)
        table, pieces = self.cache.get(unit, patient), int(self._lengths(unit))
        return table[number * len(table) // pieces : (number + 1) * len(table) // pieces]

    def where(self, block: int, origin: int) -> str:
        return self.catalog.where(*self.stored_block(block), origin)

    def stored_block(self, block: int) -> tuple[int, int]:
        """Return the catalog's unit and the block of it in which a block's `ORIGIN` counts."""
        number, unit = divmod(block, self._all)
        return unit, number if self.catalog.is_sequential[unit] else 0

    def _lengths(self, units: Rows | int) -> Rows:
        """Return the number of blocks in some of the catalog's units, or else an estimate."""
        catalog = self.catalog
        by_size = np.maximum(catalog.sizes[units] // BLOCK_BYTES, 1)
        cut = np.minimum(by_size, np.maximum(catalog.rows[units], 1)) if self._is_cut else 1
        return np.where(catalog.is_sequential[units], by_size, cut)

    def _in_catalog(self, units: "Rows | int") -> Rows:
        return np.asarray(units) if self._chosen is None else self._chosen[units]


class _StoredBlocks(BlockCache):
    """A cache that makes the blocks of a sequential file in turn, since no decoder goes back."""

    def __init__(self, catalog: Catalog, folder: CacheFolder, key: int) -> None:
        super().__init__(folder, key, self._decode, ARROW, is_thread_safe=True)
        self._catalog, self._units = catalog, len(catalog.rows)
        self._ends = Ledger(derive_seed(key, "ends"))
        self._positions: dict[int, int] = {}

    def is_past_end(self, block: int) -> bool:
        number, unit = divmod(block, self._units)
        if not self._catalog.is_sequential[unit]:
            return False
        return (end := self._ends.get(unit)) is not None and number >= end

    def note_end(self, block: int) -> None:
        """Remember that the block lies past the end of its unit."""
        if not self.is_past_end(block):
            self._ends.put(block % self._units, block // self._units)

    def store(self, block: int, patient: bool = False) -> None:
        with self._in_turn(block, patient):
            super().store(block, patient)

    def _obtain(self, block: int, patient: bool) -> Held:
        with self._in_turn(block, patient):
            return super()._obtain(block, patient)

    @contextmanager
    def _in_turn(self, block: int, patient: bool) -> Iterator[None]:
        number, unit = divmod(block, self._units)
        if not self._catalog.is_sequential[unit]:
            yield
            return
        with self.folder.claim((self.key, unit), PATIENCE):
            position, crowd = self._positions.get(unit, 0), self._catalog.crowd(unit)
            position = position if position <= number else 0
            for passed in range(position, number) if number - position <= _LONGEST_GAP else ():
                super().store(passed * self._units + unit, patient)
            yield
            if crowd and self._positions.get(unit) == number + 1:
                self._read_ahead(unit, number, crowd)

    def _read_ahead(self, unit: int, number: int, crowd: int) -> None:
        """Store as many blocks as a new decoder has just passed, within the file's share of room.

        A file that keeps losing its decoder is thus inflated a few times, and not for each block.
        """
        count = min(number, self.folder.room() // (4 * crowd * BLOCK_BYTES), _LONGEST_GAP)
        with suppress(FeedlineError):  # The read that needs the block raises the error.
            for later in range(number + 1, number + 1 + count):
                super().store(later * self._units + unit)

    def _decode(self, block: int, patient: bool) -> pa.Table | None:
        number, unit = divmod(block, self._units)
        if self.is_past_end(block) or (table := self._catalog.arrow(unit, number, patient)) is None:
            self.note_end(block)
            return None
        if self._catalog.is_sequential[unit]:
            self._positions[unit] = number + 1
        origins = np.arange(len(table), dtype=np.int64)
        # `pa.array` would import pandas, and an import in a thread can hang a forked worker.
        column = pa.Array.from_buffers(pa.int64(), len(table), [None, pa.py_buffer(origins)])
        return pa.Table.from_arrays([*table.columns, column], [*table.column_names, ORIGIN])
