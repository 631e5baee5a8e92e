"""The identity of functions, models and datasets: digests that are the same in every process.

The user's code counts by its bytecode and the variables that it uses, so comments and the rest of
its file do not count. A library's code counts by its name. Arrays and containers count by their
whole content, and any other object by its class and the state that it would pickle.
"""

import copyreg
import enum
import functools
import mmap
import os
import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import xxhash

from feedline.common.bulk import Bulk, texts_in
from feedline.common.bytecode import FunctionCode
from feedline.common.library_states import BACKEND_NAMES, KNOWN_BY_CLASS, backend_of, lasting_state
from feedline.common.lookups import WHOLE, Lookups, after, lookups_of, parameter_lookups, split
from feedline.common.named_files import find_files, find_named
from feedline.common.reads import FOLDER, Stamp, absolute, stamps_of, unrecorded
from feedline.common.usercode import assigned_since_import, is_users, module_sources

CODE = "the code of "
"""The names of functions' and classes' parts begin with this. Those vary with Python's version."""

PLAIN = (type(None), int, float, complex, str, range, PurePath, enum.Enum, np.generic, np.dtype)
"""Values of these types are known by their `repr`."""

_MOST_SETTINGS = 256


class Identified:
    """An object that states its own identity, in place of its class and its attributes."""

    def _identity(self) -> object:
        raise NotImplementedError


class StandIn:
    """A handle that counts as the values that it stands for, wherever those are stored."""

    def _stands_for(self) -> Any:
        raise NotImplementedError


class Settings(StandIn):
    """A handle that stands for a `SimpleNamespace`, of which only what code reads counts."""


@dataclass
class Identity:
    """What `identify` found."""

    values: dict[str, str] = field(default_factory=dict)
    """A digest for each function, class and variable, by its name."""
    mapped: list[str] = field(default_factory=list)
    """The files that arrays are mapped from."""
    mapped_paths: str = ""
    """A digest of their paths, which a cache does not depend on."""
    texts: list[str] = field(default_factory=list)
    """The strings and paths that were met, in order. Some may name files."""
    texts_of_data: list[str] = field(default_factory=list)
    """Those among them that a dataset or a list holds. Settings may name outputs, too."""
    modules: set[str] = field(default_factory=set)
    """The user's modules that the objects need."""
    imports: set[str] = field(default_factory=set)
    """The modules that their functions import when they run."""
    globals: set[tuple[str, str]] = field(default_factory=set)
    """What they use from the top level of `modules`, each as the module and a name."""
    objects: list[Any] = field(default_factory=list)
    """The instances that were met, outermost first."""
    known_by_class: list[Any] = field(default_factory=list)
    """The objects whose state is left out of `values`, since a resumed run has new ones."""
    identified: list[Identified] = field(default_factory=list)
    """The objects that stated their own identity."""
    is_complete: bool = True
    """Whether every object showed its state, which an open file or a connection does not."""

    @property
    def parts(self) -> dict[str, str]:
        """Named digests for a run to store. The content of files is not in them."""
        return self.values | ({"the mapped files": self.mapped_paths} if self.mapped else {})

    def summary(self) -> "Summary":
        files = find_files(chain(self.texts_of_data, self.mapped))
        sources = (getattr(sys.modules.get(name), "__file__", None) for name in self.modules)
        covered = {*_paths_in(self.identified, set()), *map(absolute, filter(None, sources))}
        return Summary(self.parts, self.texts, files, covered)

    @functools.cached_property
    def named(self) -> dict[str, Stamp]:
        """The files and folders that the objects name or map, by their absolute paths."""
        return find_named(chain(self.texts, self.mapped))

    @functools.cached_property
    def files(self) -> dict[str, Stamp]:
        """The files among `named`."""
        return {path: stamp for path, stamp in self.named.items() if stamp.size != FOLDER}

    @functools.cached_property
    def digest(self) -> str:
        """One digest for a cache's key. Files count by size and time, so none has to be read."""
        return self.digest_with([*self.mapped, *(self.files.keys() - self.mapped)])

    def digest_with(self, files: Sequence[str]) -> str:
        """Return a digest in which only these files count, such as `mapped`, or none.

        The state of `known_by_class` counts here, because one of them may hold data, as Ray's
        ObjectRef does. For a cache, computing again is better than a wrong result.
        """
        states = Walker({"states": self.known_by_class}, known_by_class=()).identity.values
        digests = [*self.values.values(), *(states.values() if self.known_by_class else ())]
        stamps = [stamp and tuple(stamp) for stamp in stamps_of(sorted(files))]
        return digest_of([sorted(digests), stamps]) + self.environment()

    def environment(self) -> str:
        """Digest the environment variables that are named by code which reads the environment."""
        if {"environ", "getenv"}.isdisjoint(self.texts):
            return ""
        names = set(os.environ).intersection(self.texts) - {"_"}
        return digest_of((name, os.environ[name]) for name in sorted(names))


