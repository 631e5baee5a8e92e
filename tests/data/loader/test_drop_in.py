"""The loader beside torch's DataLoader, on the same arguments."""

import pickle
import resource
from itertools import product

import numpy as np
import pytest
import torch
from loader_states import as_released
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    TensorDataset,
)
from torch.utils.data.datapipes.iter import IterableWrapper

import feedline as fl

TENSORS = TensorDataset(torch.arange(24).view(8, 3))


def rows(batches):
    return [batch.tolist() for batch in batches]


class Chunks(IterableDataset):
    def __iter__(self):
        return (np.full((8, 3), n) for n in range(3))


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (Chunks(), {}),
        (Chunks(), {"num_workers": 1, "collate_fn": np.sum}),
        (list(Chunks()), {}),
        (TENSORS, {}),
        (Subset(TENSORS, [3, 1]), {"num_workers": 1}),
        (TENSORS, {"sampler": BatchSampler(range(8), 3, False)}),
        (TENSORS, {"batch_sampler": [[0, 1], [2]]}),
    ],
)
def test_batch_size_none_turns_batching_off(data, options):
    ours = fl.Loader(data, None, **options)
    theirs = DataLoader(data, 1 if "batch_sampler" in options else None, **options)
    torch.testing.assert_close(list(ours), list(theirs))
    assert ours.batch_size is theirs.batch_size is None


def test_tables_and_other_sizes_are_batched_whatever_batch_size_is():
    assert fl.Loader({"x": [1, 2]}, None).peek()["x"].shape == (1,)
    assert fl.Loader(range(4), None, global_batch_size=2).peek().shape == (2,)
    assert fl.Loader(range(4)).peek().shape == (1,)


class Flaky:
    def __len__(self):
        return 8

    def __getitem__(self, row):
        return row // (row not in (1, 5))


class FlakyStream(IterableDataset):
    def __iter__(self):
        return map(Flaky().__getitem__, range(8))


class DyingStream(IterableDataset):
    def __iter__(self):
        return (Flaky()[row] for row in (2, 3, 5, 6))


def outcomes(loader):
    batches, found = iter(loader), []
    for _ in range(9):
        try:
            found.append(next(batches).tolist())
        except ZeroDivisionError:
            found.append("failed")
        except StopIteration:
            break
    return found


@pytest.mark.parametrize(("kind", "workers"), [*product([Flaky, FlakyStream, DyingStream], [0, 1])])
def test_next_goes_on_after_an_error(kind, workers):
    loader = fl.Loader(kind(), 2, num_workers=workers, drop_last=True)
    expected = outcomes(DataLoader(kind(), 2, drop_last=True))
    assert "failed" in expected
    assert (outcomes(loader), loader.epoch) == (expected, 1)


def test_next_goes_on_after_an_error_in_a_transform():
    def transform(batch, rng):
        return batch["x"] + 1 // (3 not in batch["x"]) - 1

    assert outcomes(fl.Loader({"x": range(6)}, 2, transform=transform)) == [
        [0, 1],
        "failed",
        [4, 5],
    ]


def test_an_error_that_cuts_a_resume_short_is_raised():
    loader = fl.Loader(DyingStream(), 2)
    loader.load_state_dict(as_released(loader.state_dict()) | {"offset": 4})
    with pytest.raises(ZeroDivisionError):
        list(loader)


def test_a_stray_stop_iteration_does_not_end_the_epoch():
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(fl.Loader(range(3), collate_fn=lambda _: next(iter(()))))


@pytest.mark.parametrize("options", [{}, {"sampler": [1, 0]}])
def test_changes_between_passes_are_seen(options):
    inner = TensorDataset(torch.arange(8))
    subset = Subset(inner, [0, 1])
    loaders = fl.Loader(subset, 2, **options), DataLoader(subset, 2, **options)
    changes = [
        lambda _: None,
        lambda _: setattr(subset, "indices", [4, 5]),
        lambda _: subset.indices.__setitem__(0, 7),
        lambda _: setattr(subset, "indices", torch.tensor([2, 3])),
        lambda _: subset.indices.fill_(6),
        lambda _: setattr(inner, "tensors", (-torch.arange(8),)),
        lambda loader: setattr(loader, "collate_fn", len),
        lambda loader: vars(loader).update(num_workers=1, prefetch_factor=2),
    ]
    for change in changes:
        for loader in loaders:
            change(loader)
        torch.testing.assert_close(*map(list, loaders))


