"""This module detects how a delimited file separates and quotes its cells, and splits by that."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import NamedTuple

from feedline.tabular.encoding.reading.header import as_number, find_header, usual_width
from feedline.tabular.encoding.spec import ReadSpec

# In the order of preference: text often holds commas, and seldom tabs.
_SEPARATORS = "\t;|,"
_HIVE_SEPARATOR = "\x01"
_UNSPACED = re.compile(r"[^ \t]+")
_SAMPLE_ROWS = 200


class Record(NamedTuple):
    line: int
    """Lines count from 0, at the start of the text."""
    cells: list[str]
    end: int


class OpenQuote(Exception):
    """This is raised for a quote that does not close within its cell."""

    def __init__(self, line: int, column: int, text: str) -> None:
        self.line, self.column, self.text = line, column, text


@dataclass(frozen=True)
class Dialect:
    separator: str
    quote: str
    aligned: bool = False
    """If set, any run of spaces and tabs separates two cells."""

    def records(self, text: str, *, complete: bool) -> Iterator[Record]:
        """Split text that ends in LF. Unless it is `complete`, stop where more text could matter.

        Spaces may surround a quoted cell, and a quote inside any other cell is a plain character.

        >>> text = 'a, "b,""c" ,5" tall\\n'
        >>> next(Dialect(",", '"').records(text, complete=True)).cells
        ['a', 'b,"c', '5" tall']
        """
        position = line = 0
        while position < len(text):
            end = text.index("\n", position) + 1
            if not self.quote or text.find(self.quote, position, end) < 0:
                row = text[position : end - 1]
                cells = _UNSPACED.findall(row) if self.aligned else row.split(self.separator)
            elif quoted := self._quoted_record(text, position, line, complete):
                cells, end = quoted
            else:
                return
            yield Record(line, cells, end)
            line += text.count("\n", position, end)
            position = end

    def _quoted_record(
        self, text: str, position: int, line: int, complete: bool
    ) -> tuple[list[str], int] | None:
        quote, separator = self.quote, " \t" if self.aligned else re.escape(self.separator)
        spaces = "" if self.separator == " " else " *+"
        indent, gap = ("[ \t]*+", "[ \t]*+\n|[ \t]") if self.aligned else ("", f"[{separator}\n]")
        opened = f"{spaces}{quote}((?:[^{quote}]++|{quote}{quote})*+)"
        pattern = re.compile(f"{indent}(?:{opened}{quote}{spaces}|([^{separator}\n]*+))({gap})")
        cells: list[str] = []
        for match in pattern.finditer(text, position):
            inside, plain, after = match.groups()
            if inside is not None:
                plain = inside.replace(quote * 2, quote)
            elif (stripped := plain.strip(" ")).startswith(quote):
                if not complete and re.compile(indent + opened).fullmatch(text, match.start()):
                    return None
                if len(stripped) > 1 and stripped.endswith(quote):
                    plain = stripped[1:-1]
                elif quote == '"' and stripped.count(quote) % 2:
                    raise OpenQuote(line, len(cells), stripped)
            cells.append(plain)
            if after.endswith("\n"):
                return cells, match.end()
        return None

    def sample(self, text: str) -> list[Record]:
        """Return the first records that are not empty, up to any that is broken."""
        records: list[Record] = []
        with suppress(OpenQuote):
            filled = (r for r in self.records(text, complete=False) if "".join(r.cells).strip())
            records.extend(islice(filled, _SAMPLE_ROWS))
        return records


def detect(text: str, read: ReadSpec, wanted: Collection[str]) -> Dialect:
    """Choose the dialect in which the header has the `wanted` names, and most rows one width."""

    def dialect(separator: str, aligned: bool = False) -> Dialect:
        quote = _quote_of(text, separator) if read.quote is None else read.quote
        return Dialect(separator, quote, aligned)

    @cache
    def rows_of(dialect: Dialect) -> list[list[str]]:
        return [record.cells for record in dialect.sample(text)]

    @cache
    def fit(dialect: Dialect) -> tuple[int, int]:
        if not (rows := rows_of(dialect)):
            return -1, 0
        width = usual_width(rows)
        return find_header(rows, wanted)[1], sum(len(row) == width > 1 for row in rows)

    def numbers(dialect: Dialect) -> int:
        return sum(as_number(cell) is not None for row in rows_of(dialect)[:20] for cell in row)

    separators = read.separator or [mark for mark in _SEPARATORS if mark in text] or ","
    best = max(map(dialect, separators), key=fit)
    if not read.rules.tries_rare_separators or read.separator not in (None, " "):
        return best
    if _HIVE_SEPARATOR in text and not read.separator:
        best = max(best, dialect(_HIVE_SEPARATOR), key=fit)
    # Text is full of spaces, so they separate cells only where nothing else explains the file.
    found, regular = fit(best)
    by_position = all(map(str.isdecimal, wanted))
    if " " not in text or (found == len(wanted) and not by_position and not read.separator):
        return best
    spaced = max(dialect(" ", aligned=True), dialect(" "), key=fit)
    if read.separator:
        return spaced
    if by_position or read.names:
        better = fit(spaced)[1] >= max(regular, 1) and numbers(spaced) >= 2 * numbers(best)
        return spaced if better and (numbers(spaced) or not regular) else best
    named, even = fit(spaced)
    better = named > found or (named == found == 0 and even > regular)
    return spaced if better and even > len(rows_of(spaced)) / 2 else best


def _quote_of(text: str, separator: str) -> str:
    if "'" not in text:
        return '"'
    edge = f"[{re.escape(separator)}\n]"
    # One pattern for both, so that the quotes within a quoted cell do not count.
    cells = f"""{edge} *+(?:(")(?:[^"]++|"")*+"|'(?:[^']++|'')*+') *+(?={edge})"""
    found = re.findall(cells, "\n" + text)
    return "'" if found.count("") > found.count('"') else '"'
