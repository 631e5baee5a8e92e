"""A trial's history does not depend on the other trials, or on the process that runs it."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
import tokenizers
import torch

import feedline as fl
from feedline.errors import RunError

STATEFUL = """
import numpy as np, torch, types
RATE, SIZES, REGISTRY, WORDS, _table, _cache = 1, {"widths": [1]}, {}, [], None, {}
rng, cfg = np.random.default_rng(0), types.SimpleNamespace(lr=1)

net = torch.nn.Sequential(torch.nn.Linear(1, 1))

class Steps:
    count = 0

def step(seen=[]):
    global RATE
    RATE, Steps.count, cfg.lr = RATE + 1, Steps.count + 1, cfg.lr + 1
    cfg.added = hasattr(cfg, "added")
    seen.append(SIZES["widths"].append(1))
    return RATE + Steps.count + cfg.lr + cfg.added + len(seen) + len(SIZES["widths"]) + rng.random()

def table():
    global _table
    if _table is None:
        _table = WORDS.append("a") or [1]
    return len(WORDS)

def first(number):
    return _cache.setdefault("first", number)
"""
LATE = "import random, stateful\nrng = random.Random(0)\nstateful.REGISTRY['late'] = 1\n"
SPACE = {"x": {"uniform": [0, 1]}}
OPTIONS = {"metric": "loss", "mode": "min", "out": "run", "sampler": "random"}
OPTIONS |= {"resources": {"gpus": 0}}


def histories(run):
    return [trial["history"] for trial in run.to_dict()["trials"]]


def test_a_trial_inherits_no_value_of_a_module_and_no_folder(sweep, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("stateful.py").write_text(STATEFUL)
    Path("stateful_late.py").write_text(LATE)
    stateful = __import__("stateful")

    def train(trial):
        loss = stateful.step() + stateful.net[0].bias.data.add_(1).item()
        import stateful_late

        Path("inner").mkdir(exist_ok=True)
        os.chdir("inner")
        late = stateful_late.rng.random() + stateful.REGISTRY["late"]
        depth = len(Path.cwd().parts)
        return {"loss": loss, "late": late, "depth": depth, "loads": stateful.table()}

    try:
        first, *others = histories(sweep(train, SPACE, trials=3))
        cached = sweep(lambda trial: stateful.first(trial.number), SPACE, trials=2, out="cached")
    finally:
        del sys.modules["stateful"], sys.modules["stateful_late"]
    assert first[0]["loads"] == 1
    assert others == [first] * 2
    assert [history[0]["loss"] for history in histories(cached)] == [0, 0]


ARRAYS = """
import functools, os, numpy as np, pandas as pd, torch
numbers, weights = np.zeros((2, 3))[:, 1:], torch.zeros(3)
net, data = torch.nn.Linear(1, 1), torch.utils.data.TensorDataset(torch.zeros(2))
optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
torch.nn.init.ones_(net.bias), torch.nn.init.ones_(net.weight)

large = torch.nn.Embedding.from_pretrained(torch.zeros(2**26 + 1, 1))
rows, frame = [{"x": 0} for _ in range(1001)], pd.DataFrame({"x": [0], "text": ["a"]})

@functools.cache
def set_up():
    os.environ["SET_UP"] = "yes"
