"""Datasets that can only be read from start to end. Offsets count the rows read."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info, graph_settings

from feedline.common import stages
from feedline.common.generators import seed_data_generators, seeded_generators
from feedline.data.loader import state
from feedline.data.loader.builder import BatchBuilder
from feedline.data.loader.continuing import PlaceWatch, lasting_iterator
from feedline.data.loader.devices import BatchStream
from feedline.data.loader.digests import rows_digest
from feedline.data.loader.failures import FailedBatch
from feedline.data.loader.layout import Order, RankLayout
from feedline.data.loader.nested import map_leaves
from feedline.data.loader.options import Options
from feedline.data.loader.position import SourceState, StatefulStep
from feedline.data.loader.replay import ReplayCheck, marks_of
from feedline.data.loader.seeds import is_from_release
from feedline.data.loader.sources.base import Reader, Source, is_path_or_frame
from feedline.data.loader.splitters import split_of, splits_itself
from feedline.data.loader.streams import Cursor, FirstState, Stream, StreamPosition, has_whole_state
from feedline.data.loader.workers import WorkerBatch, WorkerDataset, WorkerProcesses, Workers
from feedline.data.order import derive_seed
from feedline.data.order.counter import derive_seeds
from feedline.data.order.plans import RowPlan, nothing_to_repeat
from feedline.data.order.steps import Position, RankShare, Span
from feedline.data.order.streams import sequential
from feedline.data.rows import length_of
from feedline.errors import ArgumentError

Parts = list[tuple[StatefulStep, Any]]
"""This rank's part of one global batch: a step and a batch for each micro-batch."""

ReadEpoch = Callable[[int, int, StreamPosition | None], Iterator[Parts]]
"""A function that yields an epoch from an offset, with fillers. Its last batch may span epochs."""


class IterableSource(Source):
    unsupported = ()  # Its order refuses a sampler, and names the fix.

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset, length_of(dataset))
        self._first = FirstState(dataset)

    @classmethod
    def accepts(cls, dataset: Any) -> bool:
        is_plain = isinstance(dataset, Iterable) and not is_path_or_frame(dataset)
        return is_plain or isinstance(dataset, IterableDataset)

    def order(self, options: Options, state: Any) -> Order:
        return StreamOrder(self, options)

    def reader(self, options: Options, layout: RankLayout, device: torch.device) -> Reader:
        read = partial(read_samples, replay=layout.order.replay, first=self._first)
        return StreamReader(self.dataset, options, layout, read)

    def set_epoch(self, epoch: int) -> bool:
        # Its length may depend on the epoch, so it is told before the pass begins.
        if is_told := self.size is not None and hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        return is_told

    def rewind(self) -> bool:
        return self._first.restore()

    def dump_state(self, layout: RankLayout, at: Position, own: SourceState) -> dict[str, Any]:
        if own.reader is None:
            return {}
        cursors = [cursor and asdict(cursor) for cursor in own.reader.cursors]
        return {"dataset": {"shard": layout.shard, "turn": own.reader.turn, "cursors": cursors}}

    def load_state(self, layout: RankLayout, at: Position, saved: Mapping[str, Any]) -> SourceState:
        """Use the dataset's own state, unless it is that of another rank or of other workers."""
        if "dataset" not in saved:
            return SourceState()
        try:
            own = saved["dataset"]
            cursors = [c and Cursor(*(c[f.name] for f in fields(Cursor))) for c in own["cursors"]]
            numbers = [own["shard"], own["turn"], *(cursor.rows for cursor in cursors if cursor)]
            is_sound = len(cursors) == saved["readers"] and all(map(state.is_count, numbers))
        except (KeyError, TypeError):
            is_sound = False
        if not is_sound:
            raise state.damaged(f"its 'dataset' is {saved['dataset']!r:.200}")
        here = layout.shard, layout.shards, layout.order.readers
        if (own["shard"], saved["shards"], saved["readers"]) != here:
            return SourceState()
        return SourceState(reader=StreamPosition(tuple(cursors), own["turn"]))


