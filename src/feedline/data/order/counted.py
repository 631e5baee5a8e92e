"""The order of a corpus whose counts are known only once its blocks have been processed.

A unit, such as a compressed file, goes whole to one lane. A lane lays the items of its blocks end
to end, cuts them into rows, and shuffles the rows of each window. An item is a row or a token. The
stream takes a row from each lane in turn, and skips the lanes that have ended.

The order is a pure function of the seed, the epoch and the counts. It asks for a block's count
only when it reaches that block's window, and any place is restored from one window of each lane.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import NamedTuple, Protocol

import numpy as np

from feedline.data.order.counter import derive_seed
from feedline.data.order.deal import Deal
from feedline.data.order.mixing import Mixing
from feedline.data.order.permutation import Permutation, Rows
from feedline.data.order.streams import spread

ENDED = -1
"""The count of a block past the end of its unit."""

_CLOSING_FROM = 8
"""In a lane of so many units the last windows shrink. When other lanes have ended, their ranks read
this one too, and then fetch only a few blocks."""
_REMEMBERED, _REMEMBERED_ROWS = 64, 1 << 16
"""A lane keeps at least so many windows and rows, since a reader looks ahead of its position."""

Count = Callable[[int, int], int]
"""A function that returns the number of items in a block, given its lane and the block."""


class Units(Protocol):
    """A corpus's units. Block `number` of a unit is known by one integer."""

    def __len__(self) -> int: ...

    def stored(self, units: Rows) -> Rows:
        """Return the units' stored bytes, at least 1 each."""

    def length(self, unit: int) -> tuple[int, bool]:
        """Return the unit's number of blocks, and whether that is exact or an estimate."""

    def block(self, unit: int, number: int) -> int: ...

    def is_past_end(self, block: int) -> bool:
        """Tell whether the block is already known to lie past the end of its unit."""


class Cursor(NamedTuple):
    """Block `number` of the unit at `turn` in the deal, after its first `skip` items."""

    turn: int
    number: int = 0
    skip: int = 0


@dataclass(frozen=True)
class Window:
    """A lane's window of this `number`, which follows `first` rows. It begins at `start`.

    `counts` has each block's items, and `ENDED` where a unit of unknown length ended.
    """

    number: int
    first: int
    start: Cursor
    counts: tuple[int, ...]


class Pieces(NamedTuple):
    """Row `rows[i]` has the items from `starts[i]` to `stops[i]` of `blocks[i]`, from `offsets[i]`.

    The order took that block to have `counts[i]` items in all.
    """

    rows: Rows
    blocks: Rows
    starts: Rows
    stops: Rows
    offsets: Rows
    counts: Rows


