"""This module finds the rows that have equal inputs, unless chance explains them.

Equal rows are no leak where the inputs are coarse, since new rows will equal old ones just as
often. So they count as copies only if there are far more of them than independent columns with the
same values would give.
"""

from collections.abc import Mapping

import numpy as np
import polars as pl
from numpy.typing import NDArray

from feedline.common.usercode import is_reference
from feedline.data.order.counter import Bits
from feedline.data.order.permutation import Permutation, Rows
from feedline.tabular.encoding.spec import InputSpec
from feedline.tabular.encoding.splits.plan import SplitPlan
from feedline.tabular.encoding.splits.stratify import Codes
from feedline.tabular.encoding.staging.column import StagedColumn, text_of
from feedline.tabular.encoding.staging.stage import Stage

COARSE_TYPES = ("number", "category", "rank", "date", "tags")
_FEWEST_DISTINCT = 20
_MANY_DIGITS = 10
_COMMON_SHARE = 0.05
"""Inputs that this share of the rows have, such as all zeros, are a common case and no copies."""
_SAMPLE_ROWS = 20_000
_RARE = 0.05
"""A row is rare if chance gives it fewer equal rows than this."""
_TIMES_CHANCE = 20


def find_copies(
    stage: Stage, inputs: Mapping[str, InputSpec], hashes: Bits, plan: SplitPlan
) -> Codes | None:
    """Return for each row the first row that it is a copy of, or itself. None is for no copies."""
    if plan.kind == "time":  # New rows will repeat earlier ones as the latest rows do.
        return None
    ordered = np.sort(hashes)
    if not _FEWEST_DISTINCT <= 1 + np.count_nonzero(ordered[1:] != ordered[:-1]) < len(hashes):
        return None
    _, first, members = np.unique(hashes, return_index=True, return_inverse=True)
    rows = np.arange(len(hashes))
    if plan.groups:  # A group's equal rows stay together anyway, so they count once.
        rows = np.sort(np.unique(plan.groups.codes * len(first) + members, return_index=True)[1])
    sizes = np.bincount(members[rows])
    is_copied = (sizes > 1) & (sizes <= max(3, _COMMON_SHARE * len(rows)))
    sample = rows[np.sort(Permutation(len(rows), key=0).between(0, min(len(rows), _SAMPLE_ROWS)))]
    expected = _equal_by_chance(stage, inputs, sample, sizes[members[sample]], len(rows))
    rare = expected < _RARE
    observed = np.count_nonzero(rare & is_copied[members[sample]])
    if observed <= _TIMES_CHANCE * expected[rare].sum():
        return None
    return np.where(is_copied[members], first[members], np.arange(len(hashes)))


def joined_copies(one: Codes | None, other: Codes | None) -> Codes | None:
    """Return for each row the first row that any chain of copies of both kinds links it to.

    >>> joined_copies(np.array([0, 0, 2, 2, 4]), np.array([0, 1, 2, 1, 4])).tolist()
    [0, 0, 0, 0, 4]
    """
    if one is None or other is None:
        return other if one is None else one
    firsts = np.minimum(one, other)
    while not all((firsts == firsts[copies]).all() for copies in (one, other)):
        for copies in (one, other):
            np.minimum.at(firsts, copies, firsts.copy())
            firsts = firsts[firsts[copies]]
    return firsts


def _equal_by_chance(
    stage: Stage, inputs: Mapping[str, InputSpec], sample: Rows, equal: Codes, total: int
) -> NDArray[np.float64]:
    """Return how many of `total` rows would equal each row of `sample`. `equal` - 1 do."""
    chosen = np.zeros(len(stage), bool)
    chosen[sample] = True
    # A row's own copies say nothing about how common its values are.
    own = 1 + (equal - 1) * len(sample) / total
    expected = np.full(len(sample), float(total))
    for name, spec in inputs.items():
        if spec.type in COARSE_TYPES or is_reference(spec.type):
            cells = pl.concat(map(text_of, stage[name].among(chosen)))
            hashes = cells.hash().to_numpy()
            _, codes, counts = np.unique(hashes, return_inverse=True, return_counts=True)
            least = 0.0 if _has_endless_values(spec, cells) else 0.5
            expected *= (counts[codes] - own).clip(min=least) / len(sample)
        else:
            expected *= _chance_of_equal_cells(stage[name], spec)
        if expected.sum() * _TIMES_CHANCE < 1:
            break
    return expected


def _has_endless_values(spec: InputSpec, cells: pl.Series) -> bool:
    """Whether the cells are long texts for a user's encoder, or long numbers on no grid."""
    if spec.type in ("category", "date", "tags"):
        return False
    distinct = cells.drop_nulls().unique()
    if len(distinct) < _FEWEST_DISTINCT or np.median(distinct.str.len_bytes()) < _MANY_DIGITS:
        return False
    if is_reference(spec.type):
        return True
    gaps = np.diff(distinct.cast(pl.Float64).sort().to_numpy())
    return bool(gaps.min() < np.median(gaps) / _FEWEST_DISTINCT)


def _chance_of_equal_cells(column: StagedColumn, spec: InputSpec) -> float:
    """Two texts, images or vectors are never equal by chance, but two short sequences are."""
    if spec.type not in ("sequence", "interval") or not spec.alphabet:
        return 0.0
    lengths = column.sample().str.len_chars().to_numpy()
    return float(len(spec.alphabet) ** -np.median(lengths)) if len(lengths) else 1.0
