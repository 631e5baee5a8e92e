"""The search itself: which trial comes next, and what becomes of its results.

An engine asks for jobs and brings back their events. Everything else is the same on all engines.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from feedline.search.experiment import Point
from feedline.search.folder import CHECKPOINT, TRACEBACK, RunFolder
from feedline.search.jobs import Job
from feedline.search.ledger import Entry, Ledger, Record
from feedline.search.manifest import Manifest
from feedline.search.observer import Observer, title_of
from feedline.search.recipes import recipe_of
from feedline.training.events import Checkpointed, Completed, EpochEnded, Event, Failed, Remark

if TYPE_CHECKING:
    from feedline.search.pruning import Pruner

ATTEMPTS = 3
"""How often a trial may lose its worker before it counts as failed."""


class Sweep:
    def __init__(
        self, folder: RunFolder, manifest: Manifest, ledger: Ledger, observer: Observer
    ) -> None:
        self.stopping = False
        """Once set, no job starts, and the engine asks the running ones for a checkpoint."""
        self._folder, self._manifest, self._ledger = folder, manifest, ledger
        self._experiment, self._observer = manifest.experiment, observer
        self._trials = self._experiment.trial_count
        self._waiting = deque(r for r in ledger.trials.values() if r.state == "unfinished")
        self._running: dict[Job, dict[int, Record]] = {}
        self._losses: Counter[tuple[int, bool]] = Counter()
        self._propose = self._sampler()
        self._pruner = self._new_pruner()

    def _sampler(self) -> Callable[[int], Point]:
        if self._experiment.search.sampler == "grid":
            return self._experiment.grid_point
        if self._experiment.search.sampler == "random":
            return self._experiment.random_point
        from feedline.search.tpe import Tpe  # Optuna is slow to import, and not always needed.

        return Tpe(self._experiment, self._ledger).propose

    def _new_pruner(self) -> "Pruner | None":
        if self._experiment.search.pruner == "none":
            return None
        from feedline.search.pruning import Pruner

        middle = self._experiment.corner_points()[0]
        epochs = middle.train["epochs"] or self._manifest.derived["epochs"]
        return Pruner(self._experiment.search.pruner, epochs, self._ledger)

    def stop(self) -> None:
        self.stopping = True

    def next_job(self) -> Job | None:
        """None while there is nothing to start. The sweep is over if no job runs either."""
        record = None if self.stopping else self._next_record()
        if record is None:
            return None
        checkpoint = self._folder.checkpoint(record)
        job = Job(
            [recipe_of(record, self._manifest)],
            {} if checkpoint is None else {record.number: checkpoint},
            prunable=self._pruner is not None and not record.control,
        )
        self._running[job] = {record.number: record}
        self._observer.advanced(record, job.recipes[0].epochs)
        return job

    def _next_record(self) -> Record | None:
        if self._waiting:
            return self._waiting.popleft()
        if (number := len(self._ledger.trials)) < self._trials:
            point = self._propose(number)
            return self._start(number, point.picks, point.params)
        best, control = self._ledger.best, self._ledger.control
        if self._running or best is None or not self._experiment.search.control:
            return None
        if control is None:
            return self._start(best.number, best.picks, best.params, control=True)
        return control if control.state == "unfinished" else None

    def _start(self, number: int, picks: Any, params: Any, **flags: bool) -> Record:
        entry = {"event": "start", "trial": number, **flags, "picks": picks, "params": params}
        self._folder.append([entry])
        return self._ledger.apply(entry)

    def report(self, job: Job, events: Sequence[Event]) -> set[int]:
        """Keep what a job tells, and return the numbers of the trials that it must end."""
        entries: list[Entry] = []
        pruned = set()
        for event in events:
            if isinstance(event, Remark):
                self._observer.warn(event.text)
                continue
            record = self._running[job][event.trial]
            match event:
                case Checkpointed():
                    self._folder.write({self._folder.of(record) / CHECKPOINT: event.content})
                case EpochEnded():
                    entries.append(_epoch_entry(record, event))
                    if self._prunes(job, event):
                        pruned.add(event.trial)
                        entries.append(entry_for(record, "end", state="pruned"))
                case Completed():
                    self._folder.write_weights(record, event.weights)
                    entries.append(entry_for(record, "end", state="complete"))
                case Failed():
                    if event.traceback:
                        trace = event.traceback.encode(errors="backslashreplace")
                        self._folder.write({self._folder.of(record) / TRACEBACK: trace})
                    entries.append(entry_for(record, "end", state="failed", error=event.reason))
        self._commit(job, entries)
        return pruned

    def _prunes(self, job: Job, event: EpochEnded) -> bool:
        if not job.prunable or self._pruner is None:
            return False
        value = event.metrics[self._ledger.metric]
        return self._pruner.prunes(event.trial, event.epoch, value) and not event.last

    def _commit(self, job: Job, entries: Sequence[Entry]) -> None:
        # In one write, so that a kill cannot part an epoch from the pruner's verdict on it.
        self._folder.append(entries)
        epochs = {recipe.number: recipe.epochs for recipe in job.recipes}
        for entry in entries:
            record = self._ledger.apply(entry)
            if record.state == "unfinished":
                self._observer.advanced(record, epochs[record.number])
                continue
            (self._folder.of(record) / CHECKPOINT).unlink(missing_ok=True)
            if self._pruner is not None and not record.control:
                self._pruner.ended(record)
            self._observer.ended(record, self._ledger)

    def ended(self, job: Job) -> None:
        """The job's worker is free. Trials that it left unfinished are handed out again."""
        self._waiting += (r for r in self._running.pop(job).values() if r.state == "unfinished")

    def lost(self, job: Job, reason: str) -> None:
        """The job's worker is gone. Its trials go on from their checkpoints, a few times."""
        for record in self._running[job].values():
            if record.state != "unfinished" or self.stopping:
                continue
            self._losses[record.number, record.control] += 1
            if self._losses[record.number, record.control] < ATTEMPTS:
                self._observer.warn(f"{title_of(record)} lost its worker ({reason}). Retrying.")
            else:
                cause = f"its worker died {ATTEMPTS} times ({reason})"
                self.report(job, [Failed(record.number, cause)])
        self.ended(job)


def entry_for(record: Record, event: str, **values: Any) -> Entry:
    flags = {"control": True} if record.control else {}
    return {"event": event, "trial": record.number, **flags, **values}


def _epoch_entry(record: Record, event: EpochEnded) -> Entry:
    seconds = {activity: round(value, 6) for activity, value in event.seconds.items()}
    return entry_for(
        record,
        "epoch",
        epoch=event.epoch,
        metrics=event.metrics,
        spread=event.spread,
        seconds=seconds,
    )
