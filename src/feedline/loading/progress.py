"""A loader's position, and the start of its next pass."""

from dataclasses import dataclass

from feedline.order.permutation import Rows
from feedline.order.steps import Position, Step


@dataclass(frozen=True, eq=False)
class Current:
    """The batch last delivered to this rank.

    `step` counts from the start of training, as `seek` does. `rows` are indices into the dataset,
    and empty for a filler. `weight` is the number of those times the world size, over the number
    of rows in the global batch.
    """

    epoch: int
    step: int
    rows: Rows
    weight: float


class Progress:
    """A loader's position, which only a delivered batch or an explicit move changes."""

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
    def skips(self) -> bool:
        """Whether the next pass leaves out the rest of an epoch, without having been told to."""
        return self._chosen is None and not self._endless and self.position.offset > 0

    def next_start(self) -> Position:
        if self._chosen is not None:
            return self._chosen
        here = self.position
        return Position(here.epoch + 1, 0, here.step) if self.skips else here

    def seek(self, position: Position) -> None:
        self._restored = None
        self._move(position)
        self.sought = position.step

    def restore(self, position: Position) -> None:
        self._restored = position
        self._move(position)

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
        self._position, self.delivered = self._chosen or end, None

    def _move(self, position: Position) -> None:
        self._position = self._chosen = position
        self.delivered, self.sought, self.nothing_left = None, None, False
