"""Pruning by the rows that trials have trained on, where their reports fall inside a pass.

With a report every few batches, the same report means more training under a larger batch size.
Optuna's pruners compare only equal steps, so this applies their rules to other rivals: each trial
that got at least as far, with its last report that had no more rows than the one being judged.
"""

import math
import statistics
from bisect import bisect_right
from collections.abc import Sequence

from feedline.sweeps.events import Mode, Reported, cost
from feedline.sweeps.runs.study import TrialRecord
from feedline.sweeps.search.pruning_rule import PruningRule


def prunes_by_rows(
    rule: PruningRule, record: TrialRecord, event: Reported, others: Sequence[TrialRecord]
) -> bool | None:
    """Judge a report that `record` does not hold yet. None means that steps can be compared."""
    if not event.rows or not (event.in_pass or any(r.reports_in_pass for r in [record, *others])):
        return None
    if event.step < rule.grace or event.step <= record.furthest_step:
        return False
    rows, own = record.rows_with(event.rows), _cost(event.metrics[record.metric], record.mode)
    if rule.name == "asha":
        if not _reaches_a_rung(record, event.step, rule):
            return False
        rivals = [other for other in others if other is not record and other.state != "failed"]
        costs = sorted([own, *_costs_at(rows, rivals)])
        return own > costs[max(len(costs) // rule.reduction - 1, 0)]
    rivals = [other for other in others if other.state == "complete"]
    costs = _costs_at(rows, rivals) if len(rivals) >= rule.startup else []
    return bool(costs) and min(own, _cost(record.value, record.mode)) > statistics.median(costs)


def _reaches_a_rung(record: TrialRecord, step: int, rule: PruningRule) -> bool:
    previous, rung = _last_scored(record, step - 1), rule.grace
    while previous is not None and rung <= previous + 1:
        rung *= rule.reduction
    return rung <= step


def _costs_at(rows: int, rivals: Sequence[TrialRecord]) -> list[float]:
    costs = []
    for rival in rivals:
        if rival.rows and rival.rows[-1] >= rows:
            # A returned value is no point on the trial's learning curve.
            reports = bisect_right(rival.rows, rows, hi=len(rival.rows) - rival.returned)
            if (index := _last_scored(rival, reports)) is not None:
                costs.append(_cost(rival.history[index][rival.metric], rival.mode))
    return costs


def _last_scored(record: TrialRecord, reports: int) -> int | None:
    """Return the index of the last report with the metric, among the first `reports`."""
    return next((i for i in reversed(range(reports)) if record.metric in record.history[i]), None)


def _cost(value: float | None, mode: Mode) -> float:
    return math.inf if value is None else cost(value, mode)
