"""This module decides which kind of split a table gets, and says why."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import numpy as np

from feedline.common.formatting import counted
from feedline.errors import DataError
from feedline.tabular.encoding.reading.header import TIME_INDEX
from feedline.tabular.encoding.reading.source import SourceReader
from feedline.tabular.encoding.reading.windows import coordinates_in
from feedline.tabular.encoding.spec import DataSpec, InputSpec, SplitSpec
from feedline.tabular.encoding.splits import named
from feedline.tabular.encoding.splits.overlaps import chromosomes_of, has_windows, places_in_genome
from feedline.tabular.encoding.splits.stratify import Codes
from feedline.tabular.encoding.splits.subjects import Groups, find_subjects, may_name_subjects
from feedline.tabular.encoding.splits.times import Times, find_times, holds_dates, may_name_times
from feedline.tabular.encoding.staging.column import MANY_COLUMNS, StagedColumn
from feedline.tabular.encoding.staging.stage import Stage
from feedline.tabular.encoding.tasks import single_tasks

Kind = Literal["named", "group", "time", "random"]
_PLAIN_TYPES = ("number", "category", "rank", "date")
_GLANCE = 100
_STRETCHES = 20
"""A label follows the time if it is similar within each of this many stretches."""


@dataclass(frozen=True)
class SplitPlan:
    """The rows in `sides` are named, and the others are drawn by group, by time or at random."""

    spec: SplitSpec
    """These are the user's settings, with the groups or times that were found."""
    reason: str
    """This says which split it is and why, after the words "Split: "."""
    sides: Codes | None = None
    column: str | None = None
    """This column names the sides. Without it, the files do."""
    groups: Groups | None = None
    times: Times | None = None
    known_subjects: str | None = None
    """This column has subjects that the table's own split puts on several sides."""
    places: Times | None = None
    """If chromosomes are held out, this orders the rows along the genome."""

    @property
    def kind(self) -> Kind:
        if self.sides is not None:
            return "named"
        return "group" if self.groups else "time" if self.times else "random"

    @property
    def names_test_rows(self) -> bool:
        return self.sides is not None and bool((self.sides == named.TEST).any())

    def roles(self, inputs: Mapping[str, InputSpec]) -> dict[str, str]:
        """Return the columns that the split uses in place of the model, with what each holds."""
        roles = {self.column: "the names of the rows' splits"} if self.column else {}
        if self.groups:
            roles[self.groups.column] = "the subjects by which the rows are split"
        if self.times and len(self.times.columns) == 1 and len(inputs) > 1:
            (name,) = self.times.columns
            if name in inputs and inputs[name].type == "category":
                roles[name] = "the periods by which the rows are split, since later ones are unseen"
        return roles


def columns_to_inspect(spec: DataSpec, reader: SourceReader, names: list[str]) -> list[str]:
    """List which of these unused columns may decide the split, by name or by their first cells."""
    if not _is_open(spec):
        return []
    tests = named.may_name_splits, may_name_subjects, may_name_times
    found = {name for name in names if any(test(name) for test in tests)}
    if 0 < len(others := [name for name in names if name not in found]) <= MANY_COLUMNS:
        with suppress(DataError):  # The user may have left a column out since it cannot be read.
            for chunk in islice(reader.chunks(others, lambda _: {}), 1):
                for name, cells in zip(others, chunk.frame.head(_GLANCE), strict=True):
                    if named.has_split_name(cells) or holds_dates(cells):
                        found.add(name)
    return [name for name in names if name in found]


