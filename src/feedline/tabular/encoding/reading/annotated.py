"""This module reads AnnData, as an .h5ad file or an object: the matrix `X`, and `obs` beside it."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from feedline.data.table.convert import is_instance
from feedline.errors import DataError, FeedlineError, abridged
from feedline.tabular.encoding.cells.sparse import sparse_series
from feedline.tabular.encoding.reading import frames
from feedline.tabular.encoding.reading.arrays import MayStack, never
from feedline.tabular.encoding.reading.chunk import Chunk, Likely, SourceLocation, chunk_bytes
from feedline.tabular.encoding.reading.header import tidy_name
from feedline.tabular.encoding.rules import Rules

MATRIX, INDEX, OBJECT_NAME = "X", "obs_names", "the AnnData object"
_UNREAD = "layers", "obsm", "raw"
_PASSES = 16
"""A file that holds X by columns is read at most this often, for a share of the rows each time."""


def is_anndata(data: object) -> bool:
    return is_instance(data, "anndata", "AnnData")


def as_source(data: Any, may_stack: MayStack = never) -> Any:
    """Return data that is no path as a polars frame, unless it is an AnnData object."""
    return data if is_anndata(data) else frames.as_frame(data, may_stack)


class AnnDataPart:
    """The index of `obs` is an id, so it is a column only if that is `wanted`, or all are."""

    def __init__(self, data: Any, name: str, rules: Rules, wanted: Collection[str] | None) -> None:
        self._data, self._name, self._rules = data, name, rules
        with self._opened() as (obs, var, matrix, unread):
            self._features = list(map(str, var.index))
            if matrix is not None and matrix.shape != (len(obs), len(var)):
                raise ValueError(f"X is {list(matrix.shape)}, for {len(obs)} by {len(var)} names")
        if matrix is not None and MATRIX in (tidy_name(str(each)) for each in obs.columns):
            raise DataError(f"The obs of {name} has a column {MATRIX!r}, as the matrix. Rename it.")
        columns = obs.reset_index(drop=True)
        for alias in dict.fromkeys([INDEX, obs.index.name or INDEX]):
            if alias not in (*columns, MATRIX) and (wanted is None or alias in wanted):
                columns = columns.assign(**{alias: obs.index.astype(str)})
        self._obs, self._rows = frames.as_frame(columns), len(obs)
        self._unread = unread
        has_matrix = matrix is not None and len(var) > 0
        self.columns = [MATRIX] * has_matrix + self._obs.columns
        self.notices = (
            [f"Only X and obs are read from {name}, and not {abridged(unread)}."] if unread else []
        )

    def explain(self, name: str) -> str:
        """Say how to use a name that is no column, if another part of the data has it."""
        for place in self._unread:
            if name == place or place.endswith(f"[{name!r}]"):
                values = "raw.X, var=adata.raw.var" if place == "raw" else place
                values += ", var=adata.var" * place.startswith("layers")
                return (
                    f"That is its {place}, and only X and obs are read. Make it the X of a new "
                    f"object: AnnData(adata.{values}, obs=adata.obs)."
                )
        if name in self._features:
            return (
                "That is one of its var_names. Copy that feature into obs, with "
                f"adata.obs[{name!r}] = adata.obs_vector({name!r}). If it is a label, also "
                "remove it from X, where it would give the answer away."
            )
        return ""

    def chunks(self, columns: Sequence[str], likely: Likely) -> Iterator[Chunk]:
        with self._opened(whole=False) as (_, _, matrix, _):
            start, size = 0, chunk_bytes(1, self._rules) // 8
            has_matrix = MATRIX in columns and MATRIX not in self._obs.columns
            for rows in _row_blocks(matrix, size) if has_matrix else [None]:
                stop = start + (self._rows if rows is None else rows.shape[0])
                cells = self._obs[start:stop].to_dict()
                if rows is not None:
                    cells[MATRIX] = sparse_series(MATRIX, rows, self._features)
                location = SourceLocation(self._name, "row", range(start + 1, stop + 1))
                frame = pl.DataFrame([cells[name] for name in columns])
                yield Chunk(frame, location, stop / max(self._rows, 1))
                start = stop

    def feed(self, update: Callable[[Any], object]) -> None:
        """Pass bytes to `update` that depend on all that is read."""
        update(repr(self.notices).encode())
        for chunk in self.chunks(self.columns, lambda _: {}):
            frames.feed_frame(chunk.frame, update)

    @contextmanager
    def _opened(self, *, whole: bool = True) -> Iterator[tuple[Any, Any, Any, list[str]]]:
        """Provide obs, var, X, and the names of what is not read. Only X comes unless `whole`."""
        if not isinstance(data := self._data, Path):
            unread = [f"{key}[{n!r}]" for key in _UNREAD[:2] for n in getattr(data, key)]
            matrix = (
                _StoredMatrix(data.X.group)
                if data.isbacked and hasattr(data.X, "group")
                else data.X
            )
            yield data.obs, data.var, matrix, unread + ["raw"] * (data.raw is not None)
            return
        try:
            import h5py
            from anndata.io import read_elem
        except ImportError:
            raise DataError(
                f"Reading {self._name} needs an extra: pip install 'feedline[bio]'."
            ) from None
        try:
            with h5py.File(data, "r") as file:
                if not all(isinstance(file.get(key), h5py.Group) for key in ("obs", "var")):
                    raise DataError(
                        f"{self._name} is an HDF5 file, but not an .h5ad file of anndata 0.7 or "
                        "later. Open it with scanpy or anndata, and save it with write_h5ad."
                    )
                obs = var = None
                if whole:
                    with warnings.catch_warnings(action="ignore"):  # They tell of older formats.
                        obs, var = read_elem(file["obs"]), read_elem(file["var"])
                matrix = file["X"] if "X" in list(file) else None  # `get` would hide damage.
                if isinstance(matrix, h5py.Group):
                    matrix = _StoredMatrix(matrix)
                elif matrix is not None and not matrix.shape:  # This stands for None.
                    matrix = None
                elif matrix is not None and matrix.size and not _is_written(matrix, wholly=False):
                    raise ValueError("X was never written")
                unread = [f"{key}[{n!r}]" for key in _UNREAD[:2] for n in file.get(key, ())]
                yield obs, var, matrix, unread + ["raw"] * ("raw/X" in file)
        except (FeedlineError, MemoryError):
            raise
        except Exception as error:  # anndata's errors have no common class.
            raise DataError(
                f"Cannot read {self._name}: {str(error).partition(chr(10))[0]}. If it is damaged "
                "or cut short, copy it again. If a later anndata wrote it, upgrade anndata."
            ) from error


class _StoredMatrix:
    """This reads a compressed matrix from its group of an HDF5 file, along its major axis.

    anndata's own class for this fails with some releases of scipy, and trusts the indices.
    """

    def __init__(self, group: Any) -> None:
        self._data, self._indices = group["data"], group["indices"]
        self.indptr = group["indptr"][:].astype(np.int64)
        # Early files have the attributes of h5sparse, and other writers store text as bytes.
        attrs = group.attrs
        kind = attrs["h5sparse_format" if "h5sparse_format" in attrs else "encoding-type"]
        self.format = np.asarray(kind).astype(str).item().removesuffix("_matrix")
        if self.format not in ("csr", "csc"):
            raise ValueError(f"X has the unknown encoding {self.format!r}")
        self.shape = tuple(map(int, attrs["shape" if "shape" in attrs else "h5sparse_shape"]))
        major, self._minor = self.shape if self.format == "csr" else self.shape[::-1]
        if len(self.indptr) != major + 1 or (self.indptr[1:] < self.indptr[:-1]).any():
            raise ValueError("the indptr of X does not fit its shape")
        if self.indptr[0] or not self.indptr[-1] == len(self._data) == len(self._indices):
            raise ValueError("the indptr of X does not fit its values")
        if self.indptr[-1] and not (_is_written(self._data) and _is_written(self._indices)):
            raise ValueError("some values of X were never written")

    def __getitem__(self, span: slice) -> Any:
        """Return these rows, or these columns transposed."""
        from scipy.sparse import csr_array

        ends = self.indptr[span.start : span.stop + 1]
        values, indices = (_native(a[ends[0] : ends[-1]]) for a in (self._data, self._indices))
        if len(indices) and not 0 <= indices.min() <= indices.max() < self._minor:
            raise ValueError("X has indices outside its shape")
        index = np.int32 if max(len(indices), self._minor) < 2**31 else np.int64
        arrays = values, indices.astype(index, copy=False), (ends - ends[0]).astype(index)
        return csr_array(arrays, (len(ends) - 1, self._minor))


def _is_written(dataset: Any, *, wholly: bool = True) -> bool:
    """HDF5 gives zeros for what was never written. A dense matrix may rely on that in part."""
    if wholly and dataset.chunks:
        return bool(dataset.id.get_num_chunks() * dataset.chunks[0] >= len(dataset))
    return bool(dataset.is_virtual or dataset.id.get_storage_size())


def _native(array: Any) -> Any:
    """scipy takes neither halves nor another byte order."""
    dtype = array.dtype.newbyteorder("=")
    return array.astype(np.float32 if dtype == np.float16 else dtype, copy=False)


def _row_blocks(matrix: Any, size: int) -> Iterator[Any]:
    """Yield the rows of a matrix in memory or in a file, about `size` stored values at a time."""
    from scipy import sparse

    matrix = matrix.tocsr() if sparse.issparse(matrix) else matrix
    rows, width = matrix.shape
    if not hasattr(matrix, "indptr"):
        step = max(size // width, 1)
        for start in range(0, rows, step):
            yield _native(np.asarray(matrix[start : start + step]))
        return
    cuts = np.searchsorted(matrix.indptr, np.arange(size, matrix.indptr[-1], size))
    bounds = np.unique([0, *cuts, len(matrix.indptr) - 1]).tolist()
    spans = [slice(*span) for span in pairwise(bounds)]
    if matrix.format == "csr":
        yield from (matrix[span] for span in spans)
        return
    step = max(-(-rows // min(len(spans), _PASSES)), 1)
    for start in range(0, rows, step):
        slabs = [matrix[span][:, start : start + step] for span in spans]
        yield from _row_blocks(sparse.vstack(slabs, format="csr").T, size)
