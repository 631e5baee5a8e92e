"""A sweep that continues with another search, and failed trials that run again."""

import json
import os
import shutil
import statistics
from pathlib import Path

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

import feedline as fl
from feedline.errors import ExperimentError, RunError

pytestmark = pytest.mark.usefixtures("project", "foreground")


def constant(trial):
    return 0


def sweep(function, space, **options):
    return fl.sweep(function, space, **{"out": "run", "accept_changes": True} | options)


def params_of(run):
    return [trial["params"] for trial in run.to_dict()["trials"]]


@pytest.mark.parametrize(
    "change",
    [
        {"space": {"x": {"uniform": [0, 2]}}},
        {"start_with": [{"x": 0.5}]},
        {"sampler": "tpe"},
        {"pruner": "median", "steps": 3},
    ],
)
def test_another_search_needs_accepting_once(change):
    first = {"space": {"x": {"uniform": [0, 1]}}, "sampler": "random", "accept_changes": False}
    before = sweep(constant, **first, trials=2).to_dict()["trials"]
    with pytest.raises(RunError, match="with the new search, pass accept_changes=True"):
        sweep(constant, **first | change, trials=3)
    with pytest.raises(RunError, match="seed: 0, now 1"):
        sweep(constant, **first | change | {"accept_changes": True}, seed=1)
    sweep(constant, **first | change | {"accept_changes": True}, trials=3)
    assert sweep(constant, **first | change, trials=4).to_dict()["trials"][:2] == before
    [accepted] = json.loads(Path("run/run.json").read_text())["accepted"]
    assert (accepted["begun"], accepted["experiment"]["search"]["sampler"]) == (2, "random")


def test_earlier_trials_keep_their_values_when_resumed_replayed_and_shown(foreground, command):
    def function(trial):
        for _ in range(2):
            trial.report(value=trial.params["x"] + len(trial.params["kind"]) * trial.params["by"])

    old = {"kind": {"choice": ["a", "bbb"]}, "x": {"uniform": [-1, 1]}, "by": 1}
    new = {"kind": {"choice": ["cc", "a"]}, "x": {"loguniform": [0.1, 1]}, "by": 9}
    new["more"] = {"int": [0, 3]}
    whole = sweep(function, old, trials=8, out="whole").to_dict()["trials"]
    foreground.reports_left = 22
    with pytest.raises(SystemExit):
        sweep(function, old, trials=8)
    assert fl.Run("run").trials["state"][7] == "unfinished"
    run = sweep(function, new, trials=14)
    assert run.to_dict() == fl.Run("run").to_dict()
    assert run.to_dict()["trials"][:8] == whole
    assert {(p["by"], p["x"] >= 0.1, p["kind"] != "bbb") for p in params_of(run)[8:]} == {(9, 1, 1)}
    assert [run.replay(number) for number in range(8)] == whole

    command("report", "run")
    assert "despite changes to params.kind" in Path("run/report.html").read_text()
    command("show", "run", "--study", "log")
    study = optuna.load_study(study_name="run", storage=JournalStorage(JournalFileBackend("log")))
    assert [trial.params["x"] for trial in study.trials] == run.trials["x"].to_list()


def test_an_earlier_trial_is_replayed_with_its_own_steps():
    def function(trial):
        for _ in range(trial.params["steps"]):
            trial.report(value=trial.params["x"])

    def run(steps):
        space = {"x": {"int": [0, 3]}, "steps": steps}
        return sweep(function, space, steps=steps, sampler="grid", pruner="median")

    pruned = run(10).to_dict()["trials"][3]
    assert (pruned["state"], run(2).replay(3)) == ("pruned", pruned)


def test_earlier_trials_inform_the_sampler_by_their_values():
    def function(trial):
        return abs(trial.params["x"] - 1) + 10 * (trial.params["kind"] != "b")

    old = {"kind": {"choice": ["a", "b", "c"]}, "x": {"uniform": [0, 4]}}
    sweep(function, old, trials=40, sampler="random")
    new = {"kind": {"choice": ["b", "c", "a"]}, "x": {"uniform": [0, 20]}}
    later = params_of(sweep(function, new, trials=45))[40:]
    assert [params["kind"] for params in later].count("b") >= 4
    assert statistics.median(abs(params["x"] - 1) for params in later) < 1.5


