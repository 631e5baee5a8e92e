"""Data that continues where the last loop stopped, as a generator does."""

import dis
import multiprocessing.connection
import multiprocessing.queues
import multiprocessing.sharedctypes
import queue
import re
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from io import IOBase
from itertools import chain, islice
from operator import is_
from types import CodeType
from typing import Any

import torch
from xxhash import xxh3_64_intdigest

from feedline.common.bytecode import instructions, nested
from feedline.common.reach import LONG, Reach

_RESTARTING = ("datasets.", "ray.", "torch.", "webdataset.")
_END_ITEMS, _MOST_BYTES = 64, 1 << 20
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_IN_PLACE = re.compile(r"pop(left|item)?|remove|put|at|fill|[a-z]\w*_")
_SETTING_UP = ("__init__", "__post_init__", "__setstate__", "load_state_dict", "set_epoch")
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
    if (code := _code_of_iter(data)) is not None:
        names = set(code.co_names) - {"iter"}
        if _assigns(code) or code.co_freevars or len(names) > 1:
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
        self._is_likely = (
            not all(map(_is_output, reach.found))
            or lasting_iterator(data) is not None
            # It may store its place only after a whole shard, which the first batch would not show.
            or (not is_known and _assigns(_code_of_iter(data)))
        )
        self._values, self._contents = self._look()
        if not self._is_likely and any(map(_is_too_large, self._values, self._contents)):
            codes = [f.__code__ for f in reach.functions if f.__name__ not in _SETTING_UP]
            self._is_likely = any(
                map(_writes_in_place, filter(None, [_code_of_iter(data), *codes]))
            )

    def may_keep_place(self) -> bool:
        values, contents = self._look()
        is_same = len(values) == len(self._values) and all(map(is_, values, self._values))
        return self._is_likely or not is_same or contents != self._contents

    def _look(self) -> tuple[list[Any], list[Any]]:
        values = list(chain(*self._namespaces))
        return values, list(map(_content, values))


def _content(value: Any) -> Any:
    """Return what a stream may change within the value to keep its place, such as a counter."""
    if isinstance(value, set):
        return len(value)
    if isinstance(value, list | deque | dict):
        items = dict.values(value) if isinstance(value, dict) else value
        ends = chain(islice(items, _END_ITEMS), islice(reversed(items), _END_ITEMS))
        return len(items), list(map(id, ends))
    if isinstance(value, multiprocessing.sharedctypes.SynchronizedBase):
        value = value.get_obj()
    with suppress(TypeError, ValueError, RuntimeError, BufferError):  # It has no buffer.
        if type(value) is torch.Tensor and value.is_cpu and value.nbytes <= _MOST_BYTES:
            value = value.clone().numpy()  # Sharing it would forbid resizing it.
        with memoryview(value) as buffer:
            if buffer.readonly:
                return "read-only"
            return xxh3_64_intdigest(buffer.tobytes()) if buffer.nbytes <= _MOST_BYTES else None
    return None


def _is_too_large(value: Any, content: Any) -> bool:
    """Tell whether a change within the value may be missing from its `content`."""
    if isinstance(value, list | tuple | deque | dict):
        return len(value) > LONG
    return content is None and hasattr(type(value), "__setitem__")


def _writes_in_place(code: CodeType) -> bool:
    return any(
        each.opname in _STORES
        or (each.opname in ("LOAD_ATTR", "LOAD_METHOD") and _IN_PLACE.fullmatch(each.argval))
        for inner in nested(code)
        for each in instructions(inner)
    )


def _code_of_iter(data: Any) -> CodeType | None:
    return getattr(getattr(type(data), "__iter__", None), "__code__", None)


def _assigns(code: CodeType | None) -> bool:
    """Tell whether the code assigns a variable that outlasts the call."""
    return code is not None and any(
        each.opname in ("STORE_ATTR", "STORE_GLOBAL") for each in dis.get_instructions(code)
    )


def _is_output(value: Any) -> bool:
    """Tell whether it is a file that cannot be read, such as a logger's."""
    return isinstance(value, IOBase) and (value.closed or not value.readable())
