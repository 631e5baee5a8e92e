import gc
import multiprocessing
import os
import sys
import threading
from itertools import islice
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import feedline as fl

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
TABLE = fl.Table({"row": np.arange(40), "text": [f"row {i}" for i in range(40)]})


def jitter(batch, rng):
    return batch | {"noise": rng.uniform(len(batch["row"]))}


def test_persistent_workers_end_when_asked_even_if_their_loader_is_in_a_cycle(monkeypatch):
    terminated, before = [], set(multiprocessing.active_children())
    terminate = multiprocessing.process.BaseProcess.terminate
    monkeypatch.setattr(
        multiprocessing.process.BaseProcess,
        "terminate",
        lambda process: terminated.append(terminate(process)),
    )
    cycle = [fl.Loader(list(range(4)), 2, num_workers=1, persistent_workers=True)]
    cycle += [cycle, list(cycle[0])]
    del cycle
    gc.collect()
    assert not terminated
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("dataset", [TABLE, list(TABLE)], ids=["table", "samples"])
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.slow
def test_prefetching_workers_change_neither_batches_nor_state(dataset, persistent):
    def make(**options):
        return fl.Loader(
            dataset, global_batch_size=6, shuffle=True, transform=jitter, seed=0, **options
        )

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
    loader = fl.Loader(fl.Table.open(tmp_path / "table"), 16, True, seed=0, **options)
    assert str(list(loader)) == str(list(fl.Loader(TABLE, 16, True, seed=0)))


@pytest.mark.slow
@pytest.mark.usefixtures("preloaded")
@pytest.mark.parametrize("base", [Dataset, IterableDataset])
def test_spawned_workers_take_and_return_code_that_they_cannot_import(base):
    class Sample(NamedTuple):
        row: int
        worker: int

    class Refused(Exception):
        pass

    reads = multiprocessing.get_context("spawn").Value("i")

    class Local(base):
        def __init__(self):
            self.reads = reads

        def __len__(self):
            return 3

        def __getitem__(self, row):
            self.reads.value += 1
            if row == 2:
                raise Refused
            return Sample(row, self.worker)

        def __iter__(self):
            return map(self.__getitem__, range(3))

    def start(worker):
        get_worker_info().dataset.worker = 7

    options = {"multiprocessing_context": "spawn", "worker_init_fn": start}
    batches = iter(fl.Loader(Local(), num_workers=1, collate_fn=lambda rows: rows[0], **options))
    first, second = next(batches), next(batches)
    assert (type(first), first, second) == (Sample, (0, 7), (1, 7))
    with pytest.raises(Refused):
        next(batches)
    assert reads.value == 3


def test_a_class_of_a_notebook_comes_back_from_a_forked_worker_as_itself(monkeypatch):
    notebook = ModuleType("__main__")
    notebook.Sample = type("Sample", (), {"__module__": "__main__"})
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    options = {"multiprocessing_context": "fork", "collate_fn": lambda _: notebook.Sample()}
    (batch,) = fl.Loader([0], num_workers=1, **options)
    assert type(batch) is notebook.Sample


class Opened:
    def __len__(self):
        return 4

    def __getitem__(self, row):
        return self.worker, os.getpid()


def open_dataset(worker):
    get_worker_info().dataset.worker = worker


def test_persistent_workers_are_initialised_once_and_end_with_the_loader():
    pytest.importorskip("lightning")  # Once it is imported, each pass looks at its callers.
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
