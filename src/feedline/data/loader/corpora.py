"""The fast path for Shards, Packs and their Mixes, and fetching their row groups ahead."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np

from feedline.data.corpus.base import Corpus
from feedline.data.corpus.itinerary import Forecast, Itinerary
from feedline.data.loader.builder import BatchBuilder
from feedline.data.loader.columnar import Gatherer, gatherer
from feedline.data.loader.datasets import DataSource
from feedline.data.loader.devices import BatchStream
from feedline.data.loader.failures import FailedBatch, attempt
from feedline.data.order.permutation import Rows
from feedline.data.order.steps import Position, Step
from feedline.data.order.streams import RowOrder, sequential, shuffled

_GROUP_BYTES = 1 << 22


@dataclass(frozen=True)
class Prefetch:
    """The `itineraries` of a loader's data. `places` turns a position into a place in each of them.

    A reader looks at most `stride` rows of the order ahead, so that ranks stay in one window.
    """

    itineraries: Sequence[Itinerary]
    places: Callable[[Position], Sequence[int]]
    stride: int
    repeat: bool

    def around(
        self, read: Callable[[Iterator[Step]], BatchStream], steps: Iterator[Step]
    ) -> BatchStream:
        """Yield `read(steps)`, and keep the caches told of the steps that it is at work on."""
        pending: deque[Step] = deque()
        ahead = False  # The first batch competes with no fetch but those of its own window.

        def announced() -> Iterator[Step]:
            for step in steps:
                pending.append(step)
                forecasts = self._forecasts(pending[0], step)
                for prefetcher, forecast in zip(prefetchers, forecasts, strict=True):
                    prefetcher.expect(forecast, ahead=ahead)
                yield step

        with ExitStack() as stack:
            prefetchers = [stack.enter_context(closing(i.prefetcher())) for i in self.itineraries]
            for item in read(announced()):
                yield item
                pending.popleft()
                ahead = True

    def _forecasts(self, first: Step, last: Step) -> Iterator[Forecast]:
        starts, stops = self.places(Position(first.epoch, first.place)), self.places(last.after())
        for itinerary, start, stop in zip(self.itineraries, starts, stops, strict=True):
            yield itinerary.forecast(start, stop, repeat=self.repeat)


def own_order(dataset: Any, size: int, seed: int | None) -> tuple[RowOrder, Itinerary | None]:
    """Return the order of `shuffle=True` for a `seed`, or else the stored order."""
    if isinstance(dataset, Corpus) and (itinerary := dataset._itinerary(seed)):
        return itinerary.order, itinerary
    return (sequential(size) if seed is None else shuffled(size, seed)), None


def prefetch_of(itinerary: Itinerary, repeat: bool) -> Prefetch:
    size = itinerary.order.size
    return Prefetch(
        [itinerary], lambda at: [at.epoch * size + at.offset], itinerary.window_rows // 4, repeat
    )


class CorpusGatherer:
    """It copies the rows of several batches, `most_rows` at most, out of a corpus into columns."""

    def __init__(
        self, source: DataSource, corpus: Corpus, builder: BatchBuilder, most_rows: int | None
    ) -> None:
        self._source, self._corpus, self._builder = source, corpus, builder
        self._most_rows = _GROUP_BYTES if most_rows is None else most_rows

    def read(self, rows: Rows) -> Any:
        return self._gatherer(rows)[0].read(np.arange(len(rows)))

    def feed(self, steps: Iterator[Step]) -> BatchStream:
        count = 1
        while group := list(islice(steps, count)):
            sizes = [len(step.rows) for step in group]
            try:
                taken, size = self._gatherer(np.concatenate([step.rows for step in group]))
            except Exception as error:
                # The error belongs to the first batch that needs what is at fault.
                for step in group:
                    yield step, attempt(self.read, step.rows) if group[1:] else FailedBatch(error)
                continue
            rows = [np.arange(*span) for span in pairwise(accumulate(sizes, initial=0))]
            yield from zip(group, taken.batches(rows), strict=True)
            fitting = min(_GROUP_BYTES * count // (size + 1), self._most_rows // max(sizes))
            count = max(1, min(4 * count, 1024, fitting))

    def _gatherer(self, rows: Rows) -> tuple[Gatherer, int]:
        """Return a gatherer over a copy of the rows, and their size."""
        selection = self._source.selection
        columns = self._corpus._take(rows if selection is None else selection[rows])
        source = replace(self._source, columns=columns, selection=None)
        return gatherer(source, self._builder), sum(column.nbytes for column in columns.values())


def any_gatherer(
    source: DataSource, builder: BatchBuilder, most_rows: int | None = None
) -> Gatherer | CorpusGatherer:
    if source.corpus is None:
        return gatherer(source, builder)
    return CorpusGatherer(source, source.corpus, builder, most_rows)
