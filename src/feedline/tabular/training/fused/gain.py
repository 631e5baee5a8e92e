"""Measuring whether fusing would pay."""

import itertools
import time

from feedline.common.usercode import Code
from feedline.sweeps.engines.distributed import DistributedContext
from feedline.tabular.encoding.schema import Fold
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.fused.group import FusedTrials
from feedline.tabular.training.group import SingleTrial, TrialGroup

_STEPS = 20
_SECONDS = 1


def gain(
    config: TrialConfig,
    models: int,
    fold: Fold,
    code: Code,
    dist: DistributedContext,
    batched: int = 1,
) -> float:
    """Return how many times as fast this many models train fused as `batched` at a time."""
    configs = [
        config.model_copy(update={"number": number, "repeats": 1}) for number in range(models)
    ]
    part: TrialGroup = (
        FusedTrials(configs[:batched], [fold], code, dist)
        if batched > 1
        else SingleTrial(configs[0], [fold], code, dist)
    )
    in_turn = models / batched * _seconds_per_step(part, dist)
    return in_turn / _seconds_per_step(FusedTrials(configs, [fold], code, dist), dist)


def _seconds_per_step(group: TrialGroup, dist: DistributedContext) -> float:
    """Time the quickest of a few steps, which leaves out warming up and other programs."""
    times: list[list[float]] = []
    deadline = time.perf_counter() + _SECONDS

    def now() -> float:
        dist.synchronize()
        return time.perf_counter()

    def enough() -> bool:
        times[-1].append(now())
        steps = sum(len(epoch) - 1 for epoch in times)
        return steps >= _STEPS or (steps > 2 and times[-1][-1] > deadline)

    while True:
        times.append([now()])
        if not group.train(enough) or enough():
            return min(b - a for epoch in times for a, b in itertools.pairwise(epoch))
        group.validate()
