"""Moving batches to a device, and keeping a table's columns there for all of its loaders."""

from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from feedline.errors import ArgumentError
from feedline.loading.nested import has_to, map_leaves
from feedline.order.permutation import Rows
from feedline.order.steps import Step
from feedline.table import Table
from feedline.table.columns import Column, Dense
from feedline.table.table import storage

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
    side = backend.Stream(device)

    def send(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor) or not leaf.is_cpu or leaf.layout != torch.strided:
            return leaf
        with backend.stream(side):
            return _pinned(leaf).to(device, non_blocking=True)

    def receive(step: Step, batch: Any, copied: Any) -> tuple[Step, Any]:
        main = backend.current_stream(device)
        main.wait_event(copied)

        def claim(leaf: Any) -> Any:
            leaf = leaf.to(device) if has_to(leaf) else leaf
            # The memory is the side stream's, which must not reuse it while the step reads it.
            if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided:
                leaf.record_stream(main)
            return leaf

        return step, map_leaves(batch, claim, movable=True)

    ahead = None
    for step, batch in feed:
        ready, ahead = ahead, (step, map_leaves(batch, send, movable=True), side.record_event())
        if ready is not None:
            yield receive(*ready)
    if ahead is not None:
        yield receive(*ahead)


def _pinned(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.pin_memory() if leaf.is_cpu and leaf.layout == torch.strided else leaf
    return leaf.pin_memory() if hasattr(leaf, "pin_memory") else leaf


def resident_columns(table: Table, device: torch.device) -> dict[str, Resident]:
    """Return the table's columns with the dense ones on `device`. They are freed with the table."""
    # A name without an index, such as "cuda", means whichever device is current.
    device = torch.empty(0, device=device).device
    copies = _copies.setdefault(table, {})
    if device not in copies:
        columns, rows = storage(table)
        copies[device] = {name: _place(column, rows, device) for name, column in columns.items()}
    return copies[device]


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
