import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

import feedline as fl
from feedline.data.loader.seeds import forget_loaders
from feedline.data.rows import SeededDataset

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*fork")


@pytest.fixture(autouse=True)
def _no_earlier_loaders():
    forget_loaders()


class Noisy:
    def __init__(self, draw=lambda: torch.rand(()).item()):
        self.draw = draw

    def __len__(self):
        return 12

    def __getitem__(self, row):
        return self.draw()


def order(**options):
    loader = fl.Loader(range(12), 12, "sampler" not in options, **options)
    return next(iter(loader)).tolist()


def test_seed_none_draws_from_torch():
    torch.manual_seed(1)
    first, second = order(seed=None), order(seed=None)
    torch.manual_seed(1)
    assert order(seed=None) == first != second
    assert order(generator=torch.Generator().manual_seed(1)) == first


def test_a_samplers_generator_supplies_the_seed():
    def sampled(seed):
        generator = torch.Generator().manual_seed(seed)
        return order(sampler=RandomSampler(range(12), generator=generator), seed=None)

    assert sampled(1) == sampled(1) != sampled(2)


def test_a_state_brings_its_own_seed_unless_it_is_refused():
    first, second = (fl.Loader(range(12), 4, True, seed=None) for _ in range(2))
    next(batches := iter(first))
    own = second.state_dict()
    with pytest.raises(fl.StateMismatch):
        second.load_state_dict(first.state_dict() | {"data": 13})
    assert second.state_dict() == own
    second.load_state_dict(first.state_dict())
    assert torch.equal(torch.cat([*second, *second]), torch.cat([*batches, *first]))


@pytest.mark.parametrize(
    "make",
    [
        lambda: fl.Loader(range(12), 4, shuffle=True),
        lambda: fl.Loader(range(12), 4, sampler=RandomSampler(range(12))),
        lambda: fl.Loader(Noisy(), 4),
        lambda: fl.Loader(Noisy(random.random), 4, seed_rows=True),
        lambda: fl.Loader(Noisy(np.random.rand), 4, num_workers=1),
        lambda: fl.Loader((random.random() for _ in range(3)), num_workers=1),
        lambda: fl.Loader({"x": range(4)}, transform=lambda batch, rng: rng.normal(1)),
    ],
)
def test_repeating_a_default_stream_warns_once_in_a_trial(make):
    list(make())
    forget_loaders()
    list(make())
    with pytest.warns(UserWarning, match="repeats the order.*seed=None") as caught:
        list(make()), list(make())
    assert sum("repeats" in str(warning.message) for warning in caught) == 1


def test_ordinary_programs_are_not_warned():
    train = fl.Loader(Noisy(), 4, shuffle=True)
    list(fl.Loader(Noisy(), 4))
    for epoch in range(2):
        rebuilt = fl.Loader(range(7), shuffle=True)
        rebuilt.set_epoch(epoch)
        resumed = fl.Loader(Noisy(), 4, shuffle=True)
        resumed.load_state_dict(train.state_dict())
        intended = fl.Loader(Noisy(), 4, shuffle=True, seed=0)
        for loader in (train, rebuilt, resumed, intended, fl.Loader(range(12), 4, seed_rows=True)):
            assert list(loader)


def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


@pytest.mark.parametrize("seed_rows", [False, True])
def test_another_thread_seeds_nothing_and_warns_once(seed_rows):
    loader = fl.Loader(Noisy(), 4, seed_rows=seed_rows)
    torch.manual_seed(3)
    expected = [torch.rand(()).item() for _ in range(25)]
    torch.manual_seed(3)
    with warnings.catch_warnings(record=True, action="always") as caught:
        drawn = torch.cat(in_thread(lambda: [*loader, *loader])).tolist()
    assert [*drawn, torch.rand(()).item()] == expected
    assert ["num_workers=1" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(
    "sampler",
    [RandomSampler(range(12)), SubsetRandomSampler(range(12)), WeightedRandomSampler([1] * 12, 12)],
)
def test_with_a_worker_another_thread_gets_the_same_batches(sampler):
    def make():
        return fl.Loader(Noisy(), 12, sampler=sampler, num_workers=1, seed=1)

    def read(loader):
        return [(batch.tolist(), loader.current.rows.tolist()) for batch in loader]

    assert in_thread(read, make()) == read(make())


def test_another_thread_gives_a_cache_no_seeds_to_store_rows_under():
    class Storing(Noisy, SeededDataset):
        def read_seeded(self, rows, seeds):
            return ["stored"] * len(rows)

    loader = fl.Loader(Storing(lambda: "read through"))
    with pytest.warns(UserWarning, match="num_workers=1"):
        assert (loader.peek(), in_thread(loader.peek)) == (["stored"], ["read through"])


def test_a_loader_is_at_home_in_any_thread_that_built_it_or_inherited_it():
    def make():
        return fl.Loader(Noisy(), 12, seed=1)

    expected = make().peek()
    assert torch.equal(in_thread(lambda: make().peek()), expected)
    assert torch.equal(in_thread(make).peek(), expected)
