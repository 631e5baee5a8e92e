"""Thousands of like columns, held as a few arrays so that they are written and opened together."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count

from feedline.data.order.permutation import Rows
from feedline.data.table.columns import Array, Column, Dense


@dataclass(frozen=True, eq=False)
class Block:
    """Columns of single numbers with one dtype. `values[i]` is the column `names[i]`."""

    names: Sequence[str]
    values: Array


@dataclass(frozen=True, eq=False)
class BlockedColumns(Mapping[str, Column]):
    """Named columns, of which all but the `others` are in blocks. `names` gives their order.

    A block's column becomes an object of its own only when it is asked for.

    >>> import numpy as np
    >>> block = Block(["a", "c"], np.array([[1, 2], [3, 4]]))
    >>> columns = BlockedColumns(["a", "b", "c"], [block], {"b": Dense(np.zeros(2))})
    >>> list(columns), columns["c"].values.tolist()
    (['a', 'b', 'c'], [3, 4])
    """

    names: Sequence[str]
    blocks: Sequence[Block]
    others: Mapping[str, Column]

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __contains__(self, name: object) -> bool:
        return name in self.others or name in self._positions

    def __getitem__(self, name: str) -> Column:
        if name not in self._made:
            row = self._positions[name]
            for block in self.blocks:
                if row < len(block.names):
                    self._made[name] = Dense(block.values[row])
                    break
                row -= len(block.names)
        return self._made[name]

    def take(self, rows: Rows) -> "BlockedColumns":
        """Copy the rows of every column."""
        blocks = [Block(block.names, block.values.take(rows, axis=1)) for block in self.blocks]
        others = {name: column.take(rows) for name, column in self.others.items()}
        return BlockedColumns(self.names, blocks, others)

    @cached_property
    def _made(self) -> dict[str, Column]:
        return dict(self.others)

    @cached_property
    def _positions(self) -> dict[str, int]:
        """The columns are counted through all blocks."""
        return dict(zip(chain.from_iterable(block.names for block in self.blocks), count()))
