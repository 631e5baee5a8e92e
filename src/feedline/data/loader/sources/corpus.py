"""Shards and Packs, whose rows are first copied out of their row groups into columns."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from feedline.data.corpus.base import Columns, Corpus, is_corpus, no_rows
from feedline.data.loader.builder import BatchBuilder
from feedline.data.loader.columnar import Gatherer, gatherer
from feedline.data.loader.devices import BatchStream
from feedline.data.loader.failures import FailedBatch, attempt
from feedline.data.loader.sources.columns import ColumnSource, unwrap
from feedline.data.order.steps import Step
from feedline.errors import ArgumentError

_GROUP_BYTES = 1 << 22


class CorpusSource(ColumnSource):
    @classmethod
    def accepts(cls, dataset: Any) -> bool:
        return is_corpus(unwrap(dataset)[0])

    def gatherer(self, builder: BatchBuilder, most_rows: int | None = None) -> "CorpusGatherer":
        gatherer(no_rows(self.base.types), None, builder)  # It refuses options that fit no column.
        return CorpusGatherer(self._take, builder, most_rows)

    def values(self, name: str) -> ArrayLike:
        raise ArgumentError(
            f"The order names the column {name!r}, but a {type(self.base).__name__} gives no "
            "whole column. Use shuffle=True, or pass the values themselves."
        )

    def _take(self, steps: Sequence[Step]) -> Columns:
        rows = np.concatenate([step.rows for step in steps])
        corpus: Corpus = self.base
        return corpus.take(rows if self.selection is None else self.selection[rows])


class CorpusGatherer:
    """A gatherer for which `take` first copies the rows of several steps, at most `most_rows`."""

    def __init__(
        self,
        take: Callable[[Sequence[Step]], Columns],
        builder: BatchBuilder,
        most_rows: int | None,
    ) -> None:
        self._take, self._builder = take, builder
        self._most_rows = _GROUP_BYTES if most_rows is None else most_rows

    def batch(self, step: Step) -> Any:
        return self._gatherer([step])[0].read(np.arange(len(step.rows)))

    def feed(self, steps: Iterator[Step]) -> BatchStream:
        count = 1
        while group := list(islice(steps, count)):
            sizes = [len(step.rows) for step in group]
            try:
                taken, size = self._gatherer(group)
            except Exception as error:
                # The error belongs to the first batch that needs what is at fault.
                for step in group:
                    yield step, attempt(self.batch, step) if group[1:] else FailedBatch(error)
                continue
            rows = [np.arange(*span) for span in pairwise(accumulate(sizes, initial=0))]
            yield from zip(group, taken.batches(rows), strict=True)
            fitting = min(_GROUP_BYTES * count // (size + 1), self._most_rows // max(sizes))
            count = max(1, min(4 * count, 1024, fitting))

    def _gatherer(self, steps: Sequence[Step]) -> tuple[Gatherer, int]:
        """Return a gatherer over a copy of the rows, and their size."""
        columns = self._take(steps)
        size = sum(column.nbytes for column in columns.values())
        return gatherer(columns, None, self._builder), size
