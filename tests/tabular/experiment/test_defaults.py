"""Whole sweeps with the default model, from an experiment that states nothing but its data."""

import json
import re
from pathlib import Path

import polars as pl
import pytest
import torch

import feedline as fl
from feedline.errors import RunError
from feedline.tabular.experiment.settings import parse
from feedline.tabular.experiment.settings.defaults import default_length

DATA = {"path": "data.csv", "labels": ["kind"], "meta": ["id", "price"]}
TABLE = ["data.csv", "--label", "kind", "--meta", "id", "--meta", "price"]
BRIEF = {"trials": 2, "epochs": 2, "quiet": True}


@pytest.mark.slow
def test_a_small_table_gets_folds_an_ensemble_and_test_rows_of_its_own(project, foreground):
    run = fl.tune({"data": DATA}, out="run", **BRIEF)
    assert len(run.encoders) == 5
    stored = json.loads(Path("run/run.json").read_text())
    kept = {f"model.params.{name}" for name in ("depth", "dropout", "frequency")}
    assert kept <= run.best["params"].keys() & set(run.trials.columns)
    assert run.to_dict()["ensemble"]["metrics"]["test_roc_auc"] > 0.9
    assert stored["summary"]["rows"]["test"] == 45
    assert run.model(run.inputs("data.csv")).shape == (300, 2)
    assert run.model(torch.zeros(3, run.encoders[0].schema.in_features)).shape == (3, 2)


@pytest.mark.slow
@pytest.mark.parametrize("split", [{"validation": 0.2}, {"time": "price"}, None])
def test_a_stated_share_a_time_or_a_rare_class_means_no_folds(project, foreground, split):
    frame = pl.read_csv("data.csv")
    if split is None:
        frame[[0, 1, 2, 3], "kind"] = "rare"
    run = fl.tune({"data": DATA | {"split": split or {}}}, data=frame, out="run", **BRIEF)
    assert len(run.encoders) == 1


@pytest.mark.slow
def test_a_killed_sweep_resumes_with_other_resources_and_replays(command, project, foreground):
    whole = fl.tune({"data": DATA}, out="whole", **BRIEF)
    foreground.reports_left = 3
    with pytest.raises(SystemExit):
        fl.tune({"data": DATA}, out="run", **BRIEF)
    run = fl.tune({"data": DATA, "resources": {"cpus": 1}}, out="run", **BRIEF)
    assert run.to_dict() == whole.to_dict()
    assert run.predict("data.csv").equals(whole.predict("data.csv"))
    command("replay", "run", "--trial", 1)


@pytest.mark.slow
def test_a_setting_does_not_change_the_model(project, foreground):
    experiment = {"data": DATA, "search": {"metric": "val_roc_auc"}}
    run = fl.tune(experiment, start_with=[{"lr": 0.01}], out="run", **BRIEF)
    assert (type(run.model).__name__, run.trials["train.optimizer.lr"][0]) == ("Tabular", 0.01)


def store_in_format_2(run):
    path = run.path / "run.json"
    values = json.loads(path.read_text()) | {"format": 2, "class_digest": None}
    for key in ("first_format", "identity", "folders", "accepted"):
        del values[key]
    path.write_text(json.dumps(values))


def test_removing_the_class_is_a_change_of_settings(project, foreground):
    fl.tune({"data": DATA, "model": {"class": "mlp"}}, out="run", **BRIEF)
    with pytest.raises(RunError, match=r"model\.class: mlp, now tabular"):
        fl.tune({"data": DATA}, out="run", **BRIEF)


@pytest.mark.parametrize("out", ["run", None])
def test_a_run_of_an_earlier_release_keeps_the_mlp_and_its_search_space(project, foreground, out):
    experiment = {"data": DATA, "search": {"start_with": [{"width": 64, "lr": 0.001}]}}
    store_in_format_2(fl.tune(experiment | {"model": {"class": "mlp"}}, out=out, **BRIEF))
    fl.tune(experiment, out=out, **BRIEF)  # This upgrades the folder.
    run = fl.tune(experiment, out=out, **BRIEF | {"trials": 3})
    assert (len(run.trials), type(run.model).__name__) == (3, "MLP")
    assert run.to_dict().get("ensemble") is None
    with pytest.raises(RunError, match=r"model\.class: mlp, now tabular"):
        fl.tune({"data": DATA, "model": {"class": "tabular"}}, out=out, **BRIEF)


@pytest.mark.slow
def test_a_run_that_stored_the_default_width_as_a_choice_resumes(command, foreground):
    params = parse({"data": DATA}).model.params | {"width": {"choice": [128]}}
    store_in_format_2(fl.tune({"data": DATA, "model": {"params": params}}, out="run", **BRIEF))
    command("tune", *TABLE, "--trials", 3, "--epochs", 2, "--out", "run")
    assert fl.Run("run").trials["model.params.width"].to_list() == [128] * 3


def test_check_measures_the_gain_of_fusing_trials_with_all_their_folds(command, project):
    experiment = {"data": DATA, "search": {"sampler": "grid", "fuse": True}}
    Path("grid.json").write_text(json.dumps(experiment))
    said = " ".join(command("check", "grid.json").stdout.split())
    assert re.search(r"10 fused models take a step \d+\.\d times as fast", said)


@pytest.mark.slow
@pytest.mark.usefixtures("preloaded")
def test_the_results_are_the_same_for_any_number_of_jobs(project):
    one, two = (fl.tune({"data": DATA}, out=f"run{jobs}", jobs=jobs, **BRIEF) for jobs in (1, 2))
    assert one.to_dict() == two.to_dict()
    assert one.predict("data.csv").equals(two.predict("data.csv"))


@pytest.mark.slow
@pytest.mark.usefixtures("preloaded")
def test_two_workers_train_each_fold_together(project):
    sections = {"search": {"folds": 2}, "resources": {"workers": 2}}
    run = fl.tune({"data": DATA, **sections}, trials=1, epochs=4, quiet=True)
    assert run.best["metrics"]["test_roc_auc"] > 0.9
    assert run.to_dict()["final_fit"] == "complete"
    assert (run.predict("data.csv")["kind"] == pl.read_csv("data.csv")["kind"]).mean() > 0.9


def test_a_table_of_few_but_long_rows_gets_no_folds(project, foreground, monkeypatch):
    monkeypatch.setattr("feedline.tabular.encoding.building._MOST_COST_FOR_AUTO_FOLDS", 500)
    frame = pl.read_csv("data.csv").select("kind", a=pl.concat_list(["a", "b"] * 256))
    run = fl.tune({"data": {"labels": ["kind"]}}, data=frame, out="run", **BRIEF)
    assert len(run.encoders) == 1
    assert run.best["metrics"]["test_roc_auc"] > 0.9


@pytest.mark.parametrize(("train", "patience"), [({}, 50), ({"epochs": 200}, None)])
def test_stated_epochs_are_not_cut_short_by_a_default_patience(train, patience):
    experiment = parse({"data": DATA, "train": train})
    assert default_length("tabular", 300, 1, dict(experiment.train)).get("patience") == patience
