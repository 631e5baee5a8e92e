"""A survey reads a source, and decides the type of each column that is used."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from feedline.common.formatting import counted
from feedline.common.usercode import Code
from feedline.errors import DataError, abridged
from feedline.tabular.encoding.cells.spelling import Mask
from feedline.tabular.encoding.column_types import (
    chunk_rows,
    column_type,
    keep_for,
    parse_columns,
    refuse_objects,
)
from feedline.tabular.encoding.inference import LeftOut, infer_input, infer_label, infer_spellings
from feedline.tabular.encoding.reading.chunk import Omission
from feedline.tabular.encoding.reading.derived import in_source, open_with_derived
from feedline.tabular.encoding.reading.header import tidy_name
from feedline.tabular.encoding.reading.image_folder import with_folder_defaults
from feedline.tabular.encoding.reading.windows import (
    coordinates_in,
    has_strands,
    refuse_unnamed_strands,
    windows_of,
)
from feedline.tabular.encoding.spec import DataSpec, InputSpec, LabelSpec
from feedline.tabular.encoding.splits.plan import SplitPlan, columns_to_inspect, plan_split
from feedline.tabular.encoding.staging.column import Keep
from feedline.tabular.encoding.staging.parsing import ParseHints
from feedline.tabular.encoding.staging.spool import Spool
from feedline.tabular.encoding.staging.stage import ProgressCallback, Stage, require_columns, silent
from feedline.tabular.encoding.tasks import TaskColumn, derive_tasks


@dataclass(frozen=True)
class Survey:
    spec: DataSpec
    """The spec lists all inputs, and gives every type."""
    stage: Stage
    hints: ParseHints
    left_out: dict[str, str]
    """Each column that was not taken as an input maps to the reason."""
    notices: list[str]
    plan: SplitPlan
    tasks: dict[str, TaskColumn]
    """Each multilabel is read by one of these."""
    wild: dict[str, Mask] = field(default_factory=dict)
    """The encoders of these inputs do not learn from the marked rows."""

    @property
    def inputs(self) -> dict[str, InputSpec]:
        return self.spec.inputs or {}


def infer(spec: DataSpec, *, source: Any, code: Code) -> tuple[DataSpec, list[str]]:
    """Return the section with all inputs listed and every type given, and the notices."""
    for reference in spec.references():
        code.load(reference)
    spec, notices = with_folder_defaults(spec, source)
    with Spool() as spool:
        found = survey(spec, source, code, spool, silent)
    if found.plan.kind != "random":
        notices.append(f"Split: {found.plan.reason}.")
    return found.spec, [*notices, *map(str, found.notices)]


def survey(
    spec: DataSpec, source: Any, code: Code, spool: Spool, progress: ProgressCallback
) -> Survey:
    named, windows = named_columns(spec), windows_of(spec, code)
    reader = open_with_derived(source, spec.read, named, windows, options=spec.options)
    stored = in_source(named, spec.options, windows)
    tasks = derive_tasks(reader, spec, named | stored)
    require_columns(reader, stored)
    spec = _with_multilabels(spec, tasks)
    if any(each.stranded is None for each in windows.values()) and not has_strands(reader):
        modelled = set(map(tidy_name, [*spec.labels, *(spec.inputs or ()), *spec.options.values()]))
        refuse_unnamed_strands(reader, [name for name in reader.columns if name not in modelled])
    taken = {tidy_name(name) for name, by in named.items() if by != "data.split.time names"}
    taken.update(name for each in tasks.values() for name in each.needs)
    taken |= set(map(tidy_name, spec.options.values()))
    untyped = InputSpec()
    asked = spec.inputs or {name: untyped for name in reader.columns if name not in taken}
    keeps = dict.fromkeys([*named, *(coordinates_in(reader) if windows else ())], Keep.ALL)
    if spec.inputs:
        others = [name for name in reader.columns if name not in taken and name not in named]
        keeps |= dict.fromkeys(columns_to_inspect(spec, reader, others), Keep.ALL)
    keeps |= {name: keep_for(column) for name, column in (asked | spec.labels).items()}
    # A label's spelling is that of the predictions, so it must outlast the choice of its type.
    keeps |= {name: Keep.TEXT for name, label in spec.labels.items() if label.type is None}
    stage = Stage(
        reader, keeps, spec.read, spool, progress, spec.labels, chunk_rows(asked.values())
    )

    refuse_objects(stage, asked | spec.labels)
    notices = [*reader.notices, *(text for each in tasks.values() for text in each.notices)]
    if reader.has_bed_files and spec.inputs is None:
        notices.append(
            f"The model gets the columns of {reader.name}, and no DNA. To learn from the letters, "
            "list 'window: {type: interval, genome: FILE.fa, length: 200}' under data.inputs."
        )
    if stage.unlabelled:
        advice = stage.missing_label_advice()
        notices.append(Omission(f"Left out {stage.unlabelled:,} row(s) without a label.{advice}"))
    labels = {
        name: label if label.type else LabelSpec(type=infer_label(stage[name], notices.append))
        for name, label in spec.labels.items()
    }
    if found := [n for n, label in labels.items() if label.type == "multilabel" and n not in tasks]:
        # The rows are read again, since the type decides which of them have a label.
        return survey(_with_multilabels(spec, found), source, code, spool, progress)
    for name, each in tasks.items():
        notices.append(
            f"The label {name!r} has {counted(len(each.tasks), 'yes-or-no task')}: "
            f"{abridged([repr(task[:60]) for task in each.tasks])}."
        )
    inputs: dict[str, InputSpec] = {}
    left_out: dict[str, str] = {}
    for name, column in asked.items():
        try:
            if column.type is None:
                column = infer_input(stage, name, notices.append, listed=spec.inputs is not None)
            if column.type == "category" and column.merge_spellings is None:
                column = infer_spellings(stage[name], column, notices.append)
            if column.genome and column.stranded is None:
                column = column.model_copy(update={"stranded": has_strands(reader)})
            inputs[name] = column_type(column.type).complete(stage[name], column)
        except LeftOut as reason:
            left_out[name] = str(reason)
    if not inputs:
        reasons = _left_out_notices(left_out)
        besides = "" if left_out else f", besides {', '.join(map(repr, named))}"
        raise DataError(" ".join([f"{stage.name} has no column to learn from{besides}.", *reasons]))
    hints = replace(parse_columns(stage, inputs | labels), numbered=reader.numbered)
    remarks: list[str] = []
    plan = plan_split(stage, spec, inputs, remarks.append)
    for name, role in plan.roles(inputs).items():
        if name in asked and spec.inputs is None:
            left_out[name] = role
            inputs.pop(name, None)
            notices = [notice for notice in notices if not notice.startswith(repr(name))]
    complete = spec.model_copy(update={"inputs": inputs, "labels": labels, "split": plan.spec})
    unused = {name: why for name, why in left_out.items() if name not in spec.split.time}
    notices += [*_left_out_notices(unused), *remarks]
    return Survey(complete, stage, hints, left_out, notices, plan, tasks)


def _with_multilabels(spec: DataSpec, names: Iterable[str]) -> DataSpec:
    typed = {name: LabelSpec(type="multilabel") for name in names if not spec.labels[name].type}
    return spec.model_copy(update={"labels": spec.labels | typed})


def named_columns(spec: DataSpec) -> dict[str, str]:
    """Return each column that the settings name, with the setting that does."""
    settings = {
        "data.labels": spec.labels,
        "data.inputs": spec.inputs or (),
        "data.meta": spec.meta,
        **{f"data.split.{key}": names for key, names in spec.split.columns().items()},
    }
    named: dict[str, str] = {}
    for setting, names in settings.items():
        for name in names:
            named.setdefault(name, f"{setting} names")
    return named


def _left_out_notices(left_out: dict[str, str]) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in left_out.items():
        by_reason.setdefault(reason, []).append(repr(name))
    notices = [f"Left out {abridged(names)}: {reason}." for reason, names in by_reason.items()]
    if notices:
        notices[-1] += (
            " To use such a column, list it with its type under data.inputs, in the experiment "
            "file that `feedline init` prints."
        )
    return list(map(Omission, notices))
