"""A dataset whose rows are computed once for all the processes of a machine."""

import copy
import operator
import os
import random
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Self

from torch.utils.data import Dataset, IterableDataset
from xxhash import xxh3_64_hexdigest, xxh3_128_digest

from feedline.common.generators import may_seed, seeded_generators, watched_generators
from feedline.common.identity import identify
from feedline.common.released_identity import dataset_digest
from feedline.data.cache import records
from feedline.data.cache.folder import Description, Folder
from feedline.data.cache.store import FILES, Store
from feedline.data.order import derive_seed
from feedline.data.order.inputs import parse_size
from feedline.data.rows import RowSeeds, SeededDataset, length_of, read_rows
from feedline.data.sharing.scratch import Scratch
from feedline.errors import ArgumentError, DataError, SharingError, is_out_of_room

_USUAL_BYTES = 4 << 30
_WATCHED_OBJECTS = 32
_MOST_CHECKS = 16
_CHECKED = "checked"
"""The name of the record which says that a static dataset's first rows were not random."""


def cached(
    dataset: Any,
    *,
    static: bool = False,
    limit: int | str | None = None,
    folder: str | os.PathLike[str] | None = None,
) -> "Cached":
    """Compute each row of a map-style dataset once in an epoch, for all processes of a machine.

    A `Loader` over the result gives the batches of `Loader(dataset, seed_rows=True)`, whatever the
    store holds. With `static`, a row is computed once for all epochs, under any reader. Rows beyond
    `limit`, such as "20GB", are computed and not kept. The store is freed when the result is closed
    or collected, or this process ends. A store in a `folder` is kept for later programs.

    >>> with cached([10, 20, 30], static=True) as data:
    ...     data[1], data[1], data.stats()["hits"]
    (20, 20, 1)
    """
    _check_dataset(dataset)
    if not isinstance(static, bool):
        raise ArgumentError(f"static must be True or False, not {static!r:.80}.")
    most = None if limit is None else parse_size("limit", limit)
    home = _temporary(most) if folder is None else _lasting(folder, dataset, static)
    return Cached(dataset, static, most, home)


