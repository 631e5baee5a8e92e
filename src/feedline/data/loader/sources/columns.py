"""What tables and corpora have in common: whole batches are gathered from their columns."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from feedline.data.cache.dataset import Cached
from feedline.data.corpus.base import Corpus, steps_of
from feedline.data.loader.builder import BatchBuilder
from feedline.data.loader.devices import BatchStream
from feedline.data.loader.failures import attempt
from feedline.data.loader.layout import RankLayout
from feedline.data.loader.options import Options
from feedline.data.loader.sources.base import Reader, Source, builder_for, refuse_resident
from feedline.data.loader.sources.map_style import MapReader, MapSource
from feedline.data.order.permutation import Rows
from feedline.data.order.steps import Step
from feedline.data.rows import reads_like
from feedline.data.table import Table
from feedline.data.table.selection import as_rows, narrow

MostRows = Callable[[], int] | None


class Gathers(Protocol):
    """A gatherer makes a batch for one step, or for each step of a pass."""

    def batch(self, step: Step) -> Any: ...

    def feed(self, steps: Iterator[Step]) -> BatchStream: ...


class ColumnSource(MapSource):
    """The columns of `base`, which the dataset may wrap in any number of Subsets and caches.

    Row `i` of the dataset is row `selection[i]` of `base`, if there is a selection.
    """

    checks_rows = has_stored_rows = True

    def __init__(self, dataset: Any) -> None:
        self._contents = _contents(dataset)
        self.base, subsets = unwrap(dataset)
        if isinstance(self.base, Mapping):
            self.base = Table(self.base, copy=False)
        self.selection: Rows | None = None
        for subset in reversed(subsets):
            if isinstance(self.base, Table):
                self.base = self.base.select(subset.indices)
            else:
                rows = range(len(self.base)) if self.selection is None else self.selection
                self.selection = as_rows(narrow(rows, subset.indices))
        super().__init__(dataset, self.base if self.selection is None else subsets[0])
        self.size = len(self.base if self.selection is None else self.selection)

    @abstractmethod
    def gatherer(self, builder: BatchBuilder, most_rows: MostRows = None) -> Gathers:
        """Return a maker of batches, which reads at most `most_rows()` rows ahead of its batch."""

    def check(self, options: Options) -> None:
        if not isinstance(self.base, Table):
            refuse_resident(options, self.samples)
        if options.collate_fn is None:  # Making a gatherer checks dtypes and pad_values.
            self.gatherer(builder_for(options, options.seed))

    def unbatched(self) -> Source:
        return MapSource(self.dataset, self.samples)

    def is_stale(self) -> bool:
        (old, old_values), (new, new_values) = self._contents, _contents(self.dataset)
        return list(map(id, old)) != list(map(id, new)) or old_values != new_values

    def reader(self, options: Options, layout: RankLayout, device: torch.device) -> Reader:
        if options.collate_fn is not None:  # It takes single rows.
            return super().reader(options, layout, device)
        return ColumnReader(self, options, layout)


class ColumnReader(MapReader):
    """A reader that gathers batches.

    With `resident_on`, the source's columns are on that device, and so are the batches.
    """

    gathers = True

    def __init__(
        self,
        source: ColumnSource,
        options: Options,
        layout: RankLayout,
        resident_on: torch.device | None = None,
    ) -> None:
        super().__init__(source.samples, options, layout)
        self._kind, self._resident_on = type(source), resident_on
        self._gatherer = source.gatherer(self.builder, self._most_rows)
        self.runs_user_code = options.transform is not None
        self.stays_on_cpu = isinstance(source.base, Table | Corpus) and not self.runs_user_code

    def _batches(self, steps: Iterator[Step]) -> BatchStream:
        feed, builder, device = self._gatherer.feed(steps), self.builder, self._resident_on
        if builder.transform is None:
            return feed
        return ((step, attempt(builder.finish, batch, step, device)) for step, batch in feed)

    def _worker_task(self) -> Callable[[Step], Any]:
        return _Gather(self._kind, self._samples, self.builder)


class _Gather:
    """A worker's task. It pickles as its dataset, which for a saved Table is only a path."""

    def __init__(self, kind: type[ColumnSource], dataset: Any, builder: BatchBuilder) -> None:
        self._arguments, self._builder = (kind, dataset, builder), builder
        self._gatherer = kind(dataset).gatherer(builder)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Gather, self._arguments

    def __call__(self, step: Step) -> Any:
        return self._builder.finish(self._gatherer.batch(step), step)


def unwrap(dataset: Any) -> tuple[Any, list[Subset[Any]]]:
    """Return the innermost dataset, and the Subsets around it from the outside in.

    A cache is skipped, since columns have nothing to compute.
    """
    subsets = []
    while isinstance(dataset, Cached) or reads_like(dataset, Subset):
        subsets += [] if isinstance(dataset, Cached) else [dataset]
        dataset = dataset.dataset
    return dataset, subsets


def _contents(dataset: Any) -> tuple[list[Any], list[Any]]:
    """Return the objects that hold the columns, and copies of the names and indices into those."""
    base, subsets = unwrap(dataset)
    objects = [base, *(base.tensors if isinstance(base, TensorDataset) else ())]
    values: list[Any] = [_copied(subset.indices) for subset in subsets]
    values += [steps_of(base)]
    if isinstance(base, dict):
        objects, values = [*objects, *base.values()], [*values, list(base)]
    return objects, values


def _copied(indices: Any) -> Any:
    if isinstance(indices, np.ndarray | torch.Tensor):
        return np.asarray(indices).tobytes()
    return indices if isinstance(indices, range) else list(indices)
