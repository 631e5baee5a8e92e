"""The central promise: one stream of global batches, on any ranks and from any position."""

import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, RandomSampler

import feedline as fl

ORDERS = {
    "sequential": lambda n: {},
    "shuffle": lambda n: {"shuffle": True},
    "weighted": lambda n: {"order": fl.Weighted(np.arange(n) + 1)},
    "blocks": lambda n: {"order": fl.Blocks(4, window=2)},
    "sampler": lambda n: {"sampler": RandomSampler(range(n))},
    "grouped": lambda n: {"order": fl.Grouped(np.arange(n) % 3)},
    "bucketed": lambda n: {"order": fl.Bucketed(np.arange(n) % 7)},
    "budget": lambda n: {"order": fl.Bucketed(np.arange(n) % 7, max_tokens=12)},
}
ROW_ORDERS = list(ORDERS)[:5]
worlds = st.sampled_from([1, 2, 3, 5])
quickly = settings(deadline=None, max_examples=20)


def with_noise(batch, rng):
    return batch | {"noise": rng.normal(len(batch["row"]))}


class Job:
    """Every rank's loader, stepped together as a training loop would."""

    def __init__(self, rows, order, world_size, state=None, **options):
        self.loaders = [
            fl.Loader(
                fl.Table({"row": np.arange(rows)}),
                transform=with_noise,
                seed=0,
                rank=rank,
                world_size=world_size,
                **ORDERS[order](rows),
                **options,
            )
            for rank in range(world_size)
        ]
        for loader in self.loaders if state else ():
            loader.load_state_dict(state)

    def until(self, epochs):
        """Each global batch as its epoch, its step, and its rows with their noise."""
        while self.loaders[0].epoch < epochs:
            for parts in zip(*self.loaders, strict=True):
                rows = []
                for part, loader in zip(parts, self.loaders, strict=True):
                    now = loader.current
                    if now.weight:
                        assert now.rows.tolist() == part["row"].tolist()
                        rows += zip(part["row"].tolist(), part["noise"].tolist(), strict=True)
                yield now.epoch, now.step, rows

    def state(self):
        (text,) = {json.dumps(loader.state_dict()) for loader in self.loaders}
        return json.loads(text)


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@quickly
@given(rows=st.integers(1, 25), size=st.integers(1, 12))
def test_global_batches_are_the_same_on_1_2_3_and_5_ranks(order, rows, size):
    one, *others = (
        list(Job(rows, order, n, global_batch_size=size).until(2)) for n in (1, 2, 3, 5)
    )
    assert others == [one] * 3
    assert [step for _, step, _ in one] == list(range(len(one)))


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
@quickly
@given(st.integers(1, 25), st.integers(1, 9), st.tuples(worlds, worlds, worlds), st.data())
def test_resuming_twice_on_other_world_sizes_continues_the_stream(order, rows, size, sizes, data):
    options = {"global_batch_size": size, "repeat": data.draw(st.booleans())}
    options["drop_last"] = order != "budget" and not options["repeat"] and data.draw(st.booleans())
    most = 3 * rows if not options["repeat"] else 12
    expected = list(islice(Job(rows, order, 1, **options).until(3), most))
    seen, state = [], None
    for world_size in sizes[:2]:
        job = Job(rows, order, world_size, state, **options)
        seen += islice(job.until(3), data.draw(st.integers(0, len(expected) - len(seen))))
        state = job.state()
    job = Job(rows, order, sizes[2], state, **options)
    seen += islice(job.until(12 * 9 if options["repeat"] else 3), most - len(seen))
    assert seen == expected


@pytest.mark.parametrize("order", ORDERS)
def test_every_step_can_be_resumed_and_sought(order):
    original, states = Job(11, order, 2, global_batch_size=4), []
    expected = [batch for batch in original.until(2) if not states.append(original.state())]
    for step, state in enumerate(states, 1):
        assert list(Job(11, order, 3, state, global_batch_size=4).until(2)) == expected[step:]
        sought = Job(11, order, 1, global_batch_size=4)
        sought.loaders[0].seek(step)
        assert list(sought.until(2)) == expected[step:]


@pytest.mark.parametrize("order", ROW_ORDERS)
@pytest.mark.parametrize("size", [1, 7, 50])
def test_another_batch_size_warns_and_continues_with_the_first_unseen_row(order, size):
    expected = [row for *_, rows in Job(23, order, 1, batch_size=23).until(2) for row in rows]
    first = Job(23, order, 2, batch_size=2)
    seen = list(islice(first.until(2), 3))
    with pytest.warns(UserWarning, match=f"size of 4, and this loader's is {size}"):
        second = Job(23, order, 1, first.state(), batch_size=size)
    assert [row for *_, rows in [*seen, *second.until(2)] for row in rows] == expected


