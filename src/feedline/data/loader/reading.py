"""Reading a source: keeping its reader, peeking, and placing the batches on their device."""

import copy
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial
from typing import Any

from feedline.common import stages
from feedline.data.corpus.mix import Mix
from feedline.data.loader import devices
from feedline.data.loader.advice import Setup
from feedline.data.loader.continuing import attributes_of
from feedline.data.loader.devices import BatchStream
from feedline.data.loader.failures import FailedBatch
from feedline.data.loader.layout import RankLayout
from feedline.data.loader.meter import Meter, in_trial
from feedline.data.loader.nested import map_leaves
from feedline.data.loader.options import Options
from feedline.data.loader.position import PositionTracker
from feedline.data.loader.ranks import CPU, detect_device, in_tune_trial
from feedline.data.loader.seeds import is_from_release
from feedline.data.loader.sources.base import Reader, Source
from feedline.data.loader.threads import HomeThread
from feedline.data.order.steps import Position, Step
from feedline.data.rows import wants_seeds
from feedline.errors import ArgumentError


class Reading:
    """What a loader keeps between its passes over a source.

    That is the reader, until the layout or the device changes. For data that is read only once, it
    is also the running feed, `ahead`, so that neither a peek nor a new loop loses a batch.
    """

    def __init__(
        self, source: Source, options: Options, tracker: PositionTracker, home: HomeThread
    ) -> None:
        self._source, self._options, self._tracker, self._home = source, options, tracker, home
        self._reader: Reader | None = None
        self._device = CPU
        self.ahead: Lookahead | None = None
        self._spent: Lookahead | None = None  # The one that the last move has left.

    def feed(self, layout: RankLayout, start: Position, meter: Meter) -> BatchStream:
        """Return the batches of one pass from `start`, which the `meter` times."""
        reader, order = self._reader_for(layout), layout.order
        if order.read_once:
            feed: BatchStream = self._lookahead(reader, start)
        else:
            feed = self._new_feed(reader, start, start)
        setup = self._setup(reader)
        varies = reader.runs_user_code or setup.workers or order.read_ahead or not order.pure
        is_steady = not varies and self._device.type == "cpu"
        return meter.around(self._guarded(reader, feed), setup, is_steady=is_steady)

    def peek(self, layout: RankLayout, start: Position) -> Any:
        """Return the batch at the loader's position `start`, or the first of the next epoch."""
        within = self._tracker.within
        if within and layout.order.read_once:
            raise ArgumentError(
                "Data that is read only once cannot be peeked at between the micro-batches of a "
                "global batch. Call peek() where current.sync is true."
            )
        reader = self._reader_for(layout)
        for position in (start, Position(start.epoch + 1, 0, start.step)):
            if layout.order.read_once:
                shown = iter(self._lookahead(reader, position).show, None)
                found = next(self._guarded(reader, shown), None)
            else:
                with layout.order.peeking():
                    feed = self._placed(reader, reader.peek(position, within))
                    found = next(self._guarded(reader, feed), None)
            if found is not None:
                return found[1].reraise() if isinstance(found[1], FailedBatch) else found[1]
        raise ArgumentError("There is no batch to peek at: this rank's epochs are empty.")

    def rewind(self) -> None:
        """After a move, put a stream that keeps its own place back to where a new one begins."""
        ahead, target = self.ahead, self._tracker.position
        if ahead is None or ahead.is_at(target):
            return
        ahead.layout.order.replay.expect_again(target.epoch)
        if self._source.rewind():
            self.ahead = self._reader = None  # Persistent workers have their own copies.
        else:
            self._spent = ahead

    def check_reopening(self, changed: str) -> None:
        """Raise if a new reader would lack rows that this one has taken from an iterator."""
        if self.ahead is not None and self.ahead.holds_consumed_rows():
            raise ArgumentError(
                f"Setting loader.{changed} now would lose rows, which the loader has already read "
                "from an iterator that gives them only once. Set it before the first batch."
            )

    def _reader_for(self, layout: RankLayout) -> Reader:
        device = self._options.device or detect_device()
        if self._reader is None or self._reader.layout is not layout or self._device != device:
            devices.check_present(device)
            self._reader, self._device = self._source.reader(self._options, layout, device), device
        return self._reader

    def _setup(self, reader: Reader) -> Setup:
        source, workers, order = self._source, self._options.workers, reader.layout.order
        may_share = order.indexed and not source.has_stored_rows and (in_trial() or in_tune_trial())
        data = (
            source.dataset.sources.values() if isinstance(source.dataset, Mix) else [source.dataset]
        )
        is_refused = self._options.resident or "num_workers" in source.unsupported
        # Each worker would give all rows of a generator, and again in each pass.
        is_copied = isinstance(source.dataset, Generator) and not workers.num_workers
        return Setup(
            workers.num_workers,
            workers.persistent_workers,
            takes_workers=not (is_refused or is_copied),
            is_stream=order.read_once and not order.indexed,
            gathers=reader.gathers,
            may_share=may_share and not any(map(wants_seeds, data)),
        )

    def _new_feed(self, reader: Reader, start: Position, origin: Position) -> BatchStream:
        return self._placed(reader, reader.feed(origin, self._tracker.reader_state_at(start)))

    def _lookahead(self, reader: Reader, start: Position) -> "Lookahead":
        if self._spent is not None:
            self._spent.check_move(start)
            self._spent = None
        ahead = self.ahead
        if ahead is not None and ahead.layout is reader.layout:
            if ahead.is_at(start):
                return ahead
            if not start.offset and (origin := ahead.origin_of(start)) is not None:
                ahead.renumber(origin, start)
                return ahead
        origin = self._tracker.origin_at(start) or start
        feed = self._new_feed(reader, start, origin)
        ahead = self.ahead = Lookahead(feed, reader.layout, start, self._options.repeat)
        if origin is not start:
            ahead.renumber(origin, start)
        return ahead

    def origin_of(self, position: Position) -> Position | None:
        """Return the place of `position` in an iterator that an earlier pass began, if any."""
        origin = self.ahead.origin_of(position) if self.ahead else None
        origin = self._tracker.origin_at(position) or origin
        return None if origin is None or origin[:2] == position[:2] else origin

    def _placed(self, reader: Reader, feed: BatchStream) -> BatchStream:
        options, device = self._options, self._device
        if device.type != "cpu":
            return _as_transfer(partial(devices.on_device, device=device), feed)
        if reader.pins and not options.workers.num_workers:
            feed = _as_transfer(_pinned, feed)
        # Unless the CPU was asked for, a batch stays wherever the user's code put it.
        is_there = options.device is None or reader.stays_on_cpu
        return feed if is_there else _as_transfer(partial(devices.on_device, device=device), feed)

    def _guarded(self, reader: Reader, feed: BatchStream) -> BatchStream:
        order = reader.layout.order
        if order.pure and not reader.runs_user_code:
            return feed
        in_this_process = reader.runs_user_code and not self._options.workers.num_workers
        return self._home.guarding(feed, warns=in_this_process or order.runs_user_code)