"""


@pytest.fixture
def arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("arrays.py").write_text(ARRAYS)
    yield __import__("arrays")
    del sys.modules["arrays"]


def test_a_trial_inherits_no_variable_but_those_of_an_import(sweep, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("REMOVED", "1")
    monkeypatch.setenv("AT_IMPORT", "")
    Path("setting.py").write_text("import os\nos.environ['AT_IMPORT'] = 'yes'\n")

    def train(trial):
        import setting  # noqa: F401

        seen = {"added": "ADDED" in os.environ, "removed": "REMOVED" not in os.environ}
        os.environ["ADDED"] = os.environ.pop("REMOVED", "")
        return {"loss": len(os.environ["AT_IMPORT"]), **seen}

    try:
        run = sweep(train, SPACE, trials=2)
    finally:
        sys.modules.pop("setting", None)
    assert histories(run) == [[{"step": 1, "loss": 3, "added": 0, "removed": 0}]] * 2


@pytest.mark.slow
def test_a_trial_inherits_no_content_and_only_large_content_costs_a_worker(arrays, preloaded):
    def train(trial):
        arrays.set_up()
        small = [arrays.numbers, arrays.weights, arrays.data.tensors[0]]
        seen = [*small, arrays.net.bias, arrays.large.weight[0], arrays.frame["x"]]
        loss = sum(each.sum().item() for each in seen) + arrays.rows[-1]["x"]
        loss += len(arrays.optimizer.state) + ("SET_UP" not in os.environ)
        for each in small:
            each += 1
        arrays.net.double()(torch.ones(1).double()).backward()
        arrays.optimizer.step()
        arrays.large.weight[0] += trial.number == 1
        arrays.rows[-1]["x"] += trial.number == 2
        arrays.frame.loc[0, "x"] += trial.number == 3
        return {"loss": loss, "worker": os.getpid()}

    rows = [row for [row] in histories(fl.sweep(train, SPACE, trials=5, jobs=1, **OPTIONS))]
    assert [row["loss"] for row in rows] == [1] * 5
    assert np.diff([row["worker"] for row in rows]).astype(bool).tolist() == [0, 1, 1, 1]


@pytest.mark.slow
def test_no_trial_is_ranked_by_the_weights_of_another(tmp_path, monkeypatch, preloaded):
    monkeypatch.chdir(tmp_path)

    def wait_for(name):
        while not Path(name).exists():
            time.sleep(0.01)

    def train(trial):
        if trial.number == 1:
            wait_for("saved0")
        for _ in range(2):
            torch.save(trial.number, "best.pt")
        Path(f"saved{trial.number}").touch()
        wait_for("saved1")
        return torch.load("best.pt")

    first, second = fl.sweep(train, SPACE, trials=2, jobs=2, **OPTIONS).to_dict()["trials"]
    assert (first["state"], second["state"]) == ("failed", "complete")
    assert "best.pt, which trial 1 has overwritten" in first["error"]


@pytest.mark.slow
def test_all_workers_have_one_hash_seed(tmp_path, monkeypatch, preloaded):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)

    def train(trial):
        command = [sys.executable, "-S", "-c", "print(hash('word') % 1000003)"]
        return int(subprocess.check_output(command)) - hash("word") % 1000003

    assert fl.sweep(train, SPACE, trials=1, **OPTIONS).best["metrics"]["loss"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_file_that_only_a_loaders_worker_reads_back_is_compared(
    tmp_path, monkeypatch, preloaded, start
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")

    class Labels:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return int(Path("labels.txt").read_text())

    def train(trial):
        Path("labels.txt").write_text("1")
        workers = {"multiprocessing_context": start, "persistent_workers": start == "spawn"}
        loader = fl.Loader(Labels(), 1, num_workers=1, **workers)
        trial.track(loader=loader)
        for epoch in range(trial.step, 4):
            for batch in loader:
                loss = batch.item()
            Path("labels.txt").write_text(str(loss + 1))
            if epoch == 2 and not Path("killed").exists():
                Path("killed").mkdir()
                os._exit(1)
            trial.report(loss=loss)

    [history] = histories(fl.sweep(train, SPACE, trials=1, **OPTIONS))
    assert [row["loss"] for row in history] == [1, 2, 3, 4]


def write_data(value):
    Path("parts").mkdir(exist_ok=True)
    frame = pd.DataFrame({"x": [value]})
    for name in ("pandas", "arrow", "parts/first"):
        frame.to_parquet(f"{name}.parquet")
    frame.to_csv("polars.csv")
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": value}, "a")).save("tokenizer.json")


def test_an_edit_is_refused_in_a_file_that_a_compiled_reader_opens(sweep):
    def train(trial):
        frames = pd.read_parquet("pandas.parquet"), pd.read_parquet("parts")
        tables = pq.read_table("arrow.parquet"), pl.read_csv("polars.csv")
        tokenizer = tokenizers.Tokenizer.from_file("tokenizer.json")
        return len(frames) + len(tables) + tokenizer.get_vocab_size()

    write_data(1)
    sweep(train, SPACE)
    sweep(train, SPACE, trials=2)
    write_data(1000)
    with pytest.raises(RunError) as refusal:
        sweep(train, SPACE, trials=3)
    for name in (
        "pandas.parquet",
        "first.parquet",
        "arrow.parquet",
        "polars.csv",
        "tokenizer.json",
    ):
        assert name in str(refusal.value)