class Summary(NamedTuple):
    """What a run needs of an identity. Unlike that, it can be sent between processes."""

    parts: dict[str, str]
    texts: list[str]
    files: dict[str, Stamp]
    """The files that datasets name, and those that arrays are mapped from."""
    covered: set[str]
    """The files of code, tables and corpora, which `parts` covers wherever they are stored."""


def identify(**named: Any) -> Identity:
    """Find the identity of some objects, with all that they use.

    >>> two, three = (identify(f=functools.partial(pow, exp=n)).parts for n in (2, 3))
    >>> [name for name in two if two[name] != three[name]]
    ['exp']
    """
    return identify_as(named, None)


def identify_as(named: Mapping[str, Any], renamed: Callable[[str], str] | None) -> Identity:
    """Find the identity that the objects would have if their texts and paths were `renamed`."""
    with unrecorded():
        return _UseWalker(named, renamed).finish()


def identify_without(objects: Sequence[Any], **named: Any) -> Identity:
    """Find an identity in which the state of some `objects`, such as generators, does not count."""
    with unrecorded():
        walker = _UseWalker({}, None)
        walker._object_digests |= {id(each): str(n) for n, each in enumerate(objects)}
        walker.add_variables(named)
        return walker.finish()


def texts_of_data(value: Any) -> list[str]:
    """Return that part of a value's identity, without hashing its arrays."""
    with unrecorded():
        identity = _TextWalker({"value": value}, None).identity
    return identity.texts_of_data + identity.mapped


def digest_of(tokens: Iterable[Any], separator: bytes = b",") -> str:
    """Hash a series of buffers and of values that are known by their `repr`."""
    digest = xxhash.xxh3_128()
    for token in tokens:
        digest.update(token if isinstance(token, memoryview) else ascii(token).encode())
        digest.update(separator)
    return digest.hexdigest()


