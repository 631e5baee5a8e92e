"""Several metrics, constraints and repeats."""

import json
import math
import shutil
import statistics
from functools import partial
from pathlib import Path

import optuna
import pytest
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna_objectives import two_objectives

import feedline as fl
from feedline.errors import ExperimentError, RunError, WorkFailed
from feedline.report import render

BOTH = {"metric": ["accuracy", "size"], "mode": ["max", "min"]}
LINE = {"x": {"uniform": [0, 10]}}


@pytest.fixture
def sweep(project, foreground):
    return partial(fl.sweep, out="run", quiet=True)


def numbers(trials):
    return [trial["number"] for trial in trials]


def exported(command):
    command("show", "run", "--study", "study.log")
    storage = JournalStorage(JournalFileBackend("study.log"))
    return optuna.load_study(study_name="run", storage=storage)


def listed(points, steps=1):
    """A function whose trials report these accuracies and sizes."""

    def function(trial):
        accuracy, size = points[trial.number]
        trial.track(state={"number": trial.number})
        for _ in range(steps):
            trial.report(accuracy=accuracy, size=size)

    return function


@pytest.mark.slow
def test_two_objectives_of_optuna_have_optunas_front(sweep, command):
    run = sweep(two_objectives, mode=["min", "max"], trials=14)
    study = exported(command)
    assert sorted(numbers(run.front)) == [trial.number for trial in study.best_trials]
    assert study.metric_names == ["value_0", "value_1"]
    assert study.trials[run.best["number"]].values == list(run.best["metrics"].values())
    assert run.best == run.front[0] == run.replay(run.best["number"])


def test_the_front_is_listed_drawn_and_keeps_its_weights(sweep, command):
    points = [(0.9, 8), (0.5, 5), (0.9, 7), (0.6, 2), (0.1, 1), (1.0, math.nan), (0.6, 2)]
    run = sweep(listed(points), trials=7, keep=1, **BOTH)
    assert numbers(run.front) == numbers(fl.Run("run").front) == [2, 3, 6, 4]
    assert run.best["number"] == 2
    assert run.trials.filter("front")["number"].to_list() == [2, 3, 4, 6]
    assert [run.state("state", trial=n)["number"] for n in (2, 3, 4)] == [2, 3, 4]
    with pytest.raises(RunError, match="was deleted"):
        run.state("state", trial=0)
    assert "The front has 4 trials" in command("show", "run").output
    assert json.loads(command("show", "run", "--json").stdout)["front"] == [2, 3, 6, 4]
    assert '"name":"front","x":[7.0,2.0,2.0,1.0],"y":[0.9,0.6,0.6,0.1]' in render(run._results)
    assert len(exported(command).best_trials) == 4


@pytest.mark.parametrize("pruner", ["asha", {"name": "median", "startup": 1}])
@pytest.mark.parametrize("lag", [None, 1])
def test_pruning_spares_a_trial_on_the_front(sweep, pruner, lag):
    points = [(0.9, 8), (0.8, 9), (0.2, 1), (0.1, 2), (0.5, 4), (0.4, 5)]
    run = sweep(listed(points, 5), trials=6, steps=5, pruner=pruner, lag=lag, **BOTH)
    assert run.trials["steps"].to_list() == [5, 1, 5, 1, 5, 1]


def test_a_trial_that_falls_off_the_front_is_pruned_at_the_next_tenth(sweep):
    def function(trial):
        for step in range(1, 21):
            is_ahead = trial.number and step < 7
            trial.report(accuracy=0.5 + (0.1 if is_ahead else -0.1 * trial.number), size=1)

    assert sweep(function, trials=2, steps=20, **BOTH).trials["steps"].to_list() == [20, 8]


