"""Finding what would break a sweep before it starts."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from feedline.common.formatting import counted, listed, short
from feedline.common.machine import usable_memory
from feedline.errors import (
    ArgumentError,
    ExperimentError,
    FeedlineError,
    ModelError,
    abridged,
    suggest,
)
from feedline.sweeps.engines.pool import WorkerDied, WorkerPool
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.settings.foreign import refuse_foreign_spaces
from feedline.sweeps.settings.spaces import Point
from feedline.tabular.encoding.schema import Fold, have_both_classes
from feedline.tabular.experiment.fusing import fusing_obstacle, largest_group
from feedline.tabular.experiment.jobs import Checked
from feedline.tabular.experiment.request import Request
from feedline.tabular.experiment.thresholds import describe_decisions, given_thresholds
from feedline.tabular.experiment.trials import config_for, derived_settings
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.scores import metric_names, truth_of

if TYPE_CHECKING:
    from feedline.tabular.encoding.cache import Prepared
    from feedline.tabular.training.findings import Probe

_GAIN_THAT_PAYS = 1.3
_NOT_COPIED = (
    "Trials run the run folder's copy of the code, which has only Python files beside it. "
    "Open other files by an absolute path, which may come from model.params."
)


@dataclass(frozen=True)
class Findings:
    """The outcome of trying the corners of the search space."""

    probes: list["Probe"]
    """The probes of the points that passed."""
    faults: list[FeedlineError]
    """Each different fault, with the parameters that caused it and its traceback as a note."""

    @property
    def notices(self) -> list[str]:
        return list(dict.fromkeys(text for probe in self.probes for text in probe.notices))

    def raise_faults(self) -> None:
        if self.faults:
            error = type(self.faults[0])("\n\n".join(map(str, self.faults)))
            error.__notes__ = self.faults[0].__notes__
            raise error


def check_corners(
    request: Request,
    folds: Sequence[Fold],
    pool: WorkerPool,
    seconds: float | None = None,
) -> Findings:
    """Try each choice and each end of a range, on one of the pool's workers."""
    experiment = request.experiment
    objective, metrics = experiment.objective, metric_names("val", folds[0].schema)
    for metric in objective.names:
        if metric not in metrics:
            found = f"these labels have no {metric!r}. {suggest(metric, metrics)}"
            key = "search.metric" if metric in objective.metrics else "search.constraints"
            raise ExperimentError(request.located(ExperimentError.at(key, found)))

    try:
        given_thresholds(experiment.search.threshold, folds[0].schema.labels)
    except ArgumentError as error:
        mistake = ExperimentError.at("search.threshold", str(error))
        raise ExperimentError(request.located(mistake)) from None

    _require_two_classes(request, folds)
    refuse_foreign_spaces(experiment.model.params, ("model", "params"))
    derived = derived_settings(experiment, folds[0])
    points = experiment.space.corner_points()
    configs = [config_for(experiment, derived, point, 0) for point in points]
    results = _checked(pool, configs, experiment.resources.workers, seconds)
    passed = [point for point, result in zip(points, results, strict=False) if not result.error]

    faults: dict[str, FeedlineError] = {}
    for point, result in zip(points, results, strict=False):
        if result.error is not None and str(result.error) not in faults:
            text = request.located(result.error)
            if result.missed_file and seconds is not None:
                text += f"\n{_NOT_COPIED}"
            fault = type(result.error)(_blame(point, passed) + text)
            fault.add_note(result.traceback)
            faults[str(result.error)] = fault
    probes = [result.probe for result in results if result.probe is not None]
    for name, doubt in (item for probe in probes for item in probe.doubts.items()):
        if name not in experiment.model.allow:
            raise ModelError(f"{doubt} If it is meant, list {name} under model.allow.")
    if any(probe.links != probes[0].links for probe in probes):
        raise ModelError(
            "The model's outputs are logits for some parameters and probabilities for others, or "
            "its loss reads them in different ways. Return the logits of a softmax in all cases."
        )
    # A model that always fails does so with other figures at each corner. One of them is enough.
    return Findings(probes, list(faults.values())[: None if probes else 1])


def _require_two_classes(request: Request, folds: Sequence[Fold]) -> None:
    """Validation rows of one class would choose the model that always predicts it."""
    labels = folds[0].schema.labels.values()
    if any(label.form == "number" for label in labels):
        return
    for fold in folds:
        for label in labels:
            truth = truth_of(fold.validation, label)[1]
            if have_both_classes(truth).any() if truth.ndim > 1 else len(np.unique(truth)) > 1:
                return
    found = (
        f"all validation rows have one class of {abridged([repr(each.name) for each in labels])}, "
        "so they cannot tell a good model from one that always predicts it. Split the rows in "
        "another way, hold out more for validation, or add rows of the other classes."
    )
    raise ExperimentError(request.located(ExperimentError.at("data.split", found)))


