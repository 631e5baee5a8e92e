import pickle
from itertools import count, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from feedline import Table
from feedline.errors import ArgumentError
from feedline.samplers import (
    DatasetWithIndex,
    DistributedBatchSampler,
    DistributedSampler,
    RepeatBatchSampler,
    RepeatSampler,
    ReproducibleShuffleBatchSampler,
    ReproducibleShuffleSampler,
    SkipBatchSampler,
    SkipSampler,
)


def first(n, sampler):
    return list(islice(sampler, n))


def batches(rows, size):
    return BatchSampler(range(rows), size, drop_last=False)


def test_item_i_goes_to_rank_i_mod_the_number_of_ranks():
    shards = [DistributedSampler(SequentialSampler(range(11)), 3, rank) for rank in range(3)]
    assert [list(shard) for shard in shards] == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8]]
    assert [len(shard) for shard in shards] == [4, 4, 3]


def test_ranks_get_whole_batches_in_turn():
    shards = [DistributedBatchSampler(batches(9, 2), 2, rank) for rank in range(2)]
    assert [list(shard) for shard in shards] == [[[0, 1], [4, 5], [8]], [[2, 3], [6, 7]]]
    assert [len(shard) for shard in shards] == [3, 2]


@pytest.mark.parametrize(
    ("shuffle", "inner"),
    [(ReproducibleShuffleSampler, range(9)), (ReproducibleShuffleBatchSampler, batches(17, 2))],
)
def test_each_pass_is_the_next_shuffle_of_one_random_state(shuffle, inner):
    sampler, rng = shuffle(inner, seed=7), np.random.RandomState(7)
    for _ in range(3):
        expected = list(inner)
        rng.shuffle(expected)
        assert list(sampler) == expected
    assert len(sampler) == 9


def test_the_order_does_not_depend_on_loader_workers():
    def epochs(workers):
        sampler = ReproducibleShuffleBatchSampler(batches(12, 2), seed=1)
        loader = DataLoader(range(12), batch_sampler=sampler, num_workers=workers)
        return [batch.tolist() for _ in range(2) for batch in loader]

    assert epochs(1) == epochs(0)


def test_a_pickled_shuffle_goes_on_with_its_next_pass():
    sampler = ReproducibleShuffleSampler(range(20), seed=3)
    list(sampler)
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler)


def test_repeat_runs_on_across_passes():
    assert first(7, RepeatSampler(range(3))) == [0, 1, 2, 0, 1, 2, 0]
    assert first(3, RepeatBatchSampler(batches(3, 2))) == [[0, 1], [2], [0, 1]]


def test_skip_applies_to_every_pass_and_shortens_it():
    sampler = SkipSampler(range(5), 3)
    assert (list(sampler), list(sampler), len(sampler)) == ([3, 4], [3, 4], 2)
    assert list(SkipBatchSampler(batches(5, 2), 2)) == [[4]]
    assert (list(SkipSampler(range(5), 9)), len(SkipSampler(range(5), 9))) == ([], 0)


def test_an_endless_chain_has_the_length_of_one_pass():
    rows = SkipSampler(RepeatSampler(range(12)), 100)
    steps = SkipBatchSampler(BatchSampler(DistributedSampler(rows, 2, 0), 3, False), 50)
    assert (len(rows), len(steps)) == (12, 2)


@settings(deadline=None, derandomize=True)
@given(rows=st.integers(1, 30), seen=st.integers(0, 90), ranks=st.integers(1, 5))
def test_a_chain_resumes_the_same_stream_on_any_number_of_ranks(rows, seen, ranks):
    def stream():
        return RepeatSampler(ReproducibleShuffleSampler(range(rows), seed=5))

    shards = [DistributedSampler(SkipSampler(stream(), seen), ranks, r) for r in range(ranks)]
    resumed = [row for step in first(10, zip(*shards, strict=True)) for row in step]
    assert resumed == first(seen + 10 * ranks, stream())[seen:]


class EndlessWithLength:
    def __iter__(self):
        return count()

    def __len__(self):
        return 4


@pytest.mark.parametrize("shuffle", [ReproducibleShuffleSampler, ReproducibleShuffleBatchSampler])
@pytest.mark.parametrize(
    "endless",
    [
        RepeatSampler(range(3)),
        RepeatBatchSampler(batches(4, 2)),
        SkipBatchSampler(BatchSampler(DistributedSampler(RepeatSampler([1]), 2, 0), 2, False), 1),
        count(),
        SkipSampler(count(), 1),
        EndlessWithLength(),
    ],
)
def test_shuffling_an_endless_sampler_is_an_error(shuffle, endless):
    with pytest.raises(ArgumentError, match="endless"):
        next(iter(shuffle(endless, seed=0)))


@pytest.mark.parametrize("inner", [[], iter([1, 2]), DistributedSampler(range(1), 2, 1)])
def test_repeating_nothing_is_an_error(inner):
    with pytest.raises(ArgumentError, match="yields nothing"):
        first(3, RepeatSampler(inner))


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (DistributedSampler, (2, 2), "rank is 2, but must be a whole number from 0 to 1"),
        (DistributedBatchSampler, (2, -1), "rank is -1"),
        (DistributedSampler, (0, 0), "num_workers is 0"),
        (SkipSampler, (-1,), "skip is -1"),
        (SkipBatchSampler, (1.5,), "skip is 1.5"),
        (ReproducibleShuffleSampler, (None,), "seed is None"),
    ],
)
def test_a_bad_argument_is_named_with_its_value(kind, arguments, message):
    with pytest.raises(ArgumentError, match=message):
        kind(range(4), *arguments)


@pytest.mark.parametrize("as_table", [False, True])
def test_batches_tell_their_rows(as_table):
    data = Table({"x": np.arange(5) * 10}) if as_table else [{"x": 10 * i} for i in range(5)]
    dataset = DatasetWithIndex(data)
    loader = DataLoader(dataset, batch_size=2, sampler=DistributedSampler(range(5), 2, 0))
    seen = [(rows.tolist(), batch["x"].tolist()) for rows, batch in loader]
    assert seen == [([0, 2], [0, 20]), ([4], [40])]
    assert (len(dataset), dataset[3][0], dataset[3][1]["x"]) == (5, 3, 30)
