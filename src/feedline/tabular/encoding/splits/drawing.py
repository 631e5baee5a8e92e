"""This module assigns each row to training, validation or the final test, in each fold."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from feedline.data.order import derive_seed
from feedline.errors import DataError
from feedline.tabular.encoding.cells.spelling import Mask, refuse
from feedline.tabular.encoding.encoders.labels import LabelValues
from feedline.tabular.encoding.reading.chunk import Omission
from feedline.tabular.encoding.spec import DEFAULT_FRACTION
from feedline.tabular.encoding.splits import stratify
from feedline.tabular.encoding.splits.named import TEST, TRAIN, UNUSED, VALIDATION
from feedline.tabular.encoding.splits.plan import SplitPlan
from feedline.tabular.encoding.splits.stratify import Codes
from feedline.tabular.encoding.splits.subjects import Groups
from feedline.tabular.encoding.splits.times import Times
from feedline.tabular.encoding.staging.stage import Stage

SPLITS = ("train", "validation", "test")
Folds = int | Literal["auto"]

_AUTO_FOLDS = 5
_MOST_ROWS_FOR_AUTO_FOLDS = 50_000
_STRETCHES = 10
"""The test rows of a split by time or chromosome are resampled in this many stretches."""


@dataclass(frozen=True)
class Split:
    sides: Codes
    """Each row has the fold that validates on it, or a negative code."""
    folds: int
    plan: SplitPlan
    copies: Codes | None
    """Each row has the first row that it is a copy of, if the table has copies."""

    @property
    def used(self) -> Mask:
        return self.sides > UNUSED

    def rows(self, fold: int) -> dict[str, Mask]:
        """Return the rows of each of `SPLITS`."""
        validation: Mask = self.sides == fold
        masks = (self.sides > TEST) & ~validation, validation, self.sides == TEST
        return dict(zip(SPLITS, masks, strict=True))

    def test_clusters(self) -> Codes | None:
        """Number the test rows so that those with different numbers are independent.

        A cluster is a group, a stretch of time, or a row with its copies. None is for single rows.
        """
        test, plan = self.sides == TEST, self.plan
        if order := plan.times or plan.places:
            keys = order.stretches(_STRETCHES, test)
        elif plan.groups:
            keys = plan.groups.codes[test]
        elif self.copies is not None and (np.bincount(self.copies[test]) > 1).any():
            keys = self.copies[test]
        else:
            return None
        _, first, members = np.unique(keys, return_index=True, return_inverse=True)
        # By their first rows, so that the numbers do not depend on a hash.
        return np.asarray(first.argsort().argsort()[members], np.int32)

    def describe(self) -> dict[str, str]:
        """Return JSON for the data's summary."""
        plan, reason = self.plan, self.plan.reason
        if self.copies is not None and plan.kind == "random":
            count = np.count_nonzero(self.copies != np.arange(len(self.copies)))
            reason += f". {count:,} row(s) repeat another row's inputs, and stay on its side"
        clusters = (
            "stretches of time" if plan.times else "groups" if plan.groups else "sets of equal rows"
        )
        if plan.places and not plan.times:
            clusters = "stretches of the genome"
        known = {"known_subjects": plan.known_subjects} if plan.known_subjects else {}
        return {"kind": plan.kind, "reason": f"{reason}.", "clusters": clusters} | known


def split_rows(
    stage: Stage,
    plan: SplitPlan,
    targets: Mapping[str, LabelValues],
    copies: Codes | None,
    *,
    seed: int,
    folds: Folds,
    notice: Callable[[str], None],
) -> Split:
    """The test rows are drawn first, so they are the same for any number of folds."""
    sides: Codes = np.full(len(stage), TRAIN, np.int16) if plan.sides is None else plan.sides.copy()
    sides[~np.logical_or.reduce([target.present for target in targets.values()])] = UNUSED
    if unused := np.count_nonzero(sides == UNUSED):
        notice(Omission(f"Left out {unused:,} row(s) without a label."))
    if plan.groups and plan.sides is not None:
        _require_whole_groups(stage, plan.groups, sides)
    elif plan.groups and copies is not None:
        plan = replace(plan, groups=plan.groups.joined(copies))
    strata = _strata(targets, len(stage))
    if plan.groups and stage.read.rules.infers_split:
        strata = stratify.rarest_in_group(plan.groups.codes, strata)
    sampler = _Sampler(strata, plan.groups, copies, seed, stage.read.rules.infers_split)

    validation, test = plan.spec.fractions()
    names_validation_rows = bool((sides == VALIDATION).any())
    if plan.sides is not None:
        test = test if plan.spec.column else 0
        validation = 0 if names_validation_rows else validation or DEFAULT_FRACTION
    rows = np.count_nonzero(sides > UNUSED)

    def hold_out(side: int, share: float) -> None:
        if share and (pool := sides == TRAIN).any():
            within = min(share * rows / np.count_nonzero(pool), 0.99)
            if plan.times:
                held = _latest(plan.times, pool, within)
            else:
                held = sampler.hold_out(pool, within, side)
            sides[pool] = np.where(held, side, TRAIN)

    hold_out(TEST, test)
    if folds == "auto":
        suits = rows <= _MOST_ROWS_FOR_AUTO_FOLDS and not names_validation_rows
        suits = suits and _allows_auto_folds(plan, stage, targets, sides > TEST)
        folds = _AUTO_FOLDS if suits else 1
    elif folds > 1 and plan.times:
        notice(f"search.folds is {folds}, but a split by time has one fold.")
        folds = 1
    if folds == 1:
        hold_out(VALIDATION, validation)
    else:
        if names_validation_rows:
            source = repr(plan.column) if plan.column else "the files"
            notice(f"The folds are drawn from the training and validation rows of {source}.")
        pool = sides > TEST
        if lack := _lack_of_rows(targets, pool, folds):
            raise DataError(lack)
        sides[pool] = sampler.assign_folds(pool, folds)
    split = Split(sides, folds, plan, copies)
    _require_both_sides(split, stage)
    return split


