"""The Loader: a thin shell that holds a position in a pure order."""

import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from types import GenericAlias
from typing import Any, Protocol

import torch

from feedline.common.identity import StandIn
from feedline.common.own_generators import chosen_seeds
from feedline.data.loader import attributes, gathering, restoring, state, tracing
from feedline.data.loader.alike_draws import DrawCheck
from feedline.data.loader.builder import Collate, Transform, parse_dtypes
from feedline.data.loader.checking import RankCheck
from feedline.data.loader.counting import counted
from feedline.data.loader.devices import BatchStream, parse_device
from feedline.data.loader.epochs import EpochWatch
from feedline.data.loader.failures import FailedBatch
from feedline.data.loader.history import Change, History
from feedline.data.loader.layout import NoLength, Order, RankLayout, lay_out
from feedline.data.loader.meter import Meter
from feedline.data.loader.options import Options, OrderArgument
from feedline.data.loader.passes import LoaderIterator, Moves, Pass, visited
from feedline.data.loader.position import Current, PositionTracker
from feedline.data.loader.ranks import detect_device, process_group
from feedline.data.loader.reading import Reading
from feedline.data.loader.seeds import (
    Default,
    DrawnSeed,
    choose_seed,
    in_earlier_run,
    is_from_release,
    with_final_seed,
)
from feedline.data.loader.sources import open_source
from feedline.data.loader.sources.base import Source
from feedline.data.loader.threads import HomeThread
from feedline.data.loader.workers import Workers
from feedline.data.order.inputs import whole
from feedline.data.order.steps import Position
from feedline.errors import ArgumentError, StateMismatch

LOADS_DATASET = "feedline.load_dataset"
"""The audit event by which a sweep's worker learns of a dataset."""


class NoBatchYet(ArgumentError, AttributeError):
    """No batch was delivered yet. Tools that inspect a loader skip an AttributeError."""


class Watcher(Protocol):
    """The sweep's trial that tracks a loader, and takes its checkpoints between batches."""

    def before_batch(self, *, begins_pass: bool, endless: bool) -> None:
        """A global batch is about to be delivered, and the loader's state still points at it."""


