import abc
import copy
import dataclasses
import errno
import gc
import multiprocessing
import os
import pickle
import re
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from torch.utils.data import TensorDataset

import feedline as fl
from feedline.data.sharing import files
from feedline.errors import ArgumentError, SharingError

pytestmark = pytest.mark.usefixtures("shared_files")

GRID = np.arange(24.0).reshape(4, 6)


def mapped_file(values):
    """The file whose pages hold the first element of an array or a tensor."""
    address = values.data_ptr() if torch.is_tensor(values) else values.ctypes.data
    for region in psutil.Process().memory_maps(grouped=False):
        start, stop = (int(end, 16) for end in region.addr.split("-"))
        if start <= address < stop:
            return Path(region.path)
    return None


@pytest.mark.parametrize(
    "array",
    [
        GRID,
        GRID.T,
        GRID[::2, ::-3],
        GRID[:, 0],
        np.array(1.5),
        GRID.astype(">i2"),
        np.arange(3).astype("M8[D]"),
        np.array(["a", "bc"]),
        np.rec.fromarrays([[1, 2], [0.5, 1.5]], names="a,b"),
        np.ma.array([1, 2], mask=[0, 1]),
    ],
)
def test_any_dense_array_is_mapped_and_not_copied(shared_files, array):
    with fl.share([{"deep": (array,)}]) as handle:
        [view] = handle.get()[0]["deep"]
        assert (type(view), view.dtype, view.tolist()) == (type(array), array.dtype, array.tolist())
        assert [mapped_file(view)] == shared_files()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "tensor",
    [
        torch.from_numpy(GRID).T[1::2],
        torch.tensor(True),
        torch.arange(5).bfloat16(),
        torch.arange(5).to(torch.float8_e4m3fn),
        torch.arange(5).to(torch.uint16),
        torch.ones(2, dtype=torch.complex64).conj(),
        torch.nn.Parameter(torch.ones(3)),
        torch.ones(3).as_subclass(type("Image", (torch.Tensor,), {})),
    ],
)
def test_any_dense_tensor_is_mapped_and_not_copied(shared_files, tensor):
    with fl.share(SimpleNamespace(tensor=tensor)) as handle:
        view = handle.get().tensor
        for trait in (type, torch.Tensor.tolist, torch.Tensor.stride):
            assert trait(view) == trait(tensor)
        assert (view.dtype, view.requires_grad) == (tensor.dtype, tensor.requires_grad)
        assert [mapped_file(view)] == shared_files()


def test_datasets_modules_frames_and_tables_are_mapped(shared_files):
    model, table = torch.nn.Linear(2, 2), fl.Table({"x": GRID, "id": list("abcd")})
    with fl.share((TensorDataset(torch.ones(3)), model, pd.DataFrame(GRID), table)) as handle:
        dataset, net, frame, rows = handle.get()
        for values in (dataset.tensors[0], net.weight, frame[0].to_numpy(), rows["x"]):
            assert [mapped_file(values)] == shared_files()
        net(torch.ones(2)).sum().backward()
        torch.optim.SGD(net.parameters(), lr=1).step()
        assert torch.equal(net.weight, model.weight - 1)
        assert torch.equal(handle.get()[1].weight, model.weight)
        assert rows.fingerprint == table.fingerprint


def test_views_of_one_tensor_are_stored_once(shared_files):
    whole = torch.zeros(1 << 18)
    with fl.share([whole, whole[1:], whole.view(2, -1)]) as handle:
        assert shared_files()[0].stat().st_size < 1.1 * whole.nbytes
        first, second, _ = handle.get()
        first[1] = 5
        assert second[0] == 5


def test_other_values_are_pickled():
    values = [lambda: 3, np.array([None, "a"]), np.empty((0, 2)), torch.empty(0, 2)]
    with fl.share([*values, torch.eye(2).to_sparse(), torch.ones(2, device="meta")]) as handle:
        function, objects, array, tensor, sparse, meta = handle.get()
    assert (function(), objects.tolist()) == (3, [None, "a"])
    assert array.shape == tensor.shape == (0, 2)
    assert torch.equal(sparse.to_dense(), torch.eye(2))
    assert meta.is_meta


def test_the_object_is_captured_and_each_view_is_private():
    data = {"array": np.zeros(3), "tensor": torch.zeros(3), "list": [0]}
    with fl.share(data) as handle:
        earlier = handle.get()
        for written in (data, handle.get()):
            for values in written.values():
                values[0] = 1
        later = handle.get()
    assert [values[0] for view in (earlier, later) for values in view.values()] == [0] * 6


