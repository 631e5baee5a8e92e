"""Corpora whose rows have no index, because their counts are found while they are read.

A step's rows are then places in an epoch. The loader's process finds the pieces of blocks at those
places, and they make a small dataset that is read like any other, here or in a worker.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from feedline.data.corpus.base import (
    Columns,
    PlannedRows,
    Types,
    is_corpus,
    is_uncounted,
    no_rows,
    steps_of,
)
from feedline.data.corpus.mix import Mix
from feedline.data.loader.builder import BatchBuilder
from feedline.data.loader.columnar import gatherer
from feedline.data.loader.devices import BatchStream
from feedline.data.loader.failures import attempt
from feedline.data.loader.layout import Order, RankLayout
from feedline.data.loader.options import Options
from feedline.data.loader.planned import PlannedOrder
from feedline.data.loader.sources.base import Reader, Source, builder_for, refuse_resident
from feedline.data.loader.sources.corpus import CorpusGatherer
from feedline.data.loader.sources.map_style import MapReader
from feedline.data.order.counted import Pieces
from feedline.data.order.permutation import Rows
from feedline.data.order.steps import LanedStep, Position, Step
from feedline.data.rows import RowSeeds, SeededDataset, read_rows
from feedline.data.table.table import storage

_LARGEST_BATCH = 1 << 32


class Request(NamedTuple):
    """Row `i` is row `rows[i]` of the source `sources[i]`, or of its `pieces` if it has some."""

    sources: Rows
    rows: Rows
    pieces: dict[int, Pieces]


class RequestedRows:
    """The rows of some `corpora` without a length, which may be sources of a `mix`."""

    def __init__(self, corpora: Mapping[int, PlannedRows], mix: Mix | None = None) -> None:
        self._slots = {n: (_Slot if is_corpus(c) else _SeededSlot)(c) for n, c in corpora.items()}
        self._mix = mix
        self._dataset: Any
        self.types: Types | None
        """The types of the columns, unless some rows are made by the user's code."""
        if mix is None:
            self.types = corpora[0].types if is_corpus(corpora[0]) else None
            self._dataset, self._starts = self._slots[0], np.zeros(1, np.int64)
        else:
            self.types, self._dataset = mix._types, mix._by_row(self._slots)
            self._starts = self._dataset.starts

    def gather(self, request: Request) -> Columns:
        located = {n: self._slots[n].corpus.located(p) for n, p in request.pieces.items()}
        if self._mix is None:
            return storage(located[0]).columns
        joined = self._mix._by_column(located)
        return joined.take(joined.starts[request.sources] + request.rows)

    def load(self, builder: BatchBuilder, step: Any) -> Any:
        """Read a step row by row. The dataset stays the same object, as the builder expects."""
        request: Request = step.request
        try:
            for number, pieces in request.pieces.items():
                self._slots[number].rows = self._slots[number].corpus.located(pieces)
            return builder.load(self._dataset, step, self._starts[request.sources] + request.rows)
        finally:
            for number in request.pieces:
                self._slots[number].rows = ()


class _Slot:
    """A dataset that stands for a corpus, and has the `rows` that were last located in it."""

    def __init__(self, corpus: PlannedRows) -> None:
        self.corpus = corpus
        self.rows: Any = ()

    def __len__(self) -> int:
        return _LARGEST_BATCH

    def __getitem__(self, row: int) -> Any:
        return self.rows[row]

    def __getitems__(self, rows: Sequence[int]) -> list[Any]:
        return list(read_rows(self.rows, rows))


class _SeededSlot(_Slot, SeededDataset):
    def read_seeded(self, rows: Sequence[int], seeds: RowSeeds) -> list[Any]:
        return list(self.rows.read_seeded(rows, seeds))


class UncountedSource(Source):
    unsupported = ("sampler", "batch_sampler", "order")

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._steps = steps_of(dataset)
        if isinstance(dataset, Mix):
            sources = enumerate(dataset.sources.values())
            self._data = RequestedRows({n: s for n, s in sources if is_uncounted(s)}, dataset)
        else:
            self._data = RequestedRows({0: dataset})
        self.always_batched = self.has_stored_rows = self._data.types is not None

    @classmethod
    def accepts(cls, dataset: Any) -> bool:
        return is_uncounted(dataset)

    def check(self, options: Options) -> None:
        options.refuse(
            self.unsupported,
            "needs rows that have an index, and the number of this corpus's rows is unknown until "
            "it is read. Use shuffle=True.",
        )
        if options.collate_fn is None and (types := self._data.types) is not None:
            refuse_resident(options, self.dataset)
            gatherer(no_rows(types), None, builder_for(options, options.seed))
        else:
            super().check(options)

    def is_stale(self) -> bool:
        return steps_of(self.dataset) != self._steps

    def order(self, options: Options, state: Any) -> Order:
        plan = self.dataset.read_plan(options.seed if options.shuffle else None)
        return PlannedOrder(plan, options, state)

    def reader(self, options: Options, layout: RankLayout, device: torch.device) -> Reader:
        return _RequestReader(self.dataset, self._data, options, layout)


class _RequestReader(MapReader):
    def __init__(
        self, dataset: Any, data: RequestedRows, options: Options, layout: RankLayout
    ) -> None:
        super().__init__(dataset, options, layout)
        self._data, self._plans = data, layout.order.uncounted_plans()
        self.gathers = options.collate_fn is None and data.types is not None
        self.runs_user_code = not self.gathers or options.transform is not None
        self.stays_on_cpu = not self.runs_user_code

    def _steps(self, start: Position) -> Iterator[Step]:
        steps = super()._steps(start)
        if self.gathers and not self.options.workers.num_workers:
            return steps
        return map(self._with_request, steps)

    def _batches(self, steps: Iterator[Step]) -> BatchStream:
        if not self.gathers:
            return ((step, attempt(self._worker_task(), step)) for step in steps)
        builder, types = self.builder, self._data.types
        assert types is not None
        feed = CorpusGatherer(self._take, types, builder, self._most_rows).feed(steps)
        return ((step, attempt(builder.finish, batch, step)) for step, batch in feed)

    def _worker_task(self) -> Callable[[Step], Any]:
        return partial(_gather if self.gathers else RequestedRows.load, self._data, self.builder)

    def _take(self, steps: Sequence[Step]) -> Columns:
        return self._data.gather(self._request(steps))

    def _with_request(self, step: Step) -> Step:
        request = cast(LanedStep, step).request = self._request([step])
        for source, pieces in request.pieces.items() if self.options.workers.num_workers else ():
            self._plans[source].prepare(pieces)
        return step

    def _request(self, steps: Sequence[Any]) -> Request:
        sources, rows = self.layout.order.split(np.concatenate([step.rows for step in steps]))
        epochs = np.concatenate([step.epochs[step.skipped :][: len(step.rows)] for step in steps])
        plans, pieces = self._plans, {}
        for source in plans.keys() & np.unique(sources).tolist():
            own = np.flatnonzero(sources == source)
            pieces[source] = plans[source].pieces(epochs[own], rows[own])
            rows[own] = np.arange(len(own))
        return Request(sources, rows, pieces)


def _gather(data: RequestedRows, builder: BatchBuilder, step: Any) -> Any:
    batch = gatherer(data.gather(step.request), None, builder).read(np.arange(len(step.rows)))
    return builder.finish(batch, step)
