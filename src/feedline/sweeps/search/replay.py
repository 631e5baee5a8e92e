"""Running one trial of a sweep again, in this process."""

from collections.abc import Sequence
from dataclasses import replace

from feedline.common.formatting import short
from feedline.sweeps.engines.job import Job
from feedline.sweeps.events import Completed, Event, Failed, Notice, Reported, Restarted
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.study import TrialRecord
from feedline.sweeps.search.workload import Workload


def replay_trial(
    workload: Workload, results: Results, number: int, observer: Observer, *, catch: bool
) -> TrialRecord:
    """Train a trial again, as far as it got in the sweep. Without `catch`, its error is raised."""
    from feedline.sweeps.engines.inline import open_inline

    original, assets = results.study.trial(number), workload.prepare_replay(results, observer)
    payload = replace(workload.payload([original]), catch=catch)
    scheduler = _Replay(original, Job(payload, prunable=original.state == "pruned"), observer)
    with workload, open_inline(workload.runner, workload.settings.resources) as pool:
        pool.provide(assets.data, assets.code)
        pool.run(scheduler)
    steps = enumerate(zip(original.history, scheduler.record.history, strict=False), 1)
    if differing := [step for step, (before, now) in steps if before != now]:
        observer.warn(
            f"The history differs from the sweep's from {original.unit} {differing[0]} on. "
            "Rounding differs with the processor, torch's version, the resources, and whether "
            "trials train together."
        )
    return scheduler.record


class _Replay:
    """The scheduler of a single job, which it prunes where the sweep did."""

    stopping = False

    def __init__(self, original: TrialRecord, job: Job, observer: Observer) -> None:
        self._original, self._jobs, self._observer = original, [job], observer
        self.record = original.blank()

    def overdue(self) -> list[Job]:
        return []

    def wind_down(self) -> float:
        return 0

    def next_job(self) -> Job | None:
        return self._jobs.pop() if self._jobs else None

    def report(self, job: Job, events: Sequence[Event]) -> set[int]:
        record = self.record
        for event in events:
            if isinstance(event, Reported):
                record.add_report(event.step, event.metrics, event.spread, event.seconds)
                value = short(event.metrics.get(record.metric))
                self._observer.note(f"{record.unit.title()} {event.step}: {record.metric} {value}")
            elif isinstance(event, Notice):
                self._observer.warn_once(event.text)
            elif isinstance(event, Completed):
                record.state, record.returned = "complete", event.returned
            elif isinstance(event, Failed | Restarted):
                record.state, record.error = "failed", event.reason
        if job.prunable and len(record.history) == len(self._original.history):
            record.state = "pruned"
            return {record.number}
        return set()

    def printed(self, job: Job, text: str) -> None:
        """A replay leaves the run folder as it is."""

    def ended(self, job: Job) -> None:
        """The record is complete."""

    def lost(self, job: Job, reason: str) -> None:
        self.record.state, self.record.error = "failed", reason
