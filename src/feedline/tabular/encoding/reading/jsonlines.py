"""This module reads JSON Lines, and a JSON array of objects. A key that a row lacks is missing."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from feedline.errors import DataError
from feedline.tabular.encoding.reading.chunk import Chunk, Likely, SourceLocation
from feedline.tabular.encoding.reading.header import checked_names
from feedline.tabular.encoding.reading.text import TextFile


class JsonPart:
    def __init__(self, file: TextFile, *, array: bool) -> None:
        self._file = file
        self._array = self._array_chunk() if array else None
        # Any row may bring a new key, so naming the columns takes a pass over the file.
        names = (name for chunk in self._chunks() for name in chunk.frame.columns)
        self.columns = list(dict.fromkeys(names))
        self.notices = file.notices

    def chunks(self, columns: Sequence[str], likely: Likely) -> Iterator[Chunk]:
        for chunk in self._chunks():
            found = {cells.name: cells for cells in chunk.frame}
            absent = pl.Series(dtype=pl.String).clear(len(chunk.frame))
            frame = pl.DataFrame({name: found.get(name, absent) for name in columns})
            yield Chunk(frame, chunk.location, chunk.done)

    def _chunks(self) -> Iterator[Chunk]:
        if self._array:
            yield self._array
            return
        first = 1
        for block, done in self._file.blocks():
            lines = block.split(b"\n")[:-1]
            filled = [index for index, line in enumerate(lines) if line.strip()]
            location = SourceLocation(self._file.name, "line", first + np.array(filled, np.int64))
            first += len(lines)
            if filled:
                yield Chunk(_frame([lines[index] for index in filled], location), location, done)

    def _array_chunk(self) -> Chunk:
        text = b"".join(block for block, _ in self._file.blocks())
        try:
            rows = json.loads(text)
        except (json.JSONDecodeError, RecursionError) as error:
            raise DataError(f"{self._file.name} is not valid JSON: {error}.") from None
        if not rows:
            raise DataError(f"{self._file.name} is empty. It needs an object for each row.")
        location = SourceLocation(self._file.name, "row", range(1, len(rows) + 1))
        return Chunk(_frame([json.dumps(row).encode() for row in rows], location), location, 1.0)


def _frame(lines: Sequence[bytes], location: SourceLocation) -> pl.DataFrame:
    try:
        frame = pl.read_ndjson(b"\n".join(lines), infer_schema_length=None)
    except pl.exceptions.PolarsError:
        frame = pl.DataFrame()
    if len(frame) != len(lines):
        # polars names no line, and refuses the NaN that Python writes.
        rows = [_object(line, location, index) for index, line in enumerate(lines)]
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [_spelled(row.get(name)) for row in rows] for name in names}
        frame = pl.DataFrame(columns, dict.fromkeys(names, pl.String), height=len(rows))
    frame.columns = checked_names(frame.columns, location.origin)
    return frame


def _object(line: bytes, location: SourceLocation, index: int) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError):
        row = None
    if not isinstance(row, dict):
        raise DataError(
            f"{location.of(index)}: {line.decode()[:60]!r} is not a JSON object. "
            "Write each row as one object, on one line."
        )
    return row


def _spelled(value: object) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)
