import numpy as np
import pytest
from sklearn import metrics

from feedline.report.evidence import evidence_of
from feedline.report.prediction_plots import operating_points, prediction_plots


def counts_in(figure):
    rows = figure.data[0]["text"]
    return np.array([[int(cell.replace(",", "") or 0) for cell in row] for row in rows])


@pytest.mark.parametrize(("rows", "digits"), [(30, 9), (300, 1), (1_000_000, 9)])
def test_the_curves_enclose_the_areas_that_scikit_learn_finds(rows, digits):
    rng = np.random.default_rng(0)
    is_positive = rng.random(rows) < 0.2
    scores = (rng.normal(size=rows) + is_positive).round(digits)
    false_rate, recall, precision = operating_points(scores, is_positive)
    assert len(recall) <= 240
    assert np.trapezoid([0, *recall], [0, *false_rate]) == pytest.approx(
        metrics.roc_auc_score(is_positive, scores), abs=1e-3
    )
    assert np.diff(recall, prepend=0) @ precision == pytest.approx(
        metrics.average_precision_score(is_positive, scores), abs=1e-2
    )


def test_the_confusion_matrix_has_true_classes_as_rows(made_run):
    [item] = evidence_of(made_run({"y": list("abc")}, rows=60).trials(1).test().results)
    truth, predicted = item.predictions.truth, item.predictions.predicted
    expected = metrics.confusion_matrix(truth, predicted.argmax(axis=1))
    assert (counts_in(prediction_plots(item)[0]) == expected).all()


def test_of_many_classes_the_weakest_are_shown_and_no_row_is_lost(made_run):
    run = made_run({"y": list(map(str, range(300)))}, rows=3000, skill=3).trials(1).test()
    [item] = evidence_of(run.results)
    confusion = prediction_plots(item)[0]
    *names, rest = confusion.layout["yaxis"]["ticktext"]
    truth, predicted = item.predictions.truth, item.predictions.predicted
    f1 = metrics.f1_score(truth, predicted.argmax(axis=1), average=None)
    assert sorted(f1[list(map(int, names))]) == pytest.approx(sorted(f1)[:29])
    assert rest == "(271 others)"
    assert counts_in(confusion).sum() == 3000


def test_a_test_set_of_one_class_has_no_curves(made_run):
    [item] = evidence_of(made_run(rows=1).trials(1).test().results)
    assert [figure.title for figure in prediction_plots(item)] == ["Confusion matrix"]
