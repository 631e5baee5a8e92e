"""Objectives that were written for Optuna."""

import copy
import math
import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from functools import partial

import numpy as np
import optuna
import optuna_objectives as objectives
import pytest
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage

import feedline as fl
from feedline.errors import ExperimentError, ModelError, WorkFailed
from feedline.report import render


@pytest.fixture
def sweep(project, foreground):
    return partial(fl.sweep, out="run", quiet=True)


def trials(run):
    return run.to_dict()["trials"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["layers", "conditional", "folds", "attributes"])
def test_an_objective_runs_unchanged_and_is_shown_exported_and_replayed(sweep, command, name):
    run = sweep(getattr(objectives, name), mode="max", trials=14)
    states = set(run.trials["state"])
    assert states == ({"complete", "pruned"} if name in ("layers", "folds") else {"complete"})
    for trial in trials(run)[-4:]:
        assert run.replay(trial["number"]) == trial
    assert fl.Run("run").to_dict() == run.to_dict()
    assert "\x1b" not in command("show", "run").output
    note = f"&lt;b&gt;{run.best['number']}\\x1b[31m"
    assert (note in render(run._results)) == (name == "attributes")
    command("show", "run", "--study", "study.log")
    storage = JournalStorage(JournalFileBackend("study.log"))
    study = optuna.load_study(study_name="run", storage=storage)
    assert [t.params for t in study.trials] == [trial["params"] for trial in trials(run)]
    assert study.best_trial.user_attrs == run.best.get("user_attrs", {})
    assert study.best_value == run.best["metrics"]["value"]


