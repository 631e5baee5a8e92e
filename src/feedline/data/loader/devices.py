"""Moving batches to a device, and keeping a table's columns there for all of its loaders."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from feedline.data.loader.nested import has_to, map_leaves
from feedline.data.order.permutation import Rows
from feedline.data.order.steps import Step
from feedline.data.table import Table
from feedline.data.table.columns import Column, Dense
from feedline.data.table.table import storage
from feedline.errors import ArgumentError

BatchStream = Iterator[tuple[Step, Any]]
"""The steps of one pass, each with its batch."""

Resident = Column | torch.Tensor

_WITH_STREAMS = ("cuda", "xpu")
_UPLOAD_BYTES = 1 << 26
_copies: WeakKeyDictionary[Table, dict[torch.device, dict[str, Resident]]] = WeakKeyDictionary()


def parse_device(device: Any) -> torch.device | None:
    """Return the device that was named, or None if the launcher chooses it."""
    if device is None or device == "auto":
        return None
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(
            f"device={device!r} names no device. Use 'auto', 'cpu' or one like 'cuda:0'. ({error})"
        ) from None


def check_present(device: torch.device) -> None:
    if device.type in _WITH_STREAMS:
        count = torch.get_device_module(device).device_count()
        if (device.index or 0) >= count:
            raise ArgumentError(
                f"The loader's device is {device}, but this process sees {count} {device.type} "
                "devices. Pass another as device=."
            )


def move(batch: Any, device: torch.device) -> Any:
    return map_leaves(batch, lambda leaf: leaf.to(device) if has_to(leaf) else leaf, movable=True)


def upload(batch: Any, device: torch.device) -> Any:
    """Copy a batch's tensors to `device` without waiting for the work that is queued there."""
    if device.type not in _WITH_STREAMS:
        return move(batch, device)
    return map_leaves(batch, partial(_sent, device=device), movable=True)


def can_pin() -> bool:
    """Tell whether there is an accelerator to pin memory for, as torch's DataLoader does."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type != "mps"


def pin(batch: Any) -> Any:
    return map_leaves(batch, _pinned)


def on_device(feed: BatchStream, device: torch.device) -> BatchStream:
    if device.type in _WITH_STREAMS:
        return _overlapped(feed, device)
    return ((step, move(batch, device)) for step, batch in feed)


def _overlapped(feed: BatchStream, device: torch.device) -> BatchStream:
    """Copy each batch on a side stream while the step before it runs."""
    backend = torch.get_device_module(device)
    side = _side_stream(
        device.type, backend.current_device() if device.index is None else device.index
    )

    def receive(step: Step, batch: Any, copied: Any) -> tuple[Step, Any]:
        main = backend.current_stream(device)
        main.wait_event(copied)

        def claim(leaf: Any) -> Any:
            leaf = leaf.to(device) if has_to(leaf) else leaf
            # The memory is the side stream's, which must not reuse it while the step reads it.
            if _is_dense(leaf):
                leaf.record_stream(main)
            return leaf

        return step, map_leaves(batch, claim, movable=True)

    ahead = None
    for step, batch in feed:
        with backend.stream(side):
            ready, ahead = ahead, (step, upload(batch, device), side.record_event())
        if ready is not None:
            yield receive(*ready)
    if ahead is not None:
        yield receive(*ahead)


@cache
def _side_stream(kind: str, index: int) -> Any:
    """Return the device's one stream for copies. torch reserves memory for each stream apart."""
    return torch.get_device_module(kind).Stream(torch.device(kind, index))


def _sent(leaf: Any, device: torch.device) -> Any:
    return _pinned(leaf).to(device, non_blocking=True) if _is_dense(leaf) and leaf.is_cpu else leaf


def _pinned(leaf: Any) -> Any:
    if not isinstance(leaf, torch.Tensor):
        return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf
    if not (_is_dense(leaf) and leaf.is_cpu):
        return leaf
    # Pinning copies into a tensor of the same strides, and an expanded one cannot be written.
    return (leaf.contiguous() if 0 in leaf.stride() else leaf).pin_memory()


def _is_dense(leaf: Any) -> bool:
    """Tell whether this is an ordinary tensor, the only kind that a side stream can hand over."""
    is_strided = isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
    return is_strided and not (leaf.is_nested or leaf.is_quantized)


def keep_resident(table: Table, device: torch.device, budget: float) -> bool:
    """Make `table` resident if all tables on `device` then fit into `budget` bytes, and say so."""
    device = _indexed(device)
    if device not in _copies.get(table, ()):
        held = (column for copies in _copies.values() for column in copies.get(device, {}).values())
        used = sum(column.nbytes for column in held if isinstance(column, torch.Tensor))
        if used + table.nbytes > budget:
            return False
        resident_columns(table, device)
    return True


def resident_columns(table: Table, device: torch.device) -> dict[str, Resident]:
    """Return the table's columns with the dense ones on `device`. They are freed with the table."""
    device = _indexed(device)
    copies = _copies.setdefault(table, {})
    if device not in copies:
        columns, rows = storage(table)
        copies[device] = {name: _place(column, rows, device) for name, column in columns.items()}
    return copies[device]


def _indexed(device: torch.device) -> torch.device:
    """Resolve a name without an index, such as "cuda", to whichever device is current."""
    return torch.empty(0, device=device).device


def _place(column: Column, selection: Rows | None, device: torch.device) -> Resident:
    if not isinstance(column, Dense):
        return column if selection is None else column.take(selection)
    count = len(column if selection is None else selection)
    dtype = torch.from_numpy(np.empty(0, column.values.dtype)).dtype
    placed = torch.empty((count, *column.values.shape[1:]), dtype=dtype, device=device)
    # In pieces, so that a mapped table is never held in this process's memory as well.
    piece = max(1, _UPLOAD_BYTES // max(1, column.values[:1].nbytes))
    for start in range(0, count, piece):
        stop = min(start + piece, count)
        rows = np.arange(start, stop) if selection is None else selection[start:stop]
        placed[start:stop] = torch.from_numpy(column.gather(rows))
    return placed
