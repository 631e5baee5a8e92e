"""A sweep of an experiment, on the driver: encode, check, search, test."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from feedline.common.usercode import Code
from feedline.errors import ExperimentError, WorkFailed
from feedline.sweeps.engines.pool import WorkerDied, WorkerPool
from feedline.sweeps.events import Metrics
from feedline.sweeps.runs.checksums import Damaged
from feedline.sweeps.runs.folder import RunFolder, provenance
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.runs.released_digests import class_digest
from feedline.sweeps.runs.snapshot import edits, take_snapshot
from feedline.sweeps.runs.study import Study, TrialRecord, entry_for
from feedline.sweeps.search.sweep import retrain_if_damaged
from feedline.tabular.experiment.check import Findings, check_corners, describe_data
from feedline.tabular.experiment.ensembling import (
    ENSEMBLE_PREDICTIONS,
    EnsembleRecord,
    candidates,
    choose_ensemble,
    trained,
)
from feedline.tabular.experiment.fusing import fusing_obstacle
from feedline.tabular.experiment.jobs import TableJob, Tested
from feedline.tabular.experiment.manifest import TEST_PREDICTIONS, Manifest
from feedline.tabular.experiment.queue import TableQueue, is_fused
from feedline.tabular.experiment.request import Request
from feedline.tabular.experiment.results import TableResults
from feedline.tabular.experiment.settings import Experiment, differences
from feedline.tabular.experiment.trials import config_for, config_of, derived_settings
from feedline.tabular.training.scores import score_baseline, summarise

if TYPE_CHECKING:
    from feedline.tabular.encoding.cache import Prepared

_SECONDS_TO_CHECK = 2


class TableWorkload:
    runner = "feedline.tabular.experiment.runner:TableRunner"
    slow_imports: Sequence[str] = ("feedline.tabular.encoding.cache",)

    def __init__(self, request: Request) -> None:
        self._request = request
        self.settings: Experiment = request.experiment

    def open(self, folder: RunFolder) -> None:
        self._folder = folder
        self._stored = Manifest.read(folder) if folder.exists() else None
        if self._stored is None:
            snapshot = take_snapshot(self._request.code, self.settings.references())
            folder.write({folder.code / name: source for name, source in snapshot.files.items()})
        else:
            self._request = replace(self._request, resumes=folder)
        places = self._stored.places if self._stored else snapshot.places
        # Workers run the folder's copy of the code, which no edit during the sweep changes.
        self._code = Code(folder.code, places, self._request.code.objects)
        if self._stored and (changes := self._changes(self._stored)):
            raise folder.refusal(changes)

    def prepare(self, pool: WorkerPool, observer: Observer) -> TableResults:
        prepared = self._request.prepare(observer.progress)
        describe_data(self._request, prepared, observer)
        self._folds = prepared.folds
        pool.provide(prepared.folds, self._code)
        study = Study(
            self._folder, self.settings.search.metric, self.settings.mode, self.settings.unit
        )
        if self._stored is None:
            self._manifest = self._begin(prepared, self._check(pool, observer))
        else:
            self._manifest = self._resume(self._stored, prepared, study)
            needed = candidates(study, self._manifest)
            retrain_if_damaged(study, self._manifest.models_per_trial, observer, needed)
        self.settings = self._manifest.experiment
        if self._manifest != self._stored:
            self._manifest.write(self._folder)
        return TableResults(study, self.settings, self._manifest)

    def queue(self, study: Study, jobs: int, observer: Observer) -> TableQueue:
        if obstacle := fusing_obstacle(self.settings, self._manifest.derived, len(self._folds)):
            observer.warn(obstacle)
        return TableQueue(self._manifest, study, jobs, observer)

    def steps(self, record: TrialRecord | None = None) -> int:
        space = self.settings.space
        point = space.point(record.picks) if record else space.corner_points()[0]
        config = config_for(self.settings, self._manifest.derived, point, 0)
        return config.validations(self._folds, self.settings.resources.workers)

    def payload(self, records: Sequence[TrialRecord]) -> TableJob:
        configs = [config_of(record, self._manifest) for record in records]
        return TableJob(configs, bool(is_fused(records[0])))

    def finish(self, study: Study, pool: WorkerPool) -> None:
        if (best := study.best) is None:
            return
        with _surviving("tested the best trial"):
            self._test(best, study, pool)
        if self.settings.search.ensemble:
            with _surviving("made the ensemble"):
                self._ensemble(best, study, pool)

    def _test(self, best: TrialRecord, study: Study, pool: WorkerPool) -> None:
        path = self._folder.of(best) / TEST_PREDICTIONS
        if not len(self._folds[0].test) or (best.test is not None and self._is_intact(path)):
            return
        tested: Tested = pool.call("test", trained(study, self._manifest, best.number))
        self._folder.write({path: tested.predictions})
        baseline = self._baseline("test", self._manifest.default_loss)
        study.log([entry_for(best, "test", metrics=tested.metrics, baseline=baseline)])

    def _ensemble(self, best: TrialRecord, study: Study, pool: WorkerPool) -> None:
        path, has_test = self._folder.of(best) / ENSEMBLE_PREDICTIONS, len(self._folds[0].test)
        ensemble = EnsembleRecord.of(study)
        if ensemble and (not has_test or self._is_intact(path)):
            return
        ensemble = ensemble or choose_ensemble(study, self._manifest, pool)
        metrics = ensemble.metrics
        if has_test:
            trials = [trained(study, self._manifest, *each) for each in ensemble.weights.items()]
            tested: Tested = pool.call("test_ensemble", trials)
            self._folder.write({path: tested.predictions})
            metrics = metrics | tested.metrics
        values = {"members": ensemble.members(), "metrics": metrics, "spread": ensemble.spread}
        study.log([entry_for(best, "ensemble", **values)])

    def _is_intact(self, path: Path) -> bool:
        try:
            self._folder.intact(path)
        except Damaged:
            return False
        return True

    def _changes(self, stored: Manifest) -> list[str]:
        if changes := differences(stored.experiment, self.settings):
            return changes
        references = self.settings.references()
        kept, now = (take_snapshot(code, references) for code in (self._code, self._request.code))
        if changes := edits(kept, now):
            return changes
        is_same = stored.class_digest in (None, self._class_digest())
        return [] if is_same else ["the code of the model class"]

    def _class_digest(self) -> str | None:
        model = self._code.objects.get(self.settings.model.reference)
        return None if model is None else class_digest(model)

    def _check(self, pool: WorkerPool, observer: Observer) -> Findings:
        """Refuse a sweep that cannot work. One that fails for some parameters only may go on."""
        try:
            findings = check_corners(self._request, self._folds, pool, _SECONDS_TO_CHECK)
        except WorkerDied as death:
            observer.warn(f"A worker died while it checked the model ({death}).")
            return Findings([], [])
        if not findings.probes or any(isinstance(f, ExperimentError) for f in findings.faults):
            findings.raise_faults()
        for fault in findings.faults:
            observer.warn(f"The model is faulty for some parameters. {fault}")
        for warning in findings.warnings:
            observer.warn(warning)
        return findings

    def _begin(self, prepared: "Prepared", findings: Findings) -> Manifest:
        from feedline.tabular.encoding.encoders.fitted import save_folds

        with self._folder.writing():
            models = save_folds(prepared.encoders, self._folder.encoders)
        # A resume or a replay from the run folder takes these copies, and needs no hub.
        copies = {m.place_key: f"../{self._folder.encoders.name}/{m.copy_path}" for m in models}
        train, source = self.settings.train, self._request.source
        own_loss = any(probe.own_loss for probe in findings.probes)
        default_loss = not (train.loss or train.loss_weights or own_loss)
        return Manifest(
            experiment=self.settings,
            derived=derived_settings(self.settings, prepared.folds[0]),
            source=str(source) if isinstance(source, Path) else None,
            source_digest=prepared.source_digest,
            fingerprint=prepared.fingerprint,
            summary=prepared.summary,
            notices=prepared.notices,
            warnings=prepared.warnings,
            places={**self._code.places, **copies},
            class_digest=self._class_digest(),
            baseline=self._baseline("val", default_loss),
            default_loss=default_loss,
            **provenance(),
        )

    def _resume(self, stored: Manifest, prepared: "Prepared", study: Study) -> Manifest:
        """Take over what may differ from the first time: the trials, resources and data's path."""
        if prepared.fingerprint != stored.fingerprint:
            if prepared.source_digest == stored.source_digest:
                change = (
                    f"the encoding of the same data, since feedline {stored.versions['feedline']}"
                )
            else:
                change = f"the data: it is not what {stored.source or 'the frame'} held"
            raise self._folder.refusal([change])
        trials, source = max(self.settings.search.trials, len(study.trials)), self._request.source
        resumed = replace(stored, experiment=self.settings.with_overrides(trials=trials))
        return replace(resumed, source=str(source)) if isinstance(source, Path) else resumed

    def _baseline(self, split: str, with_loss: bool) -> Metrics:
        return summarise([score_baseline(split, fold, with_loss) for fold in self._folds])[0]


@contextmanager
def _surviving(task: str) -> Iterator[None]:
    try:
        yield
    except WorkerDied as death:
        raise WorkFailed(
            f"A worker died while it {task} ({death}). "
            "All trials are kept: run the same command again."
        ) from death
