"""What a sweep trains, as the search on the driver sees it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from feedline.common.usercode import Code
from feedline.sweeps.engines.assets import WorkerAssets
from feedline.sweeps.engines.pool import WorkerPool
from feedline.sweeps.events import Metrics
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.resuming import RunStart
from feedline.sweeps.runs.study import TrialRecord
from feedline.sweeps.search.queue import TrialQueue
from feedline.sweeps.settings.sections import SweepSettings


class Workload(ExitStack, ABC):
    """The driver's side of what a sweep trains. What it enters lasts until the workers have ended.

    Either `prepare` or `prepare_replay` is called before the other methods.
    """

    runner: str
    slow_imports: Sequence[str] = ()
    results_type: type[Results]
    settings: SweepSettings
    code: Code
    """The user's code, where the user has it."""
    runs_per_trial = 1
    """How many complete jobs make a trial."""

    @abstractmethod
    def prepare(self, start: RunStart[Any], pool: WorkerPool, observer: Observer) -> Results:
        """Provide the workers with the data, check what can be checked, and commit `start`."""

    @abstractmethod
    def prepare_replay(self, results: Any, observer: Observer) -> WorkerAssets:
        """Return what a worker needs to train one of the stored run's trials again."""

    @abstractmethod
    def queue(self, jobs: int, observer: Observer) -> TrialQueue:
        """Return the queue that forms the jobs, of which `jobs` run at once."""

    @abstractmethod
    def steps(self, record: TrialRecord | None = None) -> int | None:
        """Return the most reports that this trial or a typical one will make, if that is known."""

    @abstractmethod
    def payload(self, records: Sequence[TrialRecord]) -> Any:
        """Return what the runner needs to train these trials: a dataclass with a field `catch`."""

    def needed(self) -> Sequence[TrialRecord]:
        """Return the trials that must keep their weights for now, whatever `search.keep` says."""
        return ()

    def finish(self, pool: WorkerPool) -> Metrics | None:
        """Do what is left once there is a best trial. Return the metrics that this adds to it."""
        return None

    def closing_queue(self) -> TrialQueue | None:
        """Return the extra trainings that follow `finish`. They run even if the time is up."""
        return None
