"""Sweeps of a function on real workers, with real kills."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import loops
import pytest
from inline_engine import Foreground

import feedline as fl

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("preloaded")]

ON_CPU = {"gpus": 0}
TRAIN = {"metric": "loss", "mode": "min", "trials": 3, "start_with": loops.EACH_ORDER}
LAGGED = {"metric": "loss", "mode": "min", "trials": 24, "steps": 5, "lag": 3, "resources": ON_CPU}
BOWL = {"x": {"uniform": [-5, 5]}}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(call, **environment):
    """Run a script without a `__main__` guard, as the leader of a process group."""
    tests = str(Path(loops.__file__).parent)
    Path("script.py").write_text(
        f"import os, sys; sys.path.append({tests!r}); os.environ['DRIVER'] = str(os.getpid())\n"
        f"import feedline as fl, loops\n{call}\n"
    )
    return subprocess.run(
        [sys.executable, "script.py"],
        env=os.environ | environment,
        process_group=0,
        capture_output=True,
        text=True,
    )


def test_kills_at_many_moments_give_the_undisturbed_history(outcome):
    with Foreground().installed():
        fl.sweep(
            fl.with_parameters(loops.train, data=loops.data()), loops.SPACE, out="whole", **TRAIN
        )
    call = (
        "data = loops.data()\n"
        "def train(trial): return loops.train(trial, data)\n"
        f"fl.sweep(train, loops.SPACE, out='run', jobs=1, resources={ON_CPU}, **{TRAIN})"
    )
    # The three trials step their schedulers at an epoch's top, before the report and after it.
    for moment in ["0 batch 4", "1 unreported 0", "1 reported 1", "2 reported 0", "2 unreported 1"]:
        done = script(call, KILL_AT=moment, FEEDLINE_CHECKPOINT_SECONDS="0")
        assert done.returncode == -signal.SIGKILL, done.stderr
        assert "cannot" not in done.stderr
    done = script(call)
    assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr
    assert outcome("run") == outcome("whole")


@pytest.fixture
def lagged():
    with Foreground().installed():
        shown = fl.sweep(loops.bowl, BOWL, out="whole", **LAGGED).to_dict()
    assert {trial["state"] for trial in shown["trials"]} == {"complete", "pruned"}
    return shown


def test_with_lag_any_jobs_and_kills_give_the_same_sweep(lagged):
    for jobs, moment in [(3, "7 step 0"), (2, "15 step 0"), (1, "20 step 0"), (3, "")]:
        call = f"fl.sweep(loops.bowl, {BOWL}, out='run', jobs={jobs}, **{LAGGED})"
        done = script(call, KILL_AT=moment)
        assert done.returncode == (-signal.SIGKILL if moment else 0), done.stderr
    assert fl.Run("run").to_dict() == lagged


def test_with_lag_ray_gives_the_same_sweep_and_callbacks_hear_it(ray_instance, lagged):
    heard = []
    callbacks = [lambda trial, metrics: heard.append((trial["number"], metrics["loss"]))]
    run = fl.sweep(loops.bowl, BOWL, out="run", engine="ray", jobs=3, callbacks=callbacks, **LAGGED)
    assert run.to_dict() == lagged
    told = [(t["number"], row["loss"]) for t in lagged["trials"] for row in t["history"]]
    assert sorted(heard) == sorted(told)


def test_a_worker_that_hangs_has_no_memory_or_has_a_dead_device_is_replaced(capfd):
    deeds = ["none", "assert", "none", "memory", "none", "hang", "none"]
    run = fl.sweep(
        loops.stubborn,
        {"deed": {"choice": deeds}},
        metric="loss",
        mode="min",
        out="run",
        sampler="grid",
        jobs=1,
        trial_timeout="3s",
        resources=ON_CPU,
    )
    assert run.trials["state"].to_list() == ["complete", "failed"] * 3 + ["complete"]
    _, device, _, memory, _, hang, _ = run.trials["error"]
    assert "device-side assert" in device
    assert "Memory ran out on cpu" in memory
    assert "reported nothing within search.trial_timeout, 3s" in hang
    assert "lost its worker" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "engine", ["local", pytest.param("ray", marks=pytest.mark.ray("ray_instance"))]
)
def test_two_ranks_report_as_one_resume_and_are_told_of_a_mismatch(engine, request, monkeypatch):
    if engine == "ray":
        request.getfixturevalue("ray_instance")
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "0")
    function = fl.with_parameters(loops.ranked, data=loops.data())
    space = {
        "deed": {"choice": ["train", "all report", "one reports"]},
        "lr": 0.1,
        "schedule": "top",
    }
    options = {"metric": "loss", "mode": "min", "sampler": "grid", "engine": engine, "jobs": 1}
    options["resources"] = ON_CPU | {"workers": 2}

    def interrupt(trial, metrics):
        if len(trial["history"]) == 2:
            raise KeyboardInterrupt

    whole = fl.sweep(function, space, out="whole", **options).to_dict()["trials"]
    assert [row["loss"] for row in whole[1]["history"]] == [12, 12]
    assert "Rank 0 reports while rank 1 asks for a batch" in whole[2]["error"]
    if engine == "local":
        with pytest.raises(KeyboardInterrupt):
            fl.sweep(function, space, out="run", trials=1, callbacks=[interrupt], **options)
        assert Path("run/trials/0/checkpoint.safetensors").exists()
        assert fl.sweep(function, space, out="run", trials=1, **options).best == whole[0]


def test_a_node_without_the_users_modules_runs_the_runs_copy(ray_cluster, monkeypatch):
    Path("mine").mkdir()
    Path("mine/far_layers.py").write_text("def where():\n    return len(__file__)\n")
    monkeypatch.syspath_prepend("mine")
    from far_layers import where

    from feedline.sweeps.engines.pool import WorkerPool

    def provide_and_hide(pool, *parts, provide=WorkerPool.provide):
        provide(pool, *parts)
        Path("mine/far_layers.py").unlink()

    monkeypatch.setattr(WorkerPool, "provide", provide_and_hide)
    options = {"metric": "loss", "mode": "min", "trials": 1, "engine": "ray"}
    run = fl.sweep(lambda trial: where(), {}, out="run", **options)
    assert run.best["metrics"]["loss"] not in (None, where())
