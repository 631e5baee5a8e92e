from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import feedline as fl
from feedline.errors import ArgumentError, DataError
from feedline.sweeps.runs.folder import RunFolder
from feedline.sweeps.runs.study import entry_for
from feedline.tabular.encoding.encoders.direct import DirectEncoder
from feedline.tabular.experiment.results import TableResults

pytestmark = pytest.mark.usefixtures("foreground")

MODELS = """
import torch
from torch import nn


class Stackable(nn.Module):
    stackable = True
    shapes = []

    def __init__(self, in_features, out_features, width):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(in_features, out_features) / width)
        self.register_buffer("shift", torch.randn(1, in_features))

    def forward(self, x):
        self.shapes.append(tuple(x.shape))
        x += self.shift
        return x @ self.weight


class Derived(Stackable):
    def forward(self, x):
        assert x.ndim == 2
        return super().forward(x)


class ByName(nn.Module):
    def __init__(self, out_features, width):
        super().__init__()
        self.colour, self.head = nn.Embedding(4, width), nn.Linear(width, out_features)

    def forward(self, a, colour):
        return self.head(self.colour(colour) * a[:, None])
"""


@pytest.fixture
def tuned(project):
    def tuned(model=None, **search):
        Path("own.py").write_text(MODELS)
        experiment = project.experiment(
            data={"labels": ["kind", "price"], "meta": ["id"]},
            model={"class": f"own.py:{model}"} if model else {},
            train={"epochs": 1},
            search={"ensemble": True, "folds": 2, **search},
        )
        return fl.tune(experiment, out="run", quiet=True)

    return tuned


def rows():
    return pl.read_csv("data.csv", schema_overrides={"id": pl.String})


@pytest.mark.parametrize("model", [None, "Stackable", "Derived", "ByName"])
def test_a_few_records_get_what_a_file_of_them_gets(tuned, model, monkeypatch):
    run, few = tuned(model, repeats=2), rows().head(3)
    few.write_csv("few.csv")
    found = run.predict(few.to_dicts())
    assert found.equals(run.predict("few.csv"))
    assert found.equals(run.predict(few.to_pandas()))
    among_many = run.predict(rows()).head(3)
    assert found.schema == among_many.schema
    for name in ("kind_Yes", "price"):
        assert found[name].to_numpy() == pytest.approx(among_many[name].to_numpy(), rel=1e-5)
    monkeypatch.setattr(DirectEncoder, "encode", lambda self, frame: None)
    assert found.equals(run.predict(few.to_dicts()))


def test_a_record_needs_no_stage_and_one_call_for_all_stackable_models(tuned, monkeypatch):
    run = tuned("Stackable")
    monkeypatch.delattr("feedline.tabular.encoding.predictions.stage_new_rows")
    run.model.shapes.clear()
    run.predict([{"id": "x", "a": 1, "b": "0.5", "colour": "red"}])
    assert run.model.shapes == [(2 * len(run.ensemble["members"]), 1, 6)]


@pytest.mark.slow
def test_the_default_models_of_all_trials_and_unlike_folds_run_in_stacks(project):
    rare = pl.when(pl.int_range(pl.len()) < 6).then("id").otherwise("colour")
    rows().with_columns(colour=rare).write_csv("data.csv")
    data = {"path": "data.csv", "labels": ["kind", "price"], "inputs": ["a", "b", "colour"]}
    run = fl.tune({"data": data}, trials=5, epochs=1, out="run", quiet=True)
    study = TableResults.read(RunFolder(run.path)).study
    members = [{"trial": number, "weight": (number + 1) / 15} for number in (0, 2, 4, 1, 3)]
    study.log([entry_for(study.best, "ensemble", members=members, metrics={}, spread={})])
    run = fl.Run("run")
    assert len({encoders.schema.in_features for encoders in run.encoders}) > 1
    few, many = run.predict(rows().head(8).to_dicts()), run.predict(rows()).head(8)
    for name in ("kind_Yes", "price"):
        assert few[name].to_numpy() == pytest.approx(many[name].to_numpy(), rel=1e-5)


def test_a_record_gets_the_warnings_and_errors_of_a_frame(tuned, capsys):
    run = tuned(trials=1)
    capsys.readouterr()
    run.predict([{"a": 1e9, "b": None, "colour": "blue"}])
    warnings = capsys.readouterr().err
    assert "meta column" not in warnings
    assert "'colour' has 1 row(s) with a category that is unseen" in warnings
    assert "were bounded: 1 in 'a'" in warnings
    with pytest.raises(DataError, match="row 1, column 'b': 'much' is not a number"):
        run.predict([{"a": 1, "b": "much", "colour": "red"}])
    with pytest.raises(DataError, match="has no column 'colour'"):
        run.predict([{"a": 1, "b": 2, "color": "red"}])


def test_an_input_that_was_never_missing_may_not_be_wholly_empty(tuned, capsys, command, tmp_path):
    run, few = tuned(trials=1), rows().with_columns(a=None, colour=None).head(20)
    for empty in (few, pl.concat([few] * 5)):
        with pytest.raises(DataError, match=r"has a value in 'a', 'colour'.*--allow-empty 'a'"):
            run.predict(empty)
    capsys.readouterr()
    assert len(run.predict(few, allow_empty=["a", "colour"])) == 20
    assert len(run.predict(few.head(1))) == 1
    assert capsys.readouterr().err == ""
    run.predict(few.head(3), allow_empty="colour")
    assert "Of the 3 rows, 3 lack 'a'." in capsys.readouterr().err
    with pytest.raises(ArgumentError, match="Did you mean 'colour'"):
        run.predict(few, allow_empty="color")
    few.write_csv(tmp_path / "new.csv")
    arguments = "predict", run.path, tmp_path / "new.csv", "--out", tmp_path / "out.csv"
    command(*arguments, "--allow-empty", "a", status=2)
    command(*arguments, "--allow-empty", "a", "--allow-empty", "colour")


@pytest.mark.parametrize("model", [None, "ByName"])
def test_each_folds_model_takes_its_inputs(tuned, model):
    run = tuned(model, ensemble=False)
    many = pl.concat([rows()] * 8).with_columns(price=pl.lit("not yet known"))
    chances = []
    for fold, network in enumerate(run.models):
        inputs = run.inputs(many, fold=fold)
        with torch.no_grad():
            output = network(**inputs) if model else network(inputs)
        chances.append(output[:, :2].softmax(1)[:, 1].numpy())
    assert np.mean(chances, 0) == pytest.approx(run.predict(many)["kind_Yes"].to_numpy(), rel=1e-5)
    with pytest.raises(ArgumentError, match="fold is 2, but the run has 2 folds"):
        run.inputs(many, fold=2)


def test_a_category_may_not_be_wholly_unseen(tuned):
    run, renamed = tuned(trials=1), rows().with_columns(pl.col("colour").str.to_uppercase())
    for new in (renamed.head(20), renamed):
        with pytest.raises(DataError, match=r"a class of 'colour' that.*--allow-empty 'colour'"):
            run.predict(new)
        assert len(run.predict(new, allow_empty="colour")) == len(new)
        assert len(run.predict(pl.concat([new, rows().head(5)]))) == len(new) + 5
