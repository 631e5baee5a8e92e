"""This module tells the Python objects that are values from those whose text is only a repr."""

from array import array
from collections.abc import Mapping
from datetime import date, time, timedelta
from enum import Enum
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from numbers import Number
from os import PathLike, fspath
from typing import Any
from uuid import UUID

import numpy as np
import polars as pl

from feedline.data.table.convert import is_instance, is_sparse_matrix

_USUAL = {type(None), str, int, float, bool}
_VALUES = (
    *(str, bytes, bytearray, Number, np.generic, date, time, timedelta, Enum, UUID),
    *(IPv4Address, IPv4Network, IPv6Address, IPv6Network),
)


def is_value(cell: Any) -> bool:
    """Return whether a cell is a single value, or a list, a set or an array of values.

    >>> is_value([1, "a", None]), is_value({"a": 1}), is_value([object()])
    (True, False, False)
    """
    if type(cell) in _USUAL or isinstance(cell, _VALUES):
        return not isinstance(cell, complex | np.complexfloating | np.void)
    if isinstance(cell, list | tuple | set | frozenset):
        return _USUAL.issuperset(map(type, cell)) or all(map(is_value, cell))
    if isinstance(cell, np.ndarray):
        return cell.dtype != object or all(map(is_value, cell.flat))
    if isinstance(cell, PathLike):
        return bool(str(cell) == fspath(cell))
    if hasattr(cell, "tolist"):
        return not is_sparse_matrix(cell)
    kinds = "Interval", "Period"
    return type(cell).__name__ == "NAType" or any(is_instance(cell, "pandas", k) for k in kinds)


def needs_listing(cell: Any) -> bool:
    """Return whether a cell holds values that polars may not find, so that it would be spelled."""
    is_foreign = is_instance(cell, "torch", "Tensor") or is_instance(cell, "pandas", "Series")
    return is_foreign or isinstance(cell, array | range | pl.Series)


def listed(cell: Any) -> Any:
    if not needs_listing(cell) or is_sparse_matrix(cell):
        return cell
    return cell.tolist() if hasattr(cell, "tolist") else list(cell)


def is_column(cells: Any) -> bool:
    """Return whether a dict of columns may hold this: cells in an order, or one value for all."""
    if isinstance(cells, Mapping | set | frozenset):
        return False
    return hasattr(cells, "__iter__") or hasattr(cells, "__arrow_c_array__") or is_value(cells)
