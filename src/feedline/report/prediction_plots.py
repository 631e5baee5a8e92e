"""Plots of the best model's answers for the test rows. None grows with the number of rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.report.evidence import Evidence
from feedline.report.figures import (
    BLUE,
    FAINT,
    SERIES,
    Figure,
    Trace,
    axis,
    guide,
    line,
    rounded,
    ticks,
)
from feedline.report.text import clipped, inert
from feedline.tabular.encoding.schema import NO_VALUE, Label
from feedline.tabular.training.metrics import task_metrics
from feedline.tabular.training.thresholds import CRITERIA, outcomes

NumpyArray = NDArray[Any]

_MOST_CLASSES = 30
_CLASSES_OF_A_SMALL_MATRIX = 12
_DIGITS_ACROSS = 40
_MOST_CURVES = 12
_THRESHOLDS = 60
_MOST_POINTS = 2000
_HEIGHT = 340
_UNIT = {"range": [-0.02, 1.02], "dtick": 0.2}


def prediction_plots(evidence: Evidence) -> list[Figure]:
    if evidence.predictions is None:
        return []
    label, truth = evidence.label, evidence.predictions.truth
    predicted = evidence.predictions.predicted
    if label.form == "number":
        return [_against_actual(truth, predicted), _errors(predicted - truth)]
    if label.form == "multilabel":
        areas = [each["roc_auc"] for each in task_metrics(truth, predicted)]
        scored = sorted((area, task) for task, area in enumerate(areas) if area is not None)
        return _curves(label, truth, predicted, [task for _, task in scored])
    chosen = evidence.chosen
    true, said, hits = (
        np.bincount(classes, minlength=label.size)
        for classes in (truth, chosen, truth[truth == chosen])
    )
    by_f1 = np.argsort(2 * hits / np.maximum(true + said, 1), kind="stable")
    weakest = [int(index) for index in by_f1 if true[index]]
    curves = _curves(label, truth, predicted, weakest)
    if curves and label.positive is not None:
        scores, is_positive = predicted[:, label.positive], truth == label.positive
        curves.append(_trade_off(scores, is_positive, evidence.threshold))
    return [_confusion(label, truth, chosen, weakest), *curves]


def _confusion(label: Label, truth: NumpyArray, chosen: NumpyArray, weakest: list[int]) -> Figure:
    names, note = list(label.classes), "Shaded by the share of each true class."
    if len(names) > _MOST_CLASSES:
        kept = sorted(weakest[: _MOST_CLASSES - 1])
        slots = np.full(len(names), len(kept))
        slots[kept] = range(len(kept))
        note = f"The {len(kept)} weakest of {len(names):,} classes, by F1. {note}"
        names = [*(names[index] for index in kept), f"({len(names) - len(kept):,} others)"]
        truth, chosen = slots[truth], slots[chosen]
    size = len(names)
    counts = np.bincount(truth * size + chosen, minlength=size**2).reshape(size, size)
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    shown = [inert(name, 24) for name in names]
    large = size > _CLASSES_OF_A_SMALL_MATRIX
    legible = size * len(f"{counts.max():,}") <= _DIGITS_ACROSS * (2 if large else 1)
    cells = {
        "type": "heatmap",
        "z": shares.round(4).tolist(),
        "zmin": 0,
        "zmax": 1,
        "colorscale": [[0, "#f7f9fc"], [0.1, "#d3e1f6"], [1, BLUE]],
        "showscale": False,
        "xgap": 1,
        "ygap": 1,
        "text": [[f"{count:,}" if count else "" for count in row] for row in counts.tolist()],
        "texttemplate": "%{text}" if legible else "",
        "hovertext": [
            [f"{true} as {said}: {count:,}" for said, count in zip(shown, row, strict=True)]
            for true, row in zip(shown, counts.tolist(), strict=True)
        ],
        "hovertemplate": "%{hovertext} (%{z:.1%})<extra></extra>",
    }
    marks = ticks(names, 20 if large else 14)
    layout = {
        "xaxis": axis("predicted", **marks),
        "yaxis": axis("true", **marks | {"range": [size - 0.5, -0.5]}),
    }
    return Figure(
        "Confusion matrix", [cells], layout, note, 2 * _HEIGHT + 70 if large else _HEIGHT, large
    )


def _curves(
    label: Label, truth: NumpyArray, predicted: NumpyArray, weakest: list[int]
) -> list[Figure]:
    wanted = weakest[:_MOST_CURVES] if label.positive is None else [label.positive]
    rocs: list[Trace] = []
    recalls: list[Trace] = []
    for index in wanted:
        scores, is_positive = predicted[:, index], truth == index
        if label.form == "multilabel":
            known = truth[:, index] != NO_VALUE
            scores, is_positive = scores[known], truth[known, index] == 1
        if is_positive.all() or not is_positive.any():
            continue
        false_rate, recall, precision = operating_points(scores, is_positive)
        named = len(rocs) < len(SERIES)
        style = (SERIES[len(rocs)], 2.0) if named else (FAINT, 1.0)
        options = {"showlegend": named, "legendrank": len(rocs)}
        name = clipped(label.classes[index], 16)
        rocs.append(line(name, [0, *false_rate], [0, *recall], *style) | options)
        recalls.append(line(name, [0, *recall], [precision[0], *precision], *style) | options)
        recalls[-1]["line"]["shape"] = "vh"
    if not rocs:
        return []

    rocs.append(guide("baseline", [0, 1], [0, 1]) | {"showlegend": label.positive is not None})
    if label.positive is not None:
        share = float(np.mean(truth == label.positive))
        recalls.append(guide("baseline", [0, 1], [share, share]))
        note = f"The positive class is {clipped(label.classes[label.positive])}."
    elif label.form == "multilabel":
        note = "Each task has one curve."
        if wanted != weakest:
            note = f"The {len(wanted)} weakest tasks by ROC AUC."
        note += " The weakest are in colour." * (len(wanted) > len(SERIES))
    elif len(wanted) < len(weakest):
        note = f"The {len(wanted)} weakest classes by F1, each against the rest."
    else:
        note = "Each class against the rest."
        if len(wanted) > len(SERIES):
            note += " The weakest are in colour."

    def figure(title: str, data: list[Trace], x: str, y: str) -> Figure:
        layout = {"xaxis": axis(x, **_UNIT), "yaxis": axis(y, **_UNIT), "showlegend": True}
        return Figure(title, data[::-1], layout, note, _HEIGHT)

    return [
        figure("ROC curve", rocs, "false positive rate", "true positive rate"),
        figure("Precision and recall", recalls, "recall", "precision"),
    ]


def _trade_off(scores: NumpyArray, is_positive: NumpyArray, threshold: float | None) -> Figure:
    """The axis ends where the scores do, since those of a rare class are all small."""
    used, highest = 0.5 if threshold is None else threshold, float(scores.max())
    thresholds = np.union1d(np.linspace(0, highest, 2 * _THRESHOLDS), min(used, highest))
    tp, fp, fn, _ = counts = outcomes(scores, is_positive, thresholds)
    curves = {"precision": tp / (tp + fp), "recall": tp / (tp + fn), "F1": CRITERIA["f1"](*counts)}
    data = [
        line(name, thresholds, values, colour)
        for (name, values), colour in zip(curves.items(), SERIES, strict=False)
    ]
    data.append(guide(f"threshold {used:.3g}", [used, used], [0, 1]))
    end = max(highest, used)
    layout = {
        "xaxis": axis("threshold", range=[-0.02 * end, 1.02 * end]),
        "yaxis": axis("on the test rows", **_UNIT),
        "showlegend": True,
    }
    note = (
        "A lower threshold finds more of the positive class, with more false alarms. predict and "
        "export use the dotted one, unless --threshold sets another."
    )
    return Figure("The decision threshold", data, layout, note, _HEIGHT)


def operating_points(
    scores: NumpyArray, is_positive: NumpyArray
) -> tuple[NumpyArray, NumpyArray, NumpyArray]:
    """Return the false positive rate, recall and precision at falling thresholds, of all rows.

    The thresholds are quantiles of either side's scores, so that both rates move in small steps.
    """
    sides = np.sort(scores[is_positive]), np.sort(scores[~is_positive])
    quantiles = [side[np.linspace(0, len(side) - 1, _THRESHOLDS).astype(int)] for side in sides]
    # With the next positive above each threshold, a curve of few rows keeps its corners.
    above = sides[0][sides[0].searchsorted(quantiles[1]).clip(max=len(sides[0]) - 1)]
    below = sides[1][(sides[1].searchsorted(quantiles[0]) - 1).clip(min=0)]
    thresholds = np.unique(np.concatenate([*quantiles, above, below]))[::-1]
    true, false = (len(side) - side.searchsorted(thresholds) for side in sides)
    return false / len(sides[1]), true / len(sides[0]), true / (true + false)


def _against_actual(truth: NumpyArray, predicted: NumpyArray) -> Figure:
    rows = np.random.default_rng(0).choice(len(truth), min(len(truth), _MOST_POINTS), replace=False)
    x, y = truth[rows].tolist(), predicted[rows].tolist()
    points = {
        "type": "scatter",
        "mode": "markers",
        "x": x,
        "y": y,
        "marker": {"color": BLUE, "size": 5, "opacity": 0.7 if len(rows) < 200 else 0.3},
        "hovertemplate": "actual %{x:.5~g}<br>predicted %{y:.5~g}<extra></extra>",
    }
    ends = [min(x), max(x)]
    layout = {"xaxis": axis("actual"), "yaxis": axis("predicted"), "showlegend": False}
    note = "A perfect model lies on the dotted line."
    if len(rows) < len(truth):
        note += f" A random {len(rows):,} of {len(truth):,} rows."
    data = [points, guide("perfect", ends, ends) | {"x": ends, "y": ends}]
    return Figure("Predicted against actual", data, layout, note, _HEIGHT)


def _errors(errors: NumpyArray) -> Figure:
    # Symmetric about 0, so that a bias shows, and without the far tails.
    reach = float(np.quantile(np.abs(errors), 0.995, method="higher")) or 1.0
    bins = min(2 * int(len(errors) ** 0.4) + 1, 51)
    counts, edges = np.histogram(errors, bins=bins, range=(-reach, reach))
    bars = {
        "type": "bar",
        "x": rounded((edges[:-1] + edges[1:]) / 2),
        "y": counts.tolist(),
        "marker": {"color": BLUE},
        "hovertemplate": "%{y:,} near %{x:.3~g}<extra></extra>",
    }
    layout = {"xaxis": axis("predicted minus actual"), "yaxis": axis("rows"), "bargap": 0.1}
    beyond = len(errors) - int(counts.sum())
    note = f"Rows beyond the axis: {beyond:,}." if beyond else ""
    return Figure("Errors", [bars], layout, note, _HEIGHT)
