"""Shards: many files as one dataset, which fetches only the row groups that are read."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike
from xxhash import xxh3_64_hexdigest

from feedline.data.corpus.base import Columns, Corpus, Part, by_value, merge
from feedline.data.corpus.read_plan import ReadPlan
from feedline.data.order.inputs import parse_size, whole
from feedline.data.order.permutation import Rows
from feedline.data.order.windows import Windows
from feedline.data.table.columns import offsets_of
from feedline.errors import ArgumentError, DataError

if TYPE_CHECKING:
    from feedline.data.corpus.shards.groups import RowGroups

Location = str | os.PathLike[str]

_CACHE_VERSION = 2
"""It is part of every name in the cache, so a new format needs no reader for the old."""


class Shards(Corpus):
    """Parquet files or saved Tables as one dataset, read in place. Its batches are a Table's.

    `location` is a file, a folder, a pattern or a list of those, as a path or an fsspec URL. Row
    groups are decoded into a cache of at most `cache_limit`, which a machine's processes share.
    `Loader(shuffle=True)` shuffles the row groups, and the rows within each `window` of them.
    """

    def __init__(
        self,
        location: Location | Sequence[Location],
        *,
        columns: Sequence[str] | None = None,
        cache_limit: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        window: int = 8,
        dtype: DTypeLike | None = None,
    ) -> None:
        if not all(map(find_spec, ("fsspec", "tenacity"))):
            raise DataError("fl.Shards needs an extra: pip install 'feedline[shards]'.")
        from feedline.data.corpus.shards.files import FileSystems, in_parallel, masked
        from feedline.data.corpus.shards.formats import FORMATS, data_files

        urls = _urls(location)
        self._wanted, self._dtype = _names(columns), _token_type(dtype)
        self._limit = None if cache_limit is None else parse_size("cache_limit", cache_limit)
        self._window = whole("window", window, 1)
        if not isinstance(storage_options, Mapping | None):
            kind = type(storage_options).__name__
            raise ArgumentError(f"storage_options must be a dict, not a {kind}.")
        self._systems = FileSystems(storage_options or {})
        suffixes = tuple(suffix for each in FORMATS for suffix in each.suffixes)
        find = partial(self._systems.find, suffixes, data_files)
        self._shards = [shard for found in in_parallel(find, urls) for shard in found]
        self._key = _hash([_CACHE_VERSION, list(map(masked, urls)), self._wanted, self._dtype])
        # If a file has neither an age nor a tag, nothing that was cached earlier is trusted.
        self._version = _hash(
            [(repr(s), s.size, s.stamp or secrets.token_hex()) for s in self._shards]
        )
        self._digest: str | None = None
        catalog = self._groups.catalog
        self._types, self._length = catalog.types, int(catalog.starts[-1])
        self._digest = catalog.digest

    def __len__(self) -> int:
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_groups"}

    def _identity(self) -> str:
        return f"{self._length} rows in {len(self._shards)} shards, {self._digest}"

    @cached_property
    def _groups(self) -> "RowGroups":
        """This machine's cache. A copy from another machine lists the row groups again."""
        from feedline.data.corpus.shards.catalog import Catalog
        from feedline.data.corpus.shards.folder import CacheFolder, location
        from feedline.data.corpus.shards.groups import RowGroups

        folder = CacheFolder(location() / self._key, self._version, self._limit)
        catalog = Catalog(self._systems, self._shards, self._wanted, folder.index, self._dtype)
        if self._digest not in (None, catalog.digest):
            raise DataError(
                f"The shards that begin with {self._shards[0]} have changed since they were "
                "opened, or are other files on this machine. Open them again."
            )
        # A Pack's window reaches into as many groups again.
        return RowGroups(catalog, folder, capacity=2 * self._window + 2)

    def take(self, rows: Rows) -> Columns:
        groups, parts = self._groups, []
        starts = groups.catalog.starts
        wanted = by_value(starts.searchsorted(rows, "right") - 1)
        for (group, places), columns in zip(wanted.items(), groups.read(list(wanted)), strict=True):
            own = rows[places] - starts[group]
            if len(wanted) > groups.capacity:  # Each mapped group keeps a file open.
                columns, own = {n: c.take(own) for n, c in columns.items()}, np.arange(len(own))
            parts.append(Part(columns, own, places))
        return merge(parts, self._types)

    def read_plan(self, seed: int | None) -> ReadPlan:
        starts = self._groups.catalog.starts
        return self._read_plan_of(starts, np.ones(len(starts) - 1, np.int64), 1, seed)

    def _read_plan_of(self, starts: Rows, reach: Rows, run: int, seed: int | None) -> ReadPlan:
        """Order rows that are made from the row groups, as `ReadPlan` and `Windows` describe."""
        from feedline.data.corpus.shards.groups import GroupPrefetcher

        groups, window = self._groups, 1 if seed is None else self._window
        ends, firsts = offsets_of(groups.sizes), np.arange(len(reach))
        largest = np.sort(ends[firsts + reach] - ends[firsts])[-window:].sum()
        needed = int(min(largest, ends[-1])) + groups.folder.overhead()
        if self._limit is not None and self._limit < needed:
            raise ArgumentError(
                f"cache_limit is {self._limit:,} bytes, but one window of row groups takes up to "
                f"{needed:,} once it is decoded. Raise it, best to three times that, or choose "
                "fewer columns= or a smaller window=."
            )
        windows = Windows(starts, self._window, run, seed)
        return ReadPlan(windows, reach, self._window, partial(GroupPrefetcher, groups))

    def _items(self, column: str) -> Rows:
        """Return the number of values that each row group has in a column of lists."""
        from feedline.data.corpus.shards.formats.base import UNKNOWN

        groups, kind = self._groups, self._types[column]
        if kind.kind == "dense":
            return np.diff(groups.catalog.starts) * kind.shape[0]
        items = groups.catalog.items(column)
        if unknown := np.flatnonzero(items == UNKNOWN).tolist():

            def count() -> Iterator[dict[str, Any]]:
                read: Iterator[Any] = groups.read(unknown)
                yield {"items": [len(columns[column].flat) for columns in read]}

            items[unknown] = groups.folder.index(_hash(column), count)["items"]
        return items


def _urls(location: Any) -> list[str]:
    given = [location] if isinstance(location, str | os.PathLike) else location
    if not (isinstance(given, Sequence) and given) or not all(
        isinstance(each, str | os.PathLike) for each in given
    ):
        raise ArgumentError(
            f"location must be a path, a pattern, a URL or a list of those, but this "
            f"{type(location).__name__} is empty or holds something else."
        )
    # A worker may run in another directory.
    urls = [os.fspath(each) for each in given]
    return [url if "://" in url else str(Path(url).expanduser().absolute()) for url in urls]


def _names(columns: Any) -> list[str] | None:
    if columns is None:
        return None
    is_list = isinstance(columns, Sequence) and not isinstance(columns, str)
    if not (is_list and columns and all(isinstance(name, str) for name in columns)):
        raise ArgumentError(f"columns must be a list of names, not {columns!r:.80}.")
    return list(columns)


def _token_type(dtype: Any) -> str | None:
    if dtype is None:
        return None
    with suppress(TypeError):
        if (found := np.dtype(dtype)).kind in "iu":
            return str(found.name)
    raise ArgumentError(f"dtype must be a type of integers, such as 'uint16', not {dtype!r}.")


def _hash(value: Any) -> str:
    return xxh3_64_hexdigest(json.dumps(value).encode())
