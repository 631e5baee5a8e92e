"""The difference between two runs' metrics, on the test rows that both held out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.order import derive_seed
from feedline.report.bootstrap import intervals
from feedline.report.evidence import Predictions, measure_of, plan_for, predictions_of
from feedline.sweeps.events import Metrics
from feedline.sweeps.runs.checksums import Damaged
from feedline.tabular.encoding.schema import Label
from feedline.tabular.experiment.results import TableResults
from feedline.tabular.training.metrics import MODES

_READING_OF_CELLS = {"decimal", "day_first", "missing", "not_missing", "infinity"}
"""These settings under `data.read` can change which rows have a label, but not what a row is."""
_ROUNDING = 1e-6
"""A numeric label is stored as float32, in each run's own scale."""


class Unpaired(Exception):
    """The message says why two runs have no paired difference."""


@dataclass(frozen=True)
class Paired:
    rows: int
    held_out: tuple[int, int]
    """Each run has so many test rows with the label."""
    clusters: dict[str, int]
    """The rows were resampled in so many groups, stretches of time or sets of equal rows."""
    first: Metrics
    second: Metrics
    difference: Metrics
    """The second run's metrics minus the first's."""
    intervals: dict[str, tuple[float, float]]


def shared_labels(first: TableResults, second: TableResults) -> list[str]:
    """Return the labels of both runs, if both were tested on rows of the same data."""
    for run in (first, second):
        if not run.manifest.summary["rows"]["test"]:
            raise Unpaired(f"{run.folder.path} has no test rows.")
        if run.study.best is None or run.study.test is None:
            raise Unpaired(f"{run.folder.path} has not been tested yet.")
    if first.manifest.source_digest != second.manifest.source_digest:
        raise Unpaired("The runs have different data.")
    if not (names := [name for name in first.schema.labels if name in second.schema.labels]):
        raise Unpaired("The runs have no label in common.")
    return names


def pair(first: TableResults, second: TableResults, name: str) -> Paired:
    """Compare the runs by one of their `shared_labels`. Each keeps its own decision threshold."""
    label, other = first.schema.labels[name], second.schema.labels[name]
    if label.classes != other.classes:
        raise Unpaired("The label has different classes in the two runs.")
    if label.positive != other.positive:
        raise Unpaired("The label has another positive class in each run.")
    a, b = _predictions(first, label), _predictions(second, other)
    in_a, in_b = _shared_rows(first, second, a, b)
    truth = a.truth[in_a]
    scale = max(np.abs(truth - each.mean).max() for each in (label, other))
    tolerance = _ROUNDING * scale if label.form == "number" else 0
    if np.abs(truth - b.truth[in_b]).max() > tolerance:
        raise Unpaired("The label has different values in the two runs' test rows.")

    sides = (first, a, in_a), (second, b, in_b)
    measures = [
        measure_of(label, truth, each.predicted[rows], run.thresholds.get(name))
        for run, each, rows in sides
    ]

    def differences(rows: NDArray[Any]) -> Metrics:
        one, two = (measure(rows) for measure in measures)
        return {metric: _minus(two[metric], one[metric]) for metric in one if metric in MODES}

    groupings = [
        (_name_of_clusters(run), each.clusters[rows])
        for run, each, rows in sides
        if each.clusters is not None
    ]
    if groupings[1:] and np.array_equal(groupings[0][1], groupings[1][1]):
        del groupings[1]
    every, plan = np.arange(len(truth)), plan_for(label, len(truth))
    observed, seed = differences(every), derive_seed(0, "bootstrap", name)
    ways: list[NDArray[Any] | None] = [clusters for _, clusters in groupings]
    found = [intervals(differences, observed, plan, seed, way) for way in ways or [None]]
    bounds = {
        metric: (min(each[metric][0] for each in found), max(each[metric][1] for each in found))
        for metric in observed
        if all(metric in each for each in found)
    }
    # An earlier release did not store the groups, and single rows would give too narrow a range.
    if not ways and any(run.manifest.experiment.data.split.group for run in (first, second)):
        bounds = {}
    counts = {kind: len(np.unique(clusters)) for kind, clusters in groupings}
    scores = measures[0](every), measures[1](every)
    return Paired(len(truth), (len(a.truth), len(b.truth)), counts, *scores, observed, bounds)


def _predictions(run: TableResults, label: Label) -> Predictions:
    try:
        predictions = predictions_of(run, label)
    except Damaged as error:
        raise Unpaired(str(error)) from error
    if predictions is None:
        raise Unpaired(f"{run.folder.path} has no finite test predictions for the label.")
    return predictions


def _shared_rows(
    first: TableResults, second: TableResults, a: Predictions, b: Predictions
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return where the rows that both runs held out are in `a` and in `b`."""
    if a.rows is not None and b.rows is not None:
        if not _number_rows_alike(first, second):
            raise Unpaired(
                "The runs read the data differently, or left out different rows without a label, "
                "so their rows cannot be matched."
            )
        _, in_a, in_b = np.intersect1d(a.rows, b.rows, return_indices=True)
        if not len(in_a):
            raise Unpaired("The runs have no test row in common.")
        return in_a, in_b
    # Equal labels prove nothing: all stratified splits of a table sorted by class have them.
    is_same_split = _what_decides_the_split(first) == _what_decides_the_split(second)
    if not is_same_split or len(a.truth) != len(b.truth):
        run = first if a.rows is None else second
        raise Unpaired(
            f"The runs may have different test rows, and {run.folder.path} has not stored which "
            "rows it held out."
        )
    return np.arange(len(a.truth)), np.arange(len(a.truth))


def _number_rows_alike(*runs: TableResults) -> bool:
    """A row's number counts the rows before it that have one of the run's labels."""
    has_all = not any(run.manifest.summary["unlabelled"] for run in runs)
    one, other = (
        (
            run.manifest.first_format,
            run.manifest.experiment.data.read.model_dump(
                exclude=_READING_OF_CELLS if has_all else None
            ),
            has_all or set(run.schema.labels),
        )
        for run in runs
    )
    return one == other


def _what_decides_the_split(run: TableResults) -> list[Any]:
    manifest = run.manifest
    data = manifest.experiment.data.model_dump(exclude={"path"})
    # The first category label stratifies the split, so the order of the labels counts.
    return [data, list(data["labels"]), manifest.experiment.seed, manifest.first_format]


def _name_of_clusters(run: TableResults) -> str:
    return str(run.manifest.summary.get("split", {}).get("clusters", "groups"))


def _minus(value: float | None, other: float | None) -> float | None:
    return None if value is None or other is None else float(value - other)
