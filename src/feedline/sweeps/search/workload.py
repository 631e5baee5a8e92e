"""What a sweep trains, as the search on the driver sees it."""

from collections.abc import Sequence
from typing import Any, Protocol

from feedline.sweeps.engines.job import Work
from feedline.sweeps.engines.pool import WorkerPool
from feedline.sweeps.runs.folder import RunFolder
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.study import Study, TrialRecord
from feedline.sweeps.search.queue import TrialQueue


class Workload(Work, Protocol):
    """The driver's side of what a sweep trains. `open`, `prepare` and `finish` come in turn."""

    def open(self, folder: RunFolder) -> None:
        """Take an empty folder, or one with a run of the same settings. Refuse any other."""

    def prepare(self, pool: WorkerPool, observer: Observer) -> Results:
        """Provide the workers with the data, check what can be checked, and write the metadata."""

    def queue(self, study: Study, jobs: int, observer: Observer) -> TrialQueue:
        """The queue that forms the jobs, of which `jobs` run at once."""

    def steps(self, record: TrialRecord | None = None) -> int | None:
        """The most reports that this trial will make, or that a typical one will, if known."""

    def payload(self, records: Sequence[TrialRecord]) -> Any:
        """What the runner needs to know in order to train these trials."""

    def finish(self, study: Study, pool: WorkerPool) -> None:
        """Do what is left once the search has found its best trial, unless that is done."""
