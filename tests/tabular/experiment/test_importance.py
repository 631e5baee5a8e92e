"""Which inputs matter, from the sweep to the report."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import feedline as fl
from feedline.sweeps.runs.folder import RunFolder
from feedline.tabular.experiment.results import TableResults
from feedline.tabular.training.permutation import _Sample

pytestmark = pytest.mark.usefixtures("foreground")

BY_NAME = """
import torch
from torch import nn


class Net(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, a, a_missing, b):
        assert len(a[a_missing].unique()) < 2, "a gap has come with a value"
        return super().forward(torch.stack([a, b], 1))
"""


def importance(run):
    return TableResults.read(RunFolder(Path(run))).study.importance


def falls(found):
    return {each.first: each.fall for each in found.inputs}


def test_each_label_gets_the_inputs_that_it_follows_from(project, command):
    frame = pl.read_csv("data.csv")
    frame.with_columns(price=100 * frame["a"]).write_csv("data.csv")
    data = {"labels": ["kind", "price"], "meta": ["id"]}
    sections = {"train": {"optimizer": {"lr": 0.05}}, "search": {"trials": 1, "folds": 2}}
    command("tune", project.experiment(data=data, **sections), "--out", "run")
    found = importance("run")
    assert (found["kind"].metric, found["price"].metric) == ("roc_auc", "r2")
    assert (found["kind"].rows, found["price"].score) == (255, pytest.approx(1, abs=0.2))
    kind, price = falls(found["kind"]), falls(found["price"])
    assert min(kind["a"], kind["b"]) > 0.1 > 0.02 > kind["colour"]
    # A perfect prediction from another row's value has twice the variance as its squared error.
    assert price == pytest.approx({"a": 2, "b": 0, "colour": 0}, abs=0.5)
    command("report", "run")
    page = Path("run/report.html").read_text()
    assert "The model predicts price almost from <b>a</b> alone" in page
    assert "The model predicts kind" not in page


def test_an_input_by_name_is_shuffled_with_its_mask(project):
    gaps = pl.when(pl.int_range(300) % 5 > 0).then("a")
    pl.read_csv("data.csv").with_columns(a=gaps).write_csv("data.csv")
    Path("own.py").write_text(BY_NAME)
    sections = {"model": {"class": "own.py:Net", "params": {}}, "train": {"optimizer": {"lr": 0.2}}}
    fl.tune(project.experiment(**sections), out="run", trials=1)
    found = falls(importance("run")["kind"])
    assert min(found["a"], found["b"]) > 0.05
    assert found["colour"] == 0


def test_a_model_that_refuses_shuffled_rows_keeps_its_run(project, command):
    pl.read_csv("data.csv").with_columns(b="a").write_csv("data.csv")
    forward = "assert x[:, 0].equal(x[:, 1]), 'a is not b'"
    command("tune", project.experiment(forward=forward), "--trials", 1, "--out", "run")
    assert "test_loss" in fl.Run("run").best["metrics"]
    command("report", "run")
    assert "failed on rows with a shuffled input" in Path("run/report.html").read_text()


@pytest.mark.slow
def test_a_leak_is_found_in_a_wide_table_with_a_rare_class_at_a_bounded_cost(project, monkeypatch):
    random, rare = np.random.default_rng(0), np.arange(3000) % 50 == 0
    frame = pl.DataFrame(random.normal(size=(3000, 400)).round(2))
    frame = frame.with_columns(column_277=rare + random.normal(0, 0.01, 3000), kind=rare)
    passes, predict = [], _Sample.predict

    def counted(sample, shuffled):
        passes.append(sample.truth["kind"])
        return predict(sample, shuffled)

    monkeypatch.setattr(_Sample, "predict", counted)
    experiment = project.experiment(data={"meta": []}, train={"optimizer": {"lr": 0.01}})
    fl.tune(experiment, data=frame, out="run", trials=1, quiet=True)
    first, second, *_ = importance("run")["kind"].inputs
    assert (first.first, first.count) == ("column_277", 1)
    assert first.fall > 3 * second.fall
    assert len(passes) <= 161
    assert (len(passes[0]), passes[0].sum()) == (256, 9)  # All nine of the 450 validation rows.
