from collections import namedtuple
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache
from unittest.mock import Mock
from weakref import WeakKeyDictionary

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.data.loader import devices

Pair = namedtuple("Pair", "left right")
DEVICES = ["meta", pytest.param("cuda", marks=pytest.mark.gpu)]
TABLE = fl.Table(
    {
        "x": np.arange(60.0).reshape(10, 6),
        "id": list("abcdefghij"),
        "t": [[1] * i for i in range(10)],
    }
)


@dataclass(frozen=True)
class Box:
    content: torch.Tensor
    label: str


class Graph:
    def __init__(self, device="cpu"):
        self.device = device

    def to(self, device):
        return Graph(device.type)


@pytest.mark.parametrize("device", DEVICES)
def test_everything_that_can_move_is_moved(device):
    def collate(_):
        one = torch.ones(1)
        return {
            "pair": Pair(one, [one, (one, 3)]),
            "box": Box(one, "a"),
            "graph": Graph(),
            "n": None,
        }

    loader = fl.Loader([0], collate_fn=collate, device=device)
    (batch,) = loader
    left, (middle, (right, number)) = batch["pair"]
    assert {t.device.type for t in (left, middle, right, batch["box"].content)} == {device}
    assert (type(batch["pair"]), number, batch["box"].label, batch["n"]) == (Pair, 3, "a", None)
    assert batch["graph"].device == loader.device.type == device


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("resident", [False, True])
def test_a_table_arrives_on_the_device(device, resident):
    def noisy(batch, rng):
        return batch | {"x": batch["x"] + rng.integers(0, 9, batch["x"].shape)}

    table = TABLE.select([9, 1, 4, 2, 7])
    options = {"shuffle": True, "transform": noisy, "dtypes": {"x": torch.float32}}
    moved = fl.Loader(table, 2, device=device, resident=resident, seed=0, **options)
    for found, expected in zip(moved, fl.Loader(table, 2, seed=0, **options), strict=True):
        assert found.pop("id") == expected.pop("id")
        torch.testing.assert_close(found, {name: t.to(device) for name, t in expected.items()})


def test_a_resident_table_is_uploaded_once_for_all_loaders(monkeypatch):
    table = TABLE.select(slice(2, 9))
    fl.Loader(table, device="meta", resident=True).peek()
    monkeypatch.setattr(
        "feedline.data.loader.devices._place", lambda *_: pytest.fail("uploaded again")
    )
    assert fl.Loader(table, 3, device="meta", resident=True).peek()["x"].shape == (3, 6)


def test_the_cpu_takes_resident_and_pin_memory_without_complaint():
    loader = fl.Loader(TABLE, 10, resident=True, pin_memory=True)
    assert loader.device == torch.device("cpu")
    assert np.array_equal(loader.peek()["x"], TABLE["x"])


@pytest.mark.gpu
def test_overlapped_copies_neither_corrupt_batches_nor_move_the_position():
    rows = np.arange(4096, dtype=np.float32).repeat(1024).reshape(4096, 1024)
    loader, means = fl.Loader({"x": rows}, 64, shuffle=True, device="cuda"), []
    for step, batch in enumerate(loader, 1):
        torch.cuda._sleep(1_000_000)
        means.append(batch["x"].mean(1))
        assert loader.state_dict()["step"] == step
    assert loader.gather(means).tolist() == list(range(4096))


@pytest.mark.gpu
def test_further_passes_and_loaders_reserve_no_more_memory():
    reserved = []
    for device in ["cuda", "cuda:0"] * 6:
        for _ in fl.Loader({"x": np.zeros((4, 1 << 22), np.float32)}, 1, device=device):
            torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[2]


def test_all_passes_to_a_device_copy_on_one_stream(monkeypatch):
    backend = Mock(stream=nullcontext, current_device=lambda: 1)
    monkeypatch.setattr(torch, "get_device_module", lambda _: backend)
    monkeypatch.setattr(devices, "_side_stream", cache(devices._side_stream.__wrapped__))
    feed = [(0, "first"), (1, "second")]
    for name in ["cuda:0", "cuda:1", "cuda", "cuda:0"]:
        assert list(devices.on_device(iter(feed), torch.device(name))) == feed
    assert [str(call.args[0]) for call in backend.Stream.call_args_list] == ["cuda:0", "cuda:1"]


@pytest.mark.gpu
@pytest.mark.parametrize("workers", [0, 1])
def test_pin_memory_pins_a_batch_that_stays_on_the_cpu(workers):
    assert fl.Loader(TABLE, pin_memory=True, num_workers=workers).peek()["x"].is_pinned()


@pytest.mark.parametrize("device", DEVICES)
def test_a_resident_tables_transform_gets_ragged_columns_on_the_device_too(device):
    def noisy(batch, rng):
        shifts = rng.integers(0, 9, batch["t"].shape) + batch["t_lengths"][:, None]
        return batch["t"] + shifts

    found = fl.Loader(TABLE, 4, transform=noisy, device=device, resident=True).peek()
    torch.testing.assert_close(found, fl.Loader(TABLE, 4, transform=noisy).peek().to(device))


@pytest.mark.parametrize("device", DEVICES)
def test_the_budget_for_resident_tables_is_one_for_all(device, monkeypatch):
    monkeypatch.setattr(devices, "_copies", WeakKeyDictionary())
    tables = [fl.Table({"x": np.zeros(100, np.float32)}) for _ in range(3)]

    def kept():
        return [devices.keep_resident(table, torch.device(device), 1000) for table in tables]

    assert kept() == kept() == [True, True, False]
    del tables[0]
    assert kept() == [True, True]


def unusual(_):
    return {
        "expanded": torch.arange(3).expand(2, 3),
        "channels_last": torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "sparse": torch.eye(2).to_sparse(),
        "nested": torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    }


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_pinning_takes_expanded_tensors_and_keeps_other_layouts(monkeypatch):
    def pin_memory(tensor):  # What torch does, but for the page lock.
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)

    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    batch = devices.pin(unusual(None))
    assert batch["expanded"].tolist() == [[0, 1, 2]] * 2
    assert batch["channels_last"].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_tensors_of_any_layout_reach_the_gpu():
    (batch,) = fl.Loader([0], collate_fn=unusual, device="cuda")
    assert all(tensor.is_cuda for tensor in batch.values())
    assert batch["expanded"].tolist() == [[0, 1, 2]] * 2
