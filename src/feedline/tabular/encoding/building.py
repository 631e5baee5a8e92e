"""This module encodes a source into a folder, with three tables for each fold."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import groupby, product
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from feedline.common.usercode import Code
from feedline.data.table import Table, TableWriter
from feedline.data.table.blocks import BlockedColumns
from feedline.errors import DataError, abridged
from feedline.tabular.encoding import extremes, leaks
from feedline.tabular.encoding.blocks import encoded_chunks
from feedline.tabular.encoding.cells.spelling import Mask
from feedline.tabular.encoding.column_types import ColumnType, column_type
from feedline.tabular.encoding.column_types.vector import refuse_misordered_shapes
from feedline.tabular.encoding.encoders import Encoders
from feedline.tabular.encoding.encoders.labels import LabelValues, MultilabelValues
from feedline.tabular.encoding.encoders.saved import Saved
from feedline.tabular.encoding.profile import long_sequences, profile, row_keys, summarise
from feedline.tabular.encoding.reading.chunk import Omission
from feedline.tabular.encoding.schema import FINAL, Fold, Input, have_both_classes
from feedline.tabular.encoding.spec import DataSpec, InputSpec
from feedline.tabular.encoding.splits import SPLITS, Folds, Split, split_rows
from feedline.tabular.encoding.splits.copies import COARSE_TYPES, find_copies, joined_copies
from feedline.tabular.encoding.splits.overlaps import check_overlap
from feedline.tabular.encoding.splits.stratify import Codes
from feedline.tabular.encoding.staging.column import MANY_COLUMNS, absent, text_of
from feedline.tabular.encoding.staging.spool import Spool
from feedline.tabular.encoding.staging.stage import ProgressCallback, Stage
from feedline.tabular.encoding.survey import Survey, survey

_MOST_COST_FOR_AUTO_FOLDS = 200_000
"""A table of few but long rows, such as images, is not small. Each fold would store it again."""
_MOST_WARNINGS = 5
"""At most this many warnings of one kind are given."""


@dataclass(frozen=True)
class FinalData:
    """The data of the final fit: a fold that trains on all rows, and the encoders that saw them."""

    fold: Fold
    encoders: Encoders


@dataclass(frozen=True)
class BuiltData:
    folds: list[Fold]
    encoders: list[Encoders]
    """Each fold has its own encoders."""
    spec: DataSpec
    """The spec lists all inputs, and gives every type."""
    notices: list[str]
    omissions: list[str]
    """These are the notices that tell of rows or columns that were left out."""
    warnings: list[str]
    summary: dict[str, Any]
    final: FinalData | None
    """It is there if it was asked for, unless the user has named the test rows."""


def table_path(folder: Path, fold: int | str, split: str) -> Path:
    return folder / str(fold) / f"{split}.table"


def build(
    folder: Path,
    spec: DataSpec,
    *,
    source: Any,
    code: Code,
    seed: int,
    folds: Folds,
    meta: bool,
    final: bool,
    progress: ProgressCallback,
) -> BuiltData:
    with Spool(folder) as spool, ThreadPoolExecutor(1) as thread:
        found = survey(spec, source, code, spool, progress)
        stage, notices = found.stage, found.notices
        _truncate_options(found)
        keys = row_keys(found)
        profiling = thread.submit(profile, found, keys)
        extremes.refuse_totals(found)
        extremes.refuse_coded_labels(found)
        labels, advice = found.spec.labels, stage.missing_label_advice()
        targets = {
            name: MultilabelValues.read(stage[name], label, found.tasks[name])
            if name in found.tasks
            else LabelValues.of(stage[name], label, advice)
            for name, label in labels.items()
        }
        extents, input_hashes, hashes = profiling.result()
        compared = {name: each for name, each in found.inputs.items() if name not in keys}
        if spec.options:
            copies = _copies_in_any_variant(found, keys)
        else:
            copies = find_copies(stage, compared, input_hashes, found.plan)
        together = copies if spec.read.rules.infers_split else None
        draw = partial(split_rows, stage, found.plan, targets, together, seed=seed)
        split = draw(folds=folds, notice=notices.append)
        notices += extremes.coded_inputs(found, extents)
        found = replace(found, wild=extremes.wild_rows(found, extents))
        gapped = [name for name in found.inputs if extents[name].missing]

        def fit(split: Split, fold: int) -> Encoders:
            return _fit(found, targets, split.rows(fold)["train"], split.used, gapped, code)

        encoders = fit(split, 0)
        if spec.read.rules.refuses_misordered_shapes:
            refuse_misordered_shapes(stage, encoders.schema)
        cost = len(stage) * encoders.schema.row_cost
        if folds == "auto" and split.folds > 1 and cost > _MOST_COST_FOR_AUTO_FOLDS:
            split = draw(folds=1, notice=lambda _: None)
            encoders = fit(split, 0)
        folds, first = split.folds, split.rows(0)
        is_given = spec.split.random or spec.split.columns() or found.plan.kind == "named"
        overlap = check_overlap(stage, found.inputs, first, None if is_given else found.plan.reason)

        encoded, fitted = [], []
        outliers: Counter[str] = Counter()
        for fold in range(folds):
            rows = split.rows(fold)
            encoders = fit(split, fold) if fold else encoders
            stage_name = f"Encoding fold {fold + 1} of {folds}" if folds > 1 else "Encoding"
            unknown: Counter[str] = Counter()
            tables = _write(
                {table_path(folder, fold, name): mask for name, mask in rows.items()},
                stage,
                encoded_chunks(encoders, code, stage, unknown, spec.meta if meta else ()),
                partial(progress, stage_name),
            )
            if not fold:
                notices += encoders.unknown_notices(unknown)
            outliers |= unknown
            encoded.append(Fold(encoders.schema, *tables))
            fitted.append(encoders)
        whole = None
        if final and not found.plan.names_test_rows:
            encoders = _fit(found, targets, split.used, split.used, gapped, code)
            whole = _final_data(folder, stage, split.used, encoders, code, progress)
        notices += [*long_sequences(stage, encoded[0].schema), *_unlearnable(encoded)]
        notices += _tasks_of_one_class(targets, split)

    times = split.plan.times.columns if split.plan.times else ()
    for name in [name for name in outliers if spec.column_of(name) in times]:
        del outliers[name]  # The held-out times lie beyond the others by design.
    test_rows = first["test"].nonzero()[0].astype("int32")
    encoded[0] = replace(encoded[0], test_clusters=split.test_clusters(), test_rows=test_rows)
    warnings = [
        *fitted[0].outlier_warnings(outliers),
        *_unmeasurable(targets, first),
        *leaks.copied_rows(copies, split),
        *overlap,
        *leaks.telling_inputs(encoded[0], hashes, split),
    ]
    for name, target in targets.items():
        if isinstance(target, MultilabelValues):
            extents[name] = replace(extents[name], missing=int(target.gapped.sum()))
    summary = summarise(found, extents, encoded[0].schema, first, folds)
    summary["split"] = split.describe()
    omissions = [str(notice) for notice in notices if isinstance(notice, Omission)]
    return BuiltData(
        encoded, fitted, found.spec, list(map(str, notices)), omissions, warnings, summary, whole
    )


def _truncate_options(found: Survey) -> None:
    """Cut the staged letters, so that the search for copies sees what each variant sees."""
    for name in found.spec.options:
        if found.inputs[name].truncate and (length := found.inputs[name].length):
            found.stage[name].convert(partial(_head, length))


def _head(length: int, piece: pl.Series) -> pl.Series:
    return text_of(piece).str.slice(0, length)


def _copies_in_any_variant(found: Survey, keys: Sequence[str]) -> Codes | None:
    """Rows that differ in a long window may be copies in a short one, and all share the split."""
    by_column: dict[str | None, list[list[str]]] = {}
    for option, column in found.spec.options.items():
        by_column.setdefault(column, []).append([option])
    by_column[None] = [[name for name in found.inputs if name not in found.spec.options]]

    def distinct(options: list[list[str]]) -> list[tuple[dict[str, InputSpec], Codes]]:
        """Most options tell the same rows apart, and one of those stands for all."""
        kinds = {}
        for names in options:
            inputs = {name: found.inputs[name] for name in names if name not in keys}
            spec = found.spec.model_copy(update={"inputs": inputs, "labels": {}})
            _, hashes, _ = profile(replace(found, spec=spec), ())
            _, first, members = np.unique(hashes, return_index=True, return_inverse=True)
            fine = (each for each in inputs.values() if each.type not in COARSE_TYPES)
            forms = tuple((each.type, each.length, each.alphabet) for each in fine)
            kinds[first[members].tobytes(), forms] = inputs, first[members]
        return list(kinds.values())

    copies = None
    for variant in product(*map(distinct, by_column.values())):
        inputs = {name: spec for part, _ in variant for name, spec in part.items()}
        hashes = pl.DataFrame([codes for _, codes in variant]).hash_rows().to_numpy()
        copies = joined_copies(copies, find_copies(found.stage, inputs, hashes, found.plan))
    return copies


def _final_data(
    folder: Path,
    stage: Stage,
    used: Mask,
    encoders: Encoders,
    code: Code,
    progress: ProgressCallback,
) -> FinalData:
    tables = _write(
        {table_path(folder, FINAL, name): used & (name == "train") for name in SPLITS},
        stage,
        encoded_chunks(encoders, code, stage, Counter(), ()),
        partial(progress, "Encoding for the final fit"),
    )
    return FinalData(Fold(encoders.schema, *tables), encoders)


def _fit(
    survey: Survey,
    targets: Mapping[str, LabelValues],
    training: Mask,
    used: Mask,
    gapped: Iterable[str],
    code: Code,
) -> Encoders:
    """Fit on the `training` rows. `used` marks all splits' rows, and `gapped` inputs have gaps."""
    spec, stage = survey.spec, survey.stage
    options = spec.options
    sources = list(dict.fromkeys(options.get(name, name) for name in survey.inputs))
    marks = _missing_names([*sources, *targets], spec.meta)
    marks |= {name: name + marks[of].removeprefix(of) for name, of in options.items()}
    flagged = {name for name in gapped if any(absent(p).any() for p in stage[name].among(training))}
    learned: dict[str, ColumnType] = {}
    for kind, group in groupby(survey.inputs, lambda name: survey.inputs[name].type):
        names = list(group)
        columns, specs = [stage[name] for name in names], [survey.inputs[name] for name in names]
        learned |= zip(
            names, column_type(kind).fit_each(columns, specs, training, code), strict=True
        )
    for name, wild in survey.wild.items():
        learned[name] = learned[name].fit(stage[name], survey.inputs[name], training & ~wild, code)
    inputs = {}
    for name, column in survey.inputs.items():
        layout = learned[name].layout
        inputs[name] = Input(
            name,
            str(column.type),
            missing=marks[name],
            flagged=name in flagged and layout.form != "category",
            option_of=options.get(name, ""),
            **layout._asdict(),
        )
    _require_free_names(inputs, {*sources, *targets, *spec.meta})
    labels = {name: target.fit(training, used, marks[name]) for name, target in targets.items()}
    formats = {name: column.format for name, column in survey.inputs.items() if column.format}
    read = spec.read.model_dump(mode="json", exclude_defaults=True)
    rules = astuple(spec.read.rules)
    saved = Saved(inputs, labels, learned, spec.meta, read, formats, survey.hints, *rules)
    return Encoders(saved, code)


