"""This module infers the type of an input that has none in the experiment."""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np
import polars as pl

from feedline.encoding.cells.categories import CATEGORIES_UNASKED, count_spellings
from feedline.encoding.cells.dates import are_dates
from feedline.encoding.cells.spelling import Floats, without
from feedline.encoding.cells.vectors import are_vectors, holds_vectors
from feedline.encoding.column_types.sequence import AMINO_ACIDS, known_alphabet
from feedline.encoding.inference.numerals import holds_numbers
from feedline.encoding.spec import InputSpec
from feedline.encoding.staging import Piece, Stage, StagedColumn, absent, is_date, text_of
from feedline.errors import DataError

_FEWEST_IDS = 10
"""Fewer distinct values say nothing about whether they name the rows."""
_FEWEST_COUNTED = 20
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid)$|^id[\W_]|^(index|unnamed: 0)$)|[a-z]I[dD]$")
_SCALE_NAME = re.compile(
    r"^[xt]$|(?i:(^|[\W_])(time|second|minute|hour|day|week|month|year|age|dose|pos|position)s?$)"
)
"""Such a column measures something, even if it counts up. X is R's name for the row numbers."""
_WHOLE = r"^-?([0-9]+|[1-9][0-9]{0,2}([,. '][0-9]{3})+)([.,]00?)?$"
_WITH_UNIT = r"^[+-]?[0-9][0-9.,]*\s?[^0-9]{1,8}$"
_NUMBER, _CATEGORY = InputSpec(type="number"), InputSpec(type="category")


class LeftOut(Exception):
    """The argument says why a column that nobody asked for is no input."""


def infer_input(
    stage: Stage, name: str, notice: Callable[[str], None], *, listed: bool
) -> InputSpec:
    """A column that the user has `listed` is never left out."""
    column = stage[name]
    if any(map(is_date, column.dtypes)):
        return InputSpec(type="date")
    if any(map(holds_vectors, column.dtypes)):
        return _vectors(column, listed)
    remarks: list[str] = []
    categorical = any(dtype in (pl.Categorical, pl.Enum) for dtype in column.dtypes)
    if not categorical and holds_numbers(column, remarks.append, truths=True):
        if listed:
            return _NUMBER
        _require_values(column)
        if _numbers_rows(column, stage.unlabelled) and not _SCALE_NAME.search(name):
            raise LeftOut("an id that numbers the rows")
        if not (_ID_NAME.search(name) and _is_whole(column)):
            return _NUMBER
        remarks.append(f"{name!r} is taken as a category, since its name says that it is an id.")
    stage.spell([name])
    spec = _text_type(stage[name], listed)
    for remark in remarks:
        notice(remark)
    return spec


def _vectors(column: StagedColumn, listed: bool) -> InputSpec:
    lengths: Counter[int] = Counter()
    for piece in column:
        if isinstance(piece, pl.Series) and isinstance(piece.dtype, pl.List):
            lengths.update(dict(piece.list.len().drop_nulls().alias("").value_counts().iter_rows()))
    del lengths[0]
    # A few odd lengths are mistakes, which reading the vectors reports with their lines.
    if not listed and lengths and max(lengths.values()) < 0.9 * lengths.total():
        raise LeftOut("lists of different lengths")
    return InputSpec(type="vector")


def _require_values(column: StagedColumn) -> None:
    if all(absent(piece).all() for piece in column):
        raise LeftOut("no values")


def _numbers_rows(column: StagedColumn, left_out: int) -> bool:
    """Return whether it counts from 0 or 1, with no more gaps than rows were left out."""
    first = last = -1.0
    # A glance at the first rows spares most columns a pass over a whole piece.
    if (start := _whole(column[0][:_FEWEST_COUNTED])) is None or not (np.diff(start) > 0).all():
        return False
    for numbers in map(_whole, column):
        if numbers is None or not (np.diff(numbers, prepend=last) > 0).all():
            return False
        first, last = numbers[0] if first < 0 else first, numbers[-1]
    rows = len(column) + left_out
    return len(column) >= _FEWEST_COUNTED and last <= rows - (first == 0)


def _is_whole(column: StagedColumn) -> bool:
    return all(_whole(piece) is not None for piece in column)


def _whole(piece: Piece) -> Floats | None:
    """Return the piece's numbers, if they are whole, with or without a mark between thousands."""
    if isinstance(piece, np.ndarray):
        return None if (np.floor(piece) < piece).any() else piece
    cells = without(text_of(piece))
    if not cells.str.contains(_WHOLE).all():
        return None
    digits = cells.str.replace_all(r"[.,]00?$|[^0-9-]", "")
    return digits.cast(pl.Float64).to_numpy()


def _text_type(column: StagedColumn, listed: bool) -> InputSpec:
    sample = column.sample()
    if not len(sample):
        if listed:
            raise DataError(f"The column {column.name!r} is empty. Leave it out of data.inputs.")
        raise LeftOut("no values")
    digits = sample.str.contains("[0-9]").any()
    if digits and _mostly(are_dates(sample)):
        return InputSpec(type="date")
    if digits and _mostly(are_vectors(sample)):
        return InputSpec(type="vector")
    if (alphabet := known_alphabet(sample)) and _reads_as_sequence(sample, alphabet):
        return InputSpec(type="sequence", alphabet=alphabet)
    if listed:
        return _CATEGORY
    counts = count_spellings(column, CATEGORIES_UNASKED)
    distinct, cells = (len(counts), counts.total()) if counts else (sample.n_unique(), len(sample))
    scattered = _is_scattered(distinct, cells)
    if (scattered or counts is None) and _mostly(sample.str.contains(_WITH_UNIT)):
        raise LeftOut(f"numbers with a unit, such as {sample[0][:30]!r}, which must be removed")
    if scattered:
        raise LeftOut("an id or free text, since most values occur once")
    if counts is None:
        raise LeftOut(
            f"over {CATEGORIES_UNASKED:,} categories; max_categories keeps the most frequent"
        )
    return _CATEGORY


def _mostly(fits: pl.Series) -> bool:
    return bool(fits.sum() > fits.count() / 2)


def _reads_as_sequence(sample: pl.Series, alphabet: str) -> bool:
    """Genotypes such as AG are categories, and words such as PRIVATE are no proteins."""
    length, distinct = np.median(sample.str.len_bytes().to_numpy()), sample.n_unique()
    scattered = _is_scattered(distinct, len(sample))
    if alphabet == AMINO_ACIDS:
        letters = _mostly(sample.str.contains("^([A-Z*-]+|[a-z*-]{20,})$"))
        return bool(length >= 8 and letters and (distinct > 20 or scattered))
    return bool(length >= 8 or (length >= 4 and distinct > 20) or (length >= 3 and scattered))


def _is_scattered(distinct: int, cells: int) -> bool:
    return distinct >= _FEWEST_IDS and distinct > cells / 2