def test_a_change_behind_a_cache_of_columns_is_seen():
    subset = Subset(TensorDataset(torch.arange(8)), [0, 1])
    loader = fl.Loader(fl.cached(subset), 2)
    list(loader)
    subset.indices = [4, 5]
    assert loader.peek()[0].tolist() == [4, 5]


def test_a_replaced_array_is_seen_and_a_bad_attribute_is_named():
    loader = fl.Loader(data := {"x": np.zeros(2)}, 2)
    list(loader)
    data["x"] = np.ones(2)
    assert loader.peek()["x"].tolist() == [1, 1]
    loader.num_workers = -1
    with pytest.raises(fl.FeedlineError, match=r"num_workers.*not -1"):
        list(loader)


class Growing:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.epoch + 1

    def __iter__(self):
        return iter(range(len(self)))


def test_len_follows_set_epoch():
    for loader in (fl.Loader(range(9), sampler=Growing()), fl.Loader(Growing())):
        for epoch in (2, 3, 0):
            loader.set_epoch(epoch)
            assert len(loader) == len(loader.sampler) == epoch + 1
            assert [len(loader) for _ in loader] == [epoch + 1] * (epoch + 1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"drop_last": True, "num_workers": 2, "pin_memory": True, "collate_fn": list, "timeout": 3},
        {"sampler": DistributedSampler(range(8), 2, 1)},
        {"batch_size": 1, "batch_sampler": [[0, 1, 2], [3, 4, 5, 6, 7]]},
    ],
)
def test_it_has_the_attributes_of_a_dataloader(options):
    options = {"batch_size": 3} | options
    ours, theirs = fl.Loader[int](range(8), **options), DataLoader(range(8), **options)
    for name in vars(theirs).keys() - {"sampler", "batch_sampler"}:
        assert name.startswith("_") or getattr(ours, name) == getattr(theirs, name)
    assert (len(iter(ours)), len(ours.sampler)) == (len(theirs), len(theirs.sampler))
    assert list(ours.sampler) == list(theirs.sampler)


def test_a_worker_init_fn_outlasts_a_pass_without_workers():
    loader = fl.Loader(range(2), num_workers=1, worker_init_fn=print, persistent_workers=True)
    loader.num_workers = 0
    assert (len(list(loader)), loader.worker_init_fn) == (2, print)