def test_several_metrics_are_pruned_in_optunas_form_and_a_size_may_come_once(sweep):
    def objective(trial):
        accuracy, size = [(0.9, 8), (0.2, 1), (0.1, 2)][trial.number]
        for step in range(4):
            trial.report(accuracy if step else (accuracy, size), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return accuracy

    run = sweep(objective, trials=3, pruner={"name": "asha", "grace": 2}, **BOTH)
    assert run.trials["steps"].to_list() == [5, 5, 2]
    assert [trial["metrics"]["size"] for trial in run.front] == [8, 1]


@pytest.mark.parametrize("size_first", [True, False])
def test_metrics_with_reports_of_their_own_belong_to_the_same_epoch(sweep, size_first):
    def function(trial):
        for epoch, accuracy in enumerate([0.1, 0.9, 0.5]):
            for report in [{"accuracy": accuracy}, {"size": epoch}][:: -1 if size_first else 1]:
                trial.report(**report)

    assert sweep(function, trials=1, **BOTH).best["metrics"] == {"accuracy": 0.9, "size": 1}


@pytest.mark.parametrize("at_the_end", [True, False])
def test_a_trial_outside_the_constraints_neither_wins_nor_prunes(sweep, command, at_the_end):
    def function(trial):
        accuracy, size = [(0.9, 9), (0.8, 9), (0.5, 5), (0.4, 1)][trial.number]
        for _ in range(5):
            trial.report(accuracy=accuracy, **{} if at_the_end else {"size": size})
        return {"size": size}

    options = {"metric": "accuracy", "mode": "max", "constraints": {"size": {"max": 5}}}
    run = sweep(function, trials=4, steps=5, **options)
    assert run.trials["feasible"].to_list() == [False, False, True, False]
    assert run.trials["state"].to_list()[2:] == ["complete", "pruned"]
    assert run.best["number"] == exported(command).best_trial.number == 2
    assert "infeasible" in command("show", "run").output
    assert "The constraint on size" in render(run._results)


def test_the_best_report_meets_the_constraints_and_gives_the_state(sweep):
    def function(trial):
        trial.track(state=(state := {}))
        for state["step"], (loss, recall) in enumerate([(3, 0.9), (2, 0.8), (1, 0.7)]):
            trial.report(loss=loss, recall=recall)

    run = sweep(function, metric="loss", constraints={"recall": {"min": 0.8}}, trials=1)
    assert (run.best["metrics"], run.state("state")) == ({"loss": 2, "recall": 0.8}, {"step": 1})


@pytest.mark.slow
def test_tpe_learns_to_meet_a_constraint(sweep):
    def function(trial):
        return {"value": -trial.params["x"], "size": trial.params["x"]}

    run = sweep(function, LINE, constraints={"size": {"max": 3}}, trials=50)
    assert run.trials["x"][25:].median() < 4
    assert 2.8 < run.best["params"]["x"] <= 3


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"metric": ["a", "b"], "mode": ["min"]}, ExperimentError, "one mode for each"),
        ({"metric": ["a", "a"]}, ExperimentError, "each once"),
        ({"metric": ["size", "accuracy"]}, ExperimentError, "may need max"),
        ({"constraints": {"size": {}}}, ExperimentError, "Give min, max or both"),
        ({"constraints": {"size": {"mx": 1}}}, ExperimentError, "Unknown key"),
        ({"constraints": {"size": {"min": 2, "max": 1}}}, ExperimentError, "Swap them"),
        ({"repeats": 0}, ExperimentError, r"search\.repeats"),
        ({"mode": ["min"] * 3}, WorkFailed, "returned 2 numbers, but the sweep has 3 metrics"),
        (
            BOTH | {"constraints": {"sise": {"max": 1}}},
            WorkFailed,
            "first 5.*never reported 'sise'",
        ),
        (BOTH | {"constraints": {"size": {"max": 1}}}, WorkFailed, "trial 0: accuracy 0.5, size 2"),
    ],
)
def test_a_mistake_is_named(sweep, options, error, message):
    with pytest.raises(error, match=message):
        sweep(lambda trial: (0.5, 2), **options)


def noisy(trial):
    loader = fl.Loader(torch.arange(1000.0), 500, shuffle=True)
    trial.track(loader=loader, state=(state := {"first": None, "seed": trial.seed}))
    for _ in range(trial.step, 3):
        for batch in loader:
            state["first"] = state["first"] or batch[0].item()
        trial.report(value=trial.params["x"] + torch.rand(()), first=state["first"])


def test_repeats_have_other_seeds_and_are_ranked_by_their_mean(sweep, command):
    space, options = {"x": {"choice": [2, 9, 0]}}, {"sampler": "grid", "steps": 3}
    once, run = (
        sweep(noisy, space, out="once", **options),
        sweep(noisy, space, repeats=3, **options),
    )
    first, pruned, best = run.to_dict()["trials"]
    values = [each["value"] for each in best["repeats"]]
    assert len(set(values)) == len({each["first"] for each in best["repeats"]}) == 3
    assert [each["first"] for each in first["repeats"]] == [e["first"] for e in best["repeats"]]
    assert best["metrics"]["value"] == statistics.fmean(values) == exported(command).best_value
    assert best["spread"]["value"] == statistics.stdev(values) == run.trials["value_std"][2]
    assert (pruned["state"], len(pruned["history"])) == ("pruned", 1)
    assert best["history"] == once.best["history"] == run.replay(2)["history"]
    assert run.state("state") == once.state("state")
    assert "as the mean of 3 runs" in command("show", "run").output
    assert "spread over seeds" in render(run._results)


