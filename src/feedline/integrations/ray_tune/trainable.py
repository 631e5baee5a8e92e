"""`fl.trainable`: an experiment for the user's own Ray Tune `Tuner`."""

from typing import Any

from feedline.common.usercode import Code
from feedline.data.sharing import with_parameters
from feedline.errors import ExperimentError
from feedline.sweeps.engines.assets import PortableAssets, WorkerAssets
from feedline.sweeps.engines.local import LocalBackend
from feedline.sweeps.engines.plan import WorkerPlan
from feedline.sweeps.engines.pool import WorkerPool
from feedline.sweeps.engines.ray import require_ray
from feedline.sweeps.engines.worker import WorkerSpec
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.runs.snapshot import take_snapshot
from feedline.tabular.experiment.check import describe_data
from feedline.tabular.experiment.jobs import TableData
from feedline.tabular.experiment.request import Request, Source
from feedline.tabular.experiment.script_values import ScriptModules, require_fresh_values
from feedline.tabular.experiment.workload import TableWorkload


def trainable(
    experiment: Source,
    *,
    data: Any = None,
    model: Any = None,
    epochs: int | None = None,
    seed: int | None = None,
    quiet: bool = False,
) -> Any:
    """A class for `ray.tune.Tuner` whose step ends at the next validation, with checkpoints.

    The arguments are those of `fl.tune`. The data is encoded now, and held once per node until the
    class's `close()` or the end of this process. Its `search_space()` gives the experiment's
    ranges and choices in Tune's terms, for `param_space`.

    A trial's config sets values by their dotted names, such as `train.optimizer.lr`, within the
    experiment's ranges or not. A searched value that it leaves out takes the middle of its range.
    The key `trial` picks the initial weights, as a trial's number does in a sweep; the default is
    0. Of `search`, only `metric`, `folds` and `repeats` apply: Tune does the searching.
    """
    require_ray("fl.trainable", tune=True)
    from feedline.integrations.ray_tune.trial import trial_class

    request = Request.of(experiment, data=data, model=model)
    request = request.with_overrides(epochs=epochs, seed=seed)
    settings, observer = request.experiment, Observer(quiet=quiet)
    if settings.resources.workers > 1:
        found = (
            f"it is {settings.resources.workers}, but a trainable's trial has one worker. "
            "Set it to 1, or use fl.tune."
        )
        raise ExperimentError(request.located(ExperimentError.at("resources.workers", found)))
    snapshot = take_snapshot(request.code, settings.references())
    _require_fresh_values(request)
    prepared = request.with_overrides(ensemble=False).prepare(observer.progress)  # No final fit.
    describe_data(request, prepared, observer)
    code = Code(places=snapshot.places, objects=request.code.objects)
    assets = PortableAssets(WorkerAssets(prepared.folds, code).pickled(), snapshot.files)
    return with_parameters(trial_class(settings), assets=assets)


def _require_fresh_values(request: Request) -> None:
    """Tune's actors import the user's modules afresh, so compare them with a worker's import."""
    found = (ScriptModules.of(request.code, each) for each in request.experiment.references())
    if imported := [modules for modules in found if modules.names]:
        plan = WorkerPlan()
        with WorkerPool(LocalBackend(WorkerSpec(TableWorkload.runner, plan), gpus=0), plan) as pool:
            pool.provide(TableData(()), request.code)
            for modules in imported:
                require_fresh_values(modules, pool)
