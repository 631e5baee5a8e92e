"""Beginning, resuming and reading a sweep of a function."""

import functools
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

import feedline as fl
from feedline.errors import ArgumentError, ExperimentError, RunError, SharingError

SPACE = {"x": {"uniform": [0, 1]}}
SOURCE = """
import numpy as np

class Rows:
    def __init__(self, path):
        self.values = np.loadtxt(path)

def load():
    open("loads", "a").write(".")
    return {"rows": Rows("rows.txt")}

def train(trial, rows):
    import helper
    for step in range(trial.step, 3):
        rows.values += 1
        trial.report(loss=helper.SCALE * trial.params["x"] / (step + 1), total=rows.values.sum())
"""
FILE = """
function: train.py:train
setup: train.py:load
params: {x: {uniform: [0, 1]}}
search: {metric: loss, mode: min, steps: 3, trials: 5, pruner: none}
"""


def closure(data, offset=0):
    return lambda trial: data.sum() * trial.params["x"] + offset


@pytest.mark.parametrize(
    ("function", "space", "named"),
    [
        (closure(np.ones(3)), {"x": {"uniform": [0, 2]}}, r"params\.x: .*, now"),
        (closure(np.zeros(3)), SPACE, "data"),
        (closure(np.ones(3), 1), SPACE, "offset"),
        (lambda trial: 0, SPACE, "(?s:.*)the code of <lambda>"),
    ],
)
def test_a_change_is_refused_by_name(sweep, function, space, named):
    before = sweep(closure(np.ones(3)), SPACE).to_dict()
    with pytest.raises(RunError, match=f"What changed:\n  {named}"):
        sweep(function, space, trials=2)
    assert fl.Run("run").to_dict() == before
    assert len(sweep(closure(np.ones(3)), SPACE, trials=2).trials) == 2


def test_accepted_changes_are_recorded_but_another_metric_is_never_accepted(sweep, command):
    sweep(closure(np.ones(3)), SPACE)
    sweep(closure(np.zeros(3)), SPACE, trials=2, accept_changes=True)
    [accepted] = json.loads(Path("run/run.json").read_text())["accepted"]
    assert (accepted["finished"], accepted["changes"]) == (1, ["data"])
    command("report", "run")
    assert "despite changes to data" in Path("run/report.html").read_text()
    with pytest.raises(RunError, match=r"search\.metric"):
        sweep(closure(np.zeros(3)), SPACE, metric=["loss", "size"], accept_changes=True)


def generator(trial):
    yield


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"function": 0.5}, ArgumentError, "without calling it"),
        ({"function": lambda trial, data: 0}, ArgumentError, "'data'.*with_parameters"),
        ({"function": generator}, ArgumentError, "is a generator"),
        ({"function": closure(threading.Lock())}, SharingError, "variable data.*fl.lazy"),
        ({"pruner": "asha"}, ExperimentError, "Give steps, or its grace"),
        ({"mode": "minimize"}, ExperimentError, "'min'"),
        ({"space": {"x": {"loguniform": [0, 1]}}}, ExperimentError, "must be above 0"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_no_folder(sweep, arguments, error, message):
    with pytest.raises(error, match=message):
        sweep(**{"function": lambda trial: 0} | arguments)
    assert not Path("run").exists()


def test_a_function_without_a_file_replays_when_it_is_given_again(sweep, command):
    function = functools.partial(lambda trial, scale: scale * trial.params["x"], scale=2)
    run = sweep(function, SPACE, trials=2)
    assert fl.Run("run", function=function).replay(1) == run.to_dict()["trials"][1]
    assert "function=...)" in command("replay", "run", "--trial", 1, status=2).stderr
    assert "run.state" in command("predict", "run", "data.csv", "--out", "x.csv", status=2).stderr
    assert (
        "sweep of a function"
        in command("tune", "data.csv", "--label", "kind", "--out", "run", status=2).stderr
    )


@pytest.fixture
def written(project):
    Path("train.py").write_text(SOURCE)
    Path("helper.py").write_text("SCALE = 2\n")
    Path("rows.txt").write_text("1\n2\n")
    Path("sweep.yaml").write_text(FILE)


def test_the_commands_work_on_a_function_from_a_file(written, command):
    assert "takes a trial" in command("check", "sweep.yaml").stdout
    assert "Best by loss: trial" in command("tune", "sweep.yaml", "--out", "run").stdout
    assert Path("loads").read_text() == ".."
    shown = json.loads(command("show", "run", "--json").stdout)
    # No trial sees what another has done to the data.
    assert {trial["history"][0]["total"] for trial in shown["trials"]} == {5}
    assert command("show", "run").stdout.split()[:5] == ["trial", "state", "steps", "loss", "x"]
    header = command("show", "run", "--csv").stdout.splitlines()[0]
    assert header == "number,state,steps,best_step,x,loss,total,error"
    command("show", "run", "--study", "study.log")
    study = optuna.load_study(
        study_name="run", storage=JournalStorage(JournalFileBackend("study.log"))
    )
    assert study.best_params == shown["best"]["params"]

    Path("helper.py").write_text("SCALE = 3\n")
    refused = command("tune", "sweep.yaml", "--out", "run", status=2)
    assert "the code in helper.py" in refused.stderr
    for name in ("train.py", "helper.py"):
        Path(name).unlink()
    replayed = command("replay", "run", "--trial", 2, "--json")
    assert (json.loads(replayed.stdout), "Warning" in replayed.stderr) == (
        shown["trials"][2],
        False,
    )
    command("tune", "run", "--trials", 6)
    assert len(fl.Run("run").trials) == 6


def test_a_mistake_in_the_file_has_its_line(written, command):
    Path("sweep.yaml").write_text(FILE.replace("mode: min", "mod: min"))
    assert "line 5: search.mod: Unknown key" in command("tune", "sweep.yaml", status=2).stderr


@pytest.mark.parametrize("name", ["run-2", "run-3"])
def test_a_stored_run_opens_and_resumes(command, project, foreground, name):
    shutil.copytree(Path(__file__).with_name("samples"), project.folder, dirs_exist_ok=True)
    expected = json.loads(Path("expected.json").read_text())
    assert fl.Run(name).state("counters") == expected["state"]
    assert "Warning" not in command("tune", name).stderr
    assert foreground.history[0].checkpoints
    assert fl.Run(name).to_dict() == expected["resumed"]