def test_one_lucky_run_does_not_win_and_a_failed_repeat_is_retried_alone(sweep, monkeypatch):
    def function(trial):
        import os

        repeat = trial.folder.name == "files-repeat-1"
        if repeat and trial.number and "FIXED" not in os.environ:
            raise ValueError("in the second run")
        return [[0, 9], [3, 3]][trial.number][repeat]

    run = sweep(function, trials=2, repeats=2)
    assert run.trials["state"].to_list() == ["complete", "failed"]
    with pytest.raises(ValueError, match="second run"):
        run.replay(1)
    monkeypatch.setenv("FIXED", "1")
    run = sweep(function, trials=2, repeats=2, retry_failed=True)
    assert (run.best["number"], run.trials["value"].to_list()) == (1, [4.5, 3])


@pytest.mark.slow
def test_with_lag_kills_change_nothing(sweep, foreground, monkeypatch):
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "0")
    options = {"metric": ["value", "first"], "constraints": {"value": {"min": 1}}, "repeats": 2}
    options |= {"steps": 3, "trials": 9, "lag": 2, "sampler": {"name": "tpe", "startup": 2}}
    for module in ("pruning", "tpe", "optuna_bridge"):  # The first two import it from the last.
        monkeypatch.setattr(f"feedline.sweeps.search.{module}.WINDOW", 3)
    whole = sweep(noisy, LINE, out="whole", **options)
    foreground.jobs = 2
    for attempt in range(200):
        foreground.reports_left = 3 + attempt % 7
        try:
            run = sweep(noisy, LINE, **options)
        except SystemExit:
            continue
        break
    assert attempt > 5
    assert run.to_dict() == whole.to_dict()
    assert run.state("state") == whole.state("state")


def test_a_stored_run_with_suggestions_a_front_and_repeats_resumes(project, foreground, command):
    """It was killed in the second run of trial 3, after a checkpoint."""
    samples = Path(__file__).parents[1] / "runs" / "samples"
    shutil.copytree(samples / (name := "front-run-3"), name)
    assert "Warning" not in command("tune", name).stderr
    assert list(foreground.history[0].checkpoints) == [3]
    assert fl.Run(name).to_dict() == json.loads((samples / "expected.json").read_text())[name]


@pytest.mark.slow
@pytest.mark.parametrize("count", [1, 2, 3])
def test_trials_that_end_in_every_way_are_shown(sweep, command, count):
    names = ["<b>first", "<b>second", "<b>third"][:count]

    def objective(trial):
        x, way = trial.suggest_float("<b>x", 0, 1), trial.number % 7
        is_repeat = "repeat" in trial.folder.name
        trial.set_user_attr("<b>note", "</script><b>")
        if way != 1:
            trial.report(math.nan if way == 2 else x - 1, 0)
        if way in (1, 2) or (way == 3 and is_repeat):
            raise optuna.TrialPruned
        values = dict(zip(names, [x - bool(way), 1 - x, x], strict=False)) | {"<b>size": way == 4}
        return values | ({[*values][5 - way]: math.nan} if way > 4 and is_repeat else {})

    limits = {"<b>size": {"max": 0}}
    run = sweep(objective, metric=names, constraints=limits, repeats=2, trials=28, pruner="none")
    assert {trial["number"] % 7 for trial in [run.best, *run.front]} == {0}
    assert sorted(numbers(run.front)) == [trial.number for trial in exported(command).best_trials]
    page = render(run._results)
    assert "&lt;b&gt;size" in page
    for tag in ("<b>", "u003cb\\u003e"):  # Plotly would read the second as HTML too.
        assert not any(tag + name in page for name in ("first", "size", "note", "x<"))
    assert "infeasible" in command("show", "run").output


@pytest.mark.slow
def test_a_table_has_a_front_and_constraints(project, foreground, command):
    search = {"metric": ["val_loss", "val_recall"], "trials": 5, "ensemble": True}
    free = fl.tune(project.experiment(search=search), out="free")
    # The limit rules out the lowest losses, which the ensemble would otherwise reach.
    limit = free.best["metrics"]["val_loss"] * 1.05
    search["constraints"] = {"val_loss": {"min": limit}}
    run = fl.tune(project.experiment(search=search), out="run")
    assert run.best["metrics"]["val_loss"] >= limit <= run.ensemble["metrics"]["val_loss"]
    assert sorted(numbers(run.front)) == [t.number for t in exported(command).best_trials]
    assert fl.tune("run").to_dict() == run.to_dict()
    assert 'id="front"' in render(run._results)
    with pytest.raises(ExperimentError, match=r"constraints\.recall: There is no metric"):
        fl.tune(project.experiment(search={"constraints": {"recall": {"min": 0}}}))
