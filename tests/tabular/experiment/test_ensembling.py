import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy

import feedline as fl
from feedline.errors import RunError
from feedline.report.text import number

pytestmark = pytest.mark.usefixtures("foreground")

OWN_LOSS = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self, in_features, out_features, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(in_features, width), nn.Tanh(), nn.Linear(width, 2))

    def forward(self, x):
        self.rows = len(x)
        return {"kind": self.layers(x), "extra": torch.ones(len(x))}

    def loss(self, output, labels, mask):
        chances = output["kind"].softmax(1)[torch.arange(self.rows), labels["kind"]]
        return (output["extra"] - chances).square().sum() / self.rows
"""


@pytest.fixture
def noisy(project):
    """A function that writes an experiment whose trials overfit, each in its own way."""
    random, frame = np.random.default_rng(1), pl.read_csv("data.csv").drop("id")
    frame.with_columns(
        kind=frame["kind"].zip_with(pl.Series(random.random(300) < 0.8), frame["kind"].reverse()),
        price=frame["price"] + random.normal(0, 100, 300),
        part=np.where(np.arange(300) < 180, "train", np.where(np.arange(300) < 240, "val", "test")),
        **{f"noise{index}": random.normal(size=300) for index in range(8)},
    ).write_csv("data.csv")

    def experiment(labels=("kind",), train=None, model=None, **search):
        meta = [name for name in ("kind", "price") if name not in labels]
        optimizer = {"name": "Adam", "lr": {"loguniform": [0.05, 0.1]}}
        return project.experiment(
            data={"labels": list(labels), "meta": meta, "split": {"column": "part"}},
            model={"params": {"width": 32}, **(model or {})},
            train={"epochs": 2, "optimizer": optimizer, **(train or {})},
            search={"ensemble": True, "trials": 5, **search},
        )

    return experiment


def answers(run, part):
    """The rows of one part of the data, and the run's predictions for them."""
    rows = pl.read_csv("data.csv").filter(part=part)
    return rows, run.predict(rows)


def chances(run, part):
    """The probability that the run gives to each row's true class."""
    rows, found = answers(run, part)
    return np.where(rows["kind"] == "Yes", found["kind_Yes"], found["kind_no"])


def test_the_losses_are_those_of_what_predict_gives(noisy):
    run = fl.tune(noisy(labels=["kind", "price"], train={"loss_weights": {"price": 2}}), out="run")
    members, metrics = run.ensemble["members"], run.ensemble["metrics"]
    assert len(members) > 1
    assert members[0]["trial"] == run.best["number"]
    assert sum(member["weight"] for member in members) == pytest.approx(1)
    assert metrics["val_loss"] < run.best["metrics"]["val_loss"]
    assert metrics["test_loss"] != run.best["metrics"]["test_loss"]
    assert len(run.models) == 1
    for part in ("val", "test"):
        rows, found = answers(run, part)
        squared = ((rows["price"] - found["price"]) ** 2).mean()
        scaled = squared / run.encoders[0].schema["price"].scale ** 2
        entropy = -np.log(chances(run, part)).mean()
        assert metrics[f"{part}_price_rmse"] == pytest.approx(squared**0.5, rel=1e-5)
        assert metrics[f"{part}_kind_loss"] == pytest.approx(entropy, rel=1e-5)
        assert metrics[f"{part}_loss"] == pytest.approx(entropy + 2 * scaled, rel=1e-5)


def test_a_models_own_loss_method_scores_the_mean_prediction(noisy):
    Path("own.py").write_text(OWN_LOSS)
    run = fl.tune(noisy(model={"class": "own.py:Net"}), out="run")
    assert len(run.ensemble["members"]) > 1
    for part in ("val", "test"):
        brier = np.square(1 - chances(run, part)).mean()
        assert run.ensemble["metrics"][f"{part}_loss"] == pytest.approx(brier, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label", "metric", "sign", "loss"),
    [
        ("kind", "val_accuracy", -1, {"choice": ["BCEWithLogitsLoss", "MultiMarginLoss"]}),
        ("price", "val_mae", 1, "HuberLoss"),
    ],
)
def test_over_folds_and_repeats_it_beats_the_best_trial_in_any_metric(
    noisy, label, metric, sign, loss
):
    run = fl.tune(noisy([label], {"loss": loss}, folds=2, repeats=2, metric=metric), out="run")
    assert sign * run.ensemble["metrics"][metric] < sign * run.best["metrics"][metric]
    assert run.ensemble["spread"][metric] > 0
    assert len(run.models) == 4


def test_the_test_rows_have_no_say_and_the_best_trial_keeps_its_own_metrics(noisy):
    first = fl.tune(noisy(), out="first")
    assert first.best == fl.tune(noisy(ensemble=False), out="plain").best
    assert fl.Run("plain").ensemble is None
    assert "ensemble" not in fl.Run("plain").to_dict()
    flipped = pl.when(part="test").then(pl.col("kind").reverse()).otherwise("kind")
    pl.read_csv("data.csv").with_columns(kind=flipped).write_csv("data.csv")
    second = fl.tune(noisy(), out="second")
    assert second.ensemble["members"] == first.ensemble["members"]
    assert second.ensemble["metrics"]["val_loss"] == first.ensemble["metrics"]["val_loss"]
    assert second.ensemble["metrics"]["test_loss"] != first.ensemble["metrics"]["test_loss"]


