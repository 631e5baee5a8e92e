"""Data that continues where the last loop stopped, as a generator does."""

import dis
import multiprocessing.connection
import multiprocessing.queues
import multiprocessing.sharedctypes
import queue
import socket
from collections import deque
from collections.abc import Iterator
from io import IOBase
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch

from feedline.common.reach import Reach

_RESTARTING = ("datasets.", "ray.", "torch.", "webdataset.")
_SHRINKING = (list, deque, dict, set)
_MOST_COUNTERS = 64
_CONSUMED = (
    Iterator,
    queue.Queue,
    queue.SimpleQueue,
    multiprocessing.queues.Queue,
    multiprocessing.connection.Connection,
    socket.socket,
)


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


class PlaceWatch:
    """Tells whether a stream may keep its place from one loop to the next, once it has been read.

    One that does must store its place: it changes a variable, or takes its rows from an iterator, a
    queue or a connection. One that starts anew may do the same, so this errs on the side of yes.
    """

    def __init__(self, data: Any) -> None:
        is_known = type(data).__module__.startswith(_RESTARTING)
        reach = Reach([] if is_known else [data], _CONSUMED)
        self._namespaces = reach.namespaces
        self._consumes = not all(map(_is_output, reach.found))
        self._values, self._contents = self._look()

    def may_keep_place(self) -> bool:
        values, contents = self._look()
        is_same = len(values) == len(self._values) and all(map(is_, values, self._values))
        return self._consumes or not is_same or contents != self._contents

    def _look(self) -> tuple[list[Any], list[Any]]:
        values = list(chain(*self._namespaces))
        return values, list(map(_content, values))


def _content(value: Any) -> Any:
    """Return what a stream may change within the value to keep its place, such as a counter."""
    if isinstance(value, _SHRINKING):
        return len(value)
    if isinstance(value, multiprocessing.sharedctypes.Synchronized):
        return bytes(value.get_obj())
    if type(value) is np.ndarray and value.size <= _MOST_COUNTERS:
        return value.tobytes()
    is_dense = type(value) is torch.Tensor and value.layout is torch.strided and value.is_cpu
    is_small = is_dense and not value.is_nested and value.numel() <= _MOST_COUNTERS
    return value.tolist() if is_small and not value.is_floating_point() else None


def _is_output(value: Any) -> bool:
    """Tell whether it is a file that cannot be read, such as a logger's."""
    return isinstance(value, IOBase) and (value.closed or not value.readable())
