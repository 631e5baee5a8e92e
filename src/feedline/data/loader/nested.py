"""Applying a function to every value inside a batch, whatever holds it."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def map_leaves(value: Any, change: Callable[[Any], Any], *, movable: bool = False) -> Any:
    """Copy nested mappings, lists, tuples and dataclasses, and apply `change` to their leaves.

    With `movable`, a container that has its own `to` method counts as one value.
    """
    if isinstance(value, torch.Tensor | str | type) or (movable and has_to(value)):
        return change(value)

    def inside(item: Any) -> Any:
        return map_leaves(item, change, movable=movable)

    if isinstance(value, Mapping):
        return like(value, {key: inside(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        # A column of text is long, and has nothing to change.
        return value if set(map(type, value)) == {str} else like(value, list(map(inside, value)))
    if dataclasses.is_dataclass(value):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(changed, field.name, inside(getattr(value, field.name)))
        return changed
    return change(value)


def like(container: Any, items: Any) -> Any:
    """Put `items`, a dict for a mapping or else a list, into a container of the same kind."""
    if type(container) is type(items):
        return items
    if isinstance(container, MutableMapping):
        changed = copy.copy(container)
        for key, item in items.items():
            changed[key] = item
        return changed
    if isinstance(container, Mapping):
        return items
    return container._make(items) if hasattr(container, "_make") else type(container)(items)


def has_to(value: Any) -> bool:
    return callable(getattr(type(value), "to", None))
