"""Digests of an object's code and values, which are the same in every process."""

import argparse
import copyreg
import dataclasses
import datetime
import dis
import enum
import functools
import importlib.util
import math
import pickle
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePath
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import xxhash

from feedline.common.usercode import is_installed
from feedline.data.sharing.deferred import Lazy
from feedline.data.sharing.handle import Shared, view_unbuilt
from feedline.data.sharing.parameters import Bound
from feedline.data.table import Table

CODE = "the code of "
"""The names of functions' and classes' parts begin with this. Those vary with Python's version."""

_PLAIN = (type(None), int, float, complex, str, range, PurePath, enum.Enum, np.generic, np.dtype)
_SMALL_BYTES, _SMALL_ITEMS, _SAMPLE = 1 << 24, 100_000, 512
_SETTINGS = (*_PLAIN, tuple, FunctionType, BuiltinFunctionType)
_KNOWN_BY_REPR = (datetime.date, datetime.time, datetime.timedelta, slice, np.ufunc)
_FEEDLINE = Path(__file__).parents[2]


class Identified(ABC):
    """A dataset that tells what it holds, since neither its length nor its attributes do."""

    @abstractmethod
    def _identity(self) -> object: ...


class Digests:
    """A digest for each named part of some objects: a function, a class, or a variable they use.

    The user's code is known by its bytecode, so comments and the rest of its file do not count, and
    a library's by its name. Arrays, data frames, Tables and plain values are known by their
    content, and other datasets by their class and their length.

    >>> two, three = (Digests(f=functools.partial(pow, exp=n)).parts for n in (2, 3))
    >>> [name for name in two if two[name] != three[name]]
    ['exp']
    """

    def __init__(self, /, **named: Any) -> None:
        self.parts: dict[str, str] = {}
        self.modules: set[str] = set()
        """The modules of the user's that the objects need."""
        self.imports: set[str] = set()
        """The modules that their functions import when they run. Those are not looked into."""
        self.globals: set[tuple[str, str]] = set()
        """What they use from the top level of those modules, each as the module and a name."""
        self._seen: dict[int, Any] = {}
        self._ancestors: set[int] = set()
        self._variables: set[tuple[str, int]] = set()
        self._add_all(named)

    def _add_all(self, named: Mapping[str, Any]) -> None:
        for name, value in named.items():
            if (name, id(value)) not in self._variables:
                self._variables.add((name, id(value)))
                self._seen[~id(value)] = value  # While it lives, no other has its id.
                self._add(name, self._tokens(value))

    def _add(self, name: str, tokens: Iterator[Any]) -> None:
        digest = _digest(tokens)
        # Two variables may have one name.
        self.parts[name] = _digest([self.parts[name], digest]) if name in self.parts else digest

    def _tokens(self, value: Any) -> Iterator[Any]:
        if isinstance(value, (*_PLAIN, bytes)):
            yield value
        elif id(value) in self._ancestors:
            yield "cycle"
        else:
            self._ancestors.add(id(value))
            yield from self._compound(value)
            self._ancestors.remove(id(value))

    def _compound(self, value: Any) -> Iterator[Any]:
        torch = sys.modules.get("torch")
        if isinstance(value, FunctionType | type):
            yield value.__qualname__
            self._add_code(value)
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, functools.partial):
            bound = view_unbuilt(value._handle) if isinstance(value, Bound) else {}
            yield from self._tokens([value.func, value.args])
            self._add_all(value.keywords | bound)
        elif isinstance(value, np.ndarray):
            yield from self._array(value)
        elif torch and isinstance(value, torch.Tensor):
            yield from self._tensor(value)
        elif isinstance(value, Table):
            yield value.fingerprint
        elif isinstance(value, Identified):
            yield from self._tokens(value._identity())
        elif isinstance(value, set | frozenset):
            yield sorted(_digest(self._tokens(item)) for item in value)
        elif isinstance(value, dict | list | tuple):
            yield len(value)
            for item in value.items() if isinstance(value, dict) else value:
                yield from self._tokens(item)
        else:
            yield from self._tokens([type(value), self._state(value)])

    def _tensor(self, tensor: Any) -> Iterator[Any]:
        import torch

        if torch.nn.parameter.is_lazy(tensor):
            return
        yield str(tensor.dtype), tuple(tensor.shape)
        if not tensor.is_meta:
            dense = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()
            # A single element counts as contiguous with any stride, which `view` refuses.
            yield dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data

    def _array(self, array: np.ndarray) -> Iterator[Any]:
        yield array.dtype, array.shape
        if array.dtype.hasobject:
            yield from self._tokens(array.tolist())
        else:
            yield np.asarray(array).ravel().view(np.uint8).data

    def _state(self, value: Any) -> Any:
        """What counts of an object besides its class."""
        torch, kind = sys.modules.get("torch"), type(value)
        if isinstance(value, Shared):
            return view_unbuilt(value)
        if isinstance(value, Lazy):
            return value._factory, value._args, value._kwargs
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property):
            return value.fget
        if isinstance(value, functools.cached_property):
            return value.func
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
        if hasattr(kind, "__iter__") and hasattr(value, "dataset"):  # A loader.
            return value.dataset
        if dataclasses.is_dataclass(value):
            return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        if is_users(kind) or isinstance(value, argparse.Namespace | SimpleNamespace):
            return getattr(value, "__dict__", None)
        # Of a library's other objects, what a decorator has wrapped may still be the user's.
        return getattr(value, "__dict__", {}).get("__wrapped__", getattr(value, "__func__", None))

    def _add_inner_code(self, dataset: Any) -> None:
        """Add the code of the datasets and transforms inside a dataset, as in a `Subset`."""
        if id(dataset) in self._seen:
            return
        self._seen[id(dataset)] = dataset
        for part in getattr(dataset, "__dict__", {}).values():
            for item in part[:100] if isinstance(part, list | tuple) else [part]:
                self._add_code(item if isinstance(item, FunctionType | type) else type(item))
                if hasattr(type(item), "__getitem__") and hasattr(item, "__dict__"):
                    self._add_inner_code(item)

    def _add_code(self, code: FunctionType | type) -> None:
        if id(code) in self._seen:
            return
        self._seen[id(code)] = code
        if is_users(code):
            self.modules.add(code.__module__)
            self.globals.add((code.__module__, code.__qualname__.partition(".")[0]))
            tokens = self._class(code) if isinstance(code, type) else self._function(code)
            self._add(CODE + code.__qualname__, tokens)
        elif isinstance(wrapped := vars(code).get("__wrapped__"), FunctionType):
            self._add_code(wrapped)

    def _class(self, kind: type) -> Iterator[Any]:
        members = {
            name: member
            for name, member in sorted(vars(kind).items())
            if isinstance(member, FunctionType | property | classmethod | staticmethod)
            or not name.startswith("_")
            or (name.isupper() and isinstance(member, _SETTINGS))
        }
        yield from self._tokens([kind.__bases__, members])

    def _function(self, function: FunctionType) -> Iterator[Any]:
        used: dict[str, Any] = {}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # It has no value yet.
                used[name] = cell.cell_contents
        attributes: set[str] = set()
        for code in _nested(function.__code__):
            constants = [value for value in code.co_consts if not isinstance(value, CodeType)]
            yield code.co_code
            yield from self._tokens([code.co_names, code.co_varnames, constants])
            attributes.update(code.co_names)
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            self.imports.update(_imported(steps, function.__globals__.get("__package__")))
            for step in steps:
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and not step.argval.startswith("__"):
                    used.setdefault(step.argval, function.__globals__.get(step.argval))
        yield from self._tokens([function.__defaults__, function.__kwdefaults__])
        self._add_all(used)
        for value in used.values():
            self._add_attributes(value, sorted(attributes), set())

    def _add_attributes(self, module: Any, names: list[str], visited: set[int]) -> None:
        """Add what code with these names may use of a module of the user's."""
        if isinstance(module, ModuleType) and is_users(module) and id(module) not in visited:
            self.modules.add(module.__name__)
            found = {name: vars(module)[name] for name in names if name in vars(module)}
            if {"getattr", "vars", "__dict__"}.intersection(names):  # As in getattr(models, name).
                members = sorted(vars(module).items())
                found |= {name: v for name, v in members if isinstance(v, FunctionType | type)}
            self.globals.update((module.__name__, name) for name in found)
            self._add_all({f"{module.__name__}.{name}": value for name, value in found.items()})
            for value in found.values():
                self._add_attributes(value, names, visited | {id(module)})


