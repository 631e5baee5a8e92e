"""The value and the dtype with which a ragged column is padded."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from feedline.data.corpus.packing import IGNORED
from feedline.data.table.columns import Array
from feedline.errors import ArgumentError


def pad_value_for(name: Any, given: Any, *, is_integer: bool) -> Any:
    """Return the padding of one column, if `given` has one for it or its name decides.

    A single value is usually a tokenizer's padding id. As a label that would be a real class, and
    in a mask a real token, so those columns take it only by name.
    """
    if isinstance(given, Mapping):
        if name in given:
            return given[name]
        given = None
    if name == "labels" and is_integer and not (isinstance(given, Real) and float(given) < 0):
        return IGNORED
    return 0 if name == "attention_mask" else given


def padding(name: str, stored: np.dtype[Any], given: Any, target: torch.dtype | None) -> Array:
    """Return the value in the `stored` dtype, or in a wider one if only the batch's holds it."""
    own = torch.from_numpy(np.empty(0, stored)).dtype
    final = target or own
    value = pad_value_for(name, given, is_integer=is_integer(final))
    value = 0 if value is None else value
    if name == "labels" and target is None and stored.kind == "u" and value == IGNORED:
        return np.array(value, np.int64)
    if not _holds(final, value):
        raise ArgumentError(
            f"The padding {value!r} of the column {name!r} does not fit into {final}. Choose "
            f"another value with pad_values={{{name!r}: ...}}, or a wider type in dtypes."
        )
    if _holds(own, value):
        return np.array(value, stored)
    # NumPy would join uint64 and a negative number as floats.
    return np.array(
        value, np.int64 if is_integer(final) else np.result_type(stored, np.array(value))
    )


def is_integer(dtype: torch.dtype | np.dtype[Any]) -> bool:
    if isinstance(dtype, np.dtype):
        return dtype.kind in "iu"
    return not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)


def _holds(dtype: torch.dtype, value: Any) -> bool:
    if not isinstance(value, int | float | np.integer | np.floating | np.bool_):
        return False
    if dtype.is_floating_point or dtype.is_complex:
        return not np.isfinite(value) or abs(float(value)) <= torch.finfo(dtype).max
    low, high = (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return bool(low <= value <= high and value == int(value))
