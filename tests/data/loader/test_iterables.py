import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import feedline as fl


class Count(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, 11, info.num_workers) if info else range(11))


class Shuffling(IterableDataset):
    def __iter__(self):
        return iter(random.sample(range(11), 11))

    def __len__(self):
        return 11


def rows(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("drop_last", [False, True])
def test_batches_are_those_of_torch(workers, drop_last):
    options = {"num_workers": workers, "drop_last": drop_last}
    assert rows(fl.Loader(Count(), 4, **options)) == rows(DataLoader(Count(), 4, **options))


def test_ranks_split_one_stream_and_take_equal_steps():
    expected = rows(fl.Loader(Shuffling(), 5, seed=0))
    ranks = [
        fl.Loader(Shuffling(), global_batch_size=5, rank=r, world_size=2, seed=0) for r in (0, 1)
    ]
    found = [
        [row for part, r in zip(parts, ranks, strict=True) if r.current.weight for row in part]
        for parts in zip(*ranks, strict=True)
    ]
    assert found == expected
    assert rows(fl.Loader(Count(), 11, rank=1, world_size=2, sharded=True, seed=0)) == [
        list(range(11))
    ]


@pytest.mark.parametrize(("dataset", "workers"), [(Shuffling(), 0), (Count(), 2)])
@pytest.mark.parametrize("steps", [1, 3])
def test_resuming_reads_past_what_was_delivered(dataset, workers, steps):
    plain, first, second = (fl.Loader(dataset, 4, num_workers=workers, seed=0) for _ in range(3))
    expected = rows(plain) + rows(plain)
    seen = rows(islice(first, steps))
    second.load_state_dict(first.state_dict())
    while second.epoch < 2:
        seen += rows(second)
    assert seen == expected
    assert second.state_dict() == plain.state_dict()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_stream_that_shuffles_by_its_workers_seed_resumes_in_any_epoch(persistent):
    class BySeed(IterableDataset):
        def __iter__(self):
            return iter(random.Random(get_worker_info().seed).sample(range(11), 11))

    options = {"num_workers": 1, "persistent_workers": persistent, "seed": 0}
    first, second = (fl.Loader(BySeed(), 4, **options) for _ in range(2))
    assert (rows(first) == rows(first)) == persistent
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    assert rows(second) + rows(second) == rows(batches) + rows(first)


@pytest.mark.parametrize("initial", [{}, {"salt": 42}])
def test_an_epoch_that_the_user_sets_is_followed_under_any_name(initial):
    class Salted(IterableDataset):
        def set_epoch(self, number):
            self.doubled = 2 * number
            self.salt = number

        def __iter__(self):
            yield self.salt

    vars(stream := Salted()).update(initial)
    loader = fl.Loader(stream)
    assert loader.epoch == 0
    for epoch in (1, 7, 7, 2):
        stream.set_epoch(epoch)
        assert rows(loader) == [[epoch]]
    assert rows(loader) == [[3]]


def test_a_position_among_workers_needs_as_many_of_them():
    next(iter(saved := fl.Loader(Count(), 2, num_workers=2)))
    with pytest.raises(fl.StateMismatch, match=r"workers.* 2 in the saved state, but 1"):
        fl.Loader(Count(), 2).load_state_dict(saved.state_dict())


@pytest.mark.parametrize("make", [np.zeros, torch.zeros])
def test_reading_ahead_overwrites_no_batch_in_a_buffer_that_is_refilled(make):
    def refill(samples):
        buffer[:] = samples[0]
        return {"x": buffer}

    class Batches(IterableDataset):
        def __iter__(self):
            return (refill([row]) for row in range(11))

    buffer = make(2)
    for loader in (fl.Loader(Batches(), None), fl.Loader(Count(), 1, collate_fn=refill)):
        assert [batch["x"].tolist() for batch in loader] == [[row, row] for row in range(11)]


def test_peek_loses_no_row_of_a_generator():
    loader = fl.Loader(iter(range(5)), 2)
    assert loader.peek().zero_().tolist() == [0, 0]
    batches = iter(loader)
    assert rows([next(batches), loader.peek(), *batches]) == [[0, 1], [2, 3], [2, 3], [4]]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_the_dataset_is_told_the_epoch(options):
    class Epochs(IterableDataset):
        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            yield self.epoch

    loader = fl.Loader(Epochs(), repeat=True, **options)
    assert rows(islice(loader, 3)) == [[0], [1], [2]]


def test_a_known_length_allows_len_and_seek():
    loader = fl.Loader(Shuffling(), 4)
    expected = rows(loader) + rows(loader)
    loader.seek(4)
    assert (len(loader), rows(loader)) == (3, expected[4:])
    with pytest.raises(TypeError, match="no length"):
        len(fl.Loader(Count()))
    with pytest.raises(fl.FeedlineError, match="Cannot seek to step 4"):
        fl.Loader(Count()).seek(4)


def test_dtypes_devices_and_gather_apply():
    batch = fl.Loader(Count(), 4, dtypes=torch.half, device="meta").peek()
    assert (batch.dtype, batch.is_meta) == (torch.half, True)
    loader = fl.Loader(Count(), 4)
    assert loader.gather(list(loader)).tolist() == list(range(11))


def test_an_order_needs_indices():
    with pytest.raises(fl.FeedlineError, match=r"shuffle=True needs.*Count"):
        fl.Loader(Count(), shuffle=True)


@pytest.mark.parametrize("size", [4, 11, 25])
def test_repeat_gives_full_batches_across_epochs(size):
    plain = fl.Loader(Shuffling(), 11, seed=0)
    expected = torch.cat([batch for _ in range(size) for batch in plain]).view(11, size).tolist()
    loader, states = fl.Loader(Shuffling(), size, repeat=True, seed=0), []
    assert [
        b.tolist() for b in islice(loader, 11) if not states.append(loader.state_dict())
    ] == expected
    for step, state in enumerate(states, 1):
        assert (state["epoch"], state["offset"], state["step"]) == (*divmod(step * size, 11), step)
        resumed, sought = (fl.Loader(Shuffling(), size, repeat=True, seed=0) for _ in range(2))
        resumed.load_state_dict(state)
        sought.seek(step)
        assert (
            rows(islice(resumed, 11 - step)) == rows(islice(sought, 11 - step)) == expected[step:]
        )


def test_repeat_resumes_the_draws_of_a_stream():
    class Noise(IterableDataset):
        def __iter__(self):
            return (random.random() for _ in range(11))

    first, second = (fl.Loader(Noise(), 4, repeat=True) for _ in range(2))
    list(islice(first, 4))
    second.load_state_dict(first.state_dict())
    assert rows(islice(second, 4)) == rows(islice(first, 4))


def test_repeat_fills_each_workers_last_batch():
    epoch = [[0, 2, 4, 6], [1, 3, 5, 7], [8, 10, 0, 2], [9, 1, 3, 5]]
    loader = fl.Loader(Count(), 4, repeat=True, num_workers=2, persistent_workers=True)
    assert rows(islice(loader, 8)) == epoch * 2
    assert loader.epoch == 2
