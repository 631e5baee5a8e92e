"""The orders of corpora: with counts that are known, and with counts that are found on the way."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.data.order import counted
from feedline.data.order.counted import ENDED, CountedEpoch
from feedline.data.order.lanes import EqualLanes
from feedline.data.order.mixing import CorpusSize, Mixing

seeded = settings(derandomize=True, deadline=None, max_examples=60)
mixings = st.builds(
    lambda lanes, window, first: Mixing(lanes, window, min(first, window)),
    st.integers(1, 6),
    st.integers(1, 5),
    st.integers(1, 5),
)
units = st.lists(
    st.tuples(st.lists(st.integers(0, 9), min_size=1, max_size=5), st.booleans()),
    min_size=1,
    max_size=20,
)


class Units:
    """Each unit is the counts of its blocks, and whether their number is known beforehand."""

    def __init__(self, described):
        self.described, self.asked = described, []

    def __len__(self):
        return len(self.described)

    def stored(self, numbers):
        return np.array([len(self.described[number][0]) for number in numbers])

    def length(self, unit):
        counts, is_exact = self.described[unit]
        return (len(counts), True) if is_exact else (2, False)

    def block(self, unit, number):
        return 100 * unit + number

    def is_past_end(self, block):
        return False

    def count(self, lane, block):
        self.asked.append(block)
        counts = self.described[block // 100][0]
        return counts[block % 100] if block % 100 < len(counts) else ENDED

    def items(self, unit):
        counts = self.described[unit][0]
        return [(100 * unit + n, item) for n, count in enumerate(counts) for item in range(count)]


def rows_of(order, start=0):
    """Return each row from `start` as its items, which are each a block and a place in it."""
    size = order.reach(10**9, order.units.count)
    return [row_at(order, place) for place in range(start, size)]


def row_at(order, place):
    [pieces] = order.pieces(np.array([place]), np.array([0]), order.units.count)
    spans = zip(pieces.blocks.tolist(), pieces.starts, pieces.stops, strict=True)
    return [(block, item) for block, start, stop in spans for item in range(start, stop)]


@seeded
@given(st.lists(st.integers(0, 30), min_size=1, max_size=40).filter(any), mixings, st.data())
def test_equal_lanes_give_every_row_once_from_any_place(counts, mixing, data):
    lanes = EqualLanes(np.cumsum([0, *counts]), len(counts), mixing, seed=3)
    size, between = sum(counts), lanes.order.epoch(1)
    whole = between(0, size)
    assert sorted(whole.tolist()) == list(range(size))
    start = data.draw(st.integers(0, size))
    assert lanes.order.epoch(1)(start, size).tolist() == whole[start:].tolist()
    for place, row in enumerate(whole):
        starts, stops = lanes.stretches(1, place % mixing.lanes, lanes.window_at(place))
        assert ((starts <= row) & (row < stops)).any()


@seeded
@given(units, mixings, st.integers(1, 7))
def test_counted_lanes_take_turns_and_drop_less_than_a_row_each(described, mixing, length):
    order = CountedEpoch(source := Units(described), length, mixing, key=5)
    rows, size = rows_of(order), order.reach(10**9, source.count)
    lanes = order.lanes_at(np.arange(size))[0].tolist() if size else []
    dealt = [order.deal.unit(turn) for turn in range(len(described))]
    lengths = []
    for number, lane in enumerate(order.lanes):
        items = [item for turn in lane._turns for item in source.items(dealt[turn])]
        expected = [items[n : n + length] for n in range(0, len(items) - length + 1, length)]
        own = [row for row, found in zip(rows, lanes, strict=True) if found == number]
        assert sorted(own) == sorted(expected)
        lengths.append(len(expected))
    assert sorted(turn for lane in order.lanes for turn in lane._turns) == list(range(len(dealt)))
    assert lanes == [n for turn in range(size) for n, rows in enumerate(lengths) if turn < rows]


@seeded
@given(units, mixings, st.integers(1, 7), st.data())
def test_one_window_of_each_lane_restores_any_place(described, mixing, length, data):
    def new():
        return CountedEpoch(Units(described), length, mixing, key=5)

    rows = rows_of(finished := new())
    place = data.draw(st.integers(0, len(rows)))
    windows = (walked := new()).windows_at(place, walked.units.count)
    assert windows == finished.windows_at(place, finished.units.count)
    (resumed := new()).restore(windows)
    assert all(w is None or lane.fits(w) for lane, w in zip(resumed.lanes, windows, strict=True))
    assert rows_of(resumed, place) == rows[place:]
    assert rows_of(resumed) == rows  # It can also go back.


def test_a_resume_counts_no_block_before_its_windows_and_old_windows_are_forgotten(monkeypatch):
    monkeypatch.setattr(counted, "_REMEMBERED", 4)
    monkeypatch.setattr(counted, "_REMEMBERED_ROWS", 20)

    def new():
        return CountedEpoch(Units([([5], True)] * 400), 1, Mixing(4, 3, 1), key=1)

    rows = [row_at(order, place) for order in [new()] for place in range(2000)]
    windows = (order := new()).windows_at(1500, order.units.count)
    assert max(len(lane._windows) for lane in order.lanes) <= 8
    (resumed := new()).restore(windows)
    assert [row_at(resumed, place) for place in range(1500, 1560)] == rows[1500:1560]
    assert len(resumed.units.asked) == 4 * 3
    assert row_at(order, 7) == rows[7]
    assert (row_at(resumed, 1999), row_at(resumed, 1500)) == (rows[1999], rows[1500])
    assert len(set(resumed.units.asked)) <= 100  # Going back to the state counts nothing before it.


def test_a_batch_may_span_thousands_of_windows():
    order = CountedEpoch(Units([([1], True)] * 3000), 1, Mixing(1, 1, 1), key=None)
    places = np.arange(3000)
    assert sum(len(part.rows) for part in order.pieces(places, places, order.units.count)) == 3000


def test_the_default_windows_hold_256_megabytes_and_a_mix_shares_them():
    def chosen(block, count=10**5, **options):
        size = CorpusSize(count, count * block, count * block)
        return tuple(Mixing.choose(size, None, None, **{"is_gradual": False} | options))

    assert chosen(1 << 21) == (16, 8, 8)
    assert chosen(1 << 20, sources=2) == (16, 8, 8)
    assert chosen(1 << 27) == (16, 4, 4)
    assert chosen(1 << 20, is_gradual=True) == (16, 16, 1)
    assert chosen(1 << 20, count=100) == (1, 256, 256)


def test_the_orders_never_change():
    lanes = EqualLanes(np.arange(0, 61, 5), 12, Mixing(3, 2, 1), seed=7)
    assert lanes.order.epoch(2)(0, 12).tolist() == [46, 37, 25, 45, 38, 29, 49, 39, 28, 47, 35, 26]
    order = CountedEpoch(Units([([3, 2], False), ([4], True)] * 5), 2, Mixing(2, 2, 1), key=7)
    assert [sum(row[0]) for row in rows_of(order)[:9]] == [
        502,
        100,
        500,
        102,
        302,
        202,
        600,
        200,
        300,
    ]
