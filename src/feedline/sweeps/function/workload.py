"""A sweep of the user's function, on the driver."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import takewhile
from typing import Any

from feedline.common.identity import CODE, Identity, digests_of_globals, identify
from feedline.common.usercode import Code, module_sources, own_path, pickled_by_value
from feedline.data.order import derive_seed
from feedline.data.sharing.handle import share_named
from feedline.errors import WorkFailed
from feedline.sweeps.engines.pool import WorkerPool
from feedline.sweeps.function.jobs import FunctionJob, SharedFunction
from feedline.sweeps.function.request import FunctionRequest, innermost, name_of
from feedline.sweeps.function.results import FunctionManifest, FunctionResults
from feedline.sweeps.function.settings import FunctionExperiment
from feedline.sweeps.runs.folder import RunFolder, provenance
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.runs.snapshot import Snapshot, edits, take_snapshot
from feedline.sweeps.runs.study import Study, TrialRecord
from feedline.sweeps.search.queue import TrialQueue
from feedline.sweeps.search.replay import replay, trial_to_replay
from feedline.sweeps.search.sweep import retrain_if_damaged

_FAILURES_THAT_STOP = 5
_ACCEPT = "To go on regardless, pass accept_changes=True, or --accept-changes."


class FunctionWorkload(ExitStack):
    """The shared function lasts until this is closed."""

    runner = "feedline.sweeps.function.runner:FunctionRunner"
    slow_imports: Sequence[str] = ()

    def __init__(self, request: FunctionRequest, *, accept_changes: bool = False) -> None:
        super().__init__()
        self._request, self._accept_changes = request, accept_changes
        self.settings: FunctionExperiment = request.experiment

    def open(self, folder: RunFolder) -> None:
        self._folder, self._stored = folder, None
        self._has_other_settings = False
        if folder.exists():
            self._stored = FunctionResults.of(folder, FunctionManifest.read(folder))
            changes = self._stored.manifest.experiment.differences(self.settings)
            if changes and not _has_only_failed(self._stored.study):
                raise folder.refusal(changes)
            self._has_other_settings = bool(changes)

    def prepare(self, pool: WorkerPool, observer: Observer) -> FunctionResults:
        folder, function = self._folder, self._request.load()
        digests, snapshot = _digests_of(function), self._snapshot(self._request.code)
        sources = {name: module_sources(name) for name in digests.modules | digests.imports}
        # Workers import the user's other modules. The function's own may be a script that sweeps.
        by_value = {name for name in digests.modules if not sources[name]}
        by_value.add(getattr(innermost(function), "__module__", ""))
        with pickled_by_value(by_value):
            shared = self.enter_context(share_named(function, {name_of(function): function}))

        manifest = FunctionManifest(self.settings, digests.parts, snapshot.places, **provenance())
        if self._stored is not None:
            manifest = self._resumed(self._stored, manifest, snapshot, observer)
        files = {name: source for each in sources.values() for name, source in each.items()}
        files |= snapshot.files
        folder.write(
            {
                path: source
                for name, source in files.items()
                if not (path := folder.code / name).is_file() or path.read_bytes() != source
            }
        )
        pool.provide(SharedFunction(shared.get, list(map(str, own_path()))), Code(folder.code))
        imported = {key for key in digests.globals if key[0] not in by_value}
        _check_workers(pool, sorted(imported), observer)
        if self._stored is None or manifest != self._stored.manifest:
            manifest.write(folder)
        self.settings = manifest.experiment
        self._space = self.settings.space
        self._results = FunctionResults.of(folder, manifest)
        if best := self._results.study.best:
            retrain_if_damaged(self._results.study, best.attrs["end"]["files"], observer)
        return self._results

    def queue(self, study: Study, jobs: int, observer: Observer) -> TrialQueue:
        return _FunctionQueue(self._results)

    def steps(self, record: TrialRecord | None = None) -> int | None:
        return self.settings.search.steps

    def payload(self, records: Sequence[TrialRecord]) -> FunctionJob:
        [record] = records
        return _job_for(record, self.settings, self._space.point(record.picks).values["params"])

    def finish(self, study: Study, pool: WorkerPool) -> None:
        """The best trial's state is in its folder already."""

    def _snapshot(self, code: Code) -> Snapshot:
        return take_snapshot(code, self._request.references())

    def _resumed(
        self, stored: FunctionResults, now: FunctionManifest, snapshot: Snapshot, observer: Observer
    ) -> FunctionManifest:
        before, study = stored.manifest, stored.study
        changes = _changed(before.digests, now.digests)
        if self._request.function is None and before.places.keys() == now.places.keys():
            kept = self._snapshot(Code(self._folder.code, before.places))
            # Files tell more than bytecode does, and stay the same under another Python.
            data = [change for change in changes if not change.startswith(CODE)]
            changes = edits(kept, snapshot) or data
        if _has_only_failed(study) and (changes or self._has_other_settings):
            observer.note(f"{self._folder.path} held only failed trials, so the sweep starts anew.")
            self._folder.clear()
            self._stored = None
            return now
        if changes and not self._accept_changes:
            raise self._folder.refusal(changes, _ACCEPT)
        accepted = list(before.accepted)
        if changes:
            observer.note(f"Going on despite changes to {', '.join(changes)}.")
            accepted.append({"at": now.created, "finished": study.finished, "changes": changes})
        trials = max(self.settings.search.trials, len(study.trials))
        return replace(
            before,
            experiment=self.settings.with_overrides(trials=trials),
            digests=now.digests,
            places=now.places,
            accepted=accepted,
        )


