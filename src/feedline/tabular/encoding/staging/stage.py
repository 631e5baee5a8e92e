"""This module reads a source's columns into the spool."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import polars as pl

from feedline.errors import DataError, suggest
from feedline.tabular.encoding.cells.sparse import densified, is_sparse
from feedline.tabular.encoding.cells.spelling import as_text, missing_spellings, without
from feedline.tabular.encoding.cells.typed import as_seconds, unwrapped
from feedline.tabular.encoding.reading.chunk import Chunk, SourceLocations
from feedline.tabular.encoding.reading.header import tidy_name
from feedline.tabular.encoding.reading.source import SourceReader
from feedline.tabular.encoding.spec import ReadSpec
from feedline.tabular.encoding.staging.column import (
    Keep,
    ProgressCallback,
    StagedColumn,
    is_text,
    nameless,
    text_of,
)
from feedline.tabular.encoding.staging.spool import Spool

__all__ = ["ProgressCallback", "Stage", "require_columns", "silent"]

_STEPS = 1000


def silent(step: str, done: int, total: int | None) -> None:
    """Show no progress."""


class Stage:
    """A stage holds the columns in `keeps`, without the rows that have none of the `labels`."""

    def __init__(
        self,
        reader: SourceReader,
        keeps: Mapping[str, Keep],
        read: ReadSpec,
        spool: Spool,
        progress: ProgressCallback,
        labels: Collection[str] = (),
        chunk_rows: int | None = None,
    ) -> None:
        self.name, self.read, self._chunk_rows = reader.name, read, chunk_rows
        self.reader, self._spool, self._progress, self._labels = reader, spool, progress, labels
        self.columns: dict[str, StagedColumn] = {}
        self._load(keeps)
        if not len(self) and self.unlabelled:
            raise DataError(
                f"No row of {self.name} has a value in {' or '.join(map(repr, labels))}. "
                "Give rows with labels, or name another label."
            )
        if not len(self):
            raise DataError(f"{self.name} is empty: it has column names but no rows. Add rows.")

    def __getitem__(self, name: str) -> StagedColumn:
        return self.columns[name]

    def __len__(self) -> int:
        return self.locations.rows

    def missing_label_advice(self) -> str:
        """Return a sentence to append if rows were left out for a label that may be a class."""
        blanks = sum((self[name].blanks for name in self._labels), Counter[str]())
        words = sorted(w for w in blanks if w.isalpha() and w not in self.read.missing)
        if not words:
            return ""
        word = max(words, key=blanks.__getitem__)
        return (
            f" {word!r} counts as missing, in {blanks[word]:,} row(s): if it is a class, "
            "list it under data.read.not_missing."
        )

    def spell(self, names: Iterable[str]) -> None:
        """Have these columns as text, reading again those that were taken for numbers."""
        names = list(names)
        if lost := [name for name in names if not self[name].spelled]:
            self._load(dict.fromkeys(lost, Keep.TEXT))
        for name in names:
            if self[name].dtypes != {pl.String()}:
                self[name].convert(lambda piece: piece if is_text(piece) else text_of(piece))

    def _load(self, keeps: Mapping[str, Keep]) -> None:
        self.locations, self.unlabelled = SourceLocations(), 0
        columns = {
            name: StagedColumn(
                name,
                keep,
                self.read,
                self.locations,
                self._spool,
                self.reader.folder,
                self._progress,
            )
            for name, keep in keeps.items()
        }
        stored = list(dict.fromkeys(map(tidy_name, [*keeps, *self._labels])))
        carried = {tidy_name(name) for name, keep in keeps.items() if keep is Keep.ALL}
        verbatim = dict.fromkeys(
            carried if self.read.rules.keeps_meta_verbatim else (), pl.String()
        )

        def likely(separator: str) -> dict[str, pl.DataType]:
            types = ((name, column.likely.get(separator)) for name, column in columns.items())
            return {tidy_name(name): dtype for name, dtype in types if dtype} | verbatim

        for chunk in _read_ahead(self.reader.chunks(stored, likely)):
            if self.read.rules.converts_rare_types:
                chunk = _in_plain_types(chunk, carried)
            chunk = _with_dense(chunk, {tidy_name(name) for name in self._labels})
            for labelled in self._labelled(chunk, columns).slices(self._chunk_rows):
                self.locations.append(labelled.location)
                cells = dict(zip(stored, labelled.frame, strict=True))
                for name, column in columns.items():
                    column.append(cells[tidy_name(name)])
            self._progress("Reading", int(chunk.done * _STEPS), _STEPS)
        self.columns |= columns

    def _labelled(self, chunk: Chunk, columns: Mapping[str, StagedColumn]) -> Chunk:
        kept: pl.Series | None = None
        for name in self._labels:
            cells = nameless(chunk.frame.get_column(tidy_name(name)))
            if not cells.dtype.is_numeric():
                spelled = as_text(cells)
                cells = without(spelled, missing_spellings(self.read))
                if name in columns and cells.null_count() > spelled.null_count():
                    blanks = spelled.filter(cells.is_null()).drop_nulls().value_counts()
                    columns[name].blanks.update(dict(blanks.iter_rows()))
            present = (cells.fill_nan(None) if cells.dtype.is_float() else cells).is_not_null()
            kept = present if kept is None else kept | present
        if kept is None or kept.all():
            return chunk
        self._note_unlabelled(chunk.frame.filter(~kept), columns)
        return chunk.only(kept)

    def _note_unlabelled(self, rows: pl.DataFrame, columns: Mapping[str, StagedColumn]) -> None:
        self.unlabelled += len(rows)
        for name, column in columns.items():
            cells = nameless(rows.get_column(tidy_name(name)))
            if cells.dtype not in (pl.String, pl.Categorical, pl.Enum) or not column.spelled:
                continue
            cells = as_text(cells).fill_null("")
            longest = int(cells.str.len_chars().to_numpy().max())
            column.longest_unlabelled = max(column.longest_unlabelled, longest)


def _in_plain_types(chunk: Chunk, carried: Collection[str]) -> Chunk:
    """Convert the rarer types. A duration or time that is only `carried` along stays one."""
    rare = pl.BaseExtension, pl.Duration, pl.Time
    if not any(issubclass(kind, rare) for kind in set(map(type, chunk.frame.dtypes))):
        return chunk
    columns = {cells.name: unwrapped(nameless(cells)) for cells in chunk.frame}
    plain = {name: c if name in carried else as_seconds(c) for name, c in columns.items()}
    return replace(chunk, frame=pl.DataFrame(plain))


def _with_dense(chunk: Chunk, names: Collection[str]) -> Chunk:
    columns = [densified(cells) for cells in map(chunk.frame.get_column, names) if is_sparse(cells)]
    return replace(chunk, frame=chunk.frame.with_columns(columns)) if columns else chunk


def _read_ahead(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Parse each chunk while the one before it is staged."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, chunks, None)
        while chunk := coming.result():
            coming = thread.submit(next, chunks, None)
            yield chunk


def require_columns(reader: SourceReader, wanted: Mapping[str, str]) -> None:
    """Refuse a source that lacks one of these columns. Each comes with what asks for it."""
    present = set(reader.columns)
    if lacking := [name for name in wanted if tidy_name(name) not in present]:
        first, others = lacking[0], ", ".join(map(repr, lacking[1:6]))
        own = reader.stored_columns
        spare = [name for name in own if name not in wanted] or own
        numbers = sum(name.lstrip("+-").replace(".", "", 1).isdecimal() for name in present)
        advice = reader.explain(first) or suggest(first, spare)
        message = f"{reader.name} has no column {first!r}, which {wanted[first]}. {advice}"
        if others:
            message += f" It also lacks {others}{' and more' if len(lacking) > 6 else ''}."
        if reader.numbered:
            message += (
                " A file without a header has its columns numbered from 1: give a number, or list "
                "the names in data.read.names. If a line names them, set data.read.header_line."
            )
        elif numbers:
            message += " If the header is missing, list the names in data.read.names."
        raise DataError(message)