class DatasetDigests(Digests):
    """Digests of all that a dataset's rows may depend on, quick enough to take at each pass.

    Any object counts with the state that it would pickle, a library's transform too. Of a large
    array or container, only the size and a sample count.
    """

    def __init__(self, dataset: Any) -> None:
        self.objects: list[Any] = []
        """The instances that were met, the dataset first."""
        self._numbers: dict[int, int] = {}
        super().__init__(dataset=dataset)
        self.digest = xxhash.xxh3_128_hexdigest(ascii(sorted(self.parts.values())).encode())

    def _compound(self, value: Any) -> Iterator[Any]:
        # A class that was pickled by value has lost its qualified name, and if it is a dataclass,
        # its `__repr__` no longer looks like a library's.
        if isinstance(value, FunctionType | type):
            yield value.__name__
            if value.__name__ != "__repr__":
                self._add_code(value)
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
        yield from super()._compound(value)

    def _state(self, value: Any) -> Any:
        if id(value) in self._numbers:
            return self._numbers[id(value)]
        self._numbers[id(value)] = len(self.objects)
        self.objects.append(value)
        if hasattr(type(value), "__wrapped__"):
            return value.__wrapped__
        if not isinstance(value, Shared | Lazy | MethodType | functools.cached_property):
            reduce = copyreg.dispatch_table.get(type(value))
            with suppress(Exception):  # It cannot be pickled, like a lock or an open file.
                parts = reduce(value) if reduce else value.__reduce_ex__(5)
                if isinstance(parts, str):
                    return parts, super()._state(value)
                return parts[:3], [list(items or ()) for items in parts[3:5]]
        return super()._state(value)