def plan_split(
    stage: Stage, spec: DataSpec, inputs: Mapping[str, InputSpec], notice: Callable[[str], None]
) -> SplitPlan:
    """Plan the split that `spec` gives, or else the first that fits the parsed `stage`."""
    if spec.options.keys() & inputs.keys():
        return _plan_for_options(stage, spec, inputs, notice)
    plan = _follow_table(stage, spec, inputs, notice) if _is_open(spec) else _as_given(stage, spec)
    is_drawn_singly = plan.sides is not None and not (
        plan.groups or plan.times or spec.split.random
    )
    if is_drawn_singly and (groups := chromosomes_of(stage, inputs)):
        assert plan.sides is not None
        has_spare = len(np.unique(groups.codes[plan.sides == named.TRAIN])) > 2
        plan = replace(plan, groups=groups) if has_spare and groups.lie_within(plan.sides) else plan
    if has_windows(inputs):
        split_by = [plan.column, plan.groups.column if plan.groups else None]
        plan = replace(plan, places=places_in_genome(stage, split_by))
    if plan.groups and (blank := np.count_nonzero(plan.groups.blank)):
        notice(f"{blank:,} row(s) have no {plan.groups.column!r}, and each is a group of its own.")
    if plan.times and (blank := np.count_nonzero(np.isnan(plan.times.values))):
        notice(f"{blank:,} row(s) have no {_quoted(plan.times)}, and are used for training.")
    return plan


def _plan_for_options(
    stage: Stage, spec: DataSpec, inputs: Mapping[str, InputSpec], notice: Callable[[str], None]
) -> SplitPlan:
    """Plan with each type of the searched columns, until one shows subjects or a time order.

    A column's name says much about it, so each is seen once, under its own name.
    """
    by_type: dict[str, dict[str | None, str]] = {}
    for name in sorted(inputs, key=lambda name: inputs[name].type != "date"):
        by_type.setdefault(spec.column_of(name), {}).setdefault(inputs[name].type, name)
    for turn in range(max(map(len, by_type.values()))):
        taken = {name: [*own.values()][turn % len(own)] for name, own in by_type.items()}
        for name in set(spec.options.values()):
            stage.columns[name] = column = copy.copy(stage[taken[name]])
            column.name = name
        view = copy.copy(stage)
        view.columns = {n: stage[n] for n in map(spec.column_of, stage.columns)}
        own = {name: inputs[option] for name, option in taken.items()}
        notices: list[str] = []
        plan = plan_split(view, spec.model_copy(update={"inputs": own}), own, notices.append)
        if plan.groups or plan.times:
            break
    for text in notices:
        notice(text)
    return plan


def _is_open(spec: DataSpec) -> bool:
    return spec.read.rules.infers_split and not (spec.split.random or spec.split.column)


def _as_given(stage: Stage, data: DataSpec) -> SplitPlan:
    spec = data.split
    sides = named.sides_of_column(stage[spec.column], spec) if spec.column else None
    groups = Groups.of(stage[spec.group]) if spec.group else None
    times = Times.of([stage[name] for name in spec.time]) if spec.time else None
    if spec.column:
        how = f"by the column {spec.column!r}"
    elif groups:
        how = f"by the {counted(len(groups.sizes), 'group')} of {groups.column!r}"
    else:
        how = f"by the time in {_quoted(times)}" if times else "at random"
    reason = f"{how}, as you asked" if spec.random or spec.columns() else how
    return SplitPlan(spec, reason, sides, spec.column, groups, times)


