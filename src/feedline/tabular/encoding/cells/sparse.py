"""A series of the type `SparseRows` carries a sparse matrix through frames, chunks and staging."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import polars as pl
from numpy.typing import NDArray

from feedline.data.order.permutation import Rows
from feedline.data.table.columns import offsets_of
from feedline.errors import DataError

_NAME = "feedline.sparse"


class SparseRows(pl.BaseExtension):
    """A cell lists a row's entries. The metadata holds the width, and any names of the features."""

    def __init__(self, storage: Any, metadata: str) -> None:
        super().__init__(_NAME, storage, metadata)

    @property
    def width(self) -> int:
        return int((self.ext_metadata() or "").partition(" ")[0])

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(json.loads((self.ext_metadata() or "").partition(" ")[2]))


pl.register_extension_type(_NAME, SparseRows)


def is_sparse(piece: object) -> TypeGuard[pl.Series]:
    return isinstance(piece, pl.Series) and isinstance(piece.dtype, SparseRows)


class Entries(NamedTuple):
    """These are compressed sparse rows. No row has an index twice, and what it lacks is zero."""

    offsets: Rows
    indices: NDArray[Any]
    values: NDArray[Any]
    width: int

    @classmethod
    def of(cls, piece: pl.Series | NDArray[Any]) -> "Entries":
        """Return the entries of a sparse series or a dense matrix, with float64 values."""
        if isinstance(piece, np.ndarray):
            offsets = offsets_of(np.count_nonzero(piece, axis=1))
            return cls(offsets, piece.nonzero()[1], piece[piece != 0], piece.shape[1])
        dtype, lists = piece.dtype, piece.ext.storage().to_arrow()
        assert isinstance(dtype, SparseRows)
        offsets = lists.offsets.to_numpy()
        indices, values = (field.to_numpy() for field in lists.flatten().flatten())
        return cls(offsets - offsets[0], indices, values.astype(np.float64), dtype.width)

    def series(self, names: Sequence[str] = ()) -> pl.Series:
        """Return a series that shares these arrays."""
        import pyarrow as pa

        pairs = pa.StructArray.from_arrays([self.indices, self.values], ["index", "value"])
        cells = pl.Series(pa.LargeListArray.from_arrays(self.offsets.astype(np.int64), pairs))
        return cells.ext.to(SparseRows(cells.dtype, f"{self.width} {json.dumps(list(names))}"))

    def row_sums(self, terms: NDArray[Any]) -> NDArray[Any]:
        """Add up a whole number or a truth for each entry, row by row."""
        sums = np.cumsum(terms)
        return np.diff(np.concatenate([np.zeros(1, sums.dtype), sums])[self.offsets])

    def only(self, kept: NDArray[np.bool_]) -> "Entries":
        offsets = offsets_of(self.row_sums(kept))
        return Entries(offsets, self.indices[kept], self.values[kept], self.width)

    def absent(self) -> NDArray[np.bool_]:
        """Mark the rows that are NaN throughout."""
        marked: NDArray[np.bool_] = np.diff(self.offsets) == self.width
        return self.row_sums(np.isnan(self.values)) == self.width if marked.any() else marked


def densified(cells: pl.Series) -> pl.Series:
    entries = Entries.of(cells)
    matrix = np.zeros((len(cells), entries.width))
    rows = np.repeat(np.arange(len(cells)), np.diff(entries.offsets))
    matrix[rows, entries.indices] = entries.values
    return pl.Series(cells.name, matrix[:, 0] if entries.width == 1 else matrix)


def sparse_series(name: str, matrix: Any, names: Sequence[str] = ()) -> pl.Series:
    """Return the rows of a matrix, which is left as it is. Duplicate entries are added up."""
    try:
        from scipy import sparse
    except ImportError:
        raise DataError("A sparse matrix needs an extra: pip install 'feedline[bio]'.") from None
    if hasattr(matrix, "coalesce"):
        tensor = matrix.detach().cpu().to_sparse_coo().coalesce()
        if tensor.dense_dim():
            raise DataError(f"The sparse tensor {name!r} has dense dimensions. Give a plain one.")
        values = tensor.values()
        values = values.float() if values.element_size() == 2 else values  # scipy has no halves.
        matrix = sparse.coo_array((values.numpy(), tuple(tensor.indices().numpy())), tensor.shape)
    if matrix.ndim == 1:
        return pl.Series(name, matrix.toarray())
    if matrix.ndim > 2 or matrix.dtype.kind not in "biuf" or not matrix.shape[1]:
        raise DataError(
            f"The matrix {name!r} is {matrix.dtype} of the shape {list(matrix.shape)}. Give real "
            "numbers, with one row for each of the table's, and at least one feature."
        )
    rows = sparse.csr_array(matrix)
    if not rows.has_canonical_format:
        rows = rows.copy()
        rows.sum_duplicates()
    values = rows.data.view(np.uint8) if rows.dtype == bool else rows.data
    values = values.astype(np.float64) if values.itemsize > 8 else values
    return Entries(rows.indptr, rows.indices, values, rows.shape[1]).series(names).alias(name)
