"""Columns that can be indexed as a whole: a Table, a dict of arrays or a TensorDataset."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch.utils.data import TensorDataset

from feedline.data.loader.builder import BatchBuilder
from feedline.data.loader.columnar import Gatherer, gatherer
from feedline.data.loader.devices import Resident, resident_columns
from feedline.data.loader.layout import RankLayout
from feedline.data.loader.options import Options
from feedline.data.loader.sources.base import Reader
from feedline.data.loader.sources.columns import ColumnReader, ColumnSource, MostRows, unwrap
from feedline.data.rows import reads_like
from feedline.data.table import Table
from feedline.data.table.columns import Dense, Ragged, Text
from feedline.data.table.table import storage
from feedline.errors import DataError


class TableSource(ColumnSource):
    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._columns: Mapping[Any, Resident]
        if isinstance(self.base, Table):
            self._columns, self.selection = storage(self.base)
            return
        if len(sizes := {len(tensor) for tensor in self.base.tensors}) > 1:
            raise DataError(f"The TensorDataset's tensors differ in length: {sorted(sizes)}.")
        self._columns = dict(enumerate(map(_column, self.base.tensors)))

    @classmethod
    def accepts(cls, dataset: Any) -> bool:
        if isinstance(dataset, Mapping):
            return all(isinstance(key, str) for key in dataset)
        base = unwrap(dataset)[0]
        if reads_like(base, TensorDataset) and base.tensors:
            return all(type(t) is torch.Tensor and t.layout == torch.strided for t in base.tensors)
        return reads_like(base, Table)

    def gatherer(self, builder: BatchBuilder, most_rows: MostRows = None) -> Gatherer:
        return gatherer(self._columns, self.selection, builder)

    def reader(self, options: Options, layout: RankLayout, device: torch.device) -> Reader:
        if not options.resident or device.type == "cpu":
            return super().reader(options, layout, device)
        resident = copy.copy(self)
        resident._columns, resident.selection = resident_columns(self.base, device), None
        return ColumnReader(resident, options, layout, device)

    def lengths(self, name: str) -> ArrayLike:
        column = self._columns.get(name)
        column = column.utf8 if isinstance(column, Text) else column
        if isinstance(column, Ragged):
            return column.lengths(self.selection)
        return super().lengths(name)


def _column(tensor: torch.Tensor) -> Dense | torch.Tensor:
    """View the tensor as an array if that needs no copy, since NumPy gathers faster than torch."""
    try:
        return Dense(tensor.numpy()) if tensor.is_contiguous() else tensor
    except (TypeError, RuntimeError):
        return tensor
