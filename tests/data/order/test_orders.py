import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl


def batches(size, order, **options):
    loader = fl.Loader({"row": np.arange(size)}, order=order, **{"seed": 0} | options)
    return [batch["row"].tolist() for batch in loader]


def flat(lists):
    return [item for items in lists for item in items]


def test_weighted_draws_in_proportion_and_never_a_weight_of_zero():
    rows = flat(batches(5, fl.Weighted([0, 1, 3, 4, 0], size=16_000), batch_size=4000))
    shares = np.bincount(rows, minlength=5) / 16_000
    assert shares[[0, 4]].tolist() == [0, 0]
    assert shares[1:4] == pytest.approx([1 / 8, 3 / 8, 4 / 8], abs=0.015)


@pytest.mark.parametrize("by_name", [True, False])
def test_balanced_draws_each_class_equally_often(by_name):
    classes = ["rare"] * 40 + ["common"] * 3960
    order = fl.Weighted.balanced("y" if by_name else classes)
    (batch,) = fl.Loader({"y": classes}, 4000, order=order)
    assert batch["y"].count("rare") == pytest.approx(2000, abs=120)


@pytest.mark.parametrize("order", [fl.Weighted(np.arange(5000) % 7), fl.Blocks(16, window=3)])
def test_a_row_order_depends_on_neither_batch_size_nor_world_size(order):
    expected = flat(batches(5000, order, batch_size=5000))
    assert flat(batches(5000, order, batch_size=37)) == expected
    ranks = [batches(5000, order, batch_size=10, rank=rank, world_size=2) for rank in (0, 1)]
    assert flat(flat(zip(*ranks, strict=True))) == expected


@settings(deadline=None, max_examples=80)
@given(st.integers(0, 200), st.integers(1, 30), st.integers(1, 5), st.integers(0, 99), st.data())
def test_blocks_give_every_row_once_from_any_step(rows, size, window, seed, data):
    loader = fl.Loader({"row": np.arange(rows)}, order=fl.Blocks(size, window=window), seed=seed)
    whole = [batch["row"].item() for batch in loader]
    assert sorted(whole) == list(range(rows))
    loader.seek(step := data.draw(st.integers(0, max(rows - 1, 0))))
    assert [batch["row"].item() for batch in loader] == whole[step:]


def test_blocks_read_one_window_at_a_time_and_mix_within_it():
    windows = np.array(batches(4000, fl.Blocks(50, window=4), batch_size=200)) // 50
    assert {len(set(window)) for window in windows} == {4}
    assert all(len(set(window[:20])) > 1 for window in windows)
    assert windows.min(axis=1).tolist() != sorted(windows.min(axis=1))


@settings(deadline=None, max_examples=50)
@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=60), st.integers(1, 9), st.booleans())
def test_a_grouped_batch_holds_one_group(groups, size, drop_last):
    found = batches(len(groups), fl.Grouped(groups), batch_size=size, drop_last=drop_last)
    assert all(len({groups[row] for row in batch}) == 1 for batch in found)
    dropped = sum(groups.count(group) % size for group in "abcd") * drop_last
    assert len(flat(found)) == len(set(flat(found))) == len(groups) - dropped


def test_bucketed_batches_need_little_padding_and_differ_between_epochs():
    lengths = np.random.default_rng(0).integers(1, 300, 2000)
    table = fl.Table({"tokens": [[1] * n for n in lengths], "row": np.arange(2000)})
    loader = fl.Loader(table, 20, order=fl.Bucketed("tokens"))
    first, second = list(loader), list(loader)
    assert sum(batch["tokens"].numel() for batch in first) < 1.1 * lengths.sum()
    sets = [{frozenset(batch["row"].tolist()) for batch in epoch} for epoch in (first, second)]
    assert len(sets[0] & sets[1]) < 10


@settings(deadline=None, max_examples=80)
@given(st.lists(st.integers(0, 200), min_size=1, max_size=80), st.sampled_from([None, 1, 4]))
def test_a_token_budget_is_never_exceeded(lengths, most_rows):
    found = batches(len(lengths), fl.Bucketed(lengths, max_tokens=400), batch_size=most_rows)
    assert sorted(flat(found)) == list(range(len(lengths)))
    assert max(len(batch) * max(lengths[row] for row in batch) for batch in found) <= 400
    assert max(map(len, found)) <= (most_rows or 80)


def test_a_token_budget_is_used():
    assert list(map(len, batches(40, fl.Bucketed([10] * 40, max_tokens=100)))) == [10] * 4


def test_an_order_keeps_its_own_copy_of_the_values():
    order = fl.Weighted(weights := np.array([1.0, 0.0]))
    weights[:] = 0, 1
    assert flat(batches(2, order)) == [0, 0]


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (lambda: fl.Weighted([1, -2, 1]), "row 1 has -2"),
        (lambda: fl.Weighted([1, 1, np.nan]), "row 2 has nan"),
        (lambda: fl.Weighted([np.inf, 1, 1]), "row 0 has inf"),
        (lambda: fl.Weighted([0, 0, 0]), "None of the 3 weights"),
        (lambda: fl.Weighted([1, 1]), "2 weights.*3 rows"),
        (lambda: fl.Weighted([[1], [1], [1]]), r"shape \(3, 1\)"),
        (lambda: fl.Weighted("rwo"), "'rwo'.*Did you mean 'row'"),
        (lambda: fl.Grouped([1, np.nan, 1]), "nan at row 1"),
        (lambda: fl.Bucketed([1, 9, 1], max_tokens=8), "Row 1 has the length 9.*max_tokens=8"),
        (lambda: fl.Bucketed(["a", "b", "c"]), "must be numbers"),
        (lambda: fl.Blocks(0), "size must be.*not 0"),
    ],
)
def test_bad_values_are_named(order, message):
    with pytest.raises(fl.FeedlineError, match=message):
        batches(3, order())
