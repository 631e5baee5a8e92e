"""This module reads the split that a table names itself, in a column or in its files' names."""

import re
from collections import Counter
from collections.abc import Iterable

import numpy as np
import polars as pl

from feedline.errors import DataError, abridged, suggest
from feedline.tabular.encoding.cells.categories import Vocabulary, count_spellings
from feedline.tabular.encoding.cells.spelling import refuse
from feedline.tabular.encoding.cells.vectors import holds_vectors
from feedline.tabular.encoding.reading.listing import SPLIT_WORDS, split_in_name
from feedline.tabular.encoding.spec import SplitSpec
from feedline.tabular.encoding.splits.names import vocabulary, words_of
from feedline.tabular.encoding.splits.stratify import Codes
from feedline.tabular.encoding.staging.column import StagedColumn, text_of
from feedline.tabular.encoding.staging.spool import Piece
from feedline.tabular.encoding.staging.stage import Stage

UNUSED, TEST, TRAIN, VALIDATION = -3, -2, -1, 0
"""These are a row's sides. The validation rows of later folds count up from `VALIDATION`."""

_SIDES = {"train": TRAIN, "validation": VALIDATION, "test": TEST}
_BY_WORD = {word: _SIDES[split] for word, split in SPLIT_WORDS.items()}
_BY_CODE = {"0": TRAIN, "1": VALIDATION, "2": TEST}
_FLAGS = dict.fromkeys(vocabulary("1 true t yes y"), True) | dict.fromkeys(
    vocabulary("0 false f no n"), False
)
_FLAG_NAME = re.compile(
    r"(?i)(is|in|for)?[\W_]?(train|training|test|holdout|val|validation)[\W_]?(set|split|data)?"
)
"""A bare `test` may be a medical one, and `is_valid` may mark sound rows."""
_SUFFIX = rf"^({'|'.join(SPLIT_WORDS)})[ _-]?(data)?(set)?(\.(csv|tsv|txt|parquet|jsonl?|xlsx))?$"
_MOST_SPELLINGS = 12
_CODED_NAME = re.compile(r"(?i)(data[\W_]?)?split")
_USUAL_NAMES = vocabulary("split set subset dataset part partition fold usage stage phase test")


def may_name_splits(name: str) -> bool:
    return bool(_by_flag(name)) or not _USUAL_NAMES.isdisjoint(words_of(name)[-1:])


def _by_flag(name: str) -> dict[str, int]:
    """Return the side of each value, if the column is named as `is_test` or `is_train` is."""
    if not (match := _FLAG_NAME.fullmatch(name)) or not (match[1] or match[3] or _is_bare(name)):
        return {}
    side = _BY_WORD[match[2].lower()]
    other = TEST if side == TRAIN else TRAIN
    return _BY_WORD | {word: side if flag else other for word, flag in _FLAGS.items()}


def _is_bare(name: str) -> bool:
    return name.lower() == "train"


def has_split_name(piece: Piece) -> bool:
    if isinstance(piece, np.ndarray) or piece.dtype not in (pl.String, pl.Categorical, pl.Enum):
        return False
    return bool(_plain(text_of(piece)).is_in(list(_BY_WORD)).any())


def find_column(columns: Iterable[StagedColumn]) -> StagedColumn | None:
    """Return the column that names each row's split, if there is one."""
    found = list(filter(_names_splits, columns))
    if len(found) > 1:
        names = abridged([repr(column.name) for column in found])
        raise DataError(
            f"Several columns name the rows' splits: {names}. Choose one with --split "
            "column=COLUMN or data.split.column, or give the split random."
        )
    return next(iter(found), None)