def test_an_opened_table_is_mapped_in_place_and_outlives_its_path(shared_files, tmp_path):
    path = tmp_path / "table"
    fl.Table({"y": np.arange(100_000)}).save(path)
    opened = fl.Table.open(path)
    with fl.share([opened.select([5, 2])]) as before, fl.share(opened) as whole:
        assert sum(file.stat().st_size for file in shared_files()) < 2000
        assert mapped_file(whole.get()["y"]) == path
        fl.Table({"y": [0]}).save(path)
        with fl.share([opened.select([5, 2])]) as after:
            assert before.get()[0]["y"].tolist() == after.get()[0]["y"].tolist() == [5, 2]


def test_storage_ends_with_the_owning_handle(shared_files):
    handle = fl.share(np.arange(1 << 16))
    pickled = pickle.dumps(handle)
    assert len(pickled) < 600
    borrowed, view = pickle.loads(pickled), handle.get()
    borrowed.close()
    handle = copy.deepcopy(handle)
    assert borrowed.get()[7] == 7
    del handle
    assert shared_files() == []
    assert view[-1] == 65_535
    with pytest.raises(SharingError, match="is gone"):
        borrowed.get()


def test_a_handle_within_a_shared_object_lasts_as_long(shared_files):
    outer = fl.share({"inner": fl.share(GRID)})
    gc.collect()
    assert np.array_equal(outer.get()["inner"].get(), GRID)
    outer.close()
    outer.close()
    assert shared_files() == []


OWNER = "import feedline as fl; handle = fl.share([1]); print(flush=True); input()"


@pytest.mark.parametrize("killed", [False, True])
def test_an_owners_files_end_with_it_or_at_the_next_sweep(shared_files, killed):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", OWNER], **pipes) as owner:
        owner.stdout.readline()
        fl.share(0).close()
        assert len(shared_files()) == 1
        if killed:
            owner.kill()
        else:
            owner.communicate(b"\n")
    assert len(shared_files()) == killed
    fl.share(0).close()
    assert shared_files() == []


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_frees_its_own_storage_only(shared_files):
    kept = []

    def child():
        handle.close()
        kept.append(fl.share(handle.get()))

    with fl.share(GRID) as handle:
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
        assert [mapped_file(handle.get())] == shared_files()


@pytest.fixture
def memory_and_disk(tmp_path, monkeypatch):
    """Two folders, which stand for shared memory and for the disk."""
    memory, disk = tmp_path / "memory", tmp_path / "disk"
    monkeypatch.setattr(files, "_MEMORY", memory)
    monkeypatch.setattr(files, "roots", lambda: [memory, disk])
    return memory, disk


def test_too_little_shared_memory_means_the_disk(memory_and_disk, monkeypatch):
    memory, disk = memory_and_disk
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=10_000))
    for size, folder in [(1000, memory), (6000, disk)]:
        with fl.share(np.ones(size, np.uint8)) as handle:
            assert mapped_file(handle.get()).is_relative_to(folder)
    with pytest.raises(SharingError, match=r"no room.*10,000 bytes free.*FEEDLINE_SHARED_DIR"):
        fl.share(np.ones(20_000, np.uint8))


def test_shared_memory_that_fills_up_midway_means_the_disk(memory_and_disk):
    memory, disk = memory_and_disk

    def write(file):
        file.write(b"content")
        if Path(file.name).is_relative_to(memory):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with files.store(7, write, named=True):
        assert [path.read_bytes() for path in disk.glob("*/*")] == [b"content"]
        assert list(memory.glob("*/*")) == []


def test_a_folder_that_others_can_write_to_is_not_used(memory_and_disk):
    memory, disk = memory_and_disk
    (folder := memory / f"feedline-{os.getuid()}").mkdir(parents=True)
    folder.chmod(0o777)
    with fl.share(GRID) as handle:
        assert mapped_file(handle.get()).is_relative_to(disk)


@dataclasses.dataclass(slots=True)
class Slotted:
    fine: object
    lock: object


def cyclic():
    parent = SimpleNamespace()
    parent.child, parent.lock = SimpleNamespace(parent=parent), threading.Lock()
    return parent


def closure():
    lock = threading.Lock()
    return lambda: lock


