import pickle
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import feedline as fl

pytestmark = pytest.mark.filterwarnings("error", "ignore:This loader repeats")


def make(**options):
    return fl.Loader(range(10), 4, shuffle=True, **{"seed": 0} | options)


def rows(batches):
    return [batch.tolist() for batch in batches]


@pytest.fixture(scope="module")
def epochs():
    loader = make()
    return [rows(loader) for _ in range(4)]


def test_each_pass_is_a_new_epoch(epochs):
    assert len({str(epoch) for epoch in epochs}) == 4
    assert rows(make(seed=1)) not in epochs


def test_a_pass_begins_at_its_first_batch(epochs):
    loader = make()
    iter(loader), iter(loader)
    assert rows(loader) == epochs[0]


def test_a_pass_left_early_stays_open_until_another_begins(epochs):
    loader = make()
    next(iter(loader))
    assert (loader.epoch, loader.state_dict()["offset"]) == (0, 4)
    assert rows(loader) == epochs[1]
    assert (loader.current.epoch, loader.current.step, loader.epoch) == (1, 5, 2)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_an_older_pass_runs_on_and_the_newest_owns_the_position(epochs, options):
    loader, outer, inner = make(**options), [], []
    for batch in loader:
        assert (loader.current.epoch, loader.current.rows.tolist()) == (0, batch.tolist())
        outer.append(batch)
        inner.append(rows(loader))
    assert [rows(outer), *inner] == epochs
    assert (loader.epoch, loader.gather(outer).tolist()) == (4, list(range(10)))


def test_a_closed_pass_ends_and_keeps_its_position():
    batches = iter(loader := make())
    next(batches), batches.close()
    assert (list(batches), loader.state_dict()["offset"]) == ([], 4)


def test_peek_shows_the_next_batch_and_moves_nothing(epochs):
    loader = make()
    peeked, seen = [loader.peek()], []
    for batch in loader:
        seen.append(batch)
        peeked.append(loader.peek())
    assert rows(seen) == epochs[0]
    assert rows(peeked) == epochs[0] + epochs[1][:1]
    assert rows(loader) == epochs[1]


def test_set_epoch_is_reached_through_the_sampler_too(epochs):
    loader = make()
    loader.sampler.set_epoch(2)
    assert rows(loader) + rows(loader) == epochs[2] + epochs[3]
    loader.set_epoch(1)
    assert (loader.epoch, rows(loader), loader.current.step) == (1, epochs[1], 5)


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_set_epoch_keeps_a_restored_position_in_that_epoch(epochs, steps):
    saved, loader = make(), make()
    saved.set_epoch(1)
    list(islice(saved, steps))
    loader.load_state_dict(saved.state_dict())
    for epoch, expected in [(1, epochs[1][steps:]), (2, epochs[2]), (1, epochs[1])]:
        loader.set_epoch(epoch)
        assert rows(loader) == expected


def test_set_epoch_overrides_a_restored_position_in_another_epoch(epochs):
    saved, loader = make(), make()
    next(iter(saved))
    loader.load_state_dict(saved.state_dict())
    loader.set_epoch(3)
    assert rows(loader) == epochs[3]


def test_an_endless_pass_goes_on_where_it_was_left_or_restored():
    expected = rows(islice(make(repeat=True), 9))
    first, second = make(repeat=True), make(repeat=True)
    seen = rows(islice(first, 2)) + rows(islice(first, 4))
    second.load_state_dict(first.state_dict())
    second.set_epoch(0)
    assert seen + rows(islice(second, 3)) == expected
    with pytest.raises(TypeError, match="no length"):
        len(first)


def test_a_failure_moves_nothing(epochs):
    failures = [OSError("busy")]

    def flaky(batch, rng):
        if failures:
            raise failures.pop()
        return batch

    loader = make(transform=flaky)
    loader.seek(1)
    with pytest.raises(OSError, match="busy"):
        list(loader)
    assert rows(loader) == epochs[0][1:]


def test_a_loader_pickles_with_its_position(epochs):
    list(loader := make())
    assert rows(pickle.loads(pickle.dumps(loader))) == epochs[1]


def test_it_has_what_frameworks_look_for():
    loader = fl.Loader(data := range(9), global_batch_size=7, rank=1, world_size=2)
    assert (loader.dataset, loader.batch_size, len(loader)) == (data, 3, 2)
    assert not isinstance(loader, DataLoader)
    assert not hasattr(loader, "current")
    assert rows(fl.Loader(range(2))) == [[0], [1]]


def test_a_sampler_reaches_rows_that_were_added_while_an_attribute_was_set():
    data = torch.utils.data.TensorDataset(torch.arange(2))
    loader = fl.Loader(data, 4, sampler=torch.utils.data.SequentialSampler(data))
    assert [batch.tolist() for [batch] in loader] == [[0, 1]]
    data.tensors, loader.worker_init_fn = (torch.arange(3),), print
    assert [batch.tolist() for [batch] in loader] == [[0, 1, 2]]


