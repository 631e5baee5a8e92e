"""`Loader.stats` on real loops. Each delay is long enough to stand out on a busy machine."""

import json
import pickle
import re
import subprocess
import sys
import time
from itertools import islice

import launching
import numpy as np
import pytest
import torch
from corpus_fixtures import write_shards
from torch.utils.data import IterableDataset
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

import feedline as fl
from feedline.data.corpus.shards.files import FileSystems
from feedline.data.loader import meter

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

DELAY, STEPS = 0.03, 8


def slowly(value, *_):
    time.sleep(DELAY)
    return value


class Slow:
    def __len__(self):
        return STEPS

    def __getitem__(self, row):
        return slowly(row)


class SlowStream(IterableDataset):
    def __iter__(self):
        return map(slowly, range(STEPS))


class SlowSampler:
    def __iter__(self):
        return map(slowly, range(STEPS))


class SlowToMove:
    def __init__(self, rows):
        self.rows = rows

    def to(self, device):
        return slowly(self)


def after(loader, steps=None, seconds=0.0):
    for _ in islice(loader, steps):
        time.sleep(seconds)
    return loader.stats()


def test_a_new_loader_has_every_entry_and_a_copy_begins_anew():
    loader = fl.Loader(range(10), 2)
    stages = dict.fromkeys(["fetch", "process", "collate", "transform", "transfer"], 0)
    nothing = {"elapsed": 0, "waiting": 0, "stages": stages, "fetched": 0, "skipped": 0}
    assert loader.stats() == nothing | {"epochs": {None: 0}, "advice": None}
    stats = after(loader, 4)
    assert 0 < stats["waiting"] < stats["elapsed"]
    assert sum(stats["stages"].values()) == pytest.approx(stats["waiting"])
    assert stats["epochs"] == {None: 0.8}
    assert loader.stats() == stats
    assert pickle.loads(pickle.dumps(loader)).stats()["elapsed"] == 0


