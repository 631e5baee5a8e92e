"""What "better" means in a sweep. Trials and their reports are compared only through this."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from feedline.sweeps.events import Metrics, Mode, cost

_Key = TypeVar("_Key")
Rank = tuple[float, ...]
"""How far some metrics are outside the constraints, and then their costs. Less is better."""


class Limit(NamedTuple):
    """A constraint on one metric. Both ends are allowed."""

    metric: str
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class Objective:
    """The metrics with their modes, and the constraints. The first metric decides the best."""

    metrics: tuple[str, ...]
    modes: tuple[Mode, ...]
    limits: tuple[Limit, ...] = ()

    @property
    def metric(self) -> str:
        return self.metrics[0]

    @property
    def mode(self) -> Mode:
        return self.modes[0]

    @property
    def names(self) -> list[str]:
        """All metrics that a trial must report."""
        return list(dict.fromkeys([*self.metrics, *(limit.metric for limit in self.limits)]))

    @property
    def has_several(self) -> bool:
        return len(self.metrics) > 1

    @property
    def is_plain(self) -> bool:
        """Whether the first metric is all that counts."""
        return not (self.has_several or self.limits)

    def cost(self, value: float | None) -> float:
        """A value of the first metric with the sign by which less is better. None is the worst."""
        return math.inf if value is None else cost(value, self.mode)

    def violation(self, metrics: Metrics, *, missing: float = math.inf) -> float:
        """The sum of the distances to the constraints. A metric that is absent adds `missing`."""
        total = 0.0
        for name, low, high in self.limits:
            if (value := metrics.get(name)) is not None:
                total += max(low - value, value - high, 0)
            else:
                total += math.inf if name in metrics else missing
        return total

    def report_rank(self, report: Metrics) -> Rank | None:
        """The key by which a trial's best report is chosen, or None if this one cannot be."""
        if (value := report.get(self.metric)) is None:
            return None
        return self.violation(report, missing=0), self.cost(value)

    def rank(self, metrics: Metrics, *, missing: float = math.inf) -> Rank:
        """The key by which trials are sorted. It begins with 0 if they may be the best."""
        pairs = zip(map(metrics.get, self.metrics), self.modes, strict=True)
        costs = [math.inf if value is None else cost(value, mode) for value, mode in pairs]
        return math.inf if math.inf in costs else self.violation(metrics, missing=missing), *costs


def front_of(ranks: Mapping[_Key, Rank]) -> list[_Key]:
    """Return those that meet the constraints and that no other beats, in the order of ranks.

    >>> front_of({"a": (0, 9, 1), "b": (0, 2, 5), "c": (0, 1, 5), "d": (0.1, 0, 0)})
    ['c', 'a']
    """
    front: list[_Key] = []
    for key in sorted(ranks, key=ranks.__getitem__):  # None is beaten by a later one.
        if ranks[key][0] == 0 and not any(_beats(ranks[k], ranks[key]) for k in reversed(front)):
            front.append(key)
    return front


def _beats(one: Rank, other: Rank) -> bool:
    return one != other and all(mine <= theirs for mine, theirs in zip(one, other, strict=True))


def times_beaten(ranks: Sequence[Rank]) -> list[int]:
    """Count for each the others that are nearer to the constraints, or that dominate it.

    >>> times_beaten([(0, 1, 5), (0, 2, 5), (0, 9, 1), (0.1, 0, 0)])
    [0, 1, 0, 3]
    """
    others = np.array(ranks)
    own = others[:, None]
    dominates = (others <= own).all(2) & (others < own).any(2)
    counts: list[int] = (dominates | (others[:, 0] < own[..., 0])).sum(1).tolist()
    return counts