def test_a_dataset_or_sampler_may_grow_between_epochs():
    data, chosen = [0, 1], [0]
    plain, sampled = fl.Loader(data), fl.Loader(range(5), sampler=chosen)
    assert (len(list(plain)), len(list(sampled))) == (2, 1)
    data.append(2), chosen.append(4)
    assert (len(plain), rows(plain), plain.epoch) == (3, [[0], [1], [2]], 2)
    assert (len(sampled), rows(sampled)) == (2, [[0], [4]])


def test_empty_data_gives_no_batch_and_never_hangs():
    assert list(fl.Loader({"x": np.empty(0)}, 4, shuffle=True)) == []
    with pytest.raises(fl.FeedlineError, match="no batch to peek"):
        fl.Loader([]).peek()
    for empty in ([], iter([])):
        with pytest.raises(fl.FeedlineError, match="epoch without a batch"):
            next(iter(fl.Loader(empty, repeat=True)))


@pytest.mark.slow
def test_loading_imports_neither_dynamo_nor_ray():
    code = """
import sys, feedline as fl
list(fl.Loader({"x": [1, 2]}, shuffle=True)), list(fl.Loader([1, 2])), fl.topology()
print({"torch._dynamo", "ray", "polars"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": len, "even": False}, "count= contradicts even=False"),
        ({"count": 3}, "count must be a function"),
        ({"count": lambda batch: -1}, "count returned -1 at step 0"),
        ({"batch_size": 0}, "batch_size must be.*not 0"),
        ({"global_batch_size": 2.5}, "not 2.5"),
        ({"seed": 0.5}, "seed must be.*not 0.5"),
        ({"seed": None, "rank": 0, "world_size": 2}, "agree on a seed.*init_process_group"),
        ({"shuffle": "yes"}, "shuffle must be True or False, not 'yes'"),
        ({"shuffle": True, "sampler": [0]}, "sampler=<list> contradicts shuffle=True"),
        ({"order": fl.Blocks(2), "sampler": [0]}, "order=<Blocks>"),
        ({"batch_sampler": [[0]], "batch_size": 3}, "contradicts batch_size=3"),
        ({"batch_sampler": [[0]], "drop_last": True}, "contradicts drop_last=True"),
        ({"order": fl.Bucketed("x", max_tokens=9), "drop_last": True}, "max_tokens=9"),
        ({"order": "random"}, "not 'random'"),
        ({"sampler": 3}, "sampler must be.*not 3"),
        ({"rank": 3, "world_size": 3}, "rank=3 is out of range for world_size=3"),
        ({"rank": -1, "world_size": 3}, "not -1"),
        ({"rank": 1}, "rank=1 is out of range for world_size=1"),
        ({"world_size": 2}, "world_size=2.*has 1 ranks"),
        ({"sharded": True, "global_batch_size": 5, "rank": 0, "world_size": 2}, "=5.*size of 2"),
        ({"sharded": False, "sampler": DistributedSampler(range(3), 2, 0)}, "sharded=False"),
        ({"generator": torch.Generator(), "seed": 1}, "seed=1 contradicts generator="),
        ({"generator": 7}, "generator must be a torch.Generator, not 7"),
        ({"in_order": False}, "in_order=False"),
        ({"persistent_workers": True}, "persistent_workers=True.*num_workers=0"),
        ({"num_workers": -1}, "not -1"),
        ({"resident": True, "num_workers": 2}, "resident=True contradicts num_workers=2"),
        ({"transform": 3}, "transform must be a function"),
        ({"transform": lambda batch: batch}, r"takes \(batch\), but.*transform\(batch, rng\)"),
        ({"sharded": "no"}, "sharded must be.*not 'no'"),
        ({"timeout": None}, "timeout must be.*not None"),
        ({"worker_init_fn": 3}, "worker_init_fn must be a function"),
        ({"num_workers": 1, "multiprocessing_context": "spwan"}, "Did you mean 'spawn'"),
        ({"device": "gpu"}, "'gpu' names no device"),
        ({"device": "cuda:99"}, "cuda:99"),
        ({"dtypes": "float99"}, "'float99'"),
        ({"dtypes": {"xx": torch.half}}, "Did you mean 'x'"),
        ({"pad_values": {"x": 1}}, "no ragged column"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(fl.FeedlineError, match=message):
        list(fl.Loader({"x": [1, 2, 3]}, **options))


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ({"x": [1, 2, 3], "y": [1, 2]}, "(?=.*'x')(?=.*'y')(?=.*3)(?=.*2)"),
        ("rows.csv", "Table.open"),
        (None, "NoneType is no dataset"),
    ],
)
def test_bad_datasets_are_named(dataset, message):
    with pytest.raises(fl.FeedlineError, match=message):
        fl.Loader(dataset)
