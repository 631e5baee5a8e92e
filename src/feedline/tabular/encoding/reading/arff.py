"""This module reads ARFF, the format of Weka and OpenML, with dense or sparse rows."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import polars as pl

from feedline.errors import DataError
from feedline.tabular.encoding.reading.chunk import Chunk, Likely, SourceLocation
from feedline.tabular.encoding.reading.header import checked_names
from feedline.tabular.encoding.reading.text import TextFile

_CELLS_AT_ONCE = 500_000
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.+)", re.I)
_CELL = re.compile(rf"\s*((?:\d+\s+)?(?:{_QUOTED})|[^,]*?)\s*,")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


class _Attribute(NamedTuple):
    name: str
    nominal: bool
    default: str
    """A sparse row that omits the attribute has this value."""


def is_arff(head: bytes) -> bool:
    return re.match(rb"(?i)(?:\s++|%[^\n]*+)*+@relation\s", head) is not None


class ArffPart:
    """A nominal attribute is a category, even if its values are numbers."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._attributes = self._header(self._lines())
        self.columns = checked_names([a.name for a in self._attributes], file.name)

    @property
    def notices(self) -> Sequence[str]:
        return self._file.notices

    def chunks(self, columns: Sequence[str], likely: Likely) -> Iterator[Chunk]:
        attributes = self._header(lines := self._lines())
        while batch := list(islice(lines, _CELLS_AT_ONCE // len(attributes))):
            numbers, texts, done = zip(*batch, strict=True)
            cells = zip(*map(self._row, numbers, texts), strict=True)
            found = {
                name: pl.Series(values, dtype=pl.Categorical if attribute.nominal else pl.String)
                for name, attribute, values in zip(self.columns, attributes, cells, strict=True)
            }
            location = SourceLocation(self._file.name, "line", np.array(numbers, np.int64))
            yield Chunk(pl.DataFrame({name: found[name] for name in columns}), location, done[-1])

    def _lines(self) -> Iterator[tuple[int, str, float]]:
        """Yield each line that is no comment, between its number and the share that is read."""
        number = 0
        for block, done in self._file.blocks():
            for line in map(str.strip, block.decode().split("\n")[:-1]):
                number += 1
                if line and not line.startswith("%"):
                    yield number, line, done

    def _header(self, lines: Iterator[tuple[int, str, float]]) -> list[_Attribute]:
        attributes: list[_Attribute] = []
        for number, line, _ in islice(lines, 1, None):
            if line.lower().startswith("@data") and attributes:
                return attributes
            match = _ATTRIBUTE.fullmatch(line)
            if not match or match[2].lower().startswith("relational"):
                raise DataError(
                    f"{self._file.name}, line {number}: {line[:60]!r} declares no column. Write "
                    "'@attribute NAME TYPE', with numeric, string, date or values in braces."
                )
            nominal = match[2].startswith("{")
            default = _unquoted(_cells(match[2].strip("{}"))[0]) if nominal else "0"
            attributes.append(_Attribute(_unquoted(match[1]), nominal, default))
        raise DataError(f"{self._file.name} has no line '@data'. Put it above the rows.")

    def _row(self, number: int, line: str) -> list[str]:
        if line.startswith("{") and line.endswith("}"):
            row = [attribute.default for attribute in self._attributes]
            for cell in filter(None, map(str.strip, _cells(line[1:-1]))):
                index, *value = cell.split(None, 1)
                if not (value and index.isdecimal() and int(index) < len(row)):
                    raise DataError(
                        f"{self._file.name}, line {number}: {cell[:60]!r} is not an index below "
                        f"{len(row)} and a value. Fix the row."
                    )
                row[int(index)] = _unquoted(value[0])
            return row
        row = list(map(_unquoted, _cells(line)))
        if len(row) != len(self._attributes):
            raise DataError(
                f"{self._file.name}, line {number} has {len(row)} cell(s), but there are "
                f"{len(self._attributes)} attributes. Fix the row, and put quotes around any "
                "value that holds a comma."
            )
        return row


def _cells(line: str) -> list[str]:
    return _CELL.findall(line + ",") if "'" in line or '"' in line else line.split(",")


def _unquoted(cell: str) -> str:
    cell = cell.strip()
    if len(cell) < 2 or cell[0] != cell[-1] or cell[0] not in "'\"":
        return cell
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), cell[1:-1])
