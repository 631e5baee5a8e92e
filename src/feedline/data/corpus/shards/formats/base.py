"""What a file format must do: recognise a file, list its blocks of rows, and read one block."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from feedline.data.corpus.base import Columns, Types
from feedline.data.corpus.shards.files import Shard
from feedline.errors import DataError, suggest

UNKNOWN = -1

_HEAD = 64
_SHORTEST_TAIL, _LONGEST_TAIL = 1 << 11, 1 << 16


@dataclass(frozen=True)
class ShardFile:
    """A shard and its bytes. `read` takes ranges, each a start and a stop, and fetches them."""

    shard: Shard
    read: Callable[[Sequence[tuple[int, int]]], list[bytes]]

    @cached_property
    def head(self) -> bytes:
        return self.read([(0, min(_HEAD, self.shard.size))])[0]

    @cached_property
    def tail(self) -> bytes:
        """The file's last bytes. They are often enough to hold a whole footer, and little else."""
        size = self.shard.size
        length = min(max(size // 64, _SHORTEST_TAIL), _LONGEST_TAIL, size)
        return self.read([(size - length, size)])[0]


@dataclass(frozen=True)
class Block:
    """Rows that are fetched together, such as a Parquet row group, and their `number` in the file.

    `size` estimates their decoded bytes. `items` has the number of values in each ragged column,
    or `UNKNOWN`.
    """

    number: int
    rows: int
    size: int
    items: dict[str, int]


@dataclass(frozen=True)
class Listing:
    """The types of a shard's chosen columns, and its blocks that have rows.

    `footer` is what the format needs to read a block later. It also identifies the shard in a
    loader's state, so it must be the same for any copy of the file, and differ for other content.
    """

    footer: bytes
    types: Types
    blocks: list[Block]


@dataclass(frozen=True)
class ShardFormat:
    """One file format. Its functions run in threads and in forked workers, so they import nothing.

    `suffixes` select the files in a folder, and `accepts(file)` recognises one.
    `list_blocks(file, wanted)` describes the wanted columns, or all for None. The shuffle depends
    on the blocks, so a released format must always cut a file in the same way.
    `read_block(file, footer, number, names)` decodes the named columns of one block.
    """

    name: str
    suffixes: tuple[str, ...]
    accepts: Callable[[ShardFile], bool]
    list_blocks: Callable[[ShardFile, Sequence[str] | None], Listing]
    read_block: Callable[[ShardFile, bytes, int, list[str]], Columns]


def choose(shard: Shard, present: Iterable[str], wanted: Sequence[str] | None) -> list[str]:
    """Return the wanted columns. The name of a struct stands for all its fields."""
    names = list(present)
    if wanted is None:
        return names
    chosen: list[str] = []
    for name in wanted:
        found = [name] if name in names else [n for n in names if n.startswith(f"{name}.")]
        if not found:
            raise DataError(f"The shard {shard} has no column {name!r}. {suggest(name, names)}")
        chosen += found
    return list(dict.fromkeys(chosen))


def damaged(shard: Shard, reason: object) -> DataError:
    return DataError(
        f"The shard {shard} is truncated or damaged: {str(reason).strip().rstrip('.')}. "
        "Write it again, or leave it out."
    )
