"""This module parses lists of numbers, which are typed, or spelled as `[0.1, 0.2]`."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from feedline.tabular.encoding.cells.sparse import SparseRows
from feedline.tabular.encoding.cells.spelling import Floats, refuse, without

_ITEM = r"(?:[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]+)?|-?inf(?:inity)?|nan|null|none)"
_LIST = rf"(?i)^\[\s*(?:{_ITEM}(?:(?:\s*[,;]\s*|\s+){_ITEM})*\s*)?\]$"


def holds_vectors(dtype: pl.DataType) -> bool:
    if isinstance(dtype, SparseRows):
        return True
    inner = dtype
    while isinstance(inner, pl.Array) or (isinstance(inner, pl.List) and inner is dtype):
        inner = inner.inner  # type: ignore[assignment]
    return inner is not dtype and (inner.is_numeric() or inner in (pl.Boolean, pl.Null))


def layout_of(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the dimensions that decide the order of an array's values. A flat one has none.

    >>> layout_of([1, 28, 28]), layout_of([784, 1])
    ((28, 28), ())
    """
    sizes = tuple(size for size in shape if size != 1)
    return sizes if len(sizes) > 1 else ()


def are_vectors(cells: pl.Series) -> pl.Series:
    """Return which text cells spell a list of numbers; null where missing."""
    return without(cells).str.contains(_LIST)


def as_lists(cells: pl.Series) -> pl.Series:
    """Return text or typed cells as flat lists of floats. An empty list is missing."""
    if cells.dtype == pl.String:
        refuse(~are_vectors(cells), "is not a list of numbers, such as [0.1, 0.2]. Correct it.")
        cells = without(cells).str.extract_all(f"(?i){_ITEM}")
    elif isinstance(cells.dtype, pl.Array) and len(cells.dtype.shape) > 1:
        flat = cells.reshape((len(cells), -1))
        cells = flat.zip_with(cells.is_not_null(), flat.clear(len(cells)))
    lists = cells.cast(pl.List(pl.Float64), strict=False)
    return lists.zip_with((lists.list.len() > 0).fill_null(False), lists.clear(len(lists)))


def as_matrix(lists: pl.Series, width: int) -> Floats:
    """Return an `[N, width]` matrix, with NaN for missing rows and items."""
    lengths = lists.list.len()
    if len(odd := lengths.filter(lengths != width)):
        refuse(
            lengths != width,
            f"has {odd[0]} numbers, but the column's vectors have {width}. Give all one length.",
        )
    present = lists.is_not_null().to_numpy()
    matrix = np.full((len(lists), width), np.nan)
    if present.any():
        matrix[present] = lists.drop_nulls().explode().to_numpy().reshape(-1, width)
    return matrix
