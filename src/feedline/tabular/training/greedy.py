"""Ensemble selection: forward selection with replacement (Caruana et al., 2004).

It sees validation rows alone. As for a trial, a score is the mean over the folds and repeats, for
each of which the trials' models of that fold and repeat are averaged.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.data.table import Table
from feedline.sweeps.events import Metrics, cost
from feedline.tabular.training.metrics import MODES
from feedline.tabular.training.network import Network
from feedline.tabular.training.rescoring import Rescorer
from feedline.tabular.training.scores import label_metrics, metric_name, score, truth_of

_MOST_PICKS = 25
_PATIENCE = 5


def select(count: int, costs: Callable[[NDArray[Any]], Sequence[float]]) -> NDArray[np.float64]:
    """Return the weights of `count` candidates. The first is picked first, and wins ties.

    `costs` is given how often each has been picked, and tells for each what one more pick of it
    would cost. The result is the best of all steps, so it is never worse than the first alone.

    >>> def costs(picks):
    ...     return abs((picks @ [1, -2, 5] + np.array([1, -2, 5])) / (picks.sum() + 1))
    >>> (3 * select(3, costs)).tolist()
    [2.0, 1.0, 0.0]
    """
    picks = np.zeros(count)
    lowest = costs(picks)[0]
    picks[0] = 1
    best = picks.copy()
    while picks.sum() < min(best.sum() + _PATIENCE, _MOST_PICKS):
        found = costs(picks)
        pick = int(np.argmin(found))
        picks[pick] += 1
        if found[pick] < lowest:
            lowest, best = found[pick], picks.copy()
    return np.asarray(best / best.sum())


def mean_costs(mixers: Sequence["Mixer"], picks: NDArray[Any]) -> list[float]:
    """Return the `costs` of `select`, as means over the folds for which they are defined."""
    by_candidate = zip(*(mixer.costs(picks) for mixer in mixers), strict=True)
    defined = ([value for value in values if value is not None] for values in by_candidate)
    means = (statistics.fmean(values) if values else math.inf for values in defined)
    return [mean if math.isfinite(mean) else math.inf for mean in means]


class Mixer:
    """Scores weighted means of the candidates' `predictions` for one fold's validation rows.

    `network` is the best trial's for that fold. It gives the metric and the loss.
    """

    def __init__(
        self, network: Network, table: Table, predictions: Sequence[Mapping[str, NDArray[Any]]]
    ) -> None:
        self._schema, self._table, self._mode = network.schema, table, network.config.mode
        self._rescorer, self._thresholds = Rescorer(network, table), network.config.thresholds
        labels = network.schema.labels
        self._stacks = {name: np.stack([each[name] for each in predictions]) for name in labels}
        names: dict[str, tuple[str | None, str]] = {
            metric_name("val", self._schema, label, key): (label, key)
            for label in labels
            for key in MODES
        }
        names["val_loss"] = None, "loss"
        self._label, self._key = names[network.config.metric]

    def costs(self, picks: NDArray[Any]) -> list[float | None]:
        """Return the metric after one more pick of each candidate, signed so that less wins."""

        def means(label: str) -> NDArray[Any]:
            return np.asarray((self._sum(label, picks) + self._stacks[label]) / (picks.sum() + 1))

        if self._label is None or self._key == "loss":
            losses = self._rescorer.losses_of_each({name: means(name) for name in self._stacks})
            return [each.get(self._label) for each in losses]
        label = self._schema.labels[self._label]
        present, truth = truth_of(self._table, label)
        threshold = self._thresholds.get(label.name)
        values = (
            label_metrics(label, truth, mean[present], threshold)[self._key]
            for mean in means(label.name)
        )
        return [None if value is None else cost(value, self._mode) for value in values]

    def metrics(self, weights: NDArray[Any]) -> Metrics:
        """Return all validation metrics of the mean by `weights`, which sum to 1."""
        mean = {name: self._sum(name, weights) for name in self._stacks}
        losses = self._rescorer.losses(mean)
        return score("val", self._schema, self._table, mean, losses, self._thresholds)

    def _sum(self, label: str, weights: NDArray[Any]) -> NDArray[Any]:
        # A matrix product would go to BLAS, whose rounding depends on its number of threads.
        return np.asarray(np.einsum("c,c...->...", weights, self._stacks[label]))
