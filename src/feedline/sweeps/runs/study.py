"""What is known of a sweep's trials, from the entries in its journal."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from feedline.errors import ArgumentError
from feedline.sweeps.events import Metrics, Mode
from feedline.sweeps.objective import Objective, Rank, front_of
from feedline.sweeps.runs.folder import Entry, RunFolder
from feedline.sweeps.runs.suggestion import Suggestion

State = Literal["complete", "pruned", "failed", "unfinished"]


@dataclass(eq=False)
class TrialRecord:
    """One trial, or an extra training with its parameters that a workload has added."""

    number: int
    objective: Objective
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
    repeats: list["TrialRecord"] = field(default_factory=list)
    """The later runs of a function under `search.repeats`. All else here is the first run's."""
    _delivered: list[int] = field(default_factory=list)
    """For each report, the rows of the trial's loader at that time."""
    _best: list[int | None] = field(default_factory=list)
    """For each report, the index of the best one up to there. The earliest wins a tie."""

    @property
    def metric(self) -> str:
        return self.objective.metric

    @property
    def current_run(self) -> "TrialRecord":
        """The run that is under way or has ended the trial early, or else the first."""
        return self.repeats[-1] if self.repeats and self.state != "complete" else self

    @property
    def is_ranked(self) -> bool:
        return self.kind == "trial"

    @property
    def present_picks(self) -> dict[str, Any]:
        """Its picks from the present space."""
        return self.picks if self.carried is None else self.carried

    @property
    def all_picks(self) -> dict[str, Any]:
        """Its picks from the present space, and those that it has asked for."""
        asked = {each.parameter.key: each.pick for each in self.suggestions.values()}
        return self.present_picks | asked

    @property
    def machine_failed(self) -> bool:
        """Whether it failed for a cause that may lie in the machine, and is to be tried again."""
        return self.state == "failed" and "machine" in self.attrs["end"]

    @property
    def waiting(self) -> tuple[float, float]:
        """The seconds that it has waited for data up to its last report, and all its seconds."""
        loading = sum(seconds.get("loading", 0.0) for seconds in self.all_seconds)
        return loading, sum(sum(seconds.values()) for seconds in self.all_seconds)

    @property
    def all_seconds(self) -> list[dict[str, float]]:
        return [seconds for run in (self, *self.repeats) for seconds in run.seconds]

    @property
    def best_index(self) -> int | None:
        """The index of the report that holds the trial's value, if any has one."""
        if self.returned:
            return len(self.history) - 1
        return self._best[-1] if self._best else None

    @property
    def value(self) -> float | None:
        """What it returned, or else its best report's first metric. With repeats, the mean."""
        if self._has_mean:
            return self.metrics[self.metric]
        return None if (index := self.best_index) is None else self.history[index][self.metric]

    @property
    def rank(self) -> Rank:
        objective = self.objective
        return objective.rank({self.metric: self.value} if objective.is_plain else self.metrics)

    @property
    def is_feasible(self) -> bool:
        """Whether it is complete, has a value of each metric, and meets the constraints."""
        return self.state == "complete" and self.rank[0] == 0

    @property
    def outcome(self) -> str:
        """Its state as people are shown it."""
        is_outside = self.is_ranked and self.state == "complete" and not self.is_feasible
        return "infeasible" if is_outside else self.state

    @property
    def metrics(self) -> Metrics:
        """The report that holds its value, with the other metrics that belong to that value."""
        if self._has_mean:
            return self._over_runs(statistics.fmean)
        return self._own_metrics(has_ended=self.state != "unfinished")

    @property
    def spread(self) -> Metrics:
        """The standard deviations of those of its metrics that are means."""
        if self._has_mean:
            return self._over_runs(statistics.stdev)
        return {} if (index := self.best_index) is None else self.spreads[index]

    @property
    def _has_mean(self) -> bool:
        return bool(self.repeats) and self.state == "complete"

    def _metrics_of_runs(self) -> list[Metrics]:
        return [run._own_metrics(has_ended=True) for run in (self, *self.repeats)]

    def _over_runs(self, statistic: Callable[[list[float]], float]) -> Metrics:
        """A metric that one of the runs lacks is undefined, since the others would flatter it."""
        runs = self._metrics_of_runs()
        found = {name: [v for run in runs if (v := run.get(name)) is not None] for name in runs[0]}
        return {name: statistic(v) if len(v) == len(runs) else None for name, v in found.items()}

    def _own_metrics(self, *, has_ended: bool) -> Metrics:
        if (index := self.best_index) is None:
            return {}
        own = self.history[index]
        if not has_ended:
            return dict(own)
        latest = {name: value for row in self.history for name, value in row.items()}
        names = latest if self.returned else self._totals()
        found = own | {name: latest[name] for name in names if name not in own}
        others = [name for name in self.objective.names if name in latest and name not in found]
        return found | {name: self._beside(index, name) for name in others}

    def _beside(self, index: int, name: str) -> float | None:
        """Return the value that belongs to a report, of a metric that has reports of its own."""
        scored = [i for i, row in enumerate(self.history) if self.metric in row]
        others = [i for i, row in enumerate(self.history) if name in row]
        if len(scored) == len(others):
            return self.history[others[scored.index(index)]][name]
        return self.history[min(others, key=lambda i: abs(i - index))][name]

    def _totals(self) -> list[str]:
        """Name the metrics of the whole trial: those reported once, or after its last step."""
        last = max(index for index, row in enumerate(self.history) if self.metric in row)
        earlier = {name for row in self.history[:last] for name in row}
        counts = Counter(name for row in self.history for name in row)
        return [name for name, count in counts.items() if count == 1 or name not in earlier]

    def blank(self) -> "TrialRecord":
        """Return the record of the same trial as it was before its first report."""
        params = dict(self.params)
        return TrialRecord(self.number, self.objective, self.picks, params, self.kind, self.unit)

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
        rank_of, index = self.objective.report_rank, self.best_index
        rank, best = rank_of(metrics), None if index is None else rank_of(self.history[index])
        if rank is not None and (best is None or rank < best):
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
        trial: dict[str, Any] = {
            "number": self.number,
            "state": self.state,
            "params": self.params,
            "metrics": self.metrics,
        }
        if spread := self.spread:
            trial["spread"] = spread
        if self._has_mean:
            trial["repeats"] = self._metrics_of_runs()
        if self.state == "complete" and not self.objective.is_plain:
            trial["feasible"] = self.is_feasible
        if self.user_attrs:
            trial["user_attrs"] = self.user_attrs
        if self.error is not None:
            trial["error"] = self.error
        return trial


