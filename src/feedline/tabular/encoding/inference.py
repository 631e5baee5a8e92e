"""This module infers the type of an input or a label that has none in the experiment."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import polars as pl

from feedline.errors import DataError
from feedline.tabular.encoding.cells.categories import (
    CATEGORIES_UNASKED,
    Vocabulary,
    are_misspelled,
    count_spellings,
    lookalikes,
    whole_numbers,
)
from feedline.tabular.encoding.cells.dates import COMPACT, SERIALS, are_dates
from feedline.tabular.encoding.cells.numbers import NOT_A_NUMBER, are_numbers
from feedline.tabular.encoding.cells.spelling import NO_NUMBER, BadCell, Floats, are_truths, without
from feedline.tabular.encoding.cells.tags import (
    SEPARATORS,
    are_numbered_tags,
    are_tags,
    have_repeats,
)
from feedline.tabular.encoding.cells.vectors import are_vectors, holds_vectors
from feedline.tabular.encoding.column_types.sequence import AMINO_ACIDS, known_alphabet
from feedline.tabular.encoding.reading.image_folder import DEFAULT_MODEL, IMAGE_NAME
from feedline.tabular.encoding.spec import EMBEDDED_TEXT, InputSpec
from feedline.tabular.encoding.staging.column import StagedColumn, absent, is_date, is_text, text_of
from feedline.tabular.encoding.staging.spool import Piece
from feedline.tabular.encoding.staging.stage import Stage
from feedline.tabular.encoding.tasks import matrix_rows

_MOST_CELLS = 5000
_MOST_CODES = 100
_MOST_UNEVEN_CODES = 20
_MANY_NUMBERS = 30
_FEW_WORDS = 5
_ENOUGH = 64
"""Distinct spellings beyond this many change no decision."""
_FEWEST_IDS = 10
"""Fewer distinct values say nothing about whether they name the rows."""
_FEWEST_COUNTED = 20
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid)$|^id[\W_]|^(index|unnamed: 0)$)|[a-z]I[dD]$")
_SCALE_NAME = re.compile(
    r"^[xt]$|(?i:(^|[\W_])(time|second|minute|hour|day|week|month|year|age|dose|pos|position)s?$)"
)
"""Such a column measures something, even if it counts up. X is R's name for the row numbers."""
_DATE_NAME = re.compile(r"(?i:(^|[\W_])(date|datetime|timestamp)([\W_]|$)|^day$)|[a-z]Date")
_DAY_NAME = re.compile(r"(?i)day$|(^|[\W_])(dt|ds|time|when)$")
"""Such a column may also count something, so its numbers are dates only if they ascend."""
_SHORT_YEAR = r"^\w{1,3}[-/. ]\w{1,3}[-/. ]([0-9]{2})(?:$|[ ,])"
_WHOLE = r"^-?([0-9]+|[1-9][0-9]{0,2}([,. '][0-9]{3})+)([.,]00?)?$"
_WITH_UNIT = r"^[+-]?[0-9][0-9.,]*\s?([^0-9]{1,8})$"
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_SPLIT_NAME = re.compile(r"(?i)(data[\W_]?)?split")
_SPLIT_WORD = re.compile(r"(?i)train(ing)?|val(id(ation)?)?|dev|test(ing)?|holdout")
_NUMBER, _CATEGORY = InputSpec(type="number"), InputSpec(type="category")


class LeftOut(Exception):
    """The argument says why a column that nobody asked for is no input."""


