import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import feedline as fl
from feedline.errors import RunError, WorkFailed

pytestmark = pytest.mark.usefixtures("foreground")


@pytest.mark.slow
def test_the_defaults_learn_from_a_few_hundred_rows(project):
    run = fl.tune({"data": {"path": "data.csv", "labels": ["kind"]}}, trials=1, quiet=True)
    assert run.path == project.folder / "runs" / "data-kind"
    assert run.best["metrics"]["test_roc_auc"] > 0.97
    assert run.baseline["test_roc_auc"] == 0.5


@pytest.mark.slow
def test_a_number_comes_back_in_its_own_units_from_a_data_frame(project):
    frame = pd.read_csv("data.csv")[["a", "b", "price"]]
    run = fl.tune({"data": {"labels": ["price"]}}, data=frame, trials=2, epochs=8, out="run")
    predicted = run.predict(frame[["b", "a"]])
    assert np.abs(predicted["price"].to_numpy() - frame["price"]).mean() < 15
    assert 1 < run.best["metrics"]["test_mae"] < 15


def test_a_run_gives_its_trials_as_a_frame_and_its_best_model(project):
    fl.tune(project.experiment(), out="run")
    run = fl.Run("run")
    assert run.trials["number"].to_list() == [0, 1, 2]
    assert run.trials["val_loss"].min() == run.best["metrics"]["val_loss"]
    assert run.trials["test_loss"].count() == 1
    assert not run.model.training
    assert run.model(torch.zeros(5, run.encoders[0].schema.in_features)).shape == (5, 2)


def test_metrics_are_those_of_the_best_epoch_and_only_the_best_is_tested(project):
    experiment = project.experiment(train={"epochs": 6}, search={"metric": "val_accuracy"})
    results = fl.tune(experiment, out="run").to_dict()
    for trial in results["trials"]:
        best_epoch = max(trial["history"], key=lambda epoch: epoch["val_accuracy"])
        assert trial["metrics"]["val_loss"] == best_epoch["val_loss"]
        assert ("test_loss" in trial["metrics"]) == (trial == results["best"])
    assert results["best"] == max(results["trials"], key=lambda t: t["metrics"]["val_accuracy"])


@pytest.mark.slow
def test_predict_works_after_the_run_is_moved_and_its_sources_are_gone(project, monkeypatch):
    Path("layers.py").write_text("SCALE = 2\n")
    experiment = project.experiment(forward="import layers; x = x * layers.SCALE")
    rows = pl.read_csv("data.csv", schema_overrides={"id": pl.String}).drop("kind")
    before = fl.tune(experiment, out="run").predict(rows)
    shutil.move("run", "elsewhere")
    for name in ("data.csv", "model.py", "layers.py", experiment):
        Path(name).unlink()
    monkeypatch.setenv("FEEDLINE_CACHE", "empty")
    project.run("predict", "elsewhere", write(rows), "--out", "out.parquet")
    assert pl.read_parquet("out.parquet").drop("price").equals(before.drop("price"))
    assert before.columns == ["id", "price", "kind", "kind_no", "kind_Yes"]


def write(rows):
    rows.write_csv("new.csv")
    return "new.csv"


def test_folds_and_repeats_give_a_mean_a_spread_and_an_ensemble(project):
    run = fl.tune(project.experiment(search={"folds": 3, "repeats": 2, "trials": 1}), out="run")
    assert len(run.models) == 6
    assert run.best["spread"]["val_loss"] > 0
    row = {"a": [0.3], "b": [0.1], "colour": ["red"]}
    members = []
    for index, model in enumerate(run.models):
        table = run.encoders[index % 3].transform(pl.DataFrame(row))
        colour = np.eye(4)[table["colour"][0]]
        x = torch.tensor([[table["a"][0], table["b"][0], *colour]], dtype=torch.float32)
        members.append(model(x).softmax(1)[0, 0].item())
    assert run.predict(pl.DataFrame(row))["kind_no"][0] == pytest.approx(np.mean(members))


def test_the_control_learns_nothing_with_the_best_parameters(project):
    data = {"labels": ["price"], "meta": ["id", "kind"]}
    experiment = project.experiment(data=data, search={"control": True, "folds": 3})
    results = fl.tune(experiment, out="run").to_dict()
    assert results["control"]["params"] == results["best"]["params"]
    assert results["control"]["metrics"]["val_r2"] < 0.3
    assert results["best"]["metrics"]["val_r2"] > 0.9


def test_a_failed_trial_keeps_its_reason_and_is_never_the_best(project, capsys):
    experiment = project.experiment(
        forward="assert self.width != 4, 'too narrow'",
        model={"params": {"width": {"choice": [4, 8]}}},
        train={"optimizer": "Adam"},
        search={"sampler": "grid"},
    )
    run = fl.tune(experiment, out="run")
    assert "faulty for some parameters. With model.params.width=4" in capsys.readouterr().err
    assert run.trials["state"].to_list() == ["failed", "complete"]
    assert "too narrow" in run.trials["error"][0]
    assert run.best["number"] == 1
    with pytest.raises(AssertionError, match="too narrow"):
        run.replay(0)


def test_a_sweep_whose_trials_all_fail_says_why(project):
    data = {"labels": ["price"], "meta": ["id", "kind"]}
    experiment = project.experiment(data=data, train={"optimizer": {"name": "SGD", "lr": 50}})
    with pytest.raises(WorkFailed, match=r"No trial completed.*diverged"):
        fl.tune(experiment, out="run")
    with pytest.raises(RunError, match="no complete trial"):
        fl.Run("run").predict("data.csv")


@pytest.mark.parametrize("search", [{"pruner": "asha", "trials": 6}, {"folds": 2}])
def test_a_replay_gives_the_same_history_and_leaves_the_callers_generator(project, search):
    run = fl.tune(project.experiment(forward="pass", search=search), out="run")
    state = torch.get_rng_state()
    for trial in run.to_dict()["trials"]:
        replayed = run.replay(trial["number"])
        assert (replayed["state"], replayed["history"]) == (trial["state"], trial["history"])
    assert torch.equal(state, torch.get_rng_state())


NOTEBOOK = """
import feedline as fl, polars as pl, torch

SHIFT = 0.5

class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x + SHIFT)

frame = pl.read_csv("data.csv").select("a", "b", "kind")
print("started")
run = fl.tune({"data": {"labels": ["kind"]}}, data=frame, model=Net, trials=1, epochs=2, out="run")
assert fl.Run("run", model=Net).predict(frame).equals(run.predict(frame))
"""


@pytest.mark.parametrize("how", [["-c", NOTEBOOK], ["script.py"]], ids=["no file", "no guard"])
@pytest.mark.slow
@pytest.mark.usefixtures("preloaded")
def test_a_class_from_a_notebook_or_an_unguarded_script_reaches_the_workers(project, how):
    Path("script.py").write_text(NOTEBOOK)
    done = subprocess.run([sys.executable, *how], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stdout + done.stderr).count("started") == 1
    with pytest.raises(RunError, match=r"fl.Run\(path, model=Net\)"):
        fl.Run("run").predict("data.csv")
