"""The processes that trials start, and what becomes of a sweep when any process is signalled."""

import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import time
import weakref
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch
from preloading import FRESH_PYTHON

import feedline as fl

pytestmark = pytest.mark.slow

ONE = {"metric": "loss", "mode": "min", "out": "run", "trials": 1, "jobs": 1, "sampler": "random"}
ONE |= {"resources": {"gpus": 0}}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, preloaded, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["local", pytest.param("ray", marks=pytest.mark.ray("ray_instance"))])
def engine(request):
    if request.param == "ray":
        request.getfixturevalue("ray_instance")
    return request.param


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def status(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status()
    return psutil.STATUS_ZOMBIE


def noted():
    """The ids that the trials have written down."""
    return [int(path.name) for path in Path().glob("[0-9]*")]


def wait_for_the_end_of(pids):
    wait_until(lambda: {status(pid) for pid in pids} == {psutil.STATUS_ZOMBIE})


def test_a_trial_can_terminate_its_children_and_those_that_it_leaves_end(engine, monkeypatch):
    monkeypatch.setattr(sys, "executable", FRESH_PYTHON)  # Its children descend from the driver.

    def train(trial):
        for _ in range(5):
            with multiprocessing.Pool(2) as pool:
                next(pool.imap_unordered(time.sleep, [0, 600, 600]))
        forks = [multiprocessing.Process(target=time.sleep, args=(600,)) for _ in range(2)]
        for fork in forks:
            fork.start()
        programs = [subprocess.Popen(["sleep", "600"], start_new_session=n == 2) for n in range(3)]
        forks[0].terminate()
        forks[0].join()
        programs[0].terminate()
        programs[0].wait()
        orphan = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True)
        for pid in [int(orphan), *(child.pid for child in forks + programs)]:
            Path(str(pid)).touch()
        return forks[0].exitcode

    run = fl.sweep(train, {}, engine=engine, **ONE)
    assert (run.best["metrics"]["loss"], len(noted())) == (-signal.SIGTERM, 6)
    wait_for_the_end_of(noted())


def test_a_trial_whose_loader_worker_is_killed_in_mid_batch_continues(engine, capfd):
    class Rows:
        def __len__(self):
            return 6

        def __getitem__(self, row):
            return torch.ones(50_000), os.getpid()  # It is more than a pipe holds.

    def train(trial):
        total = 0
        for ones, pid in fl.Loader(Rows(), 1, num_workers=1):
            total += ones.mean()
            if not Path("killed").exists():
                Path("killed").touch()
                time.sleep(0.2)
                os.kill(int(pid), signal.SIGKILL)
        return total

    assert fl.sweep(train, {}, engine=engine, **ONE).best["metrics"]["loss"] == 6
    assert "Trial 0 lost its worker" in capfd.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGKILL, getattr(signal, "SIGRTMIN", 29) + 1])
def test_a_worker_with_a_child_that_dies_in_mid_message_is_replaced(number, monkeypatch):
    def train(trial):
        with ProcessPoolExecutor(1) as pool:
            Path(str(pool.submit(os.getpid).result())).touch()
            Path("worker").write_text(str(os.getpid()))
            trial.track(state={"weights": torch.zeros(2_000_000)})
            trial.report(loss=1)
            Path("reported").touch()
            trial.checkpoint()

    def kill_once(trial, metrics):
        if not Path("killed").exists():
            Path("killed").touch()
            wait_until(Path("reported").exists)
            worker = int(Path("worker").read_text())
            wait_until(lambda: status(worker) == psutil.STATUS_SLEEPING)
            os.kill(worker, number)

    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")
    assert fl.sweep(train, {}, callbacks=[kill_once], **ONE).best["state"] == "complete"
    assert len(noted()) == 2
    wait_for_the_end_of(noted())


SCRIPT = f"""
import os, subprocess, time
from pathlib import Path
import feedline as fl

class Rows:
    def __len__(self):
        return 4

    def __getitem__(self, row):
        return row, os.getpid()

def train(trial):
    total = 0
    for row, pid in fl.Loader(Rows(), 1, num_workers=1, multiprocessing_context=METHOD):
        total += row
        if not Path("ready").exists():
            program = subprocess.Popen(["sleep", "600"])
            for each in (os.getpid(), int(pid), program.pid):
                Path(str(each)).touch()
            Path("ready").touch()
            raise ValueError(program.wait())
    return total

fl.sweep(train, {{}}, **{ONE})
"""


@contextmanager
def script(method="fork"):
    """A sweep whose trial waits for a program, if it runs for the first time."""
    Path("script.py").write_text(SCRIPT.replace("METHOD", repr(method)))
    with subprocess.Popen([sys.executable, "script.py"], process_group=0) as driver:
        try:
            wait_until(Path("ready").exists)
            yield driver
        finally:
            driver.kill()


def test_sigterm_to_all_processes_fails_no_trial():
    with script() as driver:
        for pid in [driver.pid, *sorted(noted())]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        driver.wait()
    assert fl.Run("run").trials["state"].to_list() == ["unfinished"]
    with script() as driver:
        assert driver.wait() == 0
    assert fl.Run("run").best["metrics"]["loss"] == 6


def test_ctrl_z_suspends_a_trials_processes_and_a_killed_driver_takes_them_along(monkeypatch):
    monkeypatch.setattr(sys, "executable", FRESH_PYTHON)  # A launcher would stand in between.
    with script() as driver:
        for _ in range(2):
            os.killpg(driver.pid, signal.SIGTSTP)
            wait_until(lambda: {status(pid) for pid in noted()} == {psutil.STATUS_STOPPED})
            wait_until(lambda: status(driver.pid) == psutil.STATUS_STOPPED)
            os.killpg(driver.pid, signal.SIGCONT)
            wait_until(lambda: psutil.STATUS_STOPPED not in map(status, noted()))
    wait_for_the_end_of(noted())


def test_a_scripts_dataset_reaches_spawned_loader_workers():
    Path("ready").touch()
    with script("spawn") as driver:
        assert driver.wait() == 0
    assert fl.Run("run").best["metrics"]["loss"] == 6


def test_models_with_a_reference_cycle_do_not_pile_up():
    def train(trial):
        gc.disable()  # Python's own collections would come at no particular time.
        alive = vars(torch).setdefault("alive", weakref.WeakSet())
        earlier, model = len(alive), torch.nn.Linear(4000, 4000)
        model.register_forward_hook(model.forward)
        alive.add(model)
        return earlier

    assert fl.sweep(train, {}, **ONE | {"trials": 4}).trials["loss"].to_list() == [0] * 4
