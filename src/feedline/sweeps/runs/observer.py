"""Telling the user how a sweep is going, in plain lines on standard error."""

import sys
import time

from feedline.common.formatting import counted, listed, printable, short
from feedline.common.streams import SafeStream
from feedline.sweeps.runs.study import Study, TrialRecord

_SECONDS_OF_SILENCE = 30


class Observer:
    """Writes a line for each trial that ends, and a progress line after a long silence."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._quiet = quiet
        self._warned: set[str] = set()
        self._last_line = time.monotonic()

    def write(self, text: str, style: str = "") -> None:
        """Show printable `text`. `style` is for a display that has colours."""
        print(text, file=SafeStream(sys.stderr), flush=True)

    def note(self, text: str, style: str = "") -> None:
        self._last_line = time.monotonic()
        if not self._quiet:
            self.write(printable(text, lines=True), style)

    def warn(self, text: str) -> None:
        self.write(f"Warning: {printable(text, lines=True)}", "yellow")

    def warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.warn(text)

    def progress(self, stage: str, done: int, total: int | None) -> None:
        """Tell how far a stage of preparing the data has come."""
        if self._silent_for_long():
            self.note(f"{stage}: {f'{done / total:.0%}' if total else f'{done:,}'}")

    def begin(self, study: Study, trials: int | None) -> None:
        """The sweep starts, and continues until it has this many trials, or else its time is up."""

    def advanced(self, record: TrialRecord, steps: int | None) -> None:
        if self._silent_for_long():
            self.note(f"{title_of(record)}: {position_of(record, steps)}")

    def ended(self, record: TrialRecord, study: Study) -> None:
        if record.state == "failed":
            params = f" ({listed(record.params)})" if record.params else ""
            self.note(f"{title_of(record)} failed{params}: {record.error}", "red")
            return
        ending = (
            f"{title_of(record)} {record.outcome} after {counted(len(record.history), record.unit)}"
        )
        if record.value is None and not record.is_ranked:
            self.note(ending)
            return
        mark = " (best so far)" if record is study.best else ""
        self.note(
            f"{ending}: {scores_of(record)}{mark}  {listed(record.params)}".rstrip(),
            "green" if record is study.best else "dim" if record.state == "pruned" else "",
        )

    def _silent_for_long(self) -> bool:
        return time.monotonic() - self._last_line > _SECONDS_OF_SILENCE


def title_of(record: TrialRecord) -> str:
    if record.is_ranked:
        return f"Trial {record.number}"
    return f"{record.kind.replace('_', ' ').capitalize()} of trial {record.number}"


def scores_of(record: TrialRecord) -> str:
    """List the values that the trial is judged by."""
    metrics, names = record.metrics, record.objective.names
    return ", ".join(f"{name} {short(metrics.get(name))}" for name in names)


def position_of(record: TrialRecord, steps: int | None) -> str:
    run = f"run {len(record.repeats) + 1}, " if record.repeats else ""
    position = f"{run}{record.unit} {len(record.current_run.history)}"
    return position + (f" of {steps}" if steps else "")
