import json
import math
from pathlib import Path

import numpy as np
import pytest

import feedline as fl

pytestmark = pytest.mark.usefixtures("foreground")

WIDE = {"name": "SGD", "lr": {"loguniform": [1e-6, 1]}}


def states(run):
    return run.trials["state"].to_list()


def test_a_grid_runs_each_point_once(project):
    experiment = project.experiment(
        model={"params": {"width": {"choice": [4, 8]}, "depth": {"int": [0, 1]}}},
        train={"optimizer": "Adam", "epochs": 1},
        search={"sampler": "grid", "trials": 99},
    )
    points = fl.tune(experiment).trials.select("model.params.width", "model.params.depth")
    assert points.rows() == [(4, 0), (4, 1), (8, 0), (8, 1)]


def test_tpe_moves_towards_what_worked(project):
    train = {"optimizer": WIDE, "epochs": 1}
    run = fl.tune(project.experiment(train=train, search={"sampler": "tpe", "trials": 30}))
    exponents = sorted(map(math.log10, run.trials["train.optimizer.lr"][15:]))
    assert exponents[7] > -1.5  # Random draws would have their median near -3.


@pytest.mark.parametrize("pruner", ["asha", "median"])
@pytest.mark.parametrize("folds", [1, 2])
def test_a_pruner_ends_poor_trials_early(project, pruner, folds):
    search = {"pruner": pruner, "trials": 10, "folds": folds}
    run = fl.tune(project.experiment(train={"optimizer": WIDE, "epochs": 5}, search=search))
    pruned = run.trials.filter(state="pruned")
    assert len(pruned) >= 3
    assert pruned["epochs"].max() < 5
    assert pruned["val_loss"].min() > run.best["metrics"]["val_loss"]


@pytest.mark.slow
def test_a_worse_later_epoch_never_prunes_the_best_trial(project):
    """On noise the loss jumps about, but a trial keeps the weights of its best epoch."""
    noise = dict(zip("aby", np.random.default_rng(0).normal(size=(3, 100)), strict=True))
    train = {"optimizer": {"name": "Adam", "lr": {"uniform": [0.1, 1]}}, "epochs": 7}
    search = {"sampler": "random", "pruner": {"name": "asha", "grace": 6}, "trials": 8}
    model = {"class": "mlp", "params": {"width": 8, "depth": 1}}
    experiment = {"data": {"labels": ["y"]}, "model": model, "train": train, "search": search}
    for seed in range(4):
        run = fl.tune(experiment, data=noise, out=f"run{seed}", seed=seed, jobs=1)
        assert run.trials.filter(state="pruned")["val_loss"].min() > run.best["metrics"]["val_loss"]


@pytest.mark.slow
@pytest.mark.parametrize("pruner", ["asha", "median"])
def test_the_pruner_remembers_what_it_saw_before_each_interruption(project, foreground, pruner):
    search = {"pruner": pruner, "trials": 8}
    experiment = project.experiment(train={"optimizer": WIDE, "epochs": 4}, search=search)
    whole = fl.tune(experiment, out="whole")
    for reports in (2, 5, 6, 5):
        foreground.reports_left = reports
        with pytest.raises(SystemExit):
            fl.tune(experiment, out="broken")
    assert "pruned" in states(whole)
    assert fl.tune(experiment, out="broken").to_dict() == whole.to_dict()


@pytest.mark.slow
def test_a_long_sweep_keeps_optunas_studies_short(project, monkeypatch):
    import optuna

    sizes, ask = [], optuna.Study.ask
    monkeypatch.setattr(optuna.Study, "ask", lambda s: sizes.append(len(s.trials)) or ask(s))
    for module in ("tpe", "pruning"):
        monkeypatch.setattr(f"feedline.sweeps.search.{module}.WINDOW", 30)
    search = {"sampler": "tpe", "pruner": "asha", "trials": 150}
    run = fl.tune(project.experiment(train={"epochs": 1, "batch_size": 256}, search=search))
    assert len(run.trials) == 150
    assert max(sizes) <= 120


def test_trials_of_one_shape_are_fused_and_follow_their_twins(project, foreground):
    sections = {"model": {"params": {"width": {"choice": [4, 8]}}}}
    alone = fl.tune(project.experiment(**sections, search={"trials": 7}), out="alone")
    foreground.history.clear()
    fused = fl.tune(project.experiment(**sections, search={"trials": 7, "fuse": True}), out="fused")
    assert [job.payload.fused for job in foreground.history] == [True, True]
    assert fused.trials["val_loss"].to_list() == pytest.approx(alone.trials["val_loss"], rel=1e-3)
    assert fused.best["metrics"] == pytest.approx(alone.best["metrics"], rel=1e-3)


def test_the_number_of_jobs_does_not_decide_whether_a_trial_is_fused(project, foreground):
    experiment = project.experiment(forward="pass", train={"epochs": 1}, search={"fuse": True})
    together = fl.tune(experiment, out="together").trials["val_loss"]
    foreground.jobs = 3
    apart = fl.tune(experiment, out="apart").trials["val_loss"]
    assert [len(job.payload.configs) for job in foreground.history] == [3, 1, 1, 1]
    assert apart.to_list() == pytest.approx(together, rel=1e-4)


@pytest.mark.slow
def test_a_fused_sweep_prunes_resumes_and_replays(project, foreground, monkeypatch):
    search = {"trials": 6, "fuse": True, "pruner": "asha", "folds": 2, "control": True}
    experiment = project.experiment(forward="pass", train={"epochs": 4}, search=search)
    whole = fl.tune(experiment, out="whole")
    assert "pruned" in states(whole)
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")
    foreground.reports_left = 11
    with pytest.raises(SystemExit):
        fl.tune(experiment, out="broken")
    foreground.history.clear()
    resumed = fl.tune(experiment, out="broken")
    assert foreground.history[0].checkpoints
    assert resumed.to_dict() == whole.to_dict()
    for trial in whole.to_dict()["trials"]:
        losses = [epoch["val_loss"] for epoch in whole.replay(trial["number"])["history"]]
        assert losses == pytest.approx([epoch["val_loss"] for epoch in trial["history"]], rel=1e-4)


def test_a_model_that_cannot_be_vectorised_runs_unfused_with_one_line(project, capsys):
    forward = "x = x if self.head.bias[0] > -9 else -x"
    alone = fl.tune(project.experiment(forward=forward), out="alone")
    fused = fl.tune(project.experiment(forward=forward, search={"fuse": True}), out="fused")
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "unfused" in line)
    assert "model.py:16" in line
    assert "data-dependent control flow" in line
    assert fused.to_dict() == alone.to_dict()


def test_a_search_space_with_nothing_to_fuse_is_pointed_out(project, capsys):
    model = {"params": {"dropout": {"uniform": [0, 0.5]}}}
    fl.tune(project.experiment(model=model, search={"fuse": True}), out="run")
    assert "no two differ in lr and weight_decay alone" in capsys.readouterr().err
    entries = map(json.loads, Path("run/journal.jsonl").read_text().splitlines())
    assert not any(entry.get("fused") for entry in entries)
