"""The batches of a pass, from whatever kind of dataset, on their device."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import torch

from feedline.data.corpus.base import Corpus
from feedline.data.loader import devices, iterables
from feedline.data.loader.bookmarks import Bookmark
from feedline.data.loader.builder import BatchBuilder
from feedline.data.loader.columnar import gatherer
from feedline.data.loader.corpora import any_gatherer
from feedline.data.loader.datasets import DataSource, recognise
from feedline.data.loader.devices import BatchStream, resident_columns
from feedline.data.loader.failures import attempt
from feedline.data.loader.iterables import ReadEpoch, StreamBatcher, StreamDataset, StreamPool
from feedline.data.loader.options import Options
from feedline.data.loader.ordering import RankLayout
from feedline.data.loader.raydata import read_ray
from feedline.data.loader.workers import StepPool
from feedline.data.order import derive_seed
from feedline.data.order.steps import Position, Step
from feedline.data.table import Table
from feedline.errors import ArgumentError


def check_source(source: DataSource, options: Options) -> None:
    """Refuse the arguments that this kind of dataset cannot honour."""
    kind = type(source.samples).__name__
    is_ray = source.kind in ("ray dataset", "ray shard")
    if options.resident and not isinstance(source.samples, Table):
        raise ArgumentError(
            f"resident=True needs a Table or a dict of arrays, not a {kind}. "
            "Make one with Table.from_dataset."
        )
    if options.pad_values is not None and source.columns is None and not is_ray:
        raise ArgumentError(
            f"pad_values={options.pad_values!r} is for ragged columns, which a {kind} does not "
            "have. Pad in a collate_fn, or make a Table with Table.from_dataset."
        )
    if is_ray and options.workers.num_workers:
        raise ArgumentError(
            f"num_workers={options.workers.num_workers} cannot read a Ray {kind}, which Ray's own "
            "workers prepare. Leave it out."
        )
    if source.columns is not None and options.collate_fn is None:
        gatherer(source, _builder(options, options.seed))


class BatchReader:
    """A reader serves one rank and one device, and keeps persistent workers between passes."""

    def __init__(
        self, source: DataSource, options: Options, layout: RankLayout, device: torch.device
    ) -> None:
        devices.check_present(device)
        self.layout, self.device = layout, device
        self._source, self._options = source, options
        self._builder = _builder(options, layout.key)
        self._resident_on = device if options.resident and device.type != "cpu" else None
        if self._resident_on is not None:
            source = replace(
                source, columns=resident_columns(source.samples, device), selection=None
            )
        self._gatherer, prefetch = None, layout.prefetch
        if source.columns is not None and options.collate_fn is None:
            most_rows = prefetch.stride // layout.share.world_size if prefetch else None
            self._gatherer = any_gatherer(source, self._builder, most_rows)
        self._pins = bool(options.pin_memory) and devices.can_pin()
        self._pool: StepPool | None = None
        self._read: ReadEpoch | None = None

    def feed(self, start: Position, bookmark: Bookmark | None) -> BatchStream:
        """Return the batches of one pass from `start`."""
        options = self._options
        if self._source.kind != "map":
            self._read = self._read or self._stream()
            even = self.layout.share.even
            return self._placed(
                iterables.numbered(self._read, start, bookmark, repeat=options.repeat, even=even)
            )
        if options.workers.num_workers and self._pool is None:
            self._pool = self._new_pool()
        read, steps = partial(self._batches, pool=self._pool), self.layout.steps(start)
        prefetch = self.layout.prefetch
        return self._placed(read(steps) if prefetch is None else prefetch.around(read, steps))

    def peek(self, start: Position, skip: int) -> BatchStream:
        """Read one batch of a map-style dataset, without using the workers of a running pass."""
        pool = self._new_pool() if self._options.workers.num_workers else None
        return self._placed(self._batches(islice(self.layout.steps(start), skip, skip + 1), pool))

    def _batches(self, steps: Iterator[Step], pool: StepPool | None) -> BatchStream:
        builder, samples = self._builder, self._source.samples
        if pool is not None:
            return pool.feed(steps)
        if self._gatherer is None:
            return ((step, attempt(builder.load, samples, step)) for step in steps)
        feed = self._gatherer.feed(steps)
        if builder.transform is None:
            return feed
        device = self._resident_on
        return ((step, attempt(builder.finish, batch, step, device)) for step, batch in feed)

    def _new_pool(self) -> StepPool:
        samples, builder = self._source.samples, self._builder
        load: Any = partial(builder.load, samples)
        if self._gatherer is not None:
            load = _ColumnLoad(samples, builder)
        return StepPool(self._options.workers, load, samples, self._worker_seed(), self._pins)

    def _stream(self) -> ReadEpoch:
        options, samples, builder = self._options, self._source.samples, self._builder
        size, share = self.layout.batch_size or 1, self.layout.share
        batcher = StreamBatcher(size, options.drop_last, options.fills, share)
        if self._source.kind != "iterable":
            return partial(read_ray, samples, batcher, builder)
        if options.workers.num_workers:
            stream = StreamDataset(samples, batcher, builder)
            return StreamPool(options.workers, stream, self._worker_seed(), self._pins)
        return partial(iterables.read_samples, samples, batcher, builder)

    def _worker_seed(self) -> int:
        return derive_seed(self.layout.key, "workers", self.layout.share.rank)

    def _placed(self, feed: BatchStream) -> BatchStream:
        options, source = self._options, self._source
        if self.device.type != "cpu":
            return devices.on_device(feed, self.device)
        if self._pins and not options.workers.num_workers:
            feed = ((step, devices.pin(batch)) for step, batch in feed)
        # The CPU by default leaves a batch wherever the user's code put it.
        if options.device is None:
            return feed
        is_there = isinstance(source.samples, Table | Corpus) and not (
            options.transform or options.collate_fn
        )
        return feed if is_there else devices.on_device(feed, self.device)


class _ColumnLoad:
    """A worker's gatherer. It pickles as its dataset, which for a saved Table is only a path."""

    def __init__(self, dataset: Any, builder: BatchBuilder) -> None:
        self._dataset, self._builder = dataset, builder
        self._gatherer = any_gatherer(recognise(dataset), builder)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ColumnLoad, (self._dataset, self._builder)

    def __call__(self, step: Step) -> Any:
        return self._builder.finish(self._gatherer.read(step.rows), step)


def _builder(options: Options, key: int) -> BatchBuilder:
    """Take only the options that shape a batch, since the others may not pickle."""
    return BatchBuilder(
        key=key,
        collate_fn=options.collate_fn,
        dtypes=options.dtypes,
        pad_values=options.pad_values,
        lengths=options.lengths,
        transform=options.transform,
        seed_rows=options.seed_rows,
        batched=options.batched,
    )