def _names_splits(column: StagedColumn) -> bool:
    coded, by_word = _CODED_NAME.fullmatch(column.name), _by_flag(column.name) or _BY_WORD
    if (column.ready and not coded and by_word is _BY_WORD) or any(
        map(holds_vectors, column.dtypes)
    ):
        return False
    glance = column[0][:1], column[-1][-1:]
    if not may_name_splits(column.name) and not any(map(has_split_name, glance)):
        return False
    counts = count_spellings(map(_plain, column.texts()), _MOST_SPELLINGS) or Counter[str]()
    if coded and len(counts) > 1 and counts.keys() <= _BY_CODE.keys():
        if len(counts) < len(_BY_CODE):
            raise DataError(
                f"The column {column.name!r} numbers the rows' splits, and does not say which "
                f"number is the test. Say so in data.split, as in {{column: {column.name}, test: "
                f"[{min(counts, key=counts.__getitem__)}]}}, or give the split random."
            )
        return True
    if (
        _is_bare(column.name)
        and 2 * sum(counts[w] for w in _FLAGS if not _FLAGS[w]) > counts.total()
    ):
        return False  # A few rows that are marked `train` may be those who travel by one.
    sides = {by_word.get(word) for word in counts}
    if may_name_splits(column.name) and any("test" in word for word in counts):
        sides.add(TEST)  # As with `PublicTest`, which the user must then assign.
    return _holds_out(sides)


def _holds_out(sides: set[int | None]) -> bool:
    return TRAIN in sides and (TEST in sides or VALIDATION in sides)


def sides_of_files(stage: Stage) -> Codes | None:
    """Return each row's side, if the files are named for the splits."""
    origins = stage.locations.origins()
    sides = {origin: _SIDES.get(split_in_name(origin)) for origin in origins}
    found = set(sides.values())
    if not _holds_out(found) and not found >= {TEST, None}:
        return None
    if others := [origin for origin, side in sides.items() if side is None]:
        raise DataError(
            f"The files of {stage.name} are named for the splits, except {abridged(others)}. "
            "Rename or move those. To join all files and split them anew, give --split random, or "
            "data.split: random."
        )
    sizes = np.diff(stage.locations.starts, append=len(stage))
    return np.repeat(np.array([sides[origin] for origin in origins], np.int16), sizes)


def sides_of_column(column: StagedColumn, spec: SplitSpec) -> Codes:
    """Return each row's side, by the values that `spec` lists, or else by the splits' names."""
    listed = {
        value: side
        for side, values in ((VALIDATION, spec.validation), (TEST, spec.test))
        for value in (values if isinstance(values, list) else ())
    }
    if listed:
        wanted = Vocabulary(tuple(listed))
        found = np.concatenate([wanted.indices(cells) for cells in column.texts()])
        sizes = np.bincount(found[found >= 0], minlength=len(listed))
        if not sizes.all():
            value = wanted.classes[sizes.argmin()]
            known = pl.concat(cells.unique().head(1000) for cells in column.texts()).drop_nulls()
            raise DataError(
                f"data.split lists {value!r}, but no row with a label has that in the column "
                f"{column.name!r}. {suggest(value, known.unique().sort())}"
            )
        codes = np.array([TRAIN, *listed.values()], np.int16)
        return np.asarray(codes[found.clip(min=-1) + 1])
    flags = _by_flag(column.name) if column.read.rules.infers_split else {}
    parts, by_word = [], _BY_WORD | _BY_CODE | flags
    for start, piece in column.placed():
        sides = _plain(text_of(piece)).replace_strict(by_word, default=None)
        with column.blamed(start):
            refuse(
                sides.is_null(),
                "is not train, validation or test, nor 0, 1 or 2. Correct it, or name the column "
                "in data.split.column and list its values under data.split.validation and "
                "data.split.test. If the column names no splits, give --split random.",
            )
        parts.append(sides.cast(pl.Int16).to_numpy())
    return np.concatenate(parts)


def _plain(cells: pl.Series) -> pl.Series:
    return without_zero_decimals(cells.str.to_lowercase().str.replace(_SUFFIX, "${1}"))


def without_zero_decimals(cells: pl.Series) -> pl.Series:
    """7.0 is 7, as a program writes it once the column has a gap. 7,000 may be more."""
    return cells.str.replace(r"^(-?[0-9]+)[.,](00?|0{4,}(e\+00)?)$", "${1}")
