"""This module cuts letters from a genome at each row's coordinates."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import polars as pl

from feedline.common.usercode import Code
from feedline.errors import DataError, abridged
from feedline.tabular.encoding.cells.spelling import as_text
from feedline.tabular.encoding.reading.chunk import Chunk
from feedline.tabular.encoding.reading.genome import Genome, reverse_complement
from feedline.tabular.encoding.reading.source import SourceReader
from feedline.tabular.encoding.spec import DataSpec, InputSpec

COORDINATES = ("chrom", "start", "end")
_IS_REVERSE = dict.fromkeys(("+", "1", "+1", ".", "*", ""), False) | {"-": True, "-1": True}
_LETTERS_AT_ONCE = 8_000_000
_USUAL_LENGTH = 1000
_MOST_INSPECTED = 1000
_COUNT_FROM_ZERO = (
    " Positions must count from 0, so subtract 1 from the starts of a table from Bioconductor, "
    "GFF or VCF."
)


@dataclass(frozen=True)
class Windows:
    genome: Genome
    length: int | None
    """Without a length, each window is its interval."""
    stranded: bool | None
    """None means that strands count if the source has them."""

    @classmethod
    def of(cls, spec: InputSpec, code: Code) -> "Windows":
        assert spec.genome
        return cls(Genome.locate(spec.genome, code), spec.length, spec.stranded)


def windows_of(spec: DataSpec, code: Code) -> dict[str, Windows]:
    return {name: Windows.of(c, code) for name, c in (spec.inputs or {}).items() if c.genome}


def coordinates_in(reader: SourceReader) -> list[str]:
    """Return the source's names for chrom, start and end."""
    return [name for column in COORDINATES if (name := _named(reader, column))]


def has_strands(reader: SourceReader) -> bool:
    return _named(reader, "strand") is not None


def refuse_unnamed_strands(reader: SourceReader, unused: list[str]) -> None:
    """Raise if the first cells of one of the `unused` columns are strands."""
    chunk = None
    if 0 < len(unused) <= _MOST_INSPECTED:
        with suppress(DataError):  # The user may have left a column out since it cannot be read.
            chunk = next(reader.chunks(unused, lambda _: {}), None)
    for name, cells in zip(unused, chunk.frame if chunk else (), strict=False):
        is_text = cells.dtype in (pl.String, pl.Categorical, pl.Enum)
        if is_text and set(cells.drop_nulls().unique()) - {".", "*", ""} == {"+", "-"}:
            raise DataError(
                f"The column {name!r} of {reader.name} holds + and -. If these are strands, "
                "name it 'strand', in the file or in data.read.names. If not, give the "
                "interval stranded: false."
            )


def _named(reader: SourceReader, name: str) -> str | None:
    """Return the column of this name, in any case."""
    alike = (column for column in reader.columns if column.lower() == name)
    return name if name in reader.columns else next(alike, None)


class Cutter:
    """This is the `Derived` column of one input's windows."""

    def __init__(self, name: str, windows: Windows, reader: SourceReader, new_rows: bool) -> None:
        self._windows = windows
        self.chunk_rows = max(_LETTERS_AT_ONCE // max(windows.length or 0, _USUAL_LENGTH), 1)
        stranded = has_strands(reader) if windows.stranded is None else windows.stranded
        self.needs: list[str] = []
        for needed in (*COORDINATES, "strand") if stranded else COORDINATES:
            if (column := _named(reader, needed)) is None:
                other = (
                    f"give the letters in a column {name!r}, without coordinates"
                    if new_rows
                    else "name the columns in data.read.names"
                )
                raise DataError(
                    f"{reader.name} has no column {needed!r}, which the interval {name!r} is read "
                    f"from. It has {abridged(list(map(repr, reader.stored_columns)))}. Add the "
                    f"column, or {other}.{_COUNT_FROM_ZERO if needed in COORDINATES else ''}"
                )
            self.needs.append(column)
        self._cut_from = list(self.needs)
        self._width = _named(reader, "width") or _named(reader, "length")
        if self._width:
            self.needs.append(self._width)

    def __call__(self, chunk: Chunk) -> pl.Series:
        self._refuse_counting_from_one(chunk)
        columns = [as_text(chunk.frame.get_column(name)).fill_null("") for name in self._cut_from]
        letters = []
        for row, cells in enumerate(zip(*(cells.to_list() for cells in columns), strict=True)):
            try:
                letters.append(self._cut(*cells))
            except _BadInterval as problem:
                raise DataError(f"{chunk.location.of(row)}: {problem}") from None
        return pl.Series(letters, dtype=pl.String)

    def _refuse_counting_from_one(self, chunk: Chunk) -> None:
        """The tables of Bioconductor and MACS count from 1, and their widths show it."""
        if not self._width:
            return
        start, end, width = (
            as_text(chunk.frame.get_column(name)).cast(pl.Float64, strict=False)
            for name in (*self.needs[1:3], self._width)
        )
        if (end - start + 1).eq_missing(width).all():
            raise DataError(
                f"{chunk.location.of(0)}: {self._width!r} is end - start + 1, so the positions "
                "count from 1. Subtract 1 from each start, since they must count from 0 as in BED."
            )

    @cached_property
    def _fasta(self) -> Any:
        return self._windows.genome.open()

    def _cut(self, chrom: str, first: str, last: str, strand: str = "+") -> str:
        name, start, end = self._chromosome(chrom), _position(first), _position(last)
        size = self._fasta.index[name].rlen
        if end < start:
            raise _BadInterval(
                f"the interval ends at {end:,}, before its start at {start:,}. Give the lower "
                "position as the start, on either strand."
            )
        if end > size:
            raise _BadInterval(
                f"the interval ends at {end:,}, but {name} of {self._windows.genome.name} has "
                f"{size:,} letters. Give the assembly that the intervals were made for."
            )
        if strand not in _IS_REVERSE:
            raise _BadInterval(
                f"{strand[:60]!r} is no strand. Give +, - or a dot. If the column holds something "
                "else, rename it in data.read.names, or give the input stranded: false."
            )
        if length := self._windows.length:
            start = (start + end - length) // 2
            end = start + length
        low, high = max(start, 0), min(end, size)
        found: str = self._fasta.fetch(name, low + 1, high) if low < high else ""
        letters = ("N" * (low - start) + found).ljust(end - start, "N")
        return reverse_complement(letters) if _IS_REVERSE[strand] else letters

    def _chromosome(self, chrom: str) -> str:
        """MT is not taken for chrM, since the two differ in hg19."""
        for name in (chrom, f"chr{chrom}", chrom.removeprefix("chr")):
            if name in self._fasta.index:
                return name
        raise _BadInterval(
            f"{self._windows.genome.name} has no chromosome {chrom[:60]!r}, only "
            f"{abridged(list(map(repr, self._fasta.index)))}. Rename it, or remove its rows."
        )


class _BadInterval(Exception):
    """The argument says what is wrong with a row, and how to fix it."""


def _position(cell: str) -> int:
    try:
        if (number := float(cell)) >= 0 and number.is_integer():  # R writes 100000 as 1e+05.
            return int(number)
    except ValueError:
        pass
    raise _BadInterval(f"{cell[:60]!r} is no position. Give start and end as whole numbers from 0.")