def _follow_table(
    stage: Stage, data: DataSpec, inputs: Mapping[str, InputSpec], notice: Callable[[str], None]
) -> SplitPlan:
    coordinates = coordinates_in(stage.reader) if has_windows(inputs) else []
    columns = {
        name: column
        for name, column in stage.columns.items()
        if name not in coordinates
        if name not in data.labels and (name not in inputs or inputs[name].type in _PLAIN_TYPES)
    }
    dates = {name for name, spec in inputs.items() if spec.type == "date"}
    unlisted = [column for name, column in columns.items() if name not in (data.inputs or ())]
    if data.split.columns():
        return _within_named(_as_given(stage, data), lambda: _named(stage, data, unlisted))
    plan = _named(stage, data, unlisted)
    # Without its only input, a model would have nothing to learn from.
    spared = dates | {plan and plan.column} | (inputs.keys() if len(inputs) == 1 else set())
    candidates = [column for name, column in columns.items() if name not in spared]
    labels = [
        each
        for name, label in data.labels.items()
        for each in (single_tasks(stage[name]) if label.type == "multilabel" else [stage[name]])
    ]
    found = find_subjects(candidates, labels)
    groups, times = found.subjects, find_times(columns, dates)
    if plan:
        return _drawn_alike(plan, groups, times, notice)
    drifts = groups and times and _stretches(times).have_similar(labels)
    if groups and (not drifts or groups.have_similar(labels)):
        later = ""
        if times and drifts:
            later = (
                f" of the same period. For later rows, give --split time={','.join(times.columns)}"
            )
        return SplitPlan(
            data.split.model_copy(update={"group": groups.column}),
            f"by the {len(groups.sizes):,} subjects in {groups.column!r}, since they have several "
            f"rows each. The score is that on new subjects{later}",
            groups=groups,
        )
    if times:
        return SplitPlan(
            data.split.model_copy(update={"time": list(times.columns)}),
            f"by time, since the rows are in the order of {_quoted(times)}. The score is that on "
            "the latest rows",
            times=times,
        )
    if groups := chromosomes_of(stage, inputs):
        return SplitPlan(
            data.split.model_copy(update={"group": groups.column}),
            f"by the {len(groups.sizes):,} chromosomes in {groups.column!r}, since windows near "
            "each other are alike. The score is that on new chromosomes",
            groups=groups,
        )
    if groups := found.doubtful:
        raise DataError(
            f"The column {groups.column!r} has {len(groups.sizes):,} values, and the rows of each "
            "have similar labels, so the score depends on how they are split. If the model must "
            f"work for new values, as for new patients, give --split group={groups.column} "
            "(data.split.group). If it will meet the same ones again, as with cities, give "
            "--split random (data.split: random)."
        )
    if found.hidden:
        raise DataError(found.hidden)
    return SplitPlan(data.split, "at random, since the table shows no subjects and no time order")


def _stretches(times: Times) -> Groups:
    return Groups("", times.stretches(_STRETCHES), np.isnan(times.values))


def _named(stage: Stage, data: DataSpec, columns: list[StagedColumn]) -> SplitPlan | None:
    if column := named.find_column(columns):
        reason = f"by the column {column.name!r}, since it names each row's split"
        return SplitPlan(data.split, reason, named.sides_of_column(column, data.split), column.name)
    if (sides := named.sides_of_files(stage)) is not None:
        return SplitPlan(data.split, "by file, since the files are named for the splits", sides)
    return None


def _drawn_alike(
    plan: SplitPlan, groups: Groups | None, times: Times | None, notice: Callable[[str], None]
) -> SplitPlan:
    """If the named split keeps subjects apart or follows the time, so do the drawn rows."""
    sides = plan.sides
    assert sides is not None
    if groups and groups.lie_within(sides):
        return replace(plan, groups=groups)
    if groups:
        plan = replace(plan, known_subjects=groups.column)
        notice(
            f"The table's own split has subjects of {groups.column!r} on several sides, so the "
            f"score is that on known subjects. For new ones, give --split group={groups.column}."
        )
    return replace(plan, times=times) if times and _trains_first(sides, times) else plan


def _within_named(given: SplitPlan, find: Callable[[], SplitPlan | None]) -> SplitPlan:
    """The table's own split stays, unless it is at odds with the given groups or times."""
    try:
        own = find()
    except DataError:
        return replace(given, reason=f"{given.reason}. The table's own split is unclear")
    if own is None or own.sides is None:
        return given
    groups, times = given.groups, given.times
    if (groups and groups.lie_within(own.sides)) or (times and _trains_first(own.sides, times)):
        reason = f"{own.reason}. That agrees with the split {given.reason}"
        return replace(own, reason=reason, groups=groups, times=times)
    reason = f"{given.reason}. The table's own split is at odds with that, and is not used"
    return replace(given, reason=reason)


def _trains_first(sides: Codes, times: Times) -> bool:
    trains = sides == named.TRAIN
    return bool(np.fmax.reduce(times.values[trains]) <= np.fmin.reduce(times.values[~trains]))


def _quoted(times: Times) -> str:
    return ", ".join("the index" if name == TIME_INDEX else repr(name) for name in times.columns)