class Walker:
    """Visits all that some objects refer to, and turns each value into tokens to hash."""

    _renamed: Callable[[str], str] | None = None

    def __init__(
        self, named: Mapping[str, Any], known_by_class: tuple[str, ...] = KNOWN_BY_CLASS
    ) -> None:
        self.identity, self._known_by_class = Identity(), known_by_class
        # The values with each name, by id. Keeping them alive keeps their ids unique.
        self._named: dict[str, dict[int, tuple[int, Any]]] = {}
        self._object_digests: dict[int, str] = {}
        self._ancestors: set[int] = set()
        self._bulk = Bulk(self.tokens, self._note, self._ancestors)
        self.add_variables(named)

    def add_variables(self, named: Mapping[str, Any]) -> None:
        for name, value in named.items():
            if self._is_new(name, value):
                self.add_part(name, chain([name], self.tokens(value)))

    def add_used(self, named: Mapping[str, Any], lookups: Callable[[str], Lookups]) -> None:
        """Add the variables of some code. `lookups` tells what that reads of each, by its name."""
        self.add_variables(named)

    def add_keywords(self, function: Any, keywords: Mapping[str, Any]) -> None:
        for name, value in keywords.items():
            if isinstance(value, ModuleType):
                self.add_variables({name: value})
            else:
                self.add_used({name: value}, functools.partial(parameter_lookups, function))

    def add_code(self, code: FunctionType | type) -> None:
        if not is_users(code):
            wrapped = vars(code).get("__wrapped__")
            if isinstance(wrapped, FunctionType) and wrapped is not code:
                self.add_code(wrapped)
        elif self._is_new(CODE + code.__qualname__, code):
            self.identity.modules.add(code.__module__)
            self.identity.globals.add((code.__module__, code.__qualname__.partition(".")[0]))
            if isinstance(code, type):
                members = {n: m for n, m in sorted(vars(code).items()) if self.counts(n, m)}
                tokens = self.tokens([code.__bases__, members])
            else:
                tokens = self._function(code)
            self.add_part(CODE + code.__qualname__, chain([code.__name__], tokens))

    def _is_new(self, name: str, value: Any) -> bool:
        met = self._named.setdefault(name, {})
        if is_new := id(value) not in met:
            met[id(value)] = len(met), value
        elif len(met) > 1:
            self.add_repeat(name, met[id(value)][0])
        return is_new

    def add_repeat(self, name: str, number: int) -> None:
        """Record which of several values with one name, such as lambdas, was met again."""
        self.add_part(name, iter([name, number]))

    def add_part(self, name: str, tokens: Iterator[Any]) -> None:
        digest, parts = digest_of(tokens), self.identity.values
        # Two variables may have one name.
        parts[name] = digest_of([parts[name], digest]) if name in parts else digest

    def counts(self, name: str, member: Any) -> bool:
        """Whether a member of a class is the user's, and not what Python keeps there."""
        if isinstance(member, FunctionType | property | classmethod | staticmethod):
            return name != "__repr__"  # A dataclass's own changes when it is pickled by value.
        return not name.startswith(("__", "_abc_"))

    def tokens(self, value: Any) -> Iterator[Any]:
        if isinstance(value, (*PLAIN, bytes)):
            if isinstance(value, str | PurePath):
                [text] = self._note([str(value)])
                if self._renamed and text != str(value):
                    value = type(value)(text)
            yield value
        elif id(value) in self._ancestors:
            yield "cycle"
        else:
            self._ancestors.add(id(value))
            yield from self.compound(value)
            self._ancestors.remove(id(value))

    def _note(self, texts: list[str]) -> list[str]:
        self.identity.texts += texts
        return list(map(self._renamed, texts)) if self._renamed else texts

    def compound(self, value: Any) -> Iterator[Any]:
        torch = sys.modules.get("torch")
        if type(value) in (list, tuple, dict):
            yield len(value)
            yield from self._bulk.tokens(value)
            yield from self._bulk.tokens(value.values()) if type(value) is dict else ()
        elif isinstance(value, FunctionType | type):
            # Not the qualified name, which a class loses when it is pickled by value.
            library = None if is_users(value) else str(value.__module__).partition(".")[0]
            yield library, value.__name__
            self.add_code(value)
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, functools.partial):
            yield from self.tokens([value.func, value.args])
            shared = value._stands_for() if isinstance(value, StandIn) else {}
            self.add_keywords(value.func, value.keywords | shared)
        elif isinstance(value, np.ndarray):
            yield self.type_of(value), value.shape
            yield from self.array(value)
        elif torch and isinstance(value, torch.Tensor):
            yield from _tensor(value)
        elif isinstance(value, Identified):
            self.identity.identified.append(value)
            yield from self.tokens(value._identity())
        elif isinstance(value, bytearray | pickle.PickleBuffer):
            yield from self.tokens(np.frombuffer(pickle.PickleBuffer(value).raw(), np.uint8))
        elif isinstance(value, set | frozenset) and set(map(type, value)) in ({str}, {int}):
            yield "set"
            yield from self.tokens(sorted(value))
        elif isinstance(value, set | frozenset):
            yield sorted(digest_of(self.tokens(item)) for item in value)
        elif (texts := texts_in(value)) is not None:
            yield getattr(value, "name", None), len(value)
            yield from self._bulk.tokens(texts)
        else:
            if id(value) not in self._object_digests:
                self.identity.objects.append(value)
                tokens = self.tokens([type(value), self._state(value)])
                self._object_digests[id(value)] = digest_of(tokens)
            yield self._object_digests[id(value)]

    def type_of(self, array: np.ndarray) -> Any:
        """The width of strings follows from the longest, and so changes when paths are moved."""
        is_text = array.dtype.kind in "US" and not _place_in_file(array)
        return array.dtype.kind if is_text else array.dtype

    def array(self, array: np.ndarray) -> Iterator[Any]:
        if isinstance(array, np.ma.MaskedArray):
            yield from self.tokens([array.data, array.mask])
        elif mapped := _place_in_file(array):
            self.identity.mapped.append(str(mapped[0]))
            yield mapped[1], array.strides
        elif array.dtype.hasobject:
            yield from self.tokens(array.tolist())
        elif (texts := texts_in(array)) is not None:
            yield from self._bulk.tokens(texts)
        else:
            yield np.asarray(array).ravel().view(np.uint8).data

    def _state(self, value: Any) -> Any:
        """Return what counts of an object besides its class."""
        kind = type(value)
        if f"{kind.__module__}.".startswith(self._known_by_class):
            self.identity.known_by_class.append(value)
            return None
        if _belongs_to_the_process(value):
            return None
        if isinstance(value, StandIn):
            return value._stands_for()
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, os.DirEntry):
            return value.path
        if isinstance(value, property):
            return value.fget
        if isinstance(value, functools.cached_property):
            return value.func
        if (polars := sys.modules.get("polars")) and kind is polars.DataFrame:
            return value.get_columns()
        if hasattr(kind, "__wrapped__"):  # Such as a static method, or the result of `fl.cached`.
            return value.__wrapped__
        with suppress(Exception):
            reduced = reduce(value)
            if isinstance(reduced, str):  # It is a global of that name, as `functools.cache` gives.
                return reduced, getattr(value, "__dict__", {}).get("__wrapped__")
            (*call, state), items = reduced
            return call, lasting_state(value, state), items
        if isinstance(value, Mapping):
            return dict(value)
        self.identity.is_complete = False
        with suppress(Exception):
            return vars(value) if is_users(kind) else isinstance(value, Sized) and len(value)
        return None

    def _function(self, function: FunctionType) -> Iterator[Any]:
        code = FunctionCode.of(function)
        for instructions, names_and_constants in code.blocks:
            yield instructions
            yield from self.tokens(names_and_constants)
        yield from self.tokens([function.__defaults__, function.__kwdefaults__])
        self.identity.imports.update(code.imports)
        home = function.__globals__.get("__name__", "")
        self.identity.globals.update((home, name) for name in code.variables)
        self.add_used(code.variables, functools.partial(lookups_of, function))
        for name, value in code.variables.items():
            if isinstance(value, ModuleType) and is_users(value):
                self._add_attributes(value, code.attributes, set(), lookups_of(function, name))

    def _add_attributes(
        self, module: Any, names: Sequence[str], visited: set[int], lookups: Lookups = WHOLE
    ) -> None:
        """Add what code with these attribute names may use of one of the user's modules."""
        if isinstance(module, ModuleType) and is_users(module) and id(module) not in visited:
            self.identity.modules.add(module.__name__)
            found = {name: vars(module)[name] for name in names if name in vars(module)}
            if {"getattr", "vars", "__dict__"}.intersection(names):  # As in getattr(models, name).
                members = sorted(vars(module).items())
                found |= {name: v for name, v in members if isinstance(v, FunctionType | type)}
            self.identity.globals.update((module.__name__, name) for name in found)
            self.add_used(
                {f"{module.__name__}.{name}": value for name, value in found.items()},
                lambda name: after(name.removeprefix(module.__name__), lookups),
            )
            for name, value in found.items():
                inner = after(f".{name}", lookups)
                self._add_attributes(value, names, visited | {id(module)}, inner)


