"""Generators that the user's data code owns are seeded, as the global ones are."""

import copy
import functools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from loader_states import as_released, details
from torch.utils.data import ConcatDataset, Subset

import feedline as fl
from feedline.common.own_generators import find_generators
from feedline.data.loader.seeds import TrialSeeds
from feedline.errors import ArgumentError

GLOBAL = random.Random()
WORKERS = {"num_workers": 2, "multiprocessing_context": "fork"}


class Shared:
    """As in MONAI, its generator belongs to the class."""

    R = np.random.RandomState()

    def __call__(self):
        return self.R.normal()


class Slotted:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = torch.Generator()
        self.generator.seed()

    def __call__(self):
        return torch.rand((), generator=self.generator).item()


class Lazy:
    generator = None

    def __call__(self):
        self.generator = self.generator or np.random.default_rng()
        return self.generator.random()


def closure():
    generator = np.random.Generator(np.random.Philox())
    return lambda: generator.random()


def from_global():
    return GLOBAL.gauss(0, 1)


DRAWS = {
    "method": lambda: random.Random().random,
    "numpy": lambda: functools.partial(np.random.default_rng().normal, 0),
    "legacy on PCG": lambda: np.random.RandomState(np.random.PCG64()).rand,
    "class": Shared,
    "slots": Slotted,
    "lazy": Lazy,
    "closure": closure,
    "global": lambda: from_global,
}


class Augmented:
    def __init__(self, draw):
        self.pipeline = {"steps": [draw]}

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.pipeline["steps"][0]()


def draws(dataset, batch_size=4, **options):
    loader = fl.Loader(dataset, batch_size, **{"seed": 0} | options)
    return [value for _ in range(2) for batch in loader for value in batch.tolist()]


@pytest.mark.usefixtures("shared_files")
@pytest.mark.parametrize("make", DRAWS.values(), ids=DRAWS)
@pytest.mark.slow
def test_a_row_draws_the_same_on_any_workers_and_ranks_and_from_a_cache(make):
    expected = draws(Augmented(make()))
    assert len(set(expected)) == 24
    assert draws(Augmented(make()), 3, **WORKERS) == expected
    assert (
        draws(Augmented(make()), None, global_batch_size=3, rank=1, world_size=3) == expected[1::3]
    )
    assert set(draws(Augmented(make()), seed=1)).isdisjoint(expected)
    data = fl.cached(Augmented(make()))
    assert [draws(copy.copy(data), size) for size in (4, 5)] == [expected] * 2
    assert make is Lazy or data.stats()["misses"] == 24


@pytest.mark.usefixtures("shared_files")
def test_the_parts_of_a_dataset_draw_the_same_with_and_without_a_cache():
    def joined(wrap):
        first, second = Augmented(closure()), wrap(Augmented(Slotted()))
        mix = fl.Loader(fl.Mix({"a": first, "b": second}, {"a": 1, "b": 1}), 8, seed=0, repeat=True)
        return draws(Subset(ConcatDataset([first, second]), range(20))), mix.peek().tolist()

    assert joined(fl.cached) == joined(lambda dataset: dataset)


@pytest.mark.usefixtures("shared_files")
def test_a_lasting_store_does_not_depend_on_a_generators_state(tmp_path):
    for _ in range(2):
        data = fl.cached(Augmented(closure()), folder=tmp_path / "store")
        assert (draws(data), data.stats()["misses"]) == (draws(Augmented(closure())), 24)


@pytest.mark.usefixtures("shared_files")
def test_a_static_row_that_draws_from_its_own_generator_is_refused():
    class Rarely(Augmented):
        def __getitem__(self, index):
            return super().__getitem__(index) if index == 9 else 0.0

    with pytest.raises(fl.DataError, match="Row 9 of the Rarely differed"):
        draws(fl.cached(Rarely(closure()), static=True))


def test_batched_reads_collate_functions_and_transforms_are_seeded_for_each_batch():
    class Batched(Augmented):
        def __getitems__(self, rows):
            assert len(rows) == 4
            return [self[row] for row in rows]

    def all_three(**options):
        draw, table = closure(), {"x": np.zeros(12)}
        return [
            *draws(Batched(draw), **options),
            *draws(range(12), collate_fn=lambda rows: torch.tensor([draw()]), **options),
            *draws(table, transform=lambda batch, rng: batch["x"][:1] + draw(), seed=1, **options),
        ]

    assert all_three(**WORKERS) == (expected := all_three())
    assert len(set(expected)) == len(expected)


