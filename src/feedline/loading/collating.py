"""Stacking samples as torch's `default_collate` does, and saying why some cannot be."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from feedline.errors import DataError
from feedline.order.permutation import Rows

_FAILURES = (RuntimeError, TypeError, ValueError, LookupError, AttributeError, OverflowError)


def collate(samples: list[Any], rows: Rows) -> Any:
    try:
        return _stacked(samples)
    except _FAILURES as error:
        found = _misfit(samples, rows.tolist(), "") if isinstance(samples, list) else None
        raise DataError(
            f"The samples cannot be stacked into a batch: {found or error}. Pass a collate_fn "
            "that pads or lists them, or load from a Table, which pads ragged columns."
        ) from error


def _stacked(samples: Any) -> Any:
    """Short cuts for the commonest samples, which win back much of what seeding a batch costs."""
    kind = type(samples[0])
    if kind is tuple:
        return [_stacked(column) for column in zip(*samples, strict=True)]
    if kind is dict:
        return {key: _stacked([sample[key] for sample in samples]) for key in samples[0]}
    if kind is int and set(map(type, samples)) == {int}:
        return torch.from_numpy(np.array(samples, np.int64))
    return default_collate(samples)


def _misfit(values: Sequence[Any], rows: Sequence[Any], path: str) -> str | None:
    """Describe the first place at which the samples differ in form."""
    forms: dict[str, list[Any]] = {}
    for row, value in zip(rows, values, strict=False):
        forms.setdefault(_form(value), []).append(row)
    if len(forms) > 1:
        shown = [f"{form} in {_rows(found)}" for form, found in list(forms.items())[:4]]
        return f"sample{path} has {'; '.join(shown)}{'; and others' if len(forms) > 4 else ''}"
    first = values[0]
    keys: Iterable[Any] = first if isinstance(first, Mapping) else ()
    if isinstance(first, list | tuple):
        keys = range(len(first))
    elif first is None:
        return f"sample{path} is None in {_rows(rows)}"
    inside = (_misfit([value[key] for value in values], rows, f"{path}[{key!r}]") for key in keys)
    return next(filter(None, inside), None)


def _form(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"the shape {tuple(value.shape)}"
    if isinstance(value, Mapping):
        return f"the keys {sorted(value, key=repr)}"
    if isinstance(value, list | tuple):
        return f"the length {len(value)}"
    return "a number" if isinstance(value, int | float) else f"a {type(value).__name__}"


def _rows(rows: Sequence[Any]) -> str:
    more = f" and {len(rows) - 3} more" if len(rows) > 3 else ""
    return f"row{'s' * (len(rows) > 1)} {', '.join(map(repr, rows[:3]))}{more}"
