"""A sweep from start to end: prepare, search, finish."""

from contextlib import ExitStack
from pathlib import Path

from feedline.errors import WorkFailed
from feedline.search.engines import EngineOptions, open_pool
from feedline.search.folder import RunFolder
from feedline.search.formatting import counted
from feedline.search.observer import Observer
from feedline.search.signals import stopped_by_signals
from feedline.search.study import Study
from feedline.search.sweep import Sweep
from feedline.search.timer import checkpoint_seconds
from feedline.search.workload import Workload


def run_sweep(workload: Workload, out: Path, options: EngineOptions, observer: Observer) -> None:
    """Begin the sweep in `out`, or go on with it, until it is finished."""
    folder = RunFolder(out)
    checkpoint_seconds()  # A bad value is refused here, and not by every worker's death.
    with stopped_by_signals(), folder.locked(), ExitStack() as stack:
        workload.open(folder)
        pool = stack.enter_context(open_pool(options, workload, observer))
        listeners = []
        if options.callbacks:
            from feedline.search.engines.ray.callbacks import TuneCallbacks

            listeners.append(TuneCallbacks(options.callbacks, folder.root))
        study = workload.prepare(pool, observer)
        for listener in listeners:
            stack.enter_context(listener)
        _announce(study, workload.settings.trial_count, pool.plan.jobs, observer)
        sweep = Sweep(workload, study, pool.plan.jobs, observer, listeners)
        with stopped_by_signals(sweep.stop):
            pool.run(sweep)
        _require_best(study)
        workload.finish(study, pool)


def _announce(study: Study, trials: int, jobs: int, observer: Observer) -> None:
    path, all_trials = study.folder.path, counted(trials, "trial")
    if study.trials:
        observer.note(f"Resuming {path}: {study.finished:,} of {all_trials} finished")
    else:
        observer.note(f"Running {all_trials}, {jobs} at once, in {path}")
    observer.begin(study, trials)


def _require_best(study: Study) -> None:
    if study.best is None:
        cause = next(record for record in study.trials.values() if record.state == "failed")
        raise WorkFailed(
            f"No trial completed. Trial {cause.number} failed: {cause.error}\n"
            f"To look into it: feedline replay {study.folder.path} --trial {cause.number} --debug"
        )