class Lane:
    """The units at some `turns` of a deal, and the windows of them that have been opened."""

    def __init__(self, order: "CountedEpoch", number: int, turns: range) -> None:
        self._order, self._number, self._turns = order, number, turns
        self._last: tuple[Window, Permutation | None, Rows, Rows, Rows] | None = None
        self.restart(None)

    def restart(self, window: Window | None) -> None:
        """Know only this window, or nothing."""
        self._windows: list[Window] = []
        self._next = Cursor(self._turns.start)
        self.rows, self.has_ended = 0, False
        """The number of rows up to the end of the last window, and whether that is all."""
        if window is not None:
            self._add(window)

    def open(self, count: Count) -> None:
        """Count the blocks of the next window, or find that the lane has ended."""
        number, length = self._windows[-1].number + 1 if self._windows else 0, self._order.length
        start = cursor = self._next
        counts: list[int] = []
        # The block in which the last window ended does not count for this one's size.
        wanted, items = self._size(number, start) + bool(start.skip), -start.skip
        while cursor.turn < self._turns.stop and (wanted > 0 or items < length):
            counts.append(found := count(self._number, self._block(cursor)))
            cursor = self._after(cursor, found)
            if found != ENDED:
                wanted, items = wanted - 1, items + found
        if items < length:
            self.has_ended = True
        else:
            self._add(Window(number, self.rows, start, tuple(counts)))

    def window_at(self, index: int) -> Window | None:
        """Return the opened window that has the lane's row `index`."""
        if not self._windows or not self._windows[0].first <= index < self.rows:
            return None
        return self._windows[bisect_right(self._windows, index, key=attrgetter("first")) - 1]

    def last_size(self) -> tuple[int, int]:
        """Return the rows and the blocks of the last opened window."""
        last = self._windows[-1] if self._windows else None
        return (self._rows_of(last), len(last.counts)) if last else (0, 0)

    def has_forgotten(self, index: int) -> bool:
        return bool(self._windows) and index < self._windows[0].first

    def pieces(self, indices: Rows, rows: Rows) -> Iterator[Pieces]:
        """Find the lane's rows at the ascending `indices`, which are to be called `rows`."""
        length = self._order.length
        while len(indices):
            window = self.window_at(int(indices[0]))
            assert window is not None
            shuffle, blocks, counts, bounds = self._layout(window)
            within = indices - window.first
            taken = int(within.searchsorted(self._rows_of(window)))
            starts = (shuffle.at(within[:taken]) if shuffle else within[:taken]) * length
            firsts = bounds.searchsorted(starts, "right") - 1
            spans = bounds.searchsorted(starts + length, "left") - firsts
            parts, starts = spread(firsts, spans), starts.repeat(spans)
            origins = bounds[parts]
            low, high = np.maximum(starts, origins), np.minimum(starts + length, bounds[parts + 1])
            named = rows[:taken].repeat(spans)
            found = named, blocks[parts], low - origins, high - origins, low - starts, counts[parts]
            yield Pieces(*(values[high > low] for values in found))
            indices, rows = indices[taken:], rows[taken:]

    def ahead(self, index: int, least: int) -> tuple[list[int], list[int]]:
        """Guess the blocks of the window with row `index`, and of the next, or `least` more."""
        if (window := self.window_at(index)) is not None:
            cursors = self._cursors(window)
            due = [self._block(c) for c, n in zip(cursors, window.counts, strict=False) if n > 0]
            if window.start.skip:  # Only one row needs the block in which the last window ended.
                due = due[1:] + due[:1]
            size = max(self._size(window.number + 1, cursors[-1]), least)
            return due, self._guess(cursors[-1], size)
        number = self._windows[-1].number + 1 if self._windows else 0
        size = self._size(number, self._next) + bool(self._next.skip)
        due = self._guess(self._next, size)
        blocks = self._guess(self._next, size + max(self._order.mixing.size(number + 1), least))
        return due, blocks[len(due) :]

    def fits(self, window: Window) -> bool:
        """Tell whether a window that was read from a state can be one of this lane."""
        cursor = window.start
        for count in window.counts:
            if cursor.turn not in self._turns:
                return False
            cursor = self._after(cursor, count)
        return self._rows_of(window) > 0

    def _add(self, window: Window) -> None:
        rows = self._rows_of(window)
        self.rows, cursors = window.first + rows, self._cursors(window)
        end = window.start.skip + rows * self._order.length
        bounds = list(accumulate((max(count, 0) for count in window.counts), initial=0))
        last = bisect_right(bounds, end) - 1
        self._next = cursors[last]._replace(skip=end - bounds[last])
        self._windows.append(window)
        is_long = len(self._windows) > 2 * _REMEMBERED
        if is_long and window.first - self._windows[_REMEMBERED].first >= _REMEMBERED_ROWS:
            del self._windows[:_REMEMBERED]

    def _rows_of(self, window: Window) -> int:
        items = sum(window.counts) - ENDED * window.counts.count(ENDED)
        return (items - window.start.skip) // self._order.length

    def _size(self, number: int, start: Cursor) -> int:
        size, left = self._order.mixing.size(number), self._turns.stop - start.turn
        if len(self._turns) < _CLOSING_FROM or left > 2 * size:
            return size
        lengths = (self._length(turn)[0] for turn in range(start.turn, self._turns.stop))
        left = max(sum(lengths) - start.number, 0)
        # Where an estimate was too low, the unit may go on for long.
        return min(size, max(left // 2, 1)) if left else size

    def _layout(self, window: Window) -> tuple[Permutation | None, Rows, Rows, Rows]:
        if self._last is None or self._last[0] is not window:
            key, shuffle = self._order.key, None
            if key is not None:
                key = derive_seed(key, self._number, window.number)
                shuffle = Permutation(self._rows_of(window), key)
            blocks = np.array([self._block(cursor) for cursor in self._cursors(window)[:-1]])
            counts = np.array(window.counts).clip(min=0)
            bounds = np.concatenate([[0], counts.cumsum()]) - window.start.skip
            self._last = window, shuffle, blocks, counts, bounds
        return self._last[1:]

    def _cursors(self, window: Window) -> list[Cursor]:
        """Return the cursor of each of the window's blocks, and the one that follows them."""
        return list(accumulate(window.counts, self._after, initial=window.start))

    def _guess(self, cursor: Cursor, count: int) -> list[int]:
        """List the blocks from `cursor`, by the estimates where a unit's length is unknown."""
        blocks: list[int] = []
        turn, number, _ = cursor
        while turn < self._turns.stop and count > 0:
            length, is_exact = self._length(turn)
            stop = min(number + count, length) if number < length else number + count
            # Only reading the block after the last one shows where a unit ends.
            numbers = range(number, stop + (stop == length and not is_exact))
            own = [self._block(Cursor(turn, n)) for n in numbers]
            own = [block for block in own if not self._order.units.is_past_end(block)]
            blocks, count = blocks + own, count - min(len(own), stop - number)
            turn, number = turn + 1, 0
        return blocks

    def _after(self, cursor: Cursor, count: int) -> Cursor:
        turn, number, _ = cursor
        is_last = count == ENDED or self._length(turn) == (number + 1, True)
        return Cursor(turn + 1) if is_last else Cursor(turn, number + 1)

    def _length(self, turn: int) -> tuple[int, bool]:
        return self._order.units.length(self._order.deal.unit(turn))

    def _block(self, cursor: Cursor) -> int:
        return self._order.units.block(self._order.deal.unit(cursor.turn), cursor.number)


class CountedEpoch:
    """One epoch's stream of rows of `length` items. Without a `key`, nothing is shuffled.

    A round is one row of each lane that has not ended.
    """

    def __init__(self, units: Units, length: int, mixing: Mixing, key: int | None) -> None:
        self.units, self.length, self.mixing, self.key = units, length, mixing, key
        self.deal = deal = Deal(len(units), units.stored, key)
        cuts = {deal.nearest(n * deal.total // mixing.lanes) for n in range(mixing.lanes + 1)}
        self.lanes = [
            Lane(self, n, range(*turns)) for n, turns in enumerate(pairwise(sorted(cuts)))
        ]
        self._origins: list[Sequence[Window | None]] = [[None] * len(self.lanes)]
        """The windows from which forgotten ones are counted again, the nearest first."""

    def restore(self, windows: Sequence[Window | None]) -> None:
        """Continue from the result of `windows_at`."""
        self._restart(windows)
        self._origins[:-1] = [windows]

    def _restart(self, windows: Sequence[Window | None]) -> None:
        for lane, window in zip(self.lanes, windows, strict=True):
            lane.restart(window)
        vars(self).pop("_known", None)

    def reach(self, place: int, count: Count) -> int:
        """Open windows until `place` is known or the epoch has ended. Return the places known."""
        while (known := self._known).places <= place and known.waiting:
            try:
                for lane in known.waiting:
                    lane.open(count)
            finally:
                del self._known
        return known.places

    def lanes_at(self, places: Rows) -> tuple[Rows, Rows]:
        """Return the lane of each known place, and its index there."""
        known = self._known
        stage = known.firsts.searchsorted(places, "right") - 1
        rounds, turn = np.divmod(places - known.firsts[stage], known.widths[stage])
        return known.members[stage, turn], rounds + known.rounds[stage]

    def round_at(self, place: int) -> int:
        """Return the round of `place`, or else the first round that is not known."""
        known = self._known
        if place >= known.places:
            return known.stop
        return int(self.lanes_at(np.array([place]))[1][0])

    def pieces(self, places: Rows, rows: Rows, count: Count) -> Iterator[Pieces]:
        """Find the rows at `places`, which are to be called `rows`."""
        order = places.argsort()
        self._recall(int(places[order[0]]), int(places[order[-1]]), count)
        lanes, indices = self.lanes_at(places[order])
        for number in np.unique(lanes).tolist():
            own = lanes == number
            yield from self.lanes[number].pieces(indices[own], rows[order[own]])

    def windows_at(self, place: int, count: Count) -> list[Window | None]:
        """Return the window of each lane's last row before `place`, whatever was opened since."""
        self._recall(place, place - 1, count, with_previous=True)
        return [lane.window_at(last) for lane, last in self._lasts(place)]

    def _lasts(self, place: int) -> list[tuple[Lane, int]]:
        """Return each lane with the index of its last row before `place`, or -1."""
        if not place:
            return [(lane, -1) for lane in self.lanes]
        [last_lane], [index] = (values.tolist() for values in self.lanes_at(np.array([place - 1])))
        return [
            (lane, min(index - (number > last_lane), lane.rows - 1))
            for number, lane in enumerate(self.lanes)
        ]

    def _recall(self, first: int, last: int, count: Count, *, with_previous: bool = False) -> None:
        """Make the places from `first` to `last` known, and perhaps each lane's previous row."""
        self.reach(last, count)
        for origin in self._origins:
            needed = ((lane, n if with_previous else n + 1) for lane, n in self._lasts(first))
            if not any(n >= 0 and lane.has_forgotten(n) for lane, n in needed):
                return
            self._restart(origin)
            self.reach(last, count)

    @cached_property
    def _known(self) -> "_Known":
        return _Known(self.lanes)


class _Known:
    """The `places` that follow from the opened windows, which are the rounds before `stop`.

    The lanes in `waiting` must open a window for the next round. Stage `n` begins at the round
    `rounds[n]` and the place `firsts[n]`. In it, the first `widths[n]` of `members[n]` take turns.
    """

    def __init__(self, lanes: list[Lane]) -> None:
        rows = np.array([lane.rows for lane in lanes])
        running = [lane for lane in lanes if not lane.has_ended]
        self.stop = min((lane.rows for lane in running), default=int(rows.max()))
        self.waiting = [lane for lane in running if lane.rows == self.stop]
        self.rounds = np.unique(np.append(rows[rows < self.stop], 0))
        takes_part = rows > self.rounds[:, None]
        self.members, self.widths = (~takes_part).argsort(kind="stable"), takes_part.sum(1)
        ends = (np.diff(self.rounds, append=self.stop) * self.widths).cumsum()
        self.firsts, self.places = np.append(0, ends[:-1]), int(ends[-1])
