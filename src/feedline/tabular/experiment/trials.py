"""Turning a point of the search space into the config of a trial."""

from collections.abc import Mapping
from typing import Any

from feedline.sweeps.runs.study import TrialRecord
from feedline.sweeps.settings.spaces import Point
from feedline.tabular.encoding.choices import SECTION
from feedline.tabular.encoding.schema import Fold
from feedline.tabular.experiment.manifest import TableManifest
from feedline.tabular.experiment.settings import Experiment
from feedline.tabular.experiment.settings.defaults import default_length
from feedline.tabular.experiment.study import CONTROL
from feedline.tabular.experiment.thresholds import trial_thresholds
from feedline.tabular.training.config import TrialConfig


def derived_settings(experiment: Experiment, fold: Fold) -> dict[str, int]:
    """Choose the batch size, the epochs and the patience for an experiment that gives none."""
    model, train = experiment.model.reference, experiment.space.corner_points()[0].values["train"]
    return default_length(model, len(fold.train), fold.schema.row_cost, train)


def config_for(
    experiment: Experiment,
    derived: Mapping[str, int],
    point: Point,
    number: int,
    *,
    control: bool = False,
) -> TrialConfig:
    train, objective = point.values["train"], experiment.objective
    settled: dict[str, Any] = {key: train[key] or derived[key] for key in derived}
    if isinstance(train["optimizer"], str):
        settled["optimizer"] = {"name": train["optimizer"]}
    data, variant = experiment.data, experiment.data.variant(point.values.get(SECTION, {}))
    inputs = (c for n, c in (data.inputs or {}).items() if variant.get(data.column_of(n), n) == n)
    return TrialConfig(
        number=number,
        seed=experiment.seed,
        model=experiment.model.reference,
        params=point.values["model.params"],
        variant=variant,
        states_shapes=any(column.shape for column in inputs),
        optimizer_names=tuple(experiment.optimizer_names()),
        metric=objective.metric,
        mode=objective.mode,
        limits=objective.limits,
        thresholds=trial_thresholds(experiment, chooses=False),
        repeats=experiment.search.repeats,
        shuffle_labels=control,
        **train | settled,
    )


def config_of(record: TrialRecord, manifest: TableManifest) -> TrialConfig:
    experiment, number = manifest.settings_of(record), record.number
    point = manifest.point_of(record)
    config = config_for(experiment, manifest.derived, point, number, control=record.kind == CONTROL)
    thresholds = trial_thresholds(experiment, chooses=manifest.chooses_thresholds)
    return config.model_copy(update={"thresholds": thresholds, "links": manifest.links})