class Lookahead(BatchStream):
    """A feed whose next batch can be seen without being taken, for data that is read only once.

    The feed of a lasting iterator also serves the passes after one that was left early, so that
    they get what it has read ahead. Its steps are then renumbered for the new epoch.
    """

    def __init__(
        self, feed: BatchStream, layout: RankLayout, start: Position, endless: bool
    ) -> None:
        self.layout = layout
        self._feed, self._endless = feed, endless
        self._position: Position | None = start
        self._held: tuple[Step, Any] | None = None
        is_lasting = not (endless or is_from_release(layout.order.options))
        self._consumed = layout.order.lasting_iterator()
        self._iterator = self._consumed if is_lasting else None
        self._attributes = attributes_of(self._iterator)
        self._origin = self._start = start  # One place, as the feed and as the pass number it.

    def __next__(self) -> tuple[Step, Any]:
        if (item := self._fetch()) is None:
            raise StopIteration
        if self._origin is not self._start:
            item = self._renumbered(item[0]), item[1]
        step, self._held = item[0], None
        continues = step.sync and (self._endless or not step.last)
        self._position = step.after() if continues else None
        return item

    def is_at(self, position: Position) -> bool:
        return self._position is not None and self._position[:2] == position[:2]

    def holds_consumed_rows(self) -> bool:
        """Whether it has rows of a lasting iterator. A sampler is always read ahead."""
        is_ahead = self._held is not None or self.layout.order.from_sampler
        return is_ahead and self._iterator is not None and self._position is not None

    def check_move(self, start: Position) -> None:
        """Raise if `start` needs rows again that are gone for certain, as a generator's are."""
        iterator, here = self._consumed, self._position
        if iterator is None or here is None or self.is_at(start) or attributes_of(iterator):
            return
        reads_again = start.step < here.step or start.offset
        if reads_again and iterator is self.layout.order.lasting_iterator():
            raise ArgumentError(
                f"Cannot move from step {here.step} to step {start.step}, since a "
                f"{type(iterator).__name__} gives its rows only once. Build a new loader over a "
                "new one, and load the state there."
            )

    def origin_of(self, position: Position) -> Position | None:
        """Return the feed's own name for a position in this pass, or for the start of the next."""
        iterator, here = self._iterator, self._position
        if iterator is None or here is None or iterator is not self.layout.order.lasting_iterator():
            return None
        if list(map(id, attributes_of(iterator))) != list(map(id, self._attributes)):
            return None
        if position.offset and position.epoch != here.epoch:
            return None
        here, origin, start = position if position.offset else here, self._origin, self._start
        offset = origin.offset + here.offset - start.offset
        return Position(origin.epoch, offset, origin.step + here.step - start.step)

    def renumber(self, origin: Position, start: Position) -> None:
        """Continue from the feed's `origin` as a pass that begins at `start`."""
        self._origin, self._start, self._position = origin, start, start
        if origin.offset:  # The ranks must have come equally far.
            order = self.layout.order
            order.first_rows = f"{(order.first_rows or '').partition('+')[0]}+{origin.offset}"

    def _renumbered(self, step: Step) -> Step:
        origin, start = self._origin, self._start
        number, end = step.step - origin.step + start.step, step.end - origin.offset + start.offset
        return replace(step, epoch=start.epoch, step=number, end=end)

    def show(self) -> tuple[Step, Any] | None:
        """Return the next step with a copy of its batch, or None at the end."""
        item = self._fetch()
        if item is None or isinstance(item[1], FailedBatch):
            return item
        return (item[0], map_leaves(item[1], _copied))

    def _fetch(self) -> tuple[Step, Any] | None:
        if self._held is None:
            # A feed that has ended or failed has no position.
            position, self._position = self._position, None
            self._held = next(self._feed, None)
            self._position = position if self._held else None
            if self._iterator is not None:
                self._attributes = attributes_of(self._iterator)
        return self._held


def _as_transfer(move: Callable[[BatchStream], BatchStream], feed: BatchStream) -> BatchStream:
    return stages.in_stage(stages.TRANSFER, move(stages.in_stage(stages.ROWS, feed)))


def _pinned(feed: BatchStream) -> BatchStream:
    return ((step, devices.pin(batch)) for step, batch in feed)


def _copied(leaf: Any) -> Any:
    # A tensor that has a gradient function refuses to be deep-copied.
    return leaf.clone() if hasattr(leaf, "grad_fn") else copy.deepcopy(leaf)
