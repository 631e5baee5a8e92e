"""The search itself: which trial comes next, and what becomes of its results.

An engine asks for jobs and brings back their events. Everything else is the same on all engines.
"""

import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from feedline.experiment.manifest import Manifest
from feedline.experiment.trials import config_of
from feedline.search.events import (
    Checkpointed,
    Completed,
    Event,
    Failed,
    Notice,
    Reported,
    Unfused,
)
from feedline.search.folder import CHECKPOINT, TRACEBACK, RunFolder
from feedline.search.jobs import Job
from feedline.search.observer import Observer, title_of
from feedline.search.queue import TrialQueue
from feedline.search.study import Entry, Study, TrialRecord, entry_for

if TYPE_CHECKING:
    from feedline.search.pruning import Pruner

ATTEMPTS = 3
"""How often a trial may lose its worker before it counts as failed."""

_SECONDS_TO_CHECKPOINT = 25  # Slurm and Kubernetes kill 30 s after their SIGTERM.


class Sweep:
    def __init__(
        self, folder: RunFolder, manifest: Manifest, study: Study, observer: Observer, jobs: int
    ) -> None:
        self.stopping = False
        """Once set, no job starts, and the engine asks the running ones for a checkpoint."""
        self.folder, self._manifest, self._study = folder, manifest, study
        self._experiment, self._observer = manifest.experiment, observer
        self._queue = TrialQueue(folder, manifest, study, jobs)
        self._running: dict[Job, dict[int, TrialRecord]] = {}
        self._losses: Counter[TrialRecord] = Counter()
        self._told: set[str] = set()
        self._pruner = self._new_pruner()

    def _new_pruner(self) -> "Pruner | None":
        if self._experiment.search.pruner == "none":
            return None
        from feedline.search.pruning import Pruner

        middle = self._experiment.space.corner_points()[0]
        epochs = middle.values["train"]["epochs"] or self._manifest.derived["epochs"]
        return Pruner(self._experiment.search.pruner, epochs, self._study)

    def stop(self) -> None:
        self.stopping = True

    def wind_down(self) -> float:
        """For an engine that finds `stopping` set: until when, by `time.monotonic`, it may wait."""
        self._observer.note(
            f"Stopping. Trials have {_SECONDS_TO_CHECKPOINT} s to take a checkpoint, "
            "or until the next Ctrl-C."
        )
        return time.monotonic() + _SECONDS_TO_CHECKPOINT

    def next_job(self) -> Job | None:
        """None while there is nothing to start. The sweep is over if no job runs either."""
        records = [] if self.stopping else self._queue.take(len(self._running))
        if not records:
            return None
        checkpoints = {record.number: self.folder.checkpoint(record) for record in records}
        job = Job(
            [config_of(record, self._manifest) for record in records],
            {number: content for number, content in checkpoints.items() if content is not None},
            prunable=self._pruner is not None and not records[0].control,
            fused=bool(records[0].fused),
        )
        self._running[job] = {record.number: record for record in records}
        for record, config in zip(records, job.configs, strict=True):
            self._observer.advanced(record, config.epochs)
        return job

    def records(self, job: Job) -> list[TrialRecord]:
        """The trials of a running job."""
        return list(self._running[job].values())

    def report(self, job: Job, events: Sequence[Event]) -> set[int]:
        """Keep what a job tells, and return the numbers of the trials that it must end."""
        entries: list[Entry] = []
        pruned = set()
        for event in events:
            if isinstance(event, Notice):
                self._warn_once(event.text)
                continue
            record = self._running[job][event.trial]
            match event:
                case Checkpointed():
                    self.folder.write({self.folder.of(record) / CHECKPOINT: event.content})
                case Reported():
                    entries.append(_epoch_entry(record, event))
                    if self._prunes(job, event):
                        pruned.add(event.trial)
                        entries.append(entry_for(record, "end", state="pruned"))
                case Completed():
                    self.folder.write_weights(record, event.weights)
                    entries.append(entry_for(record, "end", state="complete"))
                case Failed():
                    if event.traceback:
                        trace = event.traceback.encode(errors="backslashreplace")
                        self.folder.write({self.folder.of(record) / TRACEBACK: trace})
                    entries.append(entry_for(record, "end", state="failed", error=event.reason))
                case Unfused() if record.state == "unfinished":
                    self._warn_once(f"search.fuse: these trials run unfused: {event.reason}.")
                    (self.folder.of(record) / CHECKPOINT).unlink(missing_ok=True)
                    self._queue.unfuse(record)
        self._commit(job, entries)
        return pruned

    def _warn_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            self._observer.warn(text)

    def _prunes(self, job: Job, event: Reported) -> bool:
        if not job.prunable or self._pruner is None:
            return False
        value = event.metrics[self._study.metric]
        return self._pruner.prunes(event.trial, event.step, value) and not event.last

    def _commit(self, job: Job, entries: Sequence[Entry]) -> None:
        # In one write, so that a kill cannot part an epoch from the pruner's verdict on it.
        self.folder.append(entries)
        epochs = {config.number: config.epochs for config in job.configs}
        for entry in entries:
            record = self._study.apply(entry)
            if record.state == "unfinished":
                self._observer.advanced(record, epochs[record.number])
                continue
            (self.folder.of(record) / CHECKPOINT).unlink(missing_ok=True)
            if self._pruner is not None and not record.control:
                self._pruner.ended(record)
            self._observer.ended(record, self._study)

    def ended(self, job: Job) -> None:
        """The job's worker is free. Trials that it left unfinished are handed out again."""
        records = self._running.pop(job).values()
        self._queue.waiting += (record for record in records if record.state == "unfinished")

    def lost(self, job: Job, reason: str) -> None:
        """The job's worker is gone. Its trials go on from their checkpoints, a few times."""
        for record in self._running[job].values():
            if record.state != "unfinished" or self.stopping:
                continue
            self._losses[record] += 1
            cause = f"its worker died {ATTEMPTS} times ({reason})"
            if self._losses[record] < ATTEMPTS:
                self._observer.warn(f"{title_of(record)} lost its worker ({reason}). Retrying.")
            elif job.fused:  # Another member may be to blame, or the size of them all.
                del self._losses[record]
                self.report(job, [Unfused(record.number, cause)])
            else:
                self.report(job, [Failed(record.number, cause)])
        self.ended(job)


def _epoch_entry(record: TrialRecord, event: Reported) -> Entry:
    seconds = {activity: round(value, 6) for activity, value in event.seconds.items()}
    return entry_for(
        record,
        "epoch",
        epoch=event.step,
        metrics=event.metrics,
        spread=event.spread,
        seconds=seconds,
    )
