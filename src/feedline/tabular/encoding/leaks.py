"""This module looks for signs that a validation score will be better than the model is."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.order.counter import Bits
from feedline.data.order.permutation import Permutation, Rows
from feedline.tabular.encoding.cells.spelling import Mask
from feedline.tabular.encoding.schema import Fold, Label
from feedline.tabular.encoding.splits import Split
from feedline.tabular.encoding.splits.stratify import Codes

_SAMPLE_ROWS = 2000
_FEWEST_ROWS = 30
_MOST, _NEARLY_ALL = 0.9, 0.98
_INPUTS_AT_ONCE = 64
_MOST_PAIRS, _FEWEST_TASKS = 10_000, 8
"""Of many tasks, the most frequent are checked: as many as make so many pairs with the inputs."""
_FEWEST_OF_A_CLASS = 10
_MOST_WARNINGS = 20
_HARMLESS_SHARE = 0.01
"""Copies among fewer of the held-out rows than this hardly move a score."""


def copied_rows(copies: Codes | None, split: Split) -> list[str]:
    """Return a warning if held-out rows have the inputs of rows that the model learns from."""
    if copies is None:
        return []
    counts = {"test": np.zeros(2, int), "validation": np.zeros(2, int)}
    for fold in range(split.folds):
        rows = split.rows(fold)
        seen = np.zeros(len(copies), bool)
        for learnt, held in (("train", "validation"), ("validation", "test"))[: 1 if fold else 2]:
            seen[copies[rows[learnt]]] = True
            counts[held] += np.count_nonzero(seen[copies[rows[held]]]), np.count_nonzero(rows[held])
    found = [
        f"{copied:,} of {total:,} {name} rows ({copied / total:.1%})"
        for name, (copied, total) in counts.items()
        if copied > _HARMLESS_SHARE * total
    ]
    if not found:
        return []
    return [
        f"{' and '.join(found)} are copies: they have the same inputs as a row that the model "
        "learns from. That is a leak, and the scores are too good. Remove the copies, or put them "
        "on one side of the split."
    ]


def telling_inputs(fold: Fold, hashes: Bits, split: Split) -> list[str]:
    """Return a warning for each label that one number or category alone all but determines.

    `hashes` are those of all rows. What the split already guards against is no leak: that rows of
    one group have one label, or that rows which are near in time have similar labels.
    """
    train, plan = split.rows(0)["train"], split.plan
    rows = _sample(hashes[train])
    groups = plan.groups.codes[train] if plan.groups else None
    inputs = [
        (column.name, place)
        for column in fold.schema.inputs.values()
        if (not column.shape or column.type in ("date", "tags"))
        and not (plan.times and (column.type == "date" or column.source in plan.times.columns))
        for place in range(column.size if column.type == "tags" else 1)
    ]
    warnings = []
    for subject, label, labelled, truth in _targets(fold, rows, len(inputs)):
        if len(truth) < _FEWEST_ROWS or truth.min() == truth.max():
            continue
        owners = labelled if groups is None else groups[labelled]
        telling: dict[str, None] = {}
        for start in range(0, len(inputs), _INPUTS_AT_ONCE):
            batch = inputs[start : start + _INPUTS_AT_ONCE]
            stored = {name: fold.train[name][labelled] for name in dict(batch)}
            values = np.array([_at(stored[name], place) for name, place in batch], np.float64)
            scores = _scores(label, truth, _guesses(values, truth, owners))
            is_telling = scores >= _NEARLY_ALL
            if label.positive is not None:
                is_telling |= _are_set_for_one_class(values, truth, owners)
            telling |= {repr(name): None for name, _ in compress(batch, is_telling)}
        if telling:
            warnings.append(
                f"The input {' and also '.join([*telling][:5])} alone gives {subject} away. "
                "If it is not known when predicting, that is a leak: move it to data.meta."
            )
    return warnings[:_MOST_WARNINGS]


def _targets(
    fold: Fold, rows: Rows, inputs: int
) -> Iterator[tuple[str, Label, Rows, NDArray[Any]]]:
    """Yield each label or task in words, with the `rows` that have it and their values."""
    for name, label in fold.schema.labels.items():
        values, present = fold.train[name][rows], ~fold.train[label.missing][rows]
        if label.form != "multilabel":
            yield f"the label {name!r}", label, rows[present], values[present]
            continue
        binary, sizes = replace(label, positive=1), np.minimum(label.counts, label.zeros)
        most = max(_MOST_PAIRS // max(inputs, 1), _FEWEST_TASKS)
        for task in np.sort(np.argsort(-sizes, kind="stable")[:most]):
            truth = values[present[:, task], task]
            # Among many rare tasks, some input would single out a few rows by chance.
            if min(truth.sum(), len(truth) - truth.sum()) >= _FEWEST_OF_A_CLASS:
                subject = f"the task {label.classes[task]!r} of {name!r}"
                yield subject, binary, rows[present[:, task]], truth


def is_leak(warning: str) -> bool:
    """Return whether a warning about the data tells of a leak. A run stores only its text."""
    return "is a leak" in warning


def _sample(hashes: Bits) -> Rows:
    """Draw rows at random. A row's own copy would be its neighbour, so copies are left out."""
    rows = Permutation(len(hashes), key=0).between(0, min(len(hashes), _SAMPLE_ROWS))
    distinct = rows[np.sort(np.unique(hashes[rows], return_index=True)[1])]
    return distinct if len(distinct) >= _FEWEST_ROWS else rows


