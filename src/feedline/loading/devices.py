"""Moving batches to a device."""

from collections.abc import Iterator
from typing import Any

import torch

from feedline.errors import ArgumentError
from feedline.loading.nested import has_to, map_leaves
from feedline.order.steps import Step

Feed = Iterator[tuple[Step, Any]]
"""The steps of one pass, each with its batch."""

_WITH_STREAMS = ("cuda", "xpu")


def parse_device(device: Any) -> torch.device | None:
    """The device that was named, or None for the launcher's."""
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
    """Like torch's DataLoader, ignore `pin_memory` where there is nothing to pin for."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator is not None and accelerator.type != "mps"


def pin(batch: Any) -> Any:
    return map_leaves(batch, _pinned)


def on_device(feed: Feed, device: torch.device) -> Feed:
    if device.type in _WITH_STREAMS:
        return _overlapped(feed, device)
    return ((step, move(batch, device)) for step, batch in feed)


def _overlapped(feed: Feed, device: torch.device) -> Feed:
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
