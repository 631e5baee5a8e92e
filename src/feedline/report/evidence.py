"""The scores and test predictions of the ensemble, or else the best trial, label by label."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.order import derive_seed
from feedline.report.bootstrap import BootstrapPlan, intervals
from feedline.sweeps.events import Metrics, Mode
from feedline.sweeps.runs.study import TrialRecord
from feedline.tabular.encoding.schema import Label, Schema, decide
from feedline.tabular.experiment.results import TableResults
from feedline.tabular.training.metrics import (
    CATEGORY_METRICS,
    MODES,
    NUMBER_METRICS,
    mean_over_tasks,
    task_metrics,
)
from feedline.tabular.training.scores import label_metrics, metric_name

DETAILED_LABELS = 8
_CLASSES_WITH_ALL_INTERVALS = 200
_COST_OF_RANKS = 20
# Any guess beats the baseline's precision, recall and F1, and it has no correlation at all.
_FAIR_TO_BASELINE = ("accuracy", "roc_auc", "pr_auc", "mae", "rmse", "r2")


@dataclass(frozen=True)
class Score:
    """One metric of one label, from every source that the run has."""

    name: str
    mode: Mode
    validation: float | None
    spread: float | None
    control: float | None
    baseline: float | None
    test: float | None
    interval: tuple[float, float] | None
    test_baseline: float | None
    test_of_best: float | None
    """The best trial's own `test`, which differs from an ensemble's."""


@dataclass(frozen=True)
class Predictions:
    """The true and the predicted values of the test rows that have the label."""

    truth: NDArray[Any]
    predicted: NDArray[Any]
    plan: BootstrapPlan
    clusters: NDArray[Any] | None = None
    """Rows with the same number are of one group, stretch of time or set of copies."""
    rows: NDArray[Any] | None = None
    """Each row's number among the data's rows that have any label, if the run has stored it."""

    @property
    def cluster_count(self) -> int:
        return 0 if self.clusters is None else len(np.unique(self.clusters))


@dataclass(frozen=True)
class Evidence:
    label: Label
    scores: dict[str, Score]
    headline: Score
    """The result is judged by this score."""
    predictions: Predictions | None
    threshold: float | None = None
    """The positive class is predicted from this probability on. Without, the likeliest class is."""

    @property
    def chosen(self) -> NDArray[Any]:
        """The class that is predicted for each test row."""
        assert self.predictions is not None
        return decide(self.predictions.predicted, self.label.positive, self.threshold)


def evidence_of(results: TableResults) -> list[Evidence]:
    """Collect each label's evidence, the searched label first. The first few get predictions."""
    if (best := results.study.best) is None:
        return []
    schema = results.schema
    labels = sorted(schema.labels.values(), key=lambda label: not _searched(best, schema, label))
    return [
        _evidence(results, best, schema, label, detailed=index < DETAILED_LABELS)
        for index, label in enumerate(labels)
    ]


def _names(split: str, schema: Schema, label: Label) -> dict[str, str]:
    metrics = NUMBER_METRICS if label.form == "number" else CATEGORY_METRICS
    return {name: metric_name(split, schema, label.name, name) for name in (*metrics, "loss")}


def _searched(best: TrialRecord, schema: Schema, label: Label) -> str | None:
    names = _names("val", schema, label)
    return next((name for name in names if names[name] == best.metric), None)


def _evidence(
    results: TableResults, best: TrialRecord, schema: Schema, label: Label, *, detailed: bool
) -> Evidence:
    val, test = _names("val", schema, label), _names("test", schema, label)
    if ensemble := results.ensemble:
        metrics, spread = ensemble.metrics, ensemble.spread
    else:
        own = results.trial(best)
        metrics, spread = own["metrics"], own.get("spread", {})
    tested = {name: metrics.get(test[name]) for name in test}
    predictions, bounds, threshold = None, {}, results.thresholds.get(label.name)
    if detailed and results.study.test is not None:
        predictions = predictions_of(results, label)
    if predictions is not None:
        seed = derive_seed(results.manifest.experiment.seed, "bootstrap", label.name)
        measure = measure_of(label, predictions.truth, predictions.predicted, threshold)
        bounds = intervals(measure, tested, predictions.plan, seed, predictions.clusters)

    baseline, control = results.baseline(), results.study.control
    shuffled = control.metrics if control and control.state == "complete" else {}
    scores = {
        name: Score(
            name,
            MODES[name],
            validation=metrics.get(val[name]),
            spread=spread.get(val[name]),
            control=shuffled.get(val[name]),
            baseline=baseline.get(val[name]),
            test=tested[name],
            interval=bounds.get(name),
            test_baseline=baseline.get(test[name]),
            test_of_best=(results.study.test or {}).get(test[name]),
        )
        for name in val
    }
    headline = _headline(label, scores, _searched(best, schema, label))
    return Evidence(label, scores, headline, predictions, threshold)


def _headline(label: Label, scores: dict[str, Score], searched: str | None) -> Score:
    if label.form == "number":
        names = ["r2", "mae"]
    elif label.form == "category" and label.positive is None and searched in (None, "loss"):
        names = ["accuracy"]
    else:
        names = ["roc_auc", "accuracy"]
    if searched in _FAIR_TO_BASELINE:
        names.insert(0, searched)
    return max(
        (scores[name] for name in names),
        key=lambda score: (bool(score.interval), None not in (score.validation, score.baseline)),
    )


def predictions_of(results: TableResults, label: Label) -> Predictions | None:
    """Read a tested run's predictions. Return None if no row has the label, or one is not finite.

    They are the ensemble's or the best trial's, and never those of a final fit.
    """
    arrays = results.test_predictions()
    truth, predicted = arrays[f"truth/{label.name}"], arrays[f"predicted/{label.name}"]
    if not len(truth) or not np.isfinite(predicted).all():
        return None
    clusters, rows = (arrays.get(f"{kind}/{label.name}") for kind in ("clusters", "rows"))
    return Predictions(truth, predicted, plan_for(label, len(truth)), clusters, rows)


def plan_for(label: Label, rows: int) -> BootstrapPlan:
    if label.form == "multilabel":
        return BootstrapPlan.affordable(rows, label.size)
    cost = label.size if label.form == "category" else _COST_OF_RANKS
    return BootstrapPlan.affordable(rows, 2 if cost > _CLASSES_WITH_ALL_INTERVALS else cost)


def measure_of(
    label: Label, truth: NDArray[Any], predicted: NDArray[Any], threshold: float | None
) -> Callable[[NDArray[Any]], Metrics]:
    """Return the function that gives the metrics of a resample, from its rows' indices."""
    if label.form == "multilabel":
        whole = task_metrics(truth, predicted)

        def over_the_same_tasks(rows: NDArray[Any]) -> Metrics:
            """A rare task that lacks a class in the resample keeps its metrics on all rows."""
            pairs = zip(task_metrics(truth[rows], predicted[rows]), whole, strict=True)
            return mean_over_tasks([old if new["roc_auc"] is None else new for new, old in pairs])

        return over_the_same_tasks
    if label.size > _CLASSES_WITH_ALL_INTERVALS:
        hits = predicted.argmax(axis=1) == truth
        return lambda rows: {"accuracy": hits[rows].mean()}
    return lambda rows: label_metrics(
        label, truth.take(rows), predicted.take(rows, axis=0), threshold
    )
