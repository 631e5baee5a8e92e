"""Recognising what kind of dataset a loader was given."""

import sys
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import IterableDataset, Subset, TensorDataset

from feedline.data.cache.dataset import Cached
from feedline.data.corpus.base import Corpus, is_corpus, no_rows
from feedline.data.corpus.mix import Mix
from feedline.data.order.inputs import DatasetView
from feedline.data.order.permutation import Rows
from feedline.data.rows import reads_like
from feedline.data.table import Table
from feedline.data.table.columns import Column, Dense, Text
from feedline.data.table.selection import as_rows, narrow
from feedline.data.table.table import storage
from feedline.errors import ArgumentError, DataError, suggest


@dataclass(frozen=True)
class DataSource:
    """A dataset, and the way in which it is read. `size` is None if it has no length.

    Rows come from `samples` one by one. If there are `columns`, whole batches can be gathered from
    those instead, through `selection` if there is one. The `columns` of a `corpus` have no rows,
    and only show its types. The `samples` of a `mix` are those of its sources, end to end.
    """

    kind: Literal["map", "iterable", "ray dataset", "ray shard"]
    samples: Any
    size: int | None
    columns: Mapping[Any, Column | torch.Tensor] | None = None
    selection: Rows | None = None
    corpus: Corpus | None = None
    mix: Mix | None = None

    def for_orders(self) -> DatasetView:
        if self.size is None:
            raise ArgumentError(
                f"The dataset, a {type(self.samples).__name__}, has no length. "
                "Give it a __len__, or pass a sampler that lists its keys."
            )
        return DatasetView(self.size, self._values, self._lengths)

    def _values(self, name: str) -> ArrayLike:
        if isinstance(self.samples, Table):
            if name not in self.samples:
                raise ArgumentError(
                    f"The order names {name!r}, which is no column. "
                    f"{suggest(name, self.samples.columns)}"
                )
            values: ArrayLike = self.samples[name]
            # As objects, one long string does not widen all the others.
            is_text = self.columns is not None and isinstance(self.columns[name], Text)
            return np.array(values, object) if is_text else values
        if self.corpus is not None:
            raise ArgumentError(
                f"The order names the column {name!r}, but a {type(self.corpus).__name__} gives no "
                "whole column. Use shuffle=True, or pass the values themselves."
            )
        if name in getattr(self.samples, "column_names", ()):  # A Hugging Face dataset.
            return list(self.samples[name][:])
        raise ArgumentError(
            f"The order names the column {name!r}, but the dataset, a "
            f"{type(self.samples).__name__}, has none of that name. Pass the values themselves."
        )

    def _lengths(self, name: str) -> ArrayLike:
        column = None if self.corpus else (self.columns or {}).get(name)
        if column is not None and not isinstance(column, Dense | torch.Tensor):
            return (column.utf8 if isinstance(column, Text) else column).lengths(self.selection)
        values: Any = self._values(name)
        return list(map(len, values)) if len(values) and np.ndim(values[0]) else values


def recognise(dataset: Any) -> DataSource:
    if type(dataset) is Table:
        return _table(dataset)
    if isinstance(dataset, Mix):
        return replace(recognise(dataset._rows), mix=dataset)
    if (ray_data := sys.modules.get("ray.data")) is not None:
        if isinstance(dataset, ray_data.Dataset):
            return DataSource("ray dataset", dataset, None)
        if isinstance(dataset, ray_data.DataIterator):
            return DataSource("ray shard", dataset, None)
    if isinstance(dataset, Mapping) and all(isinstance(key, str) for key in dataset):
        return _table(Table(dataset, copy=False))
    size = length_of(dataset)
    if isinstance(dataset, IterableDataset):
        return DataSource("iterable", dataset, size)
    if isinstance(dataset, str) and "://" in dataset:  # It may hold a credential.
        raise ArgumentError("The dataset is a URL. Open it with feedline.Shards.")
    if isinstance(dataset, str | bytes) or hasattr(dataset, "__fspath__"):
        raise ArgumentError(
            f"The dataset is the text or path {dataset!r:.80}. "
            "Open a saved table with Table.open or Parquet files with feedline.Shards, or read a "
            "file with feedline.encode."
        )
    if hasattr(dataset, "__arrow_c_stream__"):
        raise ArgumentError(
            f"The dataset is a {type(dataset).__name__}. Pass Table.from_frame(frame) instead."
        )
    if hasattr(dataset, "__getitem__"):
        return _unwrapped(dataset) or DataSource("map", dataset, size)
    if isinstance(dataset, Iterable):
        return DataSource("iterable", dataset, size)
    raise ArgumentError(
        f"A {type(dataset).__name__} is no dataset. Pass a Table, a dict of arrays, "
        "a torch dataset or a Ray dataset."
    )


