"""A running trial's account of its own reports.

A checkpoint is used only if the journal has all of its reports, because a resumed trial never makes
those reports again.
"""

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from feedline.errors import RunError
from feedline.sweeps.events import Metrics, Notice, Reported
from feedline.sweeps.objective import Objective, Rank

State = TypeVar("State")


@dataclass
class Recorder(Generic[State]):
    """Numbers one trial's reports, and keeps the trial's state at the best one.

    The earliest report wins a tie. Recording takes the same time however many came before.
    """

    trial: int
    objective: Objective
    best_state: State
    patience: int | None = None
    """A report is the last if this many in a row have not improved on the best."""
    step: int = 0
    """The number of reports so far."""
    digest: int = 0
    """A checksum of the reports so far."""
    best_rank: Rank | None = None
    """That of the best report. None until a report has a value."""
    _best_step: int = 1

    def record(
        self,
        metrics: Metrics,
        state: Callable[[], State],
        *,
        last: bool,
        seconds: dict[str, float],
        spread: Metrics | None = None,
    ) -> Reported:
        """Add a report and return its event. `state` is called if the report is the best so far."""
        if self._add(metrics):
            self.best_state = state()
        last |= self.patience is not None and self.step - self._best_step >= self.patience
        return Reported(self.trial, self.step, metrics, spread or {}, seconds, last)

    def restore(self, reports: Sequence[Metrics], best_state: State) -> None:
        """Make a new recorder continue after the reports of a checkpoint."""
        for metrics in reports:
            self._add(metrics)
        self.best_state = best_state

    def _add(self, metrics: Metrics) -> bool:
        """Count a report, and return whether it is the best so far."""
        self.step += 1
        self.digest = _digest([metrics], self.digest)
        rank = self.objective.report_rank(metrics)
        if rank is None or (self.best_rank is not None and rank >= self.best_rank):
            return False
        self.best_rank, self._best_step = rank, self.step
        return True


def journalled(step: int, digest: int | None, journal: Sequence[Metrics]) -> Sequence[Metrics]:
    """Return the journal's first `step` reports, or raise a RunError if they lack that `digest`."""
    if step > len(journal):
        raise RunError(
            f"it is ahead of the journal, which has {len(journal)} of its {step} reports"
        )
    if digest not in (None, _digest(journal[:step])):
        raise RunError("its metrics are not those in the journal")
    return journal[:step]


def unusable_checkpoint(trial: int, why: object, *, has_earlier: bool = False) -> Notice:
    outcome = "goes back to an earlier one" if has_earlier else "starts over"
    return Notice(f"The checkpoint of trial {trial} cannot be used: {why}. The trial {outcome}.")


def _digest(reports: Sequence[Metrics], earlier: int = 0) -> int:
    return zlib.crc32("".join(map(json.dumps, reports)).encode(), earlier)
