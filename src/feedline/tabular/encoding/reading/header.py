"""This module finds the row that names the columns, and checks those names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import polars as pl

from feedline.errors import DataError
from feedline.tabular.encoding.cells.dates import are_dates
from feedline.tabular.encoding.cells.spelling import NO_NUMBER, missing_spellings
from feedline.tabular.encoding.reading.chunk import Chunk, Omission, is_blank
from feedline.tabular.encoding.rules import Rules
from feedline.tabular.encoding.spec import ReadSpec

MAX_COLUMNS = 100_000
TIME_INDEX = "__index_level_0__"
"""An unnamed index of dates is read under pandas' name for it. It is no input, but may split."""
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]{1,3})?")
_CUT_TIME = re.compile(r"[0-9][-/.][0-9]+\t[0-9]{1,2}:[0-9]{2}")
_RENAME = "in the file, or list all names in data.read.names, with data.read.header_line"


def tidy_name(name: str) -> str:
    """Return a column's name without the differences that cannot be seen."""
    return unicodedata.normalize("NFC", name).lstrip("\ufeff").strip()


def as_number(cell: str) -> float | None:
    """Return a plain number's value, with either decimal mark."""
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell.strip()) else None


def usual_width(rows: Sequence[Sequence[str]]) -> int:
    widths = Counter(map(len, rows))
    return max(widths, key=lambda width: (widths[width], width))


