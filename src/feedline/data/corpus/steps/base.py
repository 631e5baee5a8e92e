"""What a step must do: name itself, and turn the rows of one block into new rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa

from feedline.common.reads import Stamp
from feedline.data.order.permutation import Rows

ORIGIN = "__origin__"
"""This column of int64 passes through all steps, and the user's code never sees it.

It has the number, within the stored block, of the first stored row that each row was made from.
"""


@dataclass
class BlockContext:
    """The block that a step is given.

    `key` is the same on all machines, and differs from that of the corpus's other blocks. `where`
    names the file and the row of a value of `ORIGIN`, and may be slow. A step adds to `skipped`
    the origin of each row that it leaves out because of an error.
    """

    key: int
    where: Callable[[int], str]
    skipped: list[int] = field(default_factory=list)


class BlockStep(ABC):
    """A step runs in the main thread of a process, which may be a forked one."""

    is_costly = True
    """Whether its output is worth keeping when further steps follow."""
    keeps_columns = False
    """Whether it only leaves rows out."""
    keeps_origins = True
    """Whether each new row is made from just the one row whose `ORIGIN` it has."""

    @abstractmethod
    def identity(self) -> str:
        """Return a digest of all that decides the output, for a cache. Each pass asks again."""

    @abstractmethod
    def describe(self) -> str:
        """Return what a loader's state holds of the step. It is equal on all machines."""

    @abstractmethod
    def apply(self, rows: pa.Table, block: BlockContext) -> pa.Table:
        """Return the new rows with their `ORIGIN`. `rows` has at least one, the result any."""

    def inputs(self, rows: pa.Table, block: BlockContext) -> Sequence[Sequence[int]]:
        """Return the `ORIGIN` of all the rows that go into each row that `apply` gives."""
        return [[origin] for origin in self.apply(rows, block)[ORIGIN].to_pylist()]

    def files(self) -> Mapping[str, Stamp]:
        """Return the files whose stamps are part of the last `identity`."""
        return {}

    def identity_without_files(self) -> str:
        return self.identity()

    def forget(self) -> None:  # noqa: B027
        """Have the next `identity` look at those files again."""

    def stands_for(self) -> object:
        """Return the objects that a sweep compares when it resumes, and sends to its workers."""
        return self.identity()

    def count(self, rows: Rows, keys: Rows) -> Rows | None:
        """Return the number of output rows of blocks with these `rows`, if no data decides it."""
        return None
