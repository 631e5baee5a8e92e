"""This module opens a source with the inputs that it does not store: windows and options."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

import polars as pl

from feedline.errors import DataError
from feedline.tabular.encoding.cells.spelling import as_text, missing_spellings, without
from feedline.tabular.encoding.reading.chunk import Chunk
from feedline.tabular.encoding.reading.header import tidy_name
from feedline.tabular.encoding.reading.source import SourceReader, open_reader
from feedline.tabular.encoding.reading.windows import COORDINATES, Cutter, Windows, coordinates_in
from feedline.tabular.encoding.spec import ReadSpec


def open_with_derived(
    source: Any,
    read: ReadSpec,
    wanted: Mapping[str, str],
    windows: Mapping[str, Windows],
    *,
    options: Mapping[str, str],
    legacy_encoding: str | None = None,
    new_rows: bool = False,
) -> SourceReader:
    """Do what `open_reader` does, and add the windows. `new_rows` may bring their own letters.

    Each of a searched column's other `options` is added as a second name for that column.
    """
    names = [name for name in in_source(wanted, options, windows) if name not in windows]
    names += COORDINATES if windows else ()
    reader = open_reader(source, read, names, legacy_encoding=legacy_encoding, new_rows=new_rows)
    margins = margins_of(windows, options)
    for name, column in options.items():
        if (stored := tidy_name(column)) not in reader.columns:
            continue
        if name not in windows:
            reader.derive(tidy_name(name), _Alias(stored))
        elif new_rows and name in margins:
            reader.derive(tidy_name(name), _Middle(stored, margins[name], windows[name], read))
        elif new_rows:
            raise DataError(
                f"{reader.name} has a column {column!r}, but the ensemble's members cut that "
                "window in different ways. Give chrom, start and end in its place, or letters in "
                f"the columns {', '.join(repr(n) for n in windows if options.get(n) == column)}."
            )
    for name, each in windows.items():
        if tidy_name(name) not in reader.columns:
            reader.derive(tidy_name(name), Cutter(options.get(name, name), each, reader, new_rows))
        elif not new_rows or len(coordinates_in(reader)) == len(COORDINATES):
            raise DataError(
                f"{reader.name} has a column {options.get(name, name)!r}, but the interval of that "
                "name is cut from the genome, at chrom, start and end. Rename that column, or "
                + ("drop the coordinates to use its letters." if new_rows else "the input.")
            )
    return reader


def margins_of(windows: Mapping[str, Windows], options: Mapping[str, str]) -> dict[str, int]:
    """Return how many letters each option lacks at either end of its input's longest window.

    An input is left out unless each of its options is exactly the middle of that window.
    """
    margins: dict[str, int] = {}
    for column in {options[name] for name in windows if name in options}:
        cuts = {name: windows.get(name) for name in options if options[name] == column}
        lengths = {name: cut.length for name, cut in cuts.items() if cut and cut.length}
        kinds = {
            cut and (cut.genome.path, cut.stranded, (cut.length or 0) % 2) for cut in cuts.values()
        }
        if len(lengths) == len(cuts) and len(kinds) == 1:
            margins |= {name: (max(lengths.values()) - n) // 2 for name, n in lengths.items()}
    return margins


def in_source(
    wanted: Mapping[str, str], options: Mapping[str, str], windows: Collection[str]
) -> dict[str, str]:
    """Return `wanted` with the columns that are read in place of their options."""
    return {n if n in windows else options.get(n, n): by for n, by in wanted.items()}


class _Alias:
    """This is a `Derived` column with the cells of another."""

    chunk_rows = sys.maxsize

    def __init__(self, column: str) -> None:
        self.needs = [column]

    def __call__(self, chunk: Chunk) -> pl.Series:
        return chunk.frame.get_column(self.needs[0])


class _Middle(_Alias):
    """This is a shorter window, cut from the letters of the longest one."""

    def __init__(self, column: str, margin: int, windows: Windows, read: ReadSpec) -> None:
        super().__init__(column)
        self._margin, self._length = margin, windows.length or 0
        self._missing = [*missing_spellings(read), "None"]

    def __call__(self, chunk: Chunk) -> pl.Series:
        if not self._margin:
            return super().__call__(chunk)
        cells = without(as_text(super().__call__(chunk)), self._missing)
        lengths, longest = cells.str.len_chars(), self._length + 2 * self._margin
        for row in (lengths < longest).arg_true():
            raise DataError(
                f"{chunk.location.of(row)}: {self.needs[0]!r} has {lengths[row]:,} letters, but "
                f"the ensemble's longest window has {longest:,}, and the others are its middle. "
                "Give that many, or chrom, start and end in their place."
            )
        return cells.str.slice(self._margin, self._length)