class Study:
    """The trials in the journal when it was read, with those that were logged here since."""

    def __init__(
        self, folder: RunFolder, objective: Objective, unit: str, first_format: int
    ) -> None:
        self.folder, self.objective, self.unit = folder, objective, unit
        self.metric: str = objective.metric
        self.mode: Mode = objective.mode
        self.first_format = first_format
        self.trials: dict[int, TrialRecord] = {}
        self.unranked: dict[tuple[str, int], TrialRecord] = {}
        """The workload's extra trainings, by their kind and their trial's number."""
        self.best: TrialRecord | None = None
        """The best complete trial that meets the constraints; of equal ones, the first."""
        self._front: dict[TrialRecord, Rank] = {}
        """The front when it was last asked for, and the trials that have completed since."""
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

    def rank(self, record: TrialRecord) -> tuple[Rank, int]:
        """A key that sorts better trials first."""
        return record.rank, record.number

    @property
    def front(self) -> list[TrialRecord]:
        """The trials that no other beats in all metrics, the best first."""
        if not self.objective.has_several:
            return [self.best] if self.best else []
        self._front = {record: self._front[record] for record in front_of(self._front)}
        return sorted(self._front, key=lambda record: (self._front[record], record.number))

    def _admit(self, records: Iterable[TrialRecord]) -> None:
        for record in records:
            if record.is_ranked and record.is_feasible:
                self.best = min(self.best or record, record, key=self.rank)
                if self.objective.has_several:
                    self._front[record] = record.rank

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
                number, self.objective, entry["picks"], entry["params"], kind, self.unit
            )
        record = records[key]
        run = record.current_run
        match entry["event"]:
            case "start":
                record.drafts = list(map(Suggestion.from_dict, entry.get("drafts", ())))
                record.fixed = entry.get("fixed", {})
            case "suggest":
                record.add_suggestion(Suggestion.from_dict(entry))
            case "user_attr":
                run.user_attrs[entry["name"]] = entry["value"]
            case "epoch":  # The journal's name for a report, whatever its unit.
                step, metrics, rows = entry["epoch"], entry["metrics"], entry.get("rows", 0)
                run.add_report(
                    step, metrics, entry["spread"], entry["seconds"], rows, entry.get("at")
                )
                if "advised" in entry:
                    record.advised.add(step)
                run.reports_in_pass |= "in_pass" in entry and self.metric in metrics
                record.advice = entry.get("advice", record.advice)
            case "repeat":  # One of its runs is complete, and the next begins.
                record.attrs["repeat"], run.returned = entry, entry.get("returned", False)
                record.repeats.append(record.blank())
            case "end":
                record.state, record.error = entry["state"], entry.get("error")
                record.attrs["end"], run.returned = entry, entry.get("returned", False)
                record.attrs.pop("discard", None)
                self._admit([record])
            case "retry":
                record.state, record.error, record.attrs["retry"] = "unfinished", None, entry
                if "anew" in entry:
                    run.user_attrs.clear()
            case "retrain":
                record.state, record.attrs["retrain"], record.returned = "unfinished", entry, False
                record.repeats, self.best, self._front = [], None, {}
                self._admit(self.trials.values())
            case event:
                record.attrs[event] = entry
        return record


def entry_for(record: TrialRecord, event: str, **values: Any) -> Entry:
    kind = {} if record.is_ranked else {"kind": record.kind}
    return {"event": event, "trial": record.number, **kind, **values}
