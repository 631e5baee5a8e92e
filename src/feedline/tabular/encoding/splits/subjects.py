"""This module finds the column that identifies a subject with several rows.

A model must work for new subjects, such as patients, but for the same categories, such as cities.
The values cannot tell the two apart: a city's rows are as alike as a patient's. So the column's
name decides, and the values must agree with it. If the name says neither, the values look like a
subject's, and the choice would change the score, the column is in doubt.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from feedline.data.order.permutation import Permutation, Rows
from feedline.tabular.encoding.cells.sparse import is_sparse
from feedline.tabular.encoding.cells.spelling import Mask, missing_spellings
from feedline.tabular.encoding.splits.named import without_zero_decimals
from feedline.tabular.encoding.splits.names import vocabulary, words_of
from feedline.tabular.encoding.splits.stratify import Codes
from feedline.tabular.encoding.staging.column import MANY_COLUMNS, StagedColumn, is_date, text_of

_SUBJECTS = vocabulary(
    "subject subj sub sbj usubj patient pat participant proband person individual volunteer "
    "respondent interviewee user customer cust client subscriber visitor borrower applicant "
    "employee worker student pupil learner infant donor speaker talker signer writer athlete "
    "player mouse rat pig dog chick monkey specimen lesion paciente sujeto sujet usuario kunde "
    "email"
)
_SUBJECTS_IF_NUMBERED = vocabulary(
    "family household child mother member account driver author actor animal bird fish tree "
    "device machine engine unit battery session recording case cow pt ppt serial phone"
)
"""Such a column may also hold kinds or amounts, as a `device` that is `mobile`."""
_NOUNS = _SUBJECTS | _SUBJECTS_IF_NUMBERED
_SUBJECTS_OR_KINDS = vocabulary(
    "customer client user visitor subscriber borrower applicant employee worker student email"
)
"""A few words under such a name are kinds, as a `customer` that is `retail`."""
_BATCHES = vocabulary("sample biosample batch library replicate plate slide origident")
"""Rows that were measured together, as the cells of a sample. Their labels tell if that matters."""
_SUBJECT_IDS = vocabulary("pid mrn eid rid seqn uid username")
_OWN_NAMES = vocabulary("name fullname firstname lastname surname file filename")
_CATEGORIES = vocabulary(
    "category cat class type kind group grade level rank tier status state code label segment "
    "cluster zone area region district county province country nation city town village borough "
    "neighborhood neighbourhood suburb zip zipcode postcode postal location place market territory "
    "geo origin destination dest route line airport station port site store shop branch outlet "
    "warehouse office plant factory hospital clinic ward school department dept division team "
    "company brand make manufacturer vendor supplier seller merchant carrier airline provider "
    "product item sku article asin model series version variant style color colour size material "
    "genre movie film book song track game app page ad campaign channel source medium platform "
    "browser os language currency plan package service payment method mode reason topic course "
    "question task occupation job role industry sector education degree race ethnicity gender sex "
    "species breed variety crop drug treatment condition arm diagnosis disease gene chrom chr "
    "chromosome weather season period quarter year month week weekday day date hour minute second "
    "time step round stage phase wave visit fold age dose count number num quantity floor pos "
    "position"
)
"""These name what new rows share with the old ones, or a scale."""
_ID_WORDS = vocabulary("id ids uuid guid identifier")
_WORDS_AFTER_A_SUBJECT = vocabulary("no nr num nbr number code key name idx index hash")
_CODE = r"^[^0-9]{0,12}[0-9][0-9_.-]*[^0-9]{0,2}$|^[0-9a-fA-F-]{8,}$"
_QUANTITY = r"^[^A-Za-z0-9]{0,2}[0-9][0-9.-]*[^0-9]{0,2}$"
"""This finds `16GB`, `18-25` and `<10`, which have the form of a code too."""
_STEM = r"^(.*[0-9].*?)[-_./ ][A-Za-z]{0,7}[0-9]{1,3}(?:\.[a-z0-9]{3,4})?$"
"""This finds `P07` in `P07_visit2`. A stem without a digit, as in `NYC-001`, is a category."""

_FEWEST_SUBJECTS = 5
_FEWEST_IF_UNNAMED = 10
_SOME_REPEATS, _MANY_REPEATS = 0.02, 0.45
_ALIKE, _MUCH_ALIKE, _SAME = 0.2, 0.7, 0.9
_MOST_ROWS_COMPARED = 100_000
_MOST_TRAITS = 100
_FEWEST_CODES, _ROWS_FOR_CODES, _DIGITS_OF_A_CODE = 20, 20_000, 5


class _Name(Enum):
    """What a column's name says that its values are."""

    SUBJECT_ID = auto()
    SUBJECT = auto()
    SUBJECT_IF_NUMBERED = auto()
    BATCH = auto()
    OWN_ID = auto()
    """A plain `id` identifies whatever the table is about."""
    OWN_NAME = auto()
    """A plain `name` may be a person's or a product's."""
    OTHER_ID = auto()
    CATEGORY = auto()
    NOTHING = auto()


