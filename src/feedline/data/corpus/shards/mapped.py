"""A corpus whose rows go through the user's functions each time they are loaded."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from feedline.common import stages
from feedline.data.corpus.base import PlannedRows, by_value
from feedline.data.corpus.read_plan import ReadPlan
from feedline.data.corpus.steps.base import ORIGIN
from feedline.data.corpus.steps.purity import is_transient
from feedline.data.order.counted import Pieces
from feedline.data.order.permutation import Rows
from feedline.data.rows import RowSeeds, SeededDataset, read_rows
from feedline.data.table.selection import as_rows, narrow
from feedline.errors import ArgumentError, DataError

if TYPE_CHECKING:
    from feedline.data.corpus.shards.pipeline import Pipeline
    from feedline.data.corpus.shards.source import ShardSource

Function = Callable[[Any], Any]


class MappedRows(PlannedRows, SeededDataset):
    """The result of `Shards.map(function, cache=False)`. Its samples are collated by the loader."""

    def __init__(self, source: "ShardSource", functions: tuple[Function, ...]) -> None:
        self._source, self._functions = source, functions
        self._samples = _Samples(functions)

    def map(
        self,
        function: Function,
        *,
        batched: bool = False,
        cache: bool = True,
        on_error: str = "raise",
    ) -> "MappedRows":
        """Add another function that runs for each row as it is loaded. It needs `cache=False`."""
        if cache:
            self._comes_last()
        if not callable(function):
            raise ArgumentError(f"map takes a function, not {function!r:.80}.")
        if batched:
            raise ArgumentError(
                "With cache=False, map runs for each row under that row's seed, so it cannot be "
                "batched. Pass a function of whole batches to the loader's transform=."
            )
        if on_error != "raise":
            raise ArgumentError(
                f"on_error={on_error!r} needs cache=True, since all ranks must know beforehand "
                "which rows are left out. Put a filter first that keeps the rows which decode."
            )
        return MappedRows(self._source, (*self._functions, function))

    def _comes_last(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ArgumentError(
            "map(..., cache=False) runs as the rows are loaded, so it comes last. Put filter, "
            "split, tokenize and cached maps before it."
        )

    filter = split = tokenize = _comes_last

    @property
    def size(self) -> int | None:
        return self._source.size

    def __getitem__(self, row: int) -> Any:
        return self.__getitems__([row])[0]

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        self.refresh()
        return self.read_seeded(rows, None)

    def __repr__(self) -> str:
        return f"MappedRows({self._fingerprint()})"

    def read_seeded(self, rows: Sequence[int], seeds: RowSeeds | None) -> list[Any]:
        blocks, within = self._source.locate(as_rows(narrow(range(len(self)), list(rows))))
        tables = self._pipeline.cache.read(list(by_value(blocks)))
        return _Located(self, blocks, within, tables).read_seeded(range(len(rows)), seeds)

    def read_plan(self, seed: int | None) -> ReadPlan:
        return self._source.plan(self._pipeline, seed)

    def located(self, pieces: Pieces) -> "_Located":
        order = pieces.rows.argsort()
        tables = self._source.verified(self._pipeline, pieces)
        return _Located(self, pieces.blocks[order], pieces.starts[order], tables)

    def refresh(self) -> tuple[str, ...]:
        return self._source.refresh()

    @property
    def _pipeline(self) -> "Pipeline":
        return self._source.pipeline(is_arrow=True)

    def _fingerprint(self) -> str:
        return f"{self._source.fingerprint()}, map(cache=False)"

    def _identity(self) -> object:
        return self._source.identity(), self._functions


class _Samples:
    """The functions as a dataset, whose key is a row's place. It owns their generators."""

    def __init__(self, functions: tuple[Function, ...]) -> None:
        self._functions = functions

    def __getitem__(self, place: tuple["_Located", int]) -> Any:
        located, row = place
        sample = located.stored(row)
        origin = sample.pop(ORIGIN)
        for function in self._functions:
            try:
                sample = function(sample)
                if sample is None:
                    raise TypeError("It returned None. To leave rows out, put a filter before it.")
            except Exception as error:
                if is_transient(error):
                    raise
                name = getattr(function, "__name__", type(function).__name__)
                raise DataError(
                    f"map({name}) failed at {located.where(row, origin)}, with "
                    f"{type(error).__name__}: {error}"
                ) from error
        return sample


class _Located(SeededDataset):
    """Row `i` is row `within[i]` of `blocks[i]`. `tables` has the distinct blocks, ascending."""

    def __init__(self, data: MappedRows, blocks: Rows, within: Rows, tables: Iterator[Any]) -> None:
        self._data, self._blocks, self._within = data, blocks.tolist(), within.tolist()
        self._tables = dict(zip(np.unique(blocks).tolist(), tables, strict=True))
        self._converted: dict[int, dict[str, Any]] = {}

    def __getitem__(self, row: int) -> Any:
        return self._data._samples[self, row]

    def read_seeded(self, rows: Sequence[int], seeds: RowSeeds | None) -> list[Any]:
        # Between the user's calls, which empty the CPU's caches, this takes several times as long.
        self._converted = self._convert(rows)
        with stages.stage(stages.UNCACHED):
            return list(read_rows(self._data._samples, [(self, row) for row in rows], seeds))

    def stored(self, row: int) -> dict[str, Any]:
        """Return a copy of the row, which the caller may change."""
        return self._converted.pop(row, None) or self._convert([row])[row]

    def _convert(self, rows: Sequence[int]) -> dict[int, dict[str, Any]]:
        tables = {block: self._tables[block] for block in map(self._blocks.__getitem__, rows)}
        columns = {b: list(zip(t.schema.names, t.columns, strict=True)) for b, t in tables.items()}
        places = ((row, columns[self._blocks[row]], self._within[row]) for row in rows)
        return {row: {name: c[at].as_py() for name, c in own} for row, own, at in places}

    def where(self, row: int, origin: int) -> str:
        return self._data._pipeline.units.where(self._blocks[row], origin)
