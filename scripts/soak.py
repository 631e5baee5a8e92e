"""Disturb sweeps with seeded faults, and look for a wrong result, a hang or a leftover process.

It signals only its own descendants, and damages only files in its own temporary folder.
"""

import argparse
import ctypes
import gc
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil
import torch

import feedline as fl

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from preloading import Python

PR_SET_CHILD_SUBREAPER = 36
PRELOADED = ["torch._dynamo", "feedline.sweeps.engines.worker"]
PRELOADED += ["feedline.sweeps.function.runner", "feedline.tabular.experiment.runner"]
OF_DRIVERS = ["optuna", "feedline.api.sweep", "feedline.api.tune", "feedline.sweeps.engines.local"]
OF_DRIVERS += [f"feedline.tabular.experiment.{name}" for name in ("workload", "predictor")]
SIGNALS = [
    *[signal.SIGKILL, signal.SIGTERM] * 3,
    *[signal.SIGINT, signal.SIGHUP, signal.SIGSEGV, signal.SIGBUS, signal.SIGUSR1, signal.SIGALRM],
    *[signal.SIGSTOP, signal.SIGRTMIN + 1],
]
SEARCHES = [
    {"sampler": "random", "pruner": "none", "trials": 3, "jobs": 1},
    {"sampler": "tpe", "pruner": "asha", "lag": 2, "trials": 8, "jobs": 2},
    TABLE := {"sampler": "random", "pruner": "none", "trials": 3},
]
EPOCHS = 3
DISTURBED_STARTS = 8
SECONDS_OF_A_HANG = 90
FINISHED, CRASHED, REFUSED, STOPPED = range(4)


class Finding(Exception):
    """Something that feedline promises has not held."""


