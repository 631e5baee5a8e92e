"""Shards and Packs, whose rows are first copied out of their row groups into columns."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from feedline.data.corpus.base import Columns, Corpus, Types, is_corpus, no_rows
from feedline.data.corpus.irregular import is_regular
from feedline.data.loader.builder import BatchBuilder
from feedline.data.loader.columnar import gatherer
from feedline.data.loader.devices import BatchStream
from feedline.data.loader.failures import FailedBatch, attempt
from feedline.data.loader.sources.columns import ColumnSource, MostRows, unwrap
from feedline.data.order.steps import Step
from feedline.errors import ArgumentError

_GROUP_BYTES = 1 << 24
"""A shuffle takes rows from hundreds of blocks, and each block costs some time in each group."""


class CorpusSource(ColumnSource):
    @classmethod
    def accepts(cls, dataset: Any) -> bool:
        return is_corpus(unwrap(dataset)[0])

    def gatherer(self, builder: BatchBuilder, most_rows: MostRows = None) -> "CorpusGatherer":
        gatherer(no_rows(self.base.types), None, builder)  # It refuses options that fit no column.
        return CorpusGatherer(self._take, self.base.types, builder, most_rows)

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
        types: Types,
        builder: BatchBuilder,
        most_rows: MostRows,
    ) -> None:
        self._take, self._types, self._builder = take, types, builder
        self._most_rows = most_rows or (lambda: _GROUP_BYTES)

    def batch(self, step: Step) -> Any:
        return gatherer(self._take([step]), None, self._builder).read(np.arange(len(step.rows)))

    def feed(self, steps: Iterator[Step]) -> BatchStream:
        count = 1
        while group := list(islice(steps, count)):
            try:
                columns = self._take(group)
                taken = gatherer(columns, None, self._builder)
            except Exception as error:
                yield from self._singly(group) if group[1:] else [(group[0], FailedBatch(error))]
                continue
            if group[1:] and not is_regular(columns, self._types):
                yield from self._singly(group)
                count = 1
                continue
            sizes, size = [len(s.rows) for s in group], sum(c.nbytes for c in columns.values())
            rows = [np.arange(*span) for span in pairwise(accumulate(sizes, initial=0))]
            yield from zip(group, taken.batches(rows), strict=True)
            fitting = min(_GROUP_BYTES * count // (size + 1), self._most_rows() // max(sizes))
            count = max(1, min(4 * count, 1024, fitting))

    def _singly(self, steps: Sequence[Step]) -> BatchStream:
        """An error, or the form that an irregular row needs, belongs only to that row's batch."""
        return ((step, attempt(self.batch, step)) for step in steps)
