"""Workers see the options and the module values that the script has set."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import feedline as fl
from feedline.errors import ModelError, RunError

MODULES = {
    "options": """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--scale", type=float, required=True)
args = parser.parse_args()
""",
    "config": """
import os, threading, time, types
RATE, DECAY, PASSED, LATE, SIZES = 1, 1, 1, 1, {"width": 1}
BEGAN, LOCK, cfg = time.time(), threading.Lock(), types.SimpleNamespace(lr=1)
WORLD = int(os.environ.get("WORLD_SIZE", 1))
SHARE, KEPT = 12 // WORLD, 12 // WORLD

class Settings:
    depth = 1
    ranks = int(os.environ.get("WORLD_SIZE", 1))

def decay():
    return DECAY

def activation():
    return 1
""",
    "layers": """
import functools
from config import RATE, WORLD, cfg
SCALED = RATE * (WORLD > 0)

@functools.cache
def rate(rate=RATE):
    return rate

def default(rate=RATE):
    return rate

def read(module):
    return module.PASSED
""",
}
SCRIPT = """
import functools, json, sys
import feedline as fl, numpy as np, torch
import config, options
config.RATE, config.DECAY, config.PASSED, config.LATE, config.KEPT = 2, 3, 4, 5, 7
config.SIZES["width"], config.Settings.depth, config.ADDED = 8, 9, 10
config.activation = lambda: 11
import layers
from config import cfg
torch.set_default_dtype(torch.float64)
torch.set_float32_matmul_precision("medium")
torch.use_deterministic_algorithms(True, warn_only=True)
torch.backends.cudnn.benchmark = True
np.seterr(divide="raise")

@functools.cache
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

class Data:
    @functools.cached_property
    def rows(self):
        return 12

def seen():
    import config as late
    return {
        "rate": config.RATE, "decay": config.decay(), "passed": layers.read(config),
        "late": late.LATE, "width": config.SIZES["width"], "depth": config.Settings.depth,
        "added": config.ADDED, "patched": config.activation(), "imported": layers.RATE,
        "default": layers.default(), "decorated": layers.rate(), "began": config.BEGAN,
        "scale": options.args.scale, "kept": config.KEPT, "lr": layers.cfg.lr,
        "scaled": layers.SCALED,
        "cached": fibonacci(50), "property": Data().rows, "bytes": torch.zeros(1).element_size(),
        "medium": torch.get_float32_matmul_precision() == "medium",
        "deterministic": torch.get_deterministic_debug_mode(),
        "benchmark": torch.backends.cudnn.benchmark, "raises": np.geterr()["divide"] == "raise",
    }

def train(trial):
    values = seen()
    cfg.lr, config.RATE, torch.backends.cudnn.benchmark = 13, 0, False
    ranks = {"world": layers.WORLD, "ranks": config.Settings.ranks, "share": config.SHARE}
    return values | ranks | {"changed": layers.cfg.lr}

run = fl.sweep(train, {"x": {"uniform": [0, 1]}}, metric="rate", mode="min", trials=2, jobs=1,
               sampler="random", out="run", quiet=True, resources={"gpus": 0, "workers": 2})
print(json.dumps([seen(), [trial["history"] for trial in run.to_dict()["trials"]]]))
"""
OPTIONS = {"metric": "loss", "mode": "min", "out": "run", "trials": 1, "sampler": "random"}
OPTIONS |= {"jobs": 1, "resources": {"gpus": 0}}


@pytest.mark.slow
def test_each_trial_sees_what_the_script_saw_and_its_own_rank(tmp_path, preloaded):
    for name, source in (MODULES | {"main": SCRIPT}).items():
        (tmp_path / f"{name}.py").write_text(source)
    command = [sys.executable, "main.py", "--scale", "6"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    seen, histories = json.loads(done.stdout)
    own = {"step": 1, "world": 2, "ranks": 2, "share": 6, "changed": 13}
    assert histories == [[seen | own]] * 2


LOGGING_SCRIPT = """
import logging, feedline as fl
logging.basicConfig(filename="all.log", level=logging.INFO, format="%(name)s %(message)s")

def train(trial):
    logging.getLogger("own").info("%s", [(trial.number + 2) ** 2])
    return 0

