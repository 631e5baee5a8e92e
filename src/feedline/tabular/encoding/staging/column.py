"""A staged column holds a source's cells, and names the location of a bad one."""

import copy
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np
import polars as pl

from feedline.errors import DataError
from feedline.tabular.encoding.cells.numbers import LARGEST, MarkEvidence
from feedline.tabular.encoding.cells.objects import is_value, needs_listing
from feedline.tabular.encoding.cells.sparse import Entries, is_sparse
from feedline.tabular.encoding.cells.spelling import (
    BadCell,
    Floats,
    Mask,
    as_text,
    missing_spellings,
    refuse,
    without,
)
from feedline.tabular.encoding.cells.vectors import holds_vectors
from feedline.tabular.encoding.reading.chunk import SourceLocations
from feedline.tabular.encoding.spec import ReadSpec
from feedline.tabular.encoding.staging.spool import Piece, PieceHandle, Spool

MAX_CELL_LENGTH = 10_000_000
MANY_COLUMNS = 1000
"""With more columns than this, the fixed cost of each counts, so numbers are handled in blocks."""
_BLOCK_VALUES = 1 << 16
_GLANCE = 32
_SAMPLE = 1000
_MANY_ROWS = 1000
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}\.[0-9]{3}")

ProgressCallback = Callable[[str, int, int | None], None]
"""The callback gets a step's name, how much of it is done, and its total if that is known."""


class Keep(Enum):
    """This says what must be kept of a column's cells."""

    VALUE = auto()
    """A chunk of plain numbers is kept as numbers, and one of typed dates or lists as it is."""
    NUMBER = auto()
    """The cells are kept as for `VALUE`, and then parsed as numbers."""
    DATE = auto()
    """Typed dates are kept as they are, and anything else as text."""
    TEXT = auto()
    """Each value's spelling is kept, with null where it is missing."""
    ALL = auto()
    """The file's own type is kept, and even the spellings of missing."""