class Cached(Dataset[Any], SeededDataset):
    """The result of `cached`. Attributes that it lacks are read from `dataset`, and set there."""

    dataset: Any
    _cache: "_RowCache"

    def __init__(
        self, dataset: Any, static: bool, limit: int | None, home: Scratch | Folder | None
    ) -> None:
        vars(self).update(dataset=dataset, _cache=_RowCache(dataset, static, limit, home))

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        is_column = isinstance(index, str) and hasattr(self.dataset, "column_names")
        if is_column or _name(index) is None:
            return self.dataset[index]
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        if self._cache.static:
            return self._cache.read(indices, None)
        self._cache.warn_unseeded()
        return read_rows(self.dataset, indices)

    def read_seeded(self, rows: Sequence[Any], seeds: RowSeeds) -> list[Any]:
        self._cache.move_to(seeds.position)
        return self._cache.read(rows, None if self._cache.static else seeds)

    def stats(self) -> dict[str, int]:
        """Return how many rows this machine has found and computed, and the store's size."""
        store = self._cache.store()
        hits, misses = store.counts() if store else (0, 0)
        return {"hits": hits, "misses": misses, "bytes": store.size() if store else 0}

    def close(self) -> None:
        """Stop caching, and free the store if this is the original and it has no `folder`."""
        self._cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def __wrapped__(self) -> Any:
        return self.dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("dataset", "_cache"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "dataset":
            vars(self).update(vars(Cached(value, *self._cache.settings())))
        else:
            setattr(self.dataset, name, value)

    def __copy__(self) -> "Cached":
        return Cached(copy.copy(self.dataset), *self._cache.settings())

    def __reduce__(self) -> tuple[Any, ...]:
        return Cached, (self.dataset, *self._cache.settings())

    def __repr__(self) -> str:
        return f"cached({type(self.dataset).__name__}, static={self._cache.static})"


class _RowCache:
    """One copy's view of the store: its keys, and how it computes the rows that are missing."""

    def __init__(
        self, dataset: Any, static: bool, limit: int | None, home: Scratch | Folder | None
    ) -> None:
        self.static = static
        self._dataset, self._limit, self._home = dataset, limit, home
        self._store: Store | None = None
        self._keys: _Keys | None = None
        self._position = (-1, -1)
        self._classes: records.Classes = {}
        self._has_warned = False
        self._spare_rows: Iterator[int] = iter(())
        self._checks_left = self._computed = 0

    def settings(self) -> tuple[bool, int | None, Scratch | Folder | None]:
        return self.static, self._limit, self._home

    def close(self) -> None:
        if isinstance(self._home, Scratch):
            self._home.close()
        self._home = self._store = None

    def store(self) -> Store | None:
        if self._home is not None and (self._store is None or self._store.pid != os.getpid()):
            try:
                index, rows = self._home.paths()
                self._store = Store(index, rows, self._limit)
            except (SharingError, OSError) as error:
                self._home = self._store = None
                _warn_uncached(error)
        return self._store

    def warn_unseeded(self) -> None:
        if may_seed() and not self._has_warned:  # A loader in a foreign thread has its own warning.
            self._has_warned = True
            warnings.warn(
                f"fl.cached({type(self._dataset).__name__}) is read without its rows' seeds, so "
                "they are not cached. Give it to fl.Loader, alone or in a Subset, ConcatDataset or "
                "Mix. If no row is random, pass static=True.",
                stacklevel=4,
            )

    def move_to(self, position: tuple[int, int]) -> None:
        """Drop the digest when a pass begins. In a loader's worker, only the position shows it."""
        if position[0] != self._position[0] or position < self._position or not position[1]:
            self._keys = None
        self._position = position

    def read(self, indices: Sequence[Any], seeds: RowSeeds | None) -> list[Any]:
        store, names = self.store(), [_name(index) for index in indices]
        if store is None or None in names:
            return list(read_rows(self._dataset, indices, seeds))
        keys, before = self._current_keys(store), self._computed
        values = [None] * len(indices) if seeds is None else seeds.values
        batch = _Lookup(list(map(keys.key, names, values)), indices, seeds, store, self)
        if store.is_full:  # Waiting for a row that will not be kept would only put readers in line.
            found = [batch.find(place) or batch.make([place])[0] for place in range(len(indices))]
        else:
            found = store.claims.obtain(batch, lambda: self._work_ahead(store, keys))
        samples = [self._decoded(batch, place, record) for place, record in enumerate(found)]
        store.count(len(indices) - len(batch.made), self._computed - before)
        if self._computed != before:
            keys.accept_changes()
        return samples

    def compute(self, batch: "_Lookup", places: list[int]) -> list[bytearray]:
        self._computed += len(places)
        batch.made.update(places)
        if batch.seeds is None:
            return [self._compute_static(batch.indices[place], batch.store) for place in places]
        rows = []
        for place in places:
            batch.seeds.apply(batch.seeds.values[place])
            rows.append((_row(self._dataset, batch.indices[place]), batch.indices[place]))
        return [records.encode(row, index, self._classes) for row, index in rows]

    def _compute_static(self, index: Any, store: Store) -> bytearray:
        def read() -> bytearray:
            return records.encode(_row(self._dataset, index), index, self._classes)

        # A hit draws nothing, so a miss must leave the generators as it found them.
        with watched_generators() as drew:
            record = read()
            if (self._checks_left or drew()) and read() != record:
                raise DataError(
                    f"Row {index!r} of the {type(self._dataset).__name__} differed when it was "
                    "read twice, so static=True would freeze its randomness. Leave static out, or "
                    "cache the fixed part, such as decoding, and augment in a dataset around that."
                )
        if self._checks_left:
            self._checks_left -= 1
            if not self._checks_left and self._keys:
                store.put(self._keys.key(_CHECKED), bytearray(1))
        return record

    def _decoded(self, batch: "_Lookup", place: int, record: bytearray) -> Any:
        try:
            return records.decode(record, self._classes)
        except records.UnknownClass:
            return records.decode(self.compute(batch, [place])[0], self._classes)

    def _current_keys(self, store: Store) -> "_Keys":
        keys = self._keys
        if keys is None or keys.has_changed():
            keys = self._keys = _Keys(self._dataset, self._home)
            if self.static:
                length = length_of(self._dataset) or 0
                self._spare_rows = _from_anywhere(length)
                # Only reading a row twice reveals a generator of the dataset's own.
                is_checked = store.get(keys.key(_CHECKED))
                self._checks_left = 0 if is_checked else min(max(length // 40, 2), _MOST_CHECKS)
        return keys

    def _work_ahead(self, store: Store, keys: "_Keys") -> bool:
        """Compute another static row while waiting, so that readers of single rows share work."""
        if store.is_full or (index := next(self._spare_rows, None)) is None:
            return False
        batch = _Lookup([keys.key(_name(index))], [index], None, store, self)
        with suppress(Exception):  # It is raised when a reader asks for that row.
            store.claims.attempt(batch, [0])
        return True


@dataclass(slots=True)
class _Lookup:
    """The rows of one call, as work that can be claimed. `made` are those computed here."""

    keys: Sequence[bytes]
    indices: Sequence[Any]
    seeds: RowSeeds | None
    store: Store
    cache: _RowCache
    made: set[int] = field(default_factory=set)

    def find(self, place: int) -> bytearray | None:
        return self.store.get(self.keys[place])

    def make(self, places: list[int]) -> list[bytearray]:
        computed = self.cache.compute(self, places)
        for place, record in zip(places, computed, strict=True):
            self.store.put(self.keys[place], record)
        return computed


class _Keys:
    """A dataset's digest, and a quick test of whether an attribute has been assigned since."""

    def __init__(self, dataset: Any, home: Scratch | Folder | None) -> None:
        identity = identify(dataset=dataset)
        digest = identity.digest_with(identity.mapped)
        self._prefix = home.key_prefix(digest) if isinstance(home, Folder) else digest
        self._namespaces: list[Iterable[Any]] = []
        for part in identity.objects:
            if isinstance(part, Cached):
                part._cache._keys = None  # It cannot tell for itself that a pass has begun.
            elif len(self._namespaces) < _WATCHED_OBJECTS and hasattr(part, "__dict__"):
                self._namespaces.append(vars(part).values())
        self.accept_changes()

    def key(self, name: str | None, seed: int | None = None) -> bytes:
        return xxh3_128_digest(f"{self._prefix} {name} {seed}".encode())

    def accept_changes(self) -> None:
        """Disregard what the dataset has changed in itself while it computed rows."""
        self._values = list(chain(*self._namespaces))

    def has_changed(self) -> bool:
        values = list(chain(*self._namespaces))
        return len(values) != len(self._values) or any(map(operator.is_not, values, self._values))


def _name(index: Any) -> str | None:
    """Write an index in a way that all processes agree on, or return None if there is none."""
    if type(index) is int:
        return str(index)
    if isinstance(index, str | bytes):
        return ascii(index)
    if isinstance(index, tuple):
        names = [_name(part) for part in index]
        return None if None in names else ascii(names)
    with suppress(TypeError):
        if not getattr(index, "ndim", 0):
            return str(operator.index(index))
    return None


def _row(dataset: Any, index: Any) -> Any:
    try:
        [row] = read_rows(dataset, [index])
    except Exception as error:
        error.add_note(f"This happened in row {index!r} of the {type(dataset).__name__}.")
        raise
    return row


def _from_anywhere(length: int) -> Iterator[int]:
    start = random.SystemRandom().randrange(length or 1)
    yield from chain(range(start, length), range(start))


def _check_dataset(dataset: Any) -> None:
    is_columns = isinstance(dataset, Mapping) and all(isinstance(key, str) for key in dataset)
    has_rows = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    if is_columns or not has_rows or isinstance(dataset, str | bytes | type):
        raise ArgumentError(
            "fl.cached takes a dataset whose __getitem__ computes a row from its index, but got "
            f"a {type(dataset).__name__}. Give that to fl.Loader as it is."
        )


def _temporary(limit: int | None) -> Scratch | None:
    try:
        return Scratch(FILES, _USUAL_BYTES if limit is None else limit)
    except (SharingError, OSError) as error:
        _warn_uncached(error)
        return None


def _lasting(path: str | os.PathLike[str], dataset: Any, static: bool) -> Folder | None:
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"folder must be a path, not {path!r:.80}.")
    length, identity = length_of(dataset), identify(dataset=dataset)
    # A mapped file that was copied or touched gives the rows new keys, and is no reason to refuse.
    digest, key_digest = identity.digest_with([]), identity.digest_with(identity.mapped)
    released = dataset_digest(dataset)
    probes = []
    for index in sorted({0, length // 2, length - 1}) if length else ():
        # A dataset may have keys that are no numbers.
        with suppress(KeyError), seeded_generators(derive_seed("probe", index)):
            probes.append(xxh3_64_hexdigest(records.encode(_row(dataset, index), index, {})))
    description = Description(static, length, digest, probes)
    folder = Folder(Path(path).expanduser().absolute(), description, released, key_digest)
    try:
        folder.paths()
    except OSError as error:
        if not is_out_of_room(error):
            raise ArgumentError(
                f"The cache folder {folder.path} cannot be used: {error.strerror}. "
                "Name a folder that you can write to."
            ) from error
        _warn_uncached(error)
        return None
    return folder


def _warn_uncached(error: Exception) -> None:
    warnings.warn(f"fl.cached has no store, so it computes every row. {error}", stacklevel=4)
