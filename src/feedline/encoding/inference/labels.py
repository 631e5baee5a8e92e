"""This module infers the type of a label that has none in the experiment."""

from collections import Counter
from collections.abc import Callable, Mapping
from itertools import pairwise

import polars as pl

from feedline.encoding.cells.categories import count_spellings, whole_numbers
from feedline.encoding.cells.spelling import NO_NUMBER
from feedline.encoding.inference.numerals import holds_numbers
from feedline.encoding.staging import StagedColumn

_MOST_CODES = 100
_MOST_UNEVEN_CODES = 20


def infer_label(column: StagedColumn, notice: Callable[[str], None]) -> str:
    if any(dtype in (pl.Categorical, pl.Enum) for dtype in column.dtypes):
        return "category"
    if not holds_numbers(column, notice, truths=False):
        return "category"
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
