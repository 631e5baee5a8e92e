"""One pass over the parsed columns finds what each holds, and which rows are alike."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from feedline.data.order.counter import Bits, bits_between
from feedline.tabular.encoding.cells.sparse import Entries, is_sparse
from feedline.tabular.encoding.cells.spelling import Floats, Mask
from feedline.tabular.encoding.column_types import column_type
from feedline.tabular.encoding.reading.genome import reverse_complement
from feedline.tabular.encoding.schema import Input, Schema
from feedline.tabular.encoding.staging.column import (
    MANY_COLUMNS,
    StagedColumn,
    absent,
    side_by_side,
    text_of,
)
from feedline.tabular.encoding.staging.spool import Piece
from feedline.tabular.encoding.staging.stage import Stage
from feedline.tabular.encoding.survey import Survey

_SHOWN_CLASSES = 50
_LONG_SEQUENCE = 1000
_GLANCE, _DIGITS_OF_A_KEY = 1000, 6
_CLASHES = 20
"""Among n measurements with n² / 20 possible values, some ten pairs would be equal."""
_NUCLEOTIDES = ("ACGT", "ACGU", "ACGTN", "ACGUN")
_ODD = np.uint64(0x9E3779B97F4A7C15)
_HALF = np.uint64(32)


@dataclass(frozen=True)
class Extent:
    missing: int
    low: float
    high: float
    """`low` and `high` bound the numbers, or the lengths of text. Without values they are NaN."""


def row_keys(survey: Survey) -> list[str]:
    """List the inputs that only number the rows, and so differ between a row and its copy."""
    names = [name for name, spec in survey.inputs.items() if spec.type == "number"]
    keys = [name for name in names[:MANY_COLUMNS] if _is_key(survey.stage[name])]
    keyed = set(map(survey.spec.column_of, keys))
    return keys if any(survey.spec.column_of(name) not in keyed for name in survey.inputs) else []


def _is_key(column: StagedColumn) -> bool:
    """Whether no whole number recurs, though they lie close together or are codes of one length."""

    def are_distinct(values: Floats) -> bool:
        return not (values % 1 != 0).any() and len(np.unique(values)) == len(values)

    if not are_distinct(column[0][:_GLANCE]):
        return False
    values = np.concatenate(list(column))
    low, high = values.min(), values.max()
    are_codes = len(f"{low:.0f}") == len(f"{high:.0f}") >= _DIGITS_OF_A_KEY
    return bool(are_codes or high - low < len(values) ** 2 / _CLASHES) and are_distinct(values)


def profile(survey: Survey, keys: Container[str]) -> tuple[dict[str, Extent], Bits, Bits]:
    """Return each column's extent, the rows' hashes of the inputs, and those with the labels.

    The inputs among `keys` are not hashed.
    """
    hashes = np.zeros(len(survey.stage), np.uint64)
    numbers = [n for n, spec in survey.inputs.items() if spec.type == "number" and n not in keys]
    extents = _scan_numbers(survey.stage, numbers, hashes) if len(numbers) > MANY_COLUMNS else {}
    for name, spec in survey.inputs.items():
        if name not in extents:
            into = np.zeros_like(hashes) if name in keys else hashes
            extents[name] = _scan(survey.stage[name], into, spec.alphabet)
    labelled = hashes.copy()
    extents |= {name: _scan(survey.stage[name], labelled) for name in survey.spec.labels}
    return extents, hashes, labelled


def summarise(
    survey: Survey, extents: dict[str, Extent], schema: Schema, rows: dict[str, Mask], folds: int
) -> dict[str, Any]:
    """Describe the data as JSON. Rows, classes and counts are those of the first fold."""
    columns: list[dict[str, Any]] = []
    options = survey.spec.options
    for name, spec in (survey.inputs | survey.spec.labels).items():
        extent, described = extents[name], schema[name]
        role = "label" if name in schema.labels else "input"
        column: dict[str, Any] = {"name": name, "role": role, "type": spec.type}
        column["missing"] = extent.missing
        if name in options:
            column["option_of"] = options[name]
        if described.form == "category" or described.classes:
            column["class_count"] = len(described.classes)
            column["classes"] = list(described.classes[:_SHOWN_CLASSES])
            if name in schema.labels:
                column["counts"] = list(schema.labels[name].counts[:_SHOWN_CLASSES])
        elif extent.missing < len(survey.stage):
            if isinstance(described, Input):
                column |= column_type(spec.type).describe(described, extent.low, extent.high)
            else:
                column["range"] = [extent.low, extent.high]
        columns.append(column)
    columns += [{"name": name, "role": "meta"} for name in survey.spec.meta]
    columns += [{"name": n, "role": "left out", "reason": r} for n, r in survey.left_out.items()]
    sizes = {split: int(np.count_nonzero(mask)) for split, mask in rows.items()}
    unlabelled = survey.stage.unlabelled + len(survey.stage) - sum(sizes.values())
    return {"rows": sizes, "unlabelled": unlabelled, "folds": folds, "columns": columns}


def long_sequences(stage: Stage, schema: Schema) -> list[str]:
    """Return a notice for each sequence whose length is set by a few very long rows."""
    notices = []
    for name, column in schema.inputs.items():
        if column.form != "sequence" or column.shape[0] < _LONG_SEQUENCE:
            continue
        lengths = pl.concat(cells.str.len_chars() for cells in stage[name].texts())
        usual = int(lengths.quantile(0.95, "lower") or 0)
        if (row := lengths.arg_max()) is not None and min(
            lengths[row], column.shape[0]
        ) > 5 * usual:
            notices.append(
                f"{stage.locations.locate(row)[2]}, column {name!r} has {lengths[row]:,} letters, "
                f"though 95% of the rows have at most {usual:,}. Every row is padded to "
                f"{column.shape[0]:,}, which slows training. To cut the long ones, set "
                f"data.inputs.{name} to {{type: sequence, length: {usual}, truncate: true}}."
            )
    return notices


def _scan(column: StagedColumn, hashes: Bits, alphabet: str | None = None) -> Extent:
    missing, low, high = 0, np.nan, np.nan
    for start, piece in column.placed():
        piece = text_of(piece) if isinstance(piece, pl.Series) and not is_sparse(piece) else piece
        missing += int(np.count_nonzero(absent(piece)))
        sizes = _sizes(piece)
        low = np.fmin(low, np.fmin.reduce(sizes, axis=None))
        high = np.fmax(high, np.fmax.reduce(sizes, axis=None))
        mixed = hashes[start : start + len(piece)]
        mixed ^= _bits(_one_strand(piece) if alphabet in _NUCLEOTIDES else piece)
        mixed ^= mixed >> _HALF
        mixed *= _ODD
    return Extent(missing, float(low), float(high))


def _scan_numbers(stage: Stage, names: list[str], hashes: Bits) -> dict[str, Extent]:
    """Do what `_scan` does, for many columns of numbers at a time."""
    columns, weights = [stage[name] for name in names], _weights(len(names))
    missing, (low, high) = np.zeros(len(names), int), np.full((2, len(names)), np.nan)
    for index, start in enumerate(stage.locations.starts):
        for part, piece in side_by_side(columns, index):
            missing[part] += np.count_nonzero(np.isnan(piece), axis=1)
            low[part] = np.fmin(low[part], np.fmin.reduce(piece, axis=1))
            high[part] = np.fmax(high[part], np.fmax.reduce(piece, axis=1))
            # A sum does not depend on how many columns a chunk's blocks have.
            hashes[start : start + piece.shape[1]] += _row_bits(piece.T, weights[part])
    return dict(zip(names, map(Extent, missing.tolist(), low.tolist(), high.tolist()), strict=True))


def _one_strand(cells: pl.Series) -> pl.Series:
    """Return the same text for a sequence and for its reverse complement."""
    strands = cells.fill_null("").str.to_uppercase().str.replace_all("U", "T", literal=True)
    return pl.Series([min(each, reverse_complement(each)) for each in strands.to_list()])


def _sizes(piece: Piece) -> Any:
    if not is_sparse(piece):
        return piece.str.len_chars().to_numpy() if isinstance(piece, pl.Series) else piece
    entries = Entries.of(piece)
    has_zeros = len(entries.values) < len(piece) * entries.width
    return np.append(entries.values, 0.0) if has_zeros else entries.values


def _bits(piece: Piece) -> Bits:
    if is_sparse(piece):  # A zero adds nothing, so these are the hashes of the dense rows.
        entries = Entries.of(piece)
        bits = entries.values.view(np.uint64)
        return entries.row_sums((bits ^ bits >> _HALF) * _weights(entries.width)[entries.indices])
    if isinstance(piece, pl.Series):
        return piece.hash().to_numpy()
    return piece.view(np.uint64) if piece.ndim == 1 else _row_bits(piece, _weights(piece.shape[1]))


def _weights(count: int) -> Bits:
    return bits_between(0, 0, count) | np.uint64(1)


def _row_bits(rows: Floats, weights: Bits) -> Bits:
    bits = rows.view(np.uint64)
    return np.asarray((bits ^ bits >> _HALF) @ weights)
