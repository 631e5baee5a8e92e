"""Python's containers and NumPy's arrays as JSON, and back. Loading runs no code.

>>> from_data(to_data({("a", 1): {2.5}}))
{('a', 1): {2.5}}
"""

from collections import Counter
from typing import Any

import numpy as np

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


class NotData(Exception):
    """The name of a type that JSON cannot hold."""


def to_data(value: Any) -> Any:
    """Whatever JSON lacks becomes an object with one key, which names the type."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        return {"array": [value.dtype.str, list(value.shape), value.ravel().tolist()]}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return list(map(to_data, value))
    if isinstance(value, dict):
        pairs = [[to_data(key), to_data(item)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if type(value) in _CONTAINERS.values():
        items = value if isinstance(value, tuple) else sorted(value, key=repr)
        return {type(value).__name__: list(map(to_data, items))}
    raise NotData(type(value).__name__)


def from_data(data: Any) -> Any:
    if isinstance(data, list):
        return list(map(from_data, data))
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "array":
        dtype, shape, items = content
        return np.array(items, dtype).reshape(shape)[()]
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](map(from_data, content))
    pairs = {from_data(key): from_data(item) for key, item in content}
    return Counter(pairs) if kind == "counter" else pairs
