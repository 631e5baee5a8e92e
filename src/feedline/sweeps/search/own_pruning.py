"""The pruners' rules, for the comparisons that Optuna's pruners cannot make.

Those compare one metric, and only at equal steps. With a report every few batches, the same report
means more training under a larger batch size. So here a rival is each trial that got at least as
far, with its last report that had no more rows than the one being judged. With several metrics or
with constraints, trials are ordered by the number of rivals that beat them.
"""

import statistics
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from feedline.sweeps.events import Metrics, Reported
from feedline.sweeps.objective import times_beaten
from feedline.sweeps.runs.study import TrialRecord
from feedline.sweeps.search.pruning_rule import PruningRule


def counts_rows(record: TrialRecord, event: Reported, others: Sequence[TrialRecord]) -> bool:
    """Whether reports fall inside a pass, so that equal steps may be unlike."""
    return bool(event.rows) and (event.in_pass or any(r.reports_in_pass for r in [record, *others]))


def prunes_by_rows(
    rule: PruningRule, record: TrialRecord, event: Reported, others: Sequence[TrialRecord]
) -> bool:
    """Judge a report that `record` does not hold yet, by its one metric."""
    cost, metric = record.objective.cost, record.metric
    takes_best = rule.name == "asha" and event.at is None
    costs = [
        min(cost(row.get(metric)) for row in rival.history[0 if takes_best else last : last + 1])
        for rival, last in _rivals(rule, record, event, others)
    ]
    own = cost(event.metrics[metric])
    if takes_best or rule.name == "median":
        own = min(own, cost(record.value))
    return bool(costs) and _is_behind(rule, own, costs)


def prunes_by_front(
    rule: PruningRule, record: TrialRecord, event: Reported, others: Sequence[TrialRecord]
) -> bool:
    """Judge such a report by all that the objective names. One that no rival beats is spared."""
    objective, own = record.objective, _known(record, event.step - 1) | event.metrics
    if not own.keys() >= set(objective.metrics):
        return False
    # In doubt the trial meets its constraints, and its rivals do not.
    ranks = [objective.rank(own, missing=0)]
    for rival, index in _rivals(rule, record, event, others):
        known = _known(rival, index + 1)
        if rival.state == "complete" and len(known) < len(objective.names):
            known = rival.metrics | known
        ranks.append(objective.rank(known))
    beaten, *theirs = times_beaten(ranks)
    return beaten > 0 and _is_behind(rule, beaten, theirs)


def _is_behind(rule: PruningRule, own: float, others: list[float] | list[int]) -> bool:
    if rule.name == "median":
        return own > statistics.median(others)
    every = sorted([own, *others])
    return own > every[max(len(every) // rule.reduction - 1, 0)]


def _known(record: TrialRecord, reports: int) -> Metrics:
    """Return the last value of each of the objective's metrics among the first `reports`."""
    found = {name: _last_with(name, record, reports) for name in record.objective.names}
    return {name: record.history[index][name] for name, index in found.items() if index is not None}


def _rivals(
    rule: PruningRule, record: TrialRecord, event: Reported, others: Sequence[TrialRecord]
) -> Iterator[tuple[TrialRecord, int]]:
    """Yield each trial that the report is compared with, and the index of its matching report."""
    if event.step < rule.grace or event.step <= record.furthest_step:
        return
    if rule.name == "asha":
        is_due = _reaches_a_rung(record, event.step, rule)
        rivals = [other for other in others if other is not record and other.state != "failed"]
    else:
        rivals = [other for other in others if other.state == "complete"]
        is_due = len(rivals) >= rule.startup
    rows = record.rows_with(event.rows or 0) if counts_rows(record, event, others) else None
    for rival in rivals if is_due else ():
        # A returned value is no point on the trial's learning curve.
        length = len(rival.history) - rival.returned
        if rows is not None:
            got_there = bool(rival.rows) and rival.rows[-1] >= rows
            reports = bisect_right(rival.rows, rows, hi=length) if got_there else 0
        elif event.at is not None and rule.name == "median":
            reports = rival.named_steps.index(event.at) + 1 if event.at in rival.named_steps else 0
        else:
            reports = event.step if event.step <= length else 0
        if (index := _last_with(rival.metric, rival, reports)) is not None:
            yield rival, index


def _reaches_a_rung(record: TrialRecord, step: int, rule: PruningRule) -> bool:
    previous, rung = _last_with(record.metric, record, step - 1), rule.grace
    while previous is not None and rung <= previous + 1:
        rung = rule.rung_after(rung)
    return rung <= step


def _last_with(metric: str, record: TrialRecord, reports: int) -> int | None:
    """Return the index of the last report with the metric, among the first `reports`."""
    indices = range(len(record.history))[:reports]
    return next((i for i in reversed(indices) if metric in record.history[i]), None)