@pytest.mark.parametrize(
    ("data", "path"),
    [
        (threading.Lock(), "data"),
        ({"x": GRID, "reader": SimpleNamespace(lock=threading.Lock())}, "data['reader'].lock"),
        ([1, (2, Slotted(3, threading.Lock()))], "data[1][1].lock"),
        (cyclic(), "data.lock"),
        (closure(), "data.<variable lock>"),
        (fl.lazy(len, threading.Lock()), "data.args[0]"),
    ],
)
def test_what_cannot_be_pickled_is_named_by_its_path(shared_files, data, path):
    with pytest.raises(SharingError, match=rf"^{re.escape(path)}, a lock, .*fl\.lazy"):
        fl.with_parameters(lambda config, fine, data: None, fine=1, data=data)
    assert shared_files() == []


def test_with_parameters_acts_like_partial(shared_files):
    def train(config, data, scale=1, trainable=None):
        data[0] += 1
        return config, data[0] * scale, trainable

    bound = fl.with_parameters(train, data=np.ones(1), trainable="a name like any other")
    assert bound("c") == bound(config="c") == ("c", 2, "a name like any other")
    assert bound("c", data=[4], trainable=None) == ("c", 5, None)
    assert fl.with_parameters(bound, scale=3)("c")[1] == 6
    assert bound.__name__ == "train"
    assert fl.with_parameters(SimpleNamespace, a=[1])(b=2) == SimpleNamespace(a=[1], b=2)
    bound = copy.deepcopy(bound)
    assert len(shared_files()) == 1
    del bound
    assert shared_files() == []


def test_a_class_gets_its_values_in_setup_and_keeps_a_close_of_its_own(shared_files):
    class Trainer:
        def setup(self, config, data):
            return config, data

        def close(self):
            return "its own"

    bound = fl.with_parameters(Trainer, data=[1])
    assert (bound.__name__, bound().setup("c"), bound().close()) == (
        "Trainer",
        ("c", [1]),
        "its own",
    )
    del bound
    gc.collect()
    assert shared_files() == []


@pytest.mark.parametrize("pickler", [ForkingPickler, cloudpickle])
def test_a_pickled_class_only_borrows_the_storage(shared_files, pickler):
    class Trainer(abc.ABC):  # noqa: B024
        def setup(self, config, data, more=None):
            return data, more

    bound = fl.with_parameters(Trainer, data=[1])
    borrowed = pickle.loads(pickler.dumps(bound))
    assert (borrowed.__name__, borrowed().setup("c")) == ("Trainer", ([1], None))
    twice = fl.with_parameters(bound, more=2)
    assert pickle.loads(pickler.dumps(twice))().setup("c") == ([1], 2)
    twice.close()
    assert len(shared_files()) == 1
    del bound, twice
    gc.collect()
    assert shared_files() == []


def test_parameter_names_are_checked_at_once():
    class Trainer:
        def setup(self, config, data): ...

    with pytest.raises(ArgumentError, match=r"no parameter 'dta'.*Did you mean 'data'"):
        fl.with_parameters(lambda config, data: None, dta=1)
    for name in ("dta", "config"):
        with pytest.raises(ArgumentError, match=rf"Trainer.setup.* no parameter '{name}'"):
            fl.with_parameters(Trainer, **{name: 1})
    with pytest.raises(ArgumentError, match="but got a dict"):
        fl.with_parameters({}, data=1)
    with pytest.raises(ArgumentError, match=re.escape("not lazy(load(path))")):
        fl.lazy({})
    assert fl.with_parameters(lambda **all: all, any=1)() == {"any": 1}


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.usefixtures("preloaded")
@pytest.mark.slow
def test_a_pools_tasks_get_fresh_views_and_one_lazy_object(method):
    def task(number, data, log):
        data += number
        log["seen"].append(number)
        return data[0], list(log["seen"])

    class Trainer:
        def setup(self, config, data):
            return config + data

    with (
        fl.with_parameters(task, data=np.ones(9), log={"seen": fl.lazy(list)}) as bound,
        ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool,
    ):
        assert bound(5) == (6, [5])
        assert list(pool.map(bound, [1, 2])) == [(2, [1]), (3, [1, 2])]
        trainer = fl.with_parameters(Trainer, data=2)
        assert pool.submit(fl.with_parameters(lambda kind: kind().setup(1)), trainer).result() == 3


def test_a_function_may_name_torchs_backends():
    with fl.share(lambda: torch.backends.cudnn) as handle:
        assert handle.get()() is torch.backends.cudnn
