"""Rows that do not fit the types which a sample of their corpus has decided.

A block keeps a column that does not fit, or that the sample lacks, as Python values. A batch has
the usual types unless one of its own rows needs another, so its form follows from its rows alone.
"""

from collections.abc import Sequence
from typing import Any

from feedline.data.corpus.base import Columns, Part, Types, merge
from feedline.data.table.columns import Column, Sparse, Text, Values
from feedline.data.table.content import StoredType


def merge_all(parts: Sequence[Part], types: Types) -> Columns:
    """Like `merge`, for parts that may have further columns, or wider types."""
    if all(is_regular(part.columns, types) for part in parts):
        return merge(parts, types)
    from feedline.data.corpus.values import from_python

    usual = {n: kind for n, kind in types.items() if all(_has(p.columns[n], kind) for p in parts)}
    merged = dict(merge(parts, usual))
    further = sorted({name for part in parts for name in part.columns} - types.keys())
    for name in (*types, *further):
        if name in usual:
            continue
        values = _python_values(parts, name)
        if name in types:
            merged[name] = from_python(values, types[name])
        elif any(value is not None for value in values):
            merged[name] = Values.from_values(values)
    return {name: merged[name] for name in (*types, *further) if name in merged}


def is_regular(columns: Columns, types: Types) -> bool:
    return len(columns) == len(types) and all(_has(columns[n], kind) for n, kind in types.items())


def _has(column: Column, kind: StoredType) -> bool:
    """Tell whether the column has this type. In a Mix, its integers may be narrower."""
    if isinstance(column, Text):
        return isinstance(column, Values) == (kind.kind == "values")
    assert not isinstance(column, Sparse)
    return column.values.dtype.kind != "f" or column.values.dtype == kind.dtype


def _python_values(parts: Sequence[Part], name: str) -> list[Any]:
    values: list[Any] = [None] * sum(len(part.rows) for part in parts)
    for columns, rows, places in parts:
        if (column := columns.get(name)) is not None:
            for place, value in zip(places.tolist(), column.gather(rows), strict=True):
                values[place] = value if isinstance(column, Text) else value.tolist()
    return values