def train(trial):
    model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), trial.params["lr"], momentum=0.9)
    rows = list(torch.linspace(-1, 1, 96).reshape(24, 4))
    loader = fl.Loader(rows, 8, shuffle=True, num_workers=1, persistent_workers=True)
    subprocess.Popen(["sleep", "600"])  # The trial forgets it.
    with ProcessPoolExecutor(1) as pool:
        target = pool.submit(abs, -1.0).result()
    trial.track(model=model, optimizer=optimizer, loader=loader)
    for _ in range(trial.step, EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            (model(batch) - target).square().mean().backward()
            optimizer.step()
        trial.report(loss=(model(torch.stack(rows)) - target).square().mean())


def write_table():
    draw = random.Random(0)
    rows = [(draw.random(), draw.choice("abc")) for _ in range(200)]
    lines = [f"{x},{kind},{x > 0.5 or kind == 'a'}" for x, kind in rows]
    Path("table.csv").write_text("\n".join(["x,kind,label", *lines]))


def tune_table():
    """The driver predicts, since a process that has used polars must not fork another."""
    experiment = {
        "data": {"path": "table.csv", "labels": ["label"]},
        "train": {"batch_size": 32, "epochs": EPOCHS},
        "search": TABLE,
        "resources": {"gpus": 0},
    }
    fl.tune(experiment, out="run", jobs=1).predict("table.csv").write_csv("predictions.csv")


def run_sweep(search):
    """Run the sweep in the folder `run`, and return how that ended."""
    options = {"metric": "loss", "mode": "min", "steps": EPOCHS, "resources": {"gpus": 0}}
    try:
        if search is TABLE:
            tune_table()
        else:
            fl.sweep(train, {"lr": {"loguniform": [1e-3, 0.3]}}, out="run", **options, **search)
    except KeyboardInterrupt:
        return STOPPED
    except Exception as error:
        traceback.print_exc()
        return REFUSED if isinstance(error, fl.FeedlineError) else CRASHED
    return FINISHED


def result(search):
    run = fl.Run("run")
    if search is TABLE:
        return run.to_dict(), Path("predictions.csv").read_text()
    return run.to_dict(), {name: value.tolist() for name, value in run.state("model").items()}


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def is_launcher(process):
    """Whether it only stands for a worker that the server has forked."""
    with suppress(psutil.Error):
        return any(word.endswith("launcher.py") for word in process.cmdline())
    return False


class Soak:
    def __init__(self):
        self.server = set(psutil.Process().children())
        self.counts, self.story = Counter(), []

    @property
    def faults(self):
        return self.counts["signals"] + self.counts["damaged files"]

    def processes(self):
        """All that the sweeps have started. An orphan becomes this process's child."""
        found = set(psutil.Process().children(recursive=True)) - self.server
        return sorted(filter(is_alive, found), key=lambda process: process.pid)

    def start(self, search, draw=None):
        """Run the sweep in a forked driver, with signals if `draw` is given. Return its status."""
        sys.stdout.flush()
        if not (pid := os.fork()):
            status = CRASHED
            try:
                os.setpgid(0, 0)
                os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
                status = run_sweep(search)
            finally:
                os._exit(status)
        driver = psutil.Process(pid)
        try:
            # A third loss of its worker would rightly fail a trial, and so change TPE's proposals.
            for _ in range(2 if draw else 0):
                self.wait_for_a_moment(driver, draw)
                if is_alive(driver):
                    self.send_signal(driver, draw)
            status = driver.wait(SECONDS_OF_A_HANG)
        except psutil.TimeoutExpired:
            self.end_leftovers(0)
            raise Finding("The sweep hangs.") from None
        self.story.append(f"status {status}")
        if left := self.end_leftovers(10):
            raise Finding(f"Processes are left: {left}")
        if status == CRASHED:
            raise Finding("The driver ended with a traceback.")
        return status

    def wait_for_a_moment(self, driver, draw):
        """Wait until the journal has grown, or in one case of five, only for a short while."""

        def size():
            with suppress(FileNotFoundError):
                return Path("run/journal.jsonl").stat().st_size
            return 0

        goal = size() + draw.randrange(1, 400) * (draw.random() > 0.2)
        deadline = time.monotonic() + 5
        while size() < goal and is_alive(driver) and time.monotonic() < deadline:
            time.sleep(0.005)
        time.sleep(draw.uniform(0, 0.05))

    def send_signal(self, driver, draw):
        number, place, to_all = draw.choice(SIGNALS), draw.random(), draw.random() < 0.15
        targets = [process for process in self.processes() if not is_launcher(process)] or [driver]
        with suppress(psutil.Error):  # Forgotten programs must not draw most of the signals.
            sleepers = [process for process in targets if process.name() == "sleep"]
            targets = [process for process in targets if to_all or process not in sleepers[1:]]
        index = int(place * len(targets))
        self.story.append(f"signal {number} to {'all' if to_all else index} of {len(targets)}")
        self.counts["signals"] += 1
        for each in [number, signal.SIGCONT] if number == signal.SIGSTOP else [number]:
            for process in targets if to_all else [targets[index]]:
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(each)
            time.sleep(0.05 * (each == signal.SIGSTOP))

    def end_leftovers(self, patience):
        """Kill the processes that have not ended after this many seconds, and describe them."""
        deadline = time.monotonic() + patience
        while (left := self.processes()) and time.monotonic() < deadline:
            time.sleep(0.01)
        described = list(map(str, left))
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(set(psutil.Process().children()) - self.server, 10)
        return described

    def damage(self, draw, originals):
        """Damage one of the stored files, and keep what it held in `originals`."""
        files = sorted(path for path in Path("run").rglob("*") if path.is_file())
        if not (files := [path for path in files if path.stat().st_size]):
            return
        path = draw.choice(files)
        content = bytearray(path.read_bytes())
        originals.setdefault(path, bytes(content))
        how, at = (
            draw.choice(["flip", "flip", "zero", "cut", "delete"]),
            draw.randrange(len(content)),
        )
        if how == "flip":
            content[at] ^= 1 << draw.randrange(8)
        elif how == "zero":
            content[at : at + 64] = bytes(len(content[at : at + 64]))
        path.write_bytes(content[:at] if how == "cut" else content)
        if how == "delete":
            path.unlink()
        self.story.append(f"{how} {path} at {at}")
        self.counts["damaged files"] += 1

    def disturb(self, search, expected, draw):
        """Take one sweep through its faults, and compare its result whenever it finishes."""
        originals = {}  # A driver may be killed before it has noticed the damage.
        for starts_left in reversed(range(DISTURBED_STARTS + 1)):
            for _ in range(draw.choice([0, 1, 1, 2])):
                self.damage(draw, originals)
            status = self.start(search, draw if starts_left else None)
            if status == REFUSED and originals:
                self.counts["refusals of a damaged folder"] += 1
                while originals:
                    Path.write_bytes(*originals.popitem())
                if (status := self.start(search)) != FINISHED:
                    raise Finding("The sweep cannot be resumed after its files were restored.")
            if status == FINISHED:
                self.counts["results compared"] += 1
                if result(search) != expected:
                    raise Finding("The result differs from the undisturbed one.")
                if draw.random() < 0.5:
                    return
            elif not starts_left:
                raise Finding("The sweep cannot be resumed.")


def soak(faults, seed):
    """Return the number of findings."""
    state, expected = Soak(), []
    for search in SEARCHES:
        assert state.start(search) == FINISHED, Path("log").read_text()
        expected.append(result(search))
        shutil.rmtree("run")
    while state.faults < faults:
        state.story.clear()
        Path("log").write_text("")
        kind = seed % len(SEARCHES)
        try:
            state.disturb(SEARCHES[kind], expected[kind], random.Random(seed))
        except (Finding, fl.FeedlineError) as finding:
            state.counts["findings"] += 1
            kept = shutil.copytree(".", tempfile.mkdtemp(prefix="finding-"), dirs_exist_ok=True)
            print(f"Sweep {seed}: {finding} See {kept}.", *state.story, sep="\n  ")
        shutil.rmtree("run", ignore_errors=True)
        state.counts["sweeps"] += 1
        seed += 1
        if not seed % 10:
            print(f"{state.faults} faults so far")
    print(f"{state.faults} faults, {state.counts['findings']} findings:", dict(state.counts))
    return state.counts["findings"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="the number of the first sweep")
    arguments = parser.parse_args()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's `&` would ignore it.
    os.environ["FEEDLINE_CHECKPOINT_SECONDS"] = "always"
    torch.set_num_threads(1)
    for name in OF_DRIVERS:
        import_module(name)  # Or each driver would.
    gc.freeze()  # Or each driver's collections would copy the pages of all these objects.
    with tempfile.TemporaryDirectory() as folder, Python().preload(*PRELOADED) as python:
        os.chdir(folder)
        os.environ["FEEDLINE_CACHE"] = str(Path(folder, "cache"))
        write_table()
        with python.as_executable():
            return min(1, soak(arguments.faults, arguments.seed))


if __name__ == "__main__":
    sys.exit(main())