class Loader(StandIn):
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
        order: OrderArgument | None = None,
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
            raise ArgumentError(attributes.IN_ORDER)
        batching = (batch_size, global_batch_size, batch_sampler, order)
        batched = any(given is not None for given in batching)
        batched = batched or open_source(dataset).always_batched
        # torch's default of 1 is what code passes on that does not know of the batch sampler.
        if isinstance(batch_size, Default) or (batch_sampler is not None and batch_size == 1):
            batch_size = None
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
            group=process_group(group),
            sharded=sharded,
            seed_rows=seed_rows,
            sampler=sampler,
            batch_sampler=batch_sampler,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            workers=workers,
            count=count,
            batched=batched,
            seeds_own_generators=True,
            **choose_seed(seed, generator, batch_sampler if sampler is None else sampler),
        )
        self._set_up(dataset, options, PositionTracker(endless=options.repeat))
        runs_dataset = self._order.indexed and not self._source.has_stored_rows
        self._draw_check = DrawCheck(dataset) if runs_dataset else None
        if runs_dataset and (seeds := chosen_seeds(dataset)):
            self._options = replace(options, dataset_seeds=seeds)
            self._open_source(keep_sampler=True)
        self._adopt_epoch()
        self._generator: torch.Generator | None = generator
        self._home.claim()
        self._drawn = DrawnSeed(options, is_new=True)
        with suppress(ArgumentError):  # The ranks are checked on use.
            self._announce_seed()

    def __getstate__(self) -> tuple[Any, Options, PositionTracker]:
        self._adopt_attributes()
        self._adopt_epoch()
        self._follow_seed()
        options = self._options
        if self._pass is not None:  # The rest of its epoch needs this seed, wherever it is read.
            options = replace(options, seed_is_shared=True)
        return self._dataset, options, self._tracker

    def __setstate__(self, parts: tuple[Any, Options, PositionTracker]) -> None:
        self._set_up(*parts)
        self._epochs.accept()

    def _set_up(self, dataset: Any, options: Options, tracker: PositionTracker) -> None:
        sys.audit(LOADS_DATASET, dataset)
        self._dataset, self._options, self._tracker = dataset, options, tracker
        self._home, self._drawn = HomeThread(), DrawnSeed(self._options, is_new=False)
        self._meter = Meter()
        self._check = RankCheck(self._options, self._meter)
        self._open_source()
        self._show_attributes()
        self._pass: Pass | None = None  # The one that delivered last.
        self._newest: Pass | None = None  # The one that owns the position.
        self._moves = Moves()
        self._watcher: Watcher | None = None
        self._epochs = EpochWatch(self._order.told_the_epoch())
        self._was_told = False  # Whether the user chose the epoch of the last pass.
        self._draw_check = None
        self._generator = None
        self._next_seed: dict[str, Any] | None = None  # That of a newly assigned generator.
        self._delivered_rows = 0  # This rank's, while a trial watches.

    def _stands_for(self) -> Any:
        """A loader counts as its data and its arguments, whatever its position and its device."""
        given = self._options.given()
        ignored = {"device", "group", "num_workers", "pin_memory", "workers"}
        ignored |= {"seeds_own_generators", "dataset_seeds"}
        if self._options.seed_is_drawn:  # Each process draws another, until it loads a state.
            ignored |= {"seed", "seed_is_shared", "seed_is_default", "seed_follows"}
        return self._dataset, {name: given[name] for name in sorted(given.keys() - ignored)}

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
    def generator(self) -> torch.Generator | None:
        """The generator that gave the seed. Assigning one draws the seed of the next passes."""
        return self._generator

    @generator.setter
    def generator(self, generator: torch.Generator | None) -> None:
        if (generator is None and self._generator is None) or in_earlier_run():
            return
        options, tracker = self._options, self._tracker
        is_midway = bool(tracker.position.offset or tracker.within)
        if is_midway and options.repeat and tracker.chosen is None:
            raise ArgumentError(
                "This endless loader is in the middle of an epoch, where another generator would "
                "lose some rows and repeat others. Pass generator= when you build it."
            )
        self._reading.check_reopening("generator")
        drawn, self._generator = choose_seed(None, generator, options.own_sampler), generator
        if not (is_midway and tracker.is_restored):  # The rest of that epoch needs its seed.
            self._next_seed = drawn
        if not (is_midway and tracker.chosen is None):
            self._adopt_generator()

    @property
    def sampler(self) -> attributes.SamplerView:
        return attributes.SamplerView(
            lambda epoch: attributes.set_sampler_epoch(self, epoch),
            lambda: self._announced_layout().count_rows(self._tracker.position.epoch),
            self._list_rows,
            self._options.sampler,
        )

    @property
    def batch_sampler(self) -> Any:
        """The one that was given. Without one, the loader forms its batches itself."""
        given = self._options.batch_sampler
        return attributes.stand_in_batch_sampler(self) if given is None else given

    @property
    def device(self) -> torch.device:
        """The device on which the batches arrive."""
        return self._options.device or detect_device()

    @property
    def epoch(self) -> int:
        """The epoch that the next batch belongs to."""
        self._adopt_epoch()
        self._layout()
        return self._tracker.position.epoch

    @property
    def current(self) -> Current:
        """The batch last delivered."""
        if self._pass is None or (step := self._pass.delivered) is None:
            raise NoBatchYet("No batch has been delivered yet. Read current inside the loop.")
        weight = step.weight if self._pass.weight is None else self._pass.weight
        sources, rows = self._order.locate(step.real_rows)
        return Current(step.epoch, step.step, rows, weight, step.sync, sources)

    def __len__(self) -> int:
        """The number of batches that this rank gets in an epoch."""
        if self._options.repeat:
            raise NoLength("A loader with repeat=True never ends, so it has no length.")
        layout = self._announced_layout()
        if self._tracker.changes:
            history, position = self._history(layout, self._tracker.position)
            layout = history.layout_at(position.step)
        if (length := layout.plan.length(layout.share)) is None:
            raise NoLength("The loader has no length: its dataset or sampler does not tell one.")
        return length

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        self._home.claim()
        return LoaderIterator.over(self._runs(), self)

    def _runs(self) -> Generator[Iterator[Any], None, None]:
        """Yield one loop as runs of batches. A failed batch is a run of its own, which raises."""
        is_prefetched = attributes.begin_pass_for_lightning(self)
        self._adopt_generator()
        layout, tracker = self._fresh_layout(begins=True), self._tracker
        if self._draw_check is not None and not is_from_release(self._options):
            self._draw_check.begin_pass(self._options, self._source.size, self._order.name)
        self._was_told = tracker.chosen is not None and not tracker.is_restored
        if tracker.skips and self._pass and self._pass.left_after_one:
            self._check.note_look()
        continues = False
        while True:
            history, start = self._history(layout, tracker.next_start())
            this = Pass(history.layout_at(start.step), start, history, self._moves.count, continues)
            if tracker.nothing_left:
                tracker.begin(start, history.changes)
                self._moves.take(this)
                return
            yield from self._runs_of(this, is_prefetched=is_prefetched)
            if not self._moves.awaits(this) or tracker.has_finished(start.epoch):
                return
            layout, continues = self._fresh_layout(begins=True), True

    def _runs_of(self, this: Pass, *, is_prefetched: bool) -> Iterator[Iterator[Any]]:
        feed, moves = self._open(this), self._moves
        while not (this.ended or moves.awaits(this)):
            run = (
                this.prefetched(feed, self._deliver) if is_prefetched else self._deliver(this, feed)
            )
            moves.watch(run)
            before = moves.count
            with closing(run):
                yield run
            failed, this.failed = this.failed, None
            if failed is not None:
                yield map(FailedBatch.reraise, [failed])
            elif moves.count == before:
                return

    def _deliver(self, this: Pass, feed: BatchStream) -> Generator[Any, None, None]:
        tracker = self._tracker
        for step, batch in feed:
            # A failure moves nothing, so even a first batch can be tried again.
            if type(batch) is FailedBatch:
                if step.sync and self._newest is this:
                    tracker.within = 0
                this.failed = batch
                return
            if self._newest is not this and self._moves.awaits(this):
                return
            if self._pass is not this:
                self._turn_to(this)
            if self._newest is this:
                if self._watcher is not None and not tracker.within:
                    begins = this.delivered is None and not this.continues
                    self._watcher.before_batch(begins_pass=begins, endless=self._options.repeat)
                if step.sync:
                    tracker.delivered, tracker.within = step, 0
                else:
                    tracker.within += 1
            if self._watcher is not None:
                self._delivered_rows += len(step.rows)
            this.delivered = step
            yield batch
        if self._moves.awaits(this):
            return
        self._turn_to(this)
        this.ended = True
        if self._newest is this:
            tracker.finish(this.start.epoch)

    def _turn_to(self, this: Pass) -> None:
        if this.delivered is None:
            self._tracker.begin(this.start, this.history.changes)
            self._moves.take(this)
            self._newest = this
            self._epochs.accept()
        self._pass = this

    def peek(self) -> Any:
        """Return the next batch without moving the position."""
        # A batch of data that is read only once is kept for the pass, so it needs the final seed.
        layout = self._fresh_layout(begins=self._order.read_once)
        history, start = self._history(layout, self._tracker.position)
        try:
            return self._reading.peek(history.layout_at(start.step), start)
        finally:
            self._epochs.accept()

    def _list_rows(self) -> Iterator[Any]:
        rows = self._fresh_layout().rows(self._tracker.position.epoch)
        self._epochs.accept()
        return rows

    def seek(self, step: int) -> None:
        """Continue with the batch that `step` has, counted from the start of training.

        A running loop continues there too. Later changes of batch size and weights are replayed.
        """
        step, layout, tracker = whole("step", step, 0), self._layout(), self._tracker
        changes = tracker.changes
        if not step and changes and changes[0].size_before is None:
            changes = ()  # With no record of its first steps, the run starts anew.
        layout.order.check_seek(position := History(layout, changes).locate(step, tracker.left))
        tracker.changes = changes
        tracker.seek(position)
        self._moved()

    def _moved(self) -> None:
        self._newest = None
        self._moves.announce()
        self._reading.rewind()

    def _history(self, layout: RankLayout, start: Position) -> tuple[History, Position]:
        """Return the run's history if it continues from `start`, and that position's own step."""
        return History(layout, self._tracker.changes).continued(self._tracker.left, start)

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at the beginning of `epoch`.

        After a resume or a `seek` into the middle of that epoch, that position is kept.
        """
        self._tracker.set_epoch(epoch := whole("epoch", epoch, 0))
        if self._source.set_epoch(epoch):
            self._reading.ahead = None
        self._epochs.accept()

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the global batch last delivered, as a few JSON values.

        They include the state of an iterable dataset that has a `state_dict` of its own.
        """
        self._agree_on_seed(begins=False)
        layout = self._layout()
        history, position = self._history(layout, self._tracker.position)
        own = self._source.dump_state(layout, position, self._tracker.source_state)
        if history.changes:
            own["changes"] = history.changes
        if (origin := self._reading.origin_of(position)) is not None:
            own["origin"] = [origin.epoch, origin.offset]
        if is_from_release(self._options):
            own["released"] = True
        else:
            replays = None if "dataset" in own else origin or position
            own |= state.dump_checks(layout, self._dataset, replays=replays)
        return state.dump(layout, self._source.identity, position, own)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Continue with the first row that the saved loader had not delivered, in a loop too."""
        saved = state.read(state_dict)
        self._follow_seed()
        before, order_state = self._options, self._tracker.source_state.order
        try:
            if before.seed_is_drawn:
                self._adopt_seed(with_final_seed(before, saved["seed"]))
            if self._may_own_generators():
                seed_own_generators(self, "released" not in saved)
            position, own, changes = restoring.restore(saved, self._source, self._layout())
        except StateMismatch:
            seed_own_generators(self, before.seeds_own_generators)
            self._adopt_seed(before)
            raise
        restoring.warn_of_other_size(saved, self._layout())
        self._tracker.restore(position, own, changes)
        self._next_seed = self._draw_check = None  # The saved job's draws must continue.
        self._moved()
        if own.order != order_state:
            self._open_source()
        if own.reader is not None or own.origin is not None:
            self._reading.ahead = None
        self._order.replay.expect((own.origin or position)[0], saved.get("first_rows"))

    def gather(self, outputs: Iterable[Any], *, pad_value: Any = None) -> Any:
        """Join an entry for each batch of a pass into one result per row, in the dataset's order.

        An entry is a tensor, a list with an item for each row, or a dict or tuple of those. All
        ranks must make this call, and all get the whole result, on the CPU. `pad_value` is one
        number, or a dict of them by key.
        """
        outputs = list(outputs)
        layout = self._pass.layout if self._pass else self._layout()
        return gathering.gather(
            outputs,
            lambda: visited(self._pass, self._options),
            size=self._source.size if layout.order.indexed else None,
            by_rank=layout.has_own_dataset,
            world_size=layout.world_size,
            group=self._options.group,
            pad_value=pad_value,
        )

    def trace(self, step: int, state: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
        """Tell where each row of the global batch at `step` comes from. This moves nothing.

        Each dict has the `source` of a Mix, and `rows`: the `file` and the `row` there, from 0, of
        every stored row that went into it. `file` is None for data that has none. The run is this
        loader's, or else the one that saved `state`. One process can ask on its own.
        """
        run = self.state_dict() if state is None else state
        history, known = restoring.saved_run(self._source, self._order.copied_options(), run)
        return tracing.trace(self._dataset, history, known, whole("step", step, 0))

    def stats(self) -> dict[str, Any]:
        """Return how long the loop has waited for data, and why. Any rank may ask on its own.

        `elapsed` and `waiting` are seconds since the first batch was asked for. `stages` has the
        seconds of work in fetch, process, collate, transform and transfer, over all of this
        loader's threads and processes. `fetched` counts a corpus's bytes, `skipped` the rows that
        its steps have left out after errors, and `epochs` how often each source has been read.
        `advice` names what holds the loop up and the remedy, or is None.
        """
        position = self._tracker.position
        layout = History(self._layout(), self._tracker.changes).layout_at(position.step)
        plans = layout.order.read_ahead.plans if layout.order.read_ahead else ()
        skipped = {key: rows for plan in plans for key, rows in plan.provenance.skipped().items()}
        return self._meter.stats() | {
            "skipped": sum(skipped.values()),
            "epochs": layout.order.epochs(position, layout.plan.extent),
            "advice": self._check.advice(),
        }

    def _may_own_generators(self) -> bool:
        """Whether code of the user's runs where the generators that it owns can be seeded."""
        options = self._options
        reads_rows = options.collate_fn is not None or not self._source.has_stored_rows
        return options.transform is not None or (self._order.indexed and reads_rows)

    def _open_source(self, *, keep_sampler: bool = False) -> None:
        """Examine the dataset again. A sampler's order that is not kept forgets its passes."""
        keep_sampler = keep_sampler and self._order.from_sampler and not self._source.is_resized()
        options, source = self._options, open_source(self._dataset)
        source = source if options.batched else source.unbatched()
        source.check(options)
        if not keep_sampler:
            self._order: Order = source.order(options, self._tracker.source_state.order)
            self._laid_out: RankLayout | None = None
        self._source: Source = source
        self._reading = Reading(source, options, self._tracker, self._home)

    def _show_attributes(self) -> None:
        self._shown = attributes.attributes_of(self._options)
        vars(self).update(self._shown)

    def _adopt_attributes(self) -> None:
        own = vars(self)
        if type(self) is Loader:  # A subclass may have attributes of its own under those names.
            attributes.refuse_fixed(own, self._options)
        if changed := {name: own[name] for name, v in self._shown.items() if own[name] != v}:
            options = attributes.with_attributes(self._options, changed)
            self._source.check(options)
            self._reading.check_reopening(min(changed))
            self._options = options
            self._show_attributes()
            self._open_source(keep_sampler="drop_last" not in changed)

    def _adopt_epoch(self) -> None:
        """Follow a call of the sampler's or the stream's own `set_epoch`."""
        tracker = self._tracker
        if (epoch := self._epochs.new_epoch(tracker.next_start().epoch)) is None:
            return
        continues = self._options.repeat and (self._pass or self._reading.ahead)
        is_placed = tracker.is_restored or tracker.sought is not None
        if not (continues or is_placed or in_earlier_run()):
            self.set_epoch(epoch)

    def _adopt_generator(self) -> None:
        if (drawn := self._next_seed) is not None:
            self._next_seed = None
            self._adopt_seed(replace(self._options, **drawn))
            self._drawn = DrawnSeed(self._options, is_new=True)
            self._announce_seed()

    def _description(self) -> str:
        """Return what tells this loader from most others, and is the same on all ranks."""
        order, options = self._order, self._options
        flags = options.shuffle, options.drop_last, options.repeat
        if order.sharded or not order.indexed:
            return repr(flags)
        sizes = self._source.size, options.batch_size, options.global_batch_size
        return repr((order.name, *sizes, *flags))

    def _announce_seed(self) -> None:
        if not self._options.seed_is_shared:
            self._drawn.announce(self._options, self._description())

    def _follow_seed(self) -> None:
        if self._options.seed_is_default:
            self._adopt_seed(self._drawn.followed(self._options, self._description()))

    def _agree_on_seed(self, *, begins: bool) -> None:
        self._follow_seed()
        if not (options := self._options).seed_is_shared:
            if self._reading.ahead is not None:
                self._drawn.keep(options.seed)
            self._adopt_seed(self._drawn.agreed(options, self._description(), begins=begins))

    def _adopt_seed(self, options: Options) -> None:
        """Take options that differ from the present ones in their seed at most."""
        before, self._options = self._options, options
        if options.seed != before.seed:
            self._open_source()

    def _fresh_layout(self, *, begins: bool = False) -> RankLayout:
        """Return the layout for a new pass, which sees whatever has changed since the last."""
        self._measured_layout()
        self._agree_on_seed(begins=begins)
        if self._source.is_stale():
            self._open_source(keep_sampler=True)
        return self._layout()

    def _announced_layout(self) -> RankLayout:
        """Return the layout with the length of the running pass, or else of the next one.

        If the user chooses the epochs, a pass's length stays until the next is chosen.
        """
        layout, tracker = self._measured_layout(), self._tracker
        is_running = self._pass is not None and not self._pass.ended
        if not layout.order.varies or (tracker.chosen is None and (is_running or self._was_told)):
            return layout
        self._agree_on_seed(begins=False)
        layout = self._layout()
        return replace(layout, plan=layout.order.measured(layout.plan, tracker.next_start().epoch))

    def _measured_layout(self) -> RankLayout:
        """Return the layout, rebuilt if the dataset or the sampler has changed its length."""
        self._adopt_attributes()
        self._adopt_epoch()
        if self._source.is_resized():
            self._open_source()
        elif (old := self._laid_out) and self._order.measured(old.plan) is not old.plan:
            self._laid_out = None
        return self._layout()

    def _layout(self) -> RankLayout:
        ranks = self._options.ranks()
        layout = self._laid_out
        if layout is None or (layout.rank, layout.world_size) != ranks:
            self._announce_seed()
            layout = self._laid_out = lay_out(self._order, self._options, *ranks)
            # A step has other rows once more ranks make the global batch larger.
            if (sought := self._tracker.sought) is not None:
                start = Position(self._tracker.position.epoch)
                self._tracker.seek(History(layout, self._tracker.changes).locate(sought, start))
        return layout

    def _open(self, this: Pass) -> BatchStream:
        options, order, start, size = self._options, self._order, this.start, self._source.size
        feed = self._reading.feed(this.layout, start, self._meter)
        if this.layout.world_size > 1:
            feed = self._check.around(feed, this, self._source)
        if not (order.pure or options.repeat):
            feed = this.tracing(feed, limit=size)
        if (change := this.history.next_change(start.step)) is not None:
            feed = self._until(change, feed)
        return feed if options.count is None else counted(feed, this, options.count, options.group)

    def _until(self, change: Change, feed: BatchStream) -> BatchStream:
        """Replay the steps before a recorded change, and move there unless it ends the pass."""
        for item in feed:
            if item[0].step >= change.step:
                if self._options.repeat or change.offset:
                    self._tracker.seek(change.position)
                    self._moved()
                return
            yield item


def seed_own_generators(loader: Loader, wanted: bool) -> None:
    if loader._options.seeds_own_generators != wanted:
        loader._options = replace(loader._options, seeds_own_generators=wanted)
        loader._open_source(keep_sampler=True)
