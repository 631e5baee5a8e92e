"""This module decides which spellings are the same category."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

import numpy as np
import polars as pl
from numpy.typing import NDArray

from feedline.tabular.encoding.cells.spelling import TRUTH, are_truths

UNKNOWN = -1
ABSENT = -2

CATEGORIES_UNASKED = 1_000
"""Beyond this, a column needs `max_categories`: each category is a column of the input matrix."""
MAX_CATEGORIES = 1_000_000
_FEWEST_LETTERS = 3
"""A spelling with fewer distinct letters may be a unit or a genotype, such as mW or aabb."""

# Without leading zeros: 007 and 7 are different codes.
_WHOLE = re.compile(r"-?(0|[1-9][0-9]*)([.,]0{1,2}|\.0{4,})?")
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]{1,3})?")


@dataclass(frozen=True)
class Vocabulary:
    """A vocabulary holds classes in a fixed order, each under its most frequent spelling.

    >>> Vocabulary.of({"10": 1, "9.0": 1, "9": 2}).classes
    ('9', '10')
    >>> Vocabulary.of({"yes": 2, "Yes": 1, "no": 1}).find("TRUE")
    1
    """

    classes: tuple[str, ...]
    aliases: tuple[str, ...] = ()
    """Each of these spellings stands for the class that it looks like."""

    @classmethod
    def merged(
        cls, counts: Mapping[str, int], most: int | None = None, others: Iterable[str] = ()
    ) -> "Vocabulary":
        """Make one class of all spellings that look alike. The `others` may only be aliases.

        >>> Vocabulary.merged({"low": 2, "Low.": 1, "high": 1}, others=["LOW", "none"])
        Vocabulary(classes=('high', 'low'), aliases=('LOW', 'Low.'))
        """
        names: dict[str, str] = {}
        totals: Counter[str] = Counter()
        for spelling in sorted(counts, key=lambda spelling: (-counts[spelling], spelling)):
            totals[names.setdefault(_plain(spelling), spelling)] += counts[spelling]
        aliases = {_composed(each) for each in (*counts, *others) if _plain(each) in names}
        return cls(cls.of(totals, most).classes, tuple(sorted(aliases - {*map(_composed, totals)})))

    @classmethod
    def of(cls, counts: Mapping[str, int], most: int | None = None) -> "Vocabulary":
        """Make the classes for these counts by spelling, or only the `most` frequent ones."""
        words = {spelling: n for spelling, n in counts.items() if spelling not in ("0", "1")}
        if are_truths(words) and len(set(map(_truth, words))) == 2:
            counts = words  # Beside true and false, `find` takes 1 and 0 for them.
        key = _key_for(counts)
        names: dict[object, str] = {}
        totals: Counter[str] = Counter()
        for spelling in sorted(counts, key=lambda spelling: (-counts[spelling], spelling)):
            totals[names.setdefault(key(spelling), _composed(spelling))] += counts[spelling]
        kept = sorted(totals, key=lambda name: (-totals[name], name))[:most]
        if are_truths(kept):
            return cls(tuple(sorted(kept, key=_truth)))
        numeric = all(map(_NUMBER.fullmatch, kept))
        return cls(tuple(sorted(kept, key=lambda name: (_number(name) if numeric else 0, name))))

    def find(self, spelling: str) -> int:
        """Return the index of the class that is spelled so or means the same, or `UNKNOWN`."""
        spelling = _composed(spelling)
        if spelling in self._by_spelling:
            return self._by_spelling[spelling]
        return self._by_meaning.get(_meaning(spelling), UNKNOWN)

    def indices(self, cells: pl.Series) -> NDArray[np.int32]:
        """Return each cell's class, or `UNKNOWN`, or `ABSENT`."""
        if isinstance(cells.dtype, pl.Enum):
            table = np.array([*map(self.find, cells.dtype.categories), ABSENT], np.int32)
            return table.take(cells.to_physical().cast(pl.Int32).fill_null(-1).to_numpy())
        distinct = cells.drop_nulls().unique()
        if not len(distinct):
            return np.full(len(cells), ABSENT, np.int32)
        found = pl.Series([self.find(spelling) for spelling in distinct.to_list()], dtype=pl.Int32)
        return cells.replace_strict(distinct, found, default=ABSENT).cast(pl.Int32).to_numpy()

    @cached_property
    def _by_spelling(self) -> dict[str, int]:
        found = {name: index for index, name in enumerate(self.classes)}
        plain = {_plain(name): index for name, index in found.items()} if self.aliases else {}
        for alias in self.aliases:
            meant = self._by_meaning.get(_meaning(_plain(alias)), UNKNOWN)
            found[alias] = plain.get(_plain(alias), meant)
        return found

    @cached_property
    def _by_meaning(self) -> dict[object, int]:
        meanings = [_meaning(name) for name in self.classes]
        binary = are_truths(self.classes)
        counts = Counter(meanings)
        return {
            meaning: index
            for index, meaning in enumerate(meanings)
            if meaning is not None and counts[meaning] == 1
            if not isinstance(meaning, bool) or binary
        }


