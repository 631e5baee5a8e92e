"""How much of a corpus a shuffle mixes at a time. The defaults decide the order, so they stay."""

import re
from collections.abc import Iterator
from typing import NamedTuple, Self

LANES = 16

_WINDOW_BYTES = 1 << 28
"""The stored bytes of all lanes' windows. Their decoded bytes are at most four times as many."""
_OPENING_BYTES = 1 << 24
"""The decoded bytes of all lanes' first windows, where blocks must be processed or counted."""
_LEAST_WINDOW = 4
_MOST_BLOCKS = 1024
"""With more blocks in all windows, nearly every row of a batch would come from another file."""
_FEW_BLOCKS = 128
"""With fewer blocks, the lanes of one rank would hold too few to mix them well."""

_NAME = re.compile(r"shuffle\(lanes=([1-9]\d*), window=([1-9]\d*), first=([1-9]\d*)\)")


class CorpusSize(NamedTuple):
    """A corpus's number of blocks, and all their stored and decoded bytes."""

    blocks: int
    stored: int
    decoded: int


class Mixing(NamedTuple):
    """Each of `lanes` mixes `first` blocks, and then twice as many each time, up to `window`."""

    lanes: int
    window: int
    first: int

    @classmethod
    def choose(
        cls,
        size: CorpusSize,
        lanes: int | None,
        window: int | None,
        *,
        is_gradual: bool,
        sources: int = 1,
        most_lanes: int | None = None,
    ) -> Self:
        """Fill in what the user left out. The corpus is one of `sources` that share the bytes.

        >>> Mixing.choose(CorpusSize(4096, 1 << 32, 1 << 32), None, None, is_gradual=True)
        Mixing(lanes=16, window=16, first=1)
        >>> Mixing.choose(CorpusSize(10, 1 << 20, 1 << 20), None, None, is_gradual=True).lanes
        1
        """
        stored, decoded = (max(total // size.blocks, 1) * sources for total in size[1:])
        mixed = min(_WINDOW_BYTES // stored, 4 * _WINDOW_BYTES // decoded, _MOST_BLOCKS // sources)
        opening = _OPENING_BYTES // decoded if is_gradual else mixed
        if lanes is None:
            is_small = size.blocks < _FEW_BLOCKS and size.blocks <= min(opening, mixed)
            lanes = 1 if is_small or window is not None else LANES
        lanes = min(lanes, most_lanes or lanes)
        window = window or max(mixed // lanes, _LEAST_WINDOW)
        return cls(lanes, window, min(max(opening // lanes, 1), window) if is_gradual else window)

    @classmethod
    def named(cls, name: str) -> Self | None:
        """Return the mixing that has this `name`, if there is one."""
        return cls(*map(int, found.groups())) if (found := _NAME.fullmatch(name)) else None

    @property
    def name(self) -> str:
        return f"shuffle(lanes={self.lanes}, window={self.window}, first={self.first})"

    def size(self, number: int) -> int:
        """Return the number of blocks in a lane's window of this `number`."""
        return min(self.first << min(number, self.window.bit_length()), self.window)

    def opening(self) -> Iterator[int]:
        """Yield the sizes of the windows that are not full yet."""
        sizes = map(self.size, range(self.window.bit_length()))
        return (size for size in sizes if size < self.window)
