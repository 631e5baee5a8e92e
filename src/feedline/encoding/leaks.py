"""This module looks for signs that a validation score will be better than the model is."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.encoding.schema import Fold, Label
from feedline.encoding.splits import Split
from feedline.order.counter import Bits
from feedline.order.permutation import Permutation, Rows

_SAMPLE_ROWS = 2000
_FEWEST_ROWS = 30
_NEARLY_ALL = 0.98
_BELOW = np.array([-np.inf])


def repeated_rows(hashes: Bits, split: Split) -> list[str]:
    """Return a warning if a fold's validation rows also occur among its training rows."""
    repeated = total = 0
    for fold in range(split.folds):
        rows = split.rows(fold)
        training, validation = hashes[rows["train"]], hashes[rows["validation"]]
        training.sort()
        validation.sort()
        nearest = training.take(training.searchsorted(validation), mode="clip")
        repeated += int(np.count_nonzero(nearest == validation))
        total += len(validation)
    if not repeated:
        return []
    return [
        f"{repeated:,} of {total:,} validation rows ({repeated / total:.1%}) are identical to a "
        "training row in all inputs and labels. If they are duplicates, the scores are too good: "
        "remove them, or keep them together with data.split.group."
    ]


def telling_inputs(fold: Fold, hashes: Bits) -> list[str]:
    """Return a warning for each label that one number or category alone all but determines.

    `hashes` are those of the training rows.
    """
    rows = _sample(hashes)
    warnings = []
    for name, label in fold.schema.labels.items():
        labelled = rows[~fold.train[label.missing][rows]]
        truth = fold.train[name][labelled]
        if len(truth) < _FEWEST_ROWS or truth.min() == truth.max():
            continue
        telling = [
            repr(column.name)
            for column in fold.schema.inputs.values()
            if not column.shape or column.type == "date"
            if _score(label, truth, _guess(fold.train[column.name][labelled], truth)) >= _NEARLY_ALL
        ]
        if telling:
            warnings.append(
                f"The input {' and also '.join(telling[:5])} alone gives the label {name!r} away. "
                "If it is not known when predicting, that is a leak: move it to data.meta."
            )
    return warnings


def _sample(hashes: Bits) -> Rows:
    """Draw rows at random. A row's own copy would be its neighbour, so copies are left out."""
    rows = Permutation(len(hashes), key=0).between(0, min(len(hashes), _SAMPLE_ROWS))
    distinct = rows[np.sort(np.unique(hashes[rows], return_index=True)[1])]
    return distinct if len(distinct) >= _FEWEST_ROWS else rows


def _guess(values: NDArray[Any], truth: NDArray[Any]) -> NDArray[Any]:
    """Return for each row, the label of the other row that is nearest in value."""
    values = values[:, 0] if values.ndim > 1 else values
    order = values.argsort(kind="stable")
    ordered = np.concatenate([_BELOW, values[order], -_BELOW])
    gaps = ordered[1:] - ordered[:-1]
    guess = np.empty_like(truth)
    guess[order] = truth[order[np.arange(len(order)) + np.where(gaps[:-1] <= gaps[1:], -1, 1)]]
    return guess


def _score(label: Label, truth: NDArray[Any], guess: NDArray[Any]) -> float:
    """Return R², or the classes' mean recall, which a frequent class cannot make high alone."""
    if label.form == "number":
        truth = truth.astype(np.float64)
        return float(1 - np.mean((truth - guess) ** 2) / truth.var())
    sizes = np.bincount(truth)
    if np.count_nonzero(sizes > 1) < 2:
        return 0.0
    return float(np.mean(np.bincount(truth, guess == truth)[sizes > 1] / sizes[sizes > 1]))
