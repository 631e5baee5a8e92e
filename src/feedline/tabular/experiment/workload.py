"""A sweep of an experiment, on the driver: encode, check, search, test, fit on all rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feedline.common.identity import Summary, identify_as
from feedline.common.moves import Moves
from feedline.common.usercode import Code
from feedline.errors import DataError, ExperimentError, ModelError, RunError, WorkFailed
from feedline.sweeps.engines.assets import WorkerAssets
from feedline.sweeps.engines.pool import WorkerDied, WorkerPool
from feedline.sweeps.events import Metrics
from feedline.sweeps.runs.checksums import Damaged
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.runs.resuming import RunStart
from feedline.sweeps.runs.study import TrialRecord, entry_for
from feedline.sweeps.runs.upgrade import follows_script
from feedline.sweeps.script.global_options import Options
from feedline.sweeps.search.sweep import retrain_if_damaged
from feedline.sweeps.search.workload import Workload
from feedline.tabular.experiment.check import Findings, check_corners, describe_data
from feedline.tabular.experiment.ensembling import (
    ENSEMBLE_PREDICTIONS,
    EnsembleRecord,
    candidates,
    choose_ensemble,
    trained,
)
from feedline.tabular.experiment.final_fit import FinalQueue, final_config, refit_if_damaged
from feedline.tabular.experiment.fusing import fusing_obstacle
from feedline.tabular.experiment.jobs import TableData, TableJob, Tested
from feedline.tabular.experiment.manifest import TEST_PREDICTIONS, TableManifest, encoders_in
from feedline.tabular.experiment.queue import TableQueue, is_fused
from feedline.tabular.experiment.request import Request
from feedline.tabular.experiment.results import TableResults
from feedline.tabular.experiment.script_values import (
    ScriptModules,
    options_for_users_code,
    require_fresh_values,
)
from feedline.tabular.experiment.settings import Experiment
from feedline.tabular.experiment.study import FINAL_FIT
from feedline.tabular.experiment.thresholds import thresholds_in
from feedline.tabular.experiment.trials import config_for, config_of, derived_settings
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.scores import score_baseline, summarise

if TYPE_CHECKING:
    from feedline.tabular.encoding.cache import Prepared

_SECONDS_TO_CHECK = 2


class TableWorkload(Workload):
    runner = "feedline.tabular.experiment.runner:TableRunner"
    slow_imports = ("feedline.tabular.encoding.cache",)
    results_type = TableResults
    settings: Experiment

    def __init__(self, request: Request) -> None:
        super().__init__()
        self._request, self.settings, self.code = request, request.experiment, request.code
        self._options: Options = {}

    def prepare(
        self, start: RunStart[TableResults], pool: WorkerPool, observer: Observer
    ) -> TableResults:
        self._folder, source = start.folder, self._request.source
        if start.stored:
            self._request = replace(self._request, resumes=start.folder)
        prepared = self._request.prepare(observer.progress)
        start.folder.restrict_to(self._request.files())
        describe_data(self._request, prepared, observer)
        # Other data is never accepted, since the models of all trials share the stored encoders.
        if start.stored and (change := _change_of_data(start.stored.manifest, prepared)):
            raise start.refusal([change])
        if start.stored and _means_something_else(start.stored, prepared):
            raise start.refusal(
                ["the data: its classes or features have other names, or its numbers other units"]
            )
        self._folds, places = prepared.folds, start.store_code()
        self._final = prepared.final.fold if prepared.final else None
        references = self.settings.references() if follows_script(start.first_format) else ()
        imported = [ScriptModules.of(self.code, reference) for reference in references]
        data = TableData(self._folds, self._final)
        pool.provide(data, Code(self._folder.code, places, self.code.objects))
        model = self.code.objects.get(self.settings.model.reference)
        if follows_script(start.first_format):
            self._follow_script(pool, imported)
        start.check_identity(partial(self._identity, pool, bool(start.stored)), model, observer)

        path = str(source) if isinstance(source, Path) else None
        if start.stored:
            links = start.stored.manifest.links
            if start.revises and self._check(pool, observer).probes[0].links != links:
                raise start.refusal(["whether the model's outputs are logits or probabilities"])
            results = start.commit(source=path or start.stored.manifest.source)
        else:
            own = self._begin(prepared, places, self._check(pool, observer))
            results = start.commit(source=path, **own)
        self._manifest, self._study = manifest, study = results.manifest, results.study
        retrain_if_damaged(study, candidates(study, manifest), manifest.models_per_trial, observer)
        refit_if_damaged(study, observer)
        return results

    def prepare_replay(self, results: TableResults, observer: Observer) -> WorkerAssets:
        self._manifest = results.manifest
        hint = "A replay needs the training data. If it has moved, give it with --data."
        try:
            prepared = self._request.prepare(observer.progress)
        except DataError as error:
            raise DataError(f"{error} {hint}") from error
        if _change_of_data(results.manifest, prepared):
            raise RunError(f"The data is not what {results.folder.path} was tuned on. {hint}")
        return WorkerAssets(TableData(prepared.folds), self.code)

    def queue(self, jobs: int, observer: Observer) -> TableQueue:
        manifest = self._manifest
        if obstacle := fusing_obstacle(manifest.experiment, manifest.derived, len(self._folds)):
            observer.warn(obstacle)
        return TableQueue(manifest, self._study, jobs, observer)

    def steps(self, record: TrialRecord | None = None) -> int:
        if record and record.kind == FINAL_FIT and (steps := self._config(record).stop_after):
            return steps
        point = (
            self._manifest.point_of(record) if record else self.settings.space.corner_points()[0]
        )
        config = config_for(self.settings, self._manifest.derived, point, 0)
        return config.validations(self._folds, self.settings.resources.workers)

    def payload(self, records: Sequence[TrialRecord]) -> TableJob:
        configs = list(map(self._config, records))
        return TableJob(configs, bool(is_fused(records[0])), options=self._options)

    def _config(self, record: TrialRecord) -> TrialConfig:
        if record.kind != FINAL_FIT:
            return config_of(record, self._manifest)
        assert self._final is not None
        trial = self._study.trials[record.number]
        return final_config(trial, self._manifest, self._folds, self._final)

    def needed(self) -> list[TrialRecord]:
        """Any candidate may join the ensemble, until that was chosen after the last trial."""
        results = TableResults(self._manifest, self._study)
        if (ensemble := results.ensemble) is None or results.remaining:
            return candidates(self._study, self._manifest)
        return [self._study.trials[number] for number in ensemble.weights]

    def finish(self, pool: WorkerPool) -> Metrics | None:
        best, was_tested = self._study.best, self._study.test is not None
        assert best is not None
        with _worker_must_survive("shuffled the best trial's inputs"):
            self._importance(best, pool)
        with _worker_must_survive("tested the best trial"):
            self._test(best, pool)
        if self.settings.search.ensemble:
            with _worker_must_survive("made the ensemble"):
                self._ensemble(best, pool)
        return None if was_tested else self._study.test

    def closing_queue(self) -> FinalQueue | None:
        # An ensemble that the remaining trials will replace is not worth the time.
        goes_on = TableResults(self._manifest, self._study).remaining
        if goes_on and not self._manifest.experiment.search.is_open_ended:
            return None
        return FinalQueue(self._manifest, self._study) if self._manifest.final_fit else None

    def _importance(self, best: TrialRecord, pool: WorkerPool) -> None:
        study = self._study
        if "importance" in best.attrs or len(self._folds[0].schema.sources) == 1:
            return
        trial = trained(study, self._manifest, best.number)
        try:
            found = pool.call("importance", trial)
        except WorkerDied:
            raise
        except (ModelError, WorkFailed) as error:  # A model may insist that its inputs agree.
            study.log([entry_for(best, "importance", labels={}, error=str(error))])
        else:
            labels = {label: asdict(each) for label, each in found.items()}
            study.log([entry_for(best, "importance", labels=labels)])

    def _test(self, best: TrialRecord, pool: WorkerPool) -> None:
        study, path = self._study, self._folder.of(best) / TEST_PREDICTIONS
        if not len(self._folds[0].test) or (study.test is not None and self._is_intact(path)):
            return
        thresholds = thresholds_in(best.metrics, self._folds[0].schema)
        tested: Tested = pool.call("test", trained(study, self._manifest, best.number), thresholds)
        self._folder.write({path: tested.predictions})
        baseline = self._baseline("test", self._manifest.default_loss)
        study.log([entry_for(best, "test", metrics=tested.metrics, baseline=baseline)])

    def _ensemble(self, best: TrialRecord, pool: WorkerPool) -> None:
        study, path = self._study, self._folder.of(best) / ENSEMBLE_PREDICTIONS
        ensemble, has_test = EnsembleRecord.of(study), len(self._folds[0].test)
        if ensemble and (not has_test or self._is_intact(path)):
            return
        ensemble = ensemble or choose_ensemble(study, self._manifest, pool)
        metrics = ensemble.metrics
        if has_test:
            trials = [trained(study, self._manifest, *each) for each in ensemble.weights.items()]
            thresholds = thresholds_in(metrics, self._folds[0].schema)
            tested: Tested = pool.call("test_ensemble", trials, thresholds)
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

    def _follow_script(self, pool: WorkerPool, imported: list[ScriptModules]) -> None:
        """Have the user's code run as in the script, or refuse."""
        if self.settings.training_references():
            self._options = options_for_users_code()
        for modules in imported:
            if modules.names:
                with _worker_must_survive(f"imported {modules.reference}"):
                    require_fresh_values(modules, pool)

    def _identity(self, pool: WorkerPool, resumes: bool, moves: Moves | None) -> Summary:
        """Identify the user's code that training runs, before any call can change its variables."""
        objects, identity = self.code.objects, Summary({}, [], {}, set())
        for reference in self.settings.training_references():
            is_model = reference == self.settings.model.reference
            name = "the model" if is_model else "the augmentation"
            try:
                if reference in objects:
                    found = identify_as({name: objects[reference]}, moves).summary()
                else:  # Only a worker imports the user's files.
                    with _worker_must_survive(f"imported {reference}"):
                        found = pool.call("identify", name, reference, moves)
            except (ModelError, WorkFailed):
                if resumes:
                    raise
                continue  # `_check` explains the fault.
            suffix = "" if is_model else f" in {reference}"
            identity.parts.update({part + suffix: digest for part, digest in found.parts.items()})
            identity.texts.extend(found.texts)
            identity.files.update(found.files)
            identity.covered.update(found.covered)
        return identity

    def _check(self, pool: WorkerPool, observer: Observer) -> Findings:
        """Refuse a sweep that cannot work. One that fails for some parameters only may run."""
        findings = check_corners(self._request, self._folds, pool, _SECONDS_TO_CHECK)
        if not findings.probes or any(isinstance(f, ExperimentError) for f in findings.faults):
            findings.raise_faults()
        for fault in findings.faults:
            observer.warn(f"The model is faulty for some parameters. {fault}")
        for notice in findings.notices:
            observer.note(notice)
        return findings

    def _begin(
        self, prepared: "Prepared", places: dict[str, str], findings: Findings
    ) -> dict[str, Any]:
        """Save the encoders, and return the fields of a new `TableManifest`."""
        from feedline.tabular.encoding.encoders.fitted import save_folds
        from feedline.tabular.encoding.reading.genome import place_key

        encoders, train = encoders_in(self._folder), self.settings.train
        with self._folder.writing():
            final = prepared.final.encoders if prepared.final else None
            models = save_folds(prepared.encoders, encoders, self._folder.denied, final)
        # A resume or a replay from the run folder takes these copies, and needs no hub.
        copies = {m.place_key: f"../{encoders.name}/{m.copy_path}" for m in models}
        genomes = (each.genome for each in prepared.encoders[0].saved.windows.values())
        copies |= {place_key(genome.name): genome.path for genome in genomes}
        own_loss = any(probe.own_loss for probe in findings.probes)
        default_loss = not (train.loss or train.loss_weights or own_loss)
        return {
            "places": places | copies,
            "derived": derived_settings(self.settings, prepared.folds[0]),
            "source_digest": prepared.source_digest,
            "fingerprint": prepared.fingerprint,
            "summary": prepared.summary,
            "notices": prepared.notices,
            "warnings": prepared.warnings,
            "links": dict(findings.probes[0].links),
            "baseline": self._baseline("val", default_loss),
            "default_loss": default_loss,
            "final_fit": final is not None,
        }

    def _baseline(self, split: str, with_loss: bool) -> Metrics:
        return summarise([score_baseline(split, fold, with_loss) for fold in self._folds])[0]


def _change_of_data(stored: TableManifest, prepared: "Prepared") -> str | None:
    if prepared.fingerprint == stored.fingerprint:
        return None
    if prepared.source_digest == stored.source_digest:
        return f"the encoding of the same data, since feedline {stored.versions['feedline']}"
    return f"the data: it is not what {stored.source or 'the frame'} held"


def _means_something_else(stored: TableResults, prepared: "Prepared") -> bool:
    """Whether new rows would be misread, although the training rows are encoded as before."""
    from feedline.tabular.encoding.encoders.saved import Saved

    if prepared.source_digest == stored.manifest.source_digest:
        return False
    return (
        Saved.load(encoders_in(stored.folder) / "0").meaning != prepared.encoders[0].saved.meaning
    )


@contextmanager
def _worker_must_survive(task: str) -> Iterator[None]:
    try:
        yield
    except WorkerDied as death:
        raise WorkFailed(
            f"A worker died while it {task} ({death}). "
            "All trials are kept: run the same command again."
        ) from death
