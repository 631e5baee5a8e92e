"""Windows that overlap share their letters, so a random split would test on what was learned."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from feedline.errors import DataError
from feedline.tabular.encoding.splits.stratify import Codes
from feedline.tabular.encoding.splits.subjects import Groups
from feedline.tabular.encoding.staging.column import StagedColumn

_FEWEST_CHROMOSOMES = 5
_HARMLESS_SHARE = 0.01


def held_out_chromosomes(column: StagedColumn, sides: Codes) -> Groups | None:
    """Return the chromosomes if the table's own split keeps each whole, and leaves enough."""
    groups = Groups.of(column)
    return groups if len(groups.sizes) >= _FEWEST_CHROMOSOMES and groups.lie_within(sides) else None


def chromosomes_to_hold_out(coordinates: Sequence[StagedColumn], length: int) -> Groups | None:
    """Return the chromosomes, or None if they are too few and the windows may be drawn singly.

    The `coordinates` are chrom, start and end. A `length` of 0 stands for each interval's own.
    """
    groups = Groups.of(coordinates[0])
    if len(groups.sizes) >= _FEWEST_CHROMOSOMES:
        return groups
    start, end = (pl.concat(c.texts()).cast(pl.Float64).to_numpy() for c in coordinates[1:])
    if length:
        start = (start + end - length) // 2
        end = start + length
    shift = groups.codes * (end.max() - start.min() + 1)  # The chromosomes are laid end to end.
    order = np.argsort(start + shift)
    start, end = (start + shift)[order], (end + shift)[order]
    overlapping = np.count_nonzero(start[1:] < np.maximum.accumulate(end)[:-1])
    if overlapping > _HARMLESS_SHARE * len(start):
        raise DataError(
            f"{overlapping:,} of {len(start):,} windows overlap another, so a random split would "
            f"test on letters that the model has learned, and {len(groups.sizes)} chromosome(s) "
            "are too few to hold some out. Add a column of regions and name it in "
            "data.split.group, or set data.split to random if the overlap does no harm."
        )
    return None
