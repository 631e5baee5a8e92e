"""The reader of each format delivers these chunks."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol, TypeAlias

import numpy as np
import polars as pl
from numpy.typing import NDArray

from feedline.tabular.encoding.rules import Rules

CHUNK_BYTES = 16 << 20

Likely: TypeAlias = Callable[[str], Mapping[str, pl.DataType]]
"""This maps a separator to the columns that may come as numbers, if all cells are plainly so.

Parsing text straight into numbers takes half the time. A column that maps to `pl.String` is wanted
verbatim, with its line breaks as the file spells them.
"""


def chunk_bytes(columns: int, rules: Rules) -> int:
    """Each column of each chunk has a fixed cost, so a wide table's chunks grow with its width."""
    return CHUNK_BYTES * (min(-(-columns // 2048), 16) if rules.widens_chunks else 1)


class Omission(str):
    """A notice of this type says that rows or columns were left out. `fl.encode` warns of it."""


@dataclass(frozen=True)
class SourceLocation:
    """Where a chunk's rows are in the user's file."""

    origin: str
    unit: Literal["line", "row"]
    numbers: range | NDArray[np.int64]
    separator: str = ""
    """Delimited files that differ in their separator may differ in their decimal mark too."""

    def of(self, row: int) -> str:
        return f"{self.origin}, {self.unit} {self.numbers[row]}"


class SourceLocations:
    """Where the rows of several chunks are. Rows are counted through all of them."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.separators: list[str] = []
        self.rows = 0
        self._locations: list[SourceLocation] = []

    def append(self, location: SourceLocation) -> None:
        self.starts.append(self.rows)
        self.separators.append(location.separator)
        self._locations.append(location)
        self.rows += len(location.numbers)

    def origins(self) -> list[str]:
        """Return the name of each chunk's file."""
        return [location.origin for location in self._locations]

    def locate(self, row: int) -> tuple[int, int, str]:
        """Return the row's chunk, its place in that, and its location in the user's file."""
        index = bisect_right(self.starts, row) - 1
        row -= self.starts[index]
        return index, row, self._locations[index].of(row)


@dataclass(frozen=True)
class Chunk:
    """A chunk holds rows with the cells as the file has them: text, or the format's own types."""

    frame: pl.DataFrame
    location: SourceLocation
    done: float
    """This share of the input has been read, these rows included."""
    empty: pl.Series | None = None
    """This marks the rows that have a cell for each column, all blank, if there may be any."""

    def with_empty_rows_marked(self) -> "Chunk":
        if not is_blank(self.frame.to_series()).any():
            return self
        return replace(
            self, empty=pl.select(pl.all_horizontal(map(is_blank, self.frame))).to_series()
        )

    def slices(self, most: int | None) -> Iterator["Chunk"]:
        """Yield the rows in chunks of at most this many."""
        size = most or len(self.frame) or 1
        for start in range(0, len(self.frame), size):
            location = replace(self.location, numbers=self.location.numbers[start : start + size])
            yield Chunk(self.frame.slice(start, size), location, self.done)

    def only(self, kept: pl.Series) -> "Chunk":
        numbers = np.asarray(self.location.numbers, np.int64)[kept.to_numpy()]
        return Chunk(self.frame.filter(kept), replace(self.location, numbers=numbers), self.done)


class Part(Protocol):
    """A part is one open file or data frame."""

    @property
    def columns(self) -> Sequence[str]: ...

    @property
    def notices(self) -> Sequence[str]:
        """The notices say how the part was read. They are complete once the chunks are."""

    def chunks(self, columns: Sequence[str], likely: Likely) -> Iterator[Chunk]:
        """Yield the rows from the start, with these columns."""


class Derived(Protocol):
    """A derived column is not stored in the source, but made from the columns that it `needs`."""

    needs: list[str]
    chunk_rows: int

    def __call__(self, chunk: Chunk) -> pl.Series: ...


def is_blank(cells: pl.Series) -> pl.Series:
    if cells.dtype != pl.String:
        return cells.is_null()
    return (cells.str.strip_chars().str.len_bytes() == 0).fill_null(True)
