"""What a shard's footer tells, whatever its format."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from feedline.data.corpus.base import Types
from feedline.data.corpus.shards.files import Shard
from feedline.errors import DataError, suggest

Read: TypeAlias = Callable[[Sequence[tuple[int, int]]], list[bytes]]
"""A function that returns a shard's bytes from each start to each stop."""

UNKNOWN = -1


@dataclass(frozen=True)
class RowGroup:
    """Rows that are fetched together, and their `number` in the file.

    `size` estimates their decoded bytes. `items` has the number of values in each ragged column,
    or `UNKNOWN`.
    """

    number: int
    rows: int
    size: int
    items: dict[str, int]


@dataclass(frozen=True)
class Footer:
    """The chosen columns, and the row groups that have rows. `content` is needed to read one."""

    content: bytes
    types: Types
    groups: list[RowGroup]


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
