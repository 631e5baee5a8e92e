import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from step_fixtures import context, run, values

import feedline as fl
from feedline.data.corpus.steps.split import split
from feedline.errors import ArgumentError


def kept(part, column, key=0):
    return values(run(part.step, {"x": column}, context(key)))["x"]


def units(part):
    return np.concatenate(list(part.units.pieces())).tolist()


def test_whole_units_are_assigned_if_each_part_gets_ten():
    parts = split([0.9, 0.1], None, 0, 100)
    assert [(len(units(part)), part.step) for part in parts] == [(90, None), (10, None)]
    assert sorted(units(parts[0]) + units(parts[1])) == list(range(100))
    assert split([9, 1], None, 0, 100)[1].description == parts[1].description
    assert units(split([9, 1], None, 1, 100)[1]) != units(parts[1])
    assert all(part.units is None for part in split([0.9, 0.1], None, 0, 90))
    assert all(part.units is None for part in split([0.9, 0.1], "x", 0, 1000))


@settings(deadline=None, max_examples=40, derandomize=True)
@given(
    shares=st.lists(st.sampled_from([1, 3, 0.001, 0.7]), min_size=2, max_size=4),
    rows=st.sampled_from([1, 2, 7, 100, 5000]),
    key=st.integers(0, 2**63 - 1),
)
def test_parts_hold_each_row_once_and_know_their_counts(shares, rows, key):
    found = []
    for part, share in zip(split(shares, None, 0, 1), shares, strict=True):
        found += (own := kept(part, np.arange(rows), key))
        assert own == sorted(own)
        assert part.step.count(np.array([rows]), np.array([key])).tolist() == [len(own)]
        assert abs(len(own) - rows * share / sum(shares)) < 1.001
    assert sorted(found) == list(range(rows))


def test_small_blocks_do_not_starve_a_small_share():
    _, small = split([0.99, 0.01], None, 0, 1)
    assert 250 < small.step.count(np.full(10_000, 3), np.arange(10_000)).sum() < 350


def test_by_depends_on_the_value_alone():
    _, part = split([0.7, 0.3], "x", 5, 1)
    chosen = kept(part, np.arange(120))
    assert 20 < len(chosen) < 50
    assert part.step.count(np.array([3]), np.array([0])) is None
    _, elsewhere = split([0.7, 0.3], "x", 5, 1000)
    for dtype in (np.int8, np.uint64, np.float32):
        assert kept(elsewhere, np.arange(120, dtype=dtype)[::-1], key=9) == chosen[::-1]
    names = pa.array([f"é{n % 30}" for n in range(60)])
    assert kept(part, names) == kept(part, names.dictionary_encode())
    assert kept(part, names) == [name.decode() for name in kept(part, names.cast(pa.binary()))]


def test_a_part_can_be_split_again_with_the_same_seed():
    train, _ = split([0.8, 0.2], "x", 0, 1)
    _, validation = split([0.8, 0.2], "x", 0, 1, after=[train.step])
    assert 120 < len(kept(validation, kept(train, np.arange(1000)))) < 200


def test_the_parts_never_change():
    assert units(split([2, 1], None, 3, 30)[1]) == [0, 2, 3, 10, 12, 14, 16, 20, 25, 26]
    assert kept(split([2, 1], None, 3, 1)[1], np.arange(20), key=7) == [4, 8, 9, 15, 16, 19]
    assert kept(split([2, 1], "x", 3, 1)[1], np.arange(20)) == [3, 5, 9, 11, 13, 14]
    assert kept(split([2, 1], "x", 3, 1)[1], list("abcdefghij")) == ["g", "j"]


@pytest.mark.parametrize("shares", [0.1, [0.1], [1, 0], [1, -1], [1, float("nan")], ["a", "b"]])
def test_bad_shares_are_refused(shares):
    with pytest.raises(ArgumentError, match="two or more positive numbers"):
        split(shares, None, 0, 1)


def test_a_missing_column_or_value_is_named():
    with pytest.raises(ArgumentError, match="no column 'y' to split by"):
        kept(split([1, 1], "y", 0, 1)[0], [1])
    with pytest.raises(fl.DataError, match=r"holds None in row 101 of a\.jsonl"):
        kept(split([1, 1], "x", 0, 1)[0], [1, None])


def test_a_field_of_a_struct_splits_as_a_column_does():
    sites = [f"site {n % 9}" for n in range(40)]
    columns = {"x": sites, "meta": [{"site": site} for site in sites]}
    by_field, by_column = (split([1, 1], by, 0, 1)[0] for by in ("meta.site", "x"))
    assert values(run(by_field.step, columns))["x"] == kept(by_column, sites)