class _UseWalker(Walker):
    """Counts all that the user's code may use, and of a variable only what the code can read."""

    def __init__(self, named: Mapping[str, Any], renamed: Callable[[str], str] | None) -> None:
        self._renamed = renamed
        self._names: set[str] = set()
        self._is_in_data = self._is_in_code = False
        self._imported: list[tuple[str, list[str]]] = []
        super().__init__(named)

    def add_used(self, named: Mapping[str, Any], lookups: Callable[[str], Lookups]) -> None:
        for name, value in named.items():
            if isinstance(value, ModuleType):  # What the code uses of it is added by its name.
                if self._is_new(name, value):
                    self.add_part(name, iter([name, value.__name__]))
            elif isinstance(value, (*PLAIN, FunctionType, type)):
                self.add_variables({name: value})
            else:
                self._add_lookups(name, value, lookups(name))

    def _add_lookups(self, name: str, value: Any, lookups: Lookups) -> None:
        value = value._stands_for() if isinstance(value, Settings) else value
        if isinstance(value, Identified | StandIn) or not (parts := split(value, lookups)):
            self.add_variables({name: value})
        else:
            self.identity.objects += [value] * (type(value) is not dict)
            for lookup, (part, inner) in parts.items():
                self._add_lookups(name + lookup, part, inner)

    def compound(self, value: Any) -> Iterator[Any]:
        if isinstance(value, ModuleType) and is_users(value):
            self.identity.imports.add(value.__name__)  # An object holds it, and may use any of it.
        outer = self._is_in_data
        self._is_in_data = outer or _is_dataset(value) or (_is_list(value) and not self._is_in_code)
        yield from super().compound(value)
        self._is_in_data = outer

    def _note(self, texts: list[str]) -> list[str]:
        if self._is_in_data and not self._renamed:
            self.identity.texts_of_data += texts
        return super()._note(texts)

    def add_variables(self, named: Mapping[str, Any]) -> None:
        outer, self._is_in_code = self._is_in_code, False
        super().add_variables(named)
        self._is_in_code = outer

    def _function(self, function: FunctionType) -> Iterator[Any]:
        code = FunctionCode.of(function)
        self._names.update(code.attributes)
        self._imported += [(module, code.attributes) for module in sorted(code.imports)]
        outer, self._is_in_code = self._is_in_code, True
        yield from super()._function(function)
        self._is_in_code = outer

    def finish(self) -> Identity:
        identity = self.identity
        for module, names in self._imported:  # What this adds may import more.
            self.add_variables(assigned_since_import(module, names))
        if self._names & BACKEND_NAMES:
            backends = list(filter(None, map(backend_of, identity.objects)))
            self.add_variables({"the tokenizers' settings": backends} if backends else {})
        identity.mapped_paths = digest_of(self._note(identity.mapped))
        for module in sorted(identity.imports):
            for name, source in module_sources(module).items():
                identity.values[f"the code in {name}"] = xxhash.xxh3_128_hexdigest(source)
        return identity


