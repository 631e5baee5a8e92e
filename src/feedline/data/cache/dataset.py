"""A dataset whose rows are computed once for all the processes of a machine."""

import copy
import os
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self, cast

from torch.utils.data import Dataset, IterableDataset, get_worker_info

from feedline.common.generators import may_seed, watched_generators
from feedline.common.identity import digest_of
from feedline.common.own_generators import find_generators, reset
from feedline.common.reads import unrecorded
from feedline.data.cache import files, records
from feedline.data.cache.changes import Changes
from feedline.data.cache.entries import texts_in
from feedline.data.cache.folder import Folder, probe, probed_rows
from feedline.data.cache.keys import Keys, name_of
from feedline.data.cache.store import FILES, Store
from feedline.data.order.inputs import parse_size
from feedline.data.rows import RowSeeds, SeededDataset, length_of, read_row, read_rows
from feedline.data.sharing.scratch import Scratch
from feedline.errors import ArgumentError, DataError, SharingError, is_out_of_room

_USUAL_BYTES = 4 << 30
_MOST_CHECKS = 16
_ROWS_OF_A_LOOK = 64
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
    store holds: a row is computed again when its code, its data or its files change. With `static`,
    a row is computed once for all epochs, under any reader. Rows beyond `limit`, such as "20GB",
    are computed and not kept. The store is freed when the result is closed or collected, or this
    process ends. A store in a `folder` is kept for later programs.

    >>> with cached([10, 20, 30], static=True) as data:
    ...     data[1], data[1], data.stats()["hits"]
    (20, 20, 1)
    """
    _check_dataset(dataset)
    if not isinstance(static, bool):
        raise ArgumentError(f"static must be True or False, not {static!r:.80}.")
    most = None if limit is None else parse_size("limit", limit)
    home = _temporary(most) if folder is None else _lasting(folder, dataset, static)
    data = Cached(dataset, static, most, home)
    if isinstance(home, Folder):
        data._cache.check_rows(home)
    return data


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
        if is_column or name_of(index) is None:
            return self.dataset[index]
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[Any]) -> Any:
        if self._cache.static:
            return self._cache.read(indices, None, knows_passes=False)
        self._cache.note_unseeded(len(indices))
        return read_rows(self.dataset, indices)

    def read_seeded(self, rows: Sequence[Any], seeds: RowSeeds) -> list[Any]:
        self._cache.move_to(seeds.position)
        return self._cache.read(rows, None if self._cache.static else seeds, knows_passes=True)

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
        self._keys: Keys | None = None
        self._changes = Changes(dataset)
        self._position = (-1, -1)
        self._classes: records.Classes = {}
        self._spare_rows: Iterator[int] = iter(())
        self._length = self._checks_left = self._computed = self._unseeded = 0

    def settings(self) -> tuple[bool, int | None, Scratch | Folder | None]:
        return self.static, self._limit, self._home

    def close(self) -> None:
        if isinstance(self._home, Scratch):
            self._home.close()
        self._home = self._store = self._keys = None

    def store(self) -> Store | None:
        home = self._home
        if home is not None and (self._store is None or self._store.pid != os.getpid()):
            try:
                paths = home.paths(self._dataset, self.static) if isinstance(home, Folder) else None
                with unrecorded():
                    index, rows = paths or cast(Scratch, home).paths()
                    self._store = Store(index, rows, self._limit)
            except (SharingError, OSError) as error:
                self._home = self._store = None
                _warn_uncached(error)
        return self._store

    def check_rows(self, folder: Folder) -> None:
        """Give up a folder's rows if one of a few differs, although its key and its files do not.

        The data then comes from somewhere that feedline cannot see, such as a server.
        """
        if (store := self.store()) is None or not (indices := probed_rows(self._dataset)):
            return
        dataset, keys = self._dataset, self._current_keys(store, resets=True)

        def checksum(index: int) -> bytes:
            with reset(find_generators(dataset)):
                return str(probe(dataset, index)).encode().ljust(16)

        entries = {index: keys.entries(index) for index in indices}
        found = {n: keys.files.compute(partial(checksum, n), texts_in(entries[n])) for n in indices}
        keys.accept_changes()
        for index, (content, _) in found.items():
            stored = store.get(keys.key(f"probe {index}", entries[index]))
            if stored and keys.files.is_current(stored) and not stored.startswith(content):
                folder.renew(digest_of([folder.generation(), content]))
                self._keys = None
                keys = self._current_keys(store, resets=True)
                break
        for index, (content, trailer) in found.items():
            key = keys.key(f"probe {index}", entries[index])
            if store.get(key) != (record := bytearray(content + trailer)):
                store.put(key, record)
        self._keys = None

    def note_unseeded(self, count: int) -> None:
        """Warn once if more rows are read past the cache than a look, or one whole pass, takes."""
        if not may_seed():  # A loader in a foreign thread has its own warning.
            return
        most = max(length_of(self._dataset) or 0, _ROWS_OF_A_LOOK)
        if worker := get_worker_info():  # It may last for one pass only.
            most //= 2 * worker.num_workers
        before, self._unseeded = self._unseeded, self._unseeded + count
        if before <= most < self._unseeded:
            warnings.warn(
                f"fl.cached({type(self._dataset).__name__}) is read without its rows' seeds, so "
                "they are not cached. Give it to fl.Loader, alone or in a Subset, ConcatDataset or "
                "Mix. If no row is random, pass static=True.",
                stacklevel=4,
            )

    def move_to(self, position: tuple[int, int]) -> None:
        """Drop the keys when a pass begins. In a loader's worker, only the position shows it."""
        if position[0] != self._position[0] or position < self._position or not position[1]:
            self._keys = None
        self._position = position

    def read(
        self, indices: Sequence[Any], seeds: RowSeeds | None, *, knows_passes: bool
    ) -> list[Any]:
        store, names = self.store(), cast("list[str]", list(map(name_of, indices)))
        if store is None or None in names:
            return list(read_rows(self._dataset, indices, seeds))
        resets, before = seeds is None or seeds.own is not None, self._computed
        earlier, keys = self._keys, self._current_keys(store, resets=resets)
        if not knows_passes and keys.may_begin_pass(names, self._length):
            self._keys = None
            (keys := self._current_keys(store, resets=resets)).may_begin_pass(names, self._length)
        if seeds and seeds.own and keys is not earlier:
            seeds.own.update(self._dataset, keys.generators)
        try:
            batch = _Lookup(indices, names, seeds, store, keys, self)
        except (LookupError, TypeError):  # It is no index of the lists, as the dataset will say.
            return list(read_rows(self._dataset, indices, seeds))
        if store.is_full:  # Waiting for a row that will not be kept would only put readers in line.
            found = [batch.find(place) or batch.make([place])[0] for place in range(len(indices))]
        else:
            found = store.claims.obtain(batch, lambda: self._work_ahead(store, keys))
        keys.files.report(found)
        samples = [self._decoded(batch, place, record) for place, record in enumerate(found)]
        store.count(len(indices) - len(batch.made), self._computed - before)
        if self._computed != before:
            keys.accept_changes()
        return samples

    def compute(self, batch: "_Lookup", places: list[int]) -> list[bytearray]:
        self._computed += len(places)
        batch.made.update(places)
        rows = []
        for place in places:
            index, seed = batch.indices[place], batch.row_seeds[place]
            if seed is None:
                read = partial(self._read_static, index, batch)
            else:
                read = partial(read_row, self._dataset, index, batch.seeds, seed)
            rows.append((index, *batch.scope.files.compute(read, texts_in(batch.entries[place]))))
        found = []
        for index, row, trailer in rows:
            found.append(row if self.static else records.encode(row, index, self._classes))
            found[-1] += trailer
        return found

    def _read_static(self, index: Any, batch: "_Lookup") -> bytearray:
        def read() -> bytearray:
            return records.encode(read_row(self._dataset, index), index, self._classes)

        # A hit draws nothing, so a miss must leave the generators as it found them.
        with watched_generators() as drew, reset(batch.scope.generators) as drew_own:
            record = read()
            if (self._checks_left or drew() or drew_own()) and read() != record:
                raise DataError(
                    f"Row {index!r} of the {type(self._dataset).__name__} differed when it was "
                    "read twice, so static=True would freeze its randomness. Leave static out, or "
                    "cache the fixed part, such as decoding, and augment in a dataset around that."
                )
        if self._checks_left:
            self._checks_left -= 1
            if not self._checks_left:
                batch.store.put(batch.scope.key(_CHECKED), bytearray(1))
        return record

    def _decoded(self, batch: "_Lookup", place: int, record: bytearray) -> Any:
        try:
            return records.decode(record, self._classes)
        except records.UnknownClass:
            return records.decode(self.compute(batch, [place])[0], self._classes)

    def _current_keys(self, store: Store, *, resets: bool) -> Keys:
        keys = self._keys
        if keys is None or keys.resets != resets or keys.has_changed():
            folder = self._home if isinstance(self._home, Folder) else None
            keys = self._keys = Keys(self._dataset, store, folder, self._changes, resets=resets)
            for part in keys.parts:
                if isinstance(part, Cached):
                    part._cache._keys = None  # It cannot tell for itself that a pass has begun.
            if self.static:
                length = self._length = length_of(self._dataset) or 0
                self._spare_rows = _from_anywhere(length)
                # Only reading a row twice reveals a generator that is made for it.
                is_checked = store.get(keys.key(_CHECKED))
                self._checks_left = 0 if is_checked else min(max(length // 40, 2), _MOST_CHECKS)
        return keys

    def _work_ahead(self, store: Store, keys: Keys) -> bool:
        """Compute another static row while waiting, so that readers of single rows share work."""
        if store.is_full or (index := next(self._spare_rows, None)) is None:
            return False
        with suppress(Exception):  # It is raised when a reader asks for that row.
            store.claims.attempt(_Lookup([index], [str(index)], None, store, keys, self), [0])
        return True


@dataclass
class _Lookup:
    """The rows of one call, as work that can be claimed. `made` are those computed here."""

    indices: Sequence[Any]
    names: list[str]
    seeds: RowSeeds | None
    store: Store
    scope: Keys
    cache: _RowCache
    made: set[int] = field(default_factory=set)

    def __post_init__(self) -> None:
        seeds = self.seeds
        self.row_seeds: Sequence[int | None] = seeds.values if seeds else [None] * len(self.names)
        self.entries = list(map(self.scope.entries, self.indices))
        self.keys: Sequence[bytes] = list(
            map(self.scope.key, self.names, self.entries, self.row_seeds)
        )

    def find(self, place: int) -> bytearray | None:
        if (record := self.store.get(self.keys[place])) is not None:
            return record if self.scope.files.is_current(record) else None
        key = self.scope.released_key(self.names[place], self.row_seeds[place])
        record = self.store.get(key) if key else None
        return record and files.without_files(record)

    def make(self, places: list[int]) -> list[bytearray]:
        computed = self.cache.compute(self, places)
        for place, record in zip(places, computed, strict=True):
            self.store.put(self.keys[place], record)
        return computed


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
    folder = Folder(Path(path).expanduser().absolute())
    try:
        folder.paths(dataset, static)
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
