import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import spearmanr
from sklearn import metrics as sk

from feedline.tabular.training.metrics import (
    CATEGORY_METRICS,
    NUMBER_METRICS,
    category_metrics,
    metric_modes,
    number_metrics,
)
from feedline.tabular.training.scores import summarise

examples = settings(deadline=None, derandomize=True, max_examples=40)
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning")


@st.composite
def scored_rows(draw, classes):
    """Few rows and few distinct scores, so that ties and absent classes are common."""
    count = draw(classes)
    weights = st.lists(st.integers(1, 4), min_size=count, max_size=count)
    rows = draw(st.lists(st.tuples(st.integers(0, count - 1), weights), min_size=1, max_size=25))
    truth, scores = (np.array(column) for column in zip(*rows, strict=True))
    return truth, (scores / scores.sum(axis=1, keepdims=True)).astype(np.float32)


def matthews(truth, chosen):
    varied = len(set(truth)) > 1 and len(set(chosen)) > 1
    return sk.matthews_corrcoef(truth, chosen) if varied else None


@examples
@given(scored_rows(st.just(2)), st.integers(0, 1))
def test_binary_metrics_are_those_of_scikit_learn(rows, positive):
    truth, scores = rows
    true, chosen, score = truth == positive, scores.argmax(axis=1) == positive, scores[:, positive]
    precision, recall, f1, _ = sk.precision_recall_fscore_support(true, chosen, average="binary")
    assert category_metrics(truth, scores, positive) == pytest.approx(
        {
            "accuracy": sk.accuracy_score(true, chosen),
            "precision": precision if chosen.any() else None,
            "recall": recall if true.any() else None,
            "f1": f1 if (true | chosen).any() else None,
            "mcc": matthews(true, chosen),
            "roc_auc": sk.roc_auc_score(true, score) if len(set(true)) > 1 else None,
            "pr_auc": sk.average_precision_score(true, score) if true.any() else None,
        }
    )


@examples
@given(scored_rows(st.integers(3, 4)))
def test_macro_averages_are_those_of_scikit_learn(rows):
    truth, scores = rows
    chosen = scores.argmax(axis=1)
    each = [(truth == k, scores[:, k]) for k in set(truth)]
    precision, recall, f1, _ = sk.precision_recall_fscore_support(truth, chosen, average="macro")
    assert category_metrics(truth, scores, None) == pytest.approx(
        {
            "accuracy": sk.accuracy_score(truth, chosen),
            "precision": precision,
            "recall": recall,
            "f1": f1,
            "mcc": matthews(truth, chosen),
            "roc_auc": np.mean([sk.roc_auc_score(*pair) for pair in each]) if each[1:] else None,
            "pr_auc": np.mean([sk.average_precision_score(*pair) for pair in each]),
        }
    )


@examples
@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(-3, 3)), min_size=1, max_size=25))
def test_number_metrics_are_those_of_scikit_learn_and_scipy(rows):
    truth, predicted = np.array(rows).T / 10
    varied = len(set(truth)) > 1
    ranked = varied and len(set(predicted)) > 1
    assert number_metrics(truth, predicted) == pytest.approx(
        {
            "mae": sk.mean_absolute_error(truth, predicted),
            "rmse": sk.root_mean_squared_error(truth, predicted),
            "r2": sk.r2_score(truth, predicted) if varied else None,
            "spearman": spearmanr(truth, predicted).statistic if ranked else None,
        }
    )


def test_equal_values_have_no_r2_although_their_mean_is_rounded():
    assert number_metrics(np.full(3, 0.1), np.arange(3.0))["r2"] is None


def test_nothing_is_defined_without_rows():
    assert category_metrics(np.zeros(0, int), np.zeros((0, 2)), 1) == dict.fromkeys(
        CATEGORY_METRICS
    )
    assert number_metrics(np.zeros(0), np.zeros(0)) == dict.fromkeys(NUMBER_METRICS)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nothing_is_defined_for_a_model_that_diverged(bad):
    scores = np.array([[0.5, 0.5], [bad, 0.5]])
    assert set(category_metrics(np.arange(2), scores, 1).values()) == {None}
    assert set(number_metrics(np.arange(2.0), scores[:, 0]).values()) == {None}


def test_counts_do_not_overflow_on_many_rows():
    truth = np.arange(200_000, dtype=np.int32) % 2
    scores = np.eye(2, dtype=np.float32)[truth]
    assert category_metrics(truth, scores, 1) == dict.fromkeys(CATEGORY_METRICS, 1.0)


def test_results_are_plain_floats_in_the_documented_order():
    values = np.arange(3, dtype=np.float32)
    result = category_metrics(np.arange(3), np.eye(3, dtype=np.float32), None)
    result |= number_metrics(values, values)
    assert tuple(json.loads(json.dumps(result))) == (*CATEGORY_METRICS, *NUMBER_METRICS)
    assert {type(value) for value in result.values()} == {float}


def test_only_errors_are_minimised_whatever_the_label_is_called():
    names = ("loss", *CATEGORY_METRICS, *NUMBER_METRICS)
    several = metric_modes(["price", "loss", "r2"])
    for prefix, modes in [
        ("val_", metric_modes(["mae"])),
        ("val_price_", several),
        ("val_loss_", several),
        ("val_r2_", several),
    ]:
        assert [name for name in names if modes[prefix + name] == "min"] == ["loss", "mae", "rmse"]


def test_a_fold_that_never_predicts_the_class_lowers_the_mean():
    def fold(truth, chosen):
        metrics = category_metrics(np.array(truth), np.eye(2)[chosen], 1)
        return {f"val_{name}": value for name, value in metrics.items()}

    right, silent, unscorable = fold([0, 1], [0, 1]), fold([0, 1], [0, 0]), fold([0, 0], [0, 0])
    means, _ = summarise([right, silent, unscorable])
    assert means["val_precision"] == means["val_mcc"] == means["val_recall"] == 0.5
    assert summarise([silent, silent])[0]["val_mcc"] is None
