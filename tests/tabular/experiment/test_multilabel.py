import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from sklearn import metrics as sk

import feedline as fl
from feedline.errors import ArgumentError, ExperimentError, ModelError
from feedline.report.evidence import measure_of
from feedline.tabular.encoding.schema import Label
from feedline.tabular.training.metrics import mean_over_tasks, task_metrics

pytestmark = pytest.mark.usefixtures("foreground")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(360, 2))
Y = (X @ [[3, 0, 2], [0, 3, -2]] + RNG.logistic(size=(360, 3)) > 1).astype(float)
Y[RNG.random(Y.shape) < [0.3, 0.1, 0]] = np.nan
TASKS = ["tf_a", "tf_b", "tf_c"]
TABLE = pl.DataFrame(
    {
        "a": X[:, 0],
        "b": X[:, 1],
        **dict(zip(TASKS, Y.T, strict=True)),
        "state": np.where(Y[:, 2], "ill", "well"),
        "part": ["train", "train", "validation", "test"] * 90,
    }
)
TEST = TABLE.filter(part="test")
REFERENCES = {
    "roc_auc": sk.roc_auc_score,
    "pr_auc": sk.average_precision_score,
    "accuracy": lambda truth, scores: sk.accuracy_score(truth, scores > 0.5),
    "precision": lambda truth, scores: sk.precision_score(truth, scores > 0.5, zero_division=0),
    "recall": lambda truth, scores: sk.recall_score(truth, scores > 0.5),
    "f1": lambda truth, scores: sk.f1_score(truth, scores > 0.5),
    "mcc": lambda truth, scores: sk.matthews_corrcoef(truth, scores > 0.5),
}
MODEL = """
import torch
from torch import nn
from torch.nn import functional as F

class Net(nn.Linear):
    def __init__(self, in_features):
        super().__init__(in_features, {outputs})

    def forward(self, x):
        z = super().forward(x)
        return {returns}
"""
LOSS = """
    def loss(self, z, labels, mask):
        (y,), (known,) = labels.values(), mask.values()
        return {loss}
"""
MASKED = "(F.{}(z, y, reduction='none') * known).sum() / known.sum().clamp(min=1)"
WITH_LOGITS, PLAIN = "binary_cross_entropy_with_logits", "binary_cross_entropy"


@pytest.fixture
def tuned(project):
    def tuned(labels, returns="z", loss=None, out="run", outputs=None, train=(), ray=0, **search):
        outputs = outputs or (3 if labels == "tf_*" else 1)
        text = MODEL.format(outputs=outputs, returns=returns)
        Path("net.py").write_text(text + (LOSS.format(loss=loss) if loss else ""))
        TABLE.write_csv("table.csv")
        optimizer = {"name": "Adam", "lr": {"loguniform": [0.1, 0.2]}}
        experiment = {
            "data": {"path": "table.csv", "labels": labels, "inputs": ["a", "b"]},
            "model": {"class": "net.py:Net"},
            "train": {"epochs": 4, "batch_size": 36, "optimizer": optimizer, **dict(train)},
            "search": {"trials": 1, "sampler": "random", "pruner": "none", **search},
        }
        if ray:
            experiment["resources"] = {"workers": ray, "gpus": 0}
        return fl.tune(experiment, out=out, quiet=True, engine="ray" if ray else None)

    return tuned


def known_pairs(run):
    predicted = run.predict(TEST)
    for task in TASKS:
        known = TEST[task].is_not_nan()
        yield TEST[task].filter(known).to_numpy(), predicted[task].filter(known).to_numpy()


def test_metrics_are_those_of_scikit_learn_over_the_tasks_with_both_classes():
    truth, scores = RNG.integers(-1, 2, (80, 6)), RNG.random((80, 6)).round(1)
    truth[:, 3], truth[:, 4], truth[:, 5], scores[:, 2] = 0, 1, -1, scores[:, 2] / 4
    each = task_metrics(truth, scores)
    for name, reference in REFERENCES.items():
        expected = [
            reference(t[t >= 0], s[t >= 0]) for t, s in zip(truth.T[:3], scores.T, strict=False)
        ]
        assert [task[name] for task in each] == pytest.approx([*expected, None, None, None])
        assert mean_over_tasks(each)[name] == pytest.approx(np.mean(expected))
    assert set(mean_over_tasks(each[3:]).values()) == {None}


