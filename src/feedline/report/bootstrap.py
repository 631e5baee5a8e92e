"""Bootstrap intervals, which tell how far a metric would move on other rows of the same kind."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.sweeps.events import Metrics

_FEWEST_ROWS = 10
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
    measure: Callable[[NDArray[Any]], Metrics], observed: Metrics, plan: BootstrapPlan, seed: int
) -> dict[str, tuple[float, float]]:
    """Return 95% percentile intervals of what `measure` makes of an array of row numbers.

    Resamples of fewer than all rows scatter more widely, by the square root of the ratio. Their
    scatter is narrowed by that and laid around `observed`: the m-out-of-n bootstrap. A metric that
    is often undefined gets no interval, and a handful of rows get none at all.
    """
    if plan.rows < _FEWEST_ROWS:
        return {}
    rng = np.random.default_rng(seed)
    samples = [measure(rng.integers(plan.rows, size=plan.drawn)) for _ in range(plan.resamples)]
    found = {}
    for name in samples[0]:
        values = [v for sample in samples if (v := sample[name]) is not None and math.isfinite(v)]
        if (centre := observed.get(name)) is None or len(values) < _DEFINED_SHARE * len(samples):
            continue
        ends = np.quantile(values, [0.025, 0.975])
        if plan.drawn < plan.rows:
            ends = centre + (ends - np.median(values)) * math.sqrt(plan.drawn / plan.rows)
        found[name] = float(ends[0]), float(ends[1])
    return found