def test_each_point_to_start_with_runs_once():
    def xs(points, trials):
        points = [{"x": x} for x in points]
        run = sweep(constant, {"x": {"int": [0, 10**6]}}, start_with=points, trials=trials)
        return run.trials["x"].to_list()

    assert xs([1, 2, 3], 2) == [1, 2]
    assert xs([4, 1, 2, 3], 3) == [1, 2, 4]
    assert xs([4, 1, 2, 3], 5)[3] == 3
    assert xs([1, 5], 6)[5] == 5


def test_a_changed_grid_runs_only_the_points_that_are_new():
    def grid(a, b, **options):
        run = sweep(constant, {"a": {"choice": a}, "b": {"choice": b}}, sampler="grid", **options)
        return [f"{params['a']}{params['b']}" for params in params_of(run)]

    assert grid([1, 2], ["x"]) == ["1x", "2x"]
    assert grid([2, 3], ["y", "x"], trials=3) == ["1x", "2x", "2y"]
    for _ in range(2):
        assert grid([2, 3], ["y", "x"], accept_changes=False) == ["1x", "2x", "2y", "3y", "3x"]
    assert grid([1.0], ["x", "y"])[5:] == ["1.0y"]


def test_trials_that_a_damaged_journal_has_lost_begin_again_in_the_present_space():
    sweep(constant, {"x": {"choice": [1]}}, trials=3)
    sweep(constant, {"x": {"choice": [2]}}, trials=4)
    journal = Path("run/journal.jsonl")
    journal.write_text("".join(journal.read_text().splitlines(keepends=True)[:3]))
    assert params_of(sweep(constant, {"x": {"choice": [2]}}, trials=3)) == [
        {"x": n} for n in (1, 2, 2)
    ]


@pytest.mark.slow
def test_a_tables_ensemble_spans_both_spaces(project, command):
    def tune(widths, *options, status=0, trials=4, **train):
        model, search = {"params": {"width": widths}}, {"ensemble": True, "trials": trials}
        experiment = project.experiment(model=model, search=search, train=train)
        return command("tune", experiment, "--out", "run", *options, status=status)

    tune(16, trials=2)
    before = fl.Run("run")
    assert "--accept-changes" in tune({"choice": [2, 4]}, status=2).stderr
    assert (
        "epochs: 3, now 4"
        in tune({"choice": [2, 4]}, "--accept-changes", epochs=4, status=2).stderr
    )
    tune({"choice": [2, 4]}, "--accept-changes")
    run = fl.Run("run")
    assert [width in (2, 4) for width in run.trials["model.params.width"]] == [0, 0, 1, 1]
    assert run.best["number"] == before.best["number"]
    assert run.replay(0)["history"] == before.to_dict()["trials"][0]["history"]
    assert len(run.predict("data.csv")) == 300
    command("report", "run")
    page = Path("run/report.html").read_text()
    assert ("changes to model.params.width: 16" in page, "ran the same code" in page) == (
        True,
        False,
    )


def test_a_stored_run_with_a_changed_search_resumes(command):
    shutil.copytree(Path(__file__).with_name("samples"), ".", dirs_exist_ok=True)
    assert "Warning" not in command("tune", name := "changed-run-3").stderr
    assert fl.Run(name).to_dict() == json.loads(Path("expected.json").read_text())[name]
    assert list(map(str, Path(name).glob("trials/*/*"))) == [
        f"{name}/trials/4/weights-0.safetensors"
    ]


