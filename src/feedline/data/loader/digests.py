"""Short digests by which ranks and states compare data, without what may vary by machine."""

import copy
import dataclasses
import dis
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from numbers import Integral, Number
from pathlib import PurePath
from types import FunctionType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import xxhash
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from feedline.data.corpus.base import identity_of
from feedline.data.corpus.mix import Mix
from feedline.data.order.permutation import Rows
from feedline.data.rows import length_of
from feedline.data.table import Table

_ROWS = 32
_VALUES = 4096
_DEPTH = 4
_COLUMNS = 8
_STORES = ("STORE_ATTR", "STORE_SUBSCR")
_ARRAYS = (np.ndarray, torch.Tensor)

_of_tables: WeakKeyDictionary[Table, str] = WeakKeyDictionary()


def content_digest(dataset: Any, depth: int = 0) -> str:
    """Digest some rows from all over the data, as far as they can be read without the user's code.

    Reading all rows would hold up the first step, and data that differs rarely differs in few rows.
    """
    if hasattr(type(dataset), "__wrapped__"):  # Such as `fl.cached`.
        dataset = dataset.__wrapped__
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
    elif _is_frame(dataset):
        return content_digest(dataset.iloc[_spread(len(dataset))].to_numpy().tolist())
    elif _is_hugging_face(dataset):
        (stored := copy.copy(dataset)).set_format("arrow")  # It decodes and transforms nothing.
        return content_digest(stored[_spread(len(stored))].to_pylist())
    elif identity := identity_of(dataset):
        return identity
    else:
        parts = _first_row_attribute(dataset) if depth < _DEPTH else []
    return _digest([(length_of(part), content_digest(part, depth + 1)) for part in parts])


def _first_row_attribute(dataset: Any) -> list[Any]:
    """Return the first attribute with an entry for each row, such as a list of files, if any."""
    kind, size = dataset.__class__, length_of(dataset)
    if isinstance(dataset, IterableDataset) or not hasattr(kind, "__getitem__"):
        return []  # A stream may shuffle it in place, and the ranks compare its first rows.
    for name, value in getattr(dataset, "__dict__", {}).items():
        is_known = isinstance(value, (list, tuple, range, Dataset, Table, *_ARRAYS))
        is_known = is_known or _is_frame(value) or _is_hugging_face(value)
        if is_known and size and length_of(value) == size and not _is_written(kind, name):
            return [value]
    return []


@lru_cache(maxsize=256)
def _is_written(kind: type, name: str) -> bool:
    """Tell whether use may change an attribute, as it does a memo, so that ranks differ in it."""
    members = [item for base in kind.__mro__ for item in vars(base).items()]
    for key, member in members:
        if key == name:  # Such as a cached property.
            return True
        method = member.fget if isinstance(member, property) else member
        if key != "__init__" and isinstance(method, FunctionType):
            code = [(each, (each.positions or ())[::2]) for each in dis.get_instructions(method)]
            # The targets of `self.name = row` and `self.name[index] = row` begin where it does.
            targets = {start for each, start in code if each.opname in _STORES}
            if any(each.argval == name and start in targets for each, start in code):
                return True
    return False


def _is_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def _is_hugging_face(value: Any) -> bool:
    module = sys.modules.get("datasets.arrow_dataset")
    return module is not None and isinstance(value, module.Dataset)


def rows_digest(rows: Sequence[Any] | Rows) -> str:
    """Digest the rows that a stream or a sampler gave first.

    Where ids, labels or texts tell the rows apart, only those count. So the ranks may augment the
    rest with generators of their own.
    """
    leaves = [list(_leaves(rows[row])) for row in range(min(len(rows), _ROWS))]
    marks = [[leaf for leaf in row if isinstance(leaf, int | str)] for row in leaves]
    return _digest(marks if _tell_apart(marks) else leaves)


def column_digests(rows: Sequence[Any]) -> list[str]:
    """Digest each of the first few ids, labels and texts that tell the rows apart by themselves."""
    columns = zip(*(_leaves(row) for row in rows[:_ROWS]), strict=False)
    marks = (column for column in columns if all(isinstance(leaf, int | str) for leaf in column))
    telling = (column for column in marks if _tell_apart([[leaf] for leaf in column]))
    return [_digest(column)[:8] for column in islice(telling, _COLUMNS)]


def split_digest(dataset: Any) -> str | None:
    """Digest indices from all over the Subsets that the dataset consists of, if there are any."""
    if hasattr(type(dataset), "__wrapped__"):
        return split_digest(dataset.__wrapped__)
    if isinstance(dataset, ConcatDataset):
        parts = list(map(split_digest, dataset.datasets))
        return _digest(parts) if any(parts) else None
    if not isinstance(dataset, Subset):
        return None
    indices = [list(_leaves(dataset.indices[row])) for row in _spread(len(dataset.indices))]
    return _digest([indices, split_digest(dataset.dataset)])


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
