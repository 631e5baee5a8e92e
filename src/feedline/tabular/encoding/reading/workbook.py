"""This module reads an Excel workbook. Each sheet is read whole: it has at most a million rows."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import polars as pl

from feedline.errors import DataError, abridged, suggest
from feedline.tabular.encoding.cells.spelling import as_text
from feedline.tabular.encoding.reading.chunk import Chunk, Likely, SourceLocation
from feedline.tabular.encoding.reading.header import Header, find_header, first_data_row, header_row
from feedline.tabular.encoding.spec import ReadSpec

_SAMPLE_ROWS = 200
_ERRORS = {
    "Div0": "#DIV/0!",
    "NA": "#N/A",
    "Name": "#NAME?",
    "Null": "#NULL!",
    "Num": "#NUM!",
    "Ref": "#REF!",
    "Value": "#VALUE!",
}


_Sample = dict[int, list[str]]


class WorkbookPart:
    """With `joins`, all sheets that have the table's columns are read, unless `read` names some."""

    def __init__(
        self, path: Path, name: str, read: ReadSpec, wanted: Collection[str], *, joins: bool
    ) -> None:
        self._name, self._read, self._wanted = name, read, wanted
        try:
            import fastexcel
        except ImportError:
            raise DataError(
                f"Reading the workbook {name} needs an extra: pip install 'feedline[xlsx]'."
            ) from None
        # It logs a line for each empty column.
        logging.getLogger("fastexcel.types.dtype").setLevel(logging.ERROR)
        try:
            self._load(fastexcel.read_excel(path.read_bytes()), joins)
        except fastexcel.FastExcelError as error:
            reason = str(error).splitlines()[0]
            raise DataError(
                f"{name} cannot be read as a workbook ({reason}). If it is a zip archive, "
                "unpack it; otherwise save it again as xlsx or CSV."
            ) from error

    def _load(self, book: Any, joins: bool) -> None:
        name, read = self._name, self._read
        listed = list(
            dict.fromkeys([read.sheet] if isinstance(read.sheet, str) else read.sheet or ())
        )
        if absent := [sheet for sheet in listed if sheet not in book.sheet_names]:
            raise DataError(
                f"{name} has no sheet {absent[0]!r} (data.read.sheet). "
                f"{suggest(absent[0], book.sheet_names)}"
            )
        above = (read.header_line or 1) - 1
        samples = {
            sheet: sample
            for sheet in listed or book.sheet_names
            if (sample := _first_rows(book, sheet, above))
        }
        if not samples:
            raise DataError(f"{name} is empty. It needs a header and rows.")
        titles = list(samples) if listed else self._find(samples, joins)
        self._sheets = [
            _Sheet(
                book,
                title,
                samples[title],
                f"{name}, sheet {title!r}" if titles[1:] else name,
                read,
                self._wanted,
            )
            for title in titles
        ]
        self.columns = self._sheets[0].header.columns
        for title, sheet in zip(titles, self._sheets, strict=True):
            if odd := sorted(set(self.columns) ^ set(sheet.header.columns)):
                if not joins:
                    raise DataError(
                        f"Only one of the sheets {titles[0]!r} and {title!r} of {name} has the "
                        f"column {odd[0]!r}. All under data.read.sheet must have the same columns."
                    )
                self.columns = [column for column in self.columns if column not in odd]
        self.notices = [notice for sheet in self._sheets for notice in sheet.notices]
        if len(samples) > len(titles):
            self.notices.append(
                f"Read only the sheet {titles[0]!r}. data.read.sheet names another."
            )

    def _find(self, samples: dict[str, _Sample], joins: bool) -> list[str]:
        """Return the sheets of the table. A second one may be more rows, or a copy of the first."""
        rows = {title: list(sample.values()) for title, sample in samples.items()}
        found = {title: find_header(each, self._wanted) for title, each in rows.items()}
        best = max(found, key=lambda title: found[title][1])
        if not self._read.rules.reads_all_sheets:
            return [best]
        header = rows[best][found[best][0]]
        names = set(filter(str.strip, header))
        has_header = (
            not self._read.names and first_data_row(rows[best], self._read, self._wanted) is None
        )

        def is_alike(title: str) -> bool:
            if not has_header:
                return len(rows[title][0]) == len(header)
            has_wanted = found[title][1] == found[best][1]
            return has_wanted and find_header(rows[title], names)[1] > len(names) / 2

        titles = [title for title in rows if title == best or (rows[title][1:] and is_alike(title))]
        if titles[1:] and not joins:
            shown = abridged(list(map(repr, titles)))
            raise DataError(
                f"Several sheets of {self._name} have the table's columns: {shown}. Set "
                "data.read.sheet to the one to read, or to a list of those to join."
            )
        return titles

    def chunks(self, columns: Sequence[str], likely: Likely) -> Iterator[Chunk]:
        for done, sheet in enumerate(self._sheets, 1):
            chunk = sheet.header.select(sheet.chunk, columns)
            yield replace(chunk, done=done / len(self._sheets))