fl.sweep(train, {"x": {"uniform": [0, 1]}}, metric="loss", mode="min", trials=2, jobs=1,
         sampler="random", out="run", quiet=True, resources={"gpus": 0})
"""


@pytest.mark.slow
def test_a_trial_logs_as_the_script_does(tmp_path, preloaded):
    (tmp_path / "main.py").write_text(LOGGING_SCRIPT)
    done = subprocess.run([sys.executable, "main.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "all.log").read_text() == "own [4]\nown [9]\n"


@pytest.fixture
def helper(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("script_helper.py").write_text("RATE = SOURCE = None\ndef loss():\n    return RATE\n")
    yield __import__("script_helper")
    del sys.modules["script_helper"]


def test_ray_workers_see_them_too(ray_instance, helper, monkeypatch):
    helper.RATE = 3
    monkeypatch.setattr(sys, "argv", ["main.py", "4"])
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)

    def train(trial):
        return helper.loss() * int(sys.argv[1]) * torch.backends.cudnn.benchmark

    assert fl.sweep(train, {}, engine="ray", **OPTIONS).best["metrics"]["loss"] == 12


@pytest.mark.slow
def test_what_cannot_be_sent_is_refused_if_the_function_uses_it(helper, preloaded):
    helper.RATE, helper.SOURCE = 3, (row for row in range(3))
    with pytest.raises(ModelError, match=r"script_helper\.SOURCE is not as it is.*generator"):
        fl.sweep(lambda trial: next(helper.SOURCE), {}, **OPTIONS)
    assert fl.sweep(lambda trial: helper.loss(), {}, **OPTIONS).best["metrics"]["loss"] == 3

    Path("script_helper.py").write_text("RATE = None\ndef loss():\n    return 2 * RATE + 1\n")
    with pytest.raises(ModelError, match=r"script_helper\.loss is not as it is.*reload"):
        fl.sweep(lambda trial: helper.loss(), {}, **OPTIONS | {"out": "edited"})


def test_a_resume_under_another_default_dtype_is_refused(sweep):
    def train(trial):
        return torch.zeros(1).element_size()

    sweep(train)
    torch.set_default_dtype(torch.float64)
    try:
        with pytest.raises(RunError, match="torch's default dtype"):
            sweep(train, trials=2)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.slow
def test_a_trainable_refuses_a_value_that_its_actors_would_not_see(helper, preloaded):
    Path("net.py").write_text(
        "import script_helper, torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x * (script_helper.RATE or 1)\n"
    )
    Path("rows.csv").write_text("x,y\n" + "".join(f"{i / 7},{i % 2}\n" for i in range(40)))
    experiment = {"data": {"path": "rows.csv", "labels": ["y"]}, "model": {"class": "net.py:Net"}}
    fl.trainable(experiment, quiet=True).close()
    helper.RATE = 3
    with pytest.raises(ModelError, match=r"Net uses script_helper\.RATE"):
        fl.trainable(experiment, quiet=True)


PICKLING = """
import multiprocessing, pickle, torch, feedline as fl
SCALE = 3
class Net(torch.nn.Linear): pass
def scaled(number):
    return SCALE * number
def train(trial):
    torch.save(Net(1, 1), "net.pt")
    assert type(torch.load("net.pt", weights_only=False)) is Net
    with multiprocessing.get_context(trial.params["start"]).Pool(1) as pool:
        try:
            return sum(pool.map(scaled, [1, 2]))
        except pickle.PicklingError:
            return -1
if __name__ == "__main__":
    space = {"start": {"choice": ["fork", "spawn"]}}
    options = {"metric": "sum", "mode": "max", "sampler": "grid", "jobs": 1}
    run = fl.sweep(train, space, **options, out="run", quiet=True)
    print({trial["params"]["start"]: trial["metrics"]["sum"] for trial in run.to_dict()["trials"]})
"""


@pytest.mark.slow
def test_plain_pickle_finds_the_scripts_code_unless_a_spawned_process_would_not(
    preloaded, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("script.py").write_text(PICKLING)
    done = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    assert ast.literal_eval(done.stdout) == {"fork": 9, "spawn": -1}