SEEDED = [
    lambda seed: random.Random(seed).random,
    lambda seed: np.random.RandomState(seed).rand,
    lambda seed: np.random.default_rng(seed).random,
    lambda seed: np.random.default_rng([2**70, seed]).random,
    lambda seed: np.random.default_rng(np.random.SeedSequence(7).spawn(3)[seed]).random,
    lambda seed: functools.partial(torch.rand, (), generator=torch.Generator().manual_seed(seed)),
]


@pytest.mark.usefixtures("shared_files")
@pytest.mark.parametrize("make", SEEDED)
def test_datasets_that_were_seeded_apart_draw_apart_under_one_loader_seed(make, tmp_path):
    class Batched(Augmented):
        def __getitems__(self, rows):
            return [self[row] for row in rows]

    training, validation = draws(Augmented(make(0))), draws(Augmented(make(1)))
    assert set(training).isdisjoint(validation)
    assert set(draws(Batched(make(0)))).isdisjoint(draws(Batched(make(1))))
    for seed, expected in enumerate([training, validation]):
        assert draws(fl.cached(Augmented(make(seed)), folder=tmp_path / "store"), 3) == expected


ONE = np.random.default_rng(0)
UNTOLD = {
    "unseeded": lambda number: np.random.default_rng().random,
    "large seed": lambda number: random.Random(20240101 + number).random,
    "shared": lambda number: ONE.random,
    "lazy": lambda number: Lazy(),
}


class Sized(Augmented):
    def __init__(self, draw, size):
        super().__init__(draw)
        self.size = size

    def __len__(self):
        return self.size


@pytest.mark.parametrize("make", UNTOLD.values(), ids=UNTOLD)
def test_datasets_of_other_sizes_draw_apart_whatever_their_seeds(make):
    assert set(draws(Sized(make(0), 12))).isdisjoint(draws(Sized(make(1), 4)))


def test_a_dataset_that_has_grown_draws_as_it_does_after_a_resume():
    loader = fl.Loader(data := Sized(closure(), 4), 4, seed=0)
    data.size = 12
    assert torch.cat(list(loader)).tolist() == draws(Sized(closure(), 12))[:12]


@pytest.mark.usefixtures("shared_files")
@pytest.mark.parametrize("make", UNTOLD.values(), ids=UNTOLD)
@pytest.mark.parametrize("wrap", [copy.copy, fl.cached])
def test_two_datasets_that_would_give_the_same_random_rows_are_refused(make, wrap):
    training = fl.Loader(wrap(Augmented(make(0))), 4, shuffle=True, seed=0)
    validation = fl.Loader(wrap(Augmented(make(1))), 4, seed=0)
    list(training)
    with pytest.raises(ArgumentError, match=r"same random rows .* different seeds"):
        list(validation)


@pytest.mark.usefixtures("shared_files")
def test_two_loaders_of_one_seed_are_not_refused_if_their_rows_are_as_expected():
    def together(*datasets):
        first, second = [fl.Loader(each, 12, seed=0) for each in datasets]
        return [a.equal(b) for a, b in zip(first, second, strict=True)]

    def fixed(generator):
        return Augmented(lambda: generator.seed(1) or generator.random())

    def shifted(generator, by):
        return Augmented(lambda: generator.random() + by)

    data = Augmented(closure())
    assert together(data, fl.cached(data)) == [True]
    assert together(*[Augmented(random.Random(2**20).random) for _ in range(2)]) == [True]
    assert together(fixed(random.Random()), fixed(random.Random())) == [True]
    assert together(shifted(random.Random(), 0), shifted(random.Random(), 1)) == [False]


def test_augmented_rows_are_refused_as_two_views_but_not_in_two_orders():
    class Jittered(Augmented):
        def __getitem__(self, index):
            return index + super().__getitem__(index)

    first, second, in_order = (
        fl.Loader(Jittered(closure()), 12, shuffle=shuffle, seed=0)
        for shuffle in (True, True, False)
    )
    assert set(next(iter(first)).tolist()) != set(next(iter(in_order)).tolist())
    with pytest.raises(ArgumentError, match="same random rows"):
        list(second)


