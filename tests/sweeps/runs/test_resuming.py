"""The check of the user's code on a resume, which tables and functions share."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import feedline as fl
from feedline.common.identity import CODE
from feedline.common.released_identity import function_parts
from feedline.errors import ModelError, RunError
from feedline.sweeps.runs.upgrade import class_digest

pytestmark = pytest.mark.usefixtures("foreground")

CONFIG = {"scale": 1.0}
ONE_EPOCH = {"epochs": 1}


class Net(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) * CONFIG["scale"]


Net.__module__ = "__main__"  # A run folder cannot hold a class of a script.


def train(trial):
    return trial.params["x"] * CONFIG["scale"]


@pytest.fixture(params=["table", "function"])
def sweep(request, project):
    """Runs a sweep in the folder `run`, of code from Python that reads `CONFIG`."""

    def table(**options):
        experiment = project.experiment(model={"params": {}}, train=ONE_EPOCH)
        return fl.tune(experiment, model=Net, out="run", **options)

    def function(**options):
        space = {"x": {"uniform": [0, 1]}}
        return fl.sweep(train, space, metric="loss", mode="min", out="run", **options)

    return {"table": table, "function": function}[request.param]


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


def contents():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


def manifest():
    values = json.loads(Path("run/run.json").read_text())
    return {key: value for key, value in values.items() if key != "crc32"}


def store(values):
    Path("run/run.json").write_text(json.dumps(values))


def store_in_format_2(scale=1.0, function=train):
    """Rewrite the manifest as it would be if the run had begun in format 2, with this scale."""
    values = manifest() | {"format": 2}
    del values["identity"], values["folders"], values["first_format"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(CONFIG, "scale", scale)
        if values["workload"] == "function":
            values["digests"] = function_parts(**{"the function": function})
        else:
            del values["accepted"]
            values["class_digest"] = class_digest(Net if scale == 1 else torch.nn.Linear)
    store(values)


def test_a_changed_global_is_refused_until_it_is_accepted(sweep, command, monkeypatch):
    sweep(trials=1)
    before = contents()
    monkeypatch.setitem(CONFIG, "scale", 100.0)
    with pytest.raises(RunError, match=r"(?s)What changed:\n  CONFIG\S+\n.*accept_changes"):
        sweep(trials=2)
    assert contents() == before

    sweep(trials=2, accept_changes=True)
    assert len(sweep(trials=3).trials) == 3
    [accepted] = manifest()["accepted"]
    assert (accepted["finished"], accepted["changes"]) == (1, ["CONFIG['scale']"])
    command("report", "run")
    assert "despite changes to CONFIG" in Path("run/report.html").read_text()


def test_a_run_of_format_2_is_checked_by_its_old_digest_and_then_gets_the_identity(sweep):
    sweep(trials=1)
    current = manifest()
    store_in_format_2()
    sweep(trials=1)
    assert manifest() | {"first_format": None} == current | {"first_format": None}

    store_in_format_2(scale=2.0)
    before = contents()
    with pytest.raises(RunError, match=r"What changed:\n  (CONFIG|the code of the model class)\n"):
        sweep(trials=2)
    assert contents() == before


def dimensions(trial):
    columns = {"img": np.arange(240.0).reshape(20, 3, 4), "y": [0, 1] * 10}
    return len(fl.encode(columns, "y").schema["img"].shape)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_encode_in_a_trial_keeps_the_rules_that_the_run_began_with(project):
    def sweep(trials):
        space = {"x": {"uniform": [0, 1]}}
        return fl.sweep(dimensions, space, metric="n", mode="min", out="run", trials=trials)

    sweep(1)
    store_in_format_2(function=dimensions)
    sweep(2)
    assert manifest()["format"] == 3
    run = sweep(3)
    assert run.trials["n"].to_list() == [2, 1, 1]
    assert run.replay(2)["metrics"]["n"] == 1
    assert dimensions(None) == 2


VISITS = {"patient": np.arange(200) // 8, "x": np.arange(200.0) ** 0.5, "y": np.arange(200.0) % 7}


def inputs_of_visits(trial):
    return len(fl.encode(VISITS, "y").schema.inputs)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_encode_in_a_trial_keeps_the_split_that_the_run_began_with(project):
    def sweep(trials):
        return fl.sweep(inputs_of_visits, {}, metric="n", mode="min", out="run", trials=trials)

    sweep(1)
    store_in_format_2(function=inputs_of_visits)
    sweep(2)
    run = sweep(3)
    assert run.trials["n"].to_list() == [1, 2, 2]
    assert run.replay(2)["metrics"]["n"] == 2
    assert inputs_of_visits(None) == 1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_rows_that_a_script_now_splits_in_another_way_are_refused_with_that_cause(project):
    def counting(split):
        rows = fl.encode(VISITS, "y", split=split).train
        return lambda trial: len(rows)

    def sweep(function):
        return fl.sweep(function, {}, metric="n", mode="min", out="run", trials=1)

    sweep(function := counting("random"))
    store_in_format_2(function=function)
    with pytest.raises(RunError, match=r"(?s)What changed:\n  rows\n.*its default split"):
        sweep(counting(None))


def store_other_bytecode():
    identity = manifest()["identity"]
    other = {name: "0" for name in identity if name.startswith(CODE)}
    store(manifest() | {"identity": identity | other})
    return list(other)


def test_code_from_python_is_compared_by_its_bytecode(sweep):
    sweep(trials=1)
    with pytest.raises(RunError, match=f"What changed:\n  {store_other_bytecode()[0]}"):
        sweep(trials=2)


def test_code_in_files_resumes_with_the_bytecode_of_another_python(project):
    experiment = project.experiment(forward="pass", train=ONE_EPOCH)
    fl.tune(experiment, out="run", trials=1)
    assert store_other_bytecode()
    assert len(fl.tune(experiment, out="run", trials=2).trials) == 2


SETTING = "import os\nSCALE = float(os.environ['SCALE'])\n"


@pytest.mark.parametrize("user", ["the model", "an augmentation"])
def test_a_value_that_a_file_reads_when_it_is_imported_may_not_change(project, monkeypatch, user):
    if user == "the model":
        experiment = project.experiment(forward="x = x * SCALE", train=ONE_EPOCH)
        Path("model.py").write_text(SETTING + Path("model.py").read_text())
    else:
        experiment = project.experiment(
            train=ONE_EPOCH | {"augment": {"a": [{"name": "scale.py:scale"}]}}
        )
        Path("scale.py").write_text(f"{SETTING}def scale(x, rng): return x * SCALE")
    monkeypatch.setenv("SCALE", "1")
    fl.tune(experiment, out="run", trials=1)
    # This process imports the files of each copy anew, as a new worker would.
    for copy in ("same", "changed", "unset"):
        shutil.copytree("run", copy)
    assert len(fl.tune("same", trials=2).trials) == 2
    monkeypatch.setenv("SCALE", "2")
    with pytest.raises(RunError, match="What changed:\n  SCALE"):
        fl.tune("changed", trials=2)
    assert len(fl.tune("changed", trials=2, accept_changes=True).trials) == 2
    monkeypatch.delenv("SCALE")
    with pytest.raises(ModelError, match="importing the file failed with KeyError"):
        fl.tune("unset", trials=2)


def test_an_edit_of_a_tables_model_is_never_accepted(project):
    experiment = project.experiment(forward="pass", train=ONE_EPOCH)
    fl.tune(experiment, out="run", trials=1)
    before = contents()
    project.experiment(forward="x = -x", train=ONE_EPOCH)
    with pytest.raises(RunError, match=r"(?s)the code in model\.py\n.*no edit is accepted"):
        fl.tune(experiment, out="run", trials=2, accept_changes=True)
    assert contents() == before


def test_an_edit_of_a_class_from_python_is_never_accepted(project, monkeypatch):
    experiment = project.experiment(model={"params": {}}, train=ONE_EPOCH)
    fl.tune(experiment, model=Net, out="run", trials=1)
    monkeypatch.setattr(Net, "forward", lambda self, x: -torch.nn.Linear.forward(self, x))
    with pytest.raises(RunError, match="no edit is accepted"):
        fl.tune(experiment, model=Net, out="run", trials=2, accept_changes=True)


def test_a_function_of_format_2_is_told_how_to_get_its_flat_arrays(project):
    frame = {"image": np.arange(120.0).reshape(20, 2, 3), "y": np.arange(20.0)}
    flat = {"image": {"type": "vector", "shape": [6]}}

    def function_of(inputs):
        rows = fl.encode(frame, "y", inputs=inputs).train
        return lambda trial: len(rows[0]["image"])

    def sweep(function, trials):
        return fl.sweep(function, {}, metric="size", mode="min", out="run", trials=trials)

    sweep(function := function_of(flat), trials=1)
    store(manifest() | {"format": 2, "digests": function_parts(**{"the function": function})})
    with pytest.raises(
        RunError, match=r"(?s)What changed:\n  rows\n.*state each flat shape.*accept_changes=True"
    ):
        sweep(function_of(None), trials=2)
    assert sweep(function_of(flat), trials=2).trials["size"].to_list() == [6, 6]


def test_other_rows_are_never_accepted_for_a_table(project):
    experiment = project.experiment(forward="pass", train=ONE_EPOCH)
    fl.tune(experiment, out="run", trials=1)
    before = contents()
    Path("data.csv").write_text(Path("data.csv").read_text().replace("red", "green", 1))
    with pytest.raises(RunError, match="What changed:\n  the data"):
        fl.tune(experiment, out="run", trials=2, accept_changes=True)
    assert contents() == before


@pytest.mark.parametrize(
    "change", [pl.col("a") * 2, pl.col("colour") + "ish"], ids=["another unit", "other names"]
)
def test_a_table_that_encodes_alike_resumes_only_if_it_means_the_same(project, foreground, change):
    experiment = project.experiment(
        data={"inputs": {"a": "rank", "colour": None}}, train={"epochs": 1}
    )
    cells = pl.read_csv("data.csv", schema_overrides={"id": pl.String})
    fl.tune(experiment, out="run", trials=1)
    cells.with_columns(change).write_csv("data.csv")
    with pytest.raises(RunError, match="other names, or its numbers other units"):
        fl.tune(experiment, out="run", trials=2)
    cells.write_csv("data.csv", separator=";")
    assert len(fl.tune(experiment, out="run", trials=2).trials) == 2
