"""Sweeps whose trials encode an input in different ways."""

import json
import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from torch import nn

import feedline as fl
from feedline.errors import RunError
from feedline.sweeps.runs.folder import RunFolder
from feedline.tabular.encoding import cache

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project", "foreground")]

EITHER = {"type": {"choice": ["number", "rank"]}}
DATA = {
    "path": "data.csv",
    "labels": ["kind"],
    "inputs": {"a": EITHER, "colour": None, "b": EITHER},
}
GRID = {
    "data": DATA,
    "model": {"class": "mlp", "params": {"width": 8, "depth": 1}},
    "train": {"epochs": 2, "optimizer": {"name": "Adam", "lr": {"choice": [0.01, 0.02]}}},
    "search": {"sampler": "grid", "pruner": "none", "ensemble": True},
}


def searching(experiment, **search):
    return experiment | {"search": experiment["search"] | search}


@pytest.mark.parametrize("fuse", [False, True])
def test_a_trial_equals_that_of_a_sweep_without_choices(fuse, tmp_path, monkeypatch):
    """The first two trials and the last two have the same variant, and only those may be fused."""
    monkeypatch.setenv("FEEDLINE_CACHE", str(tmp_path / "cache"))
    run = fl.tune(searching(GRID, fuse=fuse), out="run", quiet=True, jobs=1)
    assert len(cache.entries()) == 1
    assert Path("run/journal.jsonl").read_text().count('"fused": true') == 8 * fuse
    for kind, numbers in ("number", [0, 1]), ("rank", [6, 7]):
        plain = GRID | {"data": DATA | {"inputs": {"a": kind, "colour": None, "b": kind}}}
        plain["train"] = GRID["train"] | {
            "optimizer": {"name": "Adam", "lr": {"choice": [0.01, 0.02] * 4}}
        }
        alone = fl.tune(searching(plain, fuse=fuse), out=kind, quiet=True, jobs=1)
        found, expected = (r.trials.sort("number")["val_loss"][numbers] for r in (run, alone))
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_the_best_trial_has_its_own_encoders_everywhere(command):
    run = fl.tune(searching(GRID, ensemble=False, control=True), out="run", quiet=True)
    inputs, params = run.encoders[0].schema.inputs, run.best["params"]
    assert list(inputs) == ["a", "colour", "b"]
    assert [inputs[n].type for n in "ab"] == [params[f"data.inputs.{n}.type"] for n in "ab"]
    direct = run.model(run.inputs("data.csv")).softmax(1).detach()
    np.testing.assert_allclose(run.predict("data.csv")[:, 1:], direct, atol=1e-6)
    assert run.replay(5)["metrics"]["val_loss"] == run.trials.filter(number=5)["val_loss"].item()
    assert run.to_dict()["control"]["state"] == "complete"
    command("report", "run")
    page = Path("run/report.html").read_text()
    assert "<b>3</b> inputs" in page
    assert 'id="inputs"' in page
    assert 'id="choices"' in page

    plain = GRID | {"data": DATA | {"inputs": ["a", "colour", "b"]}}
    fl.tune(plain, out="plain", quiet=True)
    compared = command("compare", "plain", "run").stdout
    assert "data.inputs.a.type.choice" in compared
    assert "test rows" in compared


COUNTED = """
class Counted:
    def __init__(self, size):
        self.size = size

    def fit(self, values):
        with open("fits", "a") as fits:
            print(self.size, file=fits)

    def transform(self, values):
        return [[float(value)] * self.size for value in values]
"""
WAITING = """
if "WAIT" in os.environ and self.training and Path("run/trials").exists():
    if Path("run/journal.jsonl").read_text().count('"complete"') >= 9:
        Path("waiting").touch()
        signal.pause()
"""


