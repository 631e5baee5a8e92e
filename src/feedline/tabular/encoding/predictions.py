"""This module gives a model's answers for new rows, as frames."""

import operator
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import polars as pl
from numpy.typing import NDArray

from feedline.data.table import Table
from feedline.tabular.encoding.column_types import ColumnType
from feedline.tabular.encoding.column_types.category import CategoryColumn
from feedline.tabular.encoding.encoders import Encoders
from feedline.tabular.encoding.encoders.direct import EncodedRows
from feedline.tabular.encoding.encoders.fitted import stage_new_rows
from feedline.tabular.encoding.encoders.labels import spell_answers
from feedline.tabular.encoding.reading.frames import FRAME_NAME
from feedline.tabular.encoding.schema import Schema
from feedline.tabular.encoding.staging.column import StagedColumn, absent, text_of
from feedline.tabular.encoding.staging.spool import Spool
from feedline.tabular.encoding.staging.stage import ProgressCallback, silent

PredictFunction = Callable[[Sequence[Table]], Mapping[str, NDArray[Any]]]
"""A model maps rows, as each fold encodes them, to each label's probabilities or own units."""


class Remark(str):
    """A notice of this type tells of something that is usual in new rows, and is no warning."""


def predict_frames(
    encoders: Sequence[Encoders],
    source: Any,
    model: PredictFunction,
    *,
    rows: int = 1 << 16,
    progress: ProgressCallback | None = None,
    notice: Callable[[str], None] | None = None,
    check: Callable[[Mapping[str, int], Sequence[str], int], None] | None = None,
    thresholds: Mapping[str, float] | None = None,
    capped: Container[str] = (),
) -> Iterator[pl.DataFrame]:
    """Yield the meta columns, labels and probabilities of a path or a frame, `rows` at a time.

    First, `check` gets the number of missing values in each input, the categories of which no row
    has a known class, and the number of rows. Unknown classes are usual in the `capped` inputs.
    """
    first, report = encoders[0], progress or silent
    unknown: list[Counter[str]] = [Counter() for _ in encoders]
    inputs = first.schema.inputs.values()
    with Spool() as spool:
        stage = stage_new_rows(first.saved, source, spool, report, labels=False)
        if check:
            gaps = {c.source: sum(int(absent(p).sum()) for p in stage[c.name]) for c in inputs}
            fitted = first.saved.encoders
            unseen = [c.source for c in inputs if _is_unseen(fitted[c.name], stage[c.name])]
            check(gaps, unseen, len(stage))
        meta = [stage[name] for name in first.saved.meta if name in stage.columns]
        # An image's path tells which row an answer is for. Embedding replaces the staged cells.
        paths = {c.source: list(stage[c.name].texts()) for c in inputs if c.type == "image"}
        folds = [e.chunks(stage, counts) for e, counts in zip(encoders, unknown, strict=True)]
        done = 0
        for index, chunks in enumerate(zip(*folds, strict=True)):
            tables = [Table(chunk, copy=False) for chunk in chunks]
            carried = {column.name: _carried(column, index) for column in meta}
            carried |= {name: pieces[index] for name, pieces in paths.items()}
            for start in range(0, len(tables[0]), rows):
                part = slice(start, start + rows)
                answers = model([table.select(part) for table in tables])
                columns = {name: cells[part] for name, cells in carried.items()}
                frame = _frame(first.schema, columns, answers, thresholds or {})
                report("Predicting", done := done + len(frame), len(stage))
                yield frame
    if notice:
        for text in stage.reader.skipped_files:
            notice(text)
        if empty := stage.reader.empty_rows:
            text = f"Skipped {empty:,} row(s) of {stage.name} in which all cells are empty."
            notice(Remark(text) if stage.read.rules.keeps_empty_rows else text)
        for text in _notices(first, stage.name, stage.columns, unknown, len(stage), capped):
            notice(text)


def predict_encoded(
    encoders: Encoders,
    rows: EncodedRows,
    model: Callable[[NDArray[Any]], Mapping[str, NDArray[Any]]],
    notice: Callable[[str], None],
    thresholds: Mapping[str, float] | None = None,
    capped: Container[str] = (),
) -> pl.DataFrame:
    """Return what `predict_frames` yields, for a `model` that takes the folds' input matrices."""
    frame = _frame(encoders.schema, dict(rows.meta), model(rows.matrices), thresholds or {})
    for text in _notices(encoders, FRAME_NAME, rows.meta, rows.unknown, len(frame), capped):
        notice(text)
    return frame


def _is_unseen(encoder: ColumnType, cells: StagedColumn) -> bool:
    if not isinstance(encoder, CategoryColumn):
        return False
    return not any((encoder.vocabulary.indices(piece) >= 0).any() for piece in cells)


def _notices(
    encoders: Encoders,
    source: str,
    columns: Container[str],
    unknown: Sequence[Counter[str]],
    rows: int,
    capped: Container[str],
) -> Iterator[str]:
    for name in encoders.saved.meta:
        if name not in columns:
            yield Remark(f"{source} has no meta column {name!r} to carry along.")
    if any(unknown[0].values()):
        counts = encoders.frequent(unknown[0], rows)
        frequent = Counter({name: n for name, n in counts.items() if name not in capped})
        yield from encoders.unknown_notices(frequent)
        yield from map(Remark, encoders.unknown_notices(unknown[0] - frequent))
    yield from encoders.outlier_warnings(reduce(operator.or_, unknown))


def _frame(
    schema: Schema,
    columns: dict[str, pl.Series],
    answers: Mapping[str, NDArray[Any]],
    thresholds: Mapping[str, float],
) -> pl.DataFrame:
    taken = {*columns, *schema.labels}
    for label in schema.labels.values():
        spelled = spell_answers(label, answers[label.name], thresholds.get(label.name))
        for name, values in spelled.items():
            while name != label.name and name in taken:
                name += "_"
            taken.add(name)
            columns[name] = values
    return pl.DataFrame([values.alias(name) for name, values in columns.items()])


def _carried(column: StagedColumn, index: int) -> pl.Series:
    """A meta column keeps its type, unless the source's chunks disagree on it."""
    return column[index] if len(column.dtypes) == 1 else text_of(column[index])
