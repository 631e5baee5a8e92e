"""The threads and processes behind a pass: whatever happens to them, the rows come and it ends."""

import gc
import os
import signal
import subprocess
import threading
import time

import psutil
import pytest
from corpus_fixtures import write_shards

import feedline as fl
from feedline.data.corpus.shards import background, blocks

pytestmark = [pytest.mark.usefixtures("new_machine"), pytest.mark.slow]

PROGRAM = """
import os, sys, time
from pathlib import Path
import feedline as fl

def step(row):
    if row["id"] == 100:
        Path(os.environ["MARK"] + ".new").write_text(str(os.getpid()))
        os.rename(os.environ["MARK"] + ".new", os.environ["MARK"])
        time.sleep(1000)
    return row

for batch in (batches := iter(fl.Loader(fl.Shards(sys.argv[1]).map(step), 5))):
    if batch["id"][0]:
        while not os.path.exists(os.environ["MARK"]):
            time.sleep(0.01)
        raise ValueError("The loop failed.")
"""


@pytest.fixture(autouse=True)
def own_background(monkeypatch):
    """A pass that another test has left open would keep this one's processes running."""
    monkeypatch.setattr(background.Background, "_current", lambda: None)


def test_a_failed_program_exits_although_a_step_never_ends(python, tmp_path):
    command = [python.path, "-c", PROGRAM, write_shards(tmp_path / "shards")]
    variables = os.environ | {"MARK": str(tmp_path / "mark")}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "ValueError: The loop failed.")
    assert not psutil.pid_exists(int((tmp_path / "mark").read_text()))


def disturbed(row):
    """Send this process a signal at one row, unless it is the loader's."""
    if os.environ["LOADER"] != str(os.getpid()):
        with open(os.environ["LOG"], "a") as log:  # noqa: PTH123
            print(os.getpid(), row["id"], file=log)
        if row["id"] == 100:
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))
    return row


def wait_until(is_true):
    deadline = time.monotonic() + 100
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP])
def test_a_process_that_dies_or_hangs_is_replaced(tmp_path, monkeypatch, sent):
    (log := tmp_path / "log").touch()
    for name, value in {"LOADER": os.getpid(), "LOG": log, "SIGNAL": int(sent)}.items():
        monkeypatch.setenv(name, str(value))
    for module in (background, blocks):
        monkeypatch.setattr(module, "PATIENCE", 0.1)

    def processes_of(rows):
        lines = map(str.split, log.read_text().split("\n")[:-1])
        return {int(pid) for pid, row in lines if int(row) in rows}

    data = fl.Shards(write_shards(tmp_path / "shards", [900], longest=1)).map(disturbed)
    rows = []
    for batch in fl.Loader(data, 10):
        rows += batch["id"].tolist()
        if len(rows) == 30:
            wait_until(lambda: processes_of([100]))
        if len(rows) == 200:
            wait_until(lambda: not any(map(psutil.pid_exists, processes_of([100]))))
        if len(rows) == 650:
            wait_until(lambda: processes_of(range(800, 900)))
    assert rows == list(range(900))
    wait_until(lambda: not any(map(psutil.pid_exists, processes_of(range(900)))))


def test_a_fork_waits_for_a_fetch_whose_locks_it_would_inherit():
    lock, has_begun = threading.Lock(), threading.Event()

    def fetch():
        with background.GATE.inside(), lock:
            has_begun.set()
            time.sleep(0.05)

    threading.Thread(target=fetch).start()
    has_begun.wait()
    if not (child := os.fork()):
        os._exit(lock.locked())
    assert os.waitpid(child, 0)[1] == 0


def test_a_pass_that_another_thread_collects_ends_its_threads_and_processes(tmp_path):
    earlier = set(psutil.Process().children())
    cycle = [iter(fl.Loader(fl.Shards(write_shards(tmp_path)).filter(lambda row: True), 4))]
    cycle += [next(cycle[0]), next(cycle[0]), cycle]
    assert set(psutil.Process().children()) - earlier
    del cycle
    (thread := threading.Thread(target=gc.collect)).start()
    thread.join()
    wait_until(lambda: not set(psutil.Process().children()) - earlier)
