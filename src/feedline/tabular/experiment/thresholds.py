"""Which labels get a decision threshold, and from where: the settings, the run or the caller."""

from collections.abc import Mapping
from numbers import Real
from typing import TypeAlias

from feedline.errors import ArgumentError, suggest
from feedline.sweeps.events import Metrics
from feedline.tabular.encoding.schema import Label, Schema
from feedline.tabular.experiment.settings import Experiment
from feedline.tabular.training.scores import metric_name
from feedline.tabular.training.thresholds import CRITERIA, Threshold

GivenThreshold: TypeAlias = float | Mapping[str, float] | None
"""The user gives one probability for all labels of two classes, or one for each of some labels."""


def trial_thresholds(experiment: Experiment, *, chooses: bool) -> dict[str, Threshold]:
    """Return `search.threshold` by label. If a run `chooses`, `search.metric` may stand for one."""
    search, labels = experiment.search, experiment.data.labels
    thresholds: dict[str, Threshold] = {
        label: metric
        for label in (labels if chooses else ())
        for metric in CRITERIA
        if search.metrics[0] == (f"val_{label}_{metric}" if len(labels) > 1 else f"val_{metric}")
    }
    if isinstance(search.threshold, dict):
        return thresholds | search.threshold
    return thresholds if search.threshold is None else dict.fromkeys(labels, search.threshold)


def chooses_threshold(experiment: Experiment, schema: Schema) -> bool:
    """Return whether a new run chooses the threshold of any label on the validation rows."""
    thresholds = trial_thresholds(experiment, chooses=True)
    binary = positive_classes(schema.labels)
    return any(isinstance(thresholds.get(name), str) for name in binary)


def thresholds_in(metrics: Metrics, schema: Schema) -> dict[str, float]:
    """Return the thresholds at which these validation metrics were taken, as means over folds."""
    found = {n: metrics.get(metric_name("val", schema, n, "threshold")) for n in schema.labels}
    return {name: value for name, value in found.items() if value is not None}


def given_thresholds(given: GivenThreshold, labels: Mapping[str, Label]) -> dict[str, float]:
    """Return the user's thresholds by label, once they are checked."""
    if given is None:
        return {}
    binary = [name for name, label in labels.items() if label.positive is not None]
    asked = given if isinstance(given, Mapping) else () if binary else labels
    if several := [name for name in asked if name in labels and labels[name].source]:
        raise ArgumentError(
            f"The multilabel {several[0]!r} takes no threshold. Its predictions are a probability "
            "for each task: compare those with a threshold of your own."
        )
    if not binary:
        raise ArgumentError("A threshold is for a label of two classes, and there is none.")
    thresholds = given if isinstance(given, Mapping) else dict.fromkeys(binary, given)
    for name, value in thresholds.items():
        if name not in binary:
            raise ArgumentError(
                f"There is a threshold for {name!r}, which is no label of two classes. "
                f"{suggest(str(name), binary)}"
            )
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
            raise ArgumentError(f"The threshold is {value!r}. Give a probability from 0 to 1.")
    return {name: float(value) for name, value in thresholds.items()}


def positive_classes(labels: Mapping[str, Label]) -> dict[str, str]:
    return {
        n: each.classes[each.positive] for n, each in labels.items() if each.positive is not None
    }


def describe_decisions(labels: Mapping[str, Label], thresholds: Mapping[str, float]) -> list[str]:
    """Return a sentence on each label of two classes, which names its positive class."""
    sentences = []
    for name, positive in positive_classes(labels).items():
        text = f"The positive class of {name!r} is {positive!r}"
        if name in thresholds:
            text += f", which is predicted from a probability of {thresholds[name]:.4g}"
        sentences.append(f"{text}.")
    return sentences
