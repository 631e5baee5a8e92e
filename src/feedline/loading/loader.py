"""The Loader: a thin shell that holds a position in a pure order."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Protocol

import torch

from feedline.errors import ArgumentError
from feedline.loading import gathering, state
from feedline.loading.builder import Collate, Transform, parse_dtypes
from feedline.loading.datasets import length_of, recognise
from feedline.loading.devices import BatchStream, parse_device
from feedline.loading.options import Options, Order
from feedline.loading.ordering import RankLayout, choose_ordering, identify, lay_out
from feedline.loading.passes import Lookahead, Pass, visited
from feedline.loading.progress import Current, Progress
from feedline.loading.ranks import detect_device
from feedline.loading.reading import BatchReader, check_source
from feedline.loading.workers import Workers, require_reproducible
from feedline.order.inputs import whole
from feedline.order.steps import Position


class NoLength(ArgumentError, TypeError):
    """The loader has no length. Frameworks recognise that by the TypeError."""


class NoBatchYet(ArgumentError, AttributeError):
    """No batch was delivered yet. Tools that inspect a loader pass over an AttributeError."""


@dataclass(frozen=True)
class EpochSetter:
    """The `loader.sampler` on which frameworks call `set_epoch`."""

    set_epoch: Callable[[int], None]


class Watcher(Protocol):
    """What a sweep's trial hears from a loader that it tracks."""

    def epoch_read(self) -> None: ...

    def before_batch(self) -> None:
        """A global batch is about to be delivered, and the loader's state still points at it."""


