"""The files and the steps behind a `Shards`, and this process's access to their blocks."""

import json
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self, cast

import numpy as np
from xxhash import xxh3_64_hexdigest

from feedline.data.corpus.base import joined
from feedline.data.corpus.read_plan import Measure, ReadPlan
from feedline.data.corpus.shards.catalog import Catalog
from feedline.data.corpus.shards.counting import Counts
from feedline.data.corpus.shards.files import FileSystems, Shard, in_parallel
from feedline.data.corpus.shards.folder import SHARED, CacheFolder
from feedline.data.corpus.shards.formats import FORMATS, data_files
from feedline.data.corpus.shards.formats.base import UNKNOWN
from feedline.data.corpus.shards.inputs import has_edited_input
from feedline.data.corpus.shards.pipeline import Output, Pipeline, is_counted, running_offsets
from feedline.data.corpus.shards.plans import PlanRequest
from feedline.data.corpus.steps.base import BlockStep
from feedline.data.corpus.steps.split import Units
from feedline.data.corpus.values import preload
from feedline.data.order.counted import Pieces
from feedline.data.order.counter import derive_seed
from feedline.data.order.permutation import Rows
from feedline.data.table import Table
from feedline.data.table.table import storage
from feedline.errors import DataError

_CACHE_VERSION = 3
"""It is part of every key in the cache, so a new format needs no reader for the old."""
_MANY_UNITS = 1 << 18


@dataclass(eq=False)
class ShardFiles:
    """The `wanted` columns of some shards. `key` names their location, and `version` their content.

    A pickled copy lists the units again on its own machine, and checks them by their `digest`.
    """

    systems: FileSystems
    shards: Sequence[Shard]
    wanted: Sequence[str] | None
    limit: int | None
    key: str
    version: str
    digest: str | None = None
    dtype: str | None = None

    @classmethod
    def find(
        cls,
        urls: list[str],
        wanted: Sequence[str] | None,
        limit: int | None,
        options: Mapping[str, Any],
        dtype: str | None,
    ) -> Self:
        systems = FileSystems(options)
        find = partial(
            systems.find, tuple(s for each in FORMATS for s in each.suffixes), data_files
        )
        shards = [shard for found in in_parallel(find, urls) for shard in found]
        key = _hash([_CACHE_VERSION, urls, wanted, dtype])
        # If a file has neither an age nor a tag, nothing that was cached earlier is trusted.
        version = _hash([(s.path, s.size, s.stamp or secrets.token_hex()) for s in shards])
        files = cls(systems, shards, wanted, limit, key, version, dtype=dtype)
        files.digest = files.catalog.digest
        return files

    def __getstate__(self) -> dict[str, Any]:
        return {name: v for name, v in vars(self).items() if name not in ("folder", "catalog")}

    @cached_property
    def folder(self) -> CacheFolder:
        return CacheFolder(SHARED if self.limit is None else self.key, self.limit)

    @cached_property
    def catalog(self) -> Catalog:
        catalog = Catalog(self.systems, self.shards, self.wanted, self.index, self.dtype)
        if self.digest not in (None, catalog.digest):
            raise DataError(
                f"The shards that begin with {self.shards[0]} have changed since they were "
                "opened, or are other files on this machine. Open them again."
            )
        return catalog

    def index(self, name: str, chunks: Any) -> Table:
        return self.folder.index(self.key, self.version, name, chunks)

    def shared(self, key: int, pieces: Callable[[], Iterable[Rows]]) -> Rows:
        """Join some pieces into an array. For many units, a machine's processes map one copy.

        `key` covers all that it depends on besides the files.
        """
        if len(self.catalog.rows) < _MANY_UNITS:
            return joined(pieces())
        table = self.index(f"{key:016x}", lambda: ({"values": piece} for piece in pieces()))
        column: Any = storage(table).columns["values"]
        return cast(Rows, column.values)