class StagedColumn:
    """The column has a piece for each chunk of the source."""

    def __init__(
        self,
        name: str,
        keep: Keep,
        read: ReadSpec,
        locations: SourceLocations,
        spool: Spool,
        folder: Path,
        progress: ProgressCallback,
    ) -> None:
        self.name, self.keep, self.read = name, keep, read
        self.folder, self.progress = folder, progress
        self.evidence: defaultdict[str, MarkEvidence] = defaultdict(MarkEvidence)
        """The evidence is kept apart for each separator that the source's parts have."""
        self.dtypes: set[pl.DataType] = set()
        """The source gave its chunks these types."""
        self.spelled = True
        """If set, no piece has lost its spelling."""
        self.ready = True
        """If set, all pieces came as numbers that float32 can hold, and need no second look."""
        self.likely: dict[str, pl.DataType | None] = {}
        """Each separator maps to the type of number that all its text has plainly been so far."""
        self.longest_unlabelled = 0
        """The longest cell of the rows that were left out has this many characters."""
        self.blanks: Counter[str] = Counter()
        """This counts the words that stand for a missing value, if the column is a label."""
        self.unsupported: str | None = None
        """This tells of the first cell that is an object and no value, such as a dict."""
        self._locations, self._spool = locations, spool
        self._handles: list[PieceHandle] = []

    def __len__(self) -> int:
        return self._locations.rows

    def __iter__(self) -> Iterator[Any]:
        return map(self._spool.get, self._handles)

    def __getitem__(self, index: int) -> Any:
        return self._spool.get(self._handles[index])

    def append(self, cells: pl.Series) -> None:
        """Add the cells of the next chunk that `locations` has."""
        start = self._locations.starts[len(self._handles)]
        self.dtypes.add(dtype := cells.dtype)
        if isinstance(dtype, pl.Object) and self.read.rules.refuses_objects:
            self._note_objects(cells, start)
        piece: Piece
        if dtype.is_numeric() and self.keep in (Keep.VALUE, Keep.NUMBER):
            self.spelled = False
            piece = (cells if isinstance(dtype, pl.Float64) else cells.cast(pl.Float64)).to_numpy()
        else:
            piece = self._kept(
                nameless(cells), start, self._locations.separators[len(self._handles)]
            )
        self._handles.append(self._spool.put(piece))
        self.ready &= isinstance(piece, np.ndarray) and not np.count_nonzero(abs(piece) > LARGEST)
        if not self.ready and is_text(piece):
            with self.blamed(start):
                refuse(
                    text_of(piece).str.len_bytes() > MAX_CELL_LENGTH,
                    f"is longer than {MAX_CELL_LENGTH:,} bytes, which is the limit. Shorten it, "
                    "or leave the column out.",
                )

    def placed(self) -> Iterator[tuple[int, Any]]:
        """Yield each piece, after the number of its first row."""
        return zip(self._locations.starts, self, strict=False)

    def texts(self) -> Iterator[pl.Series]:
        return map(text_of, self)

    def sample(self) -> pl.Series:
        """Return the first cells that have a value, as text."""
        sample = pl.Series(dtype=pl.String)
        for cells in self.texts():
            sample.append(cells.drop_nulls().head(_SAMPLE - len(sample)))
            if len(sample) == _SAMPLE:
                break
        return sample

    def among(self, rows: Mask) -> Iterator[Any]:
        """Yield the pieces, with these rows only."""
        for start, piece in self.placed():
            kept = rows[start : start + len(piece)]
            yield piece.filter(kept) if isinstance(piece, pl.Series) else piece.compress(kept, 0)

    def convert(self, function: Callable[[Any], Piece], separator: str | None = None) -> None:
        """Put the function's result in the place of each piece. It may raise `BadCell`.

        With a `separator`, only the pieces from parts that have it are converted.
        """
        for index, start in enumerate(self._locations.starts):
            if separator in (None, self._locations.separators[index]):
                with self.blamed(start):
                    if (converted := function(piece := self[index])) is not piece:
                        self._handles[index] = self._spool.put(converted)

    def mapped(self, function: Callable[[Any], Piece]) -> "StagedColumn":
        """Return a column with the function's result for each piece."""
        other = copy.copy(self)
        other._handles = [self._spool.put(function(piece)) for piece in self]
        return other

    @contextmanager
    def blamed(self, start: int = 0) -> Iterator[None]:
        """Turn a `BadCell`, whose row counts from `start`, into the error that the user sees."""
        try:
            yield
        except BadCell as bad:
            index, row, where = self._locations.locate(start + bad.row)
            cell = str(text_of(self[index][row : row + 1])[0] or "")
            raise bad.located(where, self.name, cell) from None

    def refuse_objects(self) -> None:
        if self.unsupported:
            raise DataError(
                f"{self.unsupported}, which is no supported kind of cell. Give numbers, text, "
                "dates or lists, or leave the column out. Sparse rows must be one matrix, as "
                "scipy.sparse.vstack gives it, in a dict of columns."
            )

    def _note_objects(self, cells: pl.Series, start: int) -> None:
        if self.unsupported:
            return
        for row, cell in enumerate(cells.to_list(), start):
            if needs_listing(cell) or not is_value(cell):
                where, kind = self._locations.locate(row)[2], type(cell).__name__
                self.unsupported = f"{where}, column {self.name!r} holds an object ({kind})"
                return

    def _kept(self, cells: pl.Series, start: int, separator: str) -> Piece:
        if is_sparse(cells) and self.keep is not Keep.VALUE:
            raise DataError(
                f"The column {self.name!r} is a matrix, which can only be an input of the type "
                "vector. List it so under data.inputs, or leave it out."
            )
        if self.keep is Keep.ALL:
            return as_text(cells) if cells.dtype in (pl.String, pl.Object) else cells
        if self.keep is Keep.TEXT or (self.keep is Keep.DATE and not is_date(cells.dtype)):
            return cleaned(cells, self.read)
        if is_date(cells.dtype) or holds_vectors(cells.dtype):
            return cells
        evidence = self.evidence[separator]
        if (plain := _plain(cells, start, evidence)) is not None:
            numbers = plain
            if self.likely.get(separator, True):
                self.likely[separator] = _narrowest(cells, evidence)
        else:
            self.likely[separator], text = None, cleaned(cells, self.read)
            if (plain := _plain(text_of(text), start, evidence)) is None:
                return text
            numbers = plain
        self.spelled = False
        return numbers.to_numpy()


