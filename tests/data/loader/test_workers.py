import multiprocessing
import os
import threading
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import get_worker_info

import feedline as fl

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
TABLE = fl.Table({"row": np.arange(40), "text": [f"row {i}" for i in range(40)]})


def jitter(batch, rng):
    return batch | {"noise": rng.uniform(len(batch["row"]))}


@pytest.mark.parametrize("dataset", [TABLE, list(TABLE)], ids=["table", "samples"])
@pytest.mark.parametrize("persistent", [False, True])
def test_prefetching_workers_change_neither_batches_nor_state(dataset, persistent):
    def make(**options):
        return fl.Loader(dataset, global_batch_size=6, shuffle=True, transform=jitter, **options)

    plain = make()
    first, second = list(plain), list(plain)
    loader = make(num_workers=2, prefetch_factor=4, persistent_workers=persistent)
    batches = iter(loader)
    seen = [next(batches), loader.peek(), next(batches)]
    assert str(seen) == str([first[0], first[1], first[1]])
    state = loader.state_dict()
    assert str(list(loader)) == str(second)

    ranks = [make(rank=rank, world_size=2, num_workers=rank) for rank in (0, 1)]
    for rank in ranks:
        rank.load_state_dict(state)
    rest = [one["text"] + other["text"] for one, other in zip(*ranks, strict=True)]
    assert rest == [batch["text"] for batch in first[2:]]


@pytest.mark.slow
@pytest.mark.usefixtures("preloaded")
def test_spawned_workers_read_a_saved_table(tmp_path):
    TABLE.save(tmp_path / "table")
    options = {"num_workers": 1, "multiprocessing_context": "spawn"}
    loader = fl.Loader(fl.Table.open(tmp_path / "table"), 16, True, **options)
    assert str(list(loader)) == str(list(fl.Loader(TABLE, 16, True)))


class Opened:
    def __len__(self):
        return 4

    def __getitem__(self, row):
        return self.worker, os.getpid()


def open_dataset(worker):
    get_worker_info().dataset.worker = worker


def test_persistent_workers_are_initialised_once_and_end_with_the_loader():
    options = {"worker_init_fn": open_dataset, "persistent_workers": True, "collate_fn": list}
    loader = fl.Loader(Opened(), num_workers=2, **options)
    seen = {row for _ in range(2) for (row,) in loader}
    assert sorted(worker for worker, _ in seen) == [0, 1]
    del loader
    assert not {pid for _, pid in seen} & {child.pid for child in multiprocessing.active_children()}


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_any_tensor_arrives_from_a_worker_as_it_was():
    def tensors(_):
        plain = torch.arange(6).reshape(2, 3)
        large = torch.arange(100_000.0)
        return [plain, plain.T, plain[0, 1], plain[:0], plain.bfloat16(), plain.to_sparse(), large]

    (batch,) = fl.Loader([0], num_workers=1, collate_fn=tensors)
    torch.testing.assert_close(batch, tensors(None))
    assert batch[0].add_(1).sum() == 21


def test_a_batch_that_cannot_be_sent_raises_instead_of_hanging():
    with pytest.raises(TypeError, match="lock"):
        list(fl.Loader([0], num_workers=1, collate_fn=lambda _: threading.Lock()))


def test_an_error_in_a_worker_keeps_its_kind_and_the_position():
    loader = fl.Loader([torch.zeros(n) for n in (1, 1, 1, 2)], 2, num_workers=1)
    with pytest.raises(fl.FeedlineError, match=r"\(2,\) in row 3"):
        list(islice(loader, 2))
    assert loader.state_dict()["offset"] == 2


def test_workers_end_with_an_error_whose_traceback_is_kept():
    others = set(multiprocessing.active_children())
    with pytest.raises(ZeroDivisionError) as kept:
        list(fl.Loader([0], num_workers=1, collate_fn=lambda _: 1 / 0))
    assert kept.traceback
    assert set(multiprocessing.active_children()) <= others
