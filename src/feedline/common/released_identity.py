"""The digests in run folders of version 2 and row stores of version 1.

Only the upgrades of those formats use them, to check once that the code and the data are the ones
that were stored. They miss changes that `identify` sees, and no digest of theirs may change.
"""

import argparse
import dataclasses
import datetime
import functools
import math
import pickle
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from feedline.common.identity import PLAIN, Identified, StandIn, Walker, digest_of, reduce
from feedline.common.usercode import is_users

_SMALL_BYTES, _SMALL_ITEMS, _SAMPLE = 1 << 24, 100_000, 512
_SETTINGS = (*PLAIN, tuple, FunctionType, BuiltinFunctionType)
_KNOWN_BY_REPR = (datetime.date, datetime.time, datetime.timedelta, slice, np.ufunc)
_AS_TODAY = (ModuleType, functools.partial, np.ndarray, Identified)
_HANDLES = (StandIn, MethodType, property, functools.cached_property)
_digest = functools.partial(digest_of, separator=b"")


def function_parts(**named: Any) -> dict[str, str]:
    """Return the digests of a swept function, in which a dataset counted by its length."""
    return _FunctionWalker(named).identity.values


def dataset_digest(dataset: Any) -> str:
    """Return the digest of a cached dataset, in which large containers counted by a sample."""
    parts = _DatasetWalker({"dataset": dataset}).identity.values
    return xxhash.xxh3_128_hexdigest(ascii(sorted(parts.values())).encode())


class _FunctionWalker(Walker):
    def __init__(self, named: Mapping[str, Any]) -> None:
        self._visited: dict[int, Any] = {}
        super().__init__(named)

    def add_code(self, code: FunctionType | type) -> None:
        self._visited[id(code)] = code
        super().add_code(code)

    def add_repeat(self, name: str, number: int) -> None:
        """A value counted only where it was first met."""

    def add_part(self, name: str, tokens: Iterator[Any]) -> None:
        # The first token is the part's name, which did not count.
        digest, parts = _digest(islice(tokens, 1, None)), self.identity.values
        parts[name] = _digest([parts[name], digest]) if name in parts else digest

    def counts(self, name: str, member: Any) -> bool:
        is_method = isinstance(member, FunctionType | property | classmethod | staticmethod)
        is_setting = name.isupper() and isinstance(member, _SETTINGS)
        return is_method or is_setting or not name.startswith("_")

    def compound(self, value: Any) -> Iterator[Any]:
        torch = sys.modules.get("torch")
        if isinstance(value, FunctionType | type):
            yield value.__qualname__
            self.add_code(value)
        elif isinstance(value, _AS_TODAY) or (torch and isinstance(value, torch.Tensor)):
            yield from super().compound(value)
        elif isinstance(value, set | frozenset):
            yield sorted(_digest(self.tokens(item)) for item in value)
        elif isinstance(value, dict | list | tuple):
            yield len(value)
            for item in value.items() if isinstance(value, dict) else value:
                yield from self.tokens(item)
        else:
            yield from self.tokens([type(value), self._state(value)])

    def type_of(self, array: np.ndarray) -> Any:
        return array.dtype

    def array(self, array: np.ndarray) -> Iterator[Any]:
        if array.dtype.hasobject:
            yield from self.tokens(array.tolist())
        else:
            yield np.asarray(array).ravel().view(np.uint8).data

    def _state(self, value: Any) -> Any:
        torch, kind = sys.modules.get("torch"), type(value)
        is_loader = hasattr(kind, "__iter__") and hasattr(value, "dataset")
        if isinstance(value, _HANDLES) and not is_loader:
            return super()._state(value)
        if torch and isinstance(value, torch.nn.Module):
            return value.state_dict(), [(type(each), _settings(each)) for each in value.modules()]
        if isinstance(value, _KNOWN_BY_REPR) or (torch and isinstance(value, torch.dtype)):
            return repr(value)
        if isinstance(value, BuiltinFunctionType):
            return value.__qualname__
        if isinstance(value, re.Pattern):
            return value.pattern, value.flags
        if (arrays := _arrays_in(value)) is not None:
            return arrays
        if hasattr(kind, "__len__") and hasattr(kind, "__getitem__"):
            if isinstance(value, Mapping):
                return dict(value)
            self._add_inner_code(value)
            with suppress(TypeError):
                return len(value)
        if is_loader:
            return value.dataset
        if dataclasses.is_dataclass(value):
            return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        if is_users(kind) or isinstance(value, argparse.Namespace | SimpleNamespace):
            return getattr(value, "__dict__", None)
        return getattr(value, "__dict__", {}).get("__wrapped__", getattr(value, "__func__", None))

    def _add_inner_code(self, dataset: Any) -> None:
        if id(dataset) in self._visited:
            return
        self._visited[id(dataset)] = dataset
        for part in getattr(dataset, "__dict__", {}).values():
            for item in part[:100] if isinstance(part, list | tuple) else [part]:
                self.add_code(item if isinstance(item, FunctionType | type) else type(item))
                if hasattr(type(item), "__getitem__") and hasattr(item, "__dict__"):
                    self._add_inner_code(item)