def infer_input(
    stage: Stage, name: str, notice: Callable[[str], None], *, listed: bool
) -> InputSpec:
    """A column that the user has `listed` is never left out."""
    column = stage[name]
    if not listed and stage.read.rules.leaves_out_non_inputs and (reason := _why_no_input(column)):
        raise LeftOut(reason)
    if not column.ready and any(map(is_date, column.dtypes)):
        return InputSpec(type="date")
    if not column.ready and any(map(holds_vectors, column.dtypes)):
        return _vectors(column, listed)
    remarks: list[str] = []
    has_marks = not column.ready and column.sample().str.contains(f"[0-9] *[{SEPARATORS}]").any()
    if has_marks and _holds_numbered_tags(column):
        return InputSpec(type="tags")
    if not _is_categorical(column) and holds_numbers(column, remarks.append, truths=True):
        if _holds_compact_dates(column):
            return InputSpec(type="date", format=COMPACT)
        if _holds_serial_dates(column):
            notice(
                f"{name!r} is taken as dates, in the numbers that a spreadsheet gives them. If it "
                "is a number, say so under data.inputs."
            )
            return InputSpec(type="date")
        if listed or _starts_with_fraction(column):
            return _NUMBER
        if all(absent(piece).all() for piece in column):
            raise LeftOut("no values")
        if _numbers_rows(column, stage.unlabelled) and not _SCALE_NAME.search(name):
            raise LeftOut("an id that numbers the rows")
        if not _ID_NAME.search(name) or any(_whole(piece) is None for piece in column):
            return _NUMBER
        remarks.append(f"{name!r} is taken as a category, since its name says that it is an id.")
    stage.spell([name])
    spec = _text_type(stage[name], listed)
    for remark in remarks:
        notice(remark)
    return spec


def infer_spellings(
    column: StagedColumn, spec: InputSpec, notice: Callable[[str], None]
) -> InputSpec:
    """Decide whether a category's spellings that look alike are one class."""
    counts = count_spellings(column, 2 * CATEGORIES_UNASKED)
    if not counts or not (pair := lookalikes(classes := Vocabulary.of(counts).classes)):
        return spec
    merges = column.read.rules.merges_spellings and are_misspelled(classes)
    taken, other = ("one class", "two") if merges else ("two classes", "one")
    notice(
        f"{column.name!r} has both {pair[0][:60]!r} and {pair[1][:60]!r}, which count as {taken}. "
        f"If they are {other}, list it under data.inputs as {{type: category, merge_spellings: "
        f"{str(not merges).lower()}}}."
    )
    return spec.model_copy(update={"merge_spellings": True}) if merges else spec


def _is_categorical(column: StagedColumn) -> bool:
    return any(isinstance(dtype, (pl.Categorical, pl.Enum)) for dtype in column.dtypes)


def _holds_compact_dates(column: StagedColumn) -> bool:
    """Return whether all numbers are like 20240131, under a name that suits a date."""
    is_named = _DATE_NAME.search(column.name) or _DAY_NAME.search(column.name)
    if not (is_named and column.read.rules.infers_serial_dates and len(column.sample())):
        return False
    return all(
        cells.str.contains("^(19|20)[0-9]{6}$").all()
        and not cells.str.to_date(COMPACT, strict=False).has_nulls()
        for cells in map(pl.Series.drop_nulls, column.texts())
    )


def _holds_serial_dates(column: StagedColumn) -> bool:
    is_named = _DATE_NAME.search(column.name)
    if not ((is_named or _DAY_NAME.search(column.name)) and column.read.rules.infers_serial_dates):
        return False
    last = -np.inf
    for cells in column.texts():
        days = cells.drop_nulls().str.replace(",", ".").cast(pl.Float64, strict=False)
        if not days.is_between(*SERIALS, closed="left").all(ignore_nulls=False):
            return False
        if not is_named and len(days):
            if days[0] < last or not days.is_sorted():
                return False
            last = days[-1]
    return len(column.sample()) > 0


def _starts_with_fraction(column: StagedColumn) -> bool:
    """If so, the column is neither empty nor an id, and a wide table is spared the other checks."""
    return column.ready and float(column[0][0]) % 1 > 0


def _why_no_input(column: StagedColumn) -> str | None:
    if _PANDAS_INDEX.fullmatch(column.name):
        return "the index that pandas saved"
    for dtype in column.dtypes:
        if dtype.is_nested() and not holds_vectors(dtype) and not _holds_words(dtype):
            return f"values of the type {dtype}, which need an encoder of your own"
    if not any(map(holds_vectors, column.dtypes)) and _holds_splits(column):
        return "the names of the rows' splits"
    return None