def _at(values: NDArray[Any], place: int) -> NDArray[Any]:
    return values[:, place] if values.ndim > 1 else values


def _guesses(values: NDArray[Any], truth: NDArray[Any], groups: Codes) -> NDArray[Any]:
    """Return for each input and row, the label of another group's row that is nearest in value."""
    # A stable sort takes six times as long. The row's number breaks ties instead, in the low bits
    # that float32 leaves empty, so that the order is the same on every machine.
    order = (values.view(np.int64) | np.arange(len(truth))).view(np.float64).argsort()
    places, last = np.arange(len(truth)), len(truth) - 1
    edges = np.diff(groups[order], prepend=-1, append=-1) != 0
    before = np.maximum.accumulate(np.where(edges[:, :-1], places, 0), 1) - 1
    after = np.minimum.accumulate(np.where(edges[:, 1:], places, last)[:, ::-1], 1)[:, ::-1] + 1
    ordered = np.take_along_axis(values, order, 1)
    padded = np.pad(ordered, ((0, 0), (1, 1)), constant_values=(-np.inf, np.inf))
    below, above = (np.take_along_axis(padded, side + 1, 1) for side in (before, after))
    nearest = np.where(ordered - below <= above - ordered, before, after).clip(0, last)
    guesses = np.empty(values.shape, truth.dtype)
    np.put_along_axis(guesses, order, truth[np.take_along_axis(order, nearest, 1)], 1)
    return guesses


def _are_set_for_one_class(values: NDArray[Any], truth: NDArray[Any], groups: Codes) -> Mask:
    """Whether one class always has one value, and the other seldom has: a refund of 0, or none."""
    found = np.zeros(len(values), bool)
    for own in (truth == 0, truth == 1):
        is_set = values != values[:, [own.argmax()]]
        for index in np.flatnonzero(~is_set[:, own].any(axis=1)):
            fewest = min(len(np.unique(groups[rows])) for rows in (own, is_set[index]))
            found[index] |= fewest >= _FEWEST_ROWS and is_set[index, ~own].mean() >= _MOST
    return found


def _scores(label: Label, truth: NDArray[Any], guesses: NDArray[Any]) -> NDArray[Any]:
    """Return each input's R², or its mean recall, which a frequent class cannot make high alone."""
    if label.form == "number":
        truth = truth.astype(np.float64)
        return np.asarray(1 - np.mean((truth - guesses) ** 2, axis=1) / truth.var())
    sizes = np.unique(truth, return_counts=True)[1]
    if np.count_nonzero(sizes > 1) < 2:
        return np.zeros(len(guesses))
    by_class = (guesses == truth)[:, truth.argsort()]
    hits = np.add.reduceat(by_class, sizes.cumsum() - sizes, axis=1, dtype=np.int64)
    return np.asarray((hits / sizes).compress(sizes > 1, axis=1).mean(axis=1))
