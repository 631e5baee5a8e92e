"""One store under real processes, which are also killed, suspended and denied room."""

import gc
import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from cache_fixtures import Noisy, Plain, bare_rows, computed, rows_of
from places import TESTS

import feedline as fl
from feedline.data.cache.store import FILES, Store

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def importable(monkeypatch):
    paths = [str(TESTS), os.environ.get("PYTHONPATH", "")]
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(paths))


@pytest.fixture
def fork():
    """A function that starts a child, which fails unless `work` returns true."""
    children = []

    def start(work):
        children.append(FORK.Process(target=lambda: sys.exit(not work())))
        children[-1].start()
        return children[-1]

    yield start
    for child in children:
        child.kill()
        child.join()


def succeeds(child):
    child.join()
    return child.exitcode == 0


class Slow(Plain):
    def __getitem__(self, index):
        time.sleep(0.01)
        return super().__getitem__(index)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.slow
def test_two_readers_in_step_split_the_work(shared_files, fork, tmp_path, static):
    slow, barrier = Slow(tmp_path / "log", rows=80), FORK.Barrier(2)
    data = Noisy(fl.cached(slow, static=True)) if static else fl.cached(Noisy(slow))
    expected = bare_rows(80, epochs=1)

    def read():
        barrier.wait()
        return rows_of(data, epochs=1, seed_rows=True) == expected

    assert all(map(succeeds, [fork(read), fork(read)]))
    shares = Counter(pid for pid, _ in computed(slow.log))
    assert shares.total() <= 88
    assert len(shares) == 2
    assert min(shares.values()) >= 16


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize(
    ("owner", "name"),
    [(np.random, "normal"), (os, "write"), (os, "pwrite")],
    ids=["computing", "writing the row", "writing its slot"],
)
@pytest.mark.slow
def test_a_killed_or_suspended_process_blocks_no_other(shared_files, fork, fate, owner, name):
    data, expected = fl.cached(Noisy(Plain())), bare_rows()

    def victim():
        real, calls = getattr(owner, name), iter(range(10**6))

        def interrupted(*arguments):
            if next(calls) != 4:
                return real(*arguments)
            if arguments:  # Half of it is written.
                real(arguments[0], arguments[1][: len(arguments[1]) // 2], *arguments[2:])
            os.kill(os.getpid(), fate)
            return real(*arguments)

        setattr(owner, name, interrupted)
        return rows_of(data) == expected

    child = fork(victim)
    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    assert rows_of(data, 5) == expected
    assert data.stats()["hits"] == 4
    if fate == signal.SIGSTOP:
        os.kill(child.pid, signal.SIGCONT)
        assert succeeds(child)
    assert rows_of(data) == expected


def test_two_writers_that_find_the_same_free_slot_both_keep_their_record(tmp_path, fork):
    paths = [tmp_path / name for name in FILES]
    for path in paths:
        path.touch()
    first, second = (bytes(8) + bytes([number]) * 8 for number in (1, 2))  # They share a bucket.
    chosen, written = FORK.Event(), FORK.Event()

    def slow():
        real = os.pwrite
        os.pwrite = lambda *arguments: (chosen.set(), written.wait(), real(*arguments))[-1]
        return Store(*paths, None).put(first, bytearray(b"first")) is None

    child, store = fork(slow), Store(*paths, None)
    chosen.wait()
    store.put(second, bytearray(b"second"))
    written.set()
    assert succeeds(child)
    assert (store.get(first), store.get(second)) == (b"first", b"second")


def test_a_disk_that_fills_up_is_no_error(shared_files, fork):
    data = fl.cached(Noisy(Plain(width=500)))
    expected = rows_of(Noisy(Plain(width=500)), seed_rows=True)

    def cramped():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        return rows_of(data) == rows_of(data) == expected

    assert succeeds(fork(cramped))
    assert 0 < data.stats()["hits"] < 15
    assert rows_of(data) == expected


def test_nothing_is_left_after_the_owner_ends(shared_files, fork):
    def own(fate):
        data = fl.cached(Noisy(Plain()))
        rows_of(data)
        assert shared_files("*.rows")
        return fate is None or os.kill(os.getpid(), fate)

    assert succeeds(fork(lambda: own(None)))
    assert shared_files() == []
    fork(lambda: own(signal.SIGKILL)).join()
    fl.cached([1]).close()  # As with fl.share, the next user sweeps up.
    assert shared_files() == []


@pytest.mark.slow
@pytest.mark.usefixtures("preloaded")
def test_a_process_pool(shared_files, importable, tmp_path):
    data = fl.cached(Noisy(fl.cached(Plain(tmp_path / "log"), static=True)))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert list(pool.map(rows_of, [data] * 4, [4, 8, 5, 16])) == [bare_rows()] * 4
    assert 80 <= data.stats()["misses"] <= 88
    assert len(computed(tmp_path / "log")) <= 48


RANK = """
import json, os
import feedline as fl
from cache_fixtures import Noisy, Plain, rows_of

data = fl.cached(Noisy(Plain()), folder="store")
with open(f"rank-{os.environ['RANK']}.json", "w") as file:
    json.dump(rows_of(data, 4), file)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("preloaded")
def test_the_ranks_of_torchrun_fill_one_folder(importable, tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    launch = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([sys.executable, "-m", *launch, "rank.py"], cwd=tmp_path, check=True)
    for rank in range(2):
        rows = json.loads((tmp_path / f"rank-{rank}.json").read_text())
        assert rows == bare_rows(batch_size=4, rank=rank, world_size=2)
    data = fl.cached(Noisy(Plain()), folder=tmp_path / "store")
    assert rows_of(data) == bare_rows()
    assert (data.stats()["hits"], data.stats()["misses"]) == (80, 80)


def test_ray_tune(ray_instance, tmp_path):
    from ray import tune

    def train(config, data):
        tune.report({"same": rows_of(data, config["size"]) == bare_rows()})

    data = fl.cached(Noisy(Plain()))
    results = tune.Tuner(
        fl.with_parameters(train, data=data),
        param_space={"size": tune.grid_search([4, 8, 5])},
        tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=2),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()
    assert [result.metrics["same"] for result in results] == [True] * 3
    assert 80 <= data.stats()["misses"] <= 88


def test_each_node_has_its_own_store(ray_cluster, ray_folder):
    import ray

    class Draws:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return {"x": torch.rand(2) + index}

    def read(workers, data):
        loader = fl.Loader(data, 8, shuffle=True, seed=0, num_workers=workers)
        return [row for batch in loader for row in batch["x"].tolist()], data.stats()["hits"]

    data, expected = fl.cached(Draws()), rows_of(Draws(), epochs=1, seed_rows=True)
    bound = fl.with_parameters(read, data=data)
    assert bound(0) == (expected, 0)
    task = ray.remote(lambda workers: bound(workers))
    for node, workers, hits in [("far", 1, 0), ("far", 0, 40), ("head", 0, 40), ("far", 0, 80)]:
        assert ray.get(task.options(resources={node: 1}).remote(workers)) == (expected, hits)
    assert (data.stats()["hits"], data.stats()["misses"]) == (40, 40)
    assert not list(Path(ray_folder, "far").glob("*/*"))


@pytest.mark.slow
@pytest.mark.usefixtures("preloaded")
def test_a_sweep_shares_a_bound_and_a_captured_dataset(shared_files, importable, tmp_path):
    captured = fl.cached(Plain(), static=True)

    def train(trial, data):
        size = trial.params["size"]
        same = rows_of(data, size) == bare_rows() and rows_of(captured, size) == rows_of(Plain())
        return {"same": float(same)}

    def sweep(data):
        return fl.sweep(
            fl.with_parameters(train, data=data),
            {"size": {"choice": [4, 5, 8, 16]}},
            metric="same",
            mode="max",
            sampler="grid",
            jobs=2,
            out=tmp_path / "run",
            quiet=True,
        )

    with captured, fl.cached(Noisy(Plain())) as data:
        assert sweep(data).trials["same"].to_list() == [1] * 4
        assert 80 <= data.stats()["misses"] <= 88
        assert 40 <= captured.stats()["misses"] <= 44
        # Another store is no change to the data, so the run resumes.
        assert len(sweep(fl.cached(Noisy(Plain()))).trials) == 4
    gc.collect()
    assert shared_files() == []
