"""This module converts the rarer types of pandas and Arrow to numbers, dates and categories."""

import json

import polars as pl

from feedline.tabular.encoding.cells.sparse import SparseRows

_PERIODS = {"Y": "y", "A": "y", "Q": "q", "M": "mo", "D": "d", "h": "h", "min": "m", "s": "s"}
"""Each frequency of pandas maps to the unit in which polars counts it."""


def as_seconds(cells: pl.Series) -> pl.Series:
    """Return a duration in seconds, and a time in seconds since midnight. Other cells stay."""
    if isinstance(dtype := cells.dtype, pl.Duration):
        return cells.to_physical() / {"ms": 1e3, "us": 1e6, "ns": 1e9}[dtype.time_unit]
    return cells.to_physical() / 1e9 if isinstance(dtype, pl.Time) else cells


def unwrapped(cells: pl.Series) -> pl.Series:
    """Return an extension type's cells in a type of polars' own. Other cells stay.

    An interval is a category such as `(0, 1.5]`, and a period is the date of its start. A period
    of a rare frequency is its ordinal.
    """
    if not isinstance(dtype := cells.dtype, pl.BaseExtension) or isinstance(dtype, SparseRows):
        return cells
    stored = cells.ext.storage()
    if dtype.ext_name() == "pandas.interval":
        closed = json.loads(dtype.ext_metadata() or "{}").get("closed")
        left, right = (end.cast(pl.String).str.strip_suffix(".0") for end in stored.struct.unnest())
        opening = "[" if closed in ("left", "both") else "("
        closing = "]" if closed in ("right", "both") else ")"
        return (opening + left + ", " + right + closing).cast(pl.Categorical)
    if dtype.ext_name() == "pandas.period":
        frequency = json.loads(dtype.ext_metadata() or "{}").get("freq", "")
        if unit := _PERIODS.get(frequency.removesuffix("-DEC")):
            offsets = stored.cast(pl.String) + unit
            return pl.select(pl.datetime(1970, 1, 1).dt.offset_by(pl.lit(offsets))).to_series()
    return stored
