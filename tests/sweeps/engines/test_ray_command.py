"""`feedline tune --engine ray` as a process, with a private instance or with none."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from sweep_fixtures import Project

import feedline as fl
from feedline.errors import RunError

pytestmark = pytest.mark.usefixtures("ray_folder")

COUNTED = """
if self.training and len(x) == 30:
    with open("steps", "a") as steps:
        steps.write(".")
    if "RAY_JOB_ID" in os.environ:
        __import__("time").sleep(0.05)
"""


def steps():
    return Path("steps").stat().st_size if Path("steps").exists() else 0


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def interrupt(project, experiment, send, number, **environment):
    """Send a signal in mid-trial, and wait until no process of the sweep is left."""
    arguments = ["tune", experiment, "--out", "run", "--engine", "ray", "--jobs", 1]
    start = steps()
    # In fresh interpreters, all of Ray's processes descend from the driver.
    with Project(project.folder).start(*arguments, **environment) as driver:
        while steps() < start + 20:
            assert driver.poll() is None, driver.communicate()[1]
            time.sleep(0.01)
        processes = psutil.Process(driver.pid).children(recursive=True)
        send(driver.pid, number)
        out, errors = driver.communicate()
    deadline = time.monotonic() + 45  # Left alone, Ray's agents would stay for 60 s.
    while orphans := list(filter(is_alive, processes)):
        assert time.monotonic() < deadline, orphans
        time.sleep(0.1)
    return driver.returncode, out, errors


@pytest.fixture
def long_sweep(project, reference, tune_here):
    """An experiment, its outcome, and the steps that it takes."""
    train = {"epochs": 12, "batch_size": 30, "schedule": "cosine"}
    experiment = project.experiment(forward=COUNTED, train=train, search={"trials": 2})
    expected, needed = reference(lambda: (tune_here(experiment, "whole"), steps()))
    Path("steps").write_text("." * needed)
    return experiment, expected, needed


@pytest.mark.slow
@pytest.mark.oldest
def test_sigterm_to_all_processes_checkpoints_and_leaves_no_clutter(
    project, long_sweep, tune_here, tmp_path_factory
):
    experiment, expected, needed = long_sweep
    home, temporary = tmp_path_factory.mktemp("home"), tmp_path_factory.mktemp("temporary")
    folders = {"HOME": str(home), "TMPDIR": str(temporary)}
    status, out, errors = interrupt(project, experiment, os.killpg, signal.SIGTERM, **folders)
    assert (status, out) == (128 + signal.SIGTERM, "")
    assert [line.split()[0].rstrip(":") for line in errors.splitlines()] == [
        "Data",
        "Split",
        "The",
        "Running",
        "Stopping.",
        "Stopped",
    ]
    assert [*home.iterdir(), *temporary.iterdir()] == []
    assert tune_here(experiment, "run") == expected
    assert steps() == 2 * needed  # No step was done twice.


@pytest.mark.slow
def test_killing_the_driver_leaves_no_orphan_and_changes_no_bit(project, long_sweep, tune_here):
    experiment, expected, _ = long_sweep
    interrupt(project, experiment, os.kill, signal.SIGKILL, FEEDLINE_CHECKPOINT_SECONDS="0")
    assert Path("run/trials/0/checkpoint.safetensors").exists()
    assert tune_here(experiment, "run") == expected


@pytest.mark.slow
def test_an_address_where_nothing_answers_is_refused(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # Ours, so that nothing else can listen there.
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        done = project.run("tune", project.experiment(), "--address", address, status=2)
    assert done.stderr.startswith(f"Error: Nothing answers at {address} (Connection refused).")


def test_an_address_where_a_web_server_answers_is_refused(project):
    def answer():
        with server.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        with pytest.raises(RunError, match="is not Ray's head node"):
            fl.tune(project.experiment(), address=f"127.0.0.1:{server.getsockname()[1]}")


@pytest.mark.parametrize("address", ["ray://127.0.0.1:0", "127.0.0.1", "127.0.0.1:port"])
def test_an_address_of_another_form_is_refused(project, address):
    with pytest.raises(RunError, match="is not the address of a Ray node"):
        fl.tune(project.experiment(), address=address)


def test_a_trial_larger_than_this_machine_is_refused_before_ray_starts(project, monkeypatch):
    monkeypatch.setattr("feedline.sweeps.engines.plan.usable_cpus", lambda: 2)
    monkeypatch.setattr("feedline.sweeps.engines.ray.cluster.sweeps_instance", None)
    with pytest.raises(RunError, match="needs 3 CPUs, for 3 workers, but Ray has 2 CPUs"):
        fl.tune(project.experiment(resources={"workers": 3, "gpus": 0}), engine="ray")


@pytest.mark.slow
def test_without_ray_the_message_says_what_to_install(project, monkeypatch):
    Path("hidden").mkdir()
    Path("hidden/sitecustomize.py").write_text("import sys; sys.modules['ray'] = None")
    done = project.run(
        "tune", project.experiment(), "--engine", "ray", status=2, PYTHONPATH="hidden"
    )
    assert "ray is not installed. Run: pip install 'feedline[ray]'" in done.stderr
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(RunError, match=r"fl\.trainable needs Ray Tune"):
        fl.trainable(project.experiment())