def digests_of_globals(names: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The parts of some of `Digests.globals`, as this process has or imports them."""
    found = {
        f"{module}.{name}": getattr(importlib.import_module(module), name, None)
        for module, name in names
    }
    return Digests(**found).parts


def _settings(module: object) -> dict[str, Any]:
    """What a torch module holds beside its state, such as a dropout's `p`."""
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


def _imported(steps: list[dis.Instruction], package: str | None) -> Iterator[str]:
    """The names that import statements give, in full. Those after `from` may be modules too."""
    for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with suppress(ImportError):  # It is relative, and outside any package.
                name = importlib.util.resolve_name("." * level.argval + step.argval, package)
                yield from [name, *(f"{name}.{member}" for member in members.argval or ())]


def is_users(code: FunctionType | type | ModuleType) -> bool:
    """Whether it comes from the user's script, notebook or file, and not from a library."""
    if isinstance(code, FunctionType):
        file = code.__code__.co_filename
        if file.startswith("<"):  # It was typed at a prompt, or made by a library.
            return not file.startswith("<frozen") and _is_users_module(code.__module__)
        return _is_users_file(file)
    return _is_users_module(code.__name__ if isinstance(code, ModuleType) else code.__module__)


def _is_users_module(name: str | None) -> bool:
    if name == "__main__" or name not in sys.modules:
        return True
    module = sys.modules[name]
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", [])), None)
    return file is not None and _is_users_file(file)


@functools.cache
def _is_users_file(file: str) -> bool:
    return not (is_installed(file) or Path(file).is_relative_to(_FEEDLINE))


def _digest(tokens: Iterable[Any]) -> str:
    digest = xxhash.xxh3_128()
    for token in tokens:
        digest.update(token if isinstance(token, memoryview) else ascii(token).encode())
    return digest.hexdigest()


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for value in code.co_consts:
        if isinstance(value, CodeType):
            yield from _nested(value)
