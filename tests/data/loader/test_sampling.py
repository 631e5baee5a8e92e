from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, WeightedRandomSampler

import feedline as fl
from feedline import samplers


class InPlace:
    """Shuffles one list again and again, so that each pass depends on all before it."""

    def __init__(self):
        self.rows = list(range(12))

    def __iter__(self):
        np.random.shuffle(self.rows)
        return iter(self.rows)

    def __len__(self):
        return 12


SAMPLERS = [
    lambda: {"sampler": RandomSampler(range(12), generator=torch.Generator()), "batch_size": 4},
    lambda: {"sampler": WeightedRandomSampler(range(1, 13), 12), "batch_size": 4},
    lambda: {"sampler": samplers.ReproducibleShuffleSampler(range(12), 1), "batch_size": 4},
    lambda: {"sampler": InPlace(), "batch_size": 4},
    lambda: {"batch_sampler": BatchSampler(InPlace(), 4, drop_last=False)},
]


def rows(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("options", SAMPLERS)
def test_a_sampler_is_replayed_for_resume_peek_and_rewinding(options):
    loader = fl.Loader(range(12), seed=0, **options())
    epochs = [rows(loader) for _ in range(3)]
    assert epochs[0] != epochs[1] != epochs[2]

    loader = fl.Loader(range(12), seed=0, **options())
    assert loader.peek().tolist() == epochs[0][0]
    assert rows(loader) + rows(islice(loader, 1)) == epochs[0] + epochs[1][:1]
    state = loader.state_dict()
    for resumed in (fl.Loader(range(12), seed=0, **options()), loader):
        resumed.load_state_dict(state)
        assert rows(resumed) + rows(resumed) == epochs[1][1:] + epochs[2]


def test_a_distributed_sampler_is_told_the_epoch_and_not_sharded_again():
    def make(world_size):
        sampler = BatchSampler(DistributedSampler(range(12), world_size, 1), 2, False)
        return fl.Loader(range(12), batch_sampler=sampler, rank=1, world_size=world_size)

    loader, plain = make(2), DistributedSampler(range(12), 2, 1)
    for epoch in range(2):
        plain.set_epoch(epoch)
        assert torch.cat(list(loader)).tolist() == list(plain)
    with pytest.raises(fl.StateMismatch, match=r"world size of 2.*world size of 3"):
        make(3).load_state_dict(loader.state_dict())


def test_an_endless_sampler_resumes_far_past_the_length_of_the_data():
    def make():
        sampler = samplers.RepeatSampler(samplers.ReproducibleShuffleSampler(range(7), 0))
        return fl.Loader(
            {"row": np.arange(7)}, 100, sampler=sampler, transform=lambda b, _: b["row"]
        )

    first, second = make(), make()
    batches = iter(first)
    list(islice(batches, 25))
    second.load_state_dict(first.state_dict())
    assert rows(islice(second, 3)) == rows(islice(batches, 3))


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("batch_sampler", lambda n: BatchSampler(range(12), n, False), "2 in the saved.*but 4"),
        ("batch_sampler", lambda n: np.arange(12).reshape(-1, n).tolist(), "order"),
        ("sampler", lambda n: np.roll(range(12), n), "order"),
        ("sampler", lambda n: range(n, 12), "from 2 to 12.*from 4 to 12"),
        ("sampler", lambda n: DistributedSampler(range(12), 1, 0, seed=n), "seed 2.*seed 4"),
        ("sampler", lambda n: samplers.ReproducibleShuffleSampler(range(12), n), "seed 2.*seed 4"),
    ],
)
def test_a_changed_sampler_is_refused_rather_than_rows_skipped(name, make, message):
    saved, same, other = (fl.Loader(range(12), **{name: make(n)}) for n in (2, 2, 4))
    next(batches := iter(saved))
    same.load_state_dict(state := saved.state_dict())
    assert rows(same) == rows(batches)
    with pytest.raises(fl.StateMismatch, match=message):
        other.load_state_dict(state)


def test_ranks_with_lists_of_their_own_agree_on_the_state():
    options = {"sharded": True, "world_size": 2}
    first, second = (fl.Loader(range(4), sampler=[r, r + 2], rank=r, **options) for r in (0, 1))
    assert first.state_dict() == second.state_dict()


def test_peek_loses_no_row_of_a_sampler_that_is_used_up():
    loader = fl.Loader(range(5), 2, sampler=(row for row in range(5)))
    assert rows([loader.peek(), *loader]) == [[0, 1], [0, 1], [2, 3], [4]]


def test_a_sampler_may_give_keys_of_any_kind():
    class Lookup:
        def __getitem__(self, key):
            return sum(key)

    assert rows(fl.Loader(Lookup(), 2, sampler=[(1, 2), (3, 4), (5, 6)])) == [[3, 7], [11]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": [0, 3]}, "row 3, but the data has 3 rows"),
        ({"sampler": [[0, 1]]}, "batch_sampler"),
        ({"batch_sampler": [[0], []]}, "Batch 1.*no rows"),
        ({"batch_sampler": [0, 1]}, "yields 0.*sampler="),
    ],
)
def test_bad_indices_are_named(options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        list(fl.Loader({"x": [1, 2, 3]}, **options))
