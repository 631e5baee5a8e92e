"""A sweep from start to end: encode, check, search, test."""

import platform
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from feedline import __version__
from feedline.encoding.schema import Fold
from feedline.errors import ExperimentError, WorkFailed
from feedline.experiment.check import Findings, check_corners, memory_advice
from feedline.experiment.fusing import fusing_obstacle
from feedline.experiment.manifest import Manifest
from feedline.experiment.request import Request
from feedline.experiment.resuming import digest_of_class, require_same_data, require_same_experiment
from feedline.experiment.trials import config_of, derived_settings
from feedline.search.engines import Engine, EngineOptions, WorkerDied, open_engine
from feedline.search.events import Metrics
from feedline.search.folder import TEST_PREDICTIONS, RunFolder
from feedline.search.formatting import counted
from feedline.search.jobs import Setting, Tested, TestTask
from feedline.search.observer import Observer
from feedline.search.signals import stopped_by_signals
from feedline.search.snapshot import take_snapshot
from feedline.search.study import Study, entry_for
from feedline.search.sweep import Sweep
from feedline.search.timer import checkpoint_seconds
from feedline.training.scores import score_baseline, summarise
from feedline.usercode import Code

if TYPE_CHECKING:
    from feedline.encoding.cache import Prepared

_SECONDS_TO_CHECK = 2
_NOT_COPIED = (
    "Trials run the run folder's copy of the code, which has only Python files beside it. "
    "Open other files by an absolute path, which may come from model.params."
)


def run_sweep(request: Request, out: Path, options: EngineOptions, observer: Observer) -> None:
    """Begin the sweep in `out`, or go on with it, until it is finished."""
    folder, experiment = RunFolder(out), request.experiment
    checkpoint_seconds()  # A bad value is refused here, and not by every worker's death.
    with stopped_by_signals(), folder.locked():
        manifest = folder.manifest() if folder.exists() else None
        if manifest is None:
            snapshot = take_snapshot(request.code, experiment.references())
            folder.write({folder.code / name: source for name, source in snapshot.files.items()})
            places = snapshot.places
        else:
            require_same_experiment(folder, manifest, request)
            places = manifest.places

        with open_engine(options, experiment) as engine:
            prepared = request.prepare(observer.progress)
            describe_data(request, prepared, observer)
            # Workers run the folder's copy of the code, which no edit during the sweep changes.
            code = Code(folder.code, places, request.code.objects)
            engine.provide(Setting(prepared.folds, code, experiment.resources.cpus))
            study = folder.study(experiment.search.metric, experiment.mode)
            if manifest is None:
                findings = _quick_check(request, prepared.folds, code, engine, observer)
                manifest = _begin(folder, request, prepared, places, findings)
            else:
                require_same_data(folder, manifest, prepared)
                manifest = _resume(folder, manifest, request, study)

            sweep = Sweep(folder, manifest, study, observer, engine.jobs)
            _announce(folder, manifest, study, engine, observer)
            with stopped_by_signals(sweep.stop):
                engine.run(sweep)
            _test_best(folder, manifest, study, prepared.folds, engine)


def describe_data(request: Request, prepared: "Prepared", observer: Observer) -> None:
    fold = prepared.folds[0]
    folds = f" in each of {len(prepared.folds)} folds" if len(prepared.folds) > 1 else ""
    cached = " (from the cache)" if prepared.cached else ""
    observer.note(
        f"Data{cached}: {counted(len(fold.schema.inputs), 'input')}, "
        f"{len(fold.train):,} training and {len(fold.validation):,} validation rows{folds}, "
        f"{counted(len(fold.test), 'test row')}"
    )
    for notice in prepared.notices:
        observer.note(notice)
    for warning in filter(None, [*prepared.warnings, memory_advice(request, prepared.folds)]):
        observer.warn(warning)


