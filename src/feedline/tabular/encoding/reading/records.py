"""This module turns records, which are a dict for each row, into a frame.

A key that a record lacks is a missing value. A column whose values have one plain type keeps it,
and any other is spelled as a file would have it. polars' own conversion would silently drop a key
that the first rows lack, and take a date among numbers for a count of days.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from enum import Enum
from typing import Any

import numpy as np
import polars as pl

from feedline.errors import ArgumentError, DataError
from feedline.tabular.encoding.cells.objects import is_value
from feedline.tabular.encoding.reading.arrays import MayStack, never, stacked

_PLAIN = (str, bool, int, float, datetime, date, time, timedelta, bytes)


def records_frame(records: Sequence[Any], may_stack: MayStack = never) -> pl.DataFrame:
    """Return a frame with a row for each record, and a column for each key of any.

    >>> records_frame([{"a": 1, "b": 7}, {"a": 1.5, "b": "x"}, {}]).rows()
    [(1.0, '7'), (1.5, 'x'), (None, None)]
    """
    if not records:
        raise DataError("The list of records is empty. Give a dict for each row.")
    columns: dict[str, list[Any]] = {}
    for row, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise ArgumentError(
                f"The data is a {type(records).__name__} whose row {row + 1} is of type "
                f"{type(record).__name__}. Give a dict for each row, from column names to values."
            )
        for key, value in record.items():
            if (name := str(key)) not in columns:
                columns[name] = [None] * len(records)
            columns[name][row] = value
    try:
        return pl.DataFrame([_series(name, cells, may_stack) for name, cells in columns.items()])
    except UnicodeEncodeError as error:
        raise DataError(
            f"A record has the text {error.object!r:.60}, which is not valid Unicode. Correct it."
        ) from None


def _series(name: str, values: list[Any], may_stack: MayStack) -> pl.Series:
    if not is_value(values):
        objects = [cell if not is_value(cell) else _plain(cell) for cell in values]
        return pl.Series(name, objects, pl.Object)
    cells = list(map(_plain, values))
    kinds = {type(cell) for cell in cells if cell is not None}
    if kinds == {list} and may_stack(name) and (arrays := stacked(name, values)) is not None:
        return arrays
    with suppress(OverflowError, TypeError):
        if kinds == {int, float}:
            return pl.Series(name, cells, pl.Float64)
        if len(kinds) == 1:
            return pl.Series(name, cells, strict=kinds != {list})
    return pl.Series(name, [cell if cell is None else _spelled(cell) for cell in cells], pl.String)


def _plain(value: Any) -> Any:
    """Return a value as one of the `_PLAIN` types or a flat list of them, or None if missing."""
    if value is None or type(value) in _PLAIN:
        return value if value == value else None
    if isinstance(value, Enum):
        return _plain(value.value)
    if (pandas := sys.modules.get("pandas")) and (value is pandas.NA or value is pandas.NaT):
        return None
    if isinstance(value, np.datetime64 | np.timedelta64):  # Nanoseconds would become an int.
        return value.astype(f"{value.dtype.kind}8[us]").item()
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return list(_items(value))
    return value if isinstance(value, date | timedelta) else str(value)


def _items(values: Sequence[Any]) -> Iterator[Any]:
    for item in map(_plain, values):
        yield from item if isinstance(item, list) else [item]


def _spelled(cell: Any) -> str:
    if isinstance(cell, float):
        return str(cell).removesuffix(".0")
    if isinstance(cell, timedelta):
        return _spelled(cell.total_seconds())
    return str(cell).lower() if isinstance(cell, bool) else str(cell)