def _holds_words(dtype: pl.DataType) -> bool:
    return isinstance(dtype, pl.List | pl.Array) and dtype.inner in (
        pl.String,
        pl.Categorical,
        pl.Enum,
    )


def _holds_splits(column: StagedColumn) -> bool:
    named = _SPLIT_NAME.fullmatch(column.name)
    if not named and (
        column.ready or not all(map(_SPLIT_WORD.fullmatch, column.sample().unique()))
    ):
        return False
    values = count_spellings(column.texts(), 3) or ()
    if named and set(values) <= {"0", "1", "2"}:
        return len(values) > 1
    training = any(value.lower().startswith("train") for value in values)
    return training and len(values) > 1 and all(map(_SPLIT_WORD.fullmatch, values))


def _distinct_cells(column: StagedColumn) -> list[str]:
    """The first rows would not do, since a sorted table may have single tags there."""
    cells: dict[str, None] = {}
    for piece in column if column.read.rules.infers_multilabel else ():
        distinct = piece.unique(maintain_order=True) if is_text(piece) else text_of(piece)
        cells |= dict.fromkeys(text_of(distinct.drop_nulls()[:_MOST_CELLS]).to_list())
        if len(cells) >= _MOST_CELLS:
            break
    return list(cells)


def _holds_tags(column: StagedColumn) -> bool:
    """An input's words between spaces are text, however few there are."""
    cells = _distinct_cells(column)
    return bool(re.search(rf"[{SEPARATORS}\[]", "".join(cells))) and are_tags(cells)


def _holds_numbered_tags(column: StagedColumn) -> bool:
    return are_numbered_tags(cells := _distinct_cells(column)) and not matrix_rows(cells)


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


def _numbers_rows(column: StagedColumn, left_out: int) -> bool:
    """Return whether it counts from 0 or 1, with no more gaps than rows were left out."""
    first = last = -1.0
    # A glance at the first rows spares most columns a pass over a whole piece.
    start = column[0][:_FEWEST_COUNTED]
    start = start if isinstance(start, np.ndarray) else _whole(start)
    if start is None or not all(a < b for a, b in pairwise(start.tolist())):
        return False
    for numbers in map(_whole, column):
        if numbers is None or not (np.diff(numbers, prepend=last) > 0).all():
            return False
        first, last = numbers[0] if first < 0 else first, numbers[-1]
    rows = len(column) + left_out
    return len(column) >= _FEWEST_COUNTED and last <= rows - (first == 0)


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
        _refuse_torn_years(column)
        return InputSpec(type="date")
    if digits and _mostly(are_vectors(sample)):
        return InputSpec(type="vector")
    if (alphabet := known_alphabet(sample)) and _reads_as_sequence(sample, alphabet):
        return InputSpec(type="sequence", alphabet=alphabet)
    if not _mostly(are_numbers(sample)) and _holds_tags(column):
        return InputSpec(type="tags")
    if listed:
        return _CATEGORY
    counts = count_spellings(column, CATEGORIES_UNASKED)
    distinct, cells = (len(counts), counts.total()) if counts else (sample.n_unique(), len(sample))
    scattered = _is_scattered(distinct, cells)
    if (scattered or counts is None) and _have_unit(sample):
        raise LeftOut(f"numbers with a unit, such as {sample[0][:30]!r}, which must be removed")
    if scattered and _mostly(sample.str.contains(IMAGE_NAME)):
        raise LeftOut(f"paths of images, which {{type: image, embed: {DEFAULT_MODEL}}} would use")
    if scattered and _mostly(sample.str.contains(r"\p{L}\W*\s\W*\p{L}|\p{Lo}{3}")):
        raise LeftOut(f"free text, which {EMBEDDED_TEXT} would use")
    if scattered and _mostly_unique(column):
        raise LeftOut("an id or free text, since most values occur once")
    if scattered and counts is not None:
        raise LeftOut("an id, since its values have fewer than two rows each on average")
    if counts is None:
        raise LeftOut(
            f"over {CATEGORIES_UNASKED:,} categories; max_categories keeps the most frequent"
        )
    return _CATEGORY


