"""Bootstrap intervals, which tell how far a metric would move on other rows of the same kind."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.sweeps.events import Metrics

_FEWEST_ROWS, _FEWEST_CLUSTERS = 10, 5
_FEWEST_CLUSTERS_DRAWN = 50
_DEFINED_SHARE = 0.9


@dataclass(frozen=True)
class BootstrapPlan:
    rows: int
    drawn: int
    """One resample draws this many rows. Fewer than all bound the cost of a large test set."""
    resamples: int

    @classmethod
    def affordable(cls, rows: int, cost: int) -> "BootstrapPlan":
        """Plan a bootstrap of bounded cost. The metrics sort `cost` values for each row.

        >>> BootstrapPlan.affordable(5000, cost=2)
        BootstrapPlan(rows=5000, drawn=5000, resamples=1000)
        >>> BootstrapPlan.affordable(1_000_000, cost=100)
        BootstrapPlan(rows=1000000, drawn=10000, resamples=200)
        """
        drawn = min(rows, 1_000_000 // cost)
        # Each sort also has a fixed price, about that of a thousand values.
        work = cost * (drawn + 1000)
        return cls(rows, drawn, 1000 if work <= 30_000 else 500 if work <= 100_000 else 200)


def intervals(
    measure: Callable[[NDArray[Any]], Metrics],
    observed: Metrics,
    plan: BootstrapPlan,
    seed: int,
    clusters: NDArray[Any] | None = None,
) -> dict[str, tuple[float, float]]:
    """Return 95% percentile intervals of what `measure` makes of an array of row numbers.

    Rows with the same number in `clusters` depend on each other, and are drawn together.

    Resamples of fewer than all rows scatter more widely, by the square root of the ratio. Their
    scatter is narrowed by that and laid around `observed`: the m-out-of-n bootstrap. A metric that
    is often undefined gets no interval, and a handful of rows or clusters get none at all.
    """
    sampler = _Rows(plan) if clusters is None else _Clusters(plan, clusters)
    if plan.rows < _FEWEST_ROWS or sampler.count < _FEWEST_CLUSTERS:
        return {}
    rng = np.random.default_rng(seed)
    samples = [measure(sampler.draw(rng)) for _ in range(plan.resamples)]
    found = {}
    for name in samples[0]:
        values = [v for sample in samples if (v := sample[name]) is not None and math.isfinite(v)]
        if (centre := observed.get(name)) is None or len(values) < _DEFINED_SHARE * len(samples):
            continue
        ends = np.quantile(values, [sampler.tail, 1 - sampler.tail])
        if sampler.drawn < sampler.count:
            ends = centre + (ends - np.median(values)) * math.sqrt(sampler.drawn / sampler.count)
        found[name] = float(ends[0]), float(ends[1])
    return found


class _Rows:
    """A resample has `drawn` of the `count` rows, and an interval leaves out `tail` at each end."""

    def __init__(self, plan: BootstrapPlan) -> None:
        self.count, self.drawn, self.tail = plan.rows, plan.drawn, 0.025

    def draw(self, rng: np.random.Generator) -> NDArray[Any]:
        return rng.integers(self.count, size=self.drawn)


class _Clusters:
    """This draws whole clusters as `_Rows` draws rows, and thins them if they are too large."""

    def __init__(self, plan: BootstrapPlan, clusters: NDArray[Any]) -> None:
        self._rows = clusters.argsort(kind="stable")
        self._sizes = np.unique(clusters, return_counts=True)[1]
        self._starts = self._sizes.cumsum() - self._sizes
        self.count = len(self._sizes)
        affordable = self.count * plan.drawn // plan.rows
        self.drawn = min(max(affordable, _FEWEST_CLUSTERS_DRAWN), self.count)
        self._share = min(plan.drawn * self.count / (plan.rows * self.drawn), 1)

    @property
    def tail(self) -> float:
        """Few clusters understate their own scatter, so the interval grows as Student's t does."""
        z, freedom = NormalDist().inv_cdf(0.975), self.count - 1
        t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
        return NormalDist().cdf(-t * math.sqrt(self.count / freedom))

    def draw(self, rng: np.random.Generator) -> NDArray[Any]:
        chosen = rng.integers(self.count, size=self.drawn)
        kept = np.ceil(self._sizes[chosen] * self._share).astype(np.int64)
        places = np.arange(kept.sum()) - np.repeat(kept.cumsum() - kept, kept)
        if self._share < 1:  # Take one row from each of `kept` equal parts of a cluster.
            steps = np.repeat(self._sizes[chosen] / kept, kept)
            places = ((places + rng.random(len(places))) * steps).astype(np.int64)
        return np.asarray(self._rows[np.repeat(self._starts[chosen], kept) + places])
