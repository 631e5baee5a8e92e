"""This module reads cells that hold sets of tags, such as `a;b` or `['a', 'b']`."""

import ast
import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from statistics import fmean, median

import numpy as np
import polars as pl
from numpy.typing import NDArray

SEPARATORS = "|;,"
_WEAK_SEPARATORS = "/+& "
"""Most cells with one of these are single values, so it takes more to count as a separator."""
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_EMPTY = r"set\(\)|character\(0\)"
LIST = rf"""[\[{{](?:{_QUOTED}|[^\[\]{{}}'"])*[\]}}]|c?\((?:{_QUOTED}|[ ,])*\)|{_EMPTY}"""
"""A list, a set or a tuple of text, as Python, NumPy, R, JSON or PostgreSQL spell it."""
_LIST, _MAPPING = re.compile(LIST), re.compile(rf"\{{\s*(?:{_QUOTED})\s*:")
_NUMBERS = re.compile(r"[0-9]+[;|,\s][0-9;|,\s]+")
_SHORT_NUMBERS = re.compile(r"[1-9]?[0-9](, ?[1-9]?[0-9])*")
NO_TAG = (
    "None",
    "null",
    "NULL",
    "nan",
    "NaN",
    "(",
    "c(",
    ")",
    "()",
    "c()",
    "set()",
    "character(0)",
)
"""In a list, these are no tags unless they are quoted."""
_PLACEHOLDERS = ("-", "--", "---", ".")
"""Annotation tools write such a cell for a row without tags."""
_FREE_SHARE, _FREE_BETWEEN_COMMAS, _FEWEST_SORTED = 0.3, 0.7, 5
_MOST_WORDS = 3
"""Longer pieces between commas are clauses."""


def tag_pattern(separator: str, *, in_list: bool) -> str:
    """Return the regular expression of one tag, which onnxruntime reads as Python does."""
    marks = "".join(f"\\x{ord(mark):02x}" for mark in separator + (",[]{}" if in_list else ""))
    bare = rf"[^\s{marks}](?:[^{marks}]*[^\s{marks}])?"
    return rf"""{_QUOTED}|[^\s'"{marks}](?:[^'"{marks}]*[^\s'"{marks}])?""" if in_list else bare


def is_list(cell: str) -> bool:
    return bool(_LIST.fullmatch(cell))


def split_tags(cell: str, separator: str) -> list[str]:
    """Return a cell's tags in their order.

    >>> split_tags("big; dark red;", ";"), split_tags("['Paris, TX', 7, None]", ";")
    (['big', 'dark red'], ['Paris, TX', '7'])
    """
    if cell in _PLACEHOLDERS:
        return []
    tags = re.findall(tag_pattern(separator, in_list=(in_list := is_list(cell))), cell)
    if in_list:
        tags = [_unquoted(tag).strip() for tag in tags if tag not in NO_TAG]
    return [unicodedata.normalize("NFC", tag) for tag in tags if tag]


def _unquoted(tag: str) -> str:
    if tag[0] not in "'\"":
        return tag
    if "\\" in tag:
        with suppress(ValueError, SyntaxError):
            return str(json.loads(tag) if tag[0] == '"' else ast.literal_eval(tag))
    return tag[1:-1]


def separator_of(cells: Collection[str]) -> str:
    """Return the mark between tags. A rarer mark wins over a comma, which a tag may contain."""
    plain = [cell for cell in cells if not is_list(cell)]
    for mark in filter("".join(plain).__contains__, SEPARATORS + _WEAK_SEPARATORS):
        if mark in SEPARATORS or _are_combinations([split_tags(cell, mark) for cell in plain]):
            return mark
    return "|" if any(";" in cell for cell in cells) else ";"


def count_tags(cells: Mapping[str, int], separator: str) -> Counter[str]:
    """Return in how many rows each tag occurs, given the number of rows with each cell."""
    counts: Counter[str] = Counter()
    for cell, rows in cells.items():
        counts.update(dict.fromkeys(split_tags(cell, separator), rows))
    return counts


def most_frequent(counts: Mapping[str, int], most: int) -> tuple[str, ...]:
    """Return that many tags, sorted by name, or by value if they are whole numbers."""
    kept = sorted(counts, key=lambda tag: (-counts[tag], tag))[:most]
    return tuple(sorted(kept, key=lambda tag: (len(tag) if tag.isdecimal() else np.inf, tag)))


