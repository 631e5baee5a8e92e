"""Progress on standard error: a live display on a terminal, and plain lines in a log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Column
from rich.text import Text

from feedline.common.formatting import printable, short
from feedline.sweeps.runs.observer import Observer, position_of, title_of
from feedline.sweeps.runs.study import Study, TrialRecord

_TRIALS_SHOWN = 8


@contextmanager
def watching() -> Iterator[Observer]:
    if not sys.stderr.isatty():
        yield Observer()
        return
    observer = LiveObserver()
    with observer.display:
        try:
            yield observer
        finally:
            observer.clear()


class LiveObserver(Observer):
    """Shows a bar for the sweep and one for each running trial, below the lines so far."""

    def __init__(self) -> None:
        super().__init__()
        self.display = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TextColumn("{task.fields[status]}", markup=False, table_column=Column(no_wrap=True)),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=Console(stderr=True),
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
        )
        self._bars: dict[str, TaskID] = {}
        self._ended = 0

    def write(self, text: str, style: str = "") -> None:
        self.display.console.print(Text(text, style), soft_wrap=True)

    def progress(self, stage: str, done: int, total: int | None) -> None:
        if stage not in self._bars:
            self.clear()
        self._draw(stage, done, total, f"{done / total:.0%}" if total else f"{done:,}")

    def begin(self, study: Study, trials: int | None) -> None:
        self.clear()
        self._trials = trials
        self._ended = study.finished
        self._draw_sweep(study)

    def advanced(self, record: TrialRecord, steps: int | None) -> None:
        if title_of(record) in self._bars or len(self._bars) <= _TRIALS_SHOWN:
            status = position_of(record, steps)
            if record.history and record.metric in record.history[-1]:
                status += f", {record.metric} {short(record.history[-1][record.metric])}"
            self._draw(title_of(record), len(record.history), steps, status)

    def ended(self, record: TrialRecord, study: Study) -> None:
        if title_of(record) in self._bars:
            self.display.remove_task(self._bars.pop(title_of(record)))
        self._ended += record.is_ranked
        self._draw_sweep(study)
        super().ended(record, study)

    def clear(self) -> None:
        while self._bars:
            self.display.remove_task(self._bars.popitem()[1])

    def _draw_sweep(self, study: Study) -> None:
        status = f"{self._ended:,}{f' of {self._trials:,}' if self._trials else ''} trials"
        if study.best is not None:
            status += f", best {study.metric} {short(study.best.value)}"
        self._draw("Sweep", self._ended, self._trials, status)

    def _draw(self, title: str, done: int, total: int | None, status: str) -> None:
        if title not in self._bars:
            self._bars[title] = self.display.add_task(printable(title), total=total, status="")
        self.display.update(self._bars[title], completed=done, status=printable(status))
