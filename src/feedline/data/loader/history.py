"""The record of a run's changes, by which a step's number decides its batch."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import NamedTuple

from feedline.data.loader.layout import RankLayout
from feedline.data.order.plans import RowPlan
from feedline.data.order.steps import START, Position
from feedline.errors import ArgumentError

_step_of = attrgetter("step")


class Change(NamedTuple):
    """From `step` on, the batches are cut anew, beginning at `offset` of `epoch`.

    `size_before` is the global batch size up to there, or None if those steps cannot be repeated.
    """

    step: int
    epoch: int
    offset: int
    size_before: int | None

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.offset, self.step)


@dataclass(frozen=True)
class History:
    """A run's `changes`, in the order of their steps. After the last, the loader's `layout` holds.

    A change is one of the batch size. Where the length of an epoch is unknown, it may also be a
    jump to the start of an epoch, since no arithmetic could tell at which step that happened. A
    Mix records its weights itself, by row, so that they do not depend on the batches.
    """

    layout: RankLayout
    changes: tuple[Change, ...] = ()

    def next_change(self, step: int) -> Change | None:
        """Return the first change after the start of `step`. There is one only in a replay."""
        number = bisect_right(self.changes, step, key=_step_of)
        return self.changes[number] if number < len(self.changes) else None

    def layout_at(self, step: int) -> RankLayout:
        return self._stretch(bisect_right(self.changes, step, key=_step_of))[0]

    def numbered(self, position: Position) -> Position:
        """Return `position` with its step, or the position to which the run jumped from there."""
        if not self._is_counted:
            jumps = (c for c in self.changes if c.step == position.step and not c.offset)
            target = next((change.position for change in jumps), position)
            return position if target[:2] == position[:2] else target
        number = bisect_right(self.changes, position[:2], key=attrgetter("epoch", "offset"))
        layout, since = self._stretch(number)
        step = layout.plan.step_at(position.epoch, position.offset, since)
        return position if step is None else position._replace(step=step)

    def locate(self, step: int, known: Position) -> Position:
        """Return the position at which `step` begins, in the run that came to `known`."""
        if (change := self.next_change(step)) and change.size_before is None:
            raise ArgumentError(
                f"Cannot find step {step}: the record of this run's batches begins at step "
                f"{change.step}. Load a state from before that."
            )
        layout, since = self._stretch(bisect_right(self.changes, step, key=_step_of))
        if (position := layout.plan.locate(step, since)) is not None:
            position = position._replace(epoch=known.epoch) if layout.order.endless else position
        elif layout.order.pure:
            position = _walked(layout, known if since.step < known.step <= step else since, step)
        elif step:
            cause = " with several workers on a stream" * (layout.order.readers > 1)
            raise ArgumentError(
                f"Cannot seek to step {step}, since the length of an epoch is unknown{cause}. "
                "Use set_epoch, or load_state_dict."
            )
        return position or START

    def continued(self, left: Position, start: Position) -> tuple["History", Position]:
        """Return the record and the numbered `start` of a pass that goes there from `left`.

        Going back by `set_epoch` is no replay: it keeps the loader's own batch size.
        """
        if (left.offset or left.arrived) and self.numbered(left).step < left.step:
            # The epochs have become shorter, so the earlier steps can no longer be computed.
            return History(self.layout).changed(left, None).continued(left, start)
        if left[:2] == start[:2]:
            return self, self.numbered(start)
        if self.layout.order.endless:  # Each of its epochs is a run of its own.
            return (new := History(self.layout)), new.numbered(start)
        if not self._is_counted:
            is_known = self.numbered(left)[:2] == start[:2]
        else:
            start = self.numbered(start)
            is_known = start[:2] > left[:2] or self.next_change(start.step) is None
        return self if is_known else self.changed(start, self.layout.global_batch_size), start

    def changed(self, position: Position, size_before: int | None) -> "History":
        """Return the record with a change at `position`, in place of all later ones."""
        if position[:3] == START[:3] or not (self._is_counted or self.layout.order.pure):
            return History(self.layout)
        number = bisect_left(self.changes, position.step, key=_step_of)
        if number < len(self.changes):
            size_before = self.changes[number].size_before
        change = Change(position.step, position.epoch, position.offset, size_before)
        return History(self.layout, (*self.changes[:number], change))

    @property
    def _is_counted(self) -> bool:
        """Whether a step's number follows from its position."""
        return self.layout.plan.step_at(0, 0) is not None

    def _stretch(self, number: int) -> tuple[RankLayout, Position]:
        """Return the layout of the steps before the change of this `number`, and their start."""
        since = self.changes[number - 1].position if number else START
        size = self.changes[number].size_before if number < len(self.changes) else None
        return self.layout if size is None else self.layout.resized(size), since


def _walked(layout: RankLayout, start: Position, step: int) -> Position:
    """Find where `step` begins by counting the batches from `start`."""
    plan = replace(layout.plan, arrange=None) if isinstance(layout.plan, RowPlan) else layout.plan
    while start.step < step:
        last = None
        for last in plan.walk(start):
            if last.step + 1 == step:
                break
        if last is None and not start.offset:
            raise ArgumentError(f"Cannot seek to step {step}, since an epoch has no batch.")
        start = Position(start.epoch + 1, 0, start.step) if last is None else last.after()
    return start._replace(arrived=False)