class StreamOrder(Order):
    """The rows as the dataset yields them."""

    pure, indexed, read_once = False, False, True

    def __init__(self, source: Source, options: Options, sharded_by: str | None = None) -> None:
        options.refuse(
            ("shuffle", "order", "sampler", "batch_sampler"),
            f"needs a dataset with indices, but a {type(source.dataset).__name__} can only be read "
            "from start to end. Shuffle inside the dataset, or load it into a Table.",
        )
        super().__init__("iterable", options, sharded_by)
        self._source, self.readers = source, max(options.workers.num_workers, 1)
        self.needs_batch_size = self.readers > 1

    def is_sharded(self, rank: int, world_size: int) -> bool:
        if self.sharded or self.options.sharded is False or world_size == 1:
            return self.sharded
        return splits_itself(self._source.dataset, rank, world_size)

    @property
    def is_split_by_epoch(self) -> bool:
        dataset = self._source.dataset
        return split_of(dataset) is not None and hasattr(dataset, "set_epoch")

    def check_seek(self, position: Position) -> None:
        dataset = self._source.dataset
        if position.epoch and has_whole_state(dataset) and not hasattr(dataset, "set_epoch"):
            raise ArgumentError(
                f"Cannot seek to step {position.step}, since the stream has a state of its own, "
                f"which is not known for epoch {position.epoch}. Use load_state_dict, or give the "
                "stream a set_epoch method that decides its rows."
            )

    def plan(self, batch_size: int | None) -> RowPlan:
        size, options = self._source.size, self.options
        # A worker's last batch of an epoch is filled up, but leaves the next epoch whole.
        runs_on = options.fills and not options.workers.num_workers
        chunks, regular = sequential(size or 0).chunks, self.readers == 1
        return RowPlan(chunks, size, batch_size or 1, options.drop_last, runs_on, regular)

    def lasting_iterator(self) -> Iterator[Any] | None:
        # Each pass gives the workers new copies.
        return None if self.options.workers.num_workers else lasting_iterator(self._source.dataset)

    def told_the_epoch(self) -> list[Any]:
        return [self._source.dataset]


class StreamReader(Reader):
    """A reader that numbers the steps of each epoch, which workers or else `read` give."""

    def __init__(
        self,
        dataset: Any,
        options: Options,
        layout: RankLayout,
        read: Callable[..., Iterator[Parts]],
    ) -> None:
        super().__init__(options, layout)
        size, workers = layout.batch_size or 1, options.workers
        batcher = StreamBatcher(size, options.drop_last, options.fills, layout.share)
        self._read: ReadEpoch = partial(read, dataset, batcher, self.builder)
        is_stacked = options.batched and options.collate_fn is None
        self._may_share = not (is_stacked or workers.num_workers)
        self._dataset, self._keeps_place = dataset, False
        if workers.num_workers:
            stream = StreamDataset(dataset, batcher, self.builder)
            self._read = StreamPool(
                workers, stream, self.worker_seed, self.pins, layout.order.replay
            )

    def feed(self, start: Position, state: StreamPosition | None) -> BatchStream:
        """Yield one pass. It reads one batch ahead, to recognise an epoch's last.

        A stream that may keep its place is read on demand, since a `break` would lose that batch.
        """
        position, repeat, even = start, self.options.repeat, self.layout.share.even
        order = self.layout.order
        order.first_rows, watch = None, self._watch()
        while True:
            feed, state = self._read(position.epoch, position.offset, state), None
            ahead = next(feed, None)
            on_demand = watch is not None and (self._keeps_place or watch.may_keep_place())
            self._keeps_place |= on_demand
            if ahead is not None and self._may_share and not on_demand:
                ahead = next(feed := _unshared(ahead, feed))
            if ahead is None:
                if repeat and not position.offset:
                    raise nothing_to_repeat()
                position = Position(position.epoch + 1, 0, position.step)
            elif position is start:
                order.first_rows = ahead[0][0].first_rows
            while ahead is not None:
                parts, last = ahead, self._is_last(ahead[-1][0]) if on_demand else None
                if reads_ahead := last is None:
                    ahead = next(feed, None)
                    last = ahead is None or ahead[0][0].epoch > parts[0][0].after().epoch
                for step, batch in parts:
                    step.step, step.last = position.step, last
                    if even or step.weight:
                        yield step, batch
                position = step.after()
                ahead = ahead if reads_ahead else next(feed, None)
            if not repeat:
                return

    def _watch(self) -> PlaceWatch | None:
        """Return None if the pass has no end, reads copies, or must continue as a release would."""
        options = self.options
        if options.repeat or options.workers.num_workers or is_from_release(options):
            return None
        return PlaceWatch(self._dataset)

    def _is_last(self, step: StatefulStep) -> bool | None:
        """Tell whether the step ends its epoch, or return None if reading ahead loses no row."""
        size, length = self.layout.batch_size or 1, self.layout.plan.extent
        if step.end - step.place < size:
            return None
        if length is None or not 0 <= length - step.end < (size if self.options.drop_last else 1):
            return False
        # The dataset's own state must be past the rows that are dropped.
        return None if step.end < length and step.reader_state else True


def _unshared(first: Parts, feed: Iterator[Parts]) -> Iterator[Parts]:
    """Copy the batches if the user's code refills one buffer, which reading ahead would overwrite.

    The first two batches show whether it does.
    """
    copied, addresses = _copied(first)
    if (second := next(feed, None)) is None:
        yield first
    elif addresses.isdisjoint(_copied(second)[1]):
        yield from itertools.chain((first, second), feed)
    else:
        yield copied
        yield from (_copied(parts)[0] for parts in itertools.chain([second], feed))


