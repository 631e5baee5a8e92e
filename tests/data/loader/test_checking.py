import json
import os
import re
import subprocess
import sys

import pytest
import rank_cases
import webdataset
from datasets.distributed import split_dataset_by_node
from rank_cases import RIGHT, ROWS, WRONG, hub_stream, ids
from torch.utils.data import ChainDataset, DataLoader, DistributedSampler

import feedline as fl
from feedline.data.loader.monitor import wait_seconds


def torchrun(python, folder, *arguments, fails=False):
    launch = ["torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    with python.as_executable():
        done = subprocess.run(
            [sys.executable, "-m", *launch, "--local-addr=127.0.0.1", *arguments],
            cwd=folder,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
            timeout=240,
        )
    assert bool(done.returncode) == fails, done.stderr
    return done


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request, tmp_path_factory, python):
    """Each rank's outcome of each case."""
    folder = tmp_path_factory.mktemp("ranks")
    for shard in range(6):
        with webdataset.TarWriter(str(folder / f"shard-{shard}.tar")) as writer:
            for row in ROWS[shard::6]:
                writer.write({"__key__": str(row), "txt": "text"})
    torchrun(python, folder, f"--nproc-per-node={request.param}", rank_cases.__file__, "found.json")
    return json.loads((folder / "found.json").read_text())


@pytest.mark.parametrize("case", RIGHT)
def test_correct_code_gets_each_row_once(ranks, case):
    assert not [found for found in ranks[case] if isinstance(found, str)]
    assert sorted(row for found in ranks[case] for row in found) == list(ROWS)


@pytest.mark.parametrize("case", WRONG)
def test_code_that_would_lose_rows_is_told_the_fix(ranks, case):
    _, remedy, raising = WRONG[case]
    for rank in raising or range(len(ranks[case])):
        assert re.search(f"rank_cases.py:.*{remedy}", str(ranks[case][rank]))


def test_a_rank_does_not_wait_for_one_that_has_ended(ranks):
    assert re.search("has ended without it.*world_size=1", ranks["after the others ended"])


def test_an_error_is_printed_if_a_collective_call_keeps_it_from_being_raised(ranks):
    assert re.match("feedline: .*the loader's seed", ranks["printed"][0])


def test_passes_leave_no_keys_in_the_store(ranks):
    before, after = ranks["keys"][0]
    assert after <= before


RESTARTED = """
import itertools, os, sys
import torch.distributed as dist
import feedline as fl

rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
os.environ["GROUP_WORLD_SIZE"] = "2"  # Several machines count their restarts differently.
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
if attempt:  # gloo itself would find the last attempt's address of the other rank.
    for key in store.list_keys():
        if key.endswith(f"cpu//0/{rank}"):
            store.delete_key(key)
    store.set(f"clean/{rank}", "")
    store.wait(["clean/0", "clean/1"])
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)

loader = fl.Loader(range(20), 2, shuffle=True, seed=attempt)
if not attempt:
    if rank == 0:
        list(itertools.islice(loader, 3))
    dist.barrier()
    os._exit(1)
print(sorted(loader.gather(list(loader)).tolist()) == list(range(20)), flush=True)
if rank == 0:
    (log := open("log.txt", "w")).write("closed at the exit")
    list(itertools.islice(loader, 3))
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_restarted_job_begins_afresh_and_a_last_partial_pass_fails_it(python, tmp_path):
    (tmp_path / "job.py").write_text(RESTARTED)
    arguments = "--nproc-per-node=2", "--max-restarts=1", "job.py"
    done = torchrun(python, tmp_path, *arguments, fails=True)
    assert done.stdout.count("True") == 2
    assert re.search("feedline: Rank 0 .* has ended without it.*world_size=1", done.stderr)
    assert (tmp_path / "log.txt").read_text() == "closed at the exit"


def by_torch(rank):
    return DataLoader(ROWS, None, sampler=DistributedSampler(ROWS, 2, rank))


def by_datasets(rank):
    return split_dataset_by_node(hub_stream(), rank, 2)


@pytest.mark.parametrize("split", [by_torch, by_datasets, lambda r: ChainDataset([by_datasets(r)])])
def test_a_known_splitter_needs_no_process_group(split):
    loaders = [fl.Loader(split(rank), 5, rank=rank, world_size=2, seed=0) for rank in range(2)]
    assert sorted(ids(loaders[0]) + ids(loaders[1])) == list(ROWS)


def test_a_stream_that_is_split_between_machines_may_be_split_again_on_each():
    loaders = [
        fl.Loader(by_datasets(machine), 5, rank=rank, world_size=2, sharded=False, seed=0)
        for machine in range(2)
        for rank in range(2)
    ]
    assert sorted(row for loader in loaders for row in ids(loader)) == list(ROWS)


def test_a_shuffle_without_a_seed_is_refused_without_a_process_group(monkeypatch):
    def play(streams):
        loaders = [fl.Loader(each, 5, rank=r, world_size=2) for r, each in enumerate(streams)]
        return sorted(row for loader in loaders for row in ids(loader))

    for _ in range(2):
        assert play([hub_stream().shuffle()] * 2) == list(ROWS)
    with pytest.raises(fl.FeedlineError, match=r"shuffle\(seed="):
        play([hub_stream().shuffle(), hub_stream().shuffle()])
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(fl.FeedlineError, match=r"shuffle\(seed="):
        ids(fl.Loader(hub_stream().shuffle(), 5, device="cpu"))


@pytest.mark.parametrize("text", ["soon", "-1"])
def test_a_bad_limit_is_named(monkeypatch, text):
    monkeypatch.setenv("FEEDLINE_RANK_WAIT_SECONDS", text)
    with pytest.raises(fl.FeedlineError, match=f"FEEDLINE_RANK_WAIT_SECONDS is '{text}'"):
        wait_seconds()


SWEEP = """
import feedline as fl

def train(trial):
    loader, validation = fl.Loader(range(40), 2, shuffle=True), fl.Loader(range(12), 2)
    for step, _ in enumerate(batch for _ in range(2) for batch in loader):
        if step % 3 == 2:
            if trial.params["x"] < 6 or fl.topology().rank == 0:
                list(validation)
            trial.report(loss=trial.params["x"] % 4)

if __name__ == "__main__":
    space, resources = {"x": {"choice": [0, 1, 2, 3, 6, 4, 5]}}, {"workers": 2, "gpus": 0}
    options = {"sampler": "grid", "pruner": "asha", "steps": 6, "jobs": 1, "resources": resources}
    fl.sweep(train, space, metric="loss", mode="min", out="run", **options)
"""


@pytest.mark.slow
@pytest.mark.usefixtures("preloaded")
def test_trials_that_are_pruned_in_mid_pass_leave_the_check_in_order(tmp_path):
    (tmp_path / "sweep.py").write_text(SWEEP)
    subprocess.run([sys.executable, "sweep.py"], cwd=tmp_path, check=True, timeout=240)
    trials = {trial["params"]["x"]: trial for trial in fl.Run(tmp_path / "run").to_dict()["trials"]}
    assert "world_size=1" in trials.pop(6)["error"]
    assert {trial["state"] for trial in trials.values()} == {"complete", "pruned"}
