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

_SEPARATORS = "|;,"
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
LIST = rf"""[\[{{](?:{_QUOTED}|[^\[\]{{}}'"])*[\]}}]|\((?:{_QUOTED}|[ ,])*\)|set\(\)"""
"""A list, a set or a tuple of text, as Python, NumPy, JSON or PostgreSQL spell it."""
_LIST, _MAPPING = re.compile(LIST), re.compile(rf"\{{\s*(?:{_QUOTED})\s*:")
NO_TAG = ("None", "null", "NULL", "nan", "NaN", "(", ")", "()", "set()")
"""In a list, these are no tags unless they are quoted."""
_FREE_SHARE, _FEWEST_SORTED = 0.3, 5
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
    plain = "".join(cell for cell in cells if not is_list(cell))
    unused = ";" if not any(";" in cell for cell in cells) else "|"
    return next((mark for mark in _SEPARATORS if mark in plain), unused)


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
    if any(map(_MAPPING.match, cells)):
        return False
    if fmean(map(is_list, cells)) > 0.5:
        counts = Counter(tag for tags in sets for tag in tags)
        return len(counts) < 0.9 * counts.total() or len(cells) < 10
    if fmean(len(set(tags)) < len(tags) for tags in several) > 0.1:  # Such as the genotype 0|0.
        return False
    free, least = _free_tags(sets), _FREE_SHARE
    if separator == ",":
        if median(len(tag.split()) for tags in several for tag in tags) > _MOST_WORDS:
            return False
        if len(set(map(len, sets))) == 1:  # Some first names are last names too.
            least = 0.9
    first = fmean(tags[0] in free for tags in several)
    later = fmean(tag in free for tags in several for tag in tags[1:])
    if len(several) >= _FEWEST_SORTED and all(tags == sorted(tags) for tags in several):
        return first > 0 and later >= _FREE_SHARE  # Sorting keeps some tags in first place.
    return min(first, later) >= least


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
