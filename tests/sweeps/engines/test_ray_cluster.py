"""The ray engine on two nodes of two CPUs each. Some tests add nodes, and take them away."""

import shutil
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import ray
from ray import tune

import feedline as fl
from feedline.sweeps.engines.ray.backend import RayBackend

pytestmark = pytest.mark.usefixtures("ray_cluster")


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


def all_is_free():
    return ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"]


def close_to(metrics):
    return {name: value and pytest.approx(value, rel=1e-4) for name, value in metrics.items()}


RANKED = """
import os
import torch
from torch import nn, distributed

class Net(nn.Sequential):
    def __init__(self, in_features, out_features, width):
        super().__init__(nn.Linear(in_features, width), nn.ReLU(), nn.Linear(width, out_features))
        self.width, self.steps = width, 0
        self.sometimes = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        self.steps += self.training and len(x) > 10  # The check's batches are smaller.
        if self.steps == 2 and self.training and distributed.is_initialized():
            print("rank", distributed.get_rank(), "has", len(x), "rows in", os.getpid())
        if self.steps == 6 and self.width == 5:
            raise ValueError("unlucky")
        return super().forward(x) * (1 if self.steps else 1 + self.sometimes)
"""


def test_two_workers_go_on_from_one_match_it_and_outlive_a_failed_trial(
    project, tune_here, capfd, monkeypatch
):
    Path("ranked.py").write_text(RANKED)
    settings = {
        "model": {"class": "ranked.py:Net", "params": {"width": {"choice": [4, 5, 1]}}},
        "train": {"batch_size": 33, "optimizer": {"name": "Adam", "lr": 0.01}},
        "search": {"sampler": "grid", "control": True, "pruner": "asha"},
    }
    one = tune_here(project.experiment(**settings), "one")[0]
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "0")
    with pytest.raises(SystemExit):
        tune_here(project.experiment(**settings), "two", reports=3)
    # Each rank fills a node, so the second and third job never get their workers.
    experiment = project.experiment(**settings, resources={"workers": 2, "cpus": 2})
    two = fl.tune(experiment, out="two", engine="ray", jobs=3).to_dict()

    assert [trial["state"] for trial in two["trials"]] == ["complete", "failed", "pruned"]
    assert "unlucky" in two["trials"][1]["error"]
    pairs = zip([*one["trials"], one["control"]], [*two["trials"], two["control"]], strict=True)
    for alone, parallel in pairs:
        assert parallel["history"] == list(map(close_to, alone["history"]))
    assert two["best"]["metrics"] == close_to(one["best"]["metrics"])
    errors = capfd.readouterr().err
    assert "jobs is 3, but Ray has room for 1 now" in errors
    ranks = sorted({line for line in errors.splitlines() if line.startswith("rank ")})
    assert [line.split(" in ")[0] for line in ranks] == ["rank 0 has 17 rows", "rank 1 has 16 rows"]
    wait_until(all_is_free)


def test_a_trial_that_is_too_large_warns_and_runs_once_the_cluster_has_grown(
    project, ray_cluster, tune_here, outcome
):
    experiment = project.experiment(search={"trials": 1}, resources={"cpus": 3})
    with project.start("tune", experiment, "--out", "run", "--address", ray_cluster.address) as job:
        warning = job.stderr.readline()
        assert "needs 3 CPUs, for 1 worker, but Ray has 4 CPUs on 2 nodes" in warning
        node = ray_cluster.add_node(num_cpus=3)
        try:
            errors = job.communicate()[1]
        finally:
            ray_cluster.remove_node(node)
    assert job.returncode == 0, errors
    assert outcome("run") == tune_here(experiment, "here")


SLOW = """
if self.training and "RAY_JOB_ID" in os.environ:
    Path(f"worker-{os.getpid()}").touch()
    __import__("time").sleep(0.05)
"""


def test_ctrl_c_checkpoints_a_sweep_at_an_address(project, ray_cluster, tune_here):
    experiment = project.experiment(forward=SLOW, train={"epochs": 30}, search={"trials": 1})
    with project.start("tune", experiment, "--out", "run", "--address", ray_cluster.address) as job:
        journal = Path("run/journal.jsonl")
        wait_until(lambda: job.poll() or (journal.exists() and "epoch" in journal.read_text()))
        job.send_signal(signal.SIGINT)
        out, errors = job.communicate()
    assert (job.returncode, out) == (128 + signal.SIGINT, ""), errors
    assert errors.endswith("run the same command again to resume.\n")
    assert Path("run/trials/0/checkpoint.safetensors").exists()
    [worker] = [int(file.name.removeprefix("worker-")) for file in Path().glob("worker-*")]
    wait_until(lambda: all_is_free() and not psutil.pid_exists(worker))
    assert tune_here(experiment, "run") == tune_here(experiment, "whole")


