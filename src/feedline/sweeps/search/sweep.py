"""The search itself: which trial comes next, and what becomes of its results."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol

from feedline.common.formatting import short
from feedline.errors import ArgumentError, suggest
from feedline.sweeps.engines.backend import NODE_LEFT
from feedline.sweeps.engines.job import Job
from feedline.sweeps.events import (
    Annotated,
    Checkpointed,
    Completed,
    Event,
    Failed,
    Notice,
    Pruned,
    Reported,
    Restarted,
    UsedFiles,
)
from feedline.sweeps.runs.checksums import Damaged
from feedline.sweeps.runs.file_watch import FileWatch
from feedline.sweeps.runs.folder import TRACEBACK, Entry
from feedline.sweeps.runs.observer import Observer, title_of
from feedline.sweeps.runs.study import Study, TrialRecord, entry_for
from feedline.sweeps.runs.suggestion import Parameter
from feedline.sweeps.search.pruning_rule import pruning_rule
from feedline.sweeps.search.queue import TrialQueue
from feedline.sweeps.search.workload import Workload
from feedline.sweeps.settings.sections import seconds_of

if TYPE_CHECKING:
    from feedline.sweeps.search.pruning import BasePruner

ATTEMPTS = 3
"""How often a trial may lose its worker before it counts as failed."""
_NODE_LOSSES = 10
"""How often it may lose its node with no checkpoint between. It could be what brings them down."""

_SECONDS_TO_CHECKPOINT = 25  # Slurm and Kubernetes kill 30 s after their SIGTERM.


class Listener(Protocol):
    def advanced(self, record: TrialRecord, steps: int | None) -> None:
        """A trial of at most `steps` reports has started, or has made one."""

    def ended(self, record: TrialRecord, study: Study) -> None:
        """A trial has ended, perhaps with a report that `advanced` has not shown."""


class Sweep:
    """The worker pool's scheduler, which is the same on all engines."""

    def __init__(
        self,
        workload: Workload,
        study: Study,
        files: FileWatch,
        jobs: int,
        observer: Observer,
        listeners: Sequence[Listener] = (),
    ) -> None:
        self._workload, self._study, self._folder = workload, study, study.folder
        self._observer, self._listeners = observer, [observer, *listeners]
        records = [*study.trials.values(), *study.unranked.values()]
        self._folder.keep_checkpoints([r for r in records if _may_continue(r)])
        self._queue = workload.queue(jobs, observer)
        self._running: dict[Job, dict[int, TrialRecord]] = {}
        self._steps: dict[TrialRecord, int | None] = {}
        self._losses: Counter[TrialRecord] = Counter()
        self._node_losses: Counter[TrialRecord] = Counter()
        self._search = workload.settings.search
        self._pruner = _pruner_for(workload, study) if self._search.pruner else None
        self._timeout = seconds_of(self._search.trial_timeout)
        self._silent_since: dict[Job, float] = {}
        self._signalled, self._end = False, math.inf
        self._seconds = seconds_of(self._search.time)
        self._files = files
        self.is_suspended = False
        """Whether a data file seems to have changed, so that no more results are kept."""
        self.outage: list[TrialRecord] = []
        """The failures of the machine that have stopped the sweep, if any have."""
        self.refusal = ""
        """The notice that has stopped the sweep, if one has."""

    def stop(self) -> None:
        self._signalled = True

    def close_with(self, queue: TrialQueue) -> None:
        """Take all further jobs from this queue, with no limit on their time."""
        self._queue, self._seconds, self._end = queue, math.inf, math.inf

    @property
    def stopping(self) -> bool:
        has_cause = self._signalled or self.is_suspended or bool(self.outage or self.refusal)
        return has_cause or time.monotonic() >= self._end

    def wind_down(self) -> float:
        if self.is_suspended:
            return time.monotonic() + _SECONDS_TO_CHECKPOINT
        is_time = not (self._signalled or self.outage or self.refusal)
        why = f"The time of {self._search.time} is up" if is_time else "Stopping"
        self._observer.note(
            f"{why}. Trials have {_SECONDS_TO_CHECKPOINT} s to take a checkpoint"
            + (", or until the next Ctrl-C." if self._signalled else ".")
        )
        return time.monotonic() + _SECONDS_TO_CHECKPOINT

    def overdue(self) -> list[Job]:
        now = time.monotonic()
        jobs = [job for job, since in self._silent_since.items() if now - since > self._timeout]
        reason = f"it reported nothing within search.trial_timeout, {self._search.trial_timeout}"
        for job in jobs:
            for record in self._running[job].values():
                self.report(job, [self._queue.give_up(record, Failed(record.number, reason))])
        return jobs

    def next_job(self) -> Job | None:
        records = [] if self.stopping else self._queue.take(len(self._running))
        if not records:
            return None
        checkpoints = {record.number: self._folder.checkpoint(record) for record in records}
        job = Job(
            self._workload.payload(records),
            {number: content for number, content in checkpoints.items() if content is not None},
            prunable=self._search.pruner not in (None, "none") and _may_be_pruned(records[0]),
            histories={record.number: list(record.current_run.history) for record in records},
        )
        self._running[job] = {record.number: record for record in records}
        self._silent_since[job] = now = time.monotonic()
        # The time counts from the first job, so that a slow start cannot use it all up.
        self._end = min(self._end, now + self._seconds)
        for record in records:
            self._steps[record] = self._workload.steps(record)
            self._announce(record)
        return job

    def report(self, job: Job, events: Sequence[Event]) -> set[int]:
        folder, entries, pruned = self._folder, list[Entry](), set[int]()
        uses = [use for event in events if isinstance(event, UsedFiles) for use in event.uses]
        self.is_suspended |= bool(self._files.changes(uses))
        for event in () if self.is_suspended else events:
            if isinstance(event, UsedFiles):
                continue
            if isinstance(event, Notice):
                if event.stops:
                    self.refusal = event.text
                else:
                    self._observer.warn_once(event.text)
                continue
            record = self._running[job][event.trial]
            if record.state != "unfinished":
                continue  # Each of a trial's ranks may report its failure.
            match event:
                case Checkpointed():
                    folder.write_checkpoint(record, event.content)
                    del self._node_losses[record]
                case Reported():
                    self._silent_since[job] = time.monotonic()
                    entries.append(_report_entry(record, event))
                    if self._prunes(job, record, event):
                        pruned.add(event.trial)
                        if event.at is None:
                            entries.append(entry_for(record, "end", state="pruned"))
                        else:
                            entries[-1]["advised"] = True
                case Annotated(_, name, value):
                    self._study.log([entry_for(record, "user_attr", name=name, value=value)])
                case Pruned():
                    entries.append(entry_for(record, "end", state="pruned"))
                case Completed():
                    entries.append(self._completion(record, event))
                case Failed():
                    if event.traceback:
                        trace = event.traceback.encode(errors="backslashreplace")
                        folder.write({folder.of(record) / TRACEBACK: trace})
                    end = entry_for(record, "end", state="failed", error=event.reason)
                    entries.append(end | {"machine": True} if event.machine else end)
                case Restarted():
                    folder.remove_checkpoint(record)
                    self._queue.restart(record, event.reason)
        # In one write, so that a kill cannot separate a report from the pruner's decision on it.
        for record in dict.fromkeys(self._study.log(entries)):
            self._announce(record)
        return pruned

    def printed(self, job: Job, text: str) -> None:
        for record in self._running[job].values():
            self._folder.add_output(record, text)

    def answer(self, job: Job, question: Parameter) -> Any:
        [record] = self._running[job].values()
        before = record.suggestions.get(name := question.name)
        try:
            pick = self._queue.suggest(record, question)
        except ArgumentError as error:
            return error
        if before is not None and before.value != record.params[name]:
            self._observer.warn(
                f"{title_of(record)} had {name}={short(before.value)}, which the function no "
                f"longer offers. It continues with {short(record.params[name])}."
            )
        return pick

    def ended(self, job: Job) -> None:
        """Trials that the job left unfinished are handed out again."""
        del self._silent_since[job]
        records = self._running.pop(job).values()
        self._queue.waiting += (record for record in records if record.state == "unfinished")

    def lost(self, job: Job, reason: str) -> None:
        """The job's trials continue from their checkpoints, a few times."""
        is_node = reason == NODE_LEFT
        losses, most = (self._node_losses, _NODE_LOSSES) if is_node else (self._losses, ATTEMPTS)
        for record in self._running[job].values():
            if record.state != "unfinished" or self.stopping:
                continue
            losses[record] += 1
            if losses[record] < most:
                self._observer.warn(f"{title_of(record)} lost its worker ({reason}). Retrying.")
            else:
                del losses[record]
                cause = f"its worker died {most} times ({reason})"
                failed = Failed(record.number, cause, machine=True)
                self.report(job, [self._queue.give_up(record, failed)])
        self.ended(job)

    def _completion(self, record: TrialRecord, event: Completed) -> Entry:
        """Return the entry for a complete run. The first of a trial's runs gives its weights."""
        if record.repeats:
            files = record.attrs["repeat"]["files"]
        else:
            self._warn_of_unused_values(record)
            self._folder.write_weights(record, event.weights)
            files = len(event.weights)
        if len(record.repeats) + 1 < self._workload.runs_per_trial:
            self._folder.remove_checkpoint(record)  # Before the entry, or the next run gets it.
            entry = entry_for(record, "repeat", files=files)
        else:
            entry = entry_for(record, "end", state="complete", files=files)
        return entry | {"returned": True} if event.returned else entry

    def _prunes(self, job: Job, record: TrialRecord, event: Reported) -> bool:
        may_prune = job.prunable if event.at is None else _may_be_pruned(record)
        if not may_prune or self._study.metric not in event.metrics:
            return False
        if (pruner := self._pruner or _pruner_for(self._workload, self._study)) is None:
            return False
        self._pruner = pruner  # The default one is made at the first report in Optuna's form.
        return (pruner.prunes(event) or event.step in record.advised) and not event.last

    def _warn_of_unused_values(self, record: TrialRecord) -> None:
        for name in sorted(record.fixed.keys() - record.suggestions.keys()):
            self._observer.warn(
                f"start_with gives {name!r} to trial {record.number}, which never asked for it. "
                f"{suggest(name, record.suggestions)}".rstrip()
            )

    def _announce(self, record: TrialRecord) -> None:
        if record.state == "unfinished":
            for listener in self._listeners:
                listener.advanced(record, self._steps[record])
            return
        del self._steps[record]
        if record.machine_failed:
            self.outage = self.outage or self._queue.outage(record)
        if not _may_continue(record):
            self._folder.remove_checkpoint(record)
        if self._pruner is not None and record.is_ranked:
            self._pruner.ended(record)
        for listener in self._listeners:
            listener.ended(record, self._study)