class _FunctionQueue(TrialQueue):
    """It ends the sweep if the first trials all fail in one way, whatever their parameters."""

    def __init__(self, results: FunctionResults) -> None:
        super().__init__(results.settings, results.study)
        self._results, self._first = results, len(results.study.trials)
        self._is_sound = any(record.value is not None for record in self.study.trials.values())
        self._varying: dict[str, set[Any]] = {}
        for point in results.settings.space.corner_points():
            for key, pick in point.picks.items():
                self._varying.setdefault(key, set()).add(pick)

    def take(self, running_jobs: int) -> list[TrialRecord]:
        if not self._is_sound and len(self.study.trials) < self.trial_count:
            self._require_hope(list(self.study.trials.values())[self._first :])
        return super().take(running_jobs)

    def _require_hope(self, records: list[TrialRecord]) -> None:
        # Failures come quickly. A trial that began before them and still runs may well be sound.
        failed = list(takewhile(lambda record: record.state == "failed", records))
        causes = {re.sub(r"[\d.]+", "", str(record.error)) for record in failed}
        scored = any(self.study.metric in row for record in records for row in record.history)
        self._is_sound = scored or len(causes) > 1
        if self._is_sound or len(failed) < _FAILURES_THAT_STOP:
            return
        for key, picks in self._varying.items():
            tried = {record.picks.get(key) for record in failed}
            if len(picks) > 1 and len(tried) == 1 and tried != {None}:
                return  # That one value may be to blame.
        raise WorkFailed(
            f"The first {len(failed)} trials all failed in the same way, so the sweep has stopped. "
            f"Trial {failed[0].number}: {failed[0].error}\n"
            f"To look into it: {self._results.how_to_replay(failed[0].number)}"
        )


def replay_function(
    results: FunctionResults, number: int, observer: Observer, function: Any, *, catch: bool
) -> TrialRecord:
    """Run one trial again, in this process."""
    from feedline.sweeps.engines.inline import open_inline

    original, experiment = trial_to_replay(results.study, number), results.manifest.experiment
    loaded = FunctionRequest.stored(results, function).load()
    if changes := _changed(results.manifest.digests, _digests_of(loaded).parts):
        observer.warn(f"Since the sweep, there are changes to {', '.join(changes)}.")
    job = _job_for(original, experiment, results.trial(original)["params"])
    with open_inline(FunctionWorkload.runner, experiment.resources) as pool:
        pool.provide(SharedFunction(lambda: loaded), Code())
        return replay(original, replace(job, catch=catch), pool, observer)


def _job_for(record: TrialRecord, experiment: FunctionExperiment, params: Any) -> FunctionJob:
    # NumPy and Lightning take seeds of 32 bits at most.
    seed, search = derive_seed(experiment.seed, "trial", record.number) % 2**32, experiment.search
    return FunctionJob(record.number, seed, params, search.metric, search.mode, search.steps)


def _digests_of(function: Any) -> Identity:
    return identify(**{"the function": function})


def _check_workers(pool: WorkerPool, imported: list[tuple[str, str]], observer: Observer) -> None:
    """Have a worker load the function, and warn if what it imports is not what the user has."""
    theirs = pool.call("check", imported)
    if changes := _changed(digests_of_globals(imported), theirs):
        observer.warn(
            f"The workers import your modules anew, and there {', '.join(changes)} is not as it is "
            "here. Pass what the script sets through fl.with_parameters, and reload a module that "
            "you have edited."
        )


def _changed(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """The parts that differ. Those that only one side has follow from an edit, if there is one."""
    differing = [name for name in before if before[name] != now.get(name, before[name])]
    return differing or sorted(before.keys() ^ now.keys())


def _has_only_failed(study: Study) -> bool:
    """Whether trials have failed and none has a result, so that nothing is worth keeping."""
    records = study.trials.values()
    return all(r.value is None for r in records) and any(r.state == "failed" for r in records)
