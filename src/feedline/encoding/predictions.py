"""This module gives a model's answers for new rows, as frames and as a file."""

import gzip
import io
import operator
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import IO, Any

import polars as pl
from numpy.typing import NDArray

from feedline import atomic
from feedline.encoding.encoders import Encoders
from feedline.encoding.encoders.fitted import stage_new_rows
from feedline.encoding.encoders.labels import spell_answers
from feedline.encoding.reading.chunk import Omission
from feedline.encoding.schema import Schema
from feedline.encoding.staging.column import StagedColumn, text_of
from feedline.encoding.staging.spool import Spool
from feedline.encoding.staging.stage import ProgressCallback, silent
from feedline.errors import ArgumentError, WorkFailed
from feedline.search.formatting import printable
from feedline.table import Table

PredictFunction = Callable[[Sequence[Table]], Mapping[str, NDArray[Any]]]
"""A model maps rows, as each fold encodes them, to each label's probabilities or own units."""

_SEPARATORS = {".csv": ",", ".txt": ",", ".tsv": "\t", "": ","}
_BINARY = (".parquet", ".arrow")
_TYPED = (*_BINARY, ".jsonl")
_GROUP_CELLS = 1 << 23
"""A row group is held in memory, and may have a column for each of thousands of classes."""
_FORMULA = r"^\s*[=+@-]"
_HARMLESS = r"^\s*([+-]|[+-]([0-9][0-9.,]*|[.,][0-9]+)([eE][+-]?[0-9]+)?%?)\s*$"


@dataclass(frozen=True)
class Written:
    rows: int
    escaped: int
    """This counts the cells that a spreadsheet would have run as formulas."""


def predict_frames(
    encoders: Sequence[Encoders],
    source: Any,
    model: PredictFunction,
    *,
    rows: int = 1 << 16,
    progress: ProgressCallback | None = None,
    notice: Callable[[str], None] | None = None,
) -> Iterator[pl.DataFrame]:
    """Yield the meta columns, labels and probabilities of a path or a frame, `rows` at a time."""
    first, report = encoders[0], progress or silent
    unknown: list[Counter[str]] = [Counter() for _ in encoders]
    with Spool() as spool:
        stage = stage_new_rows(first.saved, source, spool, report, labels=False)
        meta = [stage[name] for name in first.saved.meta if name in stage.columns]
        # An image's path tells which row an answer is for. Embedding replaces the staged cells.
        inputs = first.schema.inputs.values()
        paths = {c.name: list(stage[c.name].texts()) for c in inputs if c.type == "image"}
        folds = [e.chunks(stage, counts) for e, counts in zip(encoders, unknown, strict=True)]
        done = 0
        for index, chunks in enumerate(zip(*folds, strict=True)):
            tables = [Table(chunk, copy=False) for chunk in chunks]
            carried = {column.name: _carried(column, index) for column in meta}
            carried |= {name: pieces[index] for name, pieces in paths.items()}
            for start in range(0, len(tables[0]), rows):
                part = slice(start, start + rows)
                answers = model([table.select(part) for table in tables])
                frame = _frame(first.schema, {n: c[part] for n, c in carried.items()}, answers)
                report("Predicting", done := done + len(frame), len(stage))
                yield frame
    if notice:
        for text in stage.reader.notices:
            if isinstance(text, Omission):
                notice(text)
        if empty := stage.reader.empty_rows:
            notice(f"Skipped {empty:,} row(s) of {stage.name} in which all cells are empty.")
        for name in first.saved.meta:
            if name not in stage.columns:
                notice(f"{stage.name} has no meta column {name!r} to carry along.")
        for text in first.unknown_notices(unknown[0]):
            notice(text)
        for text in first.outlier_warnings(reduce(operator.or_, unknown)):
            notice(text)


def _frame(
    schema: Schema, columns: dict[str, pl.Series], answers: Mapping[str, NDArray[Any]]
) -> pl.DataFrame:
    taken = {*columns, *schema.labels}
    for label in schema.labels.values():
        for name, values in spell_answers(label, answers[label.name]).items():
            while name != label.name and name in taken:
                name += "_"
            taken.add(name)
            columns[name] = values
    return pl.DataFrame(columns)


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


def _carried(column: StagedColumn, index: int) -> pl.Series:
    """A meta column keeps its type, unless the source's chunks disagree on it."""
    return column[index] if len(column.dtypes) == 1 else text_of(column[index])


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
    """polars cannot append to these formats, but it can stream parts into one file."""
    with tempfile.TemporaryDirectory() as folder:
        parts: list[Path] = []
        rows = 0
        for frame in frames:
            parts.append(Path(folder, f"{len(parts)}.arrow"))
            try:
                parts[-1].write_bytes(frame.write_ipc(None).getbuffer())
            except OSError as error:
                raise WorkFailed(
                    f"Cannot write to the temporary folder {Path(folder).parent}: "
                    f"{error.strerror}. Make room, or set TMPDIR to another folder."
                ) from error
            rows += len(frame)
        whole = pl.scan_ipc(parts, glob=False)
        group = max(_GROUP_CELLS // len(whole.collect_schema()), 1)
        sink: Any = _Sink(file)
        try:
            if ending == ".parquet":
                whole.sink_parquet(sink, row_group_size=group)
            else:
                whole.sink_ipc(sink, record_batch_size=group)
        finally:
            if sink.error:
                raise sink.error
    return rows


class _Sink(io.RawIOBase):
    """Keeps the system's error in writing to a file, of which polars passes on only the words."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.error: OSError | None = None

    def write(self, content: Any) -> int:
        try:
            return self._file.write(content)
        except OSError as error:
            self.error = error
            raise
