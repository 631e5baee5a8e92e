"""This module writes predictions to a file, in the format that its name asks for."""

import gzip
import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import polars as pl

from feedline.common import atomic
from feedline.common.formatting import printable
from feedline.errors import ArgumentError
from feedline.tabular.encoding.staging.column import text_of

_SEPARATORS = {".csv": ",", ".txt": ",", ".tsv": "\t", "": ","}
_BINARY = (".parquet", ".arrow")
_TYPED = (*_BINARY, ".jsonl")
_ROW_GROUP_BYTES = 128 << 20
"""A row group is held in memory, and so is the index, at 1 kB for each column of each group."""
_FORMULA = r"^\s*[=+@-]"
_HARMLESS = r"^\s*([+-]|[+-]([0-9][0-9.,]*|[.,][0-9]+)([eE][+-]?[0-9]+)?%?)\s*$"


@dataclass(frozen=True)
class Written:
    rows: int
    escaped: int
    """This counts the cells that a spreadsheet would have run as formulas."""


def write_predictions(
    frames: Iterable[pl.DataFrame], path: str | os.PathLike[str], *, raw: bool = False
) -> Written:
    """Write the format that the path's ending names. The file appears whole or not at all.

    Unless `raw` is set, text in a CSV or TSV that would run as a formula gets a leading `'`.
    """
    path = Path(path)
    name = path.name.lower()
    ending = Path(name.removesuffix(".gz")).suffix
    if path.is_dir() or ending not in (*_SEPARATORS, *_TYPED):
        raise ArgumentError(
            f"Cannot write predictions to {path}. Name a file that ends in .csv, .tsv, .jsonl, "
            ".parquet or .arrow."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.output(path) as file:
        if file.isatty() and (name.endswith(".gz") or ending in _BINARY):
            raise ArgumentError(
                f"{path} is a terminal, which cannot show this format. Name a file."
            )
        if not name.endswith(".gz"):
            return _write(frames, file, ending, raw)
        with gzip.open(file, "wb") as packed:
            return _write(frames, packed, ending, raw)


def escape_formulas(frame: pl.DataFrame, *, header: bool = True) -> tuple[pl.DataFrame, int]:
    """Put `'` before each cell and name that a spreadsheet would run, and count them.

    Numbers and a lone sign, as for a strand of DNA, stay as they are.

    >>> frame, count = escape_formulas(pl.DataFrame({"id": ["=1+1", "-5", "-"]}))
    >>> frame["id"].to_list(), count
    (["'=1+1", '-5', '-'], 1)
    """
    names, count = _escaped(pl.Series(frame.columns, dtype=pl.String))
    if not header:
        count = 0
    columns: dict[str, pl.Series] = {}
    for name, cells in zip(names, frame, strict=True):
        if cells.dtype in (pl.String, pl.Categorical, pl.Enum):
            cells, found = _escaped(cells.alias("cells").cast(pl.String))
            count += found
        while name in columns:
            name = f"'{name}"
        columns[name] = cells
    return pl.DataFrame(columns), count


def _escaped(cells: pl.Series) -> tuple[pl.Series, int]:
    runs = (cells.str.contains(_FORMULA) & ~cells.str.contains(_HARMLESS)).fill_null(False)
    count = int(runs.sum())
    return ("'" + cells).zip_with(runs, cells) if count else cells, count


def _write(frames: Iterable[pl.DataFrame], file: Any, ending: str, raw: bool) -> Written:
    if ending in _BINARY:
        return Written(_write_typed(frames, file, ending), 0)
    rows = escaped = 0
    for frame in frames:
        if ending == ".jsonl":
            frame = pl.DataFrame({c.name: text_of(c) if c.dtype == pl.Binary else c for c in frame})
            text = frame.write_ndjson()
        else:
            frame = pl.DataFrame({cells.name: _flat(cells.alias("cells")) for cells in frame})
            if not raw:
                frame, count = escape_formulas(frame, header=not rows)
                escaped += count
            text = frame.write_csv(include_header=not rows, separator=_SEPARATORS[ending])
        if file.isatty():
            text = "\t".join(printable(cells, lines=True) for cells in text.split("\t"))
        file.write(text.encode())
        rows += len(frame)
    return Written(rows, escaped)


def _flat(cells: pl.Series) -> pl.Series:
    """Return text in place of the types that a CSV cannot hold."""
    odd = cells.dtype.is_nested() or cells.dtype in (pl.Duration, pl.Binary)
    return text_of(cells) if odd else cells


def _write_typed(frames: Iterable[pl.DataFrame], file: IO[bytes], ending: str) -> int:
    """polars cannot append to these formats, and pyarrow can."""
    import pyarrow as pa

    parquet = ending == ".parquet"
    # Only polars has 128-bit integers, and all batches of an Arrow file must share a dictionary.
    lacking = (pl.Int128, pl.UInt128) if parquet else (pl.Int128, pl.UInt128, pl.Categorical)
    writer, held, size, rows = None, [], 0.0, 0
    with ExitStack() as stack:
        for frame in frames:
            held.append(pl.DataFrame([_storable(cells, lacking) for cells in frame]).to_arrow())
            if writer is None:
                schema = held[0].schema
                opened = _parquet_writer(file, schema) if parquet else pa.ipc.new_file(file, schema)
                writer = stack.enter_context(opened)
            size, rows = size + frame.estimated_size(), rows + len(frame)
            if size >= (_ROW_GROUP_BYTES if parquet else 0):
                writer.write_table(pa.concat_tables(held))
                held, size = [], 0
        if writer is not None and held:
            writer.write_table(pa.concat_tables(held))
    return rows


def _storable(cells: pl.Series, lacking: tuple[type, ...]) -> pl.Series:
    """Return the cells with text in place of the `lacking` types, also within lists and structs."""

    def replaced(dtype: Any) -> Any:
        if isinstance(dtype, pl.Struct):
            return pl.Struct({field.name: replaced(field.dtype) for field in dtype.fields})
        if isinstance(dtype, pl.Array):
            return pl.Array(replaced(dtype.inner), dtype.size)
        if isinstance(dtype, pl.List):
            return pl.List(replaced(dtype.inner))
        return pl.String if isinstance(dtype, lacking) else dtype

    return cells if (dtype := replaced(cells.dtype)) == cells.dtype else cells.cast(dtype)


def _parquet_writer(file: IO[bytes], schema: Any) -> Any:
    import pyarrow as pa
    import pyarrow.parquet as pq

    repetitive = [field.name for field in schema if not pa.types.is_floating(field.type)]
    return pq.ParquetWriter(file, schema, compression="zstd", use_dictionary=repetitive)
