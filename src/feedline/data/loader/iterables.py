"""Datasets that can only be read from start to end. Offsets count the rows read."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info, graph_settings

from feedline.common.generators import (
    DrawWatch,
    note_draw,
    seed_data_generators,
    seeded_generators,
)
from feedline.data.loader.bookmarks import Bookmark, Cursor, Stream, StreamStep
from feedline.data.loader.builder import BatchBuilder
from feedline.data.loader.devices import BatchStream
from feedline.data.loader.failures import FailedBatch
from feedline.data.loader.workers import PickledBatch, WorkerProcesses, Workers
from feedline.data.order import derive_seed
from feedline.data.order.counter import derive_seeds
from feedline.data.order.plans import nothing_to_repeat
from feedline.data.order.steps import Position, RankShare, Span

Parts = list[tuple[StreamStep, Any]]
"""This rank's part of one global batch: a step and a batch for each micro-batch."""

ReadEpoch = Callable[[int, int, Bookmark | None], Iterator[Parts]]
"""A function that yields an epoch from an offset, with fillers. Its last batch may run on."""


@dataclass(frozen=True)
class StreamBatcher:
    """A batcher cuts a stream into global batches, and takes this rank's part of each.

    If it `fills`, the stream runs on into the next epoch, and ends only at one without rows.
    """

    batch_size: int
    drop_last: bool
    fills: bool
    share: RankShare

    def steps(self, spans: Sequence[Span], *, short: bool = False) -> list[StreamStep]:
        """Return the steps for the rows at `spans`, if they are enough or may be `short`."""
        count = sum(span.stop - span.start for span in spans)
        if count < (self.batch_size if (self.drop_last or self.fills) and not short else 1):
            return []
        pieces = [np.arange(span.start, span.stop, dtype=np.int64) for span in spans]
        rows = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        step = StreamStep(spans[0].epoch, 0, rows, spans[0].start, spans[-1].stop)
        step.spans = tuple(spans) if len(spans) > 1 else ()
        return [step] if self.share.is_whole else self.share.split(step)


def numbered(
    read: ReadEpoch, start: Position, bookmark: Bookmark | None, *, repeat: bool, even: bool
) -> BatchStream:
    """Number the steps of one pass. It reads a batch ahead, to recognise an epoch's last."""
    position = start
    while True:
        feed, bookmark = read(position.epoch, position.offset, bookmark), None
        if (ahead := next(feed, None)) is None:
            if repeat and not position.offset:
                raise nothing_to_repeat()
            position = Position(position.epoch + 1, 0, position.step)
        while ahead is not None:
            parts, ahead = ahead, next(feed, None)
            last = ahead is None or ahead[0][0].epoch > parts[0][0].after().epoch
            for step, batch in parts:
                step.step, step.last = position.step, last
                if even or step.weight:
                    yield step, batch
            position = step.after()
        if not repeat:
            return


def read_samples(
    dataset: Any,
    batcher: StreamBatcher,
    builder: BatchBuilder,
    epoch: int,
    offset: int,
    bookmark: Bookmark | None,
) -> Iterator[Parts]:
    """Batch an iterable of samples. Every rank reads them all, under the same seeds."""
    size, stream, seed_at = batcher.batch_size, None, derive_seeds(builder.key, "stream")
    cursor = bookmark.cursors[0] if bookmark else None
    place = offset if cursor else 0
    held: list[Any] = []
    spans: list[Span] = []
    parts: Parts = []
    failed = None
    while True:
        # Rows are skipped in the pieces in which they were read, since each piece has a seed.
        skipping = place < offset
        count = ((offset - place) % size or size) if skipping else size - len(held)
        with seeded_generators(seed_at(epoch, place)):
            if stream is None:
                stream = Stream(dataset, epoch, cursor, midway=place > 0)
                samples = _seeded_rows(stream.samples, builder, epoch, place)
            pulled, failed = _pull(samples, count, failed)
            ended, place = len(pulled) < count, place + len(pulled)
            if pulled and not skipping:
                held += pulled
                spans.append(Span(epoch, place - len(pulled), place))
            if steps := batcher.steps(spans, short=failed is not None):
                parts = [(step, failed or _build(held, step, batcher, builder)) for step in steps]
            # Rows that are dropped at an epoch's end are behind its last batch too.
            if steps or (parts and ended and not batcher.fills):
                parts[-1][0].bookmark = stream.bookmark(place, ended=ended)
        if failed is not None and skipping and ended:
            failed.reraise()  # It did not fail there before, or the position would not lie beyond.
        if steps:
            yield parts
        if steps or place == offset:
            held, spans, failed = [], [], None
        if ended and cursor and not place:
            cursor = stream = None  # The state was that of an epoch's end, which is now passed.
        elif ended and batcher.fills and place:
            epoch, offset, place, cursor, stream = epoch + 1, 0, 0, None, None
        elif ended:
            return


