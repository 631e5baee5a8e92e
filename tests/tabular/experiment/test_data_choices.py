"""Sweeps whose trials encode an input in different ways."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from torch import nn

import feedline as fl
from feedline.errors import RunError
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


def test_a_killed_sweep_resumes_to_the_same_result(tune_here, monkeypatch):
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
    assert "fair comparison" not in shown

    pruning = {"name": "asha", "grace": 1, "reduction": 2}
    fl.tune(searching(experiment, sampler="tpe", pruner=pruning, trials=8), out="tpe", quiet=True)
    shown = command("show", "tpe").stdout
    assert "A pruned trial counts" in shown
    assert "TPE gives the early leader" in shown