@dataclass(frozen=True)
class Groups:
    """The rows that have the same value in a column. A row without one is a group of its own."""

    column: str
    codes: Codes
    """Each row has its group's number."""
    blank: Mask

    @classmethod
    def of(cls, column: StagedColumn) -> "Groups":
        missing = missing_spellings(column.read)
        hashes, blanks = [], []
        for cells in column.texts():
            ids = cells.str.to_lowercase() if column.read.rules.infers_split else cells
            hashes.append(without_zero_decimals(ids).hash().to_numpy())
            blanks.append(cells.is_in(missing).fill_null(True).to_numpy())
        keys, blank = np.concatenate(hashes), np.concatenate(blanks)
        keys[blank] = np.flatnonzero(blank)
        return cls(column.name, np.unique(keys, return_inverse=True)[1], blank)

    @cached_property
    def sizes(self) -> Codes:
        """The rows of each value that the column has."""
        sizes = np.bincount(self.codes[~self.blank])
        return sizes[sizes > 0]

    @property
    def repeats(self) -> float:
        """The share of the rows whose value an earlier row has."""
        return float((self.sizes - 1).sum() / len(self.codes))

    def leading(self, values: Codes) -> Codes:
        """Return for each row the value of its group's first row."""
        return values[np.unique(self.codes, return_index=True)[1]][self.codes]

    def lie_within(self, parts: Codes) -> bool:
        return bool((parts == self.leading(parts)).all())

    def joined(self, copies: Codes) -> "Groups":
        """Join two groups if most rows of one are copies of the other's: a subject has two ids."""
        count = int(self.codes.max()) + 1
        pairs, shared = np.unique(self.codes * count + self.codes[copies], return_counts=True)
        own, other = np.divmod(pairs, count)
        same = (own != other) & (2 * shared > np.bincount(self.codes)[own])
        own, other, leaders = own[same], other[same], np.arange(count)
        while (leaders[own] != leaders[other]).any():
            lowest = np.minimum(leaders[own], leaders[other])
            np.minimum.at(leaders, own, lowest)
            np.minimum.at(leaders, other, lowest)
        return replace(self, codes=leaders[self.codes])

    def likeness(self, column: StagedColumn) -> float:
        """Return how alike two rows of a group are in this column: 0 by chance, and 1 if equal."""
        one, other = self._pairs
        values = _first_values(column)
        known = ~np.isnan(values)
        one, other = (rows[known[one] & known[other]] for rows in (one, other))
        _, codes, sizes = np.unique(values, return_inverse=True, return_counts=True)
        if not len(one) or len(np.unique(codes[known])) < 2:
            return 0.0
        if values.dtype.kind == "f":
            ranks = (sizes.cumsum() - sizes / 2)[codes]
            within, overall = np.mean((ranks[one] - ranks[other]) ** 2), 2 * ranks[known].var()
        else:
            within, overall = (
                np.mean(codes[one] != codes[other]),
                1 - sizes @ sizes / len(codes) ** 2,
            )
        likeness = float(1 - within / overall)
        return likeness if likeness > 4 / len(one) ** 0.5 else 0.0

    def have_similar(self, labels: Sequence[StagedColumn]) -> bool:
        return any(self.likeness(label) >= _ALIKE for label in labels[:_MOST_TRAITS])

    @cached_property
    def _pairs(self) -> tuple[Rows, Rows]:
        """Pair rows of a group at random, since neighbours in a file are alike anyway."""
        count = min(len(self.codes), _MOST_ROWS_COMPARED)
        rows = Permutation(count, key=0).between(0, count)
        rows = rows[self.codes[rows].argsort(kind="stable")]
        paired = self.codes[rows[:-1]] == self.codes[rows[1:]]
        return rows[:-1][paired], rows[1:][paired]


@dataclass(frozen=True)
class Found:
    subjects: Groups | None
    doubtful: Groups | None
    hidden: str | None
    """This is the error for a column whose subjects have a form that cannot group the rows."""


