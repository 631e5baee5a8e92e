"""This module assigns each row to training, validation or the final test, in each fold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from feedline.data.order import derive_seed
from feedline.errors import DataError, suggest
from feedline.tabular.encoding import stratify
from feedline.tabular.encoding.cells.categories import Vocabulary
from feedline.tabular.encoding.cells.spelling import Mask, missing_spellings, refuse
from feedline.tabular.encoding.encoders.labels import LabelValues
from feedline.tabular.encoding.reading.chunk import Omission
from feedline.tabular.encoding.spec import SplitSpec
from feedline.tabular.encoding.staging.column import StagedColumn, text_of
from feedline.tabular.encoding.staging.stage import Stage
from feedline.tabular.encoding.stratify import Codes

SPLITS = ("train", "validation", "test")
Folds = int | Literal["auto"]

_AUTO_FOLDS = 5
_MOST_ROWS_FOR_AUTO_FOLDS = 50_000
_UNUSED, _TEST, _TRAIN, _VALIDATION = -3, -2, -1, 0
_SPELLINGS = {
    **dict.fromkeys(("train", "training", "0"), _TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev", "1"), _VALIDATION),
    **dict.fromkeys(("test", "testing", "2"), _TEST),
}


@dataclass(frozen=True)
class Split:
    sides: Codes
    """Each row has the fold that validates on it, or a negative code."""
    folds: int

    @property
    def used(self) -> Mask:
        return self.sides > _UNUSED

    def rows(self, fold: int) -> dict[str, Mask]:
        """Return the rows of each of `SPLITS`."""
        validation: Mask = self.sides == fold
        masks = (self.sides > _TEST) & ~validation, validation, self.sides == _TEST
        return dict(zip(SPLITS, masks, strict=True))


def split_rows(
    stage: Stage,
    spec: SplitSpec,
    targets: Mapping[str, LabelValues],
    *,
    seed: int,
    folds: Folds,
    notice: Callable[[str], None],
) -> Split:
    """The test rows are drawn first, so they are the same for any number of folds."""
    sides: Codes = np.full(len(stage), _TRAIN, np.int16)
    if spec.column:
        sides = _from_column(stage[spec.column], spec)
    sides[~np.logical_or.reduce([target.present for target in targets.values()])] = _UNUSED
    if unused := np.count_nonzero(sides == _UNUSED):
        notice(Omission(f"Left out {unused:,} row(s) without a label."))
    groups = _groups(stage[spec.group], notice) if spec.group else None
    if groups is not None and spec.column:
        _require_whole_groups(stage[str(spec.group)], groups, sides)
    sampler = _Sampler(_strata(targets, len(stage)), groups, spec.group, seed)

    validation, test = spec.fractions()
    rows = np.count_nonzero(sides > _UNUSED)

    def hold_out(side: int, share: float) -> None:
        if share and (pool := sides == _TRAIN).any():
            within = min(share * rows / np.count_nonzero(pool), 0.99)
            sides[pool] = np.where(sampler.hold_out(pool, within, side), side, _TRAIN)

    hold_out(_TEST, test)
    if folds == "auto":
        suits = spec in (SplitSpec(), SplitSpec(random=True)) and rows <= _MOST_ROWS_FOR_AUTO_FOLDS
        folds = (
            1 if not suits or _lack_of_rows(targets, sides > _TEST, _AUTO_FOLDS) else _AUTO_FOLDS
        )
    if folds == 1:
        hold_out(_VALIDATION, validation)
    else:
        if spec.column and (sides == _VALIDATION).any():
            notice(f"The folds are drawn from the training and validation rows of {spec.column!r}.")
        pool = sides > _TEST
        if lack := _lack_of_rows(targets, pool, folds):
            raise DataError(lack)
        sides[pool] = sampler.assign_folds(pool, folds)
    split = Split(sides, folds)
    _require_both_sides(split, stage, spec)
    return split


@dataclass(frozen=True)
class _Sampler:
    strata: Codes
    groups: Codes | None
    group_column: str | None
    seed: int

    def hold_out(self, pool: Mask, share: float, side: int) -> Mask:
        key = derive_seed(self.seed, "split", side)
        if self.groups is None:
            return stratify.hold_out(self.strata[pool], share, key)
        return np.asarray(self._by_group(pool, [1 - share, share], key) == 1)

    def assign_folds(self, pool: Mask, folds: int) -> Codes:
        key = derive_seed(self.seed, "folds")
        if self.groups is None:
            return stratify.assign_folds(self.strata[pool], folds, key)
        return self._by_group(pool, [1 / folds] * folds, key)

    def _by_group(self, pool: Mask, shares: list[float], key: int) -> Codes:
        assert self.groups is not None
        if (count := len(np.unique(self.groups[pool]))) < len(shares):
            raise DataError(
                f"data.split.group: {self.group_column!r} has too few groups. {count} of its "
                f"{len(np.unique(self.groups))} cannot be dealt into {len(shares)} parts. Group by "
                "a finer column, use fewer search.folds, or set data.split.test to 0."
            )
        return stratify.assign_groups(self.groups[pool], self.strata[pool], shares, key)


def _strata(targets: Mapping[str, LabelValues], rows: int) -> Codes:
    """Return the classes of the first category label, with a stratum for the rows that lack it."""
    for target in targets.values():
        if target.indices is not None:
            # NumPy sorts 16-bit integers in linear time.
            small = len(target.classes) < 2**15 - 1
            return np.asarray(target.indices.clip(min=-1) + 1, np.int16 if small else np.int32)
    return np.zeros(rows, np.int16)


def _groups(column: StagedColumn, notice: Callable[[str], None]) -> Codes:
    missing = missing_spellings(column.read)
    hashes, blanks = [], []
    for cells in column.texts():
        hashes.append(_without_zero_decimals(cells).hash().to_numpy())
        blanks.append(cells.is_in(missing).fill_null(True).to_numpy())
    groups = np.concatenate(hashes)
    if len(rows := np.flatnonzero(np.concatenate(blanks))):
        notice(f"{len(rows):,} row(s) have no {column.name!r}, and each is a group of its own.")
        groups[rows] = rows
    return groups


def _without_zero_decimals(cells: pl.Series) -> pl.Series:
    """7.0 is 7, as a program writes it once the column has a gap. 7,000 may be more."""
    return cells.str.replace(r"^(-?[0-9]+)[.,](00?|0{4,}(e\+00)?)$", "${1}")


def _from_column(column: StagedColumn, spec: SplitSpec) -> Codes:
    listed = {
        value: side
        for side, values in ((_VALIDATION, spec.validation), (_TEST, spec.test))
        for value in (values if isinstance(values, list) else ())
    }
    parts = []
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
        codes = np.array([_TRAIN, *listed.values()], np.int16)
        return np.asarray(codes[found.clip(min=-1) + 1])
    for start, piece in column.placed():
        words = _without_zero_decimals(text_of(piece).str.to_lowercase())
        sides = words.replace_strict(_SPELLINGS, default=None)
        with column.blamed(start):
            refuse(
                sides.is_null(),
                "is not train, validation or test, nor 0, 1 or 2. Correct it, or list the "
                "column's values under data.split.validation and data.split.test.",
            )
        parts.append(sides.cast(pl.Int16).to_numpy())
    return np.concatenate(parts)


def _require_whole_groups(column: StagedColumn, groups: Codes, sides: Codes) -> None:
    _, first, members = np.unique(groups, return_index=True, return_inverse=True)
    leading = sides[first][members]
    with column.blamed():
        refuse(
            (sides != leading) & (sides > _UNUSED) & (leading > _UNUSED),
            "is a group that data.split.column puts on two sides. Correct the split column, "
            "or remove data.split.group.",
        )


def _lack_of_rows(targets: Mapping[str, LabelValues], pool: Mask, folds: int) -> str | None:
    """Return why the rows do not allow that many folds, if they do not."""
    if (rows := np.count_nonzero(pool)) < folds:
        return (
            f"search.folds is {folds}, but there are only {rows} row(s) outside the test rows. "
            "Use fewer folds."
        )
    for name, target in targets.items():
        if target.indices is not None:
            sizes = np.bincount(
                target.indices[pool & target.present], minlength=len(target.classes)
            )
            if sizes.min() < folds:
                return (
                    f"search.folds is {folds}, but the class {target.classes[sizes.argmin()]!r} of "
                    f"{name!r} has only {sizes.min()} row(s) outside the test rows, and each fold "
                    "needs one. Use fewer folds, or merge or remove the class."
                )
    return None


def _require_both_sides(split: Split, stage: Stage, spec: SplitSpec) -> None:
    for name, rows in split.rows(0).items():
        if name != "test" and not rows.any():
            raise DataError(
                f"The column {spec.column!r} leaves no row for {name}. Change data.split; to draw "
                "validation rows at random, list only the test values, as in test: [test]."
                if spec.column
                else f"{stage.name} has {len(stage)} row(s), which leaves none for {name}. "
                "Add rows, or set data.split.test to 0."
            )
