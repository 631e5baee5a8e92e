"""The Loader: a thin shell that holds a position in a pure order."""

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import chain, islice
from numbers import Integral
from types import GenericAlias
from typing import Any, Protocol

import torch

from feedline.data.corpus.base import Corpus
from feedline.data.loader import gathering, state
from feedline.data.loader.attributes import (
    SamplerView,
    attributes_of,
    batch_indices_for_lightning,
    with_attributes,
)
from feedline.data.loader.builder import Collate, Transform, parse_dtypes
from feedline.data.loader.counting import counted
from feedline.data.loader.datasets import Contents, length_of, recognise
from feedline.data.loader.devices import BatchStream, parse_device
from feedline.data.loader.failures import FailedBatch
from feedline.data.loader.options import Options, Order
from feedline.data.loader.ordering import RankLayout, choose_ordering, identify, lay_out
from feedline.data.loader.passes import LoaderIterator, Lookahead, Pass, visited
from feedline.data.loader.progress import Current, Progress
from feedline.data.loader.ranks import detect_device
from feedline.data.loader.reading import BatchReader, check_source
from feedline.data.loader.seeds import Default, choose_seed, default_streams, shared_seed
from feedline.data.loader.threads import HomeThread, thread_warning
from feedline.data.loader.workers import Workers
from feedline.data.order.inputs import whole
from feedline.data.order.plans import RowPlan
from feedline.data.order.steps import Position
from feedline.data.table import Table
from feedline.errors import ArgumentError, StateMismatch


class NoLength(ArgumentError, TypeError):
    """The loader has no length. Frameworks recognise that by the TypeError."""


class NoBatchYet(ArgumentError, AttributeError):
    """No batch was delivered yet. Tools that inspect a loader pass over an AttributeError."""


class Watcher(Protocol):
    """What a sweep's trial hears from a loader that it tracks."""

    def epoch_read(self) -> None: ...

    def current_read(self) -> None: ...

    def pass_ended(self) -> None: ...

    def before_batch(self, *, begins_pass: bool, endless: bool) -> None:
        """A global batch is about to be delivered, and the loader's state still points at it."""