class _DatasetWalker(_FunctionWalker):
    def __init__(self, named: Mapping[str, Any]) -> None:
        self._numbers: dict[int, int] = {}
        super().__init__(named)

    def compound(self, value: Any) -> Iterator[Any]:
        if isinstance(value, FunctionType | type):
            yield value.__name__
            if value.__name__ != "__repr__":
                self.add_code(value)
            return
        torch = sys.modules.get("torch")
        if isinstance(value, bytearray | pickle.PickleBuffer):
            value = np.frombuffer(pickle.PickleBuffer(value).raw(), np.uint8)
        is_tensor = torch and isinstance(value, torch.Tensor) and value.layout == torch.strided
        if (is_tensor or isinstance(value, np.ndarray)) and value.nbytes > _SMALL_BYTES:
            yield tuple(value.shape)
            flat = value.reshape(-1) if is_tensor else value.flat
            value = flat[:: math.prod(value.shape) // _SAMPLE | 1]
        elif isinstance(value, dict | list | tuple) and len(value) > _SAMPLE:
            items = [*value, *value.values()] if isinstance(value, dict) else value
            yield len(items)
            if len(items) <= _SMALL_ITEMS and {int, float, str}.issuperset(map(type, items)):
                yield items
                return
            value = items[:: len(items) // _SAMPLE + 1]
        yield from super().compound(value)

    def _state(self, value: Any) -> Any:
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        self._numbers[id(value)] = len(self._numbers)
        self.identity.objects.append(value)
        if hasattr(type(value), "__wrapped__"):
            return value.__wrapped__
        if not isinstance(value, _HANDLES):
            with suppress(Exception):
                reduced = reduce(value)
                return (reduced, super()._state(value)) if isinstance(reduced, str) else reduced
        return super()._state(value)


def _settings(module: object) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, _SETTINGS) and name != "training" and not name.startswith("_")
    }


def _arrays_in(value: Any) -> Any:
    """The content of a data frame, of its column or of a sparse matrix. None for anything else."""
    pandas, polars, arrow, sparse = map(
        sys.modules.get, ("pandas", "polars", "pyarrow", "scipy.sparse")
    )
    if pandas and isinstance(value, pandas.DataFrame):
        return value.index, [(name, column.to_numpy()) for name, column in value.items()]
    if pandas and isinstance(value, pandas.Series):
        return value.index, value.to_numpy()
    if polars and isinstance(value, polars.DataFrame):
        return value.to_dict()
    if (pandas and isinstance(value, pandas.Index)) or (
        polars and isinstance(value, polars.Series)
    ):
        return value.to_numpy()
    if arrow and isinstance(value, arrow.Table):
        return value.column_names, [column.to_numpy() for column in value.columns]
    if sparse and sparse.issparse(value):
        rows = value.tocsr()
        return rows.shape, rows.indptr, rows.indices, rows.data
    return None
