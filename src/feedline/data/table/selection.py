"""The rows that a table selects from its columns, as a range or an array of indices."""

from typing import Any, TypeAlias

import numpy as np

from feedline.data.order.permutation import Rows
from feedline.data.table.columns import read_only
from feedline.errors import ArgumentError

Selection: TypeAlias = range | Rows


class RowError(ArgumentError, IndexError):
    """A row that the table does not have."""


def out_of_range(row: int, length: int) -> RowError:
    return RowError(f"Row {row} is out of range for a table of {length} rows.")


def narrow(selection: Selection, rows: Any) -> Selection:
    """Select within `selection` by a slice, indices or a mask. A resulting range has step 1."""
    length = len(selection)
    if isinstance(rows, range) and rows.step == 1 and 0 <= rows.start <= rows.stop <= length:
        rows = slice(rows.start, rows.stop)
    if isinstance(rows, slice):
        try:
            part = selection[rows]
        except (TypeError, ValueError) as error:
            raise ArgumentError(f"Cannot choose rows by {rows}: {error}.") from None
        if isinstance(part, range) and part.step == 1:
            return part if part else range(0)
        chosen = as_rows(part)
    elif isinstance(selection, range):
        chosen = _indices(rows, length) + selection.start
    else:
        chosen = selection.take(_indices(rows, length))
    if len(chosen) == 0:
        return range(0)
    if chosen[-1] - chosen[0] == len(chosen) - 1 and (np.diff(chosen) == 1).all():
        return range(chosen[0], chosen[-1] + 1)
    return read_only(np.ascontiguousarray(chosen))


def as_rows(selection: Selection) -> Rows:
    if isinstance(selection, range):
        return np.arange(selection.start, selection.stop, selection.step, dtype=np.int64)
    return selection


def _indices(rows: Any, length: int) -> Rows:
    try:
        given = np.asarray(rows)
    except ValueError:  # Nested lists of unequal length.
        given = np.array(None)
    if given.ndim != 1 or (given.size and given.dtype.kind not in "biu"):
        raise ArgumentError(
            f"Cannot choose rows by {rows!r:.60}. Give a slice, a flat list or array of integers, "
            "or a boolean mask."
        )
    if given.dtype.kind == "b":
        if len(given) != length:
            raise RowError(f"The mask has {len(given)} entries, but the table has {length} rows.")
        return np.flatnonzero(given)
    if given.size == 0:
        return np.empty(0, np.int64)
    lowest, highest = int(given.min()), int(given.max())
    if lowest < -length or highest >= length:
        raise out_of_range(highest if highest >= length else lowest, length)
    indices = given.astype(np.int64, copy=False)
    return indices % length if lowest < 0 else indices