class Loader:
    """Batches that are the same on any number of ranks, from a position that can be saved.

    `batch_size` counts one rank's rows, and `global_batch_size` those of all ranks. An epoch's
    order depends on `seed`, the epoch and the data alone, and each pass is the next epoch. The
    rank and the device are looked up on use. docs/loader.md describes every argument.

    >>> loader = Loader({"x": [0, 1, 2, 3, 4]}, global_batch_size=4, rank=1, world_size=2)
    >>> [(batch["x"].tolist(), loader.current.weight) for batch in loader]
    [([2, 3], 1.0), ([4], 0.0)]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = None,
        shuffle: bool = False,
        *,
        global_batch_size: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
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
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        pin_memory: bool = False,
        pin_memory_device: str = "",
        timeout: float = 0,
        multiprocessing_context: Any = None,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        in_order: bool = True,
        generator: None = None,
    ) -> None:
        require_reproducible(generator, in_order)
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
            shuffle=shuffle,
            seed=seed,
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
        )
        self.__setstate__((dataset, options, Progress(endless=options.repeat)))

    def __getstate__(self) -> tuple[Any, Options, Progress]:
        return self._dataset, self._options, self._progress

    def __setstate__(self, parts: tuple[Any, Options, Progress]) -> None:
        self._dataset, self._options, self._progress = parts
        self._examine()
        self._reader: BatchReader | None = None
        self._pass: Pass | None = None
        self._ahead: Lookahead | None = None
        self._watcher: Watcher | None = None

    @property
    def dataset(self) -> Any:
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        """The number of this rank's rows in a full batch, or None if the order decides that."""
        if self._options.batch_size is not None:
            return self._options.batch_size
        layout = self._layout()
        return layout.batch_size and layout.share.count(layout.batch_size)

    @property
    def sampler(self) -> EpochSetter:
        return EpochSetter(self.set_epoch)

    @property
    def batch_sampler(self) -> None:
        """It is None, since the loader forms its own batches. Lightning reads it to validate."""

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
        return Current(step.epoch, step.step, step.real_rows.copy(), step.weight)

    def __len__(self) -> int:
        """The number of steps that this rank takes in an epoch."""
        if self._options.repeat:
            raise NoLength("A loader with repeat=True never ends, so it has no length.")
        layout = self._measured_layout()
        if (length := layout.plan.length(layout.share)) is None:
            raise NoLength("The loader has no length: its dataset or sampler does not tell one.")
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        layout, progress = self._measured_layout(), self._progress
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
        feed = self._open(this)
        # Until the first batch is there, nothing has moved: a failure leaves the position alone.
        first = list(islice(feed, 1))
        progress.begin(this.start)
        self._pass = this
        for step, batch in chain(_drained(first), feed):
            if self._watcher is not None:
                self._watcher.before_batch()
            this.delivered = progress.delivered = step
            yield batch
            if self._pass is not this:
                raise ArgumentError(
                    f"The pass over epoch {step.epoch} cannot go on, since another has begun. "
                    "Use a second Loader for a loop inside a loop, or peek() to see a batch."
                )
        this.ended = True
        progress.finish(this.start.epoch)

    def peek(self) -> Any:
        """Return the next batch without moving the position."""
        start = self._layout().numbered(self._progress.position)
        for position in (start, Position(start.epoch + 1, 0, start.step)):
            if self._ordering.looks_ahead:
                found = self._lookahead(position).show()
            else:
                sampled = self._ordering.sampled
                with sampled.untouched() if sampled else nullcontext():
                    found = next(self._read().peek(position), None)
            if found is not None:
                return found[1]
        raise ArgumentError("There is no batch to peek at: this rank's epochs are empty.")

    def seek(self, step: int) -> None:
        """Start the next pass at `step`, counted from the start of training."""
        step = whole("step", step, 0)
        if (position := self._layout().plan.locate(step) if step else Position()) is None:
            raise ArgumentError(
                f"Cannot seek to step {step}, since the length of an epoch is unknown. "
                "Use set_epoch, or load_state_dict."
            )
        self._progress.seek(position)

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at the beginning of `epoch`, or at a restored position in it."""
        self._progress.set_epoch(whole("epoch", epoch, 0))

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batch last delivered, as a few JSON values."""
        layout = self._layout()
        return state.dump(self._identity(layout), layout.numbered(self._progress.position))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Start the next pass at the first row that the saved loader had not delivered."""
        layout = self._layout()
        position = state.load(
            state_dict,
            self._identity(layout),
            extent=layout.plan.extent if layout.shards == 1 and self._ordering.pure else None,
            needs_batch_size=self._ordering.needs_batch_size,
        )
        self._progress.restore(position)

    def gather(self, outputs: Iterable[Any], *, pad_value: Any = None) -> Any:
        """Join an entry for each step of a pass into one result per row, in the dataset's order.

        An entry is a tensor, a list with an item for each row, or a dict or tuple of those. All
        ranks must make this call, and all get the whole result, on the CPU.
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
        self._source = recognise(self._dataset)
        check_source(self._source, self._options)
        self._ordering = choose_ordering(self._source, self._options)
        self._length = None if self._source.size is None else length_of(self._dataset)
        self._laid_out: RankLayout | None = None

    def _measured_layout(self) -> RankLayout:
        """Return the layout, made anew if the dataset or the sampler has changed its length."""
        layout, sampled = self._laid_out, self._ordering.sampled
        if self._length is not None and length_of(self._dataset) != self._length:
            self._examine()
        elif layout is not None and sampled is not None and sampled.extent != layout.plan.extent:
            self._laid_out = None
        return self._layout()

    def _layout(self) -> RankLayout:
        layout, ranks = self._laid_out, self._options.ranks()
        if layout is None or (layout.rank, layout.world_size) != ranks:
            layout = self._laid_out = lay_out(self._ordering, self._options, *ranks)
            # A step lies elsewhere once more ranks make the global batch larger.
            if (sought := self._progress.sought) is not None:
                self.seek(sought)
        return layout

    def _read(self) -> BatchReader:
        reader, layout, device = self._reader, self._layout(), self.device
        if reader is None or reader.layout is not layout or reader.device != device:
            reader = self._reader = BatchReader(self._source, self._options, layout, device)
        return reader

    def _open(self, this: Pass) -> BatchStream:
        is_map, start = self._source.kind == "map", this.start
        feed = self._lookahead(start) if self._ordering.looks_ahead else self._read().feed(start)
        if self._ordering.pure or self._options.repeat:
            return feed
        return this.tracing(feed, consecutive=not is_map, limit=self._source.size)

    def _lookahead(self, start: Position) -> Lookahead:
        ahead, layout = self._ahead, self._layout()
        if ahead is None or ahead.layout is not layout or not ahead.stands_at(start):
            ahead = self._ahead = Lookahead(
                self._read().feed(start), layout, start, self._options.repeat
            )
        return ahead

    def _identity(self, layout: RankLayout) -> state.Identity:
        return identify(self._dataset, self._source, self._options, self._ordering, layout)


def watch(loader: Loader, watcher: Watcher | None) -> None:
    loader._watcher = watcher


def _drained(items: list[Any]) -> Iterator[Any]:
    """Give the items away, so that the first batch is not kept for a whole pass."""
    while items:
        yield items.pop()
