"""What a file format must do: recognise a file, list its blocks of rows, and read one block."""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from feedline.data.corpus.base import Types
from feedline.data.corpus.shards.files import Shard
from feedline.errors import DataError

UNKNOWN = -1

_HEAD = _PADDING = 64
_SHORTEST_TAIL, _LONGEST_TAIL = 1 << 11, 1 << 16


@dataclass(frozen=True)
class ShardFile:
    """A shard and its bytes. `read` takes ranges, each a start and a stop, and fetches them.

    `beside` finds the file that has the same name with another suffix. `dtype` is the user's.
    """

    shard: Shard
    read: Callable[[Sequence[tuple[int, int]]], list[bytes]] = field(compare=False)
    beside: Callable[[str], "ShardFile | None"] = field(default=lambda _: None, compare=False)
    dtype: str | None = None

    @property
    def name(self) -> str:
        """The file's path in lower case, without the query of a URL."""
        path = self.shard.path
        return (path.partition("?")[0] if "://" in path else path).lower()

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

    `size` estimates their decoded bytes, and `stored` is what must be fetched, if that differs.
    `items` has the number of values in each ragged column. It and `rows` may be `UNKNOWN`.
    `may_have_nulls` tells that a column of integers may have nulls that the metadata does not show.
    """

    number: int
    rows: int
    size: int
    items: dict[str, int]
    stored: int = 0
    may_have_nulls: bool = False


@dataclass(frozen=True)
class Listing:
    """The types of a shard's chosen columns, and its blocks that may have rows.

    `footer` is what the format needs to read a block later. It also identifies the shard in a
    loader's state, so it must be the same for any copy of the file, and differ for other content.
    `types` is None unless the metadata tells them and all counts of rows. `schema` is the Arrow
    schema of all columns, if it is known. A file that `is_sequential` is listed as one block.
    """

    footer: bytes
    types: Types | None
    blocks: list[Block]
    schema: Any = None
    is_sequential: bool = False


class RowInFile(NamedTuple):
    """A row's number in its file, from 0. Where a row `is_line`, blank lines count too."""

    row: int
    is_line: bool = False

    def __str__(self) -> str:
        return f"line {self.row + 1}" if self.is_line else f"row {self.row}"


Locate = Callable[[int], RowInFile]
"""A function that finds a row of one block in the whole file."""


def rows_from(first: int) -> Locate:
    return lambda row: RowInFile(first + row)


class Chunk(NamedTuple):
    """A block of a file that is read in order. Passing over it costs less than decoding it.

    `decode` returns an Arrow table.
    """

    decode: Callable[[], Any]
    locate: Locate

    @classmethod
    def of_rows(cls, decode: Callable[[], Any], first: int) -> "Chunk":
        return cls(decode, rows_from(first))


@dataclass(frozen=True)
class ShardFormat:
    """One file format. Its functions run in threads and in forked workers, so they import nothing.

    `suffixes` select the files in a folder, and `accepts(file)` recognises one.
    `list_blocks(file, wanted)` describes the wanted columns, or all for None. The shuffle depends
    on the blocks, so a released format must always cut a file in the same way.
    `read_block(file, footer, number, wanted)` decodes one block, as an Arrow table or as columns,
    and `read_in_order(file, wanted)` yields the blocks of a sequential file. Where the types are
    not known, both may give further columns. `locator(file, number)` finds a block's rows,
    if the file counts them in another way than one after another.
    """

    name: str
    suffixes: tuple[str, ...]
    accepts: Callable[[ShardFile], bool]
    list_blocks: Callable[[ShardFile, Sequence[str] | None], Listing]
    read_block: Callable[[ShardFile, bytes, int, Sequence[str] | None], Any] | None
    read_in_order: Callable[[ShardFile, Sequence[str] | None], Iterator[Chunk]] | None = None
    locator: Callable[[ShardFile, int], Locate] | None = None


def read_joined(file: ShardFile, spans: Sequence[tuple[int, int]]) -> list[memoryview]:
    """Read each span, in few requests."""
    joined = join_spans(spans)
    starts = [start for start, _ in joined]
    contents = [memoryview(content) for content in file.read(joined)]
    places = [bisect_right(starts, start) - 1 for start, _ in spans]
    return [
        contents[place][start - starts[place] : stop - starts[place]]
        for place, (start, stop) in zip(places, spans, strict=True)
    ]


def join_spans(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join spans into one request where the gap between them is small beside the data."""
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(spans):
        if joined and start - joined[-1][1] <= max((stop - start) // 32, _PADDING):
            first, last = joined.pop()
            start, stop = first, max(last, stop)
        joined.append((start, stop))
    return joined


def damaged(shard: Shard, reason: object) -> DataError:
    return DataError(
        f"The shard {shard} is truncated or damaged: {str(reason).strip().rstrip('.')}. "
        "Write it again, or leave it out."
    )
