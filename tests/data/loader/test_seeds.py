import copy
import json
import pickle
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from default_seeds import LOADERS, following
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

import feedline as fl
from feedline.data.loader import seeds
from feedline.data.rows import SeededDataset

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*fork")


class Noisy:
    def __init__(self, draw=lambda: torch.rand(()).item()):
        self.draw = draw

    def __len__(self):
        return 12

    def __getitem__(self, row):
        return self.draw()


def rows(loader):
    return torch.cat(list(loader)).tolist()


def seeded(seed):
    return torch.Generator().manual_seed(seed)


PROGRAMS = {
    "shuffle": lambda kind, seed: kind(range(12), 4, shuffle=True),
    "augmentation": lambda kind, seed: kind(Noisy(), 4),
    "sampler": lambda kind, seed: kind(range(12), 4, sampler=RandomSampler(range(12))),
    "generator": lambda kind, seed: kind(range(12), 4, shuffle=True, generator=seeded(seed)),
    "sampler's generator": lambda kind, seed: kind(
        range(12), 4, sampler=RandomSampler(range(12), generator=seeded(seed))
    ),
    "both generators": lambda kind, seed: kind(
        range(12),
        4,
        sampler=WeightedRandomSampler([1] * 12, 12, generator=seeded(seed)),
        generator=seeded(0),
    ),
}


@pytest.mark.parametrize("make", PROGRAMS.values(), ids=PROGRAMS)
def test_the_same_passes_are_equal_as_with_a_dataloader(make):
    def equalities(kind):
        passes = []
        for torchs, own in [(1, 1), (1, 1), (2, 1), (1, 2)]:
            torch.manual_seed(torchs)
            loader = make(kind, own)
            passes += [rows(loader), rows(loader), rows(make(kind, own))]
        return [passes.index(each) for each in passes]

    assert equalities(fl.Loader) == equalities(DataLoader)


@pytest.mark.parametrize("kind", [fl.Loader, DataLoader])
def test_seeding_torch_only_after_building_decides_the_order(kind):
    def script(seed):
        torch.seed()
        loaders = [kind(range(12), 4, shuffle=True) for _ in range(2)]
        torch.manual_seed(seed)
        return list(map(rows, loaders))

    def in_new_process(seed):
        with patch.object(seeds, "_unseeded_loaders", count()):
            return script(seed)

    first, second = in_new_process(1)
    assert in_new_process(1) == [first, second] != in_new_process(2)
    assert first != second


def test_a_loader_draws_once_and_so_no_more_than_a_dataloader():
    def next_draw(kind, passes):
        torch.manual_seed(1)
        loader = kind(range(4))
        for _ in range(passes):
            list(loader)
        return torch.rand(()).item()

    assert next_draw(fl.Loader, 0) == next_draw(fl.Loader, 3) == next_draw(DataLoader, 1)


def test_a_copy_has_the_same_order():
    loader = fl.Loader(range(12), 4, shuffle=True)
    copies = copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))
    assert list(map(rows, copies)) == [rows(loader)] * 2


def test_ranks_without_a_store_have_the_seed_0_unless_they_continue_a_pickle(monkeypatch):
    fresh, begun = (fl.Loader(range(12), 4, shuffle=True) for _ in range(2))
    next(iter(begun))
    seed, pickled = begun.state_dict()["seed"], pickle.dumps(begun)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert [each.state_dict()["seed"] for each in (fresh, pickle.loads(pickled))] == [0, seed]


@pytest.mark.parametrize("options", [{}, {"seed": None}])
def test_a_state_brings_its_own_seed_unless_it_is_refused(options):
    first, second = (fl.Loader(range(12), 4, True, **options) for _ in range(2))
    next(batches := iter(first))
    own = second.state_dict()
    with pytest.raises(fl.StateMismatch):
        second.load_state_dict(fl.Loader(range(13), 4, True, **options).state_dict())
    assert second.state_dict() == own
    second.load_state_dict(first.state_dict())
    assert torch.equal(torch.cat([*second, *second]), torch.cat([*batches, *first]))


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("release", ["769c6ca", "7dfb5af"])
def test_a_released_state_with_the_default_seed_continues_as_it_did(release, name):
    sample = Path(__file__).parent / f"samples/default-seeds-{release}.json"
    stored, loader = json.loads(sample.read_text())[name], LOADERS[name]()
    loader.load_state_dict(stored["state"])
    assert following(loader, loader) == stored["batches"]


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


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.empty(1).normal_()])
def test_another_thread_is_warned_of_any_global_generator(draw):
    with pytest.warns(UserWarning, match="num_workers=1"):
        in_thread(fl.Loader(Noisy(draw)).peek)


def test_another_thread_is_not_warned_of_the_training_threads_draws():
    inside, drawn = threading.Event(), threading.Event()

    def wait():
        inside.set()
        return torch.tensor(drawn.wait(60)).float()

    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, fl.Loader(Noisy(wait), 4, shuffle=True))
        assert inside.wait(60)
        torch.rand(())
        drawn.set()
        assert len(reading.result()) == 3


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
    assert (loader.peek(), in_thread(loader.peek)) == (["stored"], ["read through"])


def test_a_loader_is_at_home_in_any_thread_that_built_it_or_inherited_it():
    def make():
        return fl.Loader(Noisy(), 12, seed=1)

    expected = make().peek()
    assert torch.equal(in_thread(lambda: make().peek()), expected)
    assert torch.equal(in_thread(make).peek(), expected)