def may_name_subjects(name: str) -> bool:
    return _meaning(name) not in (_Name.CATEGORY, _Name.NOTHING)


def find_subjects(columns: Sequence[StagedColumn], labels: Sequence[StagedColumn]) -> Found:
    """Look for subjects among `columns`. A wide table is searched by its columns' names only."""
    sure, doubtful, hidden = [], [], None
    first_labels = [_first_values(label, _ROWS_FOR_CODES) for label in labels[:_MOST_TRAITS]]
    for column in columns:
        name = _meaning(column.name)
        if name is _Name.CATEGORY or (name is _Name.NOTHING and len(columns) > MANY_COLUMNS):
            continue
        if not _may_identify(column, name, first_labels):
            continue
        candidate = _Candidate(column, name, Groups.of(column), columns, labels)
        if candidate.groups.repeats < _SOME_REPEATS:
            hidden = hidden or candidate.hidden_subjects()
        elif candidate.is_what_is_predicted():
            continue
        elif candidate.is_subject():
            sure.append(candidate)
        elif candidate.is_in_doubt():
            doubtful.append(candidate)
    return Found(_foremost(sure), _foremost(doubtful), hidden)


@dataclass(frozen=True)
class _Candidate:
    column: StagedColumn
    name: _Name
    groups: Groups
    columns: Sequence[StagedColumn]
    labels: Sequence[StagedColumn]

    def is_subject(self) -> bool:
        if len(self.groups.sizes) < _FEWEST_SUBJECTS:
            return False
        match self.name:
            case _Name.SUBJECT_ID:
                return True
            case _Name.SUBJECT:
                if _holds_codes(self.column):
                    return not self._is_amount() and not self._is_small_count()
                noun = words_of(self.column.name)[0]
                if noun in _SUBJECTS_OR_KINDS:
                    return self._has_many or self._has_traits()
                return noun != "subject"  # A school's or a letter's subjects are words.
            case _Name.SUBJECT_IF_NUMBERED:
                return self._has_many and self._is_numbered() and not self._is_amount()
            case _Name.BATCH:
                return self._fixes_label() and self._names_batches()
            case _Name.OWN_ID:  # Joined files may each number their rows from 1.
                return self.label_likeness >= _ALIKE or self._has_traits()
            case _Name.OTHER_ID:
                return self._has_many and self.label_likeness >= _SAME and self._has_traits()
        return False

    def is_in_doubt(self) -> bool:
        if self.groups.repeats < _MANY_REPEATS or self.label_likeness < _ALIKE:
            return False
        if self.name is _Name.SUBJECT_ID:
            return True
        if self._fixes_label() and self._names_things():
            return True
        if self.name is _Name.OTHER_ID:
            return self._has_many
        if self.name is _Name.BATCH:
            return self._has_many and self._names_batches()
        named = self.name in (_Name.SUBJECT, _Name.OWN_NAME)
        named |= self.name is _Name.SUBJECT_IF_NUMBERED and len(words_of(self.column.name)) > 1
        return self._has_many and (named or self._is_numbered()) and self._has_traits()

    def hidden_subjects(self) -> str | None:
        """Look for an id that only a subject's first row has, or that ends in a row's number."""
        if self.name not in (_Name.SUBJECT_ID, _Name.SUBJECT, _Name.OWN_ID, _Name.OWN_NAME):
            return None
        cells = text_of(self.column[0][:_ROWS_FOR_CODES])
        if self.groups.blank.mean() >= _MANY_REPEATS and not self.groups.blank[0]:
            keys = pl.Series(np.cumsum(~self.groups.blank[: len(cells)]))
            found, fix = "only in their first rows, as merged cells do", "fill in the other rows"
        else:
            keys = cells.str.extract(_STEM)
            if keys.null_count() > len(keys) / 10:
                return None
            keys = keys.fill_null(cells)
            found = f"at the start of its values, as {keys[0]!r} in {cells[0]!r}"
            fix = "give that part a column of its own, named subject"
        codes = np.unique(keys.hash().to_numpy(), return_inverse=True)[1]
        inner = replace(self, groups=Groups(self.column.name, codes, np.zeros(len(codes), bool)))
        if not inner._has_many or inner.groups.repeats < _MANY_REPEATS:
            return None
        if inner.label_likeness < _ALIKE or not inner._has_traits(_MUCH_ALIKE):
            return None
        return (
            f"The column {self.column.name!r} seems to name subjects {found}. A subject's rows "
            "have similar labels, so a random split would give too good a score. If the model must "
            f"work for new subjects, {fix}. Otherwise give --split random (data.split: random)."
        )

    def is_what_is_predicted(self) -> bool:
        """If most classes belong to one subject each, the task is to recognise known subjects."""
        for label in self.labels:
            if (values := _first_values(label)).dtype.kind != "f":
                pairs = pl.DataFrame({"class": values, "group": self.groups.codes[: len(values)]})
                groups = pairs.group_by("class").agg(pl.col("group").n_unique())["group"]
                if (groups == 1).sum() > len(groups) / 2:
                    return True
        return False

    @cached_property
    def label_likeness(self) -> float:
        return max(map(self.groups.likeness, self.labels[:_MOST_TRAITS]))

    @property
    def _has_many(self) -> bool:
        return len(self.groups.sizes) >= _FEWEST_IF_UNNAMED

    def _fixes_label(self) -> bool:
        return self.groups.repeats >= _MANY_REPEATS and self.label_likeness >= _SAME

    def _names_things(self) -> bool:
        """Whether its name, or codes like P07, speak against a measure or a kind."""
        if self.name in (_Name.SUBJECT, _Name.BATCH):
            may_be_kinds = words_of(self.column.name)[0] in {*_SUBJECTS_OR_KINDS, "subject"}
            return not self._is_amount() and (_holds_codes(self.column) or not may_be_kinds)
        if _first_values(self.column).dtype.kind == "f" or _most_match(self.column, _QUANTITY):
            return False
        return len(self.groups.sizes) >= _FEWEST_SUBJECTS and _holds_codes(self.column)

    def _names_batches(self) -> bool:
        """A bare `batch` may hold sizes, and a bare `sample` kinds, such as soil and water."""
        if self._is_amount():
            return False
        if len(words_of(self.column.name)) > 1:
            return True
        if _first_values(self.column).dtype.kind == "f":
            return self._is_numbered()
        return _most_match(self.column, "[0-9_]")

    def _has_traits(self, likeness: float = _SAME) -> bool:
        """Whether another column is all but the same in a group's rows, as a patient's age is."""
        others = (c for c in self.columns[:_MOST_TRAITS] if c is not self.column and _is_flat(c))
        return any(self.groups.likeness(other) >= likeness for other in others)

    def _is_in_runs(self) -> bool:
        """Whether a group's rows follow each other, as when the subjects' files were joined."""
        return bool(np.count_nonzero(np.diff(self.groups.codes)) < 2 * len(self.groups.sizes))

    def _is_amount(self) -> bool:
        """Whether the numbers count something, as visitors: near ones are about as frequent."""
        values = _first_values(self.column)
        if values.dtype.kind != "f" or self._is_in_runs():
            return False
        sizes = np.unique(values[~np.isnan(values)], return_counts=True)[1]
        if len(sizes) < _FEWEST_SUBJECTS or sizes.max() <= 5 * sizes.min():
            return False
        is_smooth = np.mean(np.diff(sizes) ** 2) < sizes.var()
        return bool(is_smooth) and not self._has_traits()

    def _is_small_count(self) -> bool:
        """Whether a few numbers have nothing in common with their rows, as persons at a table."""
        if self._has_many or _first_values(self.column).dtype.kind != "f" or self._is_in_runs():
            return False
        return self.label_likeness < _ALIKE and not self._has_traits(_ALIKE)

    def _is_numbered(self) -> bool:
        """Whether the values are codes like P07 or 804117, or count things and measure none."""
        numbers = pl.concat(self.column.texts()).cast(pl.Float64, strict=False).drop_nulls()
        if not len(numbers):
            return _holds_codes(self.column)
        values, sizes = numbers.to_numpy(), self.groups.sizes
        low, high = values.min(), values.max()
        if len(f"{low:.0f}") == len(f"{high:.0f}") >= _DIGITS_OF_A_CODE:
            return self._has_traits()
        return bool(sizes.max() <= 5 * np.median(sizes) and high - low < 2 * len(sizes))