def retry_failures(study: Study, *, every: bool) -> None:
    """Reopen `every` failed trial, or those that the machine has failed, which may work by now."""
    records = [*study.trials.values(), *study.unranked.values()]
    records = [r for r in records if r.machine_failed or (every and r.state == "failed")]
    with study.folder.writing():
        for record in records:
            (study.folder.of(record) / TRACEBACK).unlink(missing_ok=True)
    anew = {r: {} if study.folder.has_checkpoint(r) else {"anew": True} for r in records}
    study.log([entry_for(record, "retry", **anew[record]) for record in records])


def retrain_if_damaged(
    study: Study, records: Sequence[TrialRecord], files: int, observer: Observer
) -> None:
    """Have each of the trials run again, unless its `files` weight files are all intact."""
    for record in records:
        try:
            study.folder.weights(record, files)
        except Damaged:
            title = title_of(record).lower()
            subject = title if record.is_ranked else f"the {title}"
            observer.warn(f"The weights of {subject} are damaged, so it trains again.")
            study.log([entry_for(record, "retrain")])


def _may_continue(record: TrialRecord) -> bool:
    """Whether its checkpoint is of use. A retry would only diverge again from there."""
    has_failed = record.state == "failed" and not str(record.error).startswith("diverged")
    return has_failed or record.state == "unfinished"


def _may_be_pruned(record: TrialRecord) -> bool:
    return record.is_ranked and "retrain" not in record.attrs and not record.repeats


def _pruner_for(workload: Workload, study: Study) -> "BasePruner | None":
    search = workload.settings.search
    if search.pruner == "none":
        return None
    from feedline.sweeps.search.pruning import pruner_for  # Optuna is slow to import.

    rule = pruning_rule(search.pruner, workload.steps(), study.objective)
    return pruner_for(rule, study, search.lag)


def _report_entry(record: TrialRecord, event: Reported) -> Entry:
    seconds = {activity: round(value, 6) for activity, value in event.seconds.items()}
    values = {"metrics": event.metrics, "spread": event.spread, "seconds": seconds}
    optional = {"rows": event.rows, "in_pass": event.in_pass, "advice": event.advice}
    known = {key: value for key, value in optional.items() if value}
    known |= {} if event.at is None else {"at": event.at}
    return entry_for(record, "epoch", epoch=event.step, **values, **known)
