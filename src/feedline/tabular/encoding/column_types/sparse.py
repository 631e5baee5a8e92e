"""This module parses, fits and scales a `vector` that is sparse, and never makes it dense.

Each step gives what it would for the dense form, apart from the count of alarming values.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from feedline.data.table.columns import Sparse
from feedline.errors import DataError, abridged
from feedline.tabular.encoding.cells.numbers import finite
from feedline.tabular.encoding.cells.sparse import Entries, SparseRows
from feedline.tabular.encoding.cells.spelling import BadCell, Floats, Mask
from feedline.tabular.encoding.column_types.base import Encoded
from feedline.tabular.encoding.column_types.number import FEWEST_SHIFTED, is_wild, rounded, scaled
from feedline.tabular.encoding.staging.column import StagedColumn
from feedline.tabular.encoding.staging.spool import Piece


def match_features(column: StagedColumn, trained: tuple[str, ...] | None) -> tuple[str, ...]:
    """Give all pieces the features of the `trained` rows, or else of the first, and name them.

    `trained` is None while training, and empty if the features had no names.
    """
    if trained == () or not (trained or any(isinstance(d, SparseRows) for d in column.dtypes)):
        return ()
    wanted = trained or next(filter(None, map(_names_of, column)), ())
    other = "the training rows" if trained else "another part"

    def matched(piece: Piece) -> Piece:
        names = _names_of(piece)
        if names == wanted or not (names or any(str(i) != n for i, n in enumerate(wanted))):
            return piece
        if not names:
            raise DataError(
                f"The features of {column.name!r} have no names, but those of {other} have, such "
                f"as {wanted[0]!r}. Give an .h5ad file or an AnnData object, with var_names."
            )
        places, counts = {name: place for place, name in enumerate(wanted)}, Counter(names)
        if lacking := [repr(name) for name in wanted if name not in counts]:
            raise DataError(
                f"{column.name!r} lacks {len(lacking):,} of the {len(wanted):,} features of "
                f"{other}: {abridged(lacking)}. Its var_names begin with {names[0]!r}. Give the "
                "same kind of names and all of these features, or tune on the shared ones."
            )
        counts |= Counter(wanted)
        if repeated := [name for name in wanted if counts[name] > 1]:
            raise DataError(
                f"The features of {column.name!r} are not in the order of {other}, and the name "
                f"{repeated[0]!r} is not unique. Give them in that order, or use unique var_names."
            )
        if not trained and len(names) > len(wanted):
            raise DataError(
                f"The parts of {column.name!r} have {len(wanted):,} and {len(names):,} features. "
                "Give all the same var_names, as anndata.concat does."
            )
        entries = Entries.of(piece)
        moved = np.array([places.get(name, -1) for name in names], np.int32)[entries.indices]
        return entries._replace(indices=moved, width=len(wanted)).only(moved >= 0).series()

    column.convert(matched)
    return wanted


def _names_of(piece: Any) -> tuple[str, ...]:
    return piece.dtype.names if isinstance(piece.dtype, SparseRows) else ()


def parse_sparse(piece: pl.Series, width: int, infinity: str) -> pl.Series:
    entries = Entries.of(piece)
    if entries.width != width:
        raise BadCell(
            0,
            f"has {entries.width} numbers, but the column's vectors have {width}. "
            "Give all one length.",
        )
    try:
        values = finite(entries.values, infinity)
    except BadCell as bad:
        raise BadCell(
            int(entries.offsets.searchsorted(bad.row, "right")) - 1, bad.problem
        ) from None
    return piece if values is entries.values else entries._replace(values=values).series()


def sparse_statistics(column: StagedColumn, training: Mask) -> tuple[Any, ...]:
    """Return each feature's mean, deviation, lowest and highest value in the `training` rows."""

    def stored() -> Iterator[tuple[Any, Floats]]:
        for start, piece in column.placed():
            entries = Entries.of(piece)
            kept = np.repeat(training[start : start + len(piece)], np.diff(entries.offsets))
            yield entries.indices[kept].astype(np.intp), entries.values[kept]

    width, rows = Entries.of(column[0][:1]).width, np.count_nonzero(training)
    listed, gaps, sums, squares = np.zeros((4, width))
    low, high = np.full(width, np.inf), np.full(width, -np.inf)
    # These add one entry at a time, so that no sum depends on where a file's chunks end.
    for indices, values in stored():
        listed += np.bincount(indices, minlength=width)
        if (missing := np.isnan(values)).any():
            gaps += np.bincount(indices[missing], minlength=width)
            indices, values = indices[~missing], values[~missing]
        np.add.at(sums, indices, values)
        np.minimum.at(low, indices, values)
        np.maximum.at(high, indices, values)
    zeros, count = rows - listed, np.maximum(rows - gaps, 1)
    has_zero = (zeros > 0) | (gaps == rows)
    low, high = np.where(has_zero, low.clip(max=0), low), np.where(has_zero, high.clip(0), high)
    mean = np.where(low == high, low, sums / count)
    for indices, values in stored():
        np.add.at(squares, indices, np.fmax(np.square(values - mean[indices]), 0))
    deviation = np.sqrt((squares + zeros * mean**2) / count)
    return *zip(*map(rounded, mean.tolist(), deviation.tolist()), strict=True), low, high


def encode_sparse(piece: pl.Series, settings: Floats, shape: tuple[int, ...]) -> Encoded:
    """`settings` has a row each for the low and high bounds, the mean, the scale and the fill."""
    entries, (low, high, mean, scale, fill) = Entries.of(piece), settings
    at = entries.indices.astype(np.intp)
    bounded = entries.values.clip(low[at], high[at])
    values = scaled(bounded, mean[at], scale[at], fill[at]).values
    default = scaled(np.clip(0.0, low, high), mean, scale, fill).values.reshape(shape)

    # A feature that is nearly always zero shows little of its range, so a wild value must be wild
    # for all of them. Its unit has changed if most of its values other than zero are bounded.
    beyond = np.flatnonzero(abs(bounded - entries.values) > 0)
    wild = is_wild(entries.values[beyond], low.min(), high.max(), fill.mean())
    alarming, counts = (np.bincount(at[e], minlength=len(low)) for e in (beyond[wild], beyond))
    are_most = 2 * counts > np.bincount(at, minlength=len(low))
    is_shifted = are_most & (counts >= FEWEST_SHIFTED) & (low < high)
    unknown = int(np.where(is_shifted, counts, alarming).sum())
    return Encoded(Sparse.of(entries.offsets, at, values, default), entries.absent(), unknown)
