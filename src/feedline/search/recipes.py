"""From a point of the search space to the recipe of a trial."""

import math
from collections.abc import Mapping
from typing import Any

from feedline.search.experiment import Experiment, Point
from feedline.search.ledger import Record
from feedline.search.manifest import Manifest
from feedline.training.recipe import Recipe


def derived_settings(experiment: Experiment, training_rows: int) -> dict[str, int]:
    """The batch size and the epochs for an experiment that gives none.

    An epoch gets about a hundred steps and a trial a few thousand, which is what a small model
    needs whether the table has hundreds of rows or millions.
    """
    batch_size = min(max(2 ** round(math.log2(training_rows / 100)), 32), 512)
    typical = experiment.corner_points()[0].train["batch_size"] or batch_size
    epochs = min(max(math.ceil(2000 / math.ceil(training_rows / typical)), 5), 40)
    return {"batch_size": batch_size, "epochs": epochs}


def recipe_for(
    experiment: Experiment,
    derived: Mapping[str, int],
    point: Point,
    number: int,
    *,
    control: bool = False,
) -> Recipe:
    settled: dict[str, Any] = {key: point.train[key] or derived[key] for key in derived}
    return Recipe(
        number=number,
        seed=experiment.seed,
        model=experiment.model.reference,
        params=point.model,
        optimizer_names=tuple(experiment.optimizer_names()),
        metric=experiment.search.metric,
        repeats=experiment.search.repeats,
        shuffle_labels=control,
        **point.train | settled,
    )


def recipe_of(record: Record, manifest: Manifest) -> Recipe:
    experiment, number = manifest.experiment, record.number
    point = experiment.point(record.picks)
    return recipe_for(experiment, manifest.derived, point, number, control=record.control)
