"""Short digests by which ranks compare their data. They leave out what may vary by machine."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Integral, Number
from pathlib import PurePath
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import xxhash
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from feedline.data.corpus.base import identity_of
from feedline.data.corpus.mix import Mix
from feedline.data.order.permutation import Rows
from feedline.data.rows import length_of
from feedline.data.table import Table

_ROWS = 32
_VALUES = 4096
_DEPTH = 4
_ARRAYS = (np.ndarray, torch.Tensor)

_of_tables: WeakKeyDictionary[Table, str] = WeakKeyDictionary()


def content_digest(dataset: Any) -> str:
    """Digest some rows from all over the data, as far as they can be read without the user's code.

    Reading all rows would hold up the first step, and data that differs rarely differs in few rows.
    """
    if isinstance(dataset, Table):
        if dataset not in _of_tables:
            rows = dataset.__getitems__(_spread(len(dataset)))
            _of_tables[dataset] = _digest([list(_leaves(row)) for row in rows])
        return _of_tables[dataset]
    if isinstance(dataset, Subset):
        parts = [dataset.indices, dataset.dataset]
    elif isinstance(dataset, ConcatDataset):
        parts = list(dataset.datasets)
    elif isinstance(dataset, TensorDataset):
        parts = list(dataset.tensors)
    elif isinstance(dataset, Mix):
        parts = list(dataset.sources.values())
    elif type(dataset) is dict and all(isinstance(key, str) for key in dataset):
        parts = [dataset[key] for key in sorted(dataset)]
    elif type(dataset) in (list, tuple, range) or isinstance(dataset, _ARRAYS):
        return _digest([list(_leaves(dataset[row])) for row in _spread(len(dataset))])
    else:
        return str(identity_of(dataset))
    return _digest([(length_of(part), content_digest(part)) for part in parts])


def rows_digest(rows: Sequence[Any] | Rows) -> str:
    """Digest the rows that a stream or a sampler gave first.

    Where ids, labels or texts tell the rows apart, only those count. So the ranks may augment the
    rest with generators of their own.
    """
    leaves = [list(_leaves(rows[row])) for row in range(min(len(rows), _ROWS))]
    marks = [[leaf for leaf in row if isinstance(leaf, int | str)] for row in leaves]
    return _digest(marks if _tell_apart(marks) else leaves)


def _tell_apart(marks: list[list[Any]]) -> bool:
    """Tell whether other rows would hardly have the same marks, as they would labels in a cycle."""
    if len(marks) < 8:
        return all(marks) and len(set(map(repr, marks))) == len(marks)
    return all(marks[period:] != marks[:-period] for period in range(1, len(marks) // 2 + 1))


def _leaves(value: Any, depth: int = 0) -> Iterator[int | str | bytes]:
    """Yield a row's single whole numbers and texts as they are, and its other values as bytes."""
    if isinstance(value, str | PurePath):
        yield str(value).rpartition("/")[2]  # The folder of a path may vary by machine.
    elif isinstance(value, Integral):
        yield int(value)
    elif isinstance(value, Number):
        yield str(value).encode()
    elif isinstance(value, bytes | bytearray):
        yield xxhash.xxh3_64_digest(value)
    elif isinstance(value, torch.Tensor) or hasattr(type(value), "__array_interface__"):
        with suppress(RuntimeError, TypeError, ValueError, OSError):  # It has no plain memory.
            yield from _array_leaves(value, depth)
    elif depth < _DEPTH:
        parts = _parts(value)
        if isinstance(value, list) and len(value) > 4 and isinstance(value[0], Number):
            yield _digest([list(_leaves(part, _DEPTH)) for part in parts[:256]]).encode()
        else:
            for part in parts:
                yield from _leaves(part, depth + 1)


def _array_leaves(value: Any, depth: int) -> Iterator[int | str | bytes]:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    array = np.asarray(value)
    if array.size == 1 and array.dtype.kind in "biu":
        yield int(array.item())
    elif array.dtype.hasobject or array.dtype.kind == "U":
        yield from _leaves(array.ravel()[:_ROWS].tolist(), depth + 1)
    else:
        yield xxhash.xxh3_64_digest(array.flat[:: array.size // _VALUES + 1].tobytes())


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, Mapping):
        return [value[key] for key in sorted(value, key=str)]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return value if isinstance(value, list | tuple) else ()


def _spread(size: int) -> list[int]:
    count = min(size, _ROWS)
    return [place * (size - 1) // max(count - 1, 1) for place in range(count)]


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(value).encode())
