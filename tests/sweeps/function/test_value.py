"""What a trial is ranked by, and which state and metrics go with that."""

import json
import math
from collections import namedtuple
from dataclasses import make_dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import optuna
import pandas as pd
import pytest
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage

import feedline as fl
from feedline.errors import WorkFailed

FOLDS = {"erratic": [0.5, 1.0, 0.375], "steady": [0.875, 0.75, 0.625]}
GRID = {"metric": "score", "mode": "max", "sampler": "grid", "trials": None}
SPACE = {"model": {"choice": list(FOLDS)}}
FORMS = {
    "number": lambda mean: mean,
    "tensor": torch.tensor,
    "tuple": lambda mean: (mean,),
    "dict": lambda mean: {"score": mean},
    "other dict": lambda mean: {"mean": mean},
    "list": lambda mean: [mean],
    "series": lambda mean: pd.Series({"score": mean, "spread": 0.1}),
    "dataclass": lambda mean: make_dataclass("Result", ["score", "name"])(mean, "best"),
    "named tuple": lambda mean: namedtuple("Result", ["spread", "score"])(0.1, mean),
    "namespace": lambda mean: SimpleNamespace(score=mean),
    "other namespace": lambda mean: SimpleNamespace(mean=mean),
    "nothing": lambda mean: None,
}


def folds(trial):
    trial.track(state=(state := {}))
    for state["fold"], score in enumerate(scores := FOLDS[trial.params["model"]]):
        trial.report(score=score)
    state["fold"] = "end"
    return FORMS[trial.params.get("form", "number")](sum(scores) / 3)


@pytest.mark.parametrize("form", FORMS)
def test_a_trial_is_ranked_by_what_it_returns_or_else_by_its_best_report(sweep, form):
    run = sweep(folds, SPACE | {"form": form}, **GRID)
    found = run.best["params"]["model"], run.trials["score"].to_list(), run.state("state")["fold"]
    if form in ("other dict", "other namespace", "nothing"):
        assert found == ("erratic", [1, 0.875], 1)
    else:
        assert found == ("steady", [0.625, 0.75], "end")
    assert run.replay(run.best["number"]) == run.best
    assert run.to_dict() == fl.Run(run.path).to_dict()


def test_show_the_report_and_optuna_agree_on_the_returned_value(sweep, command):
    sweep(folds, SPACE, **GRID)
    shown = command("show", "run").stdout
    assert shown.splitlines()[1].split() == ["1", "complete", "4", "0.75", "steady"]
    assert "Best by score: trial 1, as it returned" in shown
    assert json.loads(command("show", "run", "--json").stdout)["best"]["metrics"] == {"score": 0.75}
    command("report", "run")
    assert "trial 1 (best)" in Path("run/report.html").read_text()
    command("show", "run", "--study", "study.log")
    storage = JournalStorage(JournalFileBackend("study.log"))
    study = optuna.load_study(study_name="run", storage=storage)
    assert [trial.value for trial in study.trials] == [0.625, 0.75]


def test_tpe_follows_the_returned_value(sweep):
    def function(trial):
        trial.report(loss=-trial.params["x"] - 9)
        return trial.params["x"]

    run = sweep(function, {"x": {"uniform": [0, 1]}}, trials=25)
    assert run.trials["x"][10:].median() < 0.25


def test_a_returned_value_survives_the_loss_of_its_state(sweep):
    whole = sweep(folds, SPACE, **GRID).to_dict()
    Path("run/trials/1/weights-0.safetensors").unlink()
    run = sweep(folds, SPACE, **GRID)
    assert (run.to_dict(), run.state("state")) == (whole, {"fold": "end"})


def test_a_run_of_an_earlier_release_keeps_ranking_by_the_best_report(sweep, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("feedline.sweeps.runs.resuming.RunStart.first_format", 2)
        sweep(folds, SPACE, **GRID | {"trials": 1})
    results = fl.Run("run")._results
    replace(results.manifest, first_format=2).write(results.folder)
    run = sweep(folds, SPACE, **GRID)
    assert (run.trials["score"].to_list(), run.state("state")) == ([1, 0.875], {"fold": 1})
    assert run.replay(1)["metrics"] == {"score": 0.875}


def test_a_run_that_ignored_returned_records_still_does(sweep, make_earlier):
    space = SPACE | {"form": "dataclass"}
    sweep(folds, space, **GRID | {"trials": 1})
    make_earlier()
    run = sweep(folds, space, **GRID)
    assert run.trials["score"][1] == run.replay(1)["metrics"]["score"] == 0.875


@pytest.mark.parametrize(
    ("returned", "reason"),
    [
        (math.nan, "loss is not finite in what it returned"),
        ((1, 2), "returned 2 numbers.*dict"),
        ([1, 2], "returned 2 numbers.*dict"),
        ((1, "a model"), "returned 2 values.*dict"),
    ],
)
def test_a_trial_that_returns_no_usable_value_fails(sweep, returned, reason):
    with pytest.raises(WorkFailed, match=reason):
        sweep(lambda trial: trial.report(loss=1) or returned)


@pytest.mark.parametrize(
    ("returned", "expected"),
    [(None, {"loss": 1, "error": 10}), (5, {"loss": 5, "error": 20, "rate": 2})],
)
def test_metrics_of_the_whole_trial_are_shown_beside_its_value(sweep, returned, expected):
    def function(trial):
        trial.report(size=7)
        for loss in (3, 1, 2):
            trial.report(rate=loss)
            trial.report(loss=loss, error=10 * loss)
        trial.report(latency=13)
        trial.report(latency=12, test_loss=4)
        return returned

    run = sweep(function)
    assert run.best["metrics"] == expected | {"size": 7, "latency": 12, "test_loss": 4}
    assert run.trials.select("latency", "test_loss").rows() == [(12, 4)]


@pytest.mark.parametrize(("returned", "value"), [({"loss": 2.5, "note": "hi"}, 2.5), ([2.5], 2.5)])
def test_the_value_is_found_in_a_dict_or_a_list_of_one(sweep, returned, value):
    run = sweep(lambda trial: trial.report(loss=1) or returned)
    assert run.best["metrics"]["loss"] == value
