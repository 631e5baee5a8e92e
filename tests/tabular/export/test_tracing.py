from pathlib import Path

import onnx
import polars as pl
import pytest

import feedline as fl
from feedline.errors import ModelError
from feedline.tabular.experiment.ensembling import EnsembleRecord
from feedline.tabular.experiment.results import TableResults

pytestmark = [pytest.mark.slow, pytest.mark.oldest]  # Each trace takes seconds.

MODELS = """
import torch
from torch import nn


class Careless(nn.Module):
    def __init__(self, in_features):
        super().__init__()
        self.first, self.second = nn.Linear(in_features, 4), nn.Linear(4, 4)
        self.tied, self.head = self.second, nn.Linear(4, 1)
        self.register_buffer("shift", torch.randn(in_features), persistent=False)

    def forward(self, x):
        x += self.shift
        hidden = self.tied(self.second(self.first(x.view(len(x), -1))).tanh())
        return {"price": self.head(hidden).squeeze()}


class Drawn(nn.Linear):
    def __init__(self, in_features, out_features, constant):
        super().__init__(in_features, out_features)
        drawn = 1 + 1e-4 * torch.randn(out_features)
        self.factor = drawn if constant == "tensor" else float(drawn[0])

    def forward(self, x):
        return super().forward(x) * self.factor


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(1, 4, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.attention(self.rnn(x[..., None])[0]).mean(1))
"""


@pytest.fixture
def table(project):
    Path("own.py").write_text(MODELS)
    return pl.read_csv("data.csv").select("a", "b", "colour", "kind", "price")


def functions(model):
    return len(onnx.load(model.path).functions)


def test_an_ensemble_is_weighted_and_each_architecture_traced_once(
    table, tuned, exported, monkeypatch
):
    chosen = EnsembleRecord({0: 0.4, 1: 0.1, 2: 0.3, 3: 0.2}, {}, {})
    monkeypatch.setattr(TableResults, "ensemble", chosen)
    run = tuned(
        table,
        ["kind", "price"],
        model={"params": {"width": {"choice": [4, 6]}, "dropout": {"choice": [0, 0.1]}}},
        search={"trials": 4, "sampler": "grid", "folds": 2, "repeats": 2},
    )
    model = exported(run)
    model.assert_agrees(table)
    nodes = onnx.load(model.path).graph.node
    assert sum(node.domain == "feedline" for node in nodes) == 16
    assert functions(model) == 2


@pytest.mark.parametrize("name", ["Careless", "Recurrent"])
def test_a_users_model_runs_at_any_number_of_rows(table, tuned, exported, name):
    run = tuned(table.drop("kind"), "price", model={"class": f"own.py:{name}"}, search={"folds": 2})
    model = exported(run)
    for rows in (1, 2, 300):
        model.assert_agrees(table.head(rows))
    assert functions(model) == 1
    assert b"own.py" not in model.path.read_bytes()


@pytest.mark.parametrize("constant", ["tensor", "number"])
def test_models_that_differ_beside_their_weights_share_no_trace(table, tuned, exported, constant):
    own = {"class": "own.py:Drawn", "params": {"constant": constant}}
    model = exported(tuned(table.drop("kind"), "price", model=own, search={"repeats": 2}))
    model.assert_agrees(table)
    assert functions(model) == 2


def test_the_loss_decides_what_an_output_means(table, tuned, exported):
    labels = {"kind": None, "price": {"type": "number", "standardize": False}}
    loss = {"kind": "BCEWithLogitsLoss", "price": "PoissonNLLLoss"}
    exported(tuned(table, labels, train={"loss": loss})).assert_agrees(table)


def test_folds_of_unequal_width_each_get_their_own_matrix(table, tuned, exported):
    table = table.with_columns(table["colour"].scatter([1, 2, 3], "rare").scatter(4, "rarer"))
    run = tuned(table.drop("kind"), "price", search={"folds": 2})
    assert len({encoders.schema.in_features for encoders in run.encoders}) == 2
    exported(run).assert_agrees(table)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("if x.sum() > 0: x = x * 2", r"model\.py:16: Net of trial 0 cannot be .*data-dependent"),
        ("x = torch.special.bessel_j0(x)", "^Net of trial 0 cannot be exported: .*bessel_j0"),
        ("x = x + torch.randn_like(x)", "draws random numbers in eval mode"),
    ],
)
def test_a_model_that_cannot_be_exported_is_explained(project, foreground, capfd, forward, reason):
    run = fl.tune(
        project.experiment(forward=forward, model={"allow": ["random_output", "batch_dependence"]}),
        trials=1,
        epochs=1,
        quiet=True,
    )
    capfd.readouterr()
    with pytest.raises(ModelError, match=reason) as caught:
        run.export("model.onnx")
    assert "\n" not in str(caught.value)
    assert capfd.readouterr() == ("", "")
    assert not list(Path().glob("*model.onnx*"))