@pytest.mark.slow
def test_a_changed_search_is_checked_as_a_new_one_is(project, command):
    sweep(constant, {"x": {"int": [0, 1]}}, trials=1)
    with pytest.raises(ExperimentError, match="To search this"):
        sweep(constant, {"x": {"min": 0, "max": 5}}, trials=2)

    def tune(params, status):
        forward = "if self.width > 8: return self.head(self.hidden(x)).softmax(-1)"
        file = project.experiment(forward=forward, model={"params": params}, search={"trials": 1})
        with Path("model.py").open("a") as model:
            model.write("""
    def loss(self, output, labels, mask):
        logs = output.log() if self.width > 8 else output.log_softmax(-1)
        return nn.functional.nll_loss(logs, labels["kind"])
""")
        return command("tune", file, "--out", "table", "--accept-changes", status=status).stderr

    tune({"width": 8}, 0)
    before = Path("table/run.json").read_text()
    assert "widht" in tune({"width": 8, "widht": {"int": [1, 2]}}, 2)
    assert "logits or probabilities" in tune({"width": {"int": [9, 10]}}, 2)
    assert Path("table/run.json").read_text() == before


def test_a_failed_trial_is_retried_on_request_from_its_checkpoint(monkeypatch, capsys):
    def function(trial):
        state = {"sum": 0.0}
        trial.track(state=state)
        for step in range(trial.step, 4):
            print(f"step {trial.number}.{step}")
            if (trial.number, step) == (1, 2) and "BROKEN" in os.environ:
                raise ValueError("unlucky")
            state["sum"] -= trial.params["x"]
            trial.report(value=state["sum"])
            trial.checkpoint()

    def run(**options):
        return fl.sweep(function, {"x": {"uniform": [0, 1]}}, trials=3, **options).to_dict()

    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")
    whole = run(out="whole")
    monkeypatch.setenv("BROKEN", "1")
    run(out="run")
    monkeypatch.delenv("BROKEN")
    capsys.readouterr()
    assert run(out="run")["trials"][1]["state"] == "failed"
    assert run(out="run", retry_failed=True) == whole
    assert capsys.readouterr().out == "step 1.2\nstep 1.3\n"
    assert [path.name for path in Path("run/trials/1").iterdir()] == ["weights-0.safetensors"]


def test_a_trial_that_diverged_starts_over(monkeypatch):
    def function(trial):
        state = {"value": float(os.environ["START"]) if trial.number else 0.0}
        trial.track(state=state)
        for _ in range(trial.step, 2):
            trial.report(**state)
            trial.checkpoint()

    monkeypatch.setenv("FEEDLINE_CHECKPOINT_SECONDS", "always")
    monkeypatch.setenv("START", "nan")
    assert sweep(function, {}, trials=2).trials["state"][1] == "failed"
    monkeypatch.setenv("START", "-1")
    assert sweep(function, {}, trials=2, retry_failed=True).best["metrics"] == {"value": -1}


def test_a_retry_that_starts_over_drops_the_attributes_and_names_a_new_value(capsys):
    def broken(trial):
        trial.suggest_int("kept", 0, 1000)
        trial.suggest_int("x", 0, 0)
        if trial.number:
            trial.set_user_attr("cause", "unlucky")
            raise ValueError
        return 1

    def fixed(trial):
        return trial.suggest_int("kept", 0, 2000) + trial.suggest_int("x", 5, 5)

    before = params_of(sweep(broken, {}, trials=2))[1]
    capsys.readouterr()
    sweep(fixed, {}, trials=2, retry_failed=True)
    after = fl.Run("run").to_dict()["trials"][1]
    assert (after["params"], "user_attrs" in after) == (before | {"x": 5}, False)
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "no longer" in line]
    assert "Trial 1 had x=0" in warning


def test_the_command_retries_a_tables_failed_trial(project, command, monkeypatch, outcome):
    forward = "assert self.width > 4 or len(x) <= 10 or 'BROKEN' not in os.environ"
    model, train = {"params": {"width": {"choice": [4, 8]}}}, {"optimizer": "Adam"}
    file = project.experiment(forward=forward, model=model, train=train, search={"sampler": "grid"})
    command("tune", file, "--out", "whole")
    monkeypatch.setenv("BROKEN", "1")
    assert "1 complete, 1 failed" in command("tune", file, "--out", "run").stdout
    monkeypatch.delenv("BROKEN")
    command("tune", "run", "--retry-failed")
    assert outcome("run") == outcome("whole")