class Loader:
    """Batches that are the same on any number of ranks, from a position that can be saved.

    `batch_size` counts one rank's rows, and `global_batch_size` those of all ranks. With both,
    each global batch comes as micro-batches. An epoch's order depends on `seed`, the epoch and the
    data alone, and each pass is the next epoch. The rank and the device are looked up on use.
    docs/loading/loader.md describes every argument.

    >>> loader = Loader({"x": [0, 1, 2, 3, 4]}, global_batch_size=4, rank=1, world_size=2)
    >>> [(batch["x"].tolist(), loader.current.weight) for batch in loader]
    [([2, 3], 1.0), ([4], 0.0)]
    """

    # As on a DataLoader, these can be read, and set between passes.
    collate_fn: Collate
    drop_last: bool
    pin_memory: bool
    pin_memory_device: str
    num_workers: int
    worker_init_fn: Callable[[int], None] | None
    timeout: float
    multiprocessing_context: Any
    prefetch_factor: int | None
    persistent_workers: bool

    generator: torch.Generator | None = None
    in_order = True

    def __class_getitem__(cls, item: Any) -> GenericAlias:
        return GenericAlias(cls, item)

    def __init__(
        self,
        dataset: Any,
        batch_size: int | Default | None = Default.OMITTED,
        shuffle: bool | None = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Collate | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        global_batch_size: int | None = None,
        count: Callable[[Any], Any] | None = None,
        seed: int | Default | None = Default.OMITTED,
        order: Order | None = None,
        repeat: bool = False,
        even: bool = True,
        transform: Transform | None = None,
        dtypes: Any = None,
        pad_values: float | Mapping[str, float] | None = None,
        lengths: bool = True,
        device: torch.device | str | int = "auto",
        resident: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        sharded: bool | None = None,
        seed_rows: bool = False,
        pin_memory_device: str = "",
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        in_order: bool = True,
    ) -> None:
        if not in_order:
            raise ArgumentError(
                "in_order=False would let the workers' speed decide the order. Leave it out, and "
                "raise prefetch_factor to ride out slow batches."
            )
        batching = (batch_size, global_batch_size, batch_sampler, order)
        batched = any(given is not None for given in batching) or isinstance(
            recognise(dataset).samples, Table | Corpus
        )
        # torch's default of 1 is what code passes on that does not know of the batch sampler.
        if isinstance(batch_size, Default) or (batch_sampler is not None and batch_size == 1):
            batch_size = None
        chosen, drawn = choose_seed(seed, generator, batch_sampler if sampler is None else sampler)
        workers = Workers(
            num_workers,
            worker_init_fn,
            timeout,
            multiprocessing_context,
            prefetch_factor,
            persistent_workers,
            pin_memory_device,
        )
        options = Options(
            batch_size=batch_size,
            global_batch_size=global_batch_size,
            shuffle=shuffle or False,
            seed=chosen,
            drop_last=drop_last,
            order=order,
            repeat=repeat,
            even=even,
            transform=transform,
            dtypes=parse_dtypes(dtypes),
            pad_values=pad_values,
            lengths=lengths,
            device=parse_device(device),
            resident=resident,
            rank=rank,
            world_size=world_size,
            group=group,
            sharded=sharded,
            seed_rows=seed_rows,
            sampler=sampler,
            batch_sampler=batch_sampler,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            workers=workers,
            count=count,
            batched=batched,
            seed_is_drawn=drawn,
            seed_is_shared=not drawn,
        )
        self.__setstate__((dataset, options, Progress(endless=options.repeat)))
        self.generator = generator
        self._home.claim()
        self._may_repeat = isinstance(seed, Default) and not drawn

    def __getstate__(self) -> tuple[Any, Options, Progress]:
        self._adopt_attributes()
        return self._dataset, self._options, self._progress

    def __setstate__(self, parts: tuple[Any, Options, Progress]) -> None:
        self._dataset, self._options, self._progress = parts
        self._examine()
        self._show_attributes()
        self._reader: BatchReader | None = None
        self._ahead: Lookahead | None = None
        self._pass: Pass | None = None  # The one that delivered last.
        self._newest: Pass | None = None  # The one that owns the position.
        self._watcher: Watcher | None = None
        self._home = HomeThread()
        self._may_repeat = self._warned_of_epoch = False

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        """The number of this rank's rows in a full batch, or None if no size decides that."""
        if self._options.batch_size is not None or not self._options.batched:
            return self._options.batch_size
        layout = self._layout()
        return layout.batch_size and layout.share.count(layout.batch_size)

    @property
    def sampler(self) -> SamplerView:
        return SamplerView(self.set_epoch, self._count_rows, self._rows, self._options.sampler)

    @property
    def batch_sampler(self) -> Any:
        """The one that was given. Without one, the loader forms its batches itself."""
        given = self._options.batch_sampler
        return batch_indices_for_lightning(self) if given is None else given

    @property
    def device(self) -> torch.device:
        """The device on which the batches arrive."""
        return self._options.device or detect_device()

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        self._layout()
        if self._watcher is not None:
            self._watcher.epoch_read()
        return self._progress.position.epoch

    @property
    def current(self) -> Current:
        """The batch last delivered."""
        if self._pass is None or (step := self._pass.delivered) is None:
            raise NoBatchYet("No batch has been delivered yet. Read current inside the loop.")
        if self._watcher is not None:
            self._watcher.current_read()
        weight = step.weight if self._pass.weight is None else self._pass.weight
        mixed, rows = self._ordering.mixed, step.real_rows
        sources, rows = (None, rows.copy()) if mixed is None else mixed.locate(rows)
        return Current(step.epoch, step.step, rows, weight, step.sync, sources)

    def __len__(self) -> int:
        """The number of batches that this rank gets in an epoch."""
        if self._options.repeat:
            raise NoLength("A loader with repeat=True never ends, so it has no length.")
        layout = self._announced_layout()
        if (length := layout.plan.length(layout.share)) is None:
            raise NoLength("The loader has no length: its dataset or sampler does not tell one.")
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        self._home.claim()
        return LoaderIterator.over(self._runs(), self.__len__)

    def _runs(self) -> Generator[Iterator[Any], None, None]:
        """Yield one pass as runs of batches, and between two of them a run that raises."""
        layout, progress = self._fresh_layout(), self._progress
        if layout.world_size > 1 and progress.skips and self._pass and self._pass.left_after_one:
            warnings.warn(
                f"A pass was left after one batch, so rank {layout.rank} goes on with the next "
                "epoch. If only some ranks did that, they are now out of step. "
                "To look at a batch, use loader.peek().",
                stacklevel=2,
            )
        this = Pass(layout, layout.numbered(progress.next_start()))
        if progress.nothing_left:
            progress.begin(this.start)
            return
        self._check_own_epoch(this.start.epoch)
        feed = self._open(this)
        while True:
            with closing(self._deliver(this, feed)) as run:
                yield run
            failed, this.failed = this.failed, None
            if failed is None:
                return
            yield map(FailedBatch.reraise, [failed])

    def _check_own_epoch(self, epoch: int) -> None:
        """Warn once if the sampler or stream was told another epoch than this pass will tell it."""
        read_ahead = self._options.repeat and (self._pass or self._ahead)
        if self._warned_of_epoch or self._progress.chosen is not None or read_ahead:
            return
        sampled, is_stream = self._ordering.sampled, self._source.kind == "iterable"
        for part in sampled.chain if sampled else [self._dataset] if is_stream else []:
            own = getattr(part, "epoch", None) if hasattr(part, "set_epoch") else None
            # The last pass has left a sampler one epoch behind. Workers tell only their copies.
            if isinstance(own, Integral) and (
                int(own) > epoch or (sampled and 0 < int(own) < epoch - 1)
            ):
                self._warned_of_epoch = True
                warnings.warn(
                    f"The {type(part).__name__} is set to epoch {own}, but the loader begins epoch "
                    f"{epoch} and sets it to that. Call loader.set_epoch({own}) instead.",
                    stacklevel=3,
                )
                return

    def _deliver(self, this: Pass, feed: BatchStream) -> Generator[Any, None, None]:
        progress = self._progress
        for step, batch in feed:
            if (
                type(batch) is FailedBatch
            ):  # It moves nothing, so even a first batch can be tried again.
                if step.sync and self._newest is this:
                    progress.within = 0
                this.failed = batch
                return
            if self._pass is not this:
                self._turn_to(this)
            if self._newest is this:
                if self._watcher is not None and not progress.within:
                    self._watcher.before_batch(
                        begins_pass=this.delivered is None, endless=self._options.repeat
                    )
                if step.sync:
                    progress.delivered, progress.within = step, 0
                else:
                    progress.within += 1
            this.delivered = step
            yield batch
        self._turn_to(this)
        this.ended = True
        if self._newest is this:
            progress.finish(this.start.epoch)
            if self._watcher is not None:
                self._watcher.pass_ended()

    def _turn_to(self, this: Pass) -> None:
        if this.delivered is None:
            self._progress.begin(this.start)
            self._newest = this
        self._pass = this

    def peek(self) -> Any:
        """Return the next batch without moving the position."""
        start, within = (
            self._fresh_layout().numbered(self._progress.position),
            self._progress.within,
        )
        if within and self._ordering.looks_ahead:
            raise ArgumentError(
                "Data that is read only once cannot be peeked at between the micro-batches of a "
                "global batch. Call peek() where current.sync is true."
            )
        for position in (start, Position(start.epoch + 1, 0, start.step)):
            if self._ordering.looks_ahead:
                found = next(self._guarded(iter(self._lookahead(position).show, None)), None)
            else:
                sampled = self._ordering.sampled
                with sampled.untouched() if sampled else nullcontext():
                    found = next(self._guarded(self._read().peek(position, within)), None)
            if found is not None:
                return found[1].reraise() if isinstance(found[1], FailedBatch) else found[1]
        raise ArgumentError("There is no batch to peek at: this rank's epochs are empty.")

    def seek(self, step: int) -> None:
        """Start the next pass at `step`, counted from the start of training."""
        step = whole("step", step, 0)
        if (change := self._progress.weight_change) is not None:
            raise ArgumentError(
                f"Cannot seek to step {step}: the Mix's weights changed at row {change.place}, so "
                "a step's number no longer tells its rows. Load a saved state instead."
            )
        if (position := self._layout().plan.locate(step) if step else Position()) is None:
            raise ArgumentError(
                f"Cannot seek to step {step}, since the length of an epoch is unknown. "
                "Use set_epoch, or load_state_dict."
            )
        self._progress.seek(position)

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at the beginning of `epoch`, or at a restored position in it."""
        self._progress.set_epoch(epoch := whole("epoch", epoch, 0))
        sized_stream = self._source.kind == "iterable" and self._length is not None
        if sized_stream and hasattr(self._dataset, "set_epoch"):  # Its length may depend on that.
            self._dataset.set_epoch(epoch)
            self._ahead = None

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the global batch last delivered, as a few JSON values.

        They include the state of an iterable dataset that has a `state_dict` of its own.
        """
        layout, progress = self._layout(), self._progress
        position = layout.numbered(progress.position)
        mix = self._ordering.mixed.dump(position) if self._ordering.mixed else None
        return state.dump(self._identity(layout), position, progress.bookmark, layout.shard, mix)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Start the next pass at the first row that the saved loader had not delivered."""
        before = self._options
        try:
            if before.seed_is_drawn:
                self._adopt_seed(state.seed_of(state_dict))
            layout = self._layout()
            identity = self._identity(layout)
            position = state.load(
                state_dict,
                identity,
                extent=layout.plan.extent if layout.shards == 1 and self._ordering.pure else None,
                needs_batch_size=self._ordering.needs_batch_size,
            )
            bookmark = state.bookmark_of(state_dict, identity, layout.shard)
            mixed = self._ordering.mixed
            change = mixed.change_in(state_dict.get("mix"), position) if mixed else None
        except StateMismatch:
            if self._options is not before:
                self._options = before
                self._examine()
            raise
        self._progress.restore(position, bookmark)
        self._may_repeat = False
        if change != self._progress.weight_change:
            self._progress.weight_change, self._newest = change, None
            self._examine()
        if bookmark is not None:
            self._ahead = None

    def gather(self, outputs: Iterable[Any], *, pad_value: Any = None) -> Any:
        """Join an entry for each batch of a pass into one result per row, in the dataset's order.

        An entry is a tensor, a list with an item for each row, or a dict or tuple of those. All
        ranks must make this call, and all get the whole result, on the CPU. `pad_value` is one
        number, or a dict of them by key.
        """
        options, ordering, is_map = self._options, self._ordering, self._source.kind == "map"
        outputs = list(outputs)
        layout = self._pass.layout if self._pass else self._layout()
        return gathering.gather(
            outputs,
            lambda: visited(self._pass, options, pure=ordering.pure, is_map=is_map),
            size=self._source.size if is_map else None,
            by_rank=layout.shards > 1 and ordering.sampled is None,
            world_size=layout.world_size,
            group=options.group,
            pad_value=pad_value,
        )

    def _examine(self) -> None:
        self._recognise()
        self._ordering = choose_ordering(self._source, self._options, self._progress.weight_change)
        self._length = None if self._source.size is None else length_of(self._dataset)
        self._laid_out: RankLayout | None = None

    def _recognise(self) -> None:
        source = recognise(self._dataset)
        self._contents = None if source.columns is None else Contents(self._dataset)
        if not self._options.batched:
            source = replace(source, columns=None, selection=None, corpus=None)
        check_source(source, self._options)
        self._source, self._reader, self._ahead = source, None, None

    def _show_attributes(self) -> None:
        self._shown = attributes_of(self._options)
        vars(self).update(self._shown)

    def _adopt_attributes(self) -> None:
        own = vars(self)
        if changed := {name: own[name] for name, v in self._shown.items() if own[name] != v}:
            options = with_attributes(self._options, changed)
            check_source(self._source, options)
            self._options = options
            self._show_attributes()
            # Examining a sampler anew would forget how many passes it has made.
            if self._ordering.sampled is None or "drop_last" in changed:
                self._examine()
            else:
                self._recognise()

    def _adopt_seed(self, seed: int) -> None:
        self._options = replace(self._options, seed=seed, seed_is_shared=True)
        self._examine()

    def _fresh_layout(self) -> RankLayout:
        """Return the layout for a new pass, which sees whatever has changed since the last."""
        self._measured_layout()
        if self._contents is not None and not self._contents.same_as(Contents(self._dataset)):
            if self._ordering.sampled is None:
                self._examine()
            else:
                self._recognise()
        return self._layout()

    def _announced_layout(self) -> RankLayout:
        """Return the layout, with the length that an epoch chosen for the next pass will have."""
        chosen, sampled = self._progress.chosen, self._ordering.sampled
        layout = self._measured_layout()
        if chosen is None or sampled is None:
            return layout
        return replace(layout, plan=replace(layout.plan, extent=sampled.extent_in(chosen.epoch)))

    def _measured_layout(self) -> RankLayout:
        """Return the layout, made anew if the dataset or the sampler has changed its length."""
        self._adopt_attributes()
        layout, sampled = self._laid_out, self._ordering.sampled
        if self._length is not None and length_of(self._dataset) != self._length:
            self._examine()
        elif layout is not None and sampled is not None and sampled.extent != layout.plan.extent:
            self._laid_out = None
        return self._layout()

    def _layout(self) -> RankLayout:
        ranks = self._options.ranks()
        if ranks[1] > 1 and not self._options.seed_is_shared:
            self._adopt_seed(shared_seed(self._options.seed, ranks[1], self._options.group))
        layout = self._laid_out
        if layout is None or (layout.rank, layout.world_size) != ranks:
            layout = self._laid_out = lay_out(self._ordering, self._options, *ranks)
            # A step lies elsewhere once more ranks make the global batch larger.
            if (sought := self._progress.sought) is not None:
                self.seek(sought)
        return layout

    def _rows(self) -> Iterator[Any]:
        if self._source.kind != "map":
            raise NoLength("An iterable dataset has no sampler to list its rows.")
        if self._source.mix is not None:
            raise NoLength("A Mix never ends, so it has no sampler to list its rows.")
        layout, sampled = self._fresh_layout(), self._ordering.sampled
        with sampled.untouched() if sampled else nullcontext():
            rows = layout.rows(self._progress.position.epoch)
            first = list(islice(rows, 1))
        return chain(first, rows)

    def _count_rows(self) -> int:
        layout = self._announced_layout()
        if (extent := layout.plan.extent) is None:
            raise NoLength("The sampler has no length: the dataset or sampler does not tell one.")
        if not isinstance(layout.plan, RowPlan):
            return sum(1 for _ in self._rows())
        full, rest = divmod(extent, layout.plan.batch_size)
        return full * layout.share.count(layout.plan.batch_size) + layout.share.count(rest)

    def _read(self) -> BatchReader:
        reader, layout, device = self._reader, self._layout(), self.device
        if reader is None or reader.layout is not layout or reader.device != device:
            reader = self._reader = BatchReader(self._source, self._options, layout, device)
        return reader

    def _open(self, this: Pass) -> BatchStream:
        options, ordering, start = self._options, self._ordering, this.start
        feed = self._guarded(
            self._lookahead(start) if ordering.looks_ahead else self._read().feed(start, None)
        )
        if self._may_repeat:
            self._may_repeat, sampled = False, ordering.sampled
            shuffled = options.shuffle or options.order or (sampled and sampled.shuffles)
            stream = ordering.name, self._source.size, this.layout.rank, start.epoch, start.offset
            feed = default_streams.noting(feed, stream, shuffled=bool(shuffled))
        if not (ordering.pure or options.repeat):
            is_map = self._source.kind == "map"
            feed = this.tracing(feed, consecutive=not is_map, limit=self._source.size)
        return feed if options.count is None else counted(feed, this, options.count, options.group)

    def _guarded(self, feed: BatchStream) -> BatchStream:
        options, sampled = self._options, self._ordering.sampled
        seeds = self._source.columns is None or options.transform or options.collate_fn
        if not (seeds or sampled):
            return feed
        warning = thread_warning(
            data=bool(seeds) and not options.workers.num_workers,
            sampler=sampled is not None and sampled.is_custom,
        )
        return self._home.guarding(feed, warning)

    def _lookahead(self, start: Position) -> Lookahead:
        ahead, layout = self._ahead, self._layout()
        if ahead is None or ahead.layout is not layout or not ahead.stands_at(start):
            feed = self._read().feed(start, self._progress.bookmark_at(start))
            ahead = self._ahead = Lookahead(feed, layout, start, self._options.repeat)
        return ahead

    def _identity(self, layout: RankLayout) -> state.Identity:
        return identify(self._dataset, self._source, self._options, self._ordering, layout)


def watch(loader: Loader, watcher: Watcher | None) -> None:
    loader._watcher = watcher