def _missing_names(names: list[str], others: list[str]) -> dict[str, str]:
    """Name the mark of `age` `age_missing`, with more underscores while that name is taken."""
    taken, marks = {*names, *others}, {}
    for name in names:
        mark = f"{name}_missing"
        while mark in taken:
            mark += "_"
        taken.add(mark)
        marks[name] = mark
    return marks


def _require_free_names(inputs: Mapping[str, Input], names: set[str]) -> None:
    for column in inputs.values():
        if column.has_lengths and f"{(name := column.source)}_lengths" in names:
            raise DataError(
                f"The column '{name}_lengths' has the name under which batches hold the lengths "
                f"of the {column.type} {name!r}. Rename it, or leave it out."
            )


def _write(
    parts: Mapping[Path, Mask],
    stage: Stage,
    chunks: Iterable[BlockedColumns],
    advance: Callable[[int, int], None],
) -> list[Table]:
    """Write a table for each part's rows."""
    with ExitStack() as stack:
        writers = [stack.enter_context(TableWriter(path)) for path in parts]
        # The short pieces of many single columns would only make threads wait for each other.
        wide = sum(not column.ready for column in stage.columns.values()) > MANY_COLUMNS
        threads = stack.enter_context(ThreadPoolExecutor(1 if wide else len(parts)))
        writing: Iterable[None] = ()
        for start, chunk in zip(stage.locations.starts, chunks, strict=True):
            list(writing)  # The chunk before this one was written while this one was encoded.
            advance(start, len(stage))
            writing = threads.map(partial(_append, chunk, start), writers, parts.values())
        list(writing)
        tables = list(threads.map(TableWriter.finish, writers))
    advance(len(stage), len(stage))
    return tables