@dataclass(eq=False)
class ShardSource:
    """The `chosen` units of some files, or all, after some `steps`.

    `splits` describes how the units were chosen, and `choice` is a key for them. `lanes` and
    `window` are the user's arguments.
    """

    files: ShardFiles
    lanes: int | None
    window: int | None
    steps: tuple[BlockStep, ...] = ()
    chosen: Rows | None = None
    splits: tuple[str, ...] = ()
    choice: int = 0
    _pipelines: dict[Output, Pipeline] = field(default_factory=dict, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pipelines": {}}

    @property
    def units(self) -> int:
        return len(self.files.catalog.rows if self.chosen is None else self.chosen)

    @property
    def size(self) -> int | None:
        """The number of rows, if the files' metadata give it."""
        layout = self.pipeline().layout if self.is_counted else None
        return None if layout is None else int(layout.starts[-1])

    @property
    def is_counted(self) -> bool:
        return is_counted(self.files.catalog, self.steps)

    def then(self, step: BlockStep) -> Self:
        return replace(self, steps=(*self.steps, step))

    def part(self, units: Units, description: str) -> Self:
        def pieces() -> Iterable[Rows]:
            return units.pieces() if self.chosen is None else map(self.chosen.take, units.pieces())

        choice = derive_seed("units", self.choice, *units)
        chosen = self.files.shared(choice, pieces)
        return replace(self, chosen=chosen, splits=(*self.splits, description), choice=choice)

    def fingerprint(self) -> str:
        """Return the text by which a loader's state recognises the data, on any machine."""
        catalog = self.files.catalog
        rows = f"{catalog.starts[-1]} rows in " if catalog.is_counted else ""
        stored = f"{rows}{len(self.files.shards)} shards, {catalog.digest}"
        return ", ".join([stored, *self.splits, *(step.describe() for step in self.steps)])

    def identity(self) -> object:
        """Return what a sweep compares, which includes the code of the steps."""
        code = [step.stands_for() for step in self.steps]
        return (self.fingerprint(), code) if code else self.fingerprint()

    def refresh(self) -> tuple[str, ...]:
        """Return the steps' identities, and forget the pipelines that were made for others."""
        for step in filter(has_edited_input, self.steps):
            step.forget()
        now = tuple(step.identity() for step in self.steps)
        if any(each.identities != now for each in self._pipelines.values()):
            self._pipelines = {}
        return now

    def pipeline(self, names: Sequence[str] | None = None, *, is_arrow: bool = False) -> Pipeline:
        """Return the blocks as Arrow tables, or else as columns with at least these `names`."""
        files = self.files
        is_direct = files.catalog.is_counted and not self.steps
        output = Output(is_arrow, None if names is None else tuple(names))
        if output not in self._pipelines:
            if not is_direct or is_arrow:
                preload()
            key = derive_seed(files.key, files.version)
            self._pipelines[output] = Pipeline(
                files.catalog, files.folder, key, self.chosen, self.steps, output, self._shared
            )
        return self._pipelines[output]

    def locate(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return each row's block and its number there, if the counts are known."""
        layout = self.pipeline().layout
        assert layout is not None
        places = layout.starts.searchsorted(rows, "right") - 1
        return layout.named(places), rows - layout.starts[places]

    def verified(
        self, pipeline: Pipeline, pieces: Pieces, measure: Measure | None = None
    ) -> Iterator[Any]:
        """Yield the pieces' distinct blocks, in ascending order."""
        return Counts(pipeline, measure or Measure()).verified(pieces)

    def plan(self, pipeline: Pipeline, seed: int | None) -> ReadPlan:
        layout = pipeline.layout
        return self.packed_plan(pipeline, seed, Measure(), layout and layout.starts)

    def packed_plan(
        self, pipeline: Pipeline, seed: int | None, measure: Measure, bounds: Rows | None
    ) -> ReadPlan:
        settings = self.lanes, self.window, self.files.limit
        return PlanRequest(pipeline, measure, bounds, seed, *settings).plan()

    def token_bounds(self, column: str, gap: int) -> Rows:
        """Return where each block begins among the joined tokens, if there are no steps."""
        return self._shared(f"{column}, {gap}", lambda: running_offsets(self._tokens(column, gap)))

    def _shared(self, name: str, pieces: Callable[[], Iterable[Rows]]) -> Rows:
        """Share an array that follows from the files' metadata, and so from no step's code."""
        steps = (step.describe() for step in self.steps)
        return self.files.shared(derive_seed(name, self.choice, *steps), pieces)

    def _tokens(self, column: str, gap: int) -> Iterator[Rows]:
        catalog, pipeline = self.files.catalog, self.pipeline([column])
        kind = pipeline.types[column]
        for units in pipeline.units.stretches():
            rows = catalog.rows[units]
            items = rows * kind.shape[0] if kind.kind == "dense" else catalog.items(column, units)
            if len(unknown := np.flatnonzero(items == UNKNOWN)):  # The footers have no statistics.
                items[unknown] = Counts(pipeline, Measure(column)).of(units[unknown])
            yield items + gap * rows


def _hash(value: Any) -> str:
    return xxh3_64_hexdigest(json.dumps(value).encode())
