"""This module stacks cells that are arrays of several dimensions, as pandas and records hold."""

import sys
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from feedline.errors import DataError
from feedline.tabular.encoding.cells.vectors import layout_of

MayStack = Callable[[str], bool]
"""The function says whether a column is, or may become, a vector input that keeps its shape."""


def never(name: str) -> bool:
    return False


def stacked(name: str, cells: Collection[Any]) -> pl.Series | None:
    """Return a column of arrays, or None unless the cells are such arrays of numbers, of one size.

    A cell may be missing or flat. Arrays of one size in different shapes are an error.
    """
    rows = {}
    for row, cell in enumerate(cells):
        if isinstance(cell, list | tuple) or getattr(cell, "ndim", 0) > 0:
            rows[row] = cell
        elif not _is_missing(cell):
            return None
    if not any(map(_is_nested, rows.values())):
        return None
    try:
        present = {row: _as_numbers(cell) for row, cell in rows.items() if len(cell)}
    except (TypeError, ValueError, OverflowError, RuntimeError, AttributeError):
        return None
    shaped = {row: array.shape for row, array in present.items() if array.ndim > 1}
    if not shaped or len({array.size for array in present.values()}) > 1:
        return None
    first = max(shaped, key=lambda row: len(layout_of(shaped[row])))
    shape = shaped[first]
    for row, other in shaped.items():
        if layout_of(other) not in ((), layout_of(shape)):
            raise DataError(
                f"The column {name!r} has an array of the shape {list(shape)} in row {first + 1}, "
                f"and one of {list(other)} in row {row + 1}. Give all one shape."
            )
    values = pl.Series(name, np.stack([array.reshape(shape) for array in present.values()]))
    places = {row: place for place, row in enumerate(present)}
    return values.gather(pl.Series([places.get(row) for row in range(len(cells))], dtype=pl.UInt32))


def _is_missing(cell: Any) -> bool:
    pandas = sys.modules.get("pandas")
    is_nan = isinstance(cell, float | np.floating) and cell != cell
    return bool(cell is None or is_nan or (pandas and cell is pandas.NA))


def _is_nested(cell: Any) -> bool:
    if isinstance(cell, list | tuple):
        return bool(cell) and (isinstance(cell[0], list | tuple) or getattr(cell[0], "ndim", 0) > 0)
    return bool(cell.ndim > 1)


def _as_numbers(cell: Any) -> NDArray[Any]:
    """Return an array, a tensor or nested lists as an array. None among numbers becomes NaN."""
    array = np.asarray(cell if isinstance(cell, np.ndarray | list | tuple) else cell.tolist())
    if array.dtype.kind not in "biufO":
        raise TypeError(f"An array of {array.dtype} holds no numbers.")
    return array.astype(np.float64) if array.dtype == object else array