def _refuse_torn_years(column: StagedColumn) -> None:
    """Refuse two-digit years on both sides of 69, which would be read a century apart."""
    if not column.read.rules.refuses_torn_years:
        return
    years = column.sample().str.extract(_SHORT_YEAR).cast(pl.Int8)
    if (before := years.filter(years.is_between(55, 68)).max()) and years.is_between(69, 85).any():
        raise DataError(
            f"The dates in {column.name!r} have years of two digits, of which {before!s} would be "
            f"20{before!s} and 69 would be 1969. Write the years with four digits, or leave the "
            "column out."
        )


def _mostly_unique(column: StagedColumn) -> bool:
    """The first rows cannot tell, since the repeats of many values may be far apart."""
    hashes = pl.concat(cells.drop_nulls().hash() for cells in column.texts())
    return _mostly(hashes.unique_counts() == 1)


def _have_unit(sample: pl.Series) -> bool:
    """A unit recurs, unlike the letters of an id such as 7590-VHVEG."""
    units = sample.str.extract(_WITH_UNIT).drop_nulls()
    return len(units) > len(sample) / 2 and units.n_unique() <= min(_FEW_WORDS, len(units) / 2)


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


def infer_label(column: StagedColumn, notice: Callable[[str], None]) -> str:
    if _holds_numbered_tags(column):
        return "multilabel"
    if _is_categorical(column) or not holds_numbers(column, notice, truths=False):
        return "multilabel" if _is_multilabel(column, notice) else "category"
    spellings = count_spellings(column, 2 * _MOST_CODES)
    if spellings is None or not (values := whole_numbers(spellings.keys() - NO_NUMBER)):
        return "number"
    counts: Counter[int] = Counter()
    for spelling, value in values.items():
        counts[value] += spellings[spelling]
    if len(counts) <= 2:
        return "category"
    taken, other = ("category", "number") if are_class_codes(counts) else ("number", "category")
    if taken == "category" or len(counts) <= _MOST_UNEVEN_CODES:
        notice(
            f"The label {column.name!r} has {len(counts)} whole values from {min(counts)} to "
            f"{max(counts)}, and is taken as a {taken}. If it is a {other}, say so under "
            "data.labels."
        )
    return taken


def _is_multilabel(column: StagedColumn, notice: Callable[[str], None]) -> bool:
    if not (cells := _distinct_cells(column)):
        return False
    rows = matrix_rows(cells)
    # Without brackets, two values may be a genotype or a number.
    if rows and max(map(len, rows)) > (1 if cells[0].startswith("[") else 2):
        if not all(row.count(1) == 1 and row.count(0) == len(row) - 1 for row in rows):
            return True
        notice(
            f"The label {column.name!r} has exactly one 1 in each row, so it is taken as a "
            "category. If its columns are separate tasks, give it the type multilabel."
        )
        return False
    if not _mostly(are_vectors(pl.Series(cells))):
        return are_tags(cells)
    lists = [re.findall(r"[^\s,;\[\]]+", cell) for cell in cells]
    sizes = set(map(len, lists))
    if len(sizes) > 1 and "." not in "".join(cells) and not have_repeats(lists):
        return True  # They are lists of the classes' numbers.
    if 1 < max(sizes) < len(cells) and not _are_ranges(lists):
        raise DataError(
            f"The label {column.name!r} has {max(sizes)} values in a row, and not only 0 and 1. If "
            "each is a label, give each a column of its own. If they are tags, give the label the "
            "type multilabel under data.labels, and if each combination is one class, category."
        )
    return False


def _are_ranges(lists: list[list[str]]) -> bool:
    """Return whether these are the bounds of bins, such as [0, 10] and [10, 20]."""
    if any(len(each) != 2 for each in lists):
        return False
    bounds = pl.Series(np.ravel(lists)).cast(pl.Float64, strict=False).to_numpy().reshape(-1, 2)
    return bool((np.diff(bounds[bounds[:, 0].argsort()].ravel()) >= 0).all())


