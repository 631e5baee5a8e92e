"""This module finds the numbers that are no measurements: wild values, codes and totals."""

import re
from collections.abc import Mapping

import numpy as np

from feedline.errors import DataError, abridged
from feedline.tabular.encoding.cells.numbers import without_codes
from feedline.tabular.encoding.cells.spelling import Floats, Mask
from feedline.tabular.encoding.column_types.number import bounds_of, is_wild
from feedline.tabular.encoding.profile import Extent
from feedline.tabular.encoding.staging.column import MANY_COLUMNS, StagedColumn
from feedline.tabular.encoding.survey import Survey

_FEWEST_ROWS = 20
_FEWEST_REPEATS = 3
_FEWEST_SUMMED = 10
_FEWEST_VALUES = 10
"""Fewer distinct values do not show how a column is distributed."""
_ROWS_FOR_EACH_WILD = 1000
_GLANCE = 1000
_NINES = re.compile(r"-?9{2,}(\.9+)?")


def refuse_totals(survey: Survey) -> None:
    """Refuse a first or last row that sums up a number label, or two number inputs."""
    stage = survey.stage
    if not survey.spec.read.rules.refuses_totals or len(stage) < _FEWEST_SUMMED:
        return
    labels = [name for name, label in survey.spec.labels.items() if label.type == "number"]
    for end, row in ((-1, len(stage) - 1), (0, 0)):
        totals = (n for n in (*labels, *_numbers(survey)) if _is_total(stage[n], end))
        names = list(dict.fromkeys(map(survey.spec.column_of, totals)))
        if len(names) > 1 or set(names) & set(labels):
            place, where = stage.locations.locate(row)[2], abridged(list(map(repr, names)))
            raise DataError(
                f"{place} is a row of totals: in {where} it holds the sum of all other rows. "
                "Remove that row."
            )


def _is_total(column: StagedColumn, end: int) -> bool:
    total, near = float(column[end][end]), column[end][:_GLANCE]
    if not total or np.count_nonzero(np.abs(near) * 2 > abs(total)) > 1:
        return False  # This glance spares most columns a pass. A total dwarfs each of its terms.
    return bool(np.isclose(sum(np.nansum(piece) for piece in column) - total, total, 1e-4, 0))


def refuse_coded_labels(survey: Survey) -> None:
    """Refuse a number label with a value that may be a code for missing, unless that is decided."""
    if not survey.spec.read.rules.refuses_doubtful_labels:
        return
    for name, label in survey.spec.labels.items():
        if label.type == "number" and (found := _code(survey.stage[name])):
            code, finding = found
            raise DataError(
                f"The label {finding} If that stands for a missing value, set data.read.missing "
                f"to [{code}]. If it was measured, set data.read.not_missing to [{code}]."
            )


def coded_inputs(survey: Survey, extents: Mapping[str, Extent]) -> list[str]:
    """Return a notice for each such input. A model can learn what a code means, so it stays."""
    return [
        f"{found[1]} If that stands for a missing value, list it under data.read.missing."
        for name in _numbers(survey)
        if _looks_coded(extents[name].low) or _looks_coded(extents[name].high)
        if (found := _code(survey.stage[name]))
    ]


def wild_rows(survey: Survey, extents: Mapping[str, Extent]) -> dict[str, Mask]:
    """Mark the rows of each number input that has a few values far beyond all its others.

    Its encoder must not learn from them, since one such value would decide its scale and bounds.
    """
    if not survey.spec.read.rules.ignores_wild_values:
        return {}
    found = {}
    for name in _numbers(survey):
        if _may_be_wild(survey.stage[name], extents[name]):
            values = np.concatenate(list(survey.stage[name]))
            ordered = np.sort(values[~np.isnan(values)])
            rows = (values > _highest_tame(ordered)) | (values < -_highest_tame(-ordered[::-1]))
            if rows.any():
                found[name] = rows
    return found


def _numbers(survey: Survey) -> list[str]:
    """A very wide table is spared these passes over each column."""
    names = [name for name, spec in survey.inputs.items() if spec.type == "number"]
    return names if len(names) <= MANY_COLUMNS else []


def _looks_coded(value: float) -> bool:
    return bool(_NINES.fullmatch(f"{value:.15g}")) or (value <= -9 and value.is_integer())


def _code(column: StagedColumn) -> tuple[str, str] | None:
    """Return a lowest or highest value that recurs far from the others, and a sentence on it.

    Zero is never a code, since many measurements are either zero or large.
    """
    values = without_codes(np.concatenate(list(column)), column.read.not_missing)
    values = values[~np.isnan(values)]
    for end in (float(values.min()), float(values.max())) if len(values) else ():
        others = values[values != end]
        count, code = len(values) - len(others), f"{end:.15g}"
        recurs = count >= _FEWEST_REPEATS or _NINES.fullmatch(code)
        if end and recurs and len(others) >= _FEWEST_ROWS and _stands_apart(end, others):
            return code, (
                f"{column.name!r} is {code} in {count:,} row(s), and otherwise between "
                f"{others.min():g} and {others.max():g}."
            )
    return None


def _stands_apart(end: float, others: Floats) -> bool:
    low, high = others.min(), others.max()
    gap, is_coded = max(low - end, end - high), _looks_coded(end)
    if gap > 2 * (high - low) > 0:
        return is_coded or len(np.unique(others)) >= _FEWEST_VALUES
    # Among quantities that are never negative, a code need not be as far.
    return bool(is_coded and end < 0 <= low < high and gap > np.quantile(others, 0.25) - low)


def _may_be_wild(column: StagedColumn, extent: Extent) -> bool:
    """A glance at the first rows spares most columns a sort."""
    first = column[0][:_GLANCE]
    if len(first := np.sort(first[~np.isnan(first)])) < _FEWEST_ROWS:
        return True
    low, high = first[1], first[-2]
    return bool(max(extent.high - high, low - extent.low) > 4 * (high - low))


def _highest_tame(ordered: Floats) -> float:
    """Return the value that is followed by a wild one, among the last few, or else infinity."""
    few = len(ordered) // _ROWS_FOR_EACH_WILD + 1
    usual = ordered[few:-few]
    if len(usual) < _FEWEST_ROWS or np.count_nonzero(np.diff(usual)) + 1 < _FEWEST_VALUES:
        return np.inf
    lower, upper = ordered[-few - 1 : -1], ordered[-few:]
    wild = is_wild(upper, *bounds_of(usual[0], lower, usual.std()), usual.mean())
    return float(lower[wild.argmax()]) if wild.any() else np.inf
