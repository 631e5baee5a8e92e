"""Running one trial of a sweep again, in this process."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from feedline.common.formatting import short
from feedline.sweeps.engines.job import Job
from feedline.sweeps.events import (
    Annotated,
    Completed,
    Event,
    Failed,
    Notice,
    Pruned,
    Reported,
    Restarted,
)
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.study import TrialRecord
from feedline.sweeps.runs.suggestion import Parameter, Suggestion
from feedline.sweeps.search.workload import Workload
from feedline.sweeps.settings.spaces import SearchSpace, pick_of


def replay_trial(
    workload: Workload, results: Results, number: int, observer: Observer, *, catch: bool
) -> TrialRecord:
    """Train a trial again, as far as it got in the sweep. Without `catch`, its error is raised."""
    from feedline.sweeps.engines.inline import open_inline

    original, assets = results.study.trial(number), workload.prepare_replay(results, observer)
    payload = replace(workload.payload([original]), catch=catch)
    job = Job(payload, prunable=original.state == "pruned" and original.first_named is None)
    scheduler = _Replay(original, job, workload.settings.space, observer)
    with workload, open_inline(workload.runner, workload.settings.resources) as pool:
        pool.provide(assets.data, assets.code)
        pool.run(scheduler)
    steps = enumerate(zip(original.current_run.history, scheduler.record.history, strict=False), 1)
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

    def __init__(
        self, original: TrialRecord, job: Job, space: SearchSpace, observer: Observer
    ) -> None:
        self._original, self._jobs, self._observer = original, [job], observer
        self._space, self._run, self.record = space, original.current_run, original.blank()

    def overdue(self) -> list[Job]:
        return []

    def wind_down(self) -> float:
        return 0

    def next_job(self) -> Job | None:
        return self._jobs.pop() if self._jobs else None

    def report(self, job: Job, events: Sequence[Event]) -> set[int]:
        record, advised = self.record, set[int]()
        for event in events:
            if isinstance(event, Reported):
                record.add_report(event.step, event.metrics, event.spread, event.seconds)
                advised = {record.number} if event.step in self._run.advised else set()
                value = short(event.metrics.get(record.metric))
                self._observer.note(f"{record.unit.title()} {event.step}: {record.metric} {value}")
            elif isinstance(event, Annotated):
                record.user_attrs[event.name] = event.value
            elif isinstance(event, Pruned):
                record.state = "pruned"
            elif isinstance(event, Notice):
                self._observer.warn_once(event.text)
            elif isinstance(event, Completed):
                record.state, record.returned = "complete", event.returned
            elif isinstance(event, Failed | Restarted):
                record.state, record.error = "failed", event.reason
        has_reported = any(isinstance(event, Reported) for event in events)
        if job.prunable and has_reported and len(record.history) == len(self._run.history):
            record.state = "pruned"
            return {record.number}
        return advised

    def answer(self, job: Job, question: Parameter) -> Any:
        """Give the value that the trial had, if it got that far and the range still holds it."""
        known = self._original.suggestions.get(question.name)
        if known is None or known.parameter != question:
            pick = known and pick_of(question.space, known.value)
            if pick is None:
                self._observer.warn(
                    f"The trial had no value of {question.name!r} that the function offers now, "
                    "so it gets a random one."
                )
                pick = self._space.draw(self.record.number, question.key, question.dimension)
            known = Suggestion(question, pick)
        self.record.add_suggestion(known)
        return known.pick

    def printed(self, job: Job, text: str) -> None:
        """A replay leaves the run folder as it is."""

    def ended(self, job: Job) -> None:
        """The record is complete."""

    def lost(self, job: Job, reason: str) -> None:
        self.record.state, self.record.error = "failed", reason
