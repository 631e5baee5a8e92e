"""This module reads a FASTA file as a table with a row for each record."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from feedline.errors import DataError
from feedline.tabular.encoding.reading.chunk import Chunk, Likely, SourceLocation
from feedline.tabular.encoding.reading.text import TextFile

FASTA_NAME = re.compile(r"\.(fasta|fa|fna|faa|fas)(\.(gz|bgz|bz2|xz))?$", re.I)
_START = re.compile(rb"(?:\s++|;[^\n]*+)*+(?:>[^\n]*+\s++)++[A-Za-z*-][A-Za-z*. -]*+\n")

_Record = tuple[int, str, list[str]]
"""A record has the number of its first line, its id, and its lines of letters."""


def is_fasta(name: str, head: bytes) -> bool:
    """A table's header may start with `>` too, but no line of letters alone follows it."""
    return bool(_START.match(head) or (FASTA_NAME.search(name) and head.startswith(b">")))


class FastaPart:
    """The id is the first word after `>`. Ids may repeat, and lines may have any length."""

    columns = ("id", "sequence")

    def __init__(self, file: TextFile) -> None:
        self._file = file

    @property
    def notices(self) -> Sequence[str]:
        return self._file.notices

    def chunks(self, columns: Sequence[str], likely: Likely) -> Iterator[Chunk]:
        records: list[_Record] = []
        number = 0
        for block, done in self._file.blocks():
            if len(records) > 1:  # The last record may continue in this block.
                yield self._chunk(records[:-1], columns, done)
                del records[:-1]
            for line in map(str.strip, block.decode().split("\n")[:-1]):
                number += 1
                if line.startswith(">"):
                    records.append((number, "".join(line[1:].split()[:1]), []))
                elif line and not line.startswith(";"):
                    if not records or ">" in line:
                        raise DataError(
                            f"{self._file.name}, line {number}: {line[:60]!r} is not part of a "
                            "FASTA record. Start each record on a new line, with '>' and its id."
                        )
                    records[-1][2].append(line.replace(" ", ""))
        if records:
            yield self._chunk(records, columns, 1.0)

    def _chunk(self, records: list[_Record], columns: Sequence[str], done: float) -> Chunk:
        numbers, ids, lines = zip(*records, strict=True)
        cells = {"id": ids, "sequence": list(map("".join, lines))}
        location = SourceLocation(self._file.name, "line", np.array(numbers, np.int64))
        return Chunk(pl.DataFrame({name: cells[name] for name in columns}), location, done)