class _TextWalker(_UseWalker):
    def compound(self, value: Any) -> Iterator[Any]:
        tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        is_numbers = isinstance(value, np.ndarray) and value.dtype.kind not in "OSU"
        if is_numbers and (mapped := _place_in_file(value)):
            self.identity.mapped.append(str(mapped[0]))
        elif not (is_numbers or isinstance(value, (Identified, bytearray, tensor))):
            yield from super().compound(value)


def reduce(value: Any) -> Any:
    """Return what pickle would store of an object: a global's name, or the object's parts."""
    special = copyreg.dispatch_table.get(type(value))
    parts = special(value) if special else value.__reduce_ex__(5)
    return parts if isinstance(parts, str) else (parts[:3], [list(p or ()) for p in parts[3:5]])


def _paths_in(value: Any, met: set[int]) -> Iterator[str]:
    """Yield the absolute paths that feedline's own objects hold."""
    if isinstance(value, str | PurePath):
        if str(value).startswith("/"):
            yield str(value)
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item, met)
    elif type(value).__module__.startswith("feedline.") and id(value) not in met:
        met.add(id(value))
        yield from _paths_in(None if isinstance(value, enum.Enum) else value.__getstate__(), met)


def _is_dataset(value: Any) -> bool:
    """Whether it has rows, as an array and a frame have too, and is no container of settings."""
    if isinstance(value, list | tuple | set | frozenset | Mapping):
        return type(value) is dict and len(value) > _MOST_SETTINGS
    return hasattr(type(value), "__getitem__") or hasattr(type(value), "__iter__")


def _is_list(value: Any) -> bool:
    """Whether it lists things of one kind, as the lists that a walker makes itself do not."""
    if type(value) is not list or len(value) < 2:
        return type(value) is set
    return type(value[0]) is type(value[-1]) and isinstance(value[0], str | PurePath | tuple | dict)


def _belongs_to_the_process(value: Any) -> bool:
    """Whether it is the environment or a global generator, as in `from random import choice`."""
    torch = sys.modules.get("torch")
    generators = [getattr(draw, "__self__", None) for draw in (random.random, np.random.rand)]
    shared = [os.environ, *generators, torch and torch.default_generator]
    return any(value is each for each in shared)


def _place_in_file(array: Any) -> tuple[Path, int] | None:
    """Return the file that an array is mapped from for reading, and the offset of its start."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and whole.mode == "r":
        path = Path(whole.filename or "")
        if path.is_file():
            return path, whole.offset + array.ctypes.data - whole.ctypes.data
    return None


def _tensor(tensor: Any) -> Iterator[Any]:
    import torch

    if torch.nn.parameter.is_lazy(tensor):
        return
    yield str(tensor.dtype), tuple(tensor.shape)
    if not tensor.is_meta:
        dense = tensor.detach().cpu().to_dense().resolve_conj().resolve_neg().contiguous()
        # A single element counts as contiguous with any stride, which `view` refuses.
        yield dense.as_strided([dense.numel()], [1]).view(torch.uint8).numpy().data