def test_a_resample_without_a_rare_task_has_the_mean_over_the_same_tasks():
    truth = np.array([[0, 0], [1, 0], [1, 1]])
    scores = np.array([[0.1, 0.9], [0.8, 0.8], [0.9, 0.1]])
    label = Label("y", "multilabel", "missing", classes=("common", "rare"))
    measure = measure_of(label, truth, scores, None)
    assert measure(np.array([0, 1, 1]))["roc_auc"] == measure(np.arange(3))["roc_auc"] == 0.5


@pytest.mark.parametrize(
    ("returns", "loss"),
    [
        ("z", None),
        ("z", MASKED.format(WITH_LOGITS)),
        ("z.sigmoid()", MASKED.format(PLAIN)),
        ("(z.sigmoid() + z.sigmoid()) / 2", MASKED.format(PLAIN)),
    ],
)
def test_a_run_scores_its_predictions_without_the_missing_values(tuned, returns, loss):
    run = tuned("tf_*", returns, loss, trials=2, ensemble=True)
    assert run.predict(TEST).columns == TASKS
    metrics, pairs = run.ensemble["metrics"], list(known_pairs(run))
    for name, reference in REFERENCES.items():
        expected = [reference(*pair) for pair in pairs]
        assert [run.tasks["tf_*"][task][name] for task in TASKS] == pytest.approx(expected)
        assert metrics[f"test_{name}"] == pytest.approx(np.mean(expected))
    assert metrics["test_loss"] == pytest.approx(sk.log_loss(*np.hstack(pairs)), rel=1e-4)
    assert metrics["test_loss"] < 0.45
    if not loss:
        assert run.baseline["test_loss"] == pytest.approx(0.67, abs=0.02)
    assert run.baseline["test_roc_auc"] == 0.5


@pytest.mark.parametrize(
    ("train", "search"), [({"batch_size": 12, "accumulate": 3}, {}), ({}, {"fuse": True})]
)
def test_accumulating_and_fusing_weigh_the_values_alike(tuned, train, search, recwarn):
    plain = tuned("tf_*", trials=2).trials.sort("number")
    other = tuned("tf_*", out="other", train=train, trials=2, **search).trials.sort("number")
    for name in ("train_loss", "val_loss"):
        np.testing.assert_allclose(other[name], plain[name], rtol=1e-4)
    assert not recwarn.list


@pytest.mark.slow
def test_two_workers_on_ray_weigh_the_values_as_one_does(tuned, ray_instance):
    plain = tuned("tf_*").best["metrics"]
    spread = tuned("tf_*", out="ray", ray=2)
    assert spread.best["metrics"] == pytest.approx(plain, rel=1e-4)


@pytest.mark.parametrize(
    ("returns", "loss"),
    [
        ("z", "BCELoss"),
        ("z.sigmoid()", "BCELoss"),
        ("z", "MultiLabelSoftMarginLoss"),
        ("z", "SoftMarginLoss"),
    ],
)
def test_torchs_other_forms_of_the_loss_give_the_same(tuned, returns, loss):
    metrics = (run := tuned("tf_*", returns, train={"loss": loss})).best["metrics"]
    assert metrics["test_loss"] < 0.45
    expected = sk.log_loss(*np.hstack(list(known_pairs(run))))
    assert metrics["test_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("returns", "loss", "train"),
    [
        ("z", None, {}),
        ("z.squeeze()", None, {"loss": "BCEWithLogitsLoss"}),
        ("z[:, 0]", None, {"loss": "NLLLoss"}),
        ("z.sigmoid()", None, {"loss": "BCELoss"}),
        ("z[:, 0]", f"F.{WITH_LOGITS}(z, y.float())", {}),
        ("z.sigmoid()", f"F.{PLAIN}(z[:, 0], y.float())", {}),
        ("1 / (1 + torch.exp(-z))", f"F.{PLAIN}(z[:, 0], y.float())", {}),
    ],
)
def test_one_logit_is_that_of_the_second_class(tuned, returns, loss, train, recwarn):
    run = tuned("state", returns, loss, train=train, trials=2, ensemble=True, fuse=True)
    predicted, is_well = run.predict(TEST), TEST["state"] == "well"
    np.testing.assert_allclose(predicted["state_ill"] + predicted["state_well"], 1, rtol=1e-6)
    loss = sk.log_loss(is_well, predicted["state_well"])
    assert run.ensemble["metrics"]["test_loss"] == pytest.approx(loss, rel=1e-4)
    assert loss < 0.45
    assert run.predict(TEST[:1])["state_ill"][0] == pytest.approx(predicted["state_ill"][0], 1e-4)
    assert not recwarn.list


