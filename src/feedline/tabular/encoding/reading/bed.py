"""This module reads BED files, and ENCODE's narrowPeak and broadPeak files."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import polars as pl

from feedline.errors import DataError
from feedline.tabular.encoding.reading.chunk import Chunk, Likely, SourceLocation
from feedline.tabular.encoding.reading.header import checked_names
from feedline.tabular.encoding.reading.text import TextFile

BED_NAME = re.compile(r"\.(bed|narrowPeak|broadPeak)(\.(gz|bgz|bz2|xz))?$", re.I)
_TRACK = re.compile(rb"(?:#[^\n]*+\n)*+(?:track +\w+=|browser +(?:position|hide|pack|dense|full) )")
_NO_ROW = re.compile(r"#|(track|browser)( |$|\t\w+=)|\s*$")
_HEADER = re.compile(r"(?i)#?\s*(chr|chrom|chromosome|seqnames)\s+(chrom)?start\s+(chrom)?end\b")
_PEAKS = re.compile(r"(?i)(narrow|broad)Peak")
_NAMES = ("chrom", "start", "end", "name", "score", "strand")
_PEAK_NAMES = (*_NAMES, "signalValue", "pValue", "qValue", "peak")
_CELLS_AT_ONCE = 500_000


def is_bed(name: str, head: bytes) -> bool:
    """Without a `track` line, only the name tells a BED file from any table without a header."""
    return bool(BED_NAME.search(name) or _TRACK.match(head))


def kind_in_name(name: str) -> str:
    """Return what a file's name says about its columns, which its content does not."""
    return ("peaks" if _PEAKS.search(name) else "bed") if BED_NAME.search(name) else ""


class BedPart:
    """The columns have the given `names`, those of a header line, or else the format's own.

    Among `new_rows`, a header line counts for more than the training file's `names`.
    """

    def __init__(self, file: TextFile, names: Sequence[str], new_rows: bool) -> None:
        self._file, self._header_line = file, 0
        header: list[str] = []
        first: list[str] = []
        has_peaks = bool(_PEAKS.search(file.path.name))
        for number, line, _ in self._lines():
            if _HEADER.match(line):
                self._header_line = number
                header = [*_NAMES[:3], *_cells(line.lstrip("# "))[3:]]
            elif _NO_ROW.match(line):
                has_peaks |= bool(_PEAKS.search(line))
            else:
                first = _cells(line)
                if len(first) < 3:
                    raise DataError(
                        f"{file.name}, line {number}: {line[:60]!r} is no row of a BED file. Give "
                        "at least a chromosome, a start and an end, with tabs between them."
                    )
                break
        usual = _PEAK_NAMES if has_peaks else _NAMES
        own = [usual[i] if i < len(usual) else str(i + 1) for i in range(len(first) or 3)]
        chosen = header if header and new_rows else names or header or own
        if first and len(chosen) != len(first):
            raise DataError(
                f"{file.name} has {len(first)} columns, but {len(chosen)} names for them. "
                "Give each a name, in the header line or in data.read.names."
            )
        self.columns = checked_names(list(chosen), file.name)

    @property
    def notices(self) -> Sequence[str]:
        return self._file.notices

    def chunks(self, columns: Sequence[str], likely: Likely) -> Iterator[Chunk]:
        """A dot is BED's missing value."""
        lines = (
            (number, line, done)
            for number, line, done in self._lines()
            if number != self._header_line and not _NO_ROW.match(line)
        )
        while batch := list(islice(lines, max(_CELLS_AT_ONCE // len(self.columns), 1))):
            numbers, texts, done = zip(*batch, strict=True)
            cells = zip(*map(self._row, numbers, texts), strict=True)
            found = dict(zip(self.columns, cells, strict=True))
            frame = pl.DataFrame(
                {name: pl.Series(found[name]).replace(".", "") for name in columns}
            )
            location = SourceLocation(self._file.name, "line", np.array(numbers, np.int64))
            yield Chunk(frame, location, done[-1])

    def _lines(self) -> Iterator[tuple[int, str, float]]:
        """Yield each line, between its number and the share that is read."""
        number = 0
        for block, done in self._file.blocks():
            for line in block.decode().split("\n")[:-1]:
                number += 1
                yield number, line, done

    def _row(self, number: int, line: str) -> list[str]:
        if len(row := _cells(line)) != len(self.columns):
            raise DataError(
                f"{self._file.name}, line {number} has {len(row)} cell(s), but the file has "
                f"{len(self.columns)} columns. Fix the row, with a dot for a missing value."
            )
        return row


def _cells(line: str) -> list[str]:
    return line.split("\t") if "\t" in line else line.split()