def count_spellings(pieces: Iterable[pl.Series], most: int) -> Counter[str] | None:
    """Return how often each spelling occurs, or None if there are more than `most` of them."""
    counts: Counter[str] = Counter()
    for cells in pieces:
        found = cells.drop_nulls().alias("value").value_counts()
        if len(found) > most:
            return None
        counts.update(dict(found.iter_rows()))
        if len(counts) > most:
            return None
    return counts


def lookalikes(classes: Iterable[str]) -> tuple[str, str] | None:
    """Return two classes that differ only in case, width, spacing or a final period.

    The difference may be meant, as in the genotypes Aa and aa.
    """
    seen: dict[str, str] = {}
    for name in classes:
        if (first := seen.setdefault(_plain(name), name)) != name:
            return first, name
    return None


def are_misspelled(classes: Iterable[str]) -> bool:
    """Return whether all `lookalikes` are words in a usual case, and not codes whose case counts.

    >>> are_misspelled(["male", "MALE", "F", "F."]), are_misspelled(["male", "MALE", "Aa", "aa"])
    (True, False)
    """
    groups: dict[str, set[str]] = {}
    for name in classes:
        groups.setdefault(_plain(name), set()).add(_tidy(name))
    return all(
        len(set(filter(str.isalpha, plain))) >= _FEWEST_LETTERS
        and all(
            name in (name.lower(), name.upper(), name.title(), name.capitalize()) for name in names
        )
        for plain, names in groups.items()
        if len(names) > 1
    )


def whole_numbers(spellings: Collection[str]) -> dict[str, int] | None:
    """Return the value of each of a column's spellings, or None unless all are whole numbers.

    >>> whole_numbers(["+07", "1.000", "2.0e+00"])
    {'+07': 7, '1.000': 1, '2.0e+00': 2}
    >>> whole_numbers(["0,000", "7,000"]), whole_numbers(["0", "7,000"])
    ({'0,000': 0, '7,000': 7}, None)
    """
    if not all(map(_NUMBER.fullmatch, spellings)):
        return None
    commas = [spelling for spelling in spellings if "," in spelling]
    if commas and all(map(_THOUSANDS.fullmatch, commas)):
        return None
    values = {spelling: _number(spelling) for spelling in spellings}
    if any(abs(value) >= 10**18 or value != int(value) for value in values.values()):
        return None
    return {spelling: int(value) for spelling, value in values.items()}


def _key_for(spellings: Collection[str]) -> Callable[[str], object]:
    if are_truths(spellings):
        return _truth
    return _number if all(map(_WHOLE.fullmatch, spellings)) else _composed


def _plain(spelling: str) -> str:
    return _tidy(spelling).casefold()


def _tidy(spelling: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", spelling).rstrip(".").split())


def _composed(spelling: str) -> str:
    return unicodedata.normalize("NFC", spelling)


def _truth(spelling: str) -> bool:
    return TRUTH[spelling.lower()]


def _number(spelling: str) -> Decimal:
    return Decimal(spelling.replace(",", "."))


def _meaning(spelling: str) -> Decimal | bool | None:
    """True equals 1 and false equals 0, as keys of a dict too."""
    return _number(spelling) if _NUMBER.fullmatch(spelling) else TRUTH.get(spelling.lower())
