"""This module holds the spellings of missing, true and false, and the error that names a cell."""

from collections.abc import Collection, Mapping
from typing import TypeAlias

import numpy as np
import polars as pl
from numpy.typing import NDArray

from feedline.errors import DataError
from feedline.tabular.encoding.cells.sparse import is_sparse
from feedline.tabular.encoding.spec import ReadSpec

Floats: TypeAlias = NDArray[np.float64]
Mask: TypeAlias = NDArray[np.bool_]

# Not in any case: Na is sodium and Nan a name.
_MISSING = (
    *("NA", "na", "N/A", "n/a", "N/a", "#N/A", "<NA>"),
    *("null", "NULL", "Null", "NaN", "nan", "NAN", "?", "\\N"),
)
NO_NUMBER = ("None", "none", "NONE", "NaT")
"""These count as missing among numbers and dates, but are values among categories."""
TRUTH: Mapping[str, bool] = {
    **dict.fromkeys(("true", "yes", "on", "t", "y"), True),
    **dict.fromkeys(("false", "no", "off", "f", "n"), False),
}


class BadCell(Exception):
    """This is raised for a cell that cannot be used. `StagedColumn.blamed` adds its location."""

    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = int(row), problem

    def located(self, where: str, column: str, cell: str) -> DataError:
        shown = repr(cell[:60]) + ("..." if len(cell) > 60 else "")
        return DataError(f"{where}, column {column!r}: {shown} {self.problem}")


def refuse(bad: pl.Series | Mask | np.bool_, problem: str) -> None:
    """Raise for the first of the `bad` cells, if there is one."""
    rows = bad.arg_true() if isinstance(bad, pl.Series) else np.flatnonzero(bad)
    if len(rows):
        raise BadCell(rows[0], problem)


def missing_spellings(read: ReadSpec) -> list[str]:
    return ["", *read.missing, *(word for word in _MISSING if word not in read.not_missing)]


def without(cells: pl.Series, spellings: Collection[str] = NO_NUMBER) -> pl.Series:
    """Return the text cells, with null in place of these spellings."""
    absent = cells.is_in(list(spellings))
    return cells.set(absent.fill_null(False), None) if absent.any() else cells


def as_text(cells: pl.Series) -> pl.Series:
    """Return cells of any type as a file would spell them, without spaces around: 7.0 is `7`."""
    if is_sparse(cells):  # Only an error shows such a row.
        return pl.Series(cells.name, ["a sparse row"] * len(cells))
    if cells.dtype.is_float():
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if isinstance(cells.dtype, pl.List | pl.Array) and cells.dtype.inner.is_numeric():
        items = cells.cast(pl.List(pl.String)).list.eval(pl.element().fill_null("NaN"))
        return "[" + items.list.join(", ") + "]"
    if cells.dtype.is_nested() or cells.dtype in (pl.Object, pl.Binary, pl.Duration):
        spelled = [cell if cell is None else str(cell) for cell in cells.to_list()]
        return pl.Series(cells.name, spelled, pl.String)
    return cells.cast(pl.String).str.strip_chars()


def are_truths(values: Collection[str]) -> bool:
    """Return whether all values spell true or false. N and T, as in normal and tumour, do not.

    >>> are_truths(["Yes", "no", "TRUE"]), are_truths(["N", "T"])
    (True, False)
    """
    words = {value.lower() for value in values}
    letters = {word for word in words if len(word) == 1}
    return words <= TRUTH.keys() and (letters <= {"t", "f"} or letters <= {"y", "n"})
