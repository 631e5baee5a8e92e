"""What is known of a sweep's trials, from the entries in its journal."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from feedline.errors import ArgumentError
from feedline.sweeps.events import Metrics, Mode, cost
from feedline.sweeps.runs.folder import Entry, RunFolder
from feedline.sweeps.runs.suggestion import Suggestion

State = Literal["complete", "pruned", "failed", "unfinished"]


@dataclass(eq=False)
class TrialRecord:
    """One trial, or an extra training with its parameters that a workload has added."""

    number: int
    metric: str
    mode: Mode
    picks: dict[str, Any]
    params: dict[str, Any]
    kind: str = "trial"
    """A workload names its extra trainings. They are neither ranked nor pruned."""
    unit: str = "step"
    """The word for one of its reports."""
    state: State = "unfinished"
    history: list[Metrics] = field(default_factory=list)
    spreads: list[Metrics] = field(default_factory=list)
    seconds: list[dict[str, float]] = field(default_factory=list)
    error: str | None = None
    attrs: dict[str, Entry] = field(default_factory=dict)
    """The entry of its end, and the last of each kind that the workload has logged for it."""
    returned: bool = False
    """Whether its function returned its value, which is then its last report."""
    rows: list[int] = field(default_factory=list)
    """For each report, the rows that the trial had trained on, or 0 if that is unknown."""
    reports_in_pass: bool = False
    """Whether it has reported the sweep's metric inside a pass over its loader."""
    advice: str | None = None
    """The last that its loaders have given on its waiting for data."""
    furthest_step: int = 0
    """The most reports that it has had. It has fewer while a resume repeats some."""
    carried: dict[str, Any] | None = None
    """If the space has changed since it began, the picks of its values that the space holds."""
    suggestions: dict[str, Suggestion] = field(default_factory=dict)
    """What its function has asked for, by name. `params` has their values too."""
    drafts: list[Suggestion] = field(default_factory=list)
    """What the sampler picked at its start, for the parameters that it was likely to ask for."""
    fixed: dict[str, Any] = field(default_factory=dict)
    """The values that `start_with` gives to parameters that its function asks for."""
    user_attrs: dict[str, Any] = field(default_factory=dict)
    named_steps: list[int | None] = field(default_factory=list)
    """For each report, the step that it named if it had Optuna's form."""
    first_named: int | None = None
    """The number of the first such report."""
    advised: set[int] = field(default_factory=set)
    """The reports in Optuna's form at which the pruner advised it to stop."""
    _delivered: list[int] = field(default_factory=list)
    """For each report, the rows of the trial's loader at that time."""
    _best: list[int | None] = field(default_factory=list)
    """For each report, the index of the best one up to there. The earliest wins a tie."""

    @property
    def is_ranked(self) -> bool:
        return self.kind == "trial"

    @property
    def all_picks(self) -> dict[str, Any]:
        """Its picks from the present space, and those that it has asked for."""
        picks = self.picks if self.carried is None else self.carried
        return picks | {each.parameter.key: each.pick for each in self.suggestions.values()}

    @property
    def machine_failed(self) -> bool:
        """Whether it failed for a cause that may lie in the machine, and is to be tried again."""
        return self.state == "failed" and "machine" in self.attrs["end"]

    @property
    def waiting(self) -> tuple[float, float]:
        """The seconds that it has waited for data up to its last report, and all its seconds."""
        loading = sum(seconds.get("loading", 0.0) for seconds in self.seconds)
        return loading, sum(sum(seconds.values()) for seconds in self.seconds)

    @property
    def best_index(self) -> int | None:
        """The index of the report that holds the trial's value, if any has one."""
        if self.returned:
            return len(self.history) - 1
        return self._best[-1] if self._best else None

    @property
    def value(self) -> float | None:
        """What the trial is ranked by: the value that it returned, or else its best report's."""
        return None if (index := self.best_index) is None else self.history[index][self.metric]

    @property
    def metrics(self) -> Metrics:
        """The report that holds its value, with the other metrics that belong to that value."""
        if (index := self.best_index) is None:
            return {}
        own = self.history[index]
        if self.state == "unfinished":
            return dict(own)
        latest = {name: value for row in self.history for name, value in row.items()}
        names = latest if self.returned else self._totals()
        return own | {name: latest[name] for name in names if name not in own}

    def _totals(self) -> list[str]:
        """Name the metrics of the whole trial: those reported once, or after its last step."""
        last = max(index for index, row in enumerate(self.history) if self.metric in row)
        earlier = {name for row in self.history[:last] for name in row}
        counts = Counter(name for row in self.history for name in row)
        return [name for name, count in counts.items() if count == 1 or name not in earlier]

    def blank(self) -> "TrialRecord":
        """Return the record of the same trial as it was before its first report."""
        return TrialRecord(
            self.number, self.metric, self.mode, self.picks, dict(self.params), self.kind, self.unit
        )

    def add_suggestion(self, suggestion: Suggestion) -> None:
        name = suggestion.parameter.name
        self.suggestions[name], self.params[name] = suggestion, suggestion.value

    def rows_with(self, delivered: int) -> int:
        """Return the trial's rows at its next report. A count that has fallen is a new loader's."""
        rows, before = (self.rows[-1], self._delivered[-1]) if self.rows else (0, 0)
        return rows + (delivered - before if delivered >= before else delivered)

    def add_report(
        self,
        step: int,
        metrics: Metrics,
        spread: Metrics,
        seconds: Any,
        delivered: int = 0,
        at: int | None = None,
    ) -> None:
        # A resumed trial repeats the reports since its checkpoint.
        columns = self.history, self.spreads, self.seconds, self.rows, self._delivered, self._best
        for column in (*columns, self.named_steps):
            del column[step - 1 :]
        self.furthest_step = max(self.furthest_step, step)
        self.rows.append(self.rows_with(delivered))
        self._delivered.append(delivered)
        value, best = metrics.get(self.metric), self.value
        if value is not None and (best is None or cost(value, self.mode) < cost(best, self.mode)):
            self._best.append(len(self.history))
        else:
            self._best.append(self.best_index)
        self.history.append(metrics)
        self.spreads.append(spread)
        self.seconds.append(seconds)
        self.named_steps.append(at)
        if at is not None and self.first_named is None:
            self.first_named = step

    def numbered_history(self, start: int = 0) -> list[dict[str, Any]]:
        """Return the reports from the index `start` on, each with its number."""
        return [{self.unit: n, **row} for n, row in enumerate(self.history[start:], start + 1)]

    def summary(self) -> dict[str, Any]:
        """The trial as `show --json` prints it, without its history."""
        index = self.best_index
        trial: dict[str, Any] = {
            "number": self.number,
            "state": self.state,
            "params": self.params,
            "metrics": self.metrics,
        }
        if index is not None and self.spreads[index]:
            trial["spread"] = self.spreads[index]
        if self.user_attrs:
            trial["user_attrs"] = self.user_attrs
        if self.error is not None:
            trial["error"] = self.error
        return trial


