"""This module reads one sheet of an Excel workbook, whole: it has at most about a million rows."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import polars as pl

from feedline.errors import DataError, suggest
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


class SheetPart:
    def __init__(self, path: Path, name: str, read: ReadSpec, wanted: Collection[str]) -> None:
        try:
            import fastexcel
        except ImportError:
            raise DataError(
                f"Reading the workbook {name} needs an extra: pip install 'feedline[xlsx]'."
            ) from None
        # It logs a line for each empty column.
        logging.getLogger("fastexcel.types.dtype").setLevel(logging.ERROR)
        try:
            self._load(fastexcel.read_excel(path.read_bytes()), name, read, wanted)
        except fastexcel.FastExcelError as error:
            reason = str(error).splitlines()[0]
            raise DataError(
                f"{name} cannot be read as a workbook ({reason}). If it is a zip archive, "
                "unpack it; otherwise save it again as xlsx or CSV."
            ) from error

    def _load(self, book: Any, name: str, read: ReadSpec, wanted: Collection[str]) -> None:
        if read.sheet is not None and read.sheet not in book.sheet_names:
            raise DataError(
                f"{name} has no sheet {read.sheet!r} (data.read.sheet). "
                f"{suggest(read.sheet, book.sheet_names)}"
            )
        above = (read.header_line or 1) - 1
        samples = {
            sheet: sample
            for sheet in ([read.sheet] if read.sheet else book.sheet_names)
            if (sample := _first_rows(book, sheet, above))
        }
        if not samples:
            raise DataError(f"{name} is empty. It needs a header and rows.")
        sheet = max(samples, key=lambda s: find_header(list(samples[s].values()), wanted)[1])
        numbers, rows = list(samples[sheet]), list(samples[sheet].values())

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
            self._header = Header.of(
                read.names or rows[index], rows[index + 1 :], where, listed=True
            )
        else:
            index, skipped = first, numbers[first] - 1
            self._header = Header.numbering(rows[first:], name)
        frame = _cells(book, sheet, skipped, len(rows[0]))
        location = SourceLocation(name, "row", range(skipped + 1, skipped + 1 + len(frame)))
        self._chunk = Chunk(frame, location, 1.0)
        self.columns = self._header.columns
        self.notices = self._header.notices
        if index > 0:
            self.notices.append(f"Skipped {numbers[index] - 1} row(s) above the header.")
        if len(samples) > 1:
            self.notices.append(f"Read only the sheet {sheet!r}. data.read.sheet names another.")

    def chunks(self, columns: Sequence[str], likely: Likely) -> Iterator[Chunk]:
        yield self._header.select(self._chunk, columns)


def _first_rows(book: Any, sheet: str, above: int) -> dict[int, list[str]]:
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