@dataclass(frozen=True)
class _Sampler:
    """It draws whole groups, or else rows, each of which takes its copies along."""

    strata: Codes
    groups: Groups | None
    copies: Codes | None
    seed: int
    mixes_strata: bool

    def hold_out(self, pool: Mask, share: float, side: int) -> Mask:
        key = derive_seed(self.seed, "split", side)
        if self.groups:
            kept = 2 if side == TEST else 1  # The validation rows are drawn next.
            parts = self._by_group(self.groups, pool, [1 - share, share], key, kept)
            if self.mixes_strata:
                codes, strata = self.groups.codes[pool], self.strata[pool]
                parts = stratify.with_all_strata_in_first(parts, codes, strata)
            return np.asarray(parts == 1)
        strata, members = self._originals(pool)
        return stratify.hold_out(strata, share, key)[members]

    def assign_folds(self, pool: Mask, folds: int) -> Codes:
        key = derive_seed(self.seed, "folds")
        if self.groups:
            return self._by_group(self.groups, pool, [1 / folds] * folds, key, kept=1)
        strata, members = self._originals(pool)
        return stratify.assign_folds(strata, folds, key)[members]

    def _originals(self, pool: Mask) -> tuple[Codes, Codes | slice]:
        """Return the strata of the rows that are no copies, and each row's place among those."""
        if self.copies is None:
            return self.strata[pool], slice(None)
        _, first, members = np.unique(self.copies[pool], return_index=True, return_inverse=True)
        return self.strata[pool][first], members

    def _by_group(
        self, groups: Groups, pool: Mask, shares: list[float], key: int, kept: int
    ) -> Codes:
        if (count := len(np.unique(groups.codes[pool]))) < len(shares):
            raise DataError(
                f"data.split.group: {groups.column!r} has too few groups. {count} of its "
                f"{groups.codes.max() + 1} cannot be dealt into {len(shares)} parts. Group by "
                "a finer column, use fewer search.folds, set data.split.test to 0, or give --split "
                "random."
            )
        codes, strata = groups.codes[pool], self.strata[pool]
        parts = stratify.assign_groups(codes, strata, shares, key)
        if self.mixes_strata:
            return stratify.with_several_strata(parts, codes, strata, kept, key)
        return parts


def _latest(times: Times, pool: Mask, share: float) -> Mask:
    """Mark about that share of the pool, so that the rows of one time stay together."""
    values = times.values[pool]
    distinct, sizes = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) < 2:
        raise DataError(
            f"data.split.time: {', '.join(map(repr, times.columns))} has too few different times "
            "for training, validation and test rows. Name a finer column, or give another split."
        )
    from_here = sizes[::-1].cumsum()[::-1]
    return np.asarray(values >= distinct[1 + abs(from_here[1:] - share * len(values)).argmin()])


def _strata(targets: Mapping[str, LabelValues], rows: int) -> Codes:
    """Return the strata of the first label that is no number."""
    for target in targets.values():
        if (strata := target.strata()) is not None:
            # NumPy sorts 16-bit integers in linear time.
            small = len(target.classes) < 2**15 - 1
            return np.asarray(strata, np.int16 if small else np.int32)
    return np.zeros(rows, np.int16)


def _require_whole_groups(stage: Stage, groups: Groups, sides: Codes) -> None:
    leading = groups.leading(sides)
    with stage[groups.column].blamed():
        refuse(
            (sides != leading) & (sides > UNUSED) & (leading > UNUSED),
            "is a group that data.split.column puts on two sides. Correct the split column, "
            "or remove data.split.group.",
        )


def _allows_auto_folds(
    plan: SplitPlan, stage: Stage, targets: Mapping[str, LabelValues], pool: Mask
) -> bool:
    spec = plan.spec
    if plan.times or spec.column or (spec.validation, spec.test) != (None, None):
        return False
    if plan.groups:
        if not stage.read.rules.infers_split:
            return False
        # Each fold needs groups of each class, so only the first row of a group counts.
        rows = np.flatnonzero(pool)
        pool = np.zeros_like(pool)
        pool[rows[np.unique(plan.groups.codes[rows], return_index=True)[1]]] = True
    return not _lack_of_rows(targets, pool, _AUTO_FOLDS)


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


def _require_both_sides(split: Split, stage: Stage) -> None:
    for name, rows in split.rows(0).items():
        if name != "test" and not rows.any():
            raise DataError(
                f"The column {split.plan.column!r} leaves no row for {name}. Change data.split."
                if split.plan.column
                else f"{stage.name} has {len(stage)} row(s), which leaves none for {name}. "
                "Add rows, or set data.split.test to 0."
            )