class Study:
    """The trials in the journal when it was read, with those that were logged here since."""

    def __init__(
        self, folder: RunFolder, metric: str, mode: Mode, unit: str, first_format: int
    ) -> None:
        self.folder, self.metric, self.mode, self.unit = folder, metric, mode, unit
        self.first_format = first_format
        self.trials: dict[int, TrialRecord] = {}
        self.unranked: dict[tuple[str, int], TrialRecord] = {}
        """The workload's extra trainings, by their kind and their trial's number."""
        self.best: TrialRecord | None = None
        """The best complete trial; of equal ones, the first."""
        folder.read_journal(self.apply)

    @property
    def finished(self) -> int:
        """The number of trials that have ended, in any way."""
        return sum(record.state != "unfinished" for record in self.trials.values())

    def trial(self, number: int) -> TrialRecord:
        """Return the trial that the user has asked for."""
        if number not in self.trials:
            has = f"trials 0 to {len(self.trials) - 1}" if self.trials else "no trial yet"
            raise ArgumentError(f"There is no trial {number!r}: {self.folder.path} has {has}.")
        return self.trials[number]

    def log(self, entries: Sequence[Entry]) -> list[TrialRecord]:
        """Add entries to the journal in one write, and return the record of each."""
        if entries:
            self.folder.append(entries)
        return [self.apply(entry) for entry in entries]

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
        """Update the entry's record, and return it. A subclass may follow events of its own."""
        kind, number = entry.get("kind", "trial"), entry["trial"]
        records: dict[Any, TrialRecord] = self.trials if kind == "trial" else self.unranked
        key = number if kind == "trial" else (kind, number)
        if entry["event"] == "start":
            records[key] = TrialRecord(
                number, self.metric, self.mode, entry["picks"], entry["params"], kind, self.unit
            )
        record = records[key]
        match entry["event"]:
            case "start":
                record.drafts = list(map(Suggestion.from_dict, entry.get("drafts", ())))
                record.fixed = entry.get("fixed", {})
            case "suggest":
                record.add_suggestion(Suggestion.from_dict(entry))
            case "user_attr":
                record.user_attrs[entry["name"]] = entry["value"]
            case "epoch":  # The journal's name for a report, whatever its unit.
                step, metrics, rows = entry["epoch"], entry["metrics"], entry.get("rows", 0)
                record.add_report(
                    step, metrics, entry["spread"], entry["seconds"], rows, entry.get("at")
                )
                if "advised" in entry:
                    record.advised.add(step)
                record.reports_in_pass |= "in_pass" in entry and self.metric in metrics
                record.advice = entry.get("advice", record.advice)
            case "end":
                record.state, record.error = entry["state"], entry.get("error")
                record.attrs["end"], record.returned = entry, entry.get("returned", False)
                record.attrs.pop("discard", None)
                if record.state == "complete" and record.is_ranked:
                    self.best = min(self.best or record, record, key=self.rank)
            case "retry":
                record.state, record.error, record.attrs["retry"] = "unfinished", None, entry
            case "retrain":
                record.state, record.attrs["retrain"], record.returned = "unfinished", entry, False
                complete = [other for other in self.trials.values() if other.state == "complete"]
                self.best = min(complete, key=self.rank, default=None)
            case event:
                record.attrs[event] = entry
        return record


def entry_for(record: TrialRecord, event: str, **values: Any) -> Entry:
    kind = {} if record.is_ranked else {"kind": record.kind}
    return {"event": event, "trial": record.number, **kind, **values}
