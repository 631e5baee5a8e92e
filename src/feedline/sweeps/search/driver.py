"""A sweep from start to end: prepare, search, finish."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from feedline.common.formatting import counted
from feedline.errors import ArgumentError, ModelError, WorkFailed
from feedline.sweeps.engines import open_pool
from feedline.sweeps.engines.options import EngineOptions
from feedline.sweeps.engines.pool import WorkerPool
from feedline.sweeps.runs.file_watch import FileWatch
from feedline.sweeps.runs.folder import RunFolder
from feedline.sweeps.runs.observer import Observer, scores_of
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.resuming import RunStart
from feedline.sweeps.runs.study import TrialRecord
from feedline.sweeps.runs.timer import checkpoint_seconds
from feedline.sweeps.search.callbacks import FunctionCallbacks, sorted_callbacks
from feedline.sweeps.search.keeping import WeightKeeper
from feedline.sweeps.search.signals import stopped_by_signals
from feedline.sweeps.search.sweep import Listener, Sweep, retry_failures
from feedline.sweeps.search.workload import Workload


def run_sweep(
    workload: Workload,
    out: Path,
    options: EngineOptions,
    observer: Observer,
    callbacks: Any = (),
    *,
    accept_changes: bool,
    retry_failed: bool = False,
) -> Results:
    """Begin the sweep in `out`, or continue it, until it is finished or its time is up."""
    results_type, settings = workload.results_type, workload.settings
    folder = RunFolder(out, results_type.manifest_type.folders)
    functions, tunes = sorted_callbacks(callbacks)
    if tunes and options.engine != "ray":
        raise ArgumentError("A Tune callback needs the ray engine. Add --engine ray.")
    checkpoint_seconds()  # A bad value is refused here, and not by every worker's death.
    with workload, stopped_by_signals(), folder.locked(), ExitStack() as stack:
        start = RunStart(folder, results_type, settings, workload.code, accept_changes)
        pool = stack.enter_context(open_pool(options, workload, observer))
        results = workload.prepare(start, pool, observer)
        study, plain = results.study, FunctionCallbacks(functions, results)
        listeners: list[Listener] = [plain] if functions else []
        if tunes:
            from feedline.sweeps.engines.ray.callbacks import TuneCallbacks

            listeners.append(stack.enter_context(TuneCallbacks(tunes, folder.root)))
        if keeper := settings.search.keep and WeightKeeper(workload, study, settings.search.keep):
            listeners.append(keeper)
        retry_failures(study, every=retry_failed)
        _announce(results, pool.plan.jobs, observer)
        files = FileWatch(start.files)
        sweep = Sweep(workload, study, files, pool.plan.jobs, observer, listeners)
        with files:
            _run_jobs(sweep, pool, files)
        if sweep.refusal:
            raise ModelError(sweep.refusal)
        if sweep.outage:
            raise _machine_failed(sweep.outage)
        if (best := study.best) is not None:
            if (metrics := workload.finish(pool)) is not None:
                plain.call(best, metrics)
            if keeper:
                keeper.discard()
            if queue := workload.closing_queue():
                sweep.close_with(queue)
                _run_jobs(sweep, pool, files)
        elif not results.remaining:
            raise _no_trial_completed(results)
        if results.pending:
            observer.note(f"{results.pending} to go. The same command continues the sweep.")
        if failures := sum(record.machine_failed for record in study.trials.values()):
            observer.warn(
                f"{counted(failures, 'trial')} failed for a cause that may lie in the machine, so "
                "the best trial may be missing. Run the same command again to retry."
            )
    return results


def _run_jobs(sweep: Sweep, pool: WorkerPool, files: FileWatch) -> None:
    with stopped_by_signals(sweep.stop):
        pool.run(sweep)
        while sweep.is_suspended:  # By now, all trials have told which files they wrote.
            if changes := files.changes():
                raise _files_changed(changes)
            sweep.is_suspended = False
            pool.run(sweep)


def _announce(results: Results, jobs: int, observer: Observer) -> None:
    study, search, path = results.study, results.settings.search, results.folder.path
    trials = None if search.is_open_ended else results.trial_count
    all_trials = counted(trials, "trial") if trials else f"trials for {search.time}"
    if study.trials:
        finished = f"of {all_trials} finished" if trials else f"finished, and more {all_trials}"
        observer.note(f"Resuming {path}: {study.finished:,} {finished}")
    else:
        observer.note(f"Running {all_trials}, {jobs} at once, in {path}")
    observer.begin(study, trials)


def _files_changed(changes: list[str]) -> WorkFailed:
    listing = "".join(f"\n  {change}" for change in changes)
    return WorkFailed(
        f"The data changed while the sweep ran, so the sweep has stopped. What changed:{listing}\n"
        "Undo the change and run the same command again. To continue with the new data, or if "
        "your trials write that file, pass accept_changes=True, or --accept-changes."
    )


def _machine_failed(records: list[TrialRecord]) -> WorkFailed:
    return WorkFailed(
        f"{len(records)} trials in a row failed for a cause that may lie in the machine, so the "
        f"sweep has stopped. Trial {records[-1].number}: {records[-1].error}\n"
        "Run the same command again to retry them and continue."
    )


def _no_trial_completed(results: Results) -> WorkFailed:
    records = list(results.study.trials.values())
    if complete := [record for record in records if record.state == "complete"]:
        nearest = min(complete, key=results.study.rank)
        return WorkFailed(
            f"No trial has a value of each metric and meets the constraints. The nearest is trial "
            f"{nearest.number}: {scores_of(nearest)}. Run more trials, or widen the space."
        )
    cause = next((record for record in records if record.state == "failed"), None)
    if cause is None:
        return WorkFailed("No trial completed: all were pruned. Run more, or use no pruner.")
    return WorkFailed(
        f"No trial completed. Trial {cause.number} failed: {cause.error}\n"
        f"To look into it: {results.how_to_replay(cause.number)}"
    )
