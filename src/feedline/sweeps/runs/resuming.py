"""Beginning a run, and the one check of whether a stored run may continue."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

from feedline.common.identity import CODE, Summary
from feedline.common.moves import Moves
from feedline.common.usercode import Code, file_of, own_path
from feedline.errors import RunError
from feedline.sweeps.runs.agenda import Agenda, carry_over
from feedline.sweeps.runs.file_comparison import FileComparison
from feedline.sweeps.runs.file_record import FileRecord
from feedline.sweeps.runs.folder import RunFolder
from feedline.sweeps.runs.manifest import Manifest, timestamp
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.snapshot import EDIT, NO_FILE, edits, take_snapshot
from feedline.sweeps.runs.study import Study
from feedline.sweeps.runs.upgrade import (
    FORMAT_VERSION,
    cause_of_other_data,
    comparable_identity,
    keeps_its_trials,
)
from feedline.sweeps.settings.sections import MAX_TRIALS, SweepSettings

Summarise = Callable[[Moves | None], Summary]
"""Identifies the user's objects, as they would be if their paths were renamed."""

_ResultsT = TypeVar("_ResultsT", bound=Results)
_ACCEPT = "To continue regardless, pass accept_changes=True, or --accept-changes."
_ACCEPT_SEARCH = (
    "To keep the trials so far and continue with the new search, pass accept_changes=True, or "
    "--accept-changes."
)
_OF_EVERY_SEARCH = ("search.start_with", "search.sampler", "search.pruner", "the order of the grid")
_NO_EDITS = "The weights of its trials need the code that trained them, so no edit is accepted."


class RunStart(Generic[_ResultsT]):
    """Takes a locked folder for a sweep, which begins a run there or continues the stored one.

    The constructor compares the settings and the user's files, and `check_identity` compares the
    loaded code. Another search, other code and other values are refused unless `accept_changes`
    is set, and all other settings always are. A workload calls `store_code` and `check_identity`,
    and then `commit`.
    """

    def __init__(
        self,
        folder: RunFolder,
        results: type[_ResultsT],
        settings: SweepSettings,
        code: Code,
        accept_changes: bool,
    ) -> None:
        self.folder, self._results, self._settings = folder, results, settings
        self.stored = stored = results.read(folder) if folder.exists() else None
        self._accept_changes = accept_changes
        restarts = results.manifest_type.restarts_if_failed
        self.may_restart = bool(restarts and stored and _has_only_failed(stored.study))
        """Whether a change makes the sweep start over, because the run holds only failures."""
        self._changes = stored.settings.differences(settings) if stored else []
        self.revises = bool(self._changes) and not self.may_restart
        """Whether the run continues with another search."""
        if stored and self.revises:
            if not _are_of_search(self._changes, stored.manifest, settings):
                raise self.refusal(self._changes)
            if not accept_changes:
                raise self.refusal(self._changes, _ACCEPT_SEARCH)

        files = [name for name in settings.references() if file_of(name) != NO_FILE]
        self._snapshot = take_snapshot(replace(code, objects={}), files)
        self._places = stored.manifest.places if stored else {}
        # What was given from Python is compared by its identity alone, even if it has a file.
        loaded = [name for name in files if name not in code.objects]
        has_copies = {*map(file_of, loaded)} <= self._places.keys()
        self._has_copies, self._objects = has_copies, code.objects
        if stored and has_copies:
            kept = take_snapshot(Code(folder.code, self._places), loaded)
            self._require_accepted(edits(kept, take_snapshot(code, loaded)))
        self._copies_are_current = has_copies and loaded == files

    @property
    def first_format(self) -> int:
        return self.stored.manifest.first_format if self.stored else FORMAT_VERSION

    def refusal(self, changes: Sequence[str], advice: str = "") -> RunError:
        """Return the error for a run that cannot continue because of these changes."""
        listing = "".join(f"\n  {change}" for change in changes)
        return RunError(
            f"{self.folder.path} holds a sweep that began with other settings. "
            f"What changed:{listing}\nNothing was overwritten. Undo the change, or give another "
            f"--out for a new sweep. {advice}".rstrip()
        )

    def check_identity(self, summarise: Summarise, subject: Any, observer: Observer) -> None:
        """Compare the identity and the data files with the run's. `subject` is for older runs."""
        summary = summarise(None)
        self._identity = summary.parts
        record = FileRecord.read(self.folder) if self.stored else FileRecord()
        comparison = FileComparison(self.folder, record, summary)
        self.files, moves = comparison.files, comparison.moves
        if self.stored is None:
            return
        if not (self._changes and self.may_restart):
            changes = _changed_values(self.stored.manifest, summary, summarise, moves, subject)
            if self._has_copies and not any(subject is each for each in self._objects.values()):
                # The files were compared. Unlike bytecode, they stay the same under another Python.
                changes = [change for change in changes if not change.startswith(CODE)]
            cause = cause_of_other_data(self.stored.manifest.format)
            self._require_accepted(changes + comparison.changes, cause)
        if self._changes and self.may_restart:
            observer.note(f"{self.folder.path} held only failed trials, so the sweep starts over.")
            self.folder.clear()
            self.stored, self._places = None, {}
            self.files = FileComparison(self.folder, FileRecord(), summary).files
        elif self._changes:
            observer.note(f"Continuing despite changes to {', '.join(self._changes)}.")

    def store_code(self, modules: Iterable[Mapping[str, bytes]] = ()) -> dict[str, str]:
        """Copy the user's files and those of `modules` into the folder, and return their places.

        Workers run these copies, so an edit during the sweep changes no trial.
        """
        files = {name: source for module in modules for name, source in module.items()}
        imported = [folder / name for folder in own_path() for name in files]
        self.folder.restrict_to([*imported, *self._snapshot.originals])
        if self._changes or not self._copies_are_current:
            files |= self._snapshot.files
            self._places = self._places | self._snapshot.places
        for name, source in files.items():
            if not (path := self.folder.code / name).is_file() or path.read_bytes() != source:
                self.folder.write({path: source})
        return self._places

    def commit(self, **own: Any) -> _ResultsT:
        """Write the manifest. `own` has the workload's fields, or on a resume those that change."""
        values: dict[str, Any] = {"identity": self._identity, "places": self._places} | own
        values["code_checksums"] = self.folder.code_checksums()
        if self.stored is None:
            self._results.manifest_type(experiment=self._settings, **values).write(self.folder)
            return self._results.read(self.folder)
        before, study = self.stored.manifest, self.stored.study
        begun = len(study.trials)
        # The trials that were deleted from a damaged journal begin again under these settings.
        accepted = [
            a | {"begun": begun} if a.get("begun", 0) > begun else a for a in before.accepted
        ]
        if self._changes:
            accepted += [{"at": timestamp(), "finished": study.finished, "changes": self._changes}]
        if self.revises:
            accepted[-1] |= {"begun": begun, "experiment": before.experiment.to_dict()}
        manifest = replace(before, format=FORMAT_VERSION, accepted=accepted, **values)
        search = self._settings.search
        if search.is_open_ended and keeps_its_trials(before.first_format):
            search = before.experiment.search
        trials = search.trials
        if search.sampler == "grid" and "trials" not in search.model_fields_set:
            agenda = Agenda.of(replace(manifest, experiment=self._settings), study)
            trials = min(agenda.first + len(agenda.grid), MAX_TRIALS)
        experiment = self._settings.with_overrides(trials=max(trials, begun))
        manifest = replace(manifest, experiment=experiment)
        carry_over(manifest, study)
        if manifest != before:
            manifest.write(self.folder)
        return replace(self.stored, manifest=manifest)

    def _require_accepted(self, changes: list[str], cause: str = "") -> None:
        """`cause` is mentioned if a value has changed."""
        edited = [change.startswith((CODE, EDIT)) for change in changes]
        if any(edited) and not self._results.manifest_type.accepts_edits:
            raise self.refusal(changes, _NO_EDITS)
        if changes and not (self._accept_changes or self.may_restart):
            raise self.refusal(changes, _ACCEPT if all(edited) else f"{_ACCEPT}\n{cause}")
        self._changes += changes