def _quick_check(
    request: Request, folds: Sequence[Fold], code: Code, engine: Engine, observer: Observer
) -> Findings:
    """Refuse a sweep that cannot work. One that fails for some parameters only may go on."""
    try:
        findings = check_corners(request, folds, engine.perform, _SECONDS_TO_CHECK)
    except WorkerDied as death:
        observer.warn(f"A worker died while it checked the model ({death}).")
        return Findings([], [])
    for fault in findings.faults:
        if "FileNotFoundError" in str(fault) and str(code.root.resolve()) in str(fault):
            fault.args = (f"{fault}\n{_NOT_COPIED}",)
    if not findings.probes or any(isinstance(f, ExperimentError) for f in findings.faults):
        findings.raise_faults()
    for fault in findings.faults:
        observer.warn(f"The model is faulty for some parameters. {fault}")
    for warning in findings.warnings:
        observer.warn(warning)
    return findings


def _begin(
    folder: RunFolder,
    request: Request,
    prepared: "Prepared",
    places: dict[str, str],
    findings: Findings,
) -> Manifest:
    experiment = request.experiment
    default_loss = not (experiment.train.loss or experiment.train.loss_weights) and not any(
        probe.own_loss for probe in findings.probes
    )
    manifest = Manifest(
        experiment=experiment,
        derived=derived_settings(experiment, len(prepared.folds[0].train)),
        source=str(request.source) if isinstance(request.source, Path) else None,
        source_digest=prepared.source_digest,
        fingerprint=prepared.fingerprint,
        summary=prepared.summary,
        notices=prepared.notices,
        warnings=prepared.warnings,
        places=places,
        class_digest=digest_of_class(request),
        baseline=_baseline("val", prepared.folds, default_loss),
        default_loss=default_loss,
        versions={
            "feedline": __version__,
            "torch": version("torch"),
            "numpy": version("numpy"),
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
        },
        created=datetime.now(UTC).isoformat(timespec="seconds"),
    )
    with folder.writing():
        for index, encoders in enumerate(prepared.encoders):
            (folder.encoders / str(index)).mkdir(parents=True)
            encoders.save(folder.encoders / str(index))
    folder.write_manifest(manifest)
    return manifest


def _resume(folder: RunFolder, manifest: Manifest, request: Request, study: Study) -> Manifest:
    """Take over what may differ from the first time: the trials, resources and data's place."""
    trials = max(request.experiment.search.trials, len(study.trials))
    resumed = replace(manifest, experiment=request.experiment.with_overrides(trials=trials))
    if isinstance(request.source, Path):
        resumed = replace(resumed, source=str(request.source))
    if resumed != manifest:
        folder.write_manifest(resumed)
    return resumed


def _announce(
    folder: RunFolder, manifest: Manifest, study: Study, engine: Engine, observer: Observer
) -> None:
    trials = manifest.experiment.trial_count
    done = sum(record.state != "unfinished" for record in study.trials.values())
    if study.trials:
        observer.note(f"Resuming {folder.path}: {done:,} of {counted(trials, 'trial')} finished")
    else:
        observer.note(
            f"Running {counted(trials, 'trial')}, {engine.jobs} at once, in {folder.path}"
        )
    if obstacle := fusing_obstacle(manifest.experiment, manifest.derived):
        observer.warn(obstacle)
    observer.begin(study, trials)


def _test_best(
    folder: RunFolder,
    manifest: Manifest,
    study: Study,
    folds: Sequence[Fold],
    engine: Engine,
) -> None:
    best = study.best
    if best is None:
        cause = next(record for record in study.trials.values() if record.state == "failed")
        raise WorkFailed(
            f"No trial completed. Trial {cause.number} failed: {cause.error}\n"
            f"To look into it: feedline replay {folder.path} --trial {cause.number} --debug"
        )
    if best.test is not None or not len(folds[0].test):
        return
    config = config_of(best, manifest)
    task = TestTask(config, folder.weights(best, len(config.members(len(folds)))))
    try:
        tested: Tested = engine.perform(task)
    except WorkerDied as death:
        raise WorkFailed(
            f"A worker died while it tested the best trial ({death}). "
            "All trials are kept: run the same command again."
        ) from death
    folder.write({folder.of(best) / TEST_PREDICTIONS: tested.predictions})
    baseline = _baseline("test", folds, manifest.default_loss)
    folder.append([entry_for(best, "test", metrics=tested.metrics, baseline=baseline)])


def _baseline(split: str, folds: Sequence[Fold], with_loss: bool) -> Metrics:
    return summarise([score_baseline(split, fold, with_loss) for fold in folds])[0]