class Contents:
    """What a dataset's columns were taken from, so that a later change of it can be noticed."""

    def __init__(self, dataset: Any) -> None:
        self._objects: list[Any] = []
        self._values: list[Any] = []
        while isinstance(dataset, Cached) or reads_like(dataset, Subset):
            if isinstance(dataset, Cached):
                dataset = dataset.dataset
                continue
            indices, dataset = dataset.indices, dataset.dataset
            self._objects.append(dataset)
            if isinstance(indices, np.ndarray | torch.Tensor):
                self._values.append(np.asarray(indices).tobytes())
            else:
                self._values.append(indices if isinstance(indices, range) else list(indices))
        if isinstance(dataset, TensorDataset):
            self._objects.extend(dataset.tensors)
        elif isinstance(dataset, dict):
            self._values.append(list(dataset))
            self._objects.extend(dataset.values())

    def same_as(self, other: "Contents") -> bool:
        ids = [list(map(id, contents._objects)) for contents in (self, other)]
        return ids[0] == ids[1] and self._values == other._values


def _table(table: Table) -> DataSource:
    return DataSource("map", table, len(table), *storage(table))


def _unwrapped(dataset: Any) -> DataSource | None:
    """Find the columns behind a Table, a corpus or a TensorDataset, under any number of Subsets."""
    if isinstance(dataset, Cached):  # Columns have nothing to compute.
        return _unwrapped(dataset.dataset)
    if reads_like(dataset, Table):
        return _table(dataset)
    if is_corpus(dataset):
        return DataSource("map", dataset, len(dataset), no_rows(dataset._types), corpus=dataset)
    if reads_like(dataset, TensorDataset) and dataset.tensors:
        if len(sizes := {len(tensor) for tensor in dataset.tensors}) > 1:
            raise DataError(f"The TensorDataset's tensors differ in length: {sorted(sizes)}.")
        if any(type(t) is not torch.Tensor or t.layout != torch.strided for t in dataset.tensors):
            return None
        return DataSource(
            "map", dataset, len(dataset), dict(enumerate(map(_column, dataset.tensors)))
        )
    if not reads_like(dataset, Subset) or (inner := _unwrapped(dataset.dataset)) is None:
        return None
    if isinstance(inner.samples, Table):
        return _table(inner.samples.select(dataset.indices))
    within = range(len(dataset.dataset)) if inner.selection is None else inner.selection
    rows = as_rows(narrow(within, dataset.indices))
    return DataSource("map", dataset, len(rows), inner.columns, rows, inner.corpus)


def _column(tensor: torch.Tensor) -> Dense | torch.Tensor:
    """View the tensor as an array if that needs no copy, since NumPy gathers faster than torch."""
    try:
        return Dense(tensor.numpy()) if tensor.is_contiguous() else tensor
    except (TypeError, RuntimeError):
        return tensor


def length_of(dataset: Any) -> int | None:
    try:
        return len(dataset) if isinstance(dataset, Sized) else None
    except (TypeError, NotImplementedError):
        return None
