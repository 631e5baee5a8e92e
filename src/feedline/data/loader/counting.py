"""Weighing micro-batches by what the loss averages over, such as tokens."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from feedline.data.loader.devices import BatchStream
from feedline.data.loader.failures import FailedBatch
from feedline.data.loader.passes import Pass
from feedline.data.loader.ranks import exchange
from feedline.data.order.steps import Step
from feedline.errors import ArgumentError, DataError


def counted(feed: BatchStream, this: Pass, count: Callable[[Any], Any], group: Any) -> BatchStream:
    """Hold back each global batch until its total is known, and give `this` each batch's weight.

    If a rank fails to make or to count a micro-batch, the whole global batch fails on all ranks.
    """
    world_size = this.layout.world_size
    for parts in _global_batches(feed):
        failed = next((batch for _, batch in parts if isinstance(batch, FailedBatch)), None)
        try:
            counts = [] if failed else [_count(count, *part) for part in parts]
        except Exception as error:
            failed = FailedBatch(error)
        totals = exchange(math.nan if failed else math.fsum(counts), world_size, group)
        if math.isnan(total := math.fsum(totals)):
            step, rank = parts[-1][0], list(map(math.isnan, totals)).index(True)
            elsewhere = f"Rank {rank} failed at step {step.step}, so all ranks leave that step out."
            yield step, failed or FailedBatch(DataError(elsewhere))
            continue
        for own in counts:
            this.weight = own * world_size / total if total else 0.0
            yield parts.pop(0)


def _global_batches(feed: BatchStream) -> Iterator[list[tuple[Step, Any]]]:
    parts = []
    for step, batch in feed:
        parts.append((step, batch))
        if step.sync:
            yield parts
            parts = []


def _count(count: Callable[[Any], Any], step: Step, batch: Any) -> float:
    if not step.weight:  # A filler.
        return 0.0
    value = count(batch)
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ArgumentError(
            f"count returned {value!r:.80} at step {step.step}. It must return one number of 0 or "
            "more for a batch, such as (batch['labels'] != -100).sum()."
        )
    return number