def test_one_trial_without_test_rows_is_its_own_ensemble(project, command):
    search = {"ensemble": True, "trials": 1}
    command("tune", project.experiment(data={"split": {"test": 0}}, search=search), "--out", "run")
    run = fl.Run("run")
    metrics = {name: value for name, value in run.best["metrics"].items() if name != "train_loss"}
    assert run.ensemble == {"members": [{"trial": 0, "weight": 1}], "metrics": metrics}
    command("report", "run")


@pytest.mark.parametrize("room", [0, 2])
def test_only_the_best_trials_whose_predictions_fit_are_candidates(noisy, monkeypatch, room):
    monkeypatch.setattr("feedline.tabular.experiment.ensembling._MOST_VALUES", room * 60 * 2)
    run = fl.tune(noisy(), out="run")
    leaders = run.trials.sort("val_loss")["number"].to_list()[: room or 1]
    assert [member["trial"] for member in run.ensemble["members"]] == leaders


def test_an_extended_sweep_chooses_anew_and_never_uses_the_old_one(noisy, tune_here, capsys):
    whole = tune_here(noisy(), "whole")
    assert tune_here(noisy(), "run", trials=2)[0]["ensemble"] != whole[0]["ensemble"]
    with pytest.raises(SystemExit):
        tune_here(noisy(), "run", reports=3)
    assert fl.Run("run").to_dict()["ensemble"] is None
    assert len(fl.Run("run").predict("data.csv")) == 300
    assert "has yet to be chosen" in capsys.readouterr().err
    assert tune_here(noisy(), "run") == whole


def test_a_sweep_whose_time_is_up_has_an_ensemble_of_its_complete_trials(noisy):
    before = fl.tune(noisy(), out="run", trials=3).ensemble
    journal = Path("run/journal.jsonl")
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:-1]))
    run = fl.tune(noisy(), out="run", trials=500, time=0.001)
    assert run.trials["state"].to_list() == ["complete"] * 3 + ["unfinished"]
    assert run.ensemble == before


@pytest.mark.slow
def test_lost_files_are_named_and_made_again(noisy, tune_here, command):
    whole = tune_here(noisy(), "run")
    best, *_, last = (member["trial"] for member in whole[0]["ensemble"]["members"])
    journal = Path("run/journal.jsonl")
    lines = journal.read_text().splitlines(keepends=True)
    assert tune_here(noisy(), "run") == whole
    assert journal.read_text() == "".join(lines)

    journal.write_text("".join(lines)[:-20])  # As if killed while it wrote the last entry.
    assert "The ensemble to go" in command("show", "run").stdout
    command("report", "run")
    assert "has yet to be chosen" in Path("run/report.html").read_text()
    assert tune_here(noisy(), "run") == whole

    Path(f"run/trials/{last}/weights-0.safetensors").write_bytes(b"lost")
    with pytest.raises(RunError, match=f"trials/{last}/weights-0"):
        fl.Run("run").predict("data.csv")
    assert tune_here(noisy(), "run") == whole

    predictions = Path(f"run/trials/{best}/ensemble.safetensors")
    content = predictions.read_bytes()
    predictions.unlink()
    assert "ensemble.safetensors is missing" in command("report", "run", status=2).stderr
    assert tune_here(noisy(), "run") == whole
    assert predictions.read_bytes() == content


def test_the_summary_and_the_report_give_its_test_result(noisy, command):
    printed = command("tune", noisy(), "--out", "run").stdout
    shown = json.loads(command("show", "run", "--json").stdout)
    (first, *_), area = shown["ensemble"]["members"], shown["ensemble"]["metrics"]["test_roc_auc"]
    _, section = printed.split("Ensemble, which predict uses: ")
    assert section.startswith(f"trial {first['trial']} ({first['weight']:.0%}), ")
    assert f"{area:.4g}" in section
    command("report", "run")
    page = " ".join(Path("run/report.html").read_text().split())
    assert f"<strong>{number(area)}</strong> test ROC AUC for the class Yes by the ensemble" in page
    assert f"trial {first['trial']} alone" in page
    stored = safetensors.numpy.load_file(f"run/trials/{first['trial']}/ensemble.safetensors")
    predicted = answers(fl.Run("run"), "test")[1]["kind_Yes"]
    assert stored["predicted/kind"][:, 1] == pytest.approx(predicted.to_numpy())


@pytest.mark.slow
def test_it_is_the_same_with_several_jobs(project, noisy, tune_here, outcome):
    project.run("tune", noisy(folds=2), "--out", "run", "--jobs", 2)
    assert outcome("run") == tune_here(noisy(folds=2), "here")