def test_a_datasets_seed_is_the_one_that_it_had_when_the_loader_was_built():
    def reseed(worker):
        generator.seed(worker)

    expected = draws(Augmented(random.Random(5).random))[:12]
    data = Augmented((generator := random.Random(5)).random)
    loader = fl.Loader(data, 4, seed=0, worker_init_fn=reseed, **WORKERS)
    data[0]
    assert torch.cat(list(loader)).tolist() == expected


def test_a_seed_that_was_drawn_does_not_count():
    """MONAI seeds its transforms with 32 bits that differ in each process."""
    assert draws(Augmented(SEEDED[1](2**31))) == draws(Augmented(np.random.RandomState().rand))


@pytest.mark.usefixtures("shared_files")
@pytest.mark.parametrize("make", SEEDED)
def test_generators_that_were_seeded_alike_still_draw_alike(make):
    class Segmentation(Augmented):
        def __getitem__(self, index):
            return torch.tensor([float(draw()) for draw in self.pipeline["steps"][0]])

    data = Segmentation([make(1), make(2), make(1)])
    image, other, mask = zip(*(expected := draws(data)), strict=True)
    assert image == mask
    assert len({*image, *other}) == 48
    assert draws(data, 3, **WORKERS) == draws(fl.cached(data)) == expected


def test_the_loop_draws_from_a_shared_generator_as_if_the_dataset_did_not():
    shared, alone = np.random.default_rng(3), np.random.default_rng(3)
    for _ in fl.Loader(Augmented(shared.random), 4, seed=0):
        assert shared.random() == alone.random()


@pytest.mark.parametrize("renews", [False, True])
def test_a_dataset_that_seeds_its_generator_from_the_index_stays_as_it_is(renews):
    class ByIndex(Augmented):
        def __getitem__(self, index):
            if renews or not hasattr(self, "generator"):
                self.generator = random.Random()
            self.generator.seed(index)
            return self.generator.random()

    assert draws(ByIndex(None)) == [random.Random(index).random() for index in range(12)] * 2


def test_the_search_visits_few_samples_unless_each_has_a_generator():
    class Sample:
        def __init__(self, generator):
            self.generator = generator

    one, many = random.Random(), [Sample(random.Random()) for _ in range(300)]
    assert find_generators([*[Sample(one) for _ in range(300)], *many]) == [one]
    assert len(find_generators(many)) == 300
    assert find_generators([random.random, np.random.rand, random.SystemRandom()]) == []


def test_a_resume_draws_what_the_whole_run_does():
    state = json.loads((Path(__file__).parent / "samples/state-version-4.json").read_text())
    saved, resumed = (fl.Loader(Augmented(random.Random().random), 4, seed=0) for _ in range(2))
    next(batches := iter(saved))
    assert saved.state_dict() == state
    resumed.load_state_dict(state)
    assert torch.cat(list(resumed)).tolist() == (rest := torch.cat(list(batches)).tolist())
    assert rest[0] == 0.8489735666456147


def test_a_released_state_leaves_the_generators_alone_for_good():
    state = as_released(fl.Loader(range(12), 4, seed=0).state_dict())
    for _ in range(2):
        loader, alone = fl.Loader(Augmented(random.Random(5).random), 4, seed=0), random.Random(5)
        loader.load_state_dict(state)
        assert torch.cat(list(loader)).tolist() == [alone.random() for _ in range(12)]
        state = loader.state_dict()


def test_a_released_state_that_is_refused_changes_nothing():
    loader = fl.Loader(Augmented(closure()), 4, seed=0)
    with pytest.raises(fl.StateMismatch):
        loader.load_state_dict(as_released(fl.Loader(range(13), 4, seed=0).state_dict()))
    assert torch.cat(list(loader)).tolist() == draws(Augmented(closure()))[:12]


def test_a_run_of_an_earlier_release_leaves_the_generators_alone():
    loader, alone = fl.Loader(Augmented(random.Random(5).random), 4, seed=0), random.Random(5)
    with TrialSeeds(None).applied():
        assert torch.cat(list(loader)).tolist() == [alone.random() for _ in range(12)]
        assert details(loader.state_dict())["released"]
