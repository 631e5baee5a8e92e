"""Datasets that give a row for an index. The kinds that have columns build on this one."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils.data import IterableDataset

from feedline.data.corpus.base import Corpus, own_order, steps_of
from feedline.data.corpus.read_plan import ReadPlan
from feedline.data.loader.devices import BatchStream
from feedline.data.loader.failures import attempt
from feedline.data.loader.layout import EpochPlan, Order, RankLayout
from feedline.data.loader.options import Options
from feedline.data.loader.planned import PlannedOrder
from feedline.data.loader.sampling import SamplerOrder
from feedline.data.loader.sources.base import Reader, Source, is_path_or_frame
from feedline.data.loader.workers import StepPool
from feedline.data.order import Blocks, Weighted
from feedline.data.order.batched import BatchOrder
from feedline.data.order.inputs import DatasetView
from feedline.data.order.plans import RowPlan
from feedline.data.order.steps import Position, Step
from feedline.data.order.streams import RowOrder
from feedline.data.rows import length_of
from feedline.data.table import Table
from feedline.errors import ArgumentError, suggest


class MapSource(Source):
    """A dataset that is read row by row. The rows come from `samples`, by default the dataset."""

    unsupported = ()
    checks_rows = False
    """Whether a sampler must give row numbers below `size`. Otherwise it may give any keys."""

    def __init__(self, dataset: Any, samples: Any = None) -> None:
        self.samples = dataset if samples is None else samples
        self.always_batched = isinstance(self.samples, Table | Corpus)
        self._steps = steps_of(self.samples)
        super().__init__(dataset, length_of(self.samples))

    @classmethod
    def accepts(cls, dataset: Any) -> bool:
        is_other = isinstance(dataset, IterableDataset) or is_path_or_frame(dataset)
        return hasattr(dataset, "__getitem__") and not is_other

    def is_stale(self) -> bool:
        return steps_of(self.samples) != self._steps

    def order(self, options: Options, state: Any) -> Order:
        if options.sampler is not None or options.batch_sampler is not None:
            return SamplerOrder(options, limit=self.size if self.checks_rows else None)
        if self.size is None:
            raise ArgumentError(
                f"The dataset, a {type(self.samples).__name__}, has no length. "
                "Give it a __len__, or pass a sampler that lists its keys."
            )
        data = DatasetView(self.size, self.values, self.lengths)
        given, seed = options.order, options.seed
        if given is None:
            own = own_order(self.samples, seed if options.shuffle else None)
            if isinstance(own, ReadPlan):
                return PlannedOrder(own, options, state)
            return IndexOrder(own, options)
        if isinstance(given, Weighted | Blocks):
            return IndexOrder(given._apply(data, seed), options)
        return IndexOrder(given._apply(data, seed, options.drop_last, options.repeat), options)

    def reader(self, options: Options, layout: RankLayout, device: torch.device) -> Reader:
        return MapReader(self.samples, options, layout, self.size or 0)

    def values(self, name: str) -> ArrayLike:
        """Return the column that an order such as `Weighted("weight")` names."""
        is_table = isinstance(self.samples, Table)
        # A Hugging Face dataset has `column_names`.
        names = self.samples.columns if is_table else getattr(self.samples, "column_names", ())
        if name not in names:
            raise ArgumentError(
                f"The order names the column {name!r}, but the {type(self.samples).__name__} has "
                f"none of that name. {suggest(name, names) or 'Pass the values themselves.'}"
            )
        values = self.samples[name][:]
        # As objects, one long string does not widen all the others.
        is_text = len(values) and isinstance(values[0], str | bytes)
        return np.array(values, object) if is_text else values if is_table else list(values)

    def lengths(self, name: str) -> ArrayLike:
        """Return the length of each row in a column, or its values if they are numbers."""
        values: Any = self.values(name)
        return list(map(len, values)) if len(values) and np.ndim(values[0]) else values


class IndexOrder(Order):
    """One of feedline's own orders, which are pure functions of the seed and the epoch."""

    def __init__(self, rows: RowOrder | BatchOrder, options: Options) -> None:
        super().__init__(rows.name, options)
        self._rows = rows
        self.needs_batch_size = isinstance(rows, BatchOrder)

    def plan(self, batch_size: int | None) -> EpochPlan:
        rows, options = self._rows, self.options
        if isinstance(rows, BatchOrder):
            return rows.plan(batch_size)
        return RowPlan(rows.chunks, rows.size, batch_size or 1, options.drop_last, options.repeat)


class MapReader(Reader):
    """A reader that loads the rows of each step, in this process or in workers."""

    def __init__(self, samples: Any, options: Options, layout: RankLayout, size: int = 0) -> None:
        super().__init__(options, layout)
        self._samples = samples
        self.builder = replace(self.builder, dataset_size=size)
        self._pool: StepPool | None = None

    def feed(self, start: Position, state: Any) -> BatchStream:
        self._pool = self._pool or self._new_pool()
        read = self._pool.feed if self._pool else self._batches
        steps, read_ahead = self._steps(start), self.layout.order.read_ahead
        if read_ahead is None:
            return read(steps)
        return read_ahead.around(read, steps, self.layout.share, self.options.group)

    def peek(self, start: Position, skip: int) -> BatchStream:
        steps, pool = islice(self._steps(start), skip, skip + 1), self._new_pool()
        return pool.feed(steps) if pool else self._batches(steps)

    @property
    def _most_rows(self) -> Callable[[], int] | None:
        """A function for the number of rows that may be read ahead of a batch."""
        ahead, ranks = self.layout.order.read_ahead, self.layout.share.world_size
        return None if ahead is None else lambda: ahead.stride() // ranks

    def _steps(self, start: Position) -> Iterator[Step]:
        return self.layout.steps(start)

    def _batches(self, steps: Iterator[Step]) -> BatchStream:
        builder, samples = self.builder, self._samples
        return ((step, attempt(builder.load, samples, step)) for step in steps)

    def _worker_task(self) -> Callable[[Step], Any]:
        return partial(self.builder.load, self._samples)

    def _new_pool(self) -> StepPool | None:
        if not (workers := self.options.workers).num_workers:
            return None
        return StepPool(workers, self._worker_task(), self._samples, self.worker_seed, self.pins)