def _are_of_search(changes: Sequence[str], stored: Manifest, now: SweepSettings) -> bool:
    """Whether these differences leave the earlier trials comparable with those to come."""
    before = stored.experiment
    if not stored.accepts_edits and {*before.references()} != {*now.references()}:
        return False
    keys = (*_OF_EVERY_SEARCH, *before.search_keys(), *now.search_keys())
    return all(
        line.startswith(tuple(key + end for key in keys for end in ".:")) for line in changes
    )


def changes_since(results: Results, summarise: Summarise, subject: Any) -> list[str]:
    """Name the parts of the identity and the data files that differ from the run's."""
    summary = summarise(None)
    files = FileComparison(results.folder, FileRecord.read(results.folder), summary)
    values = _changed_values(results.manifest, summary, summarise, files.moves, subject)
    return values + files.changes


def _changed_values(
    manifest: Manifest, summary: Summary, summarise: Summarise, moves: Moves | None, subject: Any
) -> list[str]:
    """`subject` is the object that the driver has identified, which an older format needs."""
    stored = manifest.identity
    now = comparable_identity(manifest.format, manifest.workload, stored, summary.parts, subject)
    if (changes := changed_parts(stored, now)) and moves and manifest.format == FORMAT_VERSION:
        return min(changes, changed_parts(stored, summarise(moves).parts), key=len)
    return changes


def changed_parts(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Name the parts that differ, or if none does, the parts that only one side has."""
    differing = [name for name in before if before[name] != now.get(name, before[name])]
    return differing or sorted(before.keys() ^ now.keys())


def _has_only_failed(study: Study) -> bool:
    """Whether trials have failed and none has a result, so that nothing is worth keeping."""
    records = study.trials.values()
    failed = all(r.value is None for r in records) and any(r.state == "failed" for r in records)
    return failed and not study.folder.has_users_files()