def test_pos_weight_weighs_the_positive_class_of_one_logit(tuned):
    run = tuned("state", train={"loss": {"name": "BCEWithLogitsLoss", "pos_weight": 3}})
    assert run.to_dict()["positive"] == {"state": "ill"}
    logits = torch.tensor(run.predict(TEST)["state_ill"].to_numpy()).logit()
    is_ill = torch.tensor((TEST["state"] == "ill").to_numpy()).double()
    expected = torch.nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3))(logits, is_ill)
    assert run.best["metrics"]["test_loss"] == pytest.approx(float(expected), rel=1e-4)


def test_one_logit_stands_beside_the_outputs_of_other_labels(tuned):
    metrics = tuned(["tf_*", "state"], outputs=4, metric="val_tf_*_pr_auc").best["metrics"]
    assert min(metrics["test_tf_*_roc_auc"], metrics["test_state_roc_auc"]) > 0.85


@pytest.mark.parametrize(
    ("labels", "returns", "loss", "message"),
    [
        ("state", "z.sigmoid()", None, "result of a sigmoid"),
        ("tf_*", "z.sigmoid()", None, "result of a sigmoid"),
        ("tf_*", "z.softmax(1)", None, "result of a softmax"),
        ("state", "torch.stack([z.sigmoid(), z.sigmoid()]).mean(0)", None, "result of a sigmoid"),
        ("state", "F.logsigmoid(z)", None, "result of a logarithm"),
        ("state", "F.logsigmoid(z)", f"F.{PLAIN}(z[:, 0].exp(), y.float())", "is the logarithm"),
        ("state", "z[:, 0]", f"F.{WITH_LOGITS}(z, 1.0 - y)", "for the class 'ill'"),
        ("tf_*", "z", f"F.{WITH_LOGITS}(z, y)", "counts the missing values"),
        ("state", "z[:, 0]", "F.mse_loss(z, y.float())", "towards 0 for a no"),
        ("tf_*", "z", MASKED.format("mse_loss"), "towards 0 for a no"),
        ("tf_*", "z[:, :2]", None, "has 3 tasks and needs logits"),
    ],
)
def test_a_model_that_would_give_wrong_probabilities_is_refused(
    tuned, labels, returns, loss, message
):
    with pytest.raises(ModelError, match=message):
        tuned(labels, returns, loss)


def test_pos_weight_has_one_number_for_each_task(tuned):
    with pytest.raises(ExperimentError, match="one for each of 3 tasks"):
        tuned("tf_*", train={"loss": {"name": "BCEWithLogitsLoss", "pos_weight": [1, 2]}})


def test_a_threshold_is_refused(tuned):
    with pytest.raises(ExperimentError, match="takes no threshold"):
        tuned("tf_*", threshold=0.2)
    with pytest.raises(ArgumentError, match="takes no threshold"):
        tuned("tf_*").predict(TEST, threshold={"tf_*": 0.2})


@pytest.mark.slow
def test_the_commands_work_with_many_tasks_and_the_default_model(command):
    values = X @ RNG.normal(size=(2, 40)) + RNG.logistic(size=(360, 40)) / 3 > 0.5
    tasks = {f"tf_{task}": own.astype(int) for task, own in enumerate(values.T)}
    pl.DataFrame({"a": X[:, 0], "b": X[:, 1], **tasks, "tf_never": 0}).write_csv("table.csv")
    Path("first.yaml").write_text(
        "data: {path: table.csv, labels: {tf_*: multilabel}}\nsearch: {control: true}"
    )
    shown = command("tune", "first.yaml", "--trials", 2, "--epochs", 3, "--out", "run").output
    assert "weakest of 41 tasks" in shown
    assert "leave out 1 task" in shown
    assert len(shown.splitlines()) < 90
    values = json.loads(command("show", "run", "--json").stdout)
    assert (len(values["tasks"]["tf_*"]), values["final_fit"]) == (41, "complete")
    assert (
        values["control"]["metrics"]["val_roc_auc"] < 0.7 < values["best"]["metrics"]["val_roc_auc"]
    )
    assert len(values["best"]["metrics"]) < 20
    command("predict", "run", "table.csv", "--out", "predicted.csv")
    assert pl.read_csv("predicted.csv").columns == [*tasks, "tf_never"]
    command("tune", "table.csv", "--label", "tf_*", "--trials", 1, "--epochs", 1, "--out", "short")
    assert "95% interval" in command("compare", "run", "short").output
