"""Data that continues where the last loop stopped, as a generator does."""

import dis
from collections.abc import Iterator
from io import IOBase
from typing import Any


def lasting_iterator(data: Any) -> Iterator[Any] | None:
    """Return the one iterator from which every loop over `data` reads, if that is certain.

    It is the data itself, or an attribute that `__iter__` only hands on. Any other `__iter__` may
    start anew, and so may a file.
    """
    if isinstance(data, IOBase) or hasattr(data, "set_epoch"):
        return None
    if (code := getattr(getattr(type(data), "__iter__", None), "__code__", None)) is not None:
        names = set(code.co_names) - {"iter"}
        stores = any(each.opname == "STORE_ATTR" for each in dis.get_instructions(code))
        if stores or code.co_freevars or len(names) > 1:
            return None
        if names:
            inner = getattr(data, "__dict__", {}).get(names.pop())
            return None if inner is data else lasting_iterator(inner)
    return data if isinstance(data, Iterator) else None


def attributes_of(iterator: Iterator[Any] | None) -> list[Any]:
    """Return the objects that an iterator holds. Others show that the user has reset it."""
    return list(getattr(iterator, "__dict__", {}).values())