def _foremost(candidates: list[_Candidate]) -> Groups | None:
    """Prefer a family to its members, and otherwise the column that says most about the labels."""
    outer = [
        inner
        for inner in candidates
        if not any(
            len(other.groups.sizes) < len(inner.groups.sizes)
            and inner.groups.lie_within(other.groups.codes)
            for other in candidates
        )
    ]
    if len(outer) > 1:
        outer.sort(key=lambda candidate: -candidate.label_likeness)
    return outer[0].groups if outer else None


@lru_cache(maxsize=MANY_COLUMNS)
def _meaning(name: str) -> _Name:
    if not (words := words_of(name)):
        return _Name.NOTHING
    if "".join(words) in _OWN_NAMES:
        return _Name.OWN_NAME
    if words[-1].endswith("id") and words[-1][:-2] in _NOUNS:
        words[-1:] = words[-1][:-2], "id"
    rest = [word for word in words if word not in _ID_WORDS]
    if not rest:
        return _Name.OWN_ID
    is_id = words[0] in _ID_WORDS or words[-1] in _ID_WORDS
    if len(rest) > 1 and rest[-1] in _WORDS_AFTER_A_SUBJECT and rest[-2] in _NOUNS:
        rest.pop()
        is_id |= rest[-1] in _SUBJECTS and words != ["subject", "name"]
    if rest[-1] in _SUBJECT_IDS or (is_id and rest[-1] in _NOUNS):
        return _Name.SUBJECT_ID
    if len(rest) == 1 and rest[0] in _NOUNS and not any(map(str.isdigit, name)):
        return _Name.SUBJECT if rest[0] in _SUBJECTS else _Name.SUBJECT_IF_NUMBERED
    named = rest[:-1] if rest[-1] in _WORDS_AFTER_A_SUBJECT else rest
    if "".join(named) in _BATCHES or (is_id and rest[-1] in _BATCHES):
        return _Name.BATCH
    if is_id and rest[-1] in ("group", "cluster"):
        return _Name.OTHER_ID
    if len(rest) > 1 and rest[-1] in ("number", "num"):  # As in policy_number
        rest.pop()
    if rest[-1] in _CATEGORIES:
        return _Name.CATEGORY
    return _Name.OTHER_ID if is_id else _Name.NOTHING


