"""Windows that overlap share their letters, so they may not be on different sides of a split."""

from collections.abc import Collection, Mapping

import numpy as np
import polars as pl

from feedline.errors import DataError
from feedline.tabular.encoding.cells.spelling import Floats, Mask
from feedline.tabular.encoding.reading.windows import coordinates_in
from feedline.tabular.encoding.spec import InputSpec
from feedline.tabular.encoding.splits.subjects import Groups
from feedline.tabular.encoding.splits.times import Times
from feedline.tabular.encoding.staging.stage import Stage

_FEWEST_CHROMOSOMES = 5
_HARMLESS_SHARE = 0.01


def has_windows(inputs: Mapping[str, InputSpec]) -> bool:
    return any(spec.genome for spec in inputs.values())


def chromosomes_of(stage: Stage, inputs: Mapping[str, InputSpec]) -> Groups | None:
    """Return the chromosomes of the windows, if there are enough to hold some out."""
    if not has_windows(inputs):
        return None
    groups = Groups.of(stage[coordinates_in(stage.reader)[0]])
    return groups if len(groups.sizes) >= _FEWEST_CHROMOSOMES else None


def places_in_genome(stage: Stage, split_by: Collection[str | None]) -> Times | None:
    """Return the order of the rows along the genome, if one of these columns is the chromosome."""
    if (column := coordinates_in(stage.reader)[0]) not in split_by:
        return None
    chrom, first, last = _coordinates(stage)
    names = set(chrom.drop_nulls().unique())
    if twice := sorted(name for name in names if f"chr{name}" in names):
        raise DataError(
            f"{stage.name} has both {twice[0]!r} and 'chr{twice[0]}' in {column!r}, so the "
            "split would put one chromosome on two sides. Give each chromosome one name."
        )
    return Times((column,), _shifts(chrom, last.max() + 1) + (first + last) / 2)


def check_overlap(
    stage: Stage, inputs: Mapping[str, InputSpec], rows: Mapping[str, Mask], guessed: str | None
) -> list[str]:
    """Return a warning if held-out windows overlap training windows.

    If neither the user nor the table gave the split, `guessed` is its reason, and this raises.
    """
    lengths = [spec.length for spec in inputs.values() if spec.genome]
    if not lengths:
        return []
    chrom, first, last = _coordinates(stage)
    start = np.min([(first + last - n) // 2 if n else first for n in lengths], axis=0)
    end = np.max([(first + last + n) // 2 if n else last for n in lengths], axis=0)
    shift = _shifts(chrom, end.max() - start.min() + 1)
    start, end, train = start + shift, end + shift, rows["train"]
    starts, stops = np.sort(start[train]), np.sort(end[train])
    # More training windows start before such a window's end than have ended by its start.
    overlaps = np.searchsorted(starts, end) > np.searchsorted(stops, start, "right")
    found = [
        f"{count:,} of {total:,} {name} windows"
        for name in ("test", "validation")
        if (count := np.count_nonzero(overlaps & rows[name]))
        > _HARMLESS_SHARE * (total := np.count_nonzero(rows[name]))
    ]
    if not found:
        return []
    problem = f"{' and '.join(found)} overlap a window that the model learns from"
    fix = "name the chromosomes, or a column of regions, in data.split.group"
    if guessed:
        raise DataError(
            f"{problem}. The split would be {guessed}. For a score on new DNA, {fix}. If the "
            "overlap does no harm, give data.split yourself, as random or with its group or time."
        )
    return [f"{problem}, so the scores are too good for new DNA. To avoid that, {fix}."]


def _coordinates(stage: Stage) -> tuple[pl.Series, Floats, Floats]:
    chrom, *ends = (pl.concat(stage[name].texts()) for name in coordinates_in(stage.reader))
    first, last = (cells.cast(pl.Float64, strict=False).to_numpy() for cells in ends)
    return chrom, first, last


def _shifts(chrom: pl.Series, size: float) -> Floats:
    """Return what to add to each row's positions, so that the chromosomes follow each other."""
    return (chrom.str.strip_prefix("chr").rank("dense") * float(size)).to_numpy()
