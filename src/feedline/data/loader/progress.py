"""A loader's position, and the start of its next pass."""

from dataclasses import dataclass

from feedline.data.loader.bookmarks import Bookmark, StreamStep
from feedline.data.order.mixture import WeightChange
from feedline.data.order.permutation import Rows
from feedline.data.order.steps import Position, Step


@dataclass(frozen=True, eq=False)
class Current:
    """The batch last delivered to this rank.

    `step` counts from the start of training, as `seek` does. `rows` are indices into the dataset,
    and empty for a filler. `weight` is the number of those times the world size, over the number
    of rows in the global batch; with `count=`, it goes by those counts instead. `sync` tells the
    last micro-batch of a global batch, after which the optimizer steps. Of a Mix, `sources` names
    each row's source, and `rows` are indices into those.
    """

    epoch: int
    step: int
    rows: Rows
    weight: float
    sync: bool = True
    sources: list[str] | None = None


class Progress:
    """A loader's position, which only a delivered batch or an explicit move changes.

    `delivered` is the last step of a whole global batch, and `within` counts the micro-batches
    that have followed it. `weight_change` tells where a resume changed the weights of a Mix.
    """

    # These are missing from the pickles of earlier releases.
    within = 0
    weight_change: WeightChange | None = None
    _bookmark: Bookmark | None = None

    def __init__(self, *, endless: bool) -> None:
        self._endless = endless
        self.sought: int | None = None
        self.delivered: Step | None = None
        self._position = Position()
        self._chosen: Position | None = None
        self._restored: Position | None = None
        self.nothing_left = False

    @property
    def position(self) -> Position:
        return self._position if self.delivered is None else self.delivered.after()

    @property
    def bookmark(self) -> Bookmark | None:
        """An iterable dataset's own state at the position, if it has one."""
        if self.delivered is None:
            return self._bookmark
        return self.delivered.bookmark if isinstance(self.delivered, StreamStep) else None

    @property
    def chosen(self) -> Position | None:
        """The position at which the next pass was told to start."""
        return self._chosen

    @property
    def skips(self) -> bool:
        """Whether the next pass leaves out the rest of an epoch, without having been told to."""
        begun = self.position.offset > 0 or self.within > 0
        return self._chosen is None and not self._endless and begun

    def next_start(self) -> Position:
        if self._chosen is not None:
            return self._chosen
        here = self.position
        return Position(here.epoch + 1, 0, here.step) if self.skips else here

    def bookmark_at(self, start: Position) -> Bookmark | None:
        """Return the state to load before reading from `start`.

        A dataset that has itself come to the end of the epoch before needs none.
        """
        if start[:2] != self.position[:2] or not (start.offset or self._restored):
            return None
        return self.bookmark

    def seek(self, position: Position) -> None:
        self._restored = None
        self._move(position)
        self.sought = position.step

    def restore(self, position: Position, bookmark: Bookmark | None) -> None:
        self._restored = position
        self._move(position)
        self._bookmark = bookmark

    def set_epoch(self, epoch: int) -> None:
        restored = self._restored
        # An endless pass from `epoch` holds all later epochs too.
        if restored is not None and (
            restored.epoch >= epoch if self._endless else restored.epoch == epoch
        ):
            self._move(restored)
        elif restored is not None and restored.arrived and restored.epoch == epoch + 1:
            self._move(restored)
            self.nothing_left = True
        else:
            self._move(Position(epoch, 0, self.position.step))

    def begin(self, start: Position) -> None:
        self._move(start)
        self._chosen = self._restored = None

    def finish(self, epoch: int) -> None:
        """End the pass over `epoch`, whose last batch this rank may not have had."""
        end = Position(epoch + 1, 0, self.position.step, arrived=True)
        self._go(self._chosen or end)

    def _move(self, position: Position) -> None:
        self._go(position)
        self._chosen, self.sought, self.nothing_left = position, None, False

    def _go(self, position: Position) -> None:
        self._bookmark = self.bookmark if position[:2] == self.position[:2] else None
        self._position, self.delivered, self.within = position, None, 0
