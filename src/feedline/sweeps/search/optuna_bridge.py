"""A sweep's trials in Optuna's terms."""

import math
import sys
import warnings
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from feedline.common.formatting import short
from feedline.sweeps.events import Metrics, Mode
from feedline.sweeps.runs.study import Study, TrialRecord
from feedline.sweeps.settings.spaces import Choice, Dimension, Int, SearchSpace, middle

WINDOW = 200
"""Optuna's samplers and pruners read every trial of their study at each call. So that a long sweep
does not slow down, a study is cut back to this many trials whenever it has twice as many."""

STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "unfinished": TrialState.RUNNING,
}


def lagged_window(number: int, lag: int) -> range:
    """The trials whose results trial `number` uses under `search.lag`, whatever the timing."""
    end = max(number - lag + 1, 0)
    return range(max(end // WINDOW - 1, 0) * WINDOW, end)


def new_study(*modes: Mode, **options: Any) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        directions: list[Any] = ["maximize" if mode == "max" else "minimize" for mode in modes]
        return optuna.create_study(directions=directions, **options)
    finally:
        optuna.logging.set_verbosity(verbosity)


def distribution_of(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choice):
        return CategoricalDistribution(range(dimension.size))
    if isinstance(dimension, Int):
        return IntDistribution(dimension.low, dimension.high, dimension.log, dimension.step)
    return FloatDistribution(dimension.low, dimension.high, dimension.log, dimension.step)


def distributions_of(record: TrialRecord, space: SearchSpace) -> dict[str, BaseDistribution]:
    """Return the distribution of each of the record's `all_picks`."""
    asked = (suggestion.parameter for suggestion in record.suggestions.values())
    distributions = {each.key: distribution_of(each.dimension) for each in asked}
    picks = record.all_picks

    def pick(key: str, dimension: Dimension) -> Any:
        if key not in picks:  # The trial began before the space changed.
            return middle(dimension)
        distributions[key] = distribution_of(dimension)
        return picks[key]

    space.resolve(pick)
    return distributions


def steps_of(record: TrialRecord) -> dict[int, Metrics]:
    """Return the reports by their number, or those in Optuna's form by the step that they name."""
    named = zip(record.named_steps, record.history, strict=True)
    return {at: row for at, row in named if at is not None} or dict(enumerate(record.history, 1))


def frozen(
    record: TrialRecord, params: dict[str, Any], distributions: dict[str, BaseDistribution]
) -> FrozenTrial:
    objective, state = record.objective, STATES[record.state]
    metrics = {record.metric: record.value} if objective.is_plain else record.metrics
    values = [value for name in objective.metrics if (value := metrics.get(name)) is not None]
    has_values = len(values) == len(objective.metrics) and record.state in ("complete", "pruned")
    if record.state == "complete" and not has_values:
        state = TrialState.FAIL
    # Optuna takes no reports with several metrics.
    steps = {} if objective.has_several else steps_of(record)
    curve = {step: v for step, row in steps.items() if (v := row.get(record.metric)) is not None}
    violation = objective.violation(metrics, missing=0 if record.state == "pruned" else math.inf)
    return optuna.trial.create_trial(
        state=state,
        values=values if has_values else None,
        params=params,
        distributions=distributions,
        intermediate_values=curve,
        user_attrs=record.user_attrs,
        constraints={"violation": min(violation, sys.float_info.max)} if objective.limits else None,
    )


def export_study(study: Study, space: SearchSpace, path: Path) -> None:
    """Write a journal file that optuna-dashboard and `optuna.load_study` open."""
    records, objective = list(study.trials.values()), study.objective
    shown = [{key: _plain(value) for key, value in record.params.items()} for record in records]
    ranges = [_ranges_of(record, space) for record in records]
    for name in dict.fromkeys(name for params in shown for name in params):
        having = [i for i, params in enumerate(shown) if name in params]
        found = [ranges[i].get(name) for i in having]
        # A choice is picked by its index, but people want to see its values.
        if None in found or len({(type(each), each and each.log) for each in found}) > 1:
            values = CategoricalDistribution(list(dict.fromkeys(shown[i][name] for i in having)))
            for i in having:
                ranges[i][name] = values
    storage = JournalStorage(JournalFileBackend(str(path)))
    exported = new_study(*objective.modes, storage=storage, study_name=study.folder.root.name)
    if objective.has_several:
        with warnings.catch_warnings(action="ignore"):  # Optuna calls this experimental.
            exported.set_metric_names(list(objective.metrics))
    exported.add_trials(
        frozen(record, params, own)
        for record, params, own in zip(records, shown, ranges, strict=True)
    )


def _ranges_of(record: TrialRecord, space: SearchSpace) -> dict[str, Any]:
    """Return the distributions of the parameters that were drawn from a range, by their name."""
    names = {each.parameter.key: name for name, each in record.suggestions.items()}
    picks, ranges = record.all_picks, {}
    for key, distribution in distributions_of(record, space).items():
        name = names.get(key, key.removeprefix("params."))
        is_range = not isinstance(distribution, CategoricalDistribution)
        if is_range and record.params.get(name) == picks[key]:
            ranges[name] = distribution
    return ranges


def _plain(value: Any) -> Any:
    return short(value) if isinstance(value, list | dict) else value
