"""How well predictions match the truth. A metric that is undefined for the rows given is None.

These run after every epoch, in workers that must start quickly, so they use NumPy alone.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.sweeps.events import Metrics, Mode
from feedline.tabular.encoding.schema import decide, have_both_classes

CATEGORY_METRICS: dict[str, Mode] = dict.fromkeys(
    ["accuracy", "precision", "recall", "f1", "mcc", "roc_auc", "pr_auc"], "max"
)
NUMBER_METRICS: dict[str, Mode] = {"mae": "min", "rmse": "min", "r2": "max", "spearman": "max"}
MODES: dict[str, Mode] = {"loss": "min", **CATEGORY_METRICS, **NUMBER_METRICS}


def metric_modes(labels: Collection[str]) -> dict[str, Mode]:
    """Return the direction of each validation metric that these labels can have, by its name.

    >>> modes = metric_modes(["loss", "price"])
    >>> modes["val_loss"], modes["val_loss_r2"], modes["val_price_mae"]
    ('min', 'max', 'min')
    """
    prefixes = [f"val_{label}_" for label in labels] if len(labels) > 1 else ["val_"]
    modes = {prefix + name: mode for prefix in prefixes for name, mode in MODES.items()}
    return {"val_loss": MODES["loss"], **modes}


def category_metrics(
    truth: NDArray[Any],
    probabilities: NDArray[Any],
    positive: int | None,
    threshold: float | None = None,
) -> Metrics:
    """Return the metrics of class indices `[N]` against probabilities `[N, classes]`.

    The predicted class is the likeliest, and the first on a tie. With `positive`, the metrics are
    those of that class, which a `threshold` may decide. Without, they are macro averages as in
    scikit-learn: precision, recall and F1 over the classes that are true or predicted somewhere,
    where an undefined term counts as 0, and the two areas over the classes that are true somewhere,
    each against the rest. `pr_auc` is the average precision. Nothing is defined if a probability is
    not finite.
    """
    if not len(truth) or not np.isfinite(probabilities).all():
        return dict.fromkeys(CATEGORY_METRICS)
    rows, classes = probabilities.shape
    chosen = decide(probabilities, positive, threshold)
    true = np.bincount(truth, minlength=classes)
    predicted = np.bincount(chosen, minlength=classes)
    hits = np.bincount(truth[chosen == truth], minlength=classes)

    def share(part: NDArray[Any], whole: NDArray[Any]) -> float | None:
        if positive is not None:
            return _ratio(part[positive], whole[positive])
        return float((part / np.maximum(whole, 1))[true + predicted > 0].mean())

    scored = [k for k in (range(classes) if positive is None else [positive]) if true[k]]
    areas = [_areas(probabilities[:, k], truth == k) for k in scored]
    return {
        "accuracy": float(hits.sum() / rows),
        "precision": share(hits, predicted),
        "recall": share(hits, true),
        "f1": share(2 * hits, true + predicted),
        "mcc": _matthews(int(hits.sum()), true, predicted),
        "roc_auc": _mean([roc for roc, _ in areas if roc is not None]),
        "pr_auc": _mean([average_precision for _, average_precision in areas]),
    }


def task_metrics(truth: NDArray[Any], probabilities: NDArray[Any]) -> list[Metrics]:
    """Return each task's metrics, for values and probabilities `[N, tasks]`.

    Values other than 0 and 1 are missing. A task is predicted above a probability of 0.5. It has
    metrics if it has both classes, so all models have them for the same tasks. The precision and
    MCC of one that is predicted for no row count as 0.
    """
    found: list[Metrics] = [dict.fromkeys(CATEGORY_METRICS) for _ in range(truth.shape[1])]
    if not np.isfinite(probabilities).all():
        return found
    tasks = np.flatnonzero(have_both_classes(truth))
    scores, yes, no = probabilities.T[tasks], truth.T[tasks] == 1, truth.T[tasks] == 0
    chosen, known = scores > 0.5, yes | no
    counts = (side & said for side in (yes, no) for said in (chosen, ~chosen))
    outcomes = np.array([each.sum(axis=1) for each in counts]).T.tolist()
    for index, (tp, fn, fp, tn) in enumerate(outcomes):
        roc, average_precision = _areas(scores[index][known[index]], yes[index][known[index]])
        spread = math.sqrt((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn))
        found[tasks[index]] = {
            "accuracy": (tp + tn) / (tp + fn + fp + tn),
            "precision": tp / max(tp + fp, 1),
            "recall": tp / (tp + fn),
            "f1": 2 * tp / (2 * tp + fn + fp),
            "mcc": (tp * tn - fp * fn) / max(spread, 1),
            "roc_auc": roc,
            "pr_auc": average_precision,
        }
    return found


def mean_over_tasks(tasks: Sequence[Metrics]) -> Metrics:
    """Return the unweighted means of the `task_metrics` that are defined."""
    return {
        name: _mean([value for task in tasks if (value := task[name]) is not None])
        for name in CATEGORY_METRICS
    }


def number_metrics(truth: NDArray[Any], predicted: NDArray[Any]) -> Metrics:
    """Return the metrics of values `[N]` against predictions `[N]`, in the values' own units.

    `r2` needs true values that differ, and `spearman` also predictions that do. Nothing is defined
    if a prediction is not finite.
    """
    if not len(truth) or not np.isfinite(predicted).all():
        return dict.fromkeys(NUMBER_METRICS)
    truth = truth.astype(np.float64)
    errors = predicted - truth
    squared = float(np.square(errors).mean())
    # The variance of equal values is not always 0, since their mean is rounded.
    unexplained = _ratio(squared, float(truth.var())) if np.ptp(truth) else None
    return {
        "mae": float(np.abs(errors).mean()),
        "rmse": math.sqrt(squared),
        "r2": None if unexplained is None else 1 - unexplained,
        "spearman": _spearman(truth, predicted),
    }


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _mean(values: list[float]) -> float | None:
    return _ratio(math.fsum(values), len(values))


def _matthews(hits: int, true: NDArray[Any], predicted: NDArray[Any]) -> float | None:
    rows = int(true.sum())
    spread = (rows**2 - int(true @ true)) * (rows**2 - int(predicted @ predicted))
    return _ratio(hits * rows - int(true @ predicted), math.sqrt(spread))


def _areas(scores: NDArray[Any], is_positive: NDArray[np.bool_]) -> tuple[float | None, float]:
    """Return the area under the ROC curve and the average precision. One row must be positive.

    Both follow from where each positive's score falls among all scores. Sorting values and
    searching them is several times faster than sorting indices.
    """
    everyone, positives = np.sort(scores), np.sort(scores[is_positive])
    rows, count = len(everyone), len(positives)
    below = np.searchsorted(everyone, positives, side="left")
    up_to = np.searchsorted(everyone, positives, side="right")
    # Pairs that a positive wins, with a tie as half. Pairs of positives make up count² / 2.
    won = (int(below.sum()) + int(up_to.sum()) - count**2) / 2
    precisions = (count - np.searchsorted(positives, positives)) / (rows - below)
    return _ratio(won, count * (rows - count)), float(precisions.mean())


def _spearman(first: NDArray[Any], second: NDArray[Any]) -> float | None:
    a, b = _centred_ranks(first), _centred_ranks(second)
    # A dot product would go to BLAS, whose rounding depends on its number of threads.
    return _ratio((a * b).sum(), math.sqrt((a * a).sum() * (b * b).sum()))


def _centred_ranks(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return ranks that sum to 0, where equal values share the mean of theirs."""
    _, group, sizes = np.unique(values, return_inverse=True, return_counts=True)
    ranks: NDArray[np.float64] = np.cumsum(sizes) - (sizes + len(values)) / 2
    return ranks[group]
