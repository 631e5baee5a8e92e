"""The metrics in what a function reports or returns."""

import math
import numbers
import sys
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from decimal import Decimal
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from feedline.errors import ModelError
from feedline.sweeps.objective import Objective
from feedline.sweeps.runs.upgrade import is_in_earlier_run


def last_report(returned: Any, objective: Objective) -> Mapping[str, Any] | None:
    """Return the metrics in what the function returned, if that holds any."""
    metric, metrics = objective.metric, objective.metrics
    if metric in (named := _fields_of(returned)) and not is_in_earlier_run():
        returned = named
    if isinstance(returned, Mapping):
        return {k: v for k, v in returned.items() if k in metrics or v is None or is_number(v)}
    if is_number(returned):
        return {metric: returned}
    if objective.has_several and isinstance(returned, torch.Tensor | np.ndarray):
        returned = returned.tolist()
    if not isinstance(returned, tuple | list) or is_in_earlier_run():
        return None
    count = sum(map(is_number, returned))
    if count == len(returned) == len(metrics):
        return dict(zip(metrics, returned, strict=True))
    if count:
        found = f"{count} numbers" if count == len(returned) else f"{len(returned)} values"
        has = f"{len(metrics)} metrics" if objective.has_several else "one metric"
        raise ModelError(
            f"the function returned {found}, but the sweep has {has}. Return "
            f"{', '.join(metrics)} alone, or name each value in a dict: "
            f"{{{metric!r}: ..., 'other': ...}}."
        )
    return None


def _fields_of(record: Any) -> Mapping[str, Any]:
    """Return the named values of a record that is no mapping, such as a dataclass."""
    if (pandas := sys.modules.get("pandas")) and isinstance(record, pandas.Series):
        return dict(record.items())
    if is_dataclass(record):
        return {field.name: getattr(record, field.name, None) for field in fields(record)}
    if isinstance(record, tuple):
        return dict(zip(getattr(record, "_fields", ()), record, strict=False))
    return vars(record) if isinstance(record, SimpleNamespace) else {}


def is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return math.prod(value.shape) == 1
    return isinstance(value, numbers.Real | np.bool_ | Decimal)


def plain_metric(name: object, value: Any) -> float | None:
    """The value as the journal keeps it, where None stands for one that is not finite."""
    if value is None:
        return None
    if not is_number(value):
        shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
        raise ModelError(
            f"The metric {name!r} is a {type(value).__name__}{shape}. "
            "Report numbers or one-element tensors, such as a mean."
        )
    value = value.item() if hasattr(value, "item") else value
    number = int(value) if isinstance(value, int) else float(value)
    return number if math.isfinite(number) else None