def _append(chunk: BlockedColumns, start: int, writer: TableWriter, part: Mask) -> None:
    rows = np.flatnonzero(part[start : start + len(next(iter(chunk.others.values())))])
    writer.append(chunk.take(rows))


def _unlearnable(folds: Sequence[Fold]) -> list[str]:
    lacking = dict.fromkeys(
        (name, label.classes[index])
        for fold in folds
        for name, label in fold.schema.labels.items()
        for index, count in enumerate(label.counts)
        if not count and label.form == "category"
    )
    return [
        f"No training row has the class {value!r} of {name!r}, so the scores count its rows as "
        "errors. To learn it, change data.split."
        for name, value in list(lacking)[:_MOST_WARNINGS]
    ]


def _tasks_of_one_class(targets: Mapping[str, LabelValues], split: Split) -> list[str]:
    effects = {
        "train": "the training rows of a fold, so its model cannot learn them",
        "validation": "the validation rows of a fold, so its means leave them out",
        "test": "the test rows, so the test's means leave them out",
    }
    notices = []
    for (name, target), side in product(targets.items(), effects):
        if isinstance(target, MultilabelValues) and split.rows(0)[side].any():
            parts = (target.values[split.rows(fold)[side]] for fold in range(split.folds))
            lacking = np.flatnonzero(~np.all(list(map(have_both_classes, parts)), axis=0))
            if tasks := [repr(target.classes[index][:60]) for index in lacking]:
                notices.append(
                    f"{len(tasks):,} task(s) of {name!r} lack a 0 or a 1 in {effects[side]}: "
                    f"{abridged(tasks)}."
                )
    return notices


def _unmeasurable(targets: Mapping[str, LabelValues], rows: Mapping[str, Mask]) -> list[str]:
    warnings = []
    for name, target in targets.items():
        if target.indices is None:
            continue
        for split in ("validation", "test"):
            found = target.indices[rows[split] & target.present]
            if len(found) and found.min() == found.max():
                warnings.append(
                    f"All {split} rows have one class of {name!r}, {target.classes[found[0]]!r}, "
                    "so their metrics say little. Change data.split, or add rows of other classes."
                )
    return warnings[:_MOST_WARNINGS]