def test_the_default_pruner_decides_as_optunas(sweep):
    def objective(trial):
        x = trial.suggest_float("x", 0, 9)
        for step in range(0, 12, 1 + trial.number % 3):
            trial.report(math.sin(x * (step + 1)), step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return x

    run, study = sweep(objective, trials=40, sampler="random"), optuna.create_study()
    for trial in trials(run):
        study.enqueue_trial(trial["params"])
    study.optimize(objective, 40)
    assert [(t["state"], len(t["history"]) - (t["state"] == "complete")) for t in trials(run)] == [
        (t.state.name.lower(), len(t.intermediate_values)) for t in study.trials
    ]
    assert "pruned" in run.trials["state"]


def test_only_the_function_ends_a_trial_that_reports_in_optunas_form(sweep):
    def heedless(trial):
        for step in range(5):
            trial.report(trial.number, step)
        return trial.should_prune()

    assert set(sweep(heedless, trials=8, steps=9).trials["state"]) == {"complete"}
    assert sweep(heedless, trials=8, out="on").trials["value"].to_list() == [0] * 5 + [1] * 3
    assert set(sweep(heedless, trials=8, pruner="none", out="off").trials["value"]) == {0}


def test_reports_by_name_are_not_pruned_without_steps_and_may_hold_a_step(sweep):
    def named(trial):
        for step in range(3):
            trial.report(value=trial.number, step=step)

    run = sweep(named, trials=8)
    assert set(run.trials["state"]) == {"complete"}
    assert "step" in run.best["metrics"]


def test_a_step_counts_once_and_a_trial_may_give_up_before_any(sweep, capsys):
    def objective(trial):
        if trial.suggest_int("x", 0, 0) + trial.number:
            raise optuna.TrialPruned
        for value in (3, 1):
            trial.report(value=value, step=0)
        return 2

    run = sweep(objective, trials=8)
    assert run.trials["state"].to_list() == ["complete"] + ["pruned"] * 7
    assert run.best["history"] == [{"step": 1, "value": 3}, {"step": 2, "value": 2}]
    assert "only the first counts" in capsys.readouterr().err
    render(run._results)


@pytest.mark.parametrize("sampler", ["tpe", "random"])
def test_values_keep_to_ranges_that_change_and_choices_may_be_any_objects(sweep, sampler):
    def objective(trial):
        low = 10 * trial.number
        x = trial.suggest_int("x", low, low + 6, step=3)
        assert x in (low, low + 3, low + 6)
        assert trial.suggest_int("x", -9, -1) == x
        assert trial.suggest_float("y", 0, 0.3, step=0.1) in (0, 0.1, 0.2, 0.3)
        assert 1 <= trial.suggest_loguniform("z", 1, 2 + trial.number) <= 2 + trial.number
        options = [torch.nn.ReLU, (3, 3), None, math.inf, np.int64(2), *range(trial.number // 8)]
        assert any(trial.suggest_categorical("option", options) is each for each in options)
        return x

    run = sweep(objective, trials=12, sampler=sampler)
    assert set(run.trials["state"]) == {"complete"}, run.trials["error"].to_list()
    assert all(t["params"]["option"] in ["ReLU", [3, 3], None, "inf", 2, 0] for t in trials(run))


def test_tpe_learns_a_parameter_that_only_some_trials_have(sweep):
    def objective(trial):
        return abs(trial.suggest_float("x", 0, 100) - 80) if trial.number % 4 else 100

    assert sweep(objective, trials=60).trials["value"][40:].median() < 10


def test_the_space_and_start_with_give_values(sweep, capsys):
    run = sweep(objectives.curve, {"x": {"choice": [1, 2]}, "has_y": False}, sampler="grid")
    assert run.trials["value"].to_list() == [10, 13]
    first = [{"x": 1, "has_y": True, "y": 2}, {"xx": 1}]
    run = sweep(objectives.curve, start_with=[*first, {"x": 7}], trials=3, out="first")
    assert trials(run)[0]["params"] == first[0]
    assert "'xx' to trial 1, which never asked for it" in capsys.readouterr().err
    assert "start_with has x: 7, but" in trials(run)[2]["error"]


@pytest.mark.parametrize(
    ("objective", "options", "message"),
    [
        (lambda t: t.suggest_float("x", 2, 1), {}, "low <= high"),
        (lambda t: t.suggest_float("x", 0, math.inf), {}, "Give finite ends"),
        (lambda t: t.suggest_categorical("x", []), {}, "nothing to choose"),
        (lambda t: t.suggest_int("x", 0, 1) + t.suggest_float("x", 0, 1), {}, "name of its own"),
        (lambda t: t.suggest_int("x", 0, 1), {"sampler": "grid"}, "which the grid lacks"),
        (lambda t: t.report(1, -1), {}, "whole number from 0"),
        (lambda t: t.report(1), {}, "or a value and its step"),
        (lambda t: t.study.stop(), {}, "has no `study`. Give the study's settings to fl.sweep"),
        (lambda t: t.suggest_int("x", 0, 5), {"space": {"x": 2.5}}, "numbers of that type"),
        (lambda t: 1, {"mode": ["min", "min"]}, "'value_1'. Report it by name, or return it"),
        (lambda t: pickle.loads(pickle.dumps(t)).report(1, 0), {}, "is a pickled copy"),
        (lambda t: pickle.loads(pickle.dumps(t)).suggest_int("x", 0, 1), {}, "function itself"),
    ],
)
def test_a_misuse_is_named(sweep, objective, options, message):
    with pytest.raises(WorkFailed, match=message):
        sweep(objective, trials=1, **options)


def test_an_objective_is_never_ranked_by_its_reports(sweep):
    def objective(trial):
        trial.report(trial.number, 0)
        return [None, "0", Decimal(4), 3][trial.number]

    run = sweep(objective, trials=4)
    assert run.trials["state"].to_list() == ["failed", "failed", "complete", "complete"]
    assert "returned no value" in run.trials["error"][0]
    assert (run.best["number"], run.trials["value"][2]) == (3, 4)


def test_params_and_the_trial_may_be_copied(sweep):
    def objective(trial):
        early = copy.deepcopy(trial)
        trial.params["own"] = 1  # A function that asks for nothing may keep values there.
        x, pair = trial.suggest_int("x", 0, 9), trial.suggest_categorical("pair", [(1, 2)])
        trial.params.clear()
        sent = pickle.loads(pickle.dumps(trial))
        assert trial.params == sent.params == {"x": x, "pair": pair, "own": 1}
        assert (sent.number, sent.folder) == (trial.number, trial.folder)
        assert sent.suggest_int("x", 0, 9) == early.params["x"] == x
        assert not hasattr(trial, "study")
        early.report(x, 0)
        return x

    assert len(sweep(objective, {"pair": [1, 2]}, trials=1).best["history"]) == 2


def test_choices_with_one_text_are_told_apart(sweep):
    run = sweep(lambda t: t.suggest_categorical("f", [lambda: 3, lambda: 2])(), trials=8)
    assert run.best["params"] == {"f": "<lambda> #1"}


def test_a_parameter_that_has_become_a_constant_keeps_its_column(sweep):
    def objective(trial):
        return trial.suggest_int("x", 0, 9)

    sweep(objective, start_with=[{"x": 2.0}], trials=1)
    assert sweep(objective, {"x": 5}, trials=2, accept_changes=True).trials["x"].to_list() == [2, 5]


@pytest.mark.slow
def test_reports_from_threads_are_all_kept(sweep, preloaded):
    def objective(trial):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(trial.report, range(200), range(200)))
        return 200

    run = sweep(objective, trials=1, engine="local", resources={"gpus": 0})
    assert sorted(row["value"] for row in run.best["history"]) == list(range(201))


@pytest.mark.parametrize("use", ["result", "loaded", "deleted", "own"])
def test_a_best_model_that_each_trial_overwrites_is_named(sweep, capsys, use):
    def objective(trial):
        torch.save(trial.number, path := trial.folder / "best.pt" if use == "own" else "best.pt")
        if use == "deleted":
            os.remove(path)  # noqa: PTH107
        return torch.load(path) if use == "loaded" else 0

    sweep(objective, trials=3)
    assert capsys.readouterr().err.count("overwrite each other's") == (use == "result")


def test_an_objective_of_optuna_is_stopped_before_it_leaves_the_last_model_as_the_best(sweep):
    def objective(trial):
        torch.save(x := trial.suggest_float("x", 0, 1), "best.pt")
        return x

    with pytest.raises(ModelError, match=r"overwrite each other's .*best\.pt.*trial\.folder"):
        sweep(objective, trials=5)
    assert len(fl.Run("run").trials) == 2


def test_an_accuracy_is_not_minimised_by_default(sweep):
    with pytest.raises(ExperimentError, match="'val_acc' may need max"):
        sweep(objectives.curve, metric="val_acc")


def tracked(trial):
    x = trial.suggest_float("x", -5, 5)
    y = trial.suggest_int("y", -5, 5) if x > 0 else 3
    trial.track(state=(state := {"sum": 0.0}))
    for step in range(trial.step, 4):
        state["sum"] += x**2 + y**2
        trial.report(state["sum"], step)
        trial.checkpoint()
        if trial.should_prune():
            raise optuna.TrialPruned
    return state["sum"]


@pytest.mark.slow
@pytest.mark.parametrize("objective", [objectives.curve, tracked])
def test_with_lag_kills_at_any_moment_change_nothing(sweep, foreground, monkeypatch, objective):
    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "0")
    for module in ("pruning", "tpe", "optuna_bridge"):  # The first two import it from the last.
        monkeypatch.setattr(f"feedline.sweeps.search.{module}.WINDOW", 7)
    whole = sweep(objective, trials=24, lag=3, out="whole")
    assert "pruned" in whole.trials["state"]
    foreground.jobs = 3
    for attempt in range(200):
        foreground.reports_left = 1 + attempt % 7
        try:
            run = sweep(objective, trials=24, lag=3)
        except SystemExit:
            continue
        break
    assert attempt > 5
    assert trials(run) == trials(whole)


@pytest.mark.slow
@pytest.mark.parametrize(("jobs", "workers"), [(3, 1), (1, 2)])
def test_with_lag_real_workers_give_the_same_sweep(sweep, preloaded, jobs, workers):
    options = {"trials": 20, "lag": 3, "resources": {"gpus": 0}}
    whole = sweep(objectives.curve, out="whole", **options)
    options["resources"]["workers"] = workers
    assert trials(sweep(objectives.curve, engine="local", jobs=jobs, **options)) == trials(whole)
