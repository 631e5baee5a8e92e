"""These values are a promise to every saved state and published result. Never update them."""

import random

import numpy as np
import pytest
import torch
from corpus_fixtures import as_table, write_shards

import feedline as fl
from feedline.data.order import derive_seed
from feedline.data.order.streams import shuffled


@pytest.mark.parametrize(
    ("size", "seed", "epoch", "first"),
    [
        (10, 0, 0, [0, 8, 4, 9, 1, 3, 2, 6, 7, 5]),
        (10, 0, 1, [4, 0, 2, 3, 5, 1, 6, 8, 9, 7]),
        (10, 1, 0, [3, 7, 2, 9, 0, 1, 6, 4, 5, 8]),
        (10, -7, 1000, [0, 3, 4, 7, 5, 2, 6, 9, 8, 1]),
        (4096, 0, 0, [3215, 4050, 0, 405]),
        (4097, 0, 0, [1088, 1143, 1999, 2931]),
        (65537, 42, 3, [28363, 28468, 61155, 20836]),
        (1000000, 0, 0, [971811, 578995, 434669, 779116]),
        (10000000000, 1, 2, [9141318930, 7088823899, 3829064461, 6417896553]),
    ],
)
def test_the_shuffle_never_changes(size, seed, epoch, first):
    assert shuffled(size, seed).epoch(epoch)(0, len(first)).tolist() == first


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"shuffle": True}, [[7, 3, 5, 8], [4, 0, 6, 2], [1]]),
        ({"order": fl.Weighted(np.arange(9))}, [[7, 6, 8, 7], [4, 7, 7, 8], [7]]),
        ({"order": fl.Weighted.balanced([0] * 7 + [1] * 2)}, [[7, 7, 8, 8], [2, 8, 7, 8], [7]]),
        ({"order": fl.Blocks(2, window=2)}, [[3, 7, 2, 6], [8, 5, 4, 1], [0]]),
        ({"order": fl.Grouped(np.arange(9) % 2)}, [[0, 6, 4, 2], [3, 7, 1, 5], [8]]),
        ({"order": fl.Bucketed(np.arange(9) // 2)}, [[0, 1, 2, 3], [8], [5, 4, 7, 6]]),
        (
            {"order": fl.Bucketed(np.arange(9), max_tokens=12)},
            [[0, 1, 2, 3], [8], [6], [7], [4, 5]],
        ),
    ],
)
def test_the_batches_of_each_order_never_change(options, expected):
    loader = fl.Loader({"row": np.arange(9)}, 4, seed=5, **options)
    loader.set_epoch(1)
    assert [batch["row"].tolist() for batch in loader] == expected


def test_the_draws_of_a_transform_never_change():
    def draw(batch, rng):
        return rng.integers(0, 1000, (2, 2)), rng.uniform(2), rng.normal(2)

    integers, uniform, normal = fl.Loader({"row": [0, 1]}, 2, seed=5, transform=draw).peek()
    assert integers.tolist() == [[108, 728], [553, 26]]
    assert uniform.tolist() == [0.7830085158348083, 0.3779897689819336]
    assert normal.tolist() == pytest.approx([-0.988469, 0.455175], abs=1e-5)


def test_the_seeds_of_the_global_generators_never_change():
    def draw(batch, rng):
        return [random.getrandbits(20), np.random.randint(10**6), torch.initial_seed()]

    assert fl.Loader({"row": [0]}, seed=5, transform=draw).peek() == [
        1027399,
        496459,
        5627635650229494150,
    ]


def test_derived_seeds_never_change():
    assert derive_seed(0, "trial", 3) == 1678101048739807907


def test_the_orders_of_corpora_never_change(tmp_path):
    shards = fl.Shards(write_shards(tmp_path, [203, 0, 97], group=5), window=8)
    pack = fl.Pack(shards, "tokens", 4, separator=0)
    mix = fl.Mix({"a": pack, "b": fl.Pack(as_table(20), "tokens", 4)}, {"a": 0.6, "b": 0.4})
    rows = []
    for data in (shards, pack, mix):
        loader = fl.Loader(data, 6, shuffle=True, seed=5, repeat=True)
        loader.seek(100)
        next(iter(loader))
        rows.append(loader.current.rows.tolist())
    assert rows == [
        [120, 122, 102, 96, 117, 98],
        [133, 353, 359, 357, 126, 50],
        [178, 3, 77, 280, 21, 282],
    ]
    assert "".join(loader.current.sources) == "abaaba"


def test_the_default_order_of_shards_never_changes(tmp_path):
    rows = []
    for group in (5, 2):  # Few blocks are mixed whole, and more are dealt to lanes.
        shards = fl.Shards(write_shards(tmp_path / str(group), [203, 0, 97], group=group))
        for data in (shards, fl.Pack(shards, "tokens", 4, separator=0)):
            loader = fl.Loader(data, 6, shuffle=True, seed=5, repeat=True)
            loader.seek(100)
            next(iter(loader))
            rows.append(loader.current.rows.tolist())
    assert rows == [
        [169, 185, 234, 265, 108, 56],
        [199, 27, 6, 141, 278, 384],
        [216, 239, 247, 149, 121, 50],
        [138, 177, 319, 1, 59, 387],
    ]
