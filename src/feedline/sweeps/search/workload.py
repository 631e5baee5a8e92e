"""What a sweep trains, as the search on the driver sees it."""

from collections.abc import Sequence
from typing import Any, Protocol

from feedline.sweeps.engines.job import Work
from feedline.sweeps.engines.pool import WorkerPool
from feedline.sweeps.events import Metrics
from feedline.sweeps.runs.folder import RunFolder
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.study import TrialRecord
from feedline.sweeps.search.queue import TrialQueue


class Workload(Work, Protocol):
    """The driver's side of what a sweep trains. `open` and `prepare` are called before the rest."""

    folders: Sequence[str]
    """Its `Manifest.folders`."""

    def open(self, folder: RunFolder) -> None:
        """Take an empty folder, or one with a run of the same settings. Refuse any other."""

    def prepare(self, pool: WorkerPool, observer: Observer) -> Results:
        """Provide the workers with the data, check what can be checked, and write the manifest."""

    def queue(self, jobs: int, observer: Observer) -> TrialQueue:
        """Return the queue that forms the jobs, of which `jobs` run at once."""

    def steps(self, record: TrialRecord | None = None) -> int | None:
        """Return the most reports that this trial or a typical one will make, if that is known."""

    def payload(self, records: Sequence[TrialRecord]) -> Any:
        """Return what the runner needs to know in order to train these trials."""

    def finish(self, pool: WorkerPool) -> Metrics | None:
        """Do what is left once there is a best trial. Return the metrics that this adds to it."""
