"""Which trials run next, and which of them together."""

from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from feedline.experiment.fusing import group_size, kind_of, lookahead, models_per_trial
from feedline.experiment.manifest import Manifest
from feedline.experiment.trials import config_of
from feedline.search.folder import RunFolder
from feedline.search.spaces import Point
from feedline.search.study import Study, TrialRecord, entry_for


class TrialQueue:
    """Unfinished trials come first, then new ones, and the control when all others have ended."""

    def __init__(self, folder: RunFolder, manifest: Manifest, study: Study, jobs: int) -> None:
        self._folder, self._manifest, self._study = folder, manifest, study
        self._experiment, self._jobs = manifest.experiment, jobs
        self._trials = self._experiment.trial_count
        self.waiting = deque(r for r in study.trials.values() if r.state == "unfinished")
        self._fuse = self._experiment.search.fuse and self._experiment.resources.workers == 1
        self._kinds: dict[int, str] = {}
        self._kind_sizes = Counter(map(self._kind, study.trials.values() if self._fuse else ()))
        self._unfusable: set[str] = set()
        self._propose = self._sampler()

    def _sampler(self) -> Callable[[int], Point]:
        if self._experiment.search.sampler == "grid":
            return self._experiment.space.grid_point
        if self._experiment.search.sampler == "random":
            return self._experiment.space.random_point
        from feedline.search.tpe import Tpe  # Optuna is slow to import, and not always needed.

        return Tpe(self._experiment, self._study).propose

    def take(self, running_jobs: int) -> list[TrialRecord]:
        """The trials of the next job, all fused or one alone. Empty if none can start now."""
        if not self.waiting:
            self._refill(running_jobs)
        if not self.waiting:
            return []
        first = self.waiting.popleft()
        if not self._may_fuse(first):
            if self._fuse:  # Its checkpoints must not be taken for a fused trial's.
                self._settle([first], fused=False)
            return [first]
        alike = [
            r for r in self.waiting if self._may_fuse(r) and self._kind(r) == self._kind(first)
        ]
        # TPE's round was proposed for one worker. The others get rounds of their own.
        unproposed = len(self._study.trials) < self._trials
        idle = 1 if unproposed else self._jobs - running_jobs
        group = [first, *alike][: group_size(self._experiment, 1 + len(alike), idle)]
        if not first.fused and self._is_alone(first):
            self._settle(group, fused=False)
            return group
        for record in group[1:]:
            self.waiting.remove(record)
        self._settle(group, fused=True)
        return group

    def unfuse(self, record: TrialRecord) -> None:
        """Train this trial, and all of its kind that have not begun, one by one."""
        self._unfusable.add(self._kind(record))
        self._settle([record], fused=False)

    def _refill(self, running_jobs: int) -> None:
        begun = len(self._study.trials)
        wanted = lookahead(self._experiment, self._jobs) if self._fuse else 1
        if self._unfusable:
            wanted = 1 if self._experiment.search.sampler == "tpe" else wanted
        for number in range(begun, min(begun + wanted, self._trials)):
            point = self._propose(number)
            self._start(number, point.picks, point.params)
            if self._fuse:
                self._kind_sizes[self._kind(self._study.trials[number])] += 1
        best, control = self._study.best, self._study.control
        if self.waiting or running_jobs or best is None or not self._experiment.search.control:
            return
        if control is None:
            self._start(best.number, best.picks, best.params, control=True)
        elif control.state == "unfinished":
            self.waiting.append(control)

    def _start(self, number: int, picks: Any, params: Any, **flags: bool) -> None:
        entry = {"event": "start", "trial": number, **flags, "picks": picks, "params": params}
        self._folder.append([entry])
        self.waiting.append(self._study.apply(entry))

    def _may_fuse(self, record: TrialRecord) -> bool:
        if record.fused is None:
            return self._fuse and self._kind(record) not in self._unfusable
        return record.fused

    def _is_alone(self, record: TrialRecord) -> bool:
        """Whether it has nothing to fuse with. Fusing changes dropout, so `jobs` has no say."""
        if models_per_trial(self._experiment) > 1:
            return False
        return record.control or self._kind_sizes[self._kind(record)] == 1

    def _kind(self, record: TrialRecord) -> str:
        if record.control:
            return "control"
        if record.number not in self._kinds:
            self._kinds[record.number] = kind_of(config_of(record, self._manifest))
        return self._kinds[record.number]

    def _settle(self, records: list[TrialRecord], *, fused: bool) -> None:
        entries = [entry_for(r, "fuse", fused=fused) for r in records if r.fused != fused]
        self._folder.append(entries)
        for entry in entries:
            self._study.apply(entry)
