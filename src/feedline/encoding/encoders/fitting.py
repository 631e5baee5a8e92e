"""Fitting an encoder for each column, on one fold's training rows."""

from collections.abc import Iterable, Mapping

import numpy as np

from feedline.encoding.cells.spelling import Mask
from feedline.encoding.encoders.category import Category
from feedline.encoding.encoders.custom import Custom
from feedline.encoding.encoders.fitted import Encoders
from feedline.encoding.encoders.labels import LabelValues
from feedline.encoding.encoders.numeric import Date, Number, Rank, Vector
from feedline.encoding.encoders.saved import Learned, Saved
from feedline.encoding.encoders.sequence import Sequence
from feedline.encoding.inference import Survey
from feedline.encoding.schema import Input
from feedline.encoding.spec import InputSpec
from feedline.encoding.staging import StagedColumn, absent
from feedline.errors import DataError
from feedline.usercode import Code


def fit(
    survey: Survey,
    targets: Mapping[str, LabelValues],
    training: Mask,
    used: Mask,
    gapped: Iterable[str],
    code: Code,
) -> Encoders:
    """`used` marks the rows of all splits, and `gapped` names the inputs with missing values."""
    spec, stage = survey.spec, survey.stage
    _require_free_names(survey)
    marks = _missing_names([*survey.inputs, *targets], spec.meta)
    flagged = {name for name in gapped if any(absent(p).any() for p in stage[name].among(training))}
    learned, inputs = {}, {}
    for name, column in survey.inputs.items():
        learned[name] = encoder = _fit_input(stage[name], column, training, code)
        layout = (encoder.bind(code) if isinstance(encoder, Custom) else encoder).layout
        inputs[name] = Input(
            name,
            str(column.type),
            missing=marks[name],
            flagged=name in flagged and layout.form != "category",
            **layout._asdict(),
        )
    labels = {name: target.fit(training, used, marks[name]) for name, target in targets.items()}
    formats = {name: column.format for name, column in survey.inputs.items() if column.format}
    read = spec.read.model_dump(mode="json", exclude_defaults=True)
    return Encoders(Saved(inputs, labels, learned, spec.meta, read, formats, survey.habits), code)


def _fit_input(column: StagedColumn, spec: InputSpec, training: Mask, code: Code) -> Learned:
    pieces = column.among(training)
    match spec.type:
        case "number":
            return Number.fit(pieces, spec.standardize)
        case "vector":
            return Vector.fit(pieces, spec.standardize)
        case "rank":
            return Rank.fit(pieces, int(np.count_nonzero(training)))
        case "date":
            return Date.fit(pieces)
        case "category":
            return Category.fit(pieces, column.name, spec.max_categories)
        case "sequence":
            return Sequence.fit(column, spec)
    return Custom.fit(pieces, column.name, spec, code)


def _missing_names(names: list[str], others: list[str]) -> dict[str, str]:
    """`age_missing` for `age`, with more underscores while the file has such a column itself."""
    taken, marks = {*names, *others}, {}
    for name in names:
        mark = f"{name}_missing"
        while mark in taken:
            mark += "_"
        taken.add(mark)
        marks[name] = mark
    return marks


def _require_free_names(survey: Survey) -> None:
    names = {*survey.inputs, *survey.spec.labels, *survey.spec.meta}
    for name, column in survey.inputs.items():
        if column.type == "sequence" and f"{name}_lengths" in names:
            raise DataError(
                f"The column '{name}_lengths' has the name under which batches hold the lengths "
                f"of the sequence {name!r}. Rename it, or leave it out."
            )