def find_header(rows: Sequence[Sequence[str]], wanted: Collection[str]) -> tuple[int, int]:
    """Return the header among a table's first rows, and how many of the `wanted` names it has.

    It is the first row with most of those names that is not, like a title, mostly empty.
    """
    filled = [sum(map(bool, map(str.strip, row))) for row in rows]
    usual = sorted(filled)[len(filled) // 2]
    names = {tidy_name(name) for name in wanted}
    tidied = (map(str.strip if "".join(row).isascii() else tidy_name, row) for row in rows)
    found = [len(names.intersection(row)) for row in tidied]
    best = max(range(len(rows)), key=lambda i: (found[i], filled[i] > usual / 2, -i))
    return best, found[best]


def header_row(rows: Sequence[Sequence[str]], read: ReadSpec, wanted: Collection[str]) -> int:
    """Return the header of a table that has one. A `wanted` name does not make data a header."""
    if read.header_line:
        return 0
    index, first = find_header(rows, wanted)[0], find_header(rows, ())[0]
    if not read.rules.prefers_first_header or index <= first:
        return index
    row, names = rows[index], set(map(tidy_name, wanted))
    if _has_own_word(row, rows, names) or _is_axis(row, rows):
        return index
    return first if (_likeness(row, rows, read) or 0) > 0 else index


def first_data_row(
    rows: Sequence[Sequence[str]], read: ReadSpec, wanted: Collection[str]
) -> int | None:
    """Return where the data begins in a table that has no header, or None if it has one.

    A cell that equals a `wanted` name proves nothing, and a header may consist of numbers.
    """
    if not read.rules.finds_missing_header or read.header_line:
        return None
    index, found = find_header(rows, wanted)
    names = set(map(tidy_name, wanted))
    if found and (
        _likeness(rows[index], rows, read) is None or _has_own_word(rows[index], rows, names)
    ):
        return None
    first = find_header(rows, ())[0]
    likeness = _likeness(rows[first], rows, read)
    if likeness is None:
        return None
    if names <= set(map(tidy_name, rows[first])):
        return first if likeness > 0 and not _is_axis(rows[first], rows) else None
    by_position = names <= set(_positions(len(rows[first])))
    return first if likeness > 0 or (likeness == 0 and by_position) else None


def _likeness(row: Sequence[str], rows: Sequence[Sequence[str]], read: ReadSpec) -> int | None:
    """Count the row's cells that are like their column's others, less those that are not.

    The result is None if the row has a word above numbers, as only a header has.
    """
    others = [other for other in rows if len(other) >= len(row) and other != row]
    likeness, missing = 0, {*missing_spellings(read), *NO_NUMBER}
    for index, cell in enumerate(map(str.strip, row)):
        column = [text for other in others if (text := other[index].strip()) not in missing]
        if cell in missing or not column:
            continue
        numbers = [number for number in map(as_number, column) if number is not None]
        if cell in column:
            likeness += 1
        elif len(numbers) > len(column) / 2:
            if (value := as_number(cell)) is None:
                return None
            low, high = min(numbers), max(numbers)
            likeness += 1 if 2 * low - high <= value <= 2 * high - low or len(numbers) < 5 else -1
        elif len(set(column)) <= len(column) / 2:
            likeness -= 1
    return likeness


def _has_own_word(row: Sequence[str], rows: Sequence[Sequence[str]], names: set[str]) -> bool:
    """Return whether this row alone has one of the `names` that is no number."""
    words = {name for name in names.intersection(map(tidy_name, row)) if as_number(name) is None}
    return bool(words.difference(*(map(str.strip, other) for other in rows if other != row)))


def _is_axis(row: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    """Return whether this row, unlike most, has numbers such as 0, 1, 2, years or wavelengths."""

    def ordered(cells: Sequence[str]) -> bool:
        numbers = [number for number in map(as_number, cells) if number is not None]
        steps = [after - before for before, after in pairwise(numbers)]
        if len(steps) >= 4:
            return min(steps) > 0 or max(steps) < 0
        return len(set(steps)) == 1 and (steps[0] == 1 or (len(steps) > 1 and steps[0] > 0))

    return ordered(row) and sum(map(ordered, rows[-20:])) <= len(rows[-20:]) / 2


def _positions(width: int) -> list[str]:
    return [str(number) for number in range(1, width + 1)]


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
    """A header names each cell of a row. An unnamed column must be empty, or name the rows."""

    names: Sequence[str]
    where: str
    index: int = 0
    """This many columns at the start are a saved index, as pandas and R write one."""
    made_up: bool = False

    @classmethod
    def of(
        cls,
        cells: Sequence[str],
        rows: Sequence[Sequence[str]],
        where: str,
        rules: Rules,
        *,
        listed: bool,
    ) -> "Header":
        """Return the header for a table that begins with `rows`. The user may have `listed` it."""
        names = checked_names(cells, where)
        if not rows:
            return cls(names, where)
        if not any(cell.strip() for row in rows for cell in row[len(names) :]):
            # Some programs end each row with a separator, but not the header.
            names += [""] * (usual_width(rows) - len(names))
        elif not listed and _have_row_names(rows, len(names)):
            names.insert(0, "")
        unnamed = next((index for index, name in enumerate(names) if name), 0)
        if unnamed == 1 and rules.infers_split and TIME_INDEX not in names and _are_dated(rows):
            return cls([TIME_INDEX, *names[1:]], where)
        return cls(names, where, unnamed if _name_rows(rows, unnamed) else 0)

    @classmethod
    def numbering(cls, rows: Sequence[Sequence[str]], where: str) -> "Header":
        """Return a header that numbers the columns from 1."""
        return cls(checked_names(_positions(usual_width(rows)), where), where, made_up=True)

    @property
    def columns(self) -> list[str]:
        return [name for name in self.names if name]

    @property
    def notices(self) -> list[str]:
        if self.made_up:
            return [
                f"The file has no header, so its columns are numbered from 1 to {len(self.names)}. "
                "To name them, set data.read.names; if a line names them, data.read.header_line."
            ]
        if not self.index:
            return []
        if self.index > 1:
            return [Omission(f"Left out the first {self.index} columns: they are a saved index.")]
        return [Omission("Left out the first column: it has no name, and labels the rows.")]

    def select(self, chunk: Chunk, columns: Sequence[str]) -> Chunk:
        """Return the `columns` of a chunk that has every cell of its rows, and mark empty rows."""
        chunk = chunk.with_empty_rows_marked()
        cells = chunk.frame.get_columns()
        for index in range(self.index, len(cells)):
            if not self.names[index] and len(rows := (~is_blank(cells[index])).arg_true()):
                raise DataError(
                    f"{self.where}: the header's name for column {index + 1} is missing, though "
                    f"{chunk.location.of(rows[0])} has {cells[index][rows[0]]!r:.60} in it. "
                    f"Name it {_RENAME}."
                )
        named = dict(zip(self.names, cells, strict=True))
        return replace(chunk, frame=pl.DataFrame({name: named[name] for name in columns}))


def _are_dated(rows: Sequence[Sequence[str]]) -> bool:
    dated = are_dates(pl.Series([row[0].strip() for row in rows if row], dtype=pl.String))
    return bool(dated.sum() > len(rows) / 2)


def _have_row_names(rows: Sequence[Sequence[str]], width: int) -> bool:
    """R writes no header cell above row names. A time that a space cut off is a cell more too."""
    longer = all(len(row) == width + 1 for row in rows)
    return longer and _name_rows(rows, 1) and not _CUT_TIME.search("\t".join(rows[0]))


def _name_rows(rows: Sequence[Sequence[str]], width: int) -> bool:
    """Return whether the first `width` cells of the rows can be an index: no measurements."""
    keys = [tuple(cell.strip() for cell in row[:width]) for row in rows]
    measured = any("." in cell and as_number(cell) is not None for key in keys for cell in key)
    return len(set(keys)) > len(keys) / 4 and all(map(any, keys)) and not measured
