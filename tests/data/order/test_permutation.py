from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from feedline.data.order import derive_seed, permutation
from feedline.data.order.permutation import Permutation
from feedline.data.order.streams import shuffled

AROUND_POWERS_OF_TWO = sorted({2**k + d for k in (1, 2, 8, 12, 13, 16, 17) for d in (-1, 0, 1)})


def chi_squared(counts):
    counts = np.asarray(counts)
    return ((counts - counts.mean()) ** 2 / counts.mean()).sum()


@pytest.mark.parametrize("size", [0, *AROUND_POWERS_OF_TWO])
def test_every_row_comes_once(size):
    rows = [row for chunk in shuffled(size, seed=3).chunks(2, 0) for row in chunk.tolist()]
    assert sorted(rows) == list(range(size))


@settings(deadline=None, max_examples=50)
@given(st.integers(1, 30_000), st.integers(0, 2**63 - 1), st.data())
def test_any_stretch_is_that_part_of_the_whole(size, key, data):
    start = data.draw(st.integers(0, size))
    stop = data.draw(st.integers(start, size))
    whole = Permutation(size, key).between(0, size)
    assert np.array_equal(np.sort(whole), np.arange(size))
    assert np.array_equal(Permutation(size, key).between(start, stop), whole[start:stop])


@pytest.mark.parametrize("varied", ["seed", "epoch"])
def test_all_24_orders_of_4_rows_are_about_equally_likely(varied):
    pairs = [(n, 0) if varied == "seed" else (0, n) for n in range(4800)]
    counts = Counter(tuple(shuffled(4, seed).epoch(epoch)(0, 4).tolist()) for seed, epoch in pairs)
    assert len(counts) == 24
    assert chi_squared(list(counts.values())) < 50  # One chance in a thousand.


@pytest.mark.parametrize("size", [4097, 65_537])
def test_neighbouring_places_get_unrelated_rows(size):
    cells = shuffled(size, 0).epoch(0)(0, size) * 8 // size
    assert chi_squared(np.bincount(cells[:-1] * 8 + cells[1:], minlength=64)) < 100


def test_no_seed_and_epoch_repeat_another_pair():
    orders = {tuple(shuffled(40, s).epoch(e)(0, 40)) for s in range(-2, 10) for e in range(12)}
    assert len(orders) == 144


def test_ten_billion_rows_are_read_at_any_place():
    rows = shuffled(10**10, 0).epoch(7)(10**10 - 5000, 10**10)
    assert len(set(rows.tolist())) == 5000
    assert 0 <= rows.min() < 10**8 < 99 * 10**8 < rows.max() < 10**10


def test_lookup_tables_change_no_value(monkeypatch):
    tabulated = Permutation(70_001, 5).between(0, 70_001)
    monkeypatch.setattr(permutation, "_TABULATE_UP_TO", 0)
    assert np.array_equal(Permutation(70_001, 5).between(0, 70_001), tabulated)


def test_derived_seeds_tell_types_and_boundaries_apart():
    parts = [(1, 23), (12, 3), ("1", 23), ("1", "23"), ("12", "3"), (123,), ("1;23;",)]
    assert len({derive_seed(*each) for each in parts}) == len(parts)
    assert derive_seed(np.int32(7)) == derive_seed(7)
