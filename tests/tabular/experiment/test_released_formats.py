"""Run folders of every format, each with a best trial and with checkpoints.

The samples never change. A new format gets new ones beside them.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import feedline as fl
from feedline.tabular.experiment.request import Request
from feedline.tabular.experiment.workload import TableWorkload

SAMPLES = Path(__file__).with_name("samples")
EXPECTED = {
    name: expected
    for path in sorted(SAMPLES.glob("expected*.json"))
    for name, expected in json.loads(path.read_text()).items()
}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_stored_run_shows_predicts_reports_and_resumes(command, project, foreground, name):
    shutil.copytree(SAMPLES, project.folder, dirs_exist_ok=True)
    before = contents(name)
    run, expected = fl.Run(name), EXPECTED[name]
    assert run.to_dict() == expected["shown"] | {"positive": {"kind": "Yes"}}
    predicted = run.predict("data.csv")["kind_Yes"].head(5).to_list()
    assert predicted == pytest.approx(expected["predicted"], rel=1e-4)
    command("report", name, "--out", "report.html")
    command("replay", name, "--trial", 0)
    assert contents(name) == before

    assert "cannot be used" not in command("tune", name).stderr
    assert foreground.history[0].checkpoints
    losses = fl.Run(name).trials["val_loss"].to_list()
    assert losses == pytest.approx(expected["resumed"], rel=1e-4)
    assert json.loads(Path(name, "run.json").read_text())["format"] == 3


def test_an_earlier_run_takes_the_rows_that_a_new_one_refuses(project, foreground, monkeypatch):
    rng = np.random.default_rng(0)
    rows = {"img": rng.random((40, 2, 3)), "x": rng.random(40), "y": rng.random(40)}
    inputs = {"img": {"type": "vector", "shape": [3, 2]}, "x": "number"}
    experiment = {"data": {"labels": ["y"], "inputs": inputs}, "model": {"class": "mlp"}}
    options = {"data": rows, "out": "run", "epochs": 1, "quiet": True}
    with monkeypatch.context() as patch:
        patch.setattr(Request, "_data", lambda request: request.experiment.data.under(3))
        fl.tune(experiment, trials=1, **options)
    run = fl.tune(experiment, trials=2, **options)
    assert len(run.predict(rows | {"x": np.full(40, np.nan)})) == 40


def test_a_run_from_before_the_default_split_keeps_its_own(project, foreground, monkeypatch):
    x = np.random.default_rng(0).normal(size=100)
    frame = pl.DataFrame({"patient": np.arange(200) % 20, "x": [*x, *x], "y": np.arange(200) % 7})
    experiment = {"data": {"labels": ["y"]}, "model": {"class": "mlp"}, "train": {"epochs": 1}}
    begin = TableWorkload._begin

    def begin_as_before(*arguments):
        values = begin(*arguments)
        del values["summary"]["split"]
        return values

    with monkeypatch.context() as patch:
        patch.setattr(Request, "_data", lambda request: request.experiment.data.under(3))
        patch.setattr(TableWorkload, "_begin", begin_as_before)
        fl.tune(experiment, data=frame, out="run", trials=1, quiet=True)
    resumed = fl.tune(experiment, data=frame, out="run", trials=2, quiet=True)
    assert (len(resumed.trials), list(resumed.encoders[0].schema.inputs)) == (2, ["patient", "x"])
    new = fl.tune(experiment, data=frame, out="new", trials=1, quiet=True)
    assert list(new.encoders[0].schema.inputs) == ["x"]


@pytest.mark.slow
def test_a_stored_final_fit_predicts_and_is_trained_again_if_it_is_lost(
    command, project, foreground
):
    shutil.copytree(SAMPLES, project.folder, dirs_exist_ok=True)
    name, expected = "final-run-3", pytest.approx([0.3684225, 0.3435175, 0.3684225], rel=1e-4)
    assert fl.Run(name).predict("data.csv")["kind_Yes"].head(3).to_list() == expected
    command("report", name, "--out", "report.html")
    page = Path("report.html").read_text()
    assert "Which inputs matter" in page
    assert "trained once more on all rows" in page

    shutil.rmtree(Path(name, "final_fits"))
    assert "the final fit of trial 0 are damaged" in command("tune", name).stderr
    assert fl.Run(name).predict("data.csv")["kind_Yes"].head(3).to_list() == expected


def test_a_stored_run_with_choices_tasks_tags_and_a_sparse_input_resumes(project, foreground):
    shutil.copytree(SAMPLES, project.folder, dirs_exist_ok=True)
    predicted = fl.Run("choices-run-3").predict("cells.h5ad").row(0, named=True)
    assert predicted == pytest.approx({"tf_a": 0.5032117, "tf_b": 0.6000761}, rel=1e-4)
    losses = fl.tune("choices-run-3", trials=3).trials["val_loss"].to_list()
    assert losses == pytest.approx([0.6078457, 0.7717859, 0.7101139], rel=1e-4)
    assert not fl.Run("choices-run-3")._results.binary_labels  # Two tasks are no two classes.
