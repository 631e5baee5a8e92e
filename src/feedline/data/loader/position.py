"""A loader's position, and the start of its next pass."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from feedline.data.loader.history import Change
from feedline.data.order.permutation import Rows
from feedline.data.order.steps import Position, Step


class SourceState(NamedTuple):
    """What a source needs besides the position, in a form that only the source understands.

    The `order`'s part, such as a change of a Mix's weights, holds until another state is loaded.
    The `reader`'s part, such as an iterable dataset's own state, holds for one position only.
    So does the `origin`, which is its epoch and offset in an iterator that an earlier pass began.
    """

    order: Any = None
    reader: Any = None
    origin: tuple[int, int] | None = None


@dataclass(slots=True)
class StatefulStep(Step):
    """A step that carries its reader's state at the position after it.

    The first step that a reader makes for several ranks also has the digest of its `first_rows`.
    A worker's first step of an epoch has their `marks`, by which a resume recognises them.
    """

    reader_state: Any = None
    first_rows: str | None = field(default=None, repr=False, compare=False)
    marks: list[str] | None = field(default=None, repr=False, compare=False)


class ReleasedStep(StatefulStep):
    """The same step in a loader that an earlier release pickled, where the field had this name."""

    bookmark = vars(StatefulStep)["reader_state"]


@dataclass(frozen=True, eq=False)
class Current:
    """The batch last delivered to this rank.

    `step` counts from the start of training, as `seek` does. `rows` are indices into the dataset,
    and empty for a filler. `weight` is the number of those times the world size, over the number
    of rows in the global batch; with `count=`, it depends on those counts instead. `sync` marks the
    last micro-batch of a global batch, after which the optimizer steps. Of a Mix, `sources` names
    each row's source, and `rows` are indices into those.
    """

    epoch: int
    step: int
    rows: Rows
    weight: float
    sync: bool = True
    sources: list[str] | None = None


class PositionTracker:
    """A loader's position, which only a delivered batch or an explicit move changes.

    `delivered` is the last step of a whole global batch, and `within` counts the micro-batches
    that have followed it. `sought` is the step of a `seek` that no pass has begun at yet.
    `changes` are those of the run's `History`.
    """

    changes: tuple[Change, ...] = ()
    _left: Position | None = None

    def __init__(self, *, endless: bool) -> None:
        self._endless = endless
        self.sought: int | None = None
        self.delivered: Step | None = None
        self.within = 0
        self._position = Position()
        self._chosen: Position | None = None
        self._restored: Position | None = None
        self._source_state = SourceState()
        self.nothing_left = False

    def __setstate__(self, saved: dict[str, Any]) -> None:
        """Also upgrade the pickles of earlier releases, which had fewer or other attributes."""
        released = SourceState(saved.pop("weight_change", None), saved.pop("_bookmark", None))
        vars(self).update({"within": 0, "_source_state": released} | saved)

    @property
    def position(self) -> Position:
        return self._position if self.delivered is None else self.delivered.after()

    @property
    def source_state(self) -> SourceState:
        if self.delivered is None:
            return self._source_state
        return SourceState(self._source_state.order, getattr(self.delivered, "reader_state", None))

    @property
    def chosen(self) -> Position | None:
        """The position at which the next pass was told to start."""
        return self._chosen

    @property
    def is_restored(self) -> bool:
        """Whether a state was loaded since the last pass began."""
        return self._restored is not None

    @property
    def skips(self) -> bool:
        """Whether the next pass leaves out the rest of an epoch, without having been told to."""
        begun = self.position.offset > 0 or self.within > 0
        return self._chosen is None and not self._endless and begun

    @property
    def left(self) -> Position:
        """Where the run had come to, before any `set_epoch` that no pass has followed."""
        return self._left if self._left and self.delivered is None else self.position

    def has_finished(self, epoch: int) -> bool:
        """Tell whether the next pass is to start at the end of `epoch`."""
        chosen = self._chosen
        return (
            not self._endless and chosen is not None and chosen.arrived and chosen[0] == epoch + 1
        )

    def next_start(self) -> Position:
        here = self.position
        if self._chosen is not None:  # A running pass may have taken further steps.
            return self._chosen._replace(step=here.step)
        return Position(here.epoch + 1, 0, here.step) if self.skips else here

    def reader_state_at(self, start: Position) -> Any:
        """Return the state to load before reading from `start`.

        A dataset that has itself come to the end of the epoch before needs none.
        """
        if start[:2] != self.position[:2] or not (start.offset or self._restored):
            return None
        return self.source_state.reader

    def origin_at(self, start: Position) -> Position | None:
        """Return the place from which a loaded state says to read, if that is not `start`."""
        origin = self.source_state.origin if start[:2] == self.position[:2] else None
        return None if origin is None else Position(*origin, start.step)

    def seek(self, position: Position) -> None:
        self._restored = None
        self._move(position)
        self.sought = position.step

    def restore(
        self, position: Position, source_state: SourceState, changes: tuple[Change, ...]
    ) -> None:
        self._restored, self.changes = position, changes
        self._move(position)
        self._source_state = source_state

    def set_epoch(self, epoch: int) -> None:
        def holds(position: Position) -> bool:
            # An endless pass from `epoch` holds all later epochs too.
            return position.epoch >= epoch if self._endless else position.epoch == epoch

        if self.sought is not None and holds(self.position):
            return
        if (restored := self._restored) is not None and holds(restored):
            self._move(restored)
        elif restored is not None and restored.arrived and restored.epoch == epoch + 1:
            self._move(restored)
            self.nothing_left = True
        else:
            left = self.left
            self._move(Position(epoch, 0, self.position.step))
            self._left = left

    def begin(self, start: Position, changes: tuple[Change, ...]) -> None:
        self._move(start)
        self._chosen, self._restored, self.changes = None, None, changes

    def finish(self, epoch: int) -> None:
        """End the pass over `epoch`, whose last batch this rank may not have had."""
        end = Position(epoch + 1, 0, self.position.step, arrived=True)
        self._go(self._chosen._replace(step=end.step) if self._chosen else end)
        self._left = end

    def _move(self, position: Position) -> None:
        self._go(position)
        self._chosen, self.sought, self.nothing_left = position, None, False
        self._left = None

    def _go(self, position: Position) -> None:
        own, stays = self.source_state, position[:2] == self.position[:2]
        self._source_state = own if stays else SourceState(own.order)
        self._position, self.delivered, self.within = position, None, 0