# On the far node it stops for good in the second epoch. On the head it waits until then.
PLACED = """
if self.training and "RAY_JOB_ID" in os.environ:
    import sibling, time
    self.steps = getattr(self, "steps", 0) + 1
    far = os.environ.get("FEEDLINE_SHARED_DIR", "").endswith("far")
    if self.steps == 10 and far:
        Path("far").write_text(sibling.__file__)
        time.sleep(600)
    while self.steps == 10 and not Path("far").exists():
        time.sleep(0.05)
"""


def test_trials_run_on_both_nodes_and_removing_one_loses_none(
    project, ray_cluster, ray_folder, tune_here, outcome, monkeypatch, capfd
):
    Path("sibling.py").write_text("")
    experiment = project.experiment(forward=PLACED, resources={"cpus": 2})
    expected = tune_here(experiment, "here")

    class Saboteur(tune.Callback):
        def on_trial_complete(self, iteration, trials, trial, **info):
            for node in list(ray_cluster.worker_nodes):
                ray_cluster.remove_node(node)

    # The nodes get no help from this machine's disk: the tables and the code are gone from it.
    cache, pack = project.folder / "cache", RayBackend.pack

    def pack_and_hide(backend, parcel):
        packed = pack(backend, parcel)
        shutil.rmtree(cache)
        shutil.rmtree(parcel.code.root)
        Path("model.py").unlink()
        Path("sibling.py").unlink()
        return packed

    monkeypatch.setenv("FEEDLINE_CACHE", str(cache))
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "0")
    monkeypatch.setattr(RayBackend, "pack", pack_and_hide)
    try:
        fl.tune(experiment, out="run", engine="ray", callbacks=[Saboteur()])
    finally:
        if not ray_cluster.worker_nodes:  # Other tests share the cluster.
            monkeypatch.delenv("FEEDLINE_CACHE")
            monkeypatch.delenv("FEEDLINE_CHECKPOINT_SECONDS")
            monkeypatch.setenv("FEEDLINE_SHARED_DIR", f"{ray_folder}/far")
            ray_cluster.add_node(num_cpus=2, resources={"far": 100})

    assert outcome("run") == expected
    assert "lost its worker (its node left the cluster)" in capfd.readouterr().err
    assert not Path(Path("far").read_text()).is_relative_to(project.folder)
    assert not cache.exists()  # Nothing has encoded the tables again.


def test_nodes_that_come_and_go_get_trials_and_lose_only_the_last_step(
    project, ray_cluster, monkeypatch, capfd
):
    def function(trial):
        """Trial 0 holds the only room there was, until trial 1 has outlasted all its nodes."""
        state = {"sum": 0}
        trial.track(state=state)
        for step in range(trial.step, 4):
            stalls = trial.number == 1 and 1 <= step <= losses and not Path(f"lost-{step}").exists()
            print(f"step {trial.number}.{step}")
            while stalls or (trial.number == 0 and not Path("done").exists()):
                time.sleep(0.05)
            state["sum"] += step
            trial.report(value=state["sum"])
            trial.checkpoint()
        Path("done").touch()

    def wait_for_output(trial, text):
        path = Path(f"run/trials/{trial}/output.txt")
        wait_until(lambda: not sweep.is_alive() or (path.exists() and text in path.read_text()))

    losses, nodes = 2, [ray_cluster.add_node(num_cpus=3)]
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")
    options = {"trials": 2, "out": "run", "engine": "ray", "resources": {"cpus": 3}}
    sweep = threading.Thread(target=fl.sweep, args=[function], kwargs=options, daemon=True)
    try:
        sweep.start()  # Only the main thread can add nodes.
        wait_for_output(0, "step")
        for step in range(1, losses + 1):
            nodes.append(ray_cluster.add_node(num_cpus=3))
            wait_for_output(1, f"step 1.{step}")
            Path(f"lost-{step}").touch()
            ray_cluster.remove_node(nodes.pop(), allow_graceful=step != 2)
        nodes.append(ray_cluster.add_node(num_cpus=3))
        sweep.join()
    finally:
        for node in nodes:
            ray_cluster.remove_node(node)
    for trial in fl.Run("run").to_dict()["trials"]:
        assert [row["value"] for row in trial["history"]] == [0, 1, 3, 6]
    steps = sorted([0, 1, 2, 3, *range(1, losses + 1)])
    assert Path("run/trials/1/output.txt").read_text() == "".join(f"step 1.{n}\n" for n in steps)
    errors = capfd.readouterr().err
    assert "1 at once" in errors
    assert errors.count("lost its worker (its node left the cluster)") == losses
