"""The decision threshold: the probability from which a row gets the positive one of two classes."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Threshold: TypeAlias = float | str
"""A threshold is a probability, or the name of the metric for which the best one is chosen."""

_Counts: TypeAlias = NDArray[np.float64]
_Criterion: TypeAlias = Callable[[_Counts, _Counts, _Counts, _Counts], _Counts]


def _f_score(beta: float) -> _Criterion:
    return lambda tp, fp, fn, tn: (1 + beta**2) * tp / ((1 + beta**2) * tp + beta**2 * fn + fp)


def _matthews(tp: _Counts, fp: _Counts, fn: _Counts, tn: _Counts) -> _Counts:
    spread = (tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)
    return np.asarray((tp * tn - fp * fn) / np.sqrt(np.maximum(spread, 1)))


CRITERIA: Mapping[str, _Criterion] = {
    "accuracy": lambda tp, fp, fn, tn: (tp + tn) / (tp + fp + fn + tn),
    "f1": _f_score(1),
    "mcc": _matthews,
    # Recall alone is best if every row is positive, and precision alone if hardly any is.
    "precision": _f_score(0.5),
    "recall": _f_score(2),
}
"""Each metric that depends on a threshold has what its threshold maximises."""


def outcomes(
    scores: NDArray[Any], is_positive: NDArray[np.bool_], thresholds: NDArray[Any]
) -> tuple[_Counts, _Counts, _Counts, _Counts]:
    """Count the true and false positives and the false and true negatives at each threshold."""
    positives, negatives = np.sort(scores[is_positive]), np.sort(scores[~is_positive])
    fn, tn = (side.searchsorted(thresholds).astype(np.float64) for side in (positives, negatives))
    return len(positives) - fn, len(negatives) - tn, fn, tn


def best_threshold(
    metric: str, scores: NDArray[Any], is_positive: NDArray[np.bool_]
) -> float | None:
    """Return the best threshold for the metric, or None unless the rows have both classes.

    It lies halfway between two scores, or is 0.5. Of equally good ones, it is the nearest to 0.5.

    >>> scores, is_positive = np.array([1, 2, 3, 4]) / 16, np.array([False, True, False, True])
    >>> best_threshold("recall", scores, is_positive), best_threshold("mcc", scores, is_positive)
    (0.09375, 0.21875)
    """
    if is_positive.all() or not is_positive.any() or not np.isfinite(scores).all():
        return None
    edges = np.concatenate([[0.0], np.unique(scores), [1.0]])
    candidates = np.append((edges[:-1] + edges[1:]) / 2, 0.5)
    values = CRITERIA[metric](*outcomes(scores, is_positive, candidates))
    best = candidates[values == values.max()]
    return float(best[np.abs(best - 0.5).argmin()])
