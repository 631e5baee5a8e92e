"""Tokens for many items at once, since a dataset may list millions of paths or records.

Items of one type are taken apart together, level by level, and the numbers and strings at the
bottom are hashed by the thousand. Whatever does not fit is visited on its own.
"""

import copyreg
import marshal
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import PurePath
from typing import Any

import numpy as np

from feedline.common.usercode import is_users

_NUMBERS = {type(None), bool, int, float, bytes}
_AT_ONCE, _FEW, _FEW_RECORDS, _DEEPEST, _SMALL_BYTES = 4096, 4, 64, 5, 4096
_LONG_TEXT = 256
_CUSTOM_PICKLING = ("__reduce__", "__reduce_ex__", "__getnewargs__", "__getnewargs_ex__")


@dataclass
class Bulk:
    visit: Callable[[Any], Iterator[Any]]
    """Gives the tokens of any one value."""
    note: Callable[[list[str]], list[str]]
    """Is given all strings and paths, and returns what counts for them."""
    ancestors: set[int]
    """The ids of the values that are being visited."""
    _open_classes: set[type] = field(default_factory=set)

    def tokens(self, values: Iterable[Any], depth: int = 0) -> Iterator[Any]:
        values = iter(values)
        while items := list(islice(values, _AT_ONCE)):
            kinds = list(map(type, items))
            distinct = list(dict.fromkeys(kinds))
            if _NUMBERS.issuperset(distinct):
                yield _packed(items)
            elif len(distinct) == 1:
                yield from self._alike(items, depth)
            elif len(items) < _FEW_RECORDS or len(distinct) > _FEW_RECORDS:
                yield from chain.from_iterable(map(self.visit, items))
            else:
                yield "mixed", bytes(map({k: n for n, k in enumerate(distinct)}.__getitem__, kinds))
                for kind in distinct:
                    yield from self.tokens([item for item in items if type(item) is kind], depth)

    def _alike(self, items: list[Any], depth: int) -> Iterator[Any]:
        kind: Any = type(items[0])
        if kind in (str, np.str_) or isinstance(items[0], PurePath):
            yield "path" if isinstance(items[0], PurePath) else "text"
            yield _packed(self.note(items if kind is str else list(map(str, items))))
        elif len(items) < _FEW or depth == _DEEPEST:
            yield from chain.from_iterable(map(self.visit, items))
        elif isinstance(items[0], np.number | np.bool_) and kind is not np.timedelta64:
            yield kind.__name__, len(items)
            yield np.array(items).view(np.uint8).data
        elif kind in (list, tuple, dict) and self.ancestors.isdisjoint(map(id, items)):
            yield from self._containers(items, depth)
        elif len(items) >= _FEW_RECORDS and (arrays := _small_arrays(items)):
            yield from arrays
        elif kind not in self._open_classes and (states := _states_of_records(items)):
            self._open_classes.add(kind)
            yield from chain(self.visit(kind), self.tokens(states, depth + 1))
            self._open_classes.remove(kind)
        else:
            yield from chain.from_iterable(map(self.visit, items))

    def _containers(self, items: list[Any], depth: int) -> Iterator[Any]:
        lengths, is_dict = list(map(len, items)), type(items[0]) is dict
        width = lengths[0] if lengths.count(lengths[0]) == len(items) else None
        yield type(items[0]).__name__, len(items), width
        if width is None:
            yield _packed(lengths)
        for rows in [items, map(dict.values, items)] if is_dict else [items]:
            cells: Iterable[Any] = chain.from_iterable(rows)
            if width is None or width > _FEW_RECORDS:
                yield from self.tokens(cells, depth + 1)
                continue
            cells = list(cells)
            for column in (cells[place::width] for place in range(width)):
                is_one_key = rows is items and is_dict and _is_one_text(column)
                yield is_one_key
                yield from self.tokens(column[:1] if is_one_key else column, depth + 1)


def texts_in(column: Any) -> Iterator[str | None] | None:
    """Return the cells of an array or a column of short strings, which may be paths, or None."""
    arrow, polars = map(sys.modules.get, ("pyarrow", "polars"))
    cells: Callable[[Any], Iterable[Any]]
    if isinstance(column, np.ndarray) and column.dtype.kind == "U" and column.itemsize > 4:
        column, cells = np.asarray(column).reshape(-1), np.ndarray.tolist
    elif isinstance(column, np.ndarray) and column.dtype.kind == "S" and column.itemsize > 1:
        column, cells = np.asarray(column).reshape(-1), lambda part: map(os.fsdecode, part.tolist())
    elif polars and isinstance(column, polars.Series) and column.dtype == polars.String:
        cells = polars.Series.to_list
    elif arrow and isinstance(column, arrow.Array | arrow.ChunkedArray):
        is_text = column.type in (arrow.string(), arrow.large_string(), arrow.string_view())
        if not is_text or column.nbytes > _LONG_TEXT * len(column):
            return None
        cells = type(column).to_pylist
    else:
        return None
    parts = (column[start : start + _AT_ONCE] for start in range(0, len(column), _AT_ONCE))
    return chain.from_iterable(map(cells, parts))


def _packed(items: list[Any]) -> memoryview:
    # Later versions of the format depend on which of the items are one object.
    return memoryview(marshal.dumps(items, 2))


def _is_one_text(items: list[Any]) -> bool:
    return set(map(type, items)) == {str} and items.count(items[0]) == len(items)


def _small_arrays(items: list[Any]) -> list[Any] | None:
    """Return the tokens of small, plain arrays or tensors of one type of number."""
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and type(items[0]) is torch.Tensor
    if not (is_tensor or type(items[0]) is np.ndarray):
        return None
    if is_tensor:
        try:
            items = [item.numpy() for item in items]
        except (RuntimeError, TypeError):  # It has a gradient, say, or a type that NumPy lacks.
            return None
    dtype, *others = {item.dtype for item in items}
    if others or dtype.kind not in "biufc" or max(item.nbytes for item in items) > _SMALL_BYTES:
        return None
    content = memoryview(b"".join([item.tobytes() for item in items]))
    return [(is_tensor, dtype.str), _packed([item.shape for item in items]), content]


def _states_of_records(items: list[Any]) -> list[Any] | None:
    """Return the states of many different instances of one plain class."""
    kind = type(items[0])
    if len(items) < _FEW_RECORDS or kind in copyreg.dispatch_table:
        return None
    if issubclass(kind, tuple) and not hasattr(items[0], "__dict__"):
        return list(map(tuple, items)) if hasattr(kind, "_fields") else None
    is_plain = kind is not object and all(map(_pickles_plainly, kind.__mro__[:-1]))
    if is_plain and len(set(map(id, items))) == len(items):
        with suppress(Exception):
            return [item.__getstate__() for item in items]
    return None


def _pickles_plainly(kind: type) -> bool:
    return is_users(kind) and vars(kind).keys().isdisjoint(_CUSTOM_PICKLING)