class Rotated(IterableDataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = int(epoch)

    def __iter__(self):
        return iter(np.roll(range(8), self.epoch).tolist())


STEERED = {
    "sampler": lambda kind, part: kind(range(8), 4, sampler=part),
    "batch sampler": lambda kind, part: kind(range(8), batch_sampler=BatchSampler(part, 4, False)),
    "stream": lambda kind, part: kind(part, 4),
    "stream in a worker": lambda kind, part: kind(part, 4, num_workers=1),
}


@pytest.mark.filterwarnings("error", "ignore:.*fork")
@pytest.mark.parametrize("name", STEERED)
@pytest.mark.parametrize("looks", [False, True])
@pytest.mark.parametrize("epochs", [[0, 1, 2], [5, 6], [0, 0, 3, 3, 1]])
def test_the_epoch_that_the_user_sets_holds(name, looks, epochs):
    def run(kind):
        part = Rotated() if "stream" in name else DistributedSampler(range(8), 1, 0)
        loader, passes = STEERED[name](kind, part), []
        if looks:
            next(iter(loader))
        for epoch in epochs:
            part.set_epoch(epoch)
            passes.append(rows(loader))
        return passes

    assert run(fl.Loader) == run(DataLoader)


def test_an_epoch_set_before_building_holds_and_the_loader_counts_on():
    (sampler := Growing()).set_epoch(5)
    loader = fl.Loader(range(9), 9, sampler=sampler)
    assert (loader.epoch, len(loader.peek())) == (5, 6)
    assert [len(batch) for _ in range(2) for batch in loader] == [6, 7]
    assert type(pickle.loads(pickle.dumps(sampler)).epoch) is int
    assert pickle.loads(pickle.dumps(loader)).epoch == 7


def test_a_checkpoint_may_hold_the_samplers_epoch(tmp_path):
    rows(fl.Loader(range(8), 4, sampler=(sampler := DistributedSampler(range(8), 1, 0))))
    torch.save({"epoch": sampler.epoch}, tmp_path / "checkpoint.pt")
    assert torch.load(tmp_path / "checkpoint.pt") == {"epoch": 0}


def test_a_loaded_state_holds_against_the_samplers_epoch():
    first, second = (fl.Loader(range(9), sampler=Growing()) for _ in range(2))
    first.set_epoch(3)
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    second.sampler.epoch = 0
    assert rows(second) == rows(batches) == [[1], [2], [3]]


class GrowingBatches(Growing):
    def __iter__(self):
        return ([row] for row in super().__iter__())


def test_len_is_that_of_the_coming_pass_where_the_loader_counts_the_epochs():
    loader = fl.Loader(range(9), batch_sampler=GrowingBatches())
    for length in (1, 2, 3):
        assert len(loader) == length
        assert [len(loader) for _ in loader] == [length] * length


@pytest.mark.parametrize("kind", [fl.Loader, DataLoader])
def test_len_stays_after_a_pass_where_the_user_sets_the_epochs(kind):
    loader = kind(range(9), batch_sampler=(sampler := GrowingBatches()))
    for epoch in range(3):
        sampler.set_epoch(epoch)
        assert len(loader) == len(list(loader)) == len(loader) == epoch + 1


class Hardest:
    """Yields the row that the training loop names."""

    row = 0

    def __iter__(self):
        return (self.row for _ in range(8))


def test_a_sampler_that_reacts_to_training_is_read_one_batch_ahead():
    loader, seen = fl.Loader(range(9), 2, sampler=(sampler := Hardest())), []
    for step, batch in enumerate(loader, 1):
        seen.append(batch.tolist())
        sampler.row = step
    assert seen == [[0, 0], [0, 0], [1, 1], [2, 2]]


def test_an_assigned_generator_decides_the_next_passes():
    def make(**options):
        return fl.Loader(range(20), 5, shuffle=True, **options)

    loader = make(seed=0)
    for epoch in range(2):
        expected = make(generator=torch.Generator().manual_seed(epoch))
        expected.set_epoch(epoch)
        loader.generator = generator = torch.Generator().manual_seed(epoch)
        assert (rows(loader), loader.generator) == (rows(expected), generator)

    # The pass that runs, and one that is resumed, keep their order.
    next(batches := iter(loader))
    loader.generator = torch.Generator().manual_seed(7)
    (resumed := make()).load_state_dict(loader.state_dict())
    resumed.generator = torch.Generator().manual_seed(8)
    assert rows(resumed) == rows(batches)
    assert rows(resumed) != rows(loader)

    next(iter(endless := make(repeat=True)))
    with pytest.raises(fl.FeedlineError, match="middle of an epoch"):
        endless.generator = generator


@pytest.mark.parametrize(
    ("name", "value"), [("in_order", False), ("shuffle", True), ("seed", 1), ("transform", max)]
)
def test_an_assignment_that_cannot_take_effect_is_refused(name, value):
    loader = fl.Loader(range(4), seed=0)
    loader.in_order, loader.shuffle, loader.note = True, False, "mine"
    assert len(loader) == 4
    setattr(loader, name, value)
    with pytest.raises(fl.FeedlineError, match=f"loader.{name} was set"):
        list(loader)


def test_the_sampler_lists_this_ranks_rows():
    loader = fl.Loader(range(9), 2, False, RandomSampler(range(9)), rank=1, world_size=2)
    listed = list(loader.sampler)
    assert listed == [row for _ in loader for row in loader.current.rows]
    assert (len(loader.sampler), loader.sampler.num_samples) == (4, 9)


def test_workers_shard_a_shuffled_datapipe():
    loader = fl.Loader(IterableWrapper(range(9)).shuffle().sharding_filter(), 2, num_workers=2)
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(9))


@pytest.mark.parametrize(
    "kind", ["dataset", "collate_fn", "unbatched", "table", "pack", "mix", "stream"]
)
def test_a_lack_of_shared_memory_is_not_blamed_on_the_rows(kind):
    def leave_no_room(worker):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))

    rows = torch.zeros(2, 1 << 17)
    table = fl.Table({"x": rows, "tokens": [np.arange(1 << 16)] * 2})
    data, options = {
        "dataset": (list(rows), {}),
        "collate_fn": (list(rows), {"collate_fn": torch.stack}),
        "unbatched": (list(rows), {"batch_size": None}),
        "table": (table, {}),
        "pack": (fl.Pack(table, "tokens", 1 << 16), {}),
        "mix": (fl.Mix({"a": table}, weights={"a": 1}), {"repeat": True}),
        "stream": (IterableWrapper(list(rows)), {}),
    }[kind]
    options = {"batch_size": 2, "num_workers": 1, "worker_init_fn": leave_no_room} | options
    with pytest.raises(fl.FeedlineError, match="enlarge /dev/shm") as raised:
        next(iter(fl.Loader(data, **options)))
    assert "ragged" not in str(raised.value)
