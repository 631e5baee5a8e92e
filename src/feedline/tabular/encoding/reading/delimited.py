"""This module reads CSV and its relatives.

polars parses a block whose quotes and cell counts are regular. It pads short rows and misreads
stray quotes without a word, so any other block goes to the exact, slower `Dialect.records`.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from feedline.errors import DataError
from feedline.tabular.encoding.reading.chunk import Chunk, Likely, SourceLocation, chunk_bytes
from feedline.tabular.encoding.reading.dialect import OpenQuote, Record, detect
from feedline.tabular.encoding.reading.header import Header, first_data_row, header_row, usual_width
from feedline.tabular.encoding.reading.text import MAX_ROW_BYTES, TextFile, count
from feedline.tabular.encoding.spec import ReadSpec

_LF = ord("\n")
_EXACT_CELLS = 500_000


class _Parsed(NamedTuple):
    frame: pl.DataFrame
    lines: range | NDArray[np.int64]
    used_bytes: int
    used_lines: int


class DelimitedPart:
    def __init__(self, file: TextFile, head: bytes, read: ReadSpec, wanted: Collection[str]):
        self._file, self._pad = file, read.short_rows == "pad"
        above = (read.header_line or 1) - 1
        if above:
            head = next(self._blocks_after(above), (b"", 1.0))[0]
        text = head.decode()
        self._dialect = detect(text, read, wanted)
        sample = self._dialect.sample(text)
        if not sample:
            raise DataError(
                f"{file.name} is empty{f' from line {above + 1} on' if above else ''}. "
                "It needs a header and rows."
                if not text.strip(f" \n{self._dialect.separator}")
                else f"{file.name}: a quote in the first row is never closed. Close it, "
                "or set data.read.quote to '' if quotes are ordinary text."
            )
        rows = [record.cells for record in sample]
        self._titles: list[str] = []
        if read.names and not read.header_line:
            self._skipped = 0
            self._header = Header.of(read.names, rows, "data.read.names", read.rules, listed=True)
        elif (first := first_data_row(rows, read, wanted)) is not None:
            self._skipped = sample[first].line
            self._header = Header.numbering(rows[first:], file.name)
            if first:
                self._titles = [f"Skipped {self._skipped} line(s) above the rows."]
        else:
            index = header_row(rows, read, wanted)
            self._skipped = above + text.count("\n", 0, sample[index].end)
            where = f"{file.name}, line {above + sample[index].line + 1}"
            cells, below = read.names or rows[index], rows[index + 1 :]
            self._header = Header.of(cells, below, where, read.rules, listed=bool(read.names))
            if index:
                self._titles = [f"Skipped {sample[index].line} line(s) above the header."]
        self.columns = self._header.columns
        self._width = len(self._header.names)
        self._chunk_bytes = chunk_bytes(self._width, read.rules)
        self._schema = {str(index): pl.String for index in range(self._width)}
        # A separator after the header's last name, which the rows do not have.
        self._least = self._width
        while not self._header.names[self._least - 1] and self._least > usual_width(rows):
            self._least -= 1

    @property
    def notices(self) -> Sequence[str]:
        return [*self._file.notices, *self._titles, *self._header.notices]

    def chunks(self, columns: Sequence[str], likely: Likely) -> Iterator[Chunk]:
        line, pending = self._skipped + 1, b""
        endings = enumerate(self._file.line_endings(), 1)
        for block, done in chain(
            self._blocks_after(self._skipped, self._chunk_bytes), [(b"", 1.0)]
        ):
            if pending and len(pending) + len(block) > MAX_ROW_BYTES:
                self._check_first_row((pending + block).decode(), line)
            pending += block
            while pending:
                types = likely(self._dialect.separator)
                parsed = self._regular(pending, line, types)
                parsed = parsed or self._exact(pending, line, complete=not block)
                if not parsed.used_bytes:
                    break
                line, pending = line + parsed.used_lines, pending[parsed.used_bytes :]
                location = SourceLocation(
                    self._file.name, "line", parsed.lines, self._dialect.separator
                )
                frame = parsed.frame
                if self._file.has_returns and parsed.used_lines > len(frame):
                    frame = self._with_line_breaks(parsed, types, endings)
                yield self._header.select(Chunk(frame, location, done), columns)
            if len(pending) > MAX_ROW_BYTES:
                raise self._open_quote(line, f"the row {pending[:60].decode(errors='ignore')!r}")

    def _check_first_row(self, text: str, line: int) -> None:
        """A row of several lines may have begun in an earlier block."""
        with suppress(OpenQuote):
            if record := next(self._dialect.records(text, complete=False), None):
                self._file.check_row(len(text[: record.end].encode()), line)

    def _with_line_breaks(
        self, parsed: _Parsed, types: Mapping[str, pl.DataType], endings: Iterator[tuple[int, str]]
    ) -> pl.DataFrame:
        """Give the cells that are wanted verbatim their own line breaks, in place of LF."""
        columns, names = parsed.frame.get_columns(), self._header.names
        verbatim = [i for i, name in enumerate(names) if types.get(name) == pl.String]
        broken = {row for i in verbatim for row in columns[i].str.contains("\n").arg_true()}
        if not broken:
            return parsed.frame
        spelled = {i: columns[i].to_list() for i in verbatim}
        for row in sorted(broken):
            breaks = (ending for line, ending in endings if line >= parsed.lines[row])
            for i, cell in enumerate(parsed.frame.row(row)):
                if isinstance(cell, str):
                    first, *rest = cell.split("\n")
                    cell = first + "".join(next(breaks) + piece for piece in rest)
                if i in spelled:
                    spelled[i][row] = cell
        return parsed.frame.with_columns(pl.Series(str(i), spelled[i], pl.String) for i in verbatim)

    def _blocks_after(self, lines: int, size: int = 0) -> Iterator[tuple[bytes, float]]:
        for block, done in self._file.blocks(size):
            start = 0
            while lines and start < len(block):
                start, lines = block.index(b"\n", start) + 1, lines - 1
            if start < len(block):
                yield block[start:], done

    def _regular(
        self, block: bytes, line: int, likely: Mapping[str, pl.DataType]
    ) -> _Parsed | None:
        separator, quote = self._dialect.separator, self._dialect.quote
        if block.endswith(b"\n\n"):
            block = block.rstrip(b"\n") + b"\n"
        lines: range | NDArray[np.int64]
        end = len(block)
        if quote and quote.encode() in block:
            layout = _quoted_layout(block, ord(separator), ord(quote))
            if not layout or self._dialect.aligned:
                return None
            end, starts, separators = layout
            block = block[:end]
            used = count(block, "\n")
            lines = range(line, line + used) if used == len(starts) else line + starts
        else:
            if self._dialect.aligned:
                block = b"\n".join(b" ".join(row.split()) for row in block.split(b"\n"))
            used, separators = count(block, "\n"), count(block, separator)
            lines = range(line, line + used)
        # With the right total, a short row implies a long one, which polars refuses.
        if separators != len(lines) * (self._width - 1):
            return None
        # The header also keeps polars from taking cells such as `x^` for compressed data.
        text = separator.join(self._schema).encode() + b"\n" + block
        for types in [likely, {}] if likely else [{}]:
            names = zip(self._schema, self._header.names, strict=True)
            schema = {key: types.get(name, pl.String()) for key, name in names}
            with suppress(pl.exceptions.PolarsError):
                frame = pl.read_csv(
                    text, schema=schema, separator=separator, quote_char=quote or None
                )
                return _Parsed(frame, lines, end, used) if len(frame) == len(lines) else None
        return None

    def _exact(self, block: bytes, line: int, complete: bool) -> _Parsed:
        text, end = block.decode(), 0
        rows: list[list[str]] = []
        lines: list[int] = []
        try:
            for record in self._dialect.records(text, complete=complete):
                end = record.end
                if len(record.cells) != self._width:
                    if not "".join(record.cells).strip():
                        continue
                    self._check_width(record, line)
                    record.cells.extend([""] * (self._width - len(record.cells)))
                rows.append(record.cells)
                lines.append(line + record.line)
                if len(rows) * self._width > _EXACT_CELLS:
                    break
        except OpenQuote as error:
            name = self._header.names[min(error.column, self._width - 1)]
            raise self._open_quote(
                line + error.line, f"{error.text[:60]!r}, in column {name!r},"
            ) from None
        frame = pl.DataFrame(list(zip(*rows, strict=True)) or None, self._schema, orient="col")
        used = text[:end]
        return _Parsed(frame, np.array(lines, np.int64), len(used.encode()), used.count("\n"))

    def _check_width(self, record: Record, line: int) -> None:
        cells, names = record.cells, self._header.names
        start = (
            f"{self._file.name}, line {line + record.line} has {len(cells)} cell(s), "
            f"but the header has {self._width}"
        )
        if len(cells) > self._width:
            raise DataError(
                f"{start}: {cells[self._width][:60]!r} follows the last column, {names[-1]!r}. "
                f"Put quotes around any cell that holds {self._dialect.separator!r}, "
                "or set data.read.separator, data.read.quote or data.read.header_line."
            )
        if len(cells) < self._least and not self._pad:
            raise DataError(
                f"{start}: it ends with {cells[-1][:60]!r}, before the column "
                f"{names[len(cells)]!r}. Fix the row, or set data.read.short_rows to pad "
                "if the last cells are simply missing."
            )

    def _open_quote(self, line: int, what: str) -> DataError:
        return DataError(
            f"{self._file.name}, line {line}: {what} opens a quote that is never closed. "
            "Close it, or set data.read.quote to '' if quotes are ordinary text."
        )


def _quoted_layout(
    block: bytes, separator: int, quote: int
) -> tuple[int, NDArray[np.int64], int] | None:
    """Return the last whole row's end, each row's first line, and the separators outside quotes.

    The result is None unless each quote opens a cell, closes one or is doubled.
    """
    data = np.frombuffer(block, np.uint8)
    quotes, feeds = np.flatnonzero(data == quote), np.flatnonzero(data == _LF)
    last_lines = np.flatnonzero(quotes.searchsorted(feeds) % 2 == 0)
    if not len(last_lines):
        return None
    end = int(feeds[last_lines[-1]]) + 1
    opening, closing = quotes[: quotes.searchsorted(end)].reshape(-1, 2).T
    beside = np.zeros(256, bool)
    beside[[separator, quote, _LF]] = True
    # Before the first byte comes, by wrapping around, the block's final LF.
    if not (beside[data[opening - 1]].all() and beside[data[closing + 1]].all()):
        return None
    separators = np.flatnonzero(data[:end] == separator)
    inside = (separators.searchsorted(closing) - separators.searchsorted(opening)).sum()
    return end, np.append(0, last_lines[:-1] + 1), len(separators) - int(inside)
