"""Datasets that can only be read from start to end. Offsets count the rows read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from feedline.loading.builder import BatchBuilder
from feedline.loading.devices import BatchStream
from feedline.loading.generators import seed_data_generators, seeded_generators
from feedline.loading.workers import PickledBatch, Workers, one_pass
from feedline.order import derive_seed
from feedline.order.plans import nothing_to_repeat
from feedline.order.steps import Position, RankShare, Span, Step

ReadEpoch = Callable[[int, int], BatchStream]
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

    def step(self, spans: Sequence[Span]) -> Step | None:
        """Return the step for the rows at `spans`, or None if they are too few."""
        count = sum(span.stop - span.start for span in spans)
        if count < (self.batch_size if self.drop_last or self.fills else 1):
            return None
        pieces = [np.arange(span.start, span.stop, dtype=np.int64) for span in spans]
        step = Step(spans[0].epoch, 0, np.concatenate(pieces), spans[0].start, spans[-1].stop)
        step.spans = tuple(spans) if len(spans) > 1 else ()
        return self.share.narrow(step)


def numbered(read: ReadEpoch, start: Position, *, repeat: bool, even: bool) -> BatchStream:
    """Number the steps of one pass. It reads a batch ahead, to recognise an epoch's last."""
    position = start
    while True:
        feed = read(position.epoch, position.offset)
        if (ahead := next(feed, None)) is None:
            if repeat and not position.offset:
                raise nothing_to_repeat()
            position = Position(position.epoch + 1, 0, position.step)
        while ahead is not None:
            (step, batch), ahead = ahead, next(feed, None)
            step.step = position.step
            step.last = ahead is None or ahead[0].epoch > step.after().epoch
            position = step.after()
            if even or step.weight:
                yield step, batch
        if not repeat:
            return


def read_samples(
    dataset: Any, batcher: StreamBatcher, builder: BatchBuilder, epoch: int, offset: int
) -> BatchStream:
    """Batch an iterable of samples. Every rank reads them all, under the same seeds."""
    size, samples, place = batcher.batch_size, None, 0
    held: list[Any] = []
    spans: list[Span] = []
    while True:
        # Rows are skipped in the pieces in which they were read, since each piece has a seed.
        count = ((offset - place) % size or size) if place < offset else size - len(held)
        with seeded_generators(derive_seed(builder.key, "stream", epoch, place)):
            if samples is None:
                samples = _begin(dataset, builder, epoch)
            pulled = list(islice(samples, count))
            if pulled and place >= offset:
                held += pulled
                spans.append(Span(epoch, place, place + len(pulled)))
            if (step := batcher.step(spans)) is not None:
                if batcher.share.world_size > 1:
                    seed_data_generators(builder.batch_seed(step))
                batch = builder.build(held[step.skipped :][: len(step.rows)], step)
        if step is not None:
            held, spans = [], []
            yield step, batch
        place += len(pulled)
        if len(pulled) < count:
            if not (batcher.fills and place):
                return
            epoch, offset, samples, place = epoch + 1, 0, None, 0


def _begin(dataset: Any, builder: BatchBuilder, epoch: int) -> Iterator[Any]:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    samples, place, end = iter(dataset), 0, object()
    if not builder.seed_rows:
        yield from samples
        return
    while True:
        seed_data_generators(derive_seed(builder.key, "stream row", epoch, place))
        if (sample := next(samples, end)) is end:
            return
        yield sample
        place += 1


class StreamPool:
    """Workers that each batch their own copy of an iterable dataset, and take turns."""

    def __init__(self, workers: Workers, stream: "StreamDataset", seed: int, pin: bool) -> None:
        self._stream = stream
        self._loader = workers.loader(stream, stream.dataset, seed, pin)

    def __call__(self, epoch: int, offset: int) -> BatchStream:
        self._stream.epoch[0] = epoch
        place = 0
        for step, batch in one_pass(self._loader):
            # Each worker has counted its own rows only.
            shift = place - step.place
            step.rows, step.place, step.end = step.rows + shift, place, step.end + shift
            place = step.end
            if step.place >= offset:
                yield step, batch


class StreamDataset(IterableDataset[Any]):
    """The batches that one worker makes from its copy of an iterable dataset."""

    def __init__(self, dataset: Any, batcher: StreamBatcher, builder: BatchBuilder) -> None:
        self.dataset, self._batcher, self._builder = dataset, batcher, builder
        # Shared memory, so that persistent workers see each new epoch.
        self.epoch = torch.tensor([0]).share_memory_()  # type: ignore[no-untyped-call]

    def __iter__(self) -> Iterator[PickledBatch]:
        builder, info = self._builder, get_worker_info()
        if info is not None and info.id:
            builder = replace(builder, key=derive_seed(builder.key, "worker", info.id))
        epoch = int(self.epoch)
        for step, batch in read_samples(self.dataset, self._batcher, builder, epoch, 0):
            if step.epoch > epoch:
                return
            # No position could say how far each worker has read into the next epoch to fill its
            # last batch, so that epoch starts afresh.
            if step.spans:
                step.end, step.spans = step.spans[0].stop, ()
            yield PickledBatch((step, batch))
