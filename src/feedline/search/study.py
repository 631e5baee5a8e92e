"""What is known of a sweep's trials: the sum of the entries in its journal."""

from dataclasses import dataclass, field
from typing import Any, Literal

from feedline.search.events import Metrics, Mode, best_index, cost

Entry = dict[str, Any]
State = Literal["complete", "pruned", "failed", "unfinished"]


@dataclass(eq=False)
class TrialRecord:
    """One trial, or the control that was run with that trial's parameters."""

    number: int
    metric: str
    mode: Mode
    picks: dict[str, Any]
    params: dict[str, Any]
    control: bool = False
    state: State = "unfinished"
    fused: bool | None = None
    """Whether it trains as part of a vectorised model. None until `search.fuse` has settled it."""
    history: list[Metrics] = field(default_factory=list)
    spreads: list[Metrics] = field(default_factory=list)
    seconds: list[dict[str, float]] = field(default_factory=list)
    error: str | None = None
    test: Metrics | None = None
    test_baseline: Metrics | None = None

    @property
    def best_index(self) -> int | None:
        return best_index(self.history, self.metric, self.mode)

    @property
    def value(self) -> float | None:
        """The sweep's metric in the best epoch."""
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
            "history": [{"epoch": epoch, **row} for epoch, row in enumerate(self.history, 1)],
        }
        if index is not None and self.spreads[index]:
            trial["spread"] = self.spreads[index]
        if self.error is not None:
            trial["error"] = self.error
        return trial


class Study:
    def __init__(self, metric: str, mode: Mode) -> None:
        self.metric, self.mode = metric, mode
        self.trials: dict[int, TrialRecord] = {}
        self.controls: dict[int, TrialRecord] = {}
        self.best: TrialRecord | None = None
        """The best complete trial; of equal ones, the first."""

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

    def apply(self, entry: Entry) -> TrialRecord:
        control, number = entry.get("control", False), entry["trial"]
        records = self.controls if control else self.trials
        if entry["event"] == "start":
            records[number] = TrialRecord(
                number, self.metric, self.mode, entry["picks"], entry["params"], control
            )
        record = records[number]
        match entry["event"]:
            case "epoch":
                record.note_epoch(
                    entry["epoch"], entry["metrics"], entry["spread"], entry["seconds"]
                )
            case "fuse":
                record.fused = entry["fused"]
            case "end":
                record.state, record.error = entry["state"], entry.get("error")
                if record.state == "complete" and not control:
                    self.best = min(self.best or record, record, key=self.rank)
            case "test":
                record.test, record.test_baseline = entry["metrics"], entry["baseline"]
        return record


def entry_for(record: TrialRecord, event: str, **values: Any) -> Entry:
    flags = {"control": True} if record.control else {}
    return {"event": event, "trial": record.number, **flags, **values}
