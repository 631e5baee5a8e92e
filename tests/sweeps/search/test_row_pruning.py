"""Reports inside a pass are compared at equal rows."""

import json
import random
from pathlib import Path

import pytest
import torch

import feedline as fl


@pytest.fixture
def sweep(project, foreground):
    def sweep(function, space, out="run", **options):
        defaults = {"metric": "loss", "mode": "min", "sampler": "grid", "steps": 10, "quiet": True}
        return fl.sweep(function, space, out=out, **defaults | options)

    return sweep


def every_two_batches(trial):
    """At equal rows a smaller batch is better, and at equal reports a larger one."""
    size = trial.params["size"]
    trial.track(loader=(loader := fl.Loader(torch.zeros(80), size)), state=(state := {"rows": 0}))
    while loader.epoch < 2:
        for batch in loader:
            state["rows"] += len(batch)
            if loader.current.step % 2:
                trial.report(loss=100 / state["rows"] + size / 1000)


@pytest.mark.parametrize(("pruner", "lag"), [("asha", None), ("asha", 1), ("median", None)])
def test_the_best_batch_size_is_kept_and_a_worse_one_is_pruned(sweep, pruner, lag):
    run = sweep(every_two_batches, {"size": {"choice": [8, 8, 4, 2, 16]}}, pruner=pruner, lag=lag)
    assert run.trials["state"].to_list() == ["complete"] * 4 + ["pruned"]
    assert run.best["params"] == {"size": 2}


@pytest.mark.parametrize("pruner", ["asha", "median"])
def test_with_like_steps_the_decisions_are_optunas(sweep, pruner):
    def function(trial):
        loader, level = fl.Loader(torch.zeros(10), 1), random.random()
        if trial.params["tracks"]:
            trial.track(loader=loader)
        for _ in loader:
            trial.report(loss=level + random.random() / 2)

    options = {"sampler": "random", "trials": 25, "pruner": pruner}
    by_rows, by_steps = (sweep(function, {"tracks": t}, f"run-{t}", **options) for t in (1, 0))
    assert by_rows.trials["steps"].n_unique() > 1
    assert by_rows.trials.equals(by_steps.trials)


@pytest.mark.parametrize(("by_rows", "lag"), [(False, None), (False, 1), (True, None)])
def test_asha_keeps_the_leader_when_it_overfits(sweep, by_rows, lag):
    def function(trial):
        losses = [[5, 4] + [3] * 8, [3, 1] + [9] * 8, [2] * 10][trial.number]
        loader = fl.Loader(torch.tensor(losses), 1)
        if by_rows:
            trial.track(loader=loader)
        for loss in loader:
            trial.report(loss=loss)

    run = sweep(function, {"x": {"choice": [0, 1, 2]}}, pruner="asha", lag=lag)
    assert run.trials["state"].to_list() == ["complete", "complete", "pruned"]
    assert run.best["params"] == {"x": 1}


def test_a_resume_counts_the_same_rows_and_prunes_alike(sweep, foreground, monkeypatch):
    def rows(out):
        entries = map(json.loads, Path(out, "journal.jsonl").read_text().splitlines())
        return {(e["trial"], e["epoch"], e["rows"]) for e in entries if "rows" in e}

    space = {"size": {"choice": [16, 8, 20]}}
    whole = sweep(every_two_batches, space, "whole").to_dict()
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")
    for foreground.reports_left in (5, 14, 9):
        with pytest.raises(SystemExit):
            sweep(every_two_batches, space)
    assert sweep(every_two_batches, space).to_dict() == whole
    assert rows("run") == rows("whole") >= {(0, 1, 32), (1, 10, 160)}


def test_a_table_that_validates_every_few_steps_is_compared_by_rows(project, foreground):
    train = {"epochs": 1, "validate_every": 2, "batch_size": {"choice": [32, 16]}}
    search = {"sampler": "grid", "pruner": "asha", "trials": 2}
    fl.tune(project.experiment(train=train | {"optimizer": "Adam"}, search=search), out="run")
    entries = map(json.loads, Path("run/journal.jsonl").read_text().splitlines())
    firsts = [(e["rows"], e["in_pass"]) for e in entries if e.get("epoch") == 1]
    assert firsts == [(64, True), (32, True)]