def _seeded_rows(
    samples: Iterator[Any], builder: BatchBuilder, epoch: int, start: int
) -> Iterator[Any]:
    def read(place: int) -> Any:
        seed_data_generators(derive_seed(builder.key, "stream row", epoch, place))
        return next(samples)

    # Unlike a generator, a map goes on after an error.
    return map(read, itertools.count(start)) if builder.seed_rows else samples


def _pull(
    samples: Iterator[Any], count: int, failed: FailedBatch | None
) -> tuple[list[Any], FailedBatch | None]:
    """Return up to `count` samples and the first failure, which takes the place of a row."""
    pulled: list[Any] = []
    while True:
        try:
            pulled.extend(itertools.islice(samples, count - len(pulled)))
        except Exception as error:
            pulled.append(None)
            failed = failed or FailedBatch(error)
        else:
            return pulled, failed


def _build(held: list[Any], step: StreamStep, batcher: StreamBatcher, builder: BatchBuilder) -> Any:
    if not batcher.share.is_whole:
        seed_data_generators(builder.batch_seed(step))
    try:
        return builder.build(held[step.skipped :][: len(step.rows)], step)
    except Exception as error:
        return FailedBatch(error)


class StreamPool:
    """Workers that each batch their own copy of an iterable dataset, and take turns."""

    def __init__(self, workers: Workers, stream: "StreamDataset", seed: int, pin: bool) -> None:
        self._stream, self._size = stream, workers.num_workers
        self._pool = WorkerProcesses(workers, stream, stream.dataset, seed, pin)

    def __call__(self, epoch: int, offset: int, bookmark: Bookmark | None) -> Iterator[Parts]:
        # A worker's copy is new at the start of an epoch, so no state leads from one to the next.
        bookmark = bookmark if offset else None
        cursors = list(bookmark.cursors) if bookmark else [None] * self._size
        place = offset if bookmark else 0
        self._stream.epoch[0], self._stream.bookmark = epoch, bookmark
        for worker, drew, parts in self._pool.one_pass(fresh=bookmark is not None):
            if drew:
                note_draw()
            for step, _ in parts:
                # Each worker has counted its own rows only.
                shift = place - step.place
                step.rows, step.place, step.end = step.rows + shift, place, step.end + shift
                if step.bookmark is not None:
                    cursors[worker] = step.bookmark.cursors[0]
                    step.bookmark = Bookmark(tuple(cursors), (worker + 1) % self._size)
            if parts:
                place = step.end
                if step.place >= offset:
                    yield parts


class StreamDataset(IterableDataset[Any]):
    """The batches that one worker makes from its copy of an iterable dataset."""

    def __init__(self, dataset: Any, batcher: StreamBatcher, builder: BatchBuilder) -> None:
        self.dataset, self._batcher, self._builder = dataset, batcher, builder
        # Shared memory, so that persistent workers see each new epoch.
        self.epoch = torch.tensor([0]).share_memory_()  # type: ignore[no-untyped-call]
        self.bookmark: Bookmark | None = None

    def __iter__(self) -> Iterator[PickledBatch]:
        info: Any = get_worker_info()
        bookmark, self.bookmark = self.bookmark, None
        if bookmark is not None and info.id < bookmark.turn:
            yield PickledBatch((info.id, False, []))  # torch begins with worker 0, so this passes.
        feed = self._read(info.id, bookmark.cursors[info.id] if bookmark else None)
        with DrawWatch() as watch:
            parts = next(feed, None)
        while parts is not None:
            yield _pickled(info.id, watch.drew, parts)
            parts = next(feed, None)

    def _read(self, worker: int, cursor: Cursor | None) -> Iterator[Parts]:
        if cursor is not None and cursor.ended:
            return
        builder, epoch = self._builder, int(self.epoch)
        if isinstance(self.dataset, IterDataPipe):
            # The workers shard a pipe after it shuffles, so they must shuffle it alike.
            shared = torch.Generator().manual_seed(derive_seed(builder.key, "pipe", epoch))
            graph_settings.apply_random_seed(self.dataset, shared)
        if worker:
            builder = replace(builder, key=derive_seed(builder.key, "worker", worker))
        offset, own = (cursor.rows, Bookmark((cursor,))) if cursor else (0, None)
        for parts in read_samples(self.dataset, self._batcher, builder, epoch, offset, own):
            if parts[0][0].epoch > epoch:
                return
            # No position could say how far each worker has read into the next epoch to fill its
            # last batch, so that epoch starts afresh.
            for step, _ in parts:
                if step.spans:
                    step.end, step.spans = step.spans[0].stop, ()
                    step.bookmark = step.bookmark and Bookmark(
                        (Cursor(step.end, True, None, None),)
                    )
            yield parts


def _pickled(worker: int, drew: bool, parts: Parts) -> PickledBatch:
    parts = [(step, b.sent_from(worker) if isinstance(b, FailedBatch) else b) for step, b in parts]
    try:
        return PickledBatch((worker, drew, parts))
    except Exception as error:
        failed = FailedBatch.in_worker(worker, error)
        return PickledBatch((worker, drew, [(step, failed) for step, _ in parts]))
