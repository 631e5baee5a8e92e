"""This module detects how a delimited file separates and quotes its cells, and splits by that."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from feedline.encoding.reading.header import find_header, usual_width
from feedline.encoding.spec import ReadSpec

# In the order of preference: text often holds commas, and seldom tabs.
_SEPARATORS = "\t;|,"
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
                cells = text[position : end - 1].split(self.separator)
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
        quote, separator = self.quote, re.escape(self.separator)
        spaces = "" if self.separator == " " else " *+"
        opened = f"{spaces}{quote}((?:[^{quote}]++|{quote}{quote})*+)"
        pattern = re.compile(f"(?:{opened}{quote}{spaces}|([^{separator}\n]*+))([{separator}\n])")
        cells: list[str] = []
        for match in pattern.finditer(text, position):
            inside, plain, after = match.groups()
            if inside is not None:
                plain = inside.replace(quote * 2, quote)
            elif (stripped := plain.strip(" ")).startswith(quote):
                if not complete and re.compile(opened).fullmatch(text, match.start()):
                    return None
                if len(stripped) > 1 and stripped.endswith(quote):
                    plain = stripped[1:-1]
                elif quote == '"' and stripped.count(quote) % 2:
                    raise OpenQuote(line, len(cells), stripped)
            cells.append(plain)
            if after == "\n":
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

    def fit(dialect: Dialect) -> tuple[int, int]:
        rows = [record.cells for record in dialect.sample(text)]
        if not rows:
            return -1, 0
        width = usual_width(rows)
        return find_header(rows, wanted)[1], sum(len(row) == width > 1 for row in rows)

    separators = read.separator or [mark for mark in _SEPARATORS if mark in text] or ","
    dialects = [
        Dialect(separator, _quote_of(text, separator) if read.quote is None else read.quote)
        for separator in separators
    ]
    return max(dialects, key=fit) if len(dialects) > 1 else dialects[0]


def _quote_of(text: str, separator: str) -> str:
    if "'" not in text:
        return '"'
    edge = f"[{re.escape(separator)}\n]"
    # One pattern for both, so that the quotes within a quoted cell do not count.
    cells = f"""{edge} *+(?:(")(?:[^"]++|"")*+"|'(?:[^']++|'')*+') *+(?={edge})"""
    found = re.findall(cells, "\n" + text)
    return "'" if found.count("") > found.count('"') else '"'
