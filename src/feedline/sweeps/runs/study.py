"""What is known of a sweep's trials: the sum of the entries in its journal."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from feedline.sweeps.events import Metrics, Mode, best_index, cost
from feedline.sweeps.runs.folder import Entry, RunFolder

State = Literal["complete", "pruned", "failed", "unfinished"]


@dataclass(eq=False)
class TrialRecord:
    """One trial, or a control: a run with its parameters that is neither ranked nor pruned."""

    number: int
    metric: str
    mode: Mode
    picks: dict[str, Any]
    params: dict[str, Any]
    control: bool = False
    unit: str = "epoch"
    """What its reports are called."""
    state: State = "unfinished"
    history: list[Metrics] = field(default_factory=list)
    spreads: list[Metrics] = field(default_factory=list)
    seconds: list[dict[str, float]] = field(default_factory=list)
    error: str | None = None
    attrs: dict[str, Entry] = field(default_factory=dict)
    """The entry of its end, and the last of each kind that the workload has logged for it."""

    @property
    def test(self) -> Metrics | None:
        """The metrics that the workload has added in finishing the best trial."""
        return self.attrs["test"]["metrics"] if "test" in self.attrs else None

    @property
    def best_index(self) -> int | None:
        return best_index(self.history, self.metric, self.mode)

    @property
    def value(self) -> float | None:
        """The sweep's metric in the best report."""
        return None if (index := self.best_index) is None else self.history[index][self.metric]

    def note_epoch(self, epoch: int, metrics: Metrics, spread: Metrics, seconds: Any) -> None:
        # A resumed trial tells again of the epochs since its checkpoint.
        self.history[epoch - 1 :] = [metrics]
        self.spreads[epoch - 1 :] = [spread]
        self.seconds[epoch - 1 :] = [seconds]

    def to_dict(self, *, with_test: bool = False) -> dict[str, Any]:
        """The trial as `show --json` prints it."""
        index = self.best_index
        metrics = {} if index is None else self.history[index]
        trial: dict[str, Any] = {
            "number": self.number,
            "state": self.state,
            "params": self.params,
            "metrics": metrics | ((self.test or {}) if with_test else {}),
            "history": [{self.unit: step, **row} for step, row in enumerate(self.history, 1)],
        }
        if index is not None and self.spreads[index]:
            trial["spread"] = self.spreads[index]
        if self.error is not None:
            trial["error"] = self.error
        return trial


class Study:
    """The trials of a run folder, as far as its journal went when this was made or last logged."""

    def __init__(self, folder: RunFolder, metric: str, mode: Mode, unit: str = "epoch") -> None:
        self.folder, self.metric, self.mode, self.unit = folder, metric, mode, unit
        self.trials: dict[int, TrialRecord] = {}
        self.controls: dict[int, TrialRecord] = {}
        self.best: TrialRecord | None = None
        """The best complete trial; of equal ones, the first."""
        self.ensemble: Entry | None = None
        """The last `ensemble` entry, unless the complete trials have changed since."""
        folder.read_journal(self._apply)

    @property
    def finished(self) -> int:
        """The number of trials that have ended, in any way."""
        return sum(record.state != "unfinished" for record in self.trials.values())

    def log(self, entries: Sequence[Entry]) -> list[TrialRecord]:
        """Add entries to the journal in one write, and return the record of each."""
        if entries:
            self.folder.append(entries)
        return [self._apply(entry) for entry in entries]

    @property
    def control(self) -> TrialRecord | None:
        return self.controls.get(self.best.number) if self.best else None

    def rank(self, record: TrialRecord) -> tuple[float, int]:
        """A key that sorts better trials first."""
        if (value := record.value) is None:
            return float("inf"), record.number
        return cost(value, self.mode), record.number

    def leaderboard(self) -> list[TrialRecord]:
        """Complete trials from best to worst, then the others likewise, and failed ones last."""
        return sorted(
            self.trials.values(),
            key=lambda record: (
                record.state == "failed",
                record.state != "complete",
                self.rank(record),
            ),
        )

    def _apply(self, entry: Entry) -> TrialRecord:
        control, number = entry.get("control", False), entry["trial"]
        records = self.controls if control else self.trials
        if entry["event"] == "start":
            records[number] = TrialRecord(
                number, self.metric, self.mode, entry["picks"], entry["params"], control, self.unit
            )
        record = records[number]
        match entry["event"]:
            case "epoch":
                record.note_epoch(
                    entry["epoch"], entry["metrics"], entry["spread"], entry["seconds"]
                )
            case "end":
                record.state, record.error = entry["state"], entry.get("error")
                record.attrs["end"] = entry
                if record.state == "complete" and not control:
                    self.best = min(self.best or record, record, key=self.rank)
                    self.ensemble = None
            case "ensemble":
                self.ensemble = entry
            case "retrain":
                self.ensemble = None
                record.state, record.attrs["retrain"] = "unfinished", entry
                record.attrs.pop("test", None)
                complete = [other for other in self.trials.values() if other.state == "complete"]
                self.best = min(complete, key=self.rank, default=None)
            case event if event != "start":
                record.attrs[event] = entry
        return record


def entry_for(record: TrialRecord, event: str, **values: Any) -> Entry:
    flags = {"control": True} if record.control else {}
    return {"event": event, "trial": record.number, **flags, **values}
