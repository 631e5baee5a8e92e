"""Whole sweeps on a real GPU, through the command and its worker processes."""

import os
import signal
import time
from pathlib import Path

import polars as pl
import pytest

import feedline as fl

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# The model notes the device of each training step in a file.
WATCHED = """
if self.training:
    with open("steps", "a") as steps:
        print(x.device, file=steps)
"""
ASSERTING = """
self.calls = getattr(self, "calls", 0) + 1
if self.width == 4 and self.calls == 12:
    x = x + x[torch.tensor([len(x)], device=x.device)]
"""


def steps():
    return Path("steps").read_text().splitlines() if Path("steps").exists() else []


def tune(project, experiment, out, *options):
    done = project.run("tune", experiment, "--out", out, "--jobs", 1, *options)
    assert "unfused" not in done.stderr
    return fl.Run(out).to_dict()["trials"]


def assert_alike(trials, others):
    for trial, other in zip(trials, others, strict=True):
        assert trial["state"] == other["state"] == "complete"
        for name in ("train_loss", "val_loss"):
            expected = pytest.approx([row[name] for row in other["history"]], rel=2e-3)
            assert [row[name] for row in trial["history"]] == expected


def test_a_table_sweep_trains_on_the_gpu_and_predicts_on_either_device(project):
    experiment = project.experiment(
        forward=WATCHED, train={"epochs": 10}, search={"folds": 2, "control": True}
    )
    assert [trial["state"] for trial in tune(project, experiment, "run")] == ["complete"] * 3
    assert set(steps()) == {"cuda:0"}
    run = fl.Run("run")
    assert run.best["metrics"]["test_accuracy"] > 0.8
    project.run("predict", "run", "data.csv", "--out", "predictions.csv")
    on_gpu, on_cpu = pl.read_csv("predictions.csv"), run.predict("data.csv")
    numbers = pl.selectors.float() - pl.selectors.by_name("price")
    expected = pytest.approx(on_cpu.select(numbers).to_numpy(), abs=1e-4)
    assert on_gpu.select(numbers).to_numpy() == expected


def test_a_fused_sweep_follows_the_unfused_one(project):
    alone = tune(project, project.experiment(search={"trials": 4}), "alone")
    fused = tune(project, project.experiment(search={"trials": 4, "fuse": True}), "fused")
    assert_alike(fused, alone)


@pytest.mark.parametrize("fuse", [False, True])
def test_a_killed_sweep_resumes_bit_for_bit(project, outcome, fuse):
    experiment = project.experiment(forward=WATCHED, train={"epochs": 30}, search={"fuse": fuse})
    tune(project, experiment, "whole")
    for moment in (45, 60):
        start, constantly = len(steps()), {"FEEDLINE_CHECKPOINT_SECONDS": "0"}
        with project.start("tune", experiment, "--out", "run", "--jobs", 1, **constantly) as driver:
            while len(steps()) < start + moment:
                assert driver.poll() is None, driver.communicate()[1]
                time.sleep(0.002)
            os.killpg(driver.pid, signal.SIGKILL)
    assert list(Path("run").glob("trials/*/checkpoint.safetensors"))
    tune(project, experiment, "run")
    assert set(steps()) == {"cuda:0"}
    assert outcome("run") == outcome("whole")


def test_a_device_side_assert_fails_its_own_trial_alone(project):
    experiment = project.experiment(
        forward=ASSERTING,
        model={"params": {"width": {"choice": [8, 4, 12, 16]}}},
        train={"optimizer": "Adam"},
        search={"sampler": "grid", "trials": 4},
    )
    trials = tune(project, experiment, "run")
    assert [trial["state"] for trial in trials] == ["complete", "failed", "complete", "complete"]
    assert "CUDA" in trials[1]["error"]


def test_two_workers_that_share_the_gpu_match_one(project):
    sections = {"train": {"batch_size": 33}, "search": {"trials": 2}}
    one = tune(project, project.experiment(**sections), "one")
    shared = project.experiment(**sections, resources={"workers": 2, "gpus": 0.5})
    assert_alike(tune(project, shared, "two"), one)