@pytest.mark.usefixtures("preloaded")
def test_16_trials_over_4_variants_encode_4_times_and_survive_a_kill(project, outcome, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CACHE", str(project.folder / "cache"))
    Path("counted.py").write_text(COUNTED)
    sizes = {"a": {"int": [1, 4]}, "b": 500}
    inputs = {n: {"type": "counted.py:Counted", "params": {"size": s}} for n, s in sizes.items()}
    rates = {"name": "Adam", "lr": {"choice": [0.001, 0.002, 0.003, 0.004]}}
    experiment = project.experiment(
        forward=WAITING,
        data={"inputs": inputs},
        train={"epochs": 2, "optimizer": rates},
        search={"sampler": "grid", "trials": 16},
    )
    with project.start("tune", experiment, "--out", "run", "--jobs", 1, WAIT="") as driver:
        while not Path("waiting").exists():
            assert driver.poll() is None, driver.communicate()[1]
            time.sleep(0.01)
        os.killpg(driver.pid, signal.SIGKILL)
    assert driver.returncode == -signal.SIGKILL
    assert (fl.Run("run").trials["state"] == "complete").sum() in range(9, 16)
    project.run("tune", "run", "--jobs", 1)

    assert Path("fits").read_text().split() == ["1", "2", "3", "4", "500"]
    once = 300 * 500 * 4
    assert once < sum(file.stat().st_size for file in Path("cache").rglob("*.table")) < 1.1 * once
    counts = fl.Run("run").trials["data.inputs.a.params.size"].value_counts()
    assert sorted(counts.rows()) == [(1, 4), (2, 4), (3, 4), (4, 4)]
    project.run("tune", experiment, "--out", "whole", "--jobs", 1)
    assert outcome("run") == outcome("whole")


def test_a_sweep_resumes_to_the_same_result_without_its_cache(tune_here, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")
    search = {"trials": 4, "folds": 2, "sampler": {"name": "tpe", "startup": 2}}
    experiment = {"data": DATA, "train": {"epochs": 3}, "search": search}
    whole = tune_here(experiment, "whole", jobs=1)
    assert whole[0]["final_fit"] == "complete"
    for reports in (5, 9):
        with pytest.raises(SystemExit):
            tune_here(experiment, "run", reports=reports, jobs=1)
        cache.clear()
    assert tune_here("run", "run", jobs=1) == whole
    other = DATA | {"inputs": DATA["inputs"] | {"a": {"type": {"choice": ["rank", "number"]}}}}
    with pytest.raises(RunError, match=r"data\.inputs\.a\.type"):
        fl.tune(experiment | {"data": other}, out="run", accept_changes=True)


def test_a_sparse_input_of_a_multilabel_task_is_searched_and_matched_by_its_names():
    anndata = pytest.importorskip("anndata")
    from scipy import sparse

    matrix = sparse.random(200, 30, 0.2, "csr", np.float32, np.random.default_rng(0))
    cells = anndata.AnnData(matrix)
    for task in (0, 1):
        cells.obs[f"tf_{task}"] = (matrix[:, task].toarray()[:, 0] > 0).astype(int)
    inputs = {"X": {"type": "vector", "standardize": {"choice": [True, False]}}}
    experiment = GRID | {"data": {"labels": {"tf_*": "multilabel"}, "inputs": inputs}}
    run = fl.tune(experiment, data=cells, out="run", quiet=True)
    assert run.trials["val_loss"].n_unique() == 4
    assert run.predict(cells[:, ::-1].copy()).equals(run.predict(cells))


class Narrow(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2)

    def forward(self, x):
        return self.linear(x)


def test_an_option_that_the_model_cannot_take_is_explained_before_the_sweep(monkeypatch, capsys):
    monkeypatch.setattr("feedline.tabular.experiment.workload._SECONDS_TO_CHECK", 0)
    pl.read_csv("data.csv").with_columns(pl.col("b").round()).write_csv("data.csv")
    data = DATA | {"inputs": {"a": None, "b": {"type": {"choice": ["number", "rank", "category"]}}}}
    experiment = {"data": data, "train": {"epochs": 1, "optimizer": "Adam"}}
    fl.tune(experiment | {"search": {"sampler": "grid"}}, model=Narrow, out="run")
    before = capsys.readouterr().err.partition("Running 3 trials")[0]
    assert re.search(r"With data\.inputs\.b\.type=category:\n.*linear", before, re.DOTALL)


def test_show_gives_each_effect_with_its_spread_and_its_doubts(command):
    """As a category, no value of the input recurs, so there is nothing to learn."""
    frame = pl.read_csv("data.csv").with_columns(a=pl.col("a") + pl.col("b"))
    frame.write_csv("data.csv")
    experiment = GRID | {"data": DATA | {"inputs": {"a": {"choice": ["category", "number"]}}}}
    rates = {"name": "Adam", "lr": {"choice": [0.03, 0.04, 0.05, 0.06, 0.07]}}
    experiment["train"] = {"epochs": 3, "optimizer": rates}
    fl.tune(experiment, out="run", trials=3, quiet=True)
    shown = command("show", "run").stdout
    assert "a: Too few trials to tell" in shown
    assert re.search(r"number +0 +0 +0 +- +- +- +-", shown)

    run = fl.tune(experiment, out="run", trials=10, quiet=True)
    shown = command("show", "run").stdout
    assert "a: number beats category by more than chance." in shown
    worse, better = run.trials.sort("number")["val_loss"].to_numpy().reshape(2, 5)
    cells = np.median(worse), np.median(worse) - np.median(better), worse.min(), worse.max()
    row = re.search(r"^ +category +5 +0 +0 +(.*)", shown, re.MULTILINE)[1].split()
    np.testing.assert_allclose(list(map(float, row)), cells, rtol=5e-3)

    pruning = {"name": "asha", "grace": 1, "reduction": 2}
    for reason, search in ("TPE", {"sampler": "tpe"}), ("pruning", {"pruner": pruning}):
        fl.tune(searching(experiment, trials=10, **search), out=reason, quiet=True)
        assert f"a: Not tested, since {reason}" in command("show", reason).stdout


def test_an_unfinished_grid_compares_options_only_where_both_have_trials(command):
    """The options encode alike, but the second has had only the rates that learn nothing."""
    inputs = {"colour": {"type": "category", "max_categories": {"choice": [5, 6]}}, "a": None}
    rates = [*(n * 1e-7 for n in range(1, 5)), *(n / 200 for n in range(6, 22))]
    train = {"epochs": 1, "batch_size": 16, "optimizer": {"name": "Adam", "lr": {"choice": rates}}}
    experiment = GRID | {"data": DATA | {"inputs": inputs}, "train": train}
    fl.tune(searching(experiment, ensemble=False), out="run", trials=24, quiet=True)
    assert "The differences are within the reach of chance." in command("show", "run").stdout


CLIP = """
class Clip:
    def __init__(self, ends, scale):
        self.high, self.scale = ends["int"][1], scale["uniform"][1]

    def transform(self, values):
        return [min(float(value), self.high) * self.scale for value in values]
"""


def test_an_argument_that_only_looks_like_a_space_stays_a_constant():
    Path("clip.py").write_text(CLIP)
    params = {"ends": {"int": [0, 1]}, "scale": {"uniform": [0, 2]}}

    def experiment(params):
        return GRID | {"data": DATA | {"inputs": {"a": {"type": "clip.py:Clip", "params": params}}}}

    encoded = fl.encode("data.csv", "kind", inputs=experiment(params)["data"]["inputs"])
    assert encoded.train["a"].max() == 2
    whole = fl.tune(experiment(json.dumps(params)), out="whole", quiet=True)
    assert len(whole.trials) == 2
    for name, resumed in ("folder", "folder"), ("mapping", experiment(params)):
        fl.tune(experiment(params) | {"version": 1}, out=name, trials=1, quiet=True)
        folder = RunFolder(Path(name))
        stored = folder.metadata(dict) | {"first_format": 2}
        stored["experiment"]["version"] = 1
        stored["experiment"]["data"]["inputs"]["a"]["params"] = params
        folder.write_metadata(stored)
        run = fl.tune(resumed, out=name, trials=2, quiet=True)
        assert run.predict("data.csv").equals(whole.predict("data.csv"))
