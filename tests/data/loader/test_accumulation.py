from itertools import islice, product

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

import feedline as fl
from feedline.data.loader.access import watch


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(13))

    def __len__(self):
        return 13


def described(loader):
    return [(b.tolist(), loader.current.step, loader.current.sync) for b in loader]


@pytest.mark.parametrize(("data", "workers"), [*product([range(13), Stream()], [0, 1])])
def test_each_rank_gets_equally_many_micro_batches(data, workers):
    def rank(number):
        options = {"rank": number, "world_size": 2, "num_workers": workers}
        return fl.Loader(data, 2, global_batch_size=9, **options)

    assert described(rank(0)) == [
        ([0, 1], 0, False),
        ([2, 3], 0, False),
        ([4], 0, True),
        ([9, 10], 1, True),
    ]
    assert described(rank(1)) == [
        ([5, 6], 0, False),
        ([7], 0, False),
        ([8], 0, True),
        ([11, 12], 1, True),
    ]


@pytest.mark.parametrize("order", [None, fl.Grouped(np.arange(11) % 2)])
@pytest.mark.parametrize("even", [True, False])
def test_micro_batches_make_up_the_global_batches(order, even):
    for world_size, micro, size in product([1, 2, 3], [1, 2, 5], [2, 7]):
        options = {"global_batch_size": size, "order": order, "seed": 1, "even": even}
        expected = [b["x"].tolist() for b in fl.Loader({"x": range(11)}, **options)]
        found, weights, lengths = [[] for _ in expected], np.zeros(len(expected)), set()
        for rank in range(world_size):
            loader = fl.Loader({"x": range(11)}, micro, rank=rank, world_size=world_size, **options)
            seen = [loader.current for batch in loader if len(batch["x"]) <= micro]
            assert len(seen) == len(loader)
            assert [c.step for c in seen if c.sync] == sorted({c.step for c in seen})
            lengths.add(len(seen))
            for current in seen:
                found[current.step] += current.rows.tolist()
                weights[current.step] += current.weight / world_size
        assert (found, weights) == (expected, pytest.approx(1))
        assert len(lengths) == 1 or not even


def test_a_rows_draws_do_not_depend_on_the_micro_batches():
    def noise(size):
        options = {"global_batch_size": 7, "transform": lambda b, rng: rng.normal(len(b))}
        return torch.cat(list(fl.Loader(range(13), size, seed=0, **options)))

    assert torch.equal(noise(2), noise(None))


@pytest.mark.parametrize(("data", "count"), [*product([range(13), Stream()], [None, len])])
def test_a_state_between_two_syncs_points_to_the_start_of_the_global_batch(data, count):
    def make():
        return fl.Loader(data, 2, global_batch_size=5, count=count)

    expected = described(make())
    for delivered, start in enumerate([0, 0, 3, 3, 3, 6, 6], 1):
        first, second = make(), make()
        list(islice(first, delivered))
        second.load_state_dict(first.state_dict())
        assert described(second) == expected[start:]
        assert described(first)[0] == ([0, 1], 3, False)
    second.seek(1)
    assert described(second) == expected[3:]


def test_peek_shows_the_next_micro_batch():
    loader = fl.Loader(range(5), 2, global_batch_size=4)
    assert [loader.peek().tolist() for _ in loader] == [[2, 3], [4], [0, 1]]
    stream = fl.Loader(Stream(), 2, global_batch_size=4)
    with pytest.raises(fl.FeedlineError, match="between the micro-batches"):
        [stream.peek() for _ in stream]


def test_counts_replace_rows_in_the_weight():
    loader = fl.Loader([0, 1, 3, 0, 0, 0], 1, global_batch_size=3, count=torch.sum)
    found = [(loader.current.rows.item(), loader.current.weight) for _ in loader]
    assert found == list(enumerate([0, 0.25, 0.75, 0, 0, 0]))


def test_a_watcher_hears_of_each_global_batch_once():
    class Offsets(list):
        def before_batch(self, **where):
            self.append(loader.state_dict()["offset"])

    watch(loader := fl.Loader(range(13), 2, global_batch_size=5), heard := Offsets())
    list(loader)
    assert heard == [0, 5, 10]
