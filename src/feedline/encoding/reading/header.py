"""This module finds the row that names the columns, and checks those names."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from feedline.encoding.reading.chunk import Chunk, Omission, is_blank
from feedline.errors import DataError

MAX_COLUMNS = 100_000
_RENAME = "in the file, or list all names in data.read.names, with data.read.header_line"


def tidy_name(name: str) -> str:
    """Return a column's name without the differences that cannot be seen."""
    return unicodedata.normalize("NFC", name).lstrip("\ufeff").strip()


def usual_width(rows: Sequence[Sequence[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width))


def find_header(rows: Sequence[Sequence[str]], wanted: Collection[str]) -> tuple[int, int]:
    """Return the header among a table's first rows, and how many of the `wanted` names it has.

    It is the first row with most of those names that is not, like a title, mostly empty.
    """
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = sorted(filled)[len(filled) // 2]
    names = {tidy_name(name) for name in wanted}
    found = [len(names.intersection(map(tidy_name, row))) for row in rows]
    best = max(range(len(rows)), key=lambda i: (found[i], filled[i] > usual / 2, -i))
    return best, found[best]


def checked_names(names: Sequence[str], where: str) -> list[str]:
    """Return the tidied names, of which only the empty one may repeat."""
    if len(names) > MAX_COLUMNS:
        raise DataError(
            f"{where} has {len(names):,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Store many numbers as one column of lists, in Parquet."
        )
    seen: dict[str, int] = {}
    tidied = [tidy_name(name) for name in names]
    for number, name in enumerate(tidied, 1):
        if name and seen.setdefault(name, number) != number:
            raise DataError(
                f"{where}: the header has the duplicate name {name!r}, for columns {seen[name]} "
                f"and {number}. Rename one {_RENAME}."
            )
    return tidied


@dataclass(frozen=True)
class Header:
    """A header names each cell of a row. An unnamed column must be empty, or number the rows."""

    names: Sequence[str]
    where: str
    numbered: bool

    @classmethod
    def of(cls, cells: Sequence[str], rows: Sequence[Sequence[str]], where: str) -> "Header":
        """Return the header that `cells` make for a table that begins with `rows`."""
        names = checked_names(cells, where)
        # Some programs end each row with a separator, but not the header.
        if rows and not any(cell.strip() for row in rows for cell in row[len(names) :]):
            names += [""] * (usual_width(rows) - len(names))
        first = [row[0].strip() for row in rows]
        counts = len(set(first)) == len(first) > 0 and all(map(str.isdecimal, first))
        return cls(names, where, numbered=counts and not names[0])

    @property
    def columns(self) -> list[str]:
        return [name for name in self.names if name]

    @property
    def notices(self) -> list[str]:
        if not self.numbered:
            return []
        return [Omission("Left out the first column: it has no name, and numbers the rows.")]

    def select(self, chunk: Chunk, columns: Sequence[str]) -> Chunk:
        """Return the `columns` of a chunk that has every cell of its rows, less the empty rows."""
        chunk = chunk.without_empty_rows()
        cells = chunk.frame.get_columns()
        for index in range(self.numbered, len(cells)):
            if not self.names[index] and len(rows := (~is_blank(cells[index])).arg_true()):
                raise DataError(
                    f"{self.where}: the header's name for column {index + 1} is missing, though "
                    f"{chunk.location.of(rows[0])} has {cells[index][rows[0]]!r:.60} in it. "
                    f"Name it {_RENAME}."
                )
        places = dict(zip(self.names, chunk.frame.columns, strict=True))
        frame = chunk.frame[[places[name] for name in columns]]
        frame.columns = list(columns)
        return replace(chunk, frame=frame)