def multi_hot(
    cells: pl.Series, tags: Sequence[str], separator: str
) -> tuple[NDArray[np.bool_], int]:
    """Return which of the `tags` each cell has, and how many cells have another one."""
    cells = cells.fill_null("")
    distinct, places = cells.unique(), {tag: place for place, tag in enumerate(tags)}
    hot = np.zeros((len(distinct), len(tags) + 1), bool)
    for row, cell in enumerate(distinct):
        hot[row, [places.get(tag, -1) for tag in split_tags(cell, separator)]] = True
    rows = cells.cast(pl.Enum(distinct)).to_physical().to_numpy()
    return hot[rows, :-1], int(hot[rows, -1].sum())


def are_tags(cells: Collection[str]) -> bool:
    """Return whether a column's distinct cells are sets of tags that recur.

    A tag can stand alone or anywhere in a cell. The parts of a name, an address or a path keep
    their places.

    >>> are_tags(["a;b", "b", "a"]), are_tags(["Paris, France", "Lyon, France", "France"])
    (True, False)
    """
    separator = separator_of(cells)
    sets = [tags for cell in cells if (tags := split_tags(cell, separator))]
    if not (several := [tags for tags in sets if len(tags) > 1]):
        return False
    if any(map(_MAPPING.search, cells)) or have_repeats(several):
        return False
    if fmean(map(is_list, cells)) > 0.5:
        counts = Counter(tag for tags in sets for tag in tags)
        return len(counts) < 0.9 * counts.total() or len(cells) < 10
    if separator != " " and _are_combinations(sets):
        return True
    is_even = len(set(map(len, sets))) == 1
    if is_even and len(set(map(frozenset, sets))) < 0.75 * len(sets):
        return False  # The order counts, as in a route or a ranking.
    free, least = _free_tags(sets), _FREE_SHARE
    if separator == ",":
        if median(len(tag.split()) for tags in several for tag in tags) > _MOST_WORDS:
            return False
        least = 0.9 if is_even else _FREE_BETWEEN_COMMAS  # Some first names are last names too.
    first = fmean(tags[0] in free for tags in several)
    later = fmean(tag in free for tags in several for tag in tags[1:])
    if len(several) >= _FEWEST_SORTED and all(tags == sorted(tags) for tags in several):
        return first > 0 and later >= _FREE_SHARE  # Sorting keeps some tags in first place.
    return min(first, later) >= least


def are_numbered_tags(cells: Collection[str]) -> bool:
    """Return whether cells such as 3;17 among single numbers are tags, and no mistakes.

    A comma is a decimal mark, unless some cell has two or each pair ascends.
    """
    if not any(map(_NUMBERS.fullmatch, cells)):
        return False
    if separator_of(cells) == ",":
        if not all(map(_SHORT_NUMBERS.fullmatch, cells)):
            return False
        sets = [cell.split(",") for cell in cells]
        if max(map(len, sets)) == 2:
            pairs = np.array([tags for tags in sets if len(tags) == 2])
            ascend = (np.diff(pairs.astype(int)) > 0).all() and len(set(pairs[:, 1])) > 2
            if not ascend or np.isin(pairs, list(cells)).mean(axis=0).min() < _FREE_BETWEEN_COMMAS:
                return False
    return are_tags(cells)


def have_repeats(rows: Collection[Sequence[str]]) -> bool:
    """Return whether these are sequences, such as tokens or the genotype 0|0, and so no sets."""
    return fmean(len(set(row)) < len(row) for row in rows) > 0.1


def _are_combinations(sets: Collection[Sequence[str]]) -> bool:
    """Return whether a few tags make many more sets, of several sizes."""
    sizes, tags = Counter(map(len, filter(None, sets))), set().union(*sets)
    is_varied = len(sizes) > 2 and max(sizes.values()) < 0.8 * len(sets)
    return is_varied and len(set(map(frozenset, sets))) >= 2 * len(tags)


def _free_tags(sets: Iterable[Sequence[str]]) -> set[str]:
    """Return the tags that occur alone, or in several places as counted from either end."""
    places = defaultdict(set)
    for tags in sets:
        for index, tag in enumerate(tags):
            places[tag].add((index, len(tags) - 1 - index))
    return {
        tag
        for tag, own in places.items()
        if (0, 0) in own or all(len(set(side)) > 1 for side in zip(*own, strict=True))
    }
