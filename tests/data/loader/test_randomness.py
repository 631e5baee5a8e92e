import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import RandomSampler

import feedline as fl


def draws():
    return [random.random(), np.random.rand(), np.random.randn(), torch.rand(1).item()]


class Noisy:
    def __len__(self):
        return 12

    def __getitem__(self, row):
        return torch.tensor(draws())


def drawn(draw, rows=20_000, **options):
    loader = fl.Loader({"x": np.zeros(rows)}, rows, transform=lambda _, rng: draw(rng), **options)
    return loader.peek()


def test_the_draws_have_their_distributions():
    normal, uniform, integers = drawn(
        lambda rng: (rng.normal((20_000, 3)), rng.uniform(20_000), rng.integers(-2, 3, [20_000]))
    )
    assert (normal.dtype, uniform.dtype, integers.dtype) == (torch.float32,) * 2 + (torch.int64,)
    torch.testing.assert_close(normal.T.cov(), torch.eye(3), atol=0.04, rtol=0)
    assert (normal.abs() < 1).float().mean() == pytest.approx(0.683, abs=0.01)
    assert 0 <= uniform.min() < uniform.max() < 1
    assert uniform.histc(4).tolist() == pytest.approx([5000] * 4, rel=0.05)
    assert (integers + 2).bincount().tolist() == pytest.approx([4000] * 5, rel=0.05)


def test_draws_differ_by_call_epoch_and_seed():
    def twice(batch, rng):
        return torch.cat([rng.uniform(4), rng.uniform(4)])

    loaders = [fl.Loader(range(4), 4, seed=seed, transform=twice) for seed in (0, 1)]
    values = torch.cat([batch for loader in loaders * 2 for batch in loader])
    assert len(values.unique()) == 32


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda rng: rng.normal((3, 4)), r"\(3, 4\), but the batch has 4 rows"),
        (lambda rng: rng.integers(5, 5, 4), "5 and 5"),
    ],
)
def test_bad_draws_are_named(draw, message):
    with pytest.raises(fl.FeedlineError, match=message):
        drawn(draw, rows=4)


@pytest.mark.parametrize("seed_rows", [False, True])
def test_workers_and_resume_change_no_draw_of_a_dataset(seed_rows):
    plain = fl.Loader(Noisy(), 3, seed_rows=seed_rows, seed=0)
    expected = torch.cat([*plain, *plain])
    assert len(expected.unique()) == expected.numel()
    first, second = (
        fl.Loader(Noisy(), 3, seed_rows=seed_rows, num_workers=n, seed=0) for n in (2, 0)
    )
    seen = list(islice(first, 2))
    second.load_state_dict(first.state_dict())
    assert torch.equal(torch.cat([*seen, *second, *second]), expected)


@pytest.mark.parametrize("sharded", [False, True])
def test_ranks_draw_differently(sharded):
    ranks = [fl.Loader(Noisy(), 3, rank=r, world_size=2, sharded=sharded).peek() for r in (0, 1)]
    assert len(torch.cat(ranks).unique()) == 24


def test_seed_rows_makes_the_world_size_change_nothing():
    ranks = [fl.Loader(Noisy(), 2, seed_rows=True, rank=r, world_size=3, seed=0) for r in range(3)]
    found = torch.cat([part for parts in zip(*ranks, strict=True) for part in parts])
    assert torch.equal(found, fl.Loader(Noisy(), 12, seed_rows=True, seed=0).peek())


@pytest.mark.parametrize(
    "make",
    [
        lambda: fl.Loader(Noisy(), 4, shuffle=True, seed=0),
        lambda: fl.Loader(Noisy(), 4, sampler=RandomSampler(range(12)), num_workers=1, seed=0),
        lambda: fl.Loader((draws() for _ in range(12)), 4, seed=0),
        lambda: fl.Loader({"x": range(12)}, 4, transform=lambda *_: draws(), seed=0),
    ],
)
@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_the_callers_generators_are_left_untouched(make, kind):
    def run(steps):
        random.seed(1), np.random.set_bit_generator(kind(1)), torch.manual_seed(1)
        # One normal value in each step, so that NumPy holds a spare in every other one.
        return [draws() for _ in steps()] + [np.random.rand(700).tolist(), draws()]

    original = np.random.get_bit_generator()
    try:
        assert run(make) == run(lambda: range(3))
    finally:
        np.random.set_bit_generator(original)
