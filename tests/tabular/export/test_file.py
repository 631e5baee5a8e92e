import json
import subprocess
import sys
from pathlib import Path

import onnxruntime
import polars as pl
import pytest

import feedline as fl

ALONE = """
import json, sys
sys.modules.update(dict.fromkeys(["feedline", "torch", "polars", "onnx"]))
import numpy as np, onnxruntime

session = onnxruntime.InferenceSession("model.onnx")
columns = {"a": [1.3, np.nan], "b": [0.8, -2.0], "colour": ["red", ""]}
answers = session.run(None, {name: np.array(values) for name, values in columns.items()})
print(json.dumps({port.name: a.tolist() for port, a in zip(session.get_outputs(), answers)}))
"""
PROBABILITIES = """
from torch import nn

class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x).softmax(1)

    def loss(self, output, labels, mask):
        return nn.functional.nll_loss(output.log(), labels["kind"])
"""


@pytest.mark.slow
def test_the_file_runs_with_neither_feedline_nor_torch(command, project):
    columns = ("--label", "kind", "--meta", "id", "--meta", "price")
    command("tune", "data.csv", *columns, "--trials", 2, "--epochs", 2, "--out", "run")
    assert fl.Run("run").ensemble
    assert len(fl.Run("run").encoders) > 1
    assert command("export", "run", "--out", "model.onnx").stdout.splitlines() == [
        "Wrote model.onnx",
        "Inputs:",
        "  a, b: float64 [rows]. The number, or NaN if it is missing.",
        '  colour: str [rows]. The category as text, or "" if it is missing.',
        "Outputs:",
        "  kind, kind_no, kind_Yes",
        "The positive class of 'kind' is 'Yes'.",
    ]
    found = json.loads(subprocess.check_output([sys.executable, "-c", ALONE]))
    rows = {"a": [1.3, None], "b": [0.8, -2.0], "colour": ["red", None]}
    expected = fl.Run("run").predict(pl.DataFrame(rows))
    assert found["kind"] == expected["kind"].to_list()
    assert found["kind_no"] == pytest.approx(expected["kind_no"].to_list(), abs=1e-6)


@pytest.mark.slow
def test_the_metadata_describes_inputs_and_outputs_of_any_name(project, tuned, exported):
    names = {"a": "kind_no", "b": "größe [cm]/2", "colour": "v0", "id": "kind_Yes"}
    table = pl.read_csv("data.csv").drop("price").rename(names)
    model = exported(tuned(table, "kind", meta=["kind_Yes"]))
    metadata = json.loads(model.session.get_modelmeta().custom_metadata_map["feedline"])
    assert metadata["format"] == 1
    assert metadata["inputs"][1] == {
        "name": "größe [cm]/2",
        "column": "größe [cm]/2",
        "dtype": "float64",
        "shape": [],
        "description": "The number, or NaN if it is missing.",
        "raw": True,
    }
    assert [port["name"] for port in metadata["inputs"]] == ["kind_no", "größe [cm]/2", "v0"]
    assert {port["name"]: port["description"] for port in metadata["outputs"]} == {
        "kind": "The likeliest class.",
        "kind_Yes_": "The probability of the class Yes.",
        "kind_no_": "The probability of the class no.",
    }
    expected = model.run.predict(table)["kind_Yes_"].to_list()
    assert model.predict(table)["kind_Yes_"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("positive", ["Yes", "no"])
def test_the_file_decides_by_the_runs_threshold_or_a_given_one(command, tuned, exported, positive):
    table = pl.read_csv("data.csv").drop("id", "price")
    labels = {"kind": {"type": "category", "positive": positive}}
    model = exported(tuned(table, labels, search={"metric": "val_f1"}))
    model.assert_agrees(table)
    metadata = json.loads(model.session.get_modelmeta().custom_metadata_map["feedline"])
    assert metadata["positive"] == {"kind": positive}
    assert metadata["thresholds"] == {"kind": model.run.best["metrics"]["val_threshold"]}

    shares = model.run.predict(table)[f"kind_{positive}"]
    threshold = shares.top_k(6).tail(2).mean()
    command("export", "run", "--out", model.path, "--threshold", threshold)
    model.session = onnxruntime.InferenceSession(model.path)
    said = pl.Series(model.predict(table)["kind"])
    assert (said == positive).to_list() == (shares >= threshold).to_list()


@pytest.mark.slow
def test_a_model_that_ends_in_softmax_gets_no_second_one(project, tuned, exported):
    Path("net.py").write_text(PROBABILITIES)
    table = pl.read_csv("data.csv").drop("id", "price")
    model = exported(tuned(table, "kind", model={"class": "net.py:Net"}))
    own = model.run.model(model.run.inputs(table))[:, 1].tolist()
    assert model.predict(table)["kind_Yes"] == pytest.approx(own, abs=1e-6)


@pytest.mark.slow
def test_out_is_like_that_of_the_other_commands(command, project):
    command("tune", project.experiment(), "--trials", 1, "--out", "run")
    assert "own files" in command("export", "run", "--out", "run/run.json", status=2).stderr
    assert "is a folder" in command("export", "run", "--out", "run", status=2).stderr
    with pytest.raises(fl.FeedlineError, match="own files"):
        fl.Run("run").export("run/journal.jsonl")

    Path("private.onnx").touch(0o600)
    Path("link.onnx").symlink_to("private.onnx")
    command("export", "run", "--out", "link.onnx")
    assert Path("link.onnx").is_symlink()
    assert Path("private.onnx").stat().st_mode & 0o777 == 0o600
    fl.Run("run").export("new/folder/model.onnx")
    assert Path("new/folder/model.onnx").read_bytes() == Path("private.onnx").read_bytes()


@pytest.mark.slow
def test_an_unfinished_sweep_is_exported_with_a_warning(project, tune_here, exported, capsys):
    with pytest.raises(SystemExit):
        tune_here(project.experiment(search={"ensemble": True}), "run", reports=8)
    model = exported(fl.Run("run"))
    assert "predicts alone" in capsys.readouterr().err
    model.assert_agrees(pl.read_csv("data.csv"))


def test_the_extra_is_named_where_it_is_missing(command, project, monkeypatch):
    command("tune", project.experiment(), "--trials", 1, "--out", "run")
    for name in [name for name in sys.modules if name.startswith("feedline.tabular.export")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    message = command("export", "run", "--out", "model.onnx", status=2).stderr
    assert "pip install 'feedline[onnx]'" in message


def test_telemetry_is_off_before_onnxruntime_is_imported(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    code = (
        "import os, sys, feedline.tabular.export; "
        "print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1 False\n"


@pytest.mark.slow
def test_merged_spellings_are_one_class_everywhere(tuned, exported):
    table = pl.read_csv("data.csv").drop("id", "price")
    loud = table.with_columns(pl.col("colour").str.to_uppercase())
    model = exported(tuned(pl.concat([table.head(-20), loud.tail(20)]), "kind"))
    model.assert_agrees(loud)
    for rows in (5, len(table)):
        assert model.run.predict(loud.head(rows)).equals(model.run.predict(table.head(rows)))