DELAYED = {
    "dataset": ("fetch", "__getitem__", Slow(), {}),
    "stream": ("fetch", "iterating", SlowStream(), {}),
    "collate_fn": ("collate", "joining", range(STEPS), {"collate_fn": slowly}),
    "transform": ("transform", "transform", range(STEPS), {"transform": slowly}),
    "table": ("transform", "transform", {"x": np.arange(STEPS)}, {"transform": slowly}),
    "sampler": ("fetch", "sampler", range(STEPS), {"sampler": SlowSampler()}),
    "device": ("transfer", "moving", range(STEPS), {"collate_fn": SlowToMove, "device": "meta"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("case", DELAYED)
def test_the_advice_names_the_stage_with_the_delay(case, workers):
    stage, work, data, options = DELAYED[case]
    loader = fl.Loader(data, 1, num_workers=workers, persistent_workers=bool(workers), **options)
    stats = after(loader)
    assert re.search(rf"in {stage} \([^)]*{work}", stats["advice"])
    assert stats["stages"][stage] >= DELAY * STEPS
    assert stats["waiting"] <= stats["elapsed"]


@pytest.mark.slow
def test_a_slow_model_gets_no_advice_however_slow_the_start():
    loader = fl.Loader(Slow(), 1, num_workers=1, worker_init_fn=lambda _: time.sleep(0.3))
    stats = after(loader, 5, seconds=0.2)
    assert stats["waiting"] > 0.3
    assert stats["advice"] is None


@pytest.mark.slow
def test_the_advice_is_about_the_present_workers():
    loader = fl.Loader(Slow(), 1)
    assert "no workers" in after(loader)["advice"]
    loader.num_workers = 1
    assert after(loader, 4, seconds=0.2)["advice"] is None


@pytest.mark.slow
def test_workers_that_start_slowly_in_each_pass_should_persist():
    loader = fl.Loader(range(4), 1, num_workers=1, worker_init_fn=lambda _: time.sleep(0.3))
    after(loader)
    assert "persistent_workers=True" in after(loader)["advice"]


@pytest.mark.slow
def test_so_should_those_that_start_in_each_epoch_of_an_endless_stream():
    options = {"num_workers": 1, "worker_init_fn": lambda _: time.sleep(0.5), "repeat": True}
    assert "persistent_workers" in after(fl.Loader(SlowStream(), 4, **options), 5)["advice"]


@pytest.mark.slow
def test_a_rare_slow_batch_needs_no_more_workers():
    def collate(rows):
        time.sleep(0.8 * (rows == [10]))

    loader = fl.Loader(range(99), 1, collate_fn=collate, num_workers=2)
    assert "prefetch_factor" in after(loader, 20, seconds=0.05)["advice"]


def test_a_generator_is_not_sent_to_workers():
    loader = fl.Loader((slowly(row) for row in range(5)), 1)
    assert "cannot run it in workers" in after(loader)["advice"]


@pytest.mark.slow
def test_the_wait_for_the_first_batch_of_each_pass_needs_no_more_workers():
    def collate(rows):
        time.sleep(0.2)

    loader = fl.Loader(range(3), 1, collate_fn=collate, num_workers=3, persistent_workers=True)
    for _ in range(3):
        stats = after(loader, seconds=0.1)
    assert "first batch of each pass" in stats["advice"]


@pytest.mark.slow
def test_a_wait_for_a_batch_that_is_made_already_is_not_blamed_on_the_workers(monkeypatch):
    receive = _MultiProcessingDataLoaderIter._get_data
    monkeypatch.setattr(_MultiProcessingDataLoaderIter, "_get_data", lambda i: slowly(receive(i)))
    loader = fl.Loader(Slow(), 1, num_workers=4, repeat=True)
    assert "in transfer (from the workers)" in after(loader, 20)["advice"]


@pytest.fixture
def slow_files(monkeypatch):
    read = FileSystems.read

    def slow_down():
        monkeypatch.setattr(FileSystems, "read", lambda *a, **k: slowly(slowly(read(*a, **k))))

    return slow_down


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_the_advice_tells_a_corpus_files_from_its_steps(tmp_path, new_machine, slow_files, workers):
    files = write_shards(tmp_path, [240], group=4)
    options = {"num_workers": workers, "persistent_workers": bool(workers)}

    stats = after(fl.Loader(fl.Shards(files, columns=["id"]).map(slowly), 4, **options), 12)
    assert "in process (the corpus's steps)" in stats["advice"]
    assert stats["stages"]["process"] >= 44 * DELAY

    uncached = fl.Shards(files, columns=["id"]).map(slowly, cache=False)
    assert "in process (the functions" in after(fl.Loader(uncached, 2, **options), 8)["advice"]

    new_machine()
    data = fl.Shards(files, columns=["id"]).map(dict)
    slow_files()
    stats = after(fl.Loader(data, 4, **options))
    assert "in fetch (reading the corpus's files). Choose" in stats["advice"]


@pytest.mark.slow
def test_blocks_that_are_fetched_twice_need_a_larger_cache(tmp_path, new_machine, slow_files):
    for number in range(24):
        fl.Table({"x": np.full((2, 4000), number)}).save(tmp_path / f"{number:02}.table")
    small, large = fl.Shards(tmp_path, cache_limit=400_000), fl.Shards(tmp_path)
    slow_files()
    small, large = (after(fl.Loader(data, 2, repeat=True), 48) for data in (small, large))
    assert "Raise cache_limit" in small["advice"]
    assert "cache_limit" not in (large["advice"] or "")
    assert 24 * 64_000 <= large["fetched"] < 25 * 64_000 < small["fetched"]


def test_each_source_counts_its_own_epochs_and_skipped_rows(tmp_path, new_machine):
    def picky(row):
        return {"id": row["id"] // (row["id"] % 3 > 0)}

    known = fl.Shards(write_shards(tmp_path, [30]), columns=["id"])
    sources = {"known": known, "picked": known.map(picky, on_error="skip"), "tiny": {"id": [1, 2]}}
    mix = fl.Mix(sources, {"known": 1, "picked": 10, "tiny": 1})
    loader = fl.Loader(mix, 12, repeat=True, shuffle=True)
    stats = after(loader, 15)
    assert stats["epochs"] == {"known": 0.5, "picked": 7.5, "tiny": 7.5}
    assert stats["skipped"] == 10
    resumed = fl.Loader(mix, 12, repeat=True, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert resumed.stats()["epochs"] == stats["epochs"]


def test_a_fast_loop_has_few_batches_timed_and_its_pauses_are_its_own(monkeypatch):
    """The clock is made up: a batch takes 1 µs for each reading, and the loop's step 8 µs."""
    clock = [1.0, 0]

    def read():
        clock[:] = clock[0] + 1e-6, clock[1] + 1
        return clock[0]

    monkeypatch.setattr(meter, "perf_counter", read)
    loader, delivered = fl.Loader({"x": np.arange(30_000)}, 1), []
    for batch in loader:
        delivered.append(batch["x"])
        clock[0] += 60 if len(delivered) == 5000 else 8e-6
    assert torch.cat(delivered).tolist() == list(range(30_000))
    assert clock[1] < 2 * 30_000 / 4
    assert loader.stats()["waiting"] == pytest.approx(30_000 * 1e-6, rel=0.25)


LEFT_OPEN = """
import feedline as fl
make = lambda: fl.Loader(fl.Mix({"a": {"x": [1, 2]}}, {"a": 1}), 1, repeat=True)
batches = iter(make())
[next(batches) for _ in range(2000)]
"""


@pytest.mark.slow
def test_a_pass_that_is_open_at_the_exit_prints_nothing():
    done = subprocess.run([sys.executable, "-c", LEFT_OPEN], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


SLOW_RANK = """
import json, time
import torch.distributed as dist
import feedline as fl

def run(slow):
    def transform(batch, rng):
        time.sleep(0.1 * (dist.get_rank() in slow))
        return batch

    loader = fl.Loader(range(100), 1, repeat=True, transform=transform)
    for _ in loader:
        dist.barrier()
        if loader.current.step == 12:
            return fl.all_gather(loader.stats()["advice"])

dist.init_process_group("gloo")
found = [run([2]), run([0, 1, 2])]
if dist.get_rank() == 0:
    print(json.dumps(found))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_every_rank_names_the_one_that_holds_it_up(tmp_path, python):
    (script := tmp_path / "slow_rank.py").write_text(SLOW_RANK)
    with python.as_executable():
        output = launching.run(python, launching.torchrun(script, 3), tmp_path)
    one, every = json.loads(output)
    assert all(re.match("Rank 2 waits for data.*in transform", advice) for advice in one)
    assert ["holds it up" in advice for advice in one] == [True, True, False]
    assert [advice[:6] for advice in every] == ["Rank 0", "Rank 1", "Rank 2"]
