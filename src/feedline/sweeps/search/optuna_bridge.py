"""A sweep's trials in Optuna's terms."""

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
from feedline.sweeps.events import Mode
from feedline.sweeps.runs.study import Study, TrialRecord
from feedline.sweeps.settings.spaces import Choice, Dimension, Int, SearchSpace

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


def new_study(mode: Mode, **options: Any) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(direction="maximize" if mode == "max" else "minimize", **options)
    finally:
        optuna.logging.set_verbosity(verbosity)


def distribution_of(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choice):
        return CategoricalDistribution(range(dimension.size))
    if isinstance(dimension, Int):
        return IntDistribution(dimension.low, dimension.high)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def distributions_of(record: TrialRecord, space: SearchSpace) -> dict[str, BaseDistribution]:
    distributions = {}

    def pick(key: str, dimension: Dimension) -> Any:
        distributions[key] = distribution_of(dimension)
        return record.picks[key]

    space.resolve(pick)
    return distributions


def frozen(
    record: TrialRecord, params: dict[str, Any], distributions: dict[str, BaseDistribution]
) -> FrozenTrial:
    values = (metrics.get(record.metric) for metrics in record.history)
    return optuna.trial.create_trial(
        state=STATES[record.state],
        value=record.value if record.state in ("complete", "pruned") else None,
        params=params,
        distributions=distributions,
        intermediate_values={e: value for e, value in enumerate(values, 1) if value is not None},
    )


def export_study(study: Study, space: SearchSpace, path: Path) -> None:
    """Write a journal file that optuna-dashboard and `optuna.load_study` open."""
    records = list(study.trials.values())
    shown = [{key: _plain(value) for key, value in record.params.items()} for record in records]
    searched = [distributions_of(record, space) for record in records]
    # A choice is picked by its index, but people want to see its values.
    ranges = {
        key: distribution
        for distributions in searched
        for key, distribution in distributions.items()
        if not isinstance(distribution, CategoricalDistribution)
    }
    values: dict[str, dict[Any, None]] = {}
    for params in shown:
        for key, value in params.items():
            values.setdefault(key, {})[value] = None
    every = {
        key: ranges[key]
        if all(record.picks.get(key) == record.params.get(key) for record in records)
        and key in ranges
        else CategoricalDistribution(list(values[key]))
        for key in values
    }
    storage = JournalStorage(JournalFileBackend(str(path)))
    exported = new_study(study.mode, storage=storage, study_name=study.folder.root.name)
    exported.add_trials(
        frozen(record, params, {key: every[key] for key in params})
        for record, params in zip(records, shown, strict=True)
    )


def _plain(value: Any) -> Any:
    return short(value) if isinstance(value, list | dict) else value
