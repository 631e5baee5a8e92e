"""Shards: many files as one dataset, which fetches only the row groups that are read."""

import copy
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import numpy as np
from numpy.typing import DTypeLike

from feedline.data.corpus.base import Columns, Corpus, Part, Types, by_value
from feedline.data.corpus.irregular import merge_all
from feedline.data.corpus.read_plan import ReadPlan
from feedline.data.order.counted import Pieces
from feedline.data.order.inputs import parse_size, whole
from feedline.data.order.permutation import Rows
from feedline.data.table import Table
from feedline.errors import ArgumentError, DataError

if TYPE_CHECKING:
    from feedline.data.corpus.shards.mapped import MappedRows
    from feedline.data.corpus.shards.source import ShardSource

Location = str | os.PathLike[str]
Function = Callable[[Any], Any]


class Shards(Corpus):
    """Files of rows as one dataset, read in place. Its batches are a Table's.

    `location` is a file, a folder, a pattern or a list of those, as a path or an fsspec URL. Blocks
    of rows are decoded into a cache that a machine's processes share. `Loader(shuffle=True)` deals
    the blocks to `lanes`, each of which mixes a `window` of them at a time. `dtype` is that of
    token files without a header.

    `map`, `filter`, `split` and `tokenize` return new corpora, and run nothing yet.
    """

    def __init__(
        self,
        location: Location | Sequence[Location],
        *,
        columns: Sequence[str] | None = None,
        cache_limit: int | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        lanes: int | None = None,
        window: int | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if not all(map(find_spec, ("fsspec", "tenacity"))):
            raise DataError("fl.Shards needs an extra: pip install 'feedline[shards]'.")
        from feedline.data.corpus.shards.source import ShardFiles, ShardSource

        urls, wanted = _urls(location), _names(columns)
        limit = None if cache_limit is None else parse_size("cache_limit", cache_limit)
        lanes = None if lanes is None else whole("lanes", lanes, 1)
        window = None if window is None else whole("window", window, 1)
        if not isinstance(storage_options, Mapping | None):
            kind = type(storage_options).__name__
            raise ArgumentError(f"storage_options must be a dict, not a {kind}.")
        files = ShardFiles.find(urls, wanted, limit, storage_options or {}, _token_type(dtype))
        self._source = ShardSource(files, lanes, window)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_systems" in state:  # The releases pickled these themselves, and had one lane.
            from feedline.data.corpus.shards.source import ShardFiles, ShardSource

            names = "_systems", "_shards", "_wanted", "_limit", "_key", "_version", "_digest"
            files = ShardFiles(*map(state.pop, names))
            state["_source"] = ShardSource(files, None, state.pop("_window"))
        vars(self).update(state)

    @overload
    def map(self, function: Function, *, cache: Literal[False]) -> "MappedRows": ...

    @overload
    def map(
        self,
        function: Function,
        *,
        batched: bool = False,
        cache: Literal[True] = True,
        on_error: str = "raise",
    ) -> Self: ...

    def map(
        self,
        function: Function,
        *,
        batched: bool = False,
        cache: bool = True,
        on_error: str = "raise",
    ) -> "Self | MappedRows":
        """Replace each row, a dict, by what `function` returns for it.

        With `batched`, it takes and returns a dict of lists, of any length. Its output is cached,
        so it must be pure. With `cache=False` it runs for each row as that is loaded, under the
        row's seed, and comes last. `on_error="skip"` leaves out the rows for which it fails.
        """
        from feedline.data.corpus.shards.mapped import MappedRows
        from feedline.data.corpus.steps.functions import Map

        if cache:
            return self._over(self._source.then(Map(function, batched, on_error)))
        rows = MappedRows(self._source, ())
        return rows.map(function, batched=batched, cache=False, on_error=on_error)

    def filter(self, function: Function, *, batched: bool = False) -> Self:
        """Keep the rows for which `function` is true. With `batched`, it returns a list."""
        from feedline.data.corpus.steps.functions import Filter

        return self._over(self._source.then(Filter(function, batched)))

    def split(self, shares: Sequence[float], by: str | None = None, seed: int = 0) -> list[Self]:
        """Return disjoint parts in the ratio of `shares`, which together hold every row.

        With `by`, rows that have the same value in that column are in the same part.
        """
        from feedline.data.corpus.steps.split import split

        source = self._source
        return [
            self._over(source.then(step) if step else source.part(units, description))  # type: ignore[arg-type]
            for units, step, description in split(shares, by, seed, source.units, source.steps)
        ]

    def tokenize(self, tokenizer: Any, column: str = "text") -> Self:
        """Replace `column` by `input_ids`. The tokenizer is a hub name, a folder or an object.

        A text ends in the end-of-text token. A list of chat messages goes through the chat
        template, and also gives `labels`, which are -100 outside the assistant's turns.
        """
        from feedline.data.corpus.steps.tokenize import Tokenize

        if self._source.steps and isinstance(self._source.steps[-1], Tokenize):
            raise ArgumentError(
                "A second tokenize would overwrite the input_ids of the first. Join the two "
                "columns in a map before one tokenize, or rename input_ids in a map between them."
            )
        return self._over(self._source.then(Tokenize(tokenizer, column)))

    @property
    def skipped(self) -> int:
        """The number of rows that `on_error="skip"` has left out on this machine so far."""
        return sum(self._source.pipeline().skipped().values())

    @property
    def size(self) -> int | None:
        return self._source.size

    @property
    def types(self) -> Types:
        return self._source.pipeline().types

    def take(self, rows: Rows) -> Columns:
        blocks, within = self._source.locate(rows)
        wanted = by_value(blocks)
        read = self._source.pipeline().cache.read(list(wanted))
        return self._merged(read, [(within[places], places) for places in wanted.values()])

    def located(self, pieces: Pieces) -> Table:
        read = self._source.verified(self._source.pipeline(), pieces)
        wanted = [
            (pieces.starts[own], pieces.rows[own]) for own in by_value(pieces.blocks).values()
        ]
        return Table(self._merged(read, wanted), copy=False)

    def read_plan(self, seed: int | None) -> ReadPlan:
        return self._source.plan(self._source.pipeline(), seed)

    def refresh(self) -> tuple[str, ...]:
        return self._source.refresh()

    def _fingerprint(self) -> str:
        return self._source.fingerprint()

    def _identity(self) -> object:
        return self._source.identity()

    def _merged(self, blocks: Iterator[Columns], wanted: list[tuple[Rows, Rows]]) -> Columns:
        """Copy some rows of each block to their places."""
        parts = [Part(columns, *own) for own, columns in zip(wanted, blocks, strict=True)]
        return merge_all(parts, self.types)

    def _over(self, source: "ShardSource") -> Self:
        other = copy.copy(self)
        other._source = source
        return other


def _urls(location: Any) -> list[str]:
    given = [location] if isinstance(location, str | os.PathLike) else location
    given = sorted(given, key=str) if isinstance(given, Iterator) else given  # As from Path.glob.
    if not (isinstance(given, Sequence) and given) or not all(
        isinstance(each, str | os.PathLike) for each in given
    ):
        raise ArgumentError(
            f"location must be a path, a pattern, a URL or a list of those, but this "
            f"{type(location).__name__} is empty or holds something else."
        )
    # A worker may run in another directory.
    urls = [url for each in given for url in _expanded(os.fspath(each))]
    return [url if "://" in url else str(Path(url).expanduser().absolute()) for url in urls]


def _expanded(url: str) -> list[str]:
    """Expand the ranges by which WebDataset's shards are usually named.

    >>> _expanded("s3://b/{09..10}.tar")
    ['s3://b/09.tar', 's3://b/10.tar']
    """
    found = re.fullmatch(r"(.*)\{(\d+)\.\.(\d+)\}(.*)", url)
    if not found or int(found[2]) > int(found[3]) or os.path.exists(url):  # noqa: PTH110
        return [url]
    head, low, high, tail = found.groups()
    numbers = range(int(low), int(high) + 1)
    return [f"{start}{n:0{len(low)}}{tail}" for start in _expanded(head) for n in numbers]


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