def _checked(
    pool: WorkerPool, configs: Sequence[TrialConfig], workers: int, seconds: float | None
) -> list[Checked]:
    """If a worker dies, try the configs singly until one passes, since a run needs its probe."""
    with suppress(WorkerDied):
        return list(pool.call("check", configs, workers, seconds))
    results: list[Checked] = []
    for config in configs:
        try:
            results += pool.call("check", [config], workers, seconds)
        except WorkerDied as death:
            results.append(Checked(None, ModelError(f"The model ended its worker ({death}).")))
        if results[-1].probe:
            break
    return results


def _blame(point: Point, passed: Sequence[Point]) -> str:
    """The parameters in which a failing point differs from the nearest one that passed."""
    differences = [
        {name: value for name, value in point.params.items() if other.params.get(name) != value}
        for other in passed
    ]
    blamed = min(differences, key=len, default=point.params)
    if not passed:
        return f"With {listed(blamed)}, as with all other parameters:\n" if blamed else ""
    names = ", ".join(f"{name}={short(value)}" for name, value in blamed.items())
    return f"With {names}:\n"


def describe_data(request: Request, prepared: "Prepared", observer: Observer) -> None:
    fold = prepared.folds[0]
    folds = f" in each of {len(prepared.folds)} folds" if len(prepared.folds) > 1 else ""
    cached = " (from the cache)" if prepared.cached else ""
    observer.note(
        f"Data{cached}: {counted(len(fold.schema.sources), 'input')}, "
        f"{len(fold.train):,} training and {len(fold.validation):,} validation rows{folds}, "
        f"{counted(len(fold.test), 'test row')}"
    )
    observer.note(f"Split: {prepared.summary['split']['reason']}")
    for notice in (*prepared.notices, *describe_decisions(fold.schema.labels, {})):
        observer.note(notice)
    for warning in filter(None, [*prepared.warnings, _memory_advice(request, prepared.folds)]):
        observer.warn(warning)


def _memory_advice(request: Request, folds: Sequence[Fold]) -> str | None:
    """A pointer to `train.blocks`, if shuffling would read the disk at random."""
    needed = sum(fold.train.nbytes for fold in folds)
    memory = usable_memory()
    if needed <= memory or request.experiment.train.blocks is not None:
        return None
    return (
        f"The training rows take {needed / 2**30:.1f} GiB, and {memory / 2**30:.1f} GiB of memory "
        "is free. Set train.blocks, for example to 65536, to shuffle without random disk reads."
    )


def fusing_advice(request: Request, folds: Sequence[Fold]) -> str | None:
    """What `search.fuse` would gain or lose, from timing a few steps in this process."""
    from feedline.sweeps.engines.distributed import DistributedContext
    from feedline.sweeps.engines.inline import in_foreground
    from feedline.tabular.training.fused.gain import gain
    from feedline.tabular.training.fused.group import batches_its_folds
    from feedline.tabular.training.fused.stack import why_not_fusable
    from feedline.tabular.training.variants import folds_of

    experiment, fuse = request.experiment, request.experiment.search.fuse
    derived = derived_settings(experiment, folds[0])
    config, trials = largest_group(experiment, derived, len(folds))
    models = trials * len(folds) * experiment.search.repeats
    is_batched = batches_its_folds(config, len(folds), experiment.resources.workers)
    if is_batched and trials == 1:
        return None
    if models == 1 or experiment.resources.workers > 1:
        return fusing_obstacle(experiment, derived, len(folds))
    with in_foreground(experiment.resources) as device:
        try:
            dist, batched = DistributedContext(device), models // trials if is_batched else 1
            fold = folds_of(config.variant, folds)[0]
            times = gain(config, models, fold, request.code, dist, batched)
        except Exception as error:
            return (
                f"search.fuse: the trials run unfused: {why_not_fusable(error)}." if fuse else None
            )
    measured = f"{models} fused models take a step {times:.1f} times as fast as unfused ones"
    if times >= _GAIN_THAT_PAYS:
        return f"search.fuse{' pays' if fuse else ': true would pay'}: {measured}."
    return f"search.fuse does not pay here: {measured}." if fuse else None