def _copied(parts: Parts) -> tuple[Parts, set[int]]:
    """Return the parts with copies of their tensors and arrays, and the originals' addresses."""
    addresses: set[int] = set()

    def copy(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            addresses.add(leaf.ctypes.data)
            return leaf.copy()
        if type(leaf) is torch.Tensor and leaf.layout == torch.strided and not leaf.is_nested:
            addresses.add(leaf.data_ptr())
            return leaf.clone()
        return leaf

    with suppress(Exception):  # A container that cannot be rebuilt stays as it is.
        parts = [(step, map_leaves(batch, copy)) for step, batch in parts]
    return parts, addresses - {0}


@dataclass(frozen=True)
class StreamBatcher:
    """A batcher cuts a stream into global batches, and takes this rank's part of each.

    If it `fills`, the stream continues into the next epoch, and ends only at one without rows.
    """

    batch_size: int
    drop_last: bool
    fills: bool
    share: RankShare

    def steps(self, spans: Sequence[Span], *, short: bool = False) -> list[StatefulStep]:
        """Return the steps for the rows at `spans`, if they are enough or may be `short`."""
        count = sum(span.stop - span.start for span in spans)
        if count < (self.batch_size if (self.drop_last or self.fills) and not short else 1):
            return []
        pieces = [np.arange(span.start, span.stop, dtype=np.int64) for span in spans]
        rows = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        step = StatefulStep(spans[0].epoch, 0, rows, spans[0].start, spans[-1].stop)
        step.spans = tuple(spans) if len(spans) > 1 else ()
        return [step] if self.share.is_whole else self.share.split(step)


def read_samples(
    dataset: Any,
    batcher: StreamBatcher,
    builder: BatchBuilder,
    epoch: int,
    offset: int,
    resumed: StreamPosition | None,
    replay: ReplayCheck,
    first: FirstState | None = None,
    ends: list[StreamPosition | None] | None = None,
) -> Iterator[Parts]:
    """Batch an iterable of samples. Every rank reads them all, under the same seeds.

    With an empty list of `ends`, it reads beyond its epoch only to fill the last batch. The list
    then gets the stream's position at each end of an epoch that it passes.
    """
    size, stream, seed_at = batcher.batch_size, None, derive_seeds(builder.key, "stream")
    cursor = resumed.cursors[0] if resumed else None
    place = offset if cursor else 0
    held: list[Any] = []
    spans: list[Span] = []
    parts: Parts = []
    failed, is_compared = None, batcher.share.world_size > 1
    while True:
        # Rows are skipped in the pieces in which they were read, since each piece has a seed.
        skipping = place < offset
        count = ((offset - place) % size or size) if skipping else size - len(held)
        with seeded_generators(seed_at(epoch, place)):
            if stream is None:
                stream = Stream(dataset, epoch, cursor, first, midway=place > 0)
                samples = _seeded_rows(stream.samples, builder, epoch, place)
            pulled, failed = _pull(samples, count, failed)
            if not place and failed is None:
                replay.note(epoch, marks_of(pulled), resumes=skipping, kind="stream")
            ended, place = len(pulled) < count, place + len(pulled)
            if pulled and not skipping:
                held += pulled
                spans.append(Span(epoch, place - len(pulled), place))
            if steps := batcher.steps(spans, short=failed is not None):
                if is_compared:  # Before the build, since a collate_fn may change the rows.
                    steps[0].first_rows, is_compared = rows_digest(held), False
                parts = [(step, failed or _build(held, step, batcher, builder)) for step in steps]
            # Rows that are dropped at an epoch's end are behind its last batch too.
            if steps or (parts and ended and not batcher.fills):
                parts[-1][0].reader_state = stream.position(place, ended=ended)
        if failed is not None and skipping and ended:
            failed.reraise()  # It did not fail there before, or the position would not be past it.
        if steps:
            yield parts
            if ends:
                return
        if steps or place == offset:
            held, spans, failed = [], [], None
        if ended and cursor and not place:
            cursor = stream = None  # The state was that of an epoch's end, which is now passed.
        elif ended and batcher.fills and place and (held or ends is None):
            if ends is not None:
                ends.append(stream.position(place, ended=True))
            epoch, offset, place, cursor, stream = epoch + 1, 0, 0, None, None
        elif ended:
            return


def _seeded_rows(
    samples: Iterator[Any], builder: BatchBuilder, epoch: int, start: int
) -> Iterator[Any]:
    def read(place: int) -> Any:
        seed_data_generators(derive_seed(builder.key, "stream row", epoch, place))
        return next(samples)

    # Unlike a generator, a map continues after an error.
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


def _build(
    held: list[Any], step: StatefulStep, batcher: StreamBatcher, builder: BatchBuilder
) -> Any:
    if not batcher.share.is_whole:
        seed_data_generators(builder.batch_seed(step))
    try:
        return builder.build(held[step.skipped :][: len(step.rows)], step)
    except Exception as error:
        return FailedBatch(error)


class StreamPool:
    """Workers that each batch their own copy of an iterable dataset, and take turns."""

    def __init__(
        self, workers: Workers, stream: "StreamDataset", seed: int, pin: bool, replay: ReplayCheck
    ) -> None:
        self._stream, self._size, self._replay = stream, workers.num_workers, replay
        self._pool = WorkerProcesses(workers, stream, stream.dataset, seed, pin)

    def __call__(self, epoch: int, offset: int, resumed: StreamPosition | None) -> Iterator[Parts]:
        # A worker's copy is new at the start of an epoch, so its state does not carry over.
        resumed = resumed if offset else None
        cursors = list(resumed.cursors) if resumed else [None] * self._size
        # After a change of the batch size, the rows before the offset are no whole batches.
        is_cut = resumed is None and self._size == 1 and offset % self._stream.batcher.batch_size
        skipped = offset if is_cut else 0
        place, begins = offset if resumed else skipped, resumed is None
        self._stream.start[0], self._stream.start[1], self._stream.resumed = epoch, skipped, resumed
        for worker, parts in self._pool.one_pass(fresh=resumed is not None, epoch=epoch):
            for step, _ in parts:
                if step.marks and begins:
                    self._replay.note(epoch, step.marks, resumes=offset > 0, kind="stream")
                # Each worker has counted its own rows only.
                shift = place - step.place
                step.rows, step.place, step.end = step.rows + shift, place, step.end + shift
                if step.reader_state is not None:
                    cursors[worker] = step.reader_state.cursors[0]
                    step.reader_state = StreamPosition(tuple(cursors), (worker + 1) % self._size)
            if parts:
                place, begins = step.end, False
                if step.place >= offset:
                    yield parts


class StreamDataset(WorkerDataset, IterableDataset[Any]):
    """The batches that one worker makes from its copy of an iterable dataset."""

    def __init__(self, dataset: Any, batcher: StreamBatcher, builder: BatchBuilder) -> None:
        self.dataset, self.batcher, self._builder = dataset, batcher, builder
        # Shared memory, so that persistent workers see each pass's epoch and the rows to skip.
        self.start = torch.tensor([0, 0]).share_memory_()  # type: ignore[no-untyped-call]
        self.resumed: StreamPosition | None = None
        self._ends: list[StreamPosition | None] = []

    def __iter__(self) -> Iterator[WorkerBatch]:
        info: Any = get_worker_info()
        resumed, self.resumed = self.resumed, None
        if resumed is not None and info.id < resumed.turn:
            yield WorkerBatch((info.id, []))  # torch begins with worker 0, so this passes.
        stages.begin_work()
        for parts in self._read(info.id, resumed.cursors[info.id] if resumed else None):
            yield _pickled(info.id, parts)
            stages.begin_work()

    def _read(self, worker: int, cursor: Cursor | None) -> Iterator[Parts]:
        if cursor is not None and cursor.ended:
            return
        builder, (epoch, skipped) = self._builder, self.start.tolist()
        if isinstance(self.dataset, IterDataPipe):
            # The workers shard a pipe after it shuffles, so they must shuffle it alike.
            shared = torch.Generator().manual_seed(derive_seed(builder.key, "pipe", epoch))
            graph_settings.apply_random_seed(self.dataset, shared)
        if worker:
            builder = replace(builder, key=derive_seed(builder.key, "worker", worker))
        offset, own = (cursor.rows, StreamPosition((cursor,))) if cursor else (skipped, None)
        if self._ends:  # A persistent worker goes back over the rows that filled its last batch.
            own = self._ends[0]
        replay, self._ends = ReplayCheck(), []
        for parts in read_samples(
            self.dataset, self.batcher, builder, epoch, offset, own, replay, ends=self._ends
        ):
            if parts[0][0].place == skipped:
                parts[0][0].marks = replay.marks(epoch)
            # No position could say how far each worker has read into the next epoch to fill its
            # last batch, so that epoch starts afresh.
            for step, _ in parts:
                if step.spans:
                    step.end, step.spans = step.spans[0].stop, ()
                    step.reader_state = step.reader_state and StreamPosition(
                        (Cursor(step.end, True, None, None),)
                    )
            yield parts


def _pickled(worker: int, parts: Parts) -> WorkerBatch:
    parts = [(step, b.sent_from(worker) if isinstance(b, FailedBatch) else b) for step, b in parts]
    try:
        return WorkerBatch((worker, parts))
    except Exception as error:
        failed = FailedBatch.in_worker(worker, error)
        return WorkerBatch((worker, [(step, failed) for step, _ in parts]))