def side_by_side(columns: Sequence[StagedColumn], index: int) -> Iterator[tuple[slice, Floats]]:
    """Yield one chunk of number columns as arrays `[columns, rows]`, each after its columns."""
    step = max(_BLOCK_VALUES // len(columns[0][index]), 1)
    for start in range(0, len(columns), step):
        part = slice(start, start + step)
        yield part, np.array([column[index] for column in columns[part]])


def _narrowest(cells: pl.Series, evidence: MarkEvidence) -> pl.DataType | None:
    """Until the decimal mark is proven, a later 1.234 must come as text."""
    if "." in evidence.proof:
        return pl.Float64()
    whole = cells.cast(pl.Int64, strict=False).null_count() == cells.null_count()
    return pl.Int64() if whole else None


def _plain(cells: pl.Series, start: int, evidence: MarkEvidence) -> pl.Series | None:
    """Return the cells as numbers, if they are that whatever the rest of the column holds."""
    if cells.dtype != pl.String or cells.null_count() == len(cells):
        return None
    glance = cells.head(_GLANCE)
    for part in (glance, cells) if len(cells) > _MANY_ROWS else (cells,):
        numbers = part.cast(pl.Float64, strict=False)
        if numbers.null_count() > part.null_count():
            return None
    if "." in evidence.proof or _proves_point(enumerate(glance.to_list(), start), evidence):
        return numbers
    dotted = cells.str.contains(".", literal=True).arg_true().head(_GLANCE)
    if not len(dotted):
        evidence.bare = True
        return numbers
    placed = ((start + row, cells[row]) for row in dotted)
    return numbers if _proves_point(placed, evidence) else None


def _proves_point(cells: Iterable[tuple[int, str | None]], evidence: MarkEvidence) -> bool:
    for row, cell in cells:
        if cell and "." in cell and not _THOUSANDS.fullmatch(cell):
            evidence.proof["."] = row
            return True
    return False


def cleaned(cells: pl.Series, read: ReadSpec) -> pl.Series:
    """Return cells as text, with null where the value is missing.

    Many cells with few spellings come as an Enum, so that later passes work on small codes.
    """
    spellings = missing_spellings(read)
    much_text = len(cells) > _MANY_ROWS and cells.dtype == pl.String
    if not much_text or cells.head(_MANY_ROWS).n_unique() > _MANY_ROWS / 4:
        return without(as_text(cells), spellings)
    distinct = cells.unique().drop_nulls()
    if not (tidied := without(as_text(distinct), spellings)).equals(distinct):
        cells, distinct = cells.replace(distinct, tidied), tidied.unique().drop_nulls()
    return cells.cast(pl.Enum(distinct))


def nameless(cells: pl.Series) -> pl.Series:
    """polars takes a series' name for a pattern if it is like `*` or `^a$`."""
    return cells.alias("cells")


def is_date(dtype: pl.DataType) -> bool:
    return isinstance(dtype, (pl.Date, pl.Datetime))


def is_text(piece: Piece) -> TypeGuard[pl.Series]:
    return isinstance(piece, pl.Series) and piece.dtype in (pl.String, pl.Enum)


def text_of(piece: Piece) -> pl.Series:
    if is_text(piece):
        return piece if piece.dtype == pl.String else piece.cast(pl.String)
    return as_text(pl.Series(piece))


def absent(piece: Piece) -> Mask:
    """Return which rows have no value."""
    if isinstance(piece, pl.Series):
        return Entries.of(piece).absent() if is_sparse(piece) else piece.is_null().to_numpy()
    missing: Mask = np.isnan(piece)
    return missing if missing.ndim == 1 else np.asarray(missing.all(axis=1))