def are_class_codes(counts: Mapping[int, int]) -> bool:
    """Return whether whole numbers with these counts name classes, and do not measure something.

    Codes start at 0 or 1 and leave few gaps. A score or a count has one peak and thin tails.

    >>> are_class_codes(dict.fromkeys(range(10), 180))
    True
    >>> are_class_codes({1: 20, 2: 163, 3: 1457, 4: 880, 5: 175})
    False
    """
    values = sorted(counts)
    sizes = [counts[value] for value in values]
    span = values[-1] - values[0] + 1
    if values[0] not in (-1, 0, 1) or span > 1.5 * len(values) or sum(sizes) < 3 * len(values):
        return False
    if len(values) > _MOST_UNEVEN_CODES:
        return span == len(values) <= _MOST_CODES and max(sizes) <= 1.5 * min(sizes)
    return len(values) < 5 or max(sizes) < 5 * min(sizes) or not _has_one_peak(sizes)


def _has_one_peak(sizes: list[int]) -> bool:
    peak = sizes.index(max(sizes))
    steps = [*pairwise(sizes[peak:]), *pairwise(sizes[peak::-1])]
    # A count varies by about its square root by chance alone.
    return all(outer <= inner + 2 * (inner + outer) ** 0.5 for inner, outer in steps)


@dataclass
class _Census:
    numbers: int = 0
    words: int = 0
    distinct_numbers: set[str] = field(default_factory=set)
    distinct_words: set[str] = field(default_factory=set)
    first_word: tuple[int, str] = 0, ""

    def add(self, cells: pl.Series, start: int) -> None:
        distinct, counts = cells.alias("cell").value_counts()
        distinct = text_of(distinct)
        numeric = are_numbers(distinct)
        words = distinct.filter(~numeric)
        if len(words) and not self.words:
            row = text_of(cells).is_in(words.implode()).arg_true()[0]
            self.first_word = start + row, cells[row]
        self.words += int(counts.filter(~numeric).sum())
        self.numbers += int(counts.filter(numeric).sum())
        self.distinct_numbers.update(distinct.filter(numeric).head(_ENOUGH))
        self.distinct_words.update(words.head(_ENOUGH))

    def strays(self) -> bool:
        """Return whether the words are mistakes among numbers, and not values like 3+ or X."""
        cells = self.numbers + self.words
        if self.words >= self.numbers:
            return False
        if self.words <= max(1, cells // 50):
            return True
        varied = len(self.distinct_numbers) > min(_MANY_NUMBERS, self.numbers // 2)
        return varied and (self.words <= cells // 10 or len(self.distinct_words) <= _FEW_WORDS)


def holds_numbers(column: StagedColumn, notice: Callable[[str], None], *, truths: bool) -> bool:
    """Stray text among numbers is refused. With `truths`, true and false count as 1 and 0."""
    if column.ready:
        return True
    census = _Census()
    for start, piece in column.placed():
        if isinstance(piece, np.ndarray):
            present = piece[~np.isnan(piece)]
            census.numbers += len(present)
            if len(census.distinct_numbers) <= _MANY_NUMBERS:
                census.distinct_numbers.update(map("{:g}".format, np.unique(present)[:_ENOUGH]))
        else:
            census.add(piece if is_text(piece) else text_of(piece), start)
        if census.words > len(column) / 2 and not are_truths(census.distinct_words):
            break
    if not census.words:
        return census.numbers > 0
    if are_truths(census.distinct_words) and census.distinct_numbers <= {"0", "1"}:
        return truths
    row, word = census.first_word
    if census.strays():
        with column.blamed():
            raise BadCell(row, NOT_A_NUMBER)
    if census.numbers > census.words:
        notice(f"{column.name!r} is read as text: it has numbers, but also {word[:60]!r}.")
    return False
