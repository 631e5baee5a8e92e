"""Real worker processes, real kills and real signals."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import polars as pl
import psutil
import pytest
from preloading import FRESH_PYTHON, processes_in

import feedline as fl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("preloaded")]

# In a worker, the model counts its training steps in a file, slowly enough to be watched.
WATCHED = """
if self.training and len(x) == 30 and "WATCHED" in os.environ:
    with open("steps", "a") as steps:
        steps.write(".")
    import time
    time.sleep(0.01)
"""
CONSTANTLY = {"FEEDLINE_CHECKPOINT_SECONDS": "0", "WATCHED": ""}


def steps():
    return Path("steps").stat().st_size if Path("steps").exists() else 0


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.002)


def ends(process):
    """Whether it is soon gone, or a zombie that nobody has collected."""
    with suppress(psutil.NoSuchProcess):
        for _ in range(3000):
            if process.status() == psutil.STATUS_ZOMBIE:
                break
            time.sleep(0.01)
        else:
            return False
    return True


def results(run):
    files = Path(run).glob("trials/*/weights-*")
    return fl.Run(run).to_dict(), {path.relative_to(run): path.read_bytes() for path in files}


@pytest.fixture
def undisturbed(project, reference, tune_here):
    """An experiment of 4 trials, 12 epochs and 7 steps, and its results."""
    train = {"epochs": 12, "batch_size": 30, "schedule": "cosine"}
    experiment = project.experiment(forward=WATCHED, train=train, search={"trials": 4})
    return experiment, reference(lambda: tune_here(experiment, "whole"))


@pytest.mark.parametrize("jobs", [1, 2])
def test_any_number_of_jobs_gives_identical_trials(project, undisturbed, jobs):
    experiment, expected = undisturbed
    project.run("tune", experiment, "--out", "run", "--jobs", jobs)
    assert results("run") == expected


def test_kills_at_many_moments_change_no_bit_and_leave_no_orphan(project, undisturbed):
    experiment, expected = undisturbed
    moments = random.Random(0)
    files = ["run/.lock", "run/code", "run/run.json"]
    for kill, moment in enumerate([*files, *(moments.randint(15, 55) for _ in range(6))]):
        start, cold = steps(), {"FEEDLINE_CACHE": "cache"}
        with project.start("tune", experiment, "--out", "run", **CONSTANTLY, **cold) as driver:
            if moment in files:
                wait_until(Path(moment).exists, driver)
            else:
                wait_until(lambda: steps() >= start + moment, driver)  # noqa: B023
            processes = processes_in(project.folder)
            (os.kill if kill % 2 else os.killpg)(driver.pid, signal.SIGKILL)
        assert len(processes) > (moment not in files)
        assert all(map(ends, processes))
    project.run("tune", experiment, "--out", "run", **cold)
    assert results("run") == expected


def test_signals_take_a_checkpoint_and_no_step_is_done_twice(project, undisturbed):
    experiment, expected = undisturbed
    for number, send in [(signal.SIGINT, os.killpg), (signal.SIGTERM, os.killpg)]:
        start = steps()
        with project.start("tune", experiment, "--out", "run", WATCHED="") as driver:
            wait_until(lambda: steps() >= start + 45, driver)  # noqa: B023
            send(driver.pid, number)
            _, errors = driver.communicate()
        assert driver.returncode == 128 + number
        assert errors.endswith("run the same command again to resume.\n")
        assert "Traceback" not in errors
        assert list(Path("run").glob("trials/*/checkpoint.safetensors"))
    project.run("tune", experiment, "--out", "run", WATCHED="")
    assert results("run") == expected
    assert 0 <= steps() - 4 * 12 * 7 < 10  # The check of the model takes the few others.
    assert not list(Path("run").glob("trials/*/checkpoint.safetensors"))


DEADLY = """
self.calls = getattr(self, "calls", 0) + 1
if self.calls == 12 and (self.width == 4 or not Path("died").exists()):
    Path("died").touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_dead_worker_is_replaced_and_its_trial_retried_a_few_times(project):
    experiment = project.experiment(
        forward=DEADLY,
        model={"params": {"width": {"choice": [8, 4]}}},
        train={"optimizer": "Adam"},
        search={"sampler": "grid"},
    )
    done = project.run("tune", experiment, "--out", "run", "--jobs", 1)
    assert "Trial 0 lost its worker (killed by SIGKILL" in done.stderr
    survivor, victim = fl.Run("run").to_dict()["trials"]
    assert (survivor["state"], victim["state"]) == ("complete", "failed")
    assert "died 3 times" in victim["error"]