def _may_identify(column: StagedColumn, name: _Name, labels: Sequence[NDArray[Any]]) -> bool:
    """A glance spares most columns a pass over all rows."""
    if not _is_flat(column) or any(map(is_date, column.dtypes)):
        return False
    if not isinstance(first := column[0], np.ndarray):
        return name is not _Name.NOTHING or _holds_codes(column)
    first = first[:1000]
    if name is not _Name.SUBJECT_ID and (np.floor(first) < first).any():
        return False
    if name is not _Name.NOTHING or (np.diff(first) >= 0).all():
        return True
    return _is_nominal(_first_values(column, _ROWS_FOR_CODES), labels)


def _is_nominal(numbers: NDArray[Any], labels: Sequence[NDArray[Any]]) -> bool:
    """Whether equal numbers have similar labels and near ones have not, unlike on any scale."""
    for label in labels:
        known = ~np.isnan(numbers) & ~np.isnan(label)
        _, codes, sizes = np.unique(numbers[known], return_inverse=True, return_counts=True)
        if not _FEWEST_CODES <= len(sizes) <= len(codes) - _FEWEST_CODES:
            continue
        values = label[known]
        if values.dtype.kind != "f":
            values = values == pl.Series(values).mode().min()
        means = np.bincount(codes, values) / sizes
        within = np.sum((values - means[codes]) ** 2) / (len(codes) - len(sizes))
        if within < values.var() / 2 and np.mean(np.diff(means) ** 2) > means.var():
            return True
    return False


def _holds_codes(column: StagedColumn) -> bool:
    return _most_match(column, _CODE)


def _most_match(column: StagedColumn, pattern: str) -> bool:
    cells = text_of(column[0][:1000]).drop_nulls()
    return bool(len(cells) and cells.str.contains(pattern).sum() >= 0.9 * len(cells))


def _is_flat(column: StagedColumn) -> bool:
    first = column[0]
    return bool(
        first.ndim == 1
        if isinstance(first, np.ndarray)
        else not (first.dtype.is_nested() or is_sparse(first))
    )


def _first_values(column: StagedColumn, rows: int = _MOST_ROWS_COMPARED) -> NDArray[Any]:
    """Return the first rows as numbers, with NaN where missing, or else as hashes of their text."""
    placed = takewhile(lambda item: item[0] < rows, column.placed())
    pieces = [piece for _, piece in placed]
    if all(isinstance(piece, np.ndarray) for piece in pieces):
        return np.concatenate(pieces)[:rows]
    return pl.concat(map(text_of, pieces)).head(rows).hash().to_numpy()