class _Sheet:
    def __init__(
        self,
        book: Any,
        sheet: str,
        sample: _Sample,
        name: str,
        read: ReadSpec,
        wanted: Collection[str],
    ) -> None:
        numbers, rows = list(sample), list(sample.values())
        index = header_row(rows, read, wanted)
        skipped = numbers[index]
        if read.names and not read.header_line:
            index, skipped = -1, 0
        if read.names and len(read.names) != len(rows[0]):
            raise DataError(
                f"data.read.names has {len(read.names)} names, but {name} has {len(rows[0])} "
                "columns. List one name for each."
            )
        where = f"{name}, row {skipped}"
        if read.names or (first := first_data_row(rows, read, wanted)) is None:
            self.header = Header.of(
                read.names or rows[index], rows[index + 1 :], where, read.rules, listed=True
            )
        else:
            index, skipped = first, numbers[first] - 1
            self.header = Header.numbering(rows[first:], name)
        frame = _cells(book, sheet, skipped, len(rows[0]))
        location = SourceLocation(name, "row", range(skipped + 1, skipped + 1 + len(frame)))
        self.chunk = Chunk(frame, location, 1.0)
        self.notices = self.header.notices
        if index > 0:
            self.notices.append(f"Skipped {numbers[index] - 1} row(s) above the header.")


def _first_rows(book: Any, sheet: str, above: int) -> _Sample:
    """Return the first rows that are not empty, as text, by their number in the sheet."""
    loaded = book.load_sheet(
        sheet, header_row=None, skip_rows=0, n_rows=above + _SAMPLE_ROWS, dtypes="string"
    )
    rows = ([cell or "" for cell in row] for row in pl.DataFrame(loaded).iter_rows())
    return {n: row for n, row in enumerate(rows, 1) if n > above and "".join(row).strip()}


def _cells(book: Any, sheet: str, skipped: int, width: int) -> pl.DataFrame:
    if skipped >= book.load_sheet(sheet, header_row=None, skip_rows=0, n_rows=1).total_height:
        return pl.DataFrame(schema={str(index): pl.String for index in range(width)})
    load = partial(book.load_sheet, sheet, header_row=None, skip_rows=skipped)
    columns = pl.DataFrame(load(schema_sample_rows=None)).get_columns()
    numbers = cache(lambda: pl.DataFrame(load(dtypes="float")))
    for index, text in enumerate(_texts(load(dtypes="string"))):
        # fastexcel makes null of errors and of words such as None among numbers.
        if columns[index].dtype == pl.String or columns[index].count() < text.count():
            # It also rounds a number to nine decimals when it spells it.
            if (spelled := text.cast(pl.Float64, strict=False)).count():
                exact = numbers().to_series(index)
                text = as_text(exact).zip_with((exact != spelled).fill_null(False), text)
            columns[index] = text.alias(columns[index].name)
    return pl.DataFrame(columns)


def _texts(loaded: Any) -> list[pl.Series]:
    """Return the columns as text, with an error cell as the sheet shows it."""
    batch, errors = loaded.to_arrow_with_errors()
    shown: defaultdict[int, dict[int, str]] = defaultdict(dict)
    for error in errors.errors if errors else ():
        row, column = error.offset_position
        kind = re.search(r"Error\((\w+)\)", error.detail)
        shown[column][row] = _ERRORS.get(kind[1] if kind else "", "#ERROR!")
    columns = pl.DataFrame(batch).get_columns()
    for column, cells in shown.items():
        columns[column] = columns[column].scatter(list(cells), list(cells.values()))
    return columns
