"""The `dtypes` argument: one dtype for a whole batch, or one for each column that it names."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from feedline.errors import ArgumentError, suggest
from feedline.loading.nested import like, map_leaves

Dtypes = torch.dtype | dict[Any, torch.dtype] | None


def parse_dtypes(given: Any) -> Dtypes:
    if isinstance(given, Mapping):
        return {key: _dtype(value) for key, value in given.items()}
    return None if given is None else _dtype(given)


def cast(batch: Any, dtypes: Dtypes) -> Any:
    """Cast a collated batch. The columns of a tuple or a list are named by their place."""
    if dtypes is None:
        return batch
    if isinstance(dtypes, torch.dtype):
        return map_leaves(batch, lambda v: v.to(dtypes) if isinstance(v, torch.Tensor) else v)
    if isinstance(batch, Mapping):
        columns = dict(batch)
    elif isinstance(batch, list | tuple):
        columns = dict(zip(getattr(batch, "_fields", range(len(batch))), batch, strict=True))
    else:
        raise ArgumentError(
            f"dtypes names {', '.join(map(repr, dtypes))}, but a batch is a "
            f"{type(batch).__name__} without columns. Pass a single dtype."
        )
    for key, dtype in dtypes.items():
        if key not in columns:
            raise ArgumentError(
                f"dtypes names {key!r}, which is no column. {suggest(key, columns)}"
            )
        columns[key] = cast(columns[key], dtype)
    return like(batch, columns if isinstance(batch, Mapping) else list(columns.values()))


def _dtype(given: Any) -> torch.dtype:
    named = getattr(torch, given.removeprefix("torch."), None) if isinstance(given, str) else given
    if isinstance(named, torch.dtype):
        return named
    try:
        if named is not None:
            return torch.from_numpy(np.empty(0, named)).dtype
    except (TypeError, ValueError):
        pass
    raise ArgumentError(f"dtypes has {given!r}, which is no dtype. Use one like torch.float32.")