@pytest.mark.parametrize("order", ROW_ORDERS)
@pytest.mark.parametrize("size", [3, 5, 12])
def test_repeat_gives_full_batches_across_epochs(order, size):
    expected = [row for *_, rows in Job(5, order, 1, batch_size=5).until(4 * size) for row in rows]
    job = Job(5, order, 2, global_batch_size=size, repeat=True)
    found = list(islice(job.until(1), 20))
    assert [len(rows) for *_, rows in found] == [size] * 20
    assert [row for *_, rows in found for row in rows] == expected
    job = Job(5, order, 1, global_batch_size=size, repeat=True)
    job.loaders[0].seek(13)
    assert list(islice(job.until(99), 7)) == found[13:]


@pytest.mark.parametrize("size", [1, 3, 4, 20])
@pytest.mark.parametrize("order", ["grouped", "bucketed"])
def test_repeat_fills_the_short_batches_of_an_order_that_forms_them(order, size):
    plain = list(Job(11, order, 1, global_batch_size=size).until(2))
    job = Job(11, order, 2, global_batch_size=size, repeat=True)
    for (*step, own), (*same_step, filled) in zip(plain, job.until(2), strict=False):
        own, filled = {row for row, _ in own}, [row for row, _ in filled]
        kin = {row for row in range(11) if order == "bucketed" or row % 3 == min(own) % 3}
        assert (same_step, len(filled), len(set(filled))) == (step, size, min(size, len(kin)))
        assert own <= set(filled) <= kin


@pytest.mark.parametrize("make", [list, iter])
def test_an_endless_pass_never_leaves_a_rank_waiting(make):
    options = {"rank": 1, "world_size": 2, "even": False, "repeat": True}
    loader = fl.Loader(make(range(5)), global_batch_size=1, **options)
    assert [(batch.item(), loader.current.weight) for batch in islice(loader, 2)] == [
        (0, 0),
        (1, 0),
    ]


def shares(rows, world_size, **options):
    loaders = [
        fl.Loader(range(rows), rank=r, world_size=world_size, **options) for r in range(world_size)
    ]
    found = [[(batch.tolist(), loader.current.weight) for batch in loader] for loader in loaders]
    assert list(map(len, found)) == list(map(len, loaders))
    return found


def test_97_rows_at_16_on_3_ranks_take_equal_steps_with_fillers():
    ranks = shares(97, 3, global_batch_size=16)
    assert list(map(len, ranks)) == [7, 7, 7]
    assert [steps[0] for steps in ranks] == [
        ([0, 1, 2, 3, 4, 5], 18 / 16),
        ([6, 7, 8, 9, 10], 15 / 16),
        ([11, 12, 13, 14, 15], 15 / 16),
    ]
    assert [steps[-1] for steps in ranks] == [([96], 3.0), ([96], 0.0), ([96], 0.0)]


def test_19_rows_over_4_ranks():
    assert [[rows for rows, _ in steps] for steps in shares(19, 4, batch_size=2, even=False)] == [
        [[0, 1], [8, 9], [16]],
        [[2, 3], [10, 11], [17]],
        [[4, 5], [12, 13], [18]],
        [[6, 7], [14, 15]],
    ]
    assert list(map(len, shares(19, 4, batch_size=2, drop_last=True))) == [2] * 4


def test_ranks_that_end_early_reach_the_same_state():
    loaders = [fl.Loader(range(5), 2, rank=r, world_size=2, even=False) for r in (0, 1)]
    assert [len(list(loader)) for loader in loaders] == [2, 1]
    assert loaders[0].state_dict() == loaders[1].state_dict()


def test_a_batch_sampler_gives_global_batches():
    ranks = shares(7, 2, batch_sampler=BatchSampler(range(7), 4, drop_last=False))
    assert [[rows for rows, _ in steps] for steps in ranks] == [[[0, 1], [4, 5]], [[2, 3], [6]]]


@pytest.mark.parametrize("rows", [4095, 4096, 4097, 65_535, 65_536, 65_537])
def test_a_long_epoch_has_every_row_once(rows):
    loader = fl.Loader({"row": np.arange(rows)}, 1024, shuffle=True)
    assert np.array_equal(np.sort(np.concatenate([b["row"] for b in loader])), np.arange(rows))


def test_the_end_of_ten_billion_rows_is_reached_at_once():
    loader = fl.Loader(range(10**10), 8, shuffle=True)
    loader.seek(1000 * len(loader) - 2)
    assert [len(batch) for batch in loader] == [8, 8]
    assert loader.epoch == 1000