def test_workers_map_one_table_and_keep_their_prints_out_of_the_results(project):
    forward = """
    maps = [line.split()[-1] for line in open("/proc/self/maps") if "cache" in line]
    tables = sorted({path for path in maps if path.startswith(os.environ["FEEDLINE_CACHE"])})
    os.write(1, (__import__("json").dumps([os.getpid(), torch.get_num_threads(), tables]) + "\\n").encode())
    """  # noqa: E501
    experiment = project.experiment(forward=forward, resources={"cpus": 2}, train={"epochs": 1})
    done = project.run("tune", experiment, "--out", "run", "--jobs", 1)
    seen = [json.loads(line) for line in done.stderr.splitlines() if line.startswith("[")]
    assert len({process for process, _, _ in seen}) == 1
    assert all(threads == 2 and tables for _, threads, tables in seen)
    assert done.stdout.startswith("Best by val_loss")


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_a_worker_that_is_stuck_in_c_code_ends_with_its_driver():
    worker = (
        "from feedline.sweeps.engines.local_worker import _end_with_driver; _end_with_driver(); "
        "print(flush=True); sum(range(10**11))"
    )
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {worker!r}])"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([FRESH_PYTHON, "-c", parent], **pipes) as driver:
        driver.stdout.readline()
        (stuck,) = psutil.Process(driver.pid).children()
        driver.kill()
        assert ends(stuck)


def test_two_local_workers_share_each_batch_and_match_one(project, tune_here, capfd):
    sections = {"train": {"batch_size": 33}, "search": {"trials": 2, "pruner": "asha"}}
    one = tune_here(project.experiment(**sections), "one")[0]
    experiment = project.experiment(**sections, resources={"workers": 2, "gpus": 0})
    two = fl.tune(experiment, out="two").to_dict()
    for alone, parallel in zip(one["trials"], two["trials"], strict=True):
        assert parallel["state"] == alone["state"]
        assert parallel["history"] == [pytest.approx(row, rel=1e-4) for row in alone["history"]]
    assert two["best"]["metrics"] == pytest.approx(one["best"]["metrics"], rel=1e-4)
    assert "Warning" not in capfd.readouterr().err


def test_two_workers_that_accumulate_match_one_with_the_whole_batch(project, tune_here):
    train = {"epochs": 2, "validate_every": 3, "warmup": 0.2, "schedule": "linear"}
    sections = {"search": {"trials": 1}, "data": {"labels": ["kind", "price"], "meta": ["id"]}}
    cells = pl.read_csv("data.csv")
    cells.with_columns(price=pl.when(pl.col("a") > 0).then("price")).write_csv("data.csv")
    one = tune_here(project.experiment(**sections, train=train | {"batch_size": 33}), "one")[0]
    sections |= {"train": train | {"batch_size": 11, "accumulate": 3}}
    experiment = project.experiment(**sections, resources={"workers": 2, "gpus": 0})
    history = fl.tune(experiment, out="two").to_dict()["best"]["history"]
    assert len(history) == 5
    for name in ("train_loss", "val_loss"):
        expected = [row[name] for row in one["best"]["history"]]
        assert [row[name] for row in history] == pytest.approx(expected, rel=1e-4)
