"""Predictions against a table's labels, under the names that a run reports."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.table import Table
from feedline.sweeps.events import Metrics
from feedline.tabular.encoding.schema import NO_VALUE, Fold, Label, Schema
from feedline.tabular.training.metrics import (
    CATEGORY_METRICS,
    NUMBER_METRICS,
    category_metrics,
    mean_over_tasks,
    number_metrics,
    task_metrics,
)
from feedline.tabular.training.thresholds import Threshold, best_threshold


def metric_name(split: str, schema: Schema, label: str | None, metric: str) -> str:
    named = label is not None and len(schema.labels) > 1
    return f"{split}_{label}_{metric}" if named else f"{split}_{metric}"


def metric_names(split: str, schema: Schema) -> list[str]:
    """Return every metric that a trial can report on `split`."""
    names = [f"{split}_loss"]
    for name, label in schema.labels.items():
        metrics = NUMBER_METRICS if label.form == "number" else CATEGORY_METRICS
        names += [metric_name(split, schema, name, metric) for metric in ("loss", *metrics)]
    return list(dict.fromkeys(names))


def truth_of(table: Table, label: Label) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return which rows have the label, and their class indices or unscaled values.

    A row has a multilabel if it has any of its tasks. The others are `NO_VALUE`.
    """
    present = ~np.asarray(table[label.missing])
    if label.form == "multilabel":
        tasks = np.where(present, np.asarray(table[label.name]).astype(np.int8), np.int8(NO_VALUE))
        return (rows := np.asarray(present.any(axis=1))), tasks[rows]
    values = np.asarray(table[label.name])[present]
    if label.form == "number":
        values = values.astype(np.float64) * label.scale + label.mean
    return present, values


def label_metrics(
    label: Label, truth: NDArray[Any], predicted: NDArray[Any], threshold: Threshold | None = None
) -> Metrics:
    """If a label of two classes has a `threshold`, its value is among the metrics."""
    if label.form == "number":
        return number_metrics(truth, predicted)
    if label.form == "multilabel":
        return mean_over_tasks(task_metrics(truth, predicted))
    if (positive := label.positive) is None or threshold is None:
        return category_metrics(truth, predicted, positive)
    if isinstance(threshold, str):
        threshold = best_threshold(threshold, predicted[:, positive], truth == positive)
    return category_metrics(truth, predicted, positive, threshold) | {"threshold": threshold}


def score(
    split: str,
    schema: Schema,
    table: Table,
    predictions: Mapping[str, NDArray[Any]],
    losses: Mapping[str | None, float],
    thresholds: Mapping[str, Threshold],
) -> Metrics:
    scores: Metrics = {f"{split}_loss": losses.get(None)}
    for name, label in schema.labels.items():
        if len(schema.labels) > 1:
            scores[metric_name(split, schema, name, "loss")] = losses.get(name)
        present, truth = truth_of(table, label)
        metrics = label_metrics(label, truth, predictions[name][present], thresholds.get(name))
        scores |= {metric_name(split, schema, name, key): metrics[key] for key in metrics}
    return {
        name: value if value is not None and math.isfinite(value) else None
        for name, value in scores.items()
    }


def summarise(members: Sequence[Metrics]) -> tuple[Metrics, Metrics]:
    """Return each metric's mean and standard deviation over the models for which it is defined."""
    if len(members) == 1:
        return members[0], {}
    means: Metrics = {}
    spread: Metrics = {}
    for name in members[0]:
        values = [value for member in members if (value := member[name]) is not None]
        if values and name.endswith(("_precision", "_mcc")):
            # A model that predicts one class for rows of both has failed, and must not drop out.
            area = f"{name.rpartition('_')[0]}_roc_auc"
            values += [0.0 for each in members if each[name] is None and each[area] is not None]
        means[name] = statistics.fmean(values) if values else None
        spread[name] = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return means, spread


def score_baseline(split: str, fold: Fold, with_loss: bool) -> Metrics:
    """Score a model that always predicts the training rows' class shares, or their mean.

    `with_loss` adds the default loss, which is comparable only if the trials use it too.
    """
    schema, table = fold.schema, fold.test if split == "test" else fold.validation
    predictions: dict[str, NDArray[Any]] = {}
    losses: dict[str | None, float] = {}
    for name, label in schema.labels.items():
        _, truth = truth_of(table, label)
        if label.form == "category":
            shares = np.maximum(label.counts, 0.5) / sum(label.counts)
            predictions[name] = np.tile(shares, (len(table), 1))
            errors = -np.log(shares[truth])
        elif label.form == "multilabel":
            ones, zeros = np.maximum([label.counts, label.zeros], 0.5)
            shares = ones / (ones + zeros)
            predictions[name] = np.broadcast_to(shares, (len(table), label.size))
            errors = -np.log(np.where(truth == 1, shares, 1 - shares)[truth != NO_VALUE])
        else:
            mean = truth_of(fold.train, label)[1].mean()
            predictions[name] = np.full(len(table), mean)
            errors = ((truth - mean) / label.scale) ** 2
        if with_loss and len(truth):
            losses[name] = float(errors.mean())
    if losses:
        losses[None] = sum(losses.values())
    return score(split, schema, table, predictions, losses, {})
