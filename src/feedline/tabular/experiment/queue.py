"""Which of an experiment's trials run together, and when its control runs."""

from collections import Counter

from feedline.sweeps.events import Event, Failed, Restarted
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.runs.study import TrialRecord, entry_for
from feedline.sweeps.search.queue import TrialQueue
from feedline.tabular.experiment.fusing import group_size, kind_of, lookahead
from feedline.tabular.experiment.manifest import TableManifest
from feedline.tabular.experiment.study import CONTROL, TableStudy
from feedline.tabular.experiment.trials import config_of


def is_fused(record: TrialRecord) -> bool | None:
    """Whether it trains as part of a vectorised model. None until `search.fuse` has decided."""
    return bool(record.attrs["fuse"]["fused"]) if "fuse" in record.attrs else None


class TableQueue(TrialQueue):
    """A job's trials are all fused, or one alone. The control comes when all others have ended."""

    study: TableStudy

    def __init__(
        self, manifest: TableManifest, study: TableStudy, jobs: int, observer: Observer
    ) -> None:
        super().__init__(manifest, study)
        self._manifest, self._experiment = manifest, manifest.experiment
        self._jobs, self._observer = jobs, observer
        self._fuse = self._experiment.search.fuse and self._experiment.resources.workers == 1
        self._kinds: dict[int, str] = {}
        self._kind_sizes = Counter(map(self._kind, study.trials.values() if self._fuse else ()))
        self._unfusable: set[str] = set()

    def take(self, running_jobs: int) -> list[TrialRecord]:
        if not self.waiting:
            self._refill(running_jobs)
        if not self.waiting:
            return []
        first = self.waiting.popleft()
        if not self._may_fuse(first):
            if self._fuse:  # Its checkpoints must not be taken for a fused trial's.
                self._decide([first], fused=False)
            return [first]
        alike = [
            r for r in self.waiting if self._may_fuse(r) and self._kind(r) == self._kind(first)
        ]
        # TPE's round was proposed for one worker. The others get rounds of their own.
        unproposed = len(self.study.trials) < self.trial_count
        idle = 1 if unproposed else self._jobs - running_jobs
        size = group_size(self._experiment, self._manifest.folds, 1 + len(alike), idle)
        group = [first, *alike][:size]
        if not is_fused(first) and self._is_alone(first):
            self._decide(group, fused=False)
            return group
        for record in group[1:]:
            self.waiting.remove(record)
        self._decide(group, fused=True)
        return group

    def restart(self, record: TrialRecord, reason: str) -> None:
        """Train this trial, and all of its kind that have not begun, one by one."""
        self._observer.warn_once(f"search.fuse: these trials run unfused: {reason}.")
        self._unfusable.add(self._kind(record))
        self._decide([record], fused=False)

    def give_up(self, record: TrialRecord, failed: Failed) -> Event:
        # In a fused job another trial may be to blame, or the size of them all.
        return Restarted(record.number, failed.reason) if is_fused(record) else failed

    def _refill(self, running_jobs: int) -> None:
        search = self._experiment.search
        one_by_one = not self._fuse or (self._unfusable and search.tpe)
        ahead = lookahead(self._experiment, self._manifest.folds, self._jobs)
        self.propose(1 if one_by_one else ahead)
        if self._fuse:
            self._kind_sizes.update(map(self._kind, self.waiting))
        best, control = self.study.best, self.study.control
        if self.waiting or running_jobs or best is None or not search.control:
            return
        if control is None:
            entry = entry_for(best, "start", kind=CONTROL, picks=best.picks, params=best.params)
            self.waiting += self.study.log([entry])
        elif control.state == "unfinished":
            self.waiting.append(control)

    def _may_fuse(self, record: TrialRecord) -> bool:
        if (fused := is_fused(record)) is not None:
            return fused
        return self._fuse and self._kind(record) not in self._unfusable

    def _is_alone(self, record: TrialRecord) -> bool:
        """Whether it has nothing to fuse with. Fusing changes dropout, so `jobs` has no say."""
        if self._manifest.models_per_trial > 1:
            return False
        return record.kind == CONTROL or self._kind_sizes[self._kind(record)] == 1

    def _kind(self, record: TrialRecord) -> str:
        if record.kind == CONTROL:
            return "control"
        if record.number not in self._kinds:
            self._kinds[record.number] = kind_of(config_of(record, self._manifest))
        return self._kinds[record.number]

    def _decide(self, records: list[TrialRecord], *, fused: bool) -> None:
        self.study.log([entry_for(r, "fuse", fused=fused) for r in records if is_fused(r) != fused])
