"""This module fits an encoder for each column, on one fold's training rows."""

from collections.abc import Iterable, Mapping

from feedline.encoding.cells.spelling import Mask
from feedline.encoding.column_types import column_type
from feedline.encoding.encoders.fitted import Encoders
from feedline.encoding.encoders.labels import LabelValues
from feedline.encoding.encoders.saved import Saved
from feedline.encoding.inference import Survey
from feedline.encoding.schema import Input
from feedline.encoding.staging import absent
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
    marks = _missing_names([*survey.inputs, *targets], spec.meta)
    flagged = {name for name in gapped if any(absent(p).any() for p in stage[name].among(training))}
    learned, inputs = {}, {}
    for name, column in survey.inputs.items():
        learned[name] = encoder = column_type(column.type).fit(stage[name], column, training, code)
        layout = encoder.layout
        inputs[name] = Input(
            name,
            str(column.type),
            missing=marks[name],
            flagged=name in flagged and layout.form != "category",
            **layout._asdict(),
        )
    _require_free_names(inputs, {*inputs, *targets, *spec.meta})
    labels = {name: target.fit(training, used, marks[name]) for name, target in targets.items()}
    formats = {name: column.format for name, column in survey.inputs.items() if column.format}
    read = spec.read.model_dump(mode="json", exclude_defaults=True)
    return Encoders(Saved(inputs, labels, learned, spec.meta, read, formats, survey.hints), code)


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
    for name, column in inputs.items():
        if column.has_lengths and f"{name}_lengths" in names:
            raise DataError(
                f"The column '{name}_lengths' has the name under which batches hold the lengths "
                f"of the {column.type} {name!r}. Rename it, or leave it out."
            )
