"""Keeping a table's numeric columns on a device, once for all loaders of this process."""

from weakref import WeakKeyDictionary

import numpy as np
import torch

from feedline.table import Table
from feedline.table.columns import Column, Dense
from feedline.table.table import Storage, storage

Columns = dict[str, Column | torch.Tensor]

_UPLOAD_BYTES = 1 << 26
_copies: WeakKeyDictionary[Table, dict[torch.device, Columns]] = WeakKeyDictionary()


def resident_columns(table: Table, device: torch.device) -> Columns:
    """The table's own rows, with the dense columns on `device`. They are freed with the table."""
    # A name without an index, such as "cuda", means whichever device is current.
    device = torch.empty(0, device=device).device
    copies = _copies.setdefault(table, {})
    if device not in copies:
        stored = storage(table)
        copies[device] = {
            name: _place(column, stored, len(table), device)
            for name, column in stored.columns.items()
        }
    return copies[device]


def _place(
    column: Column, stored: Storage, count: int, device: torch.device
) -> Column | torch.Tensor:
    if not isinstance(column, Dense):
        return column if stored.rows is None else column.take(stored.rows)
    dtype = torch.from_numpy(np.empty(0, column.values.dtype)).dtype
    placed = torch.empty((count, *column.values.shape[1:]), dtype=dtype, device=device)
    # In pieces, so that a mapped table is never held in this process's memory as well.
    piece = max(1, _UPLOAD_BYTES // max(1, column.values[:1].nbytes))
    for start in range(0, count, piece):
        rows = stored.locate(np.arange(start, min(start + piece, count), dtype=np.int64))
        placed[start : start + piece] = torch.from_numpy(column.gather(rows))
    return placed
