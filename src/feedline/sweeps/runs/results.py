"""A run folder's results at one moment, in the forms that are shown and exported."""

import json
import shlex
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from feedline.common.formatting import counted
from feedline.sweeps.events import Metrics
from feedline.sweeps.runs.agenda import Agenda, carry_over
from feedline.sweeps.runs.folder import RunFolder
from feedline.sweeps.runs.manifest import Manifest
from feedline.sweeps.runs.study import Study, TrialRecord

if TYPE_CHECKING:
    import polars as pl

    from feedline.sweeps.settings.sections import SweepSettings

_NOTABLE_SHARE, _NOTABLE_SECONDS = 0.2, 0.2


@dataclass(frozen=True)
class Results:
    """A run's manifest and its trials. Each workload has a subclass."""

    manifest_type: ClassVar[type[Manifest]]
    study_type: ClassVar[type[Study]] = Study

    manifest: Manifest
    study: Study

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        manifest = cls.manifest_type.read(folder)
        settings = manifest.experiment
        study = cls.study_type(folder, settings.objective, settings.unit, manifest.first_format)
        carry_over(manifest, study)
        return cls(manifest, study)

    @property
    def settings(self) -> "SweepSettings":
        return self.manifest.experiment

    @property
    def folder(self) -> RunFolder:
        return self.study.folder

    @cached_property
    def trial_count(self) -> int:
        return Agenda.of(self.manifest, self.study).trial_count

    @property
    def remaining(self) -> int:
        """The trials that have yet to end."""
        if self.settings.search.is_open_ended:
            return len(self.study.trials) - self.study.finished
        return self.trial_count - self.study.finished

    @property
    def pending(self) -> str | None:
        """What is still to be done, if the sweep is not finished."""
        return counted(self.remaining, "trial") if self.remaining else None

    def baseline(self) -> Metrics:
        """Return the metrics that a trial must beat to be of any use, if the workload knows any."""
        return {}

    def waiting_advice(self) -> str | None:
        """Say why the trials waited for their data, if that took a good part of their time."""
        waits = {record: record.waiting for record in self.study.trials.values()}
        loading, total = (sum(seconds[n] for seconds in waits.values()) for n in (0, 1))
        if loading < max(_NOTABLE_SHARE * total, _NOTABLE_SECONDS):
            return None
        advice = self._remedy(sorted(waits, key=waits.__getitem__, reverse=True), loading)
        return (
            advice and f"The trials waited for data {loading / total:.0%} of their time. {advice}"
        )

    def _remedy(self, records: list[TrialRecord], seconds: float) -> str | None:
        """Return the advice for trials that waited so many `seconds`, the longest first."""
        return next((record.advice for record in records if record.advice), None)

    def how_to_replay(self, number: int) -> str:
        return f"feedline replay {shlex.quote(str(self.folder.path))} --trial {number} --debug"

    def summary(self, record: TrialRecord) -> dict[str, Any]:
        """Return the trial without its history. A workload may add to it."""
        return record.summary()

    def trial(self, record: TrialRecord) -> dict[str, Any]:
        """Return the trial as `show --json` prints it."""
        return self.summary(record) | {"history": record.numbered_history()}

    def to_dict(self) -> dict[str, Any]:
        study = self.study
        return {
            "best": study.best and self.trial(study.best),
            **({"front": [r.number for r in study.front]} if study.objective.has_several else {}),
            "trials": [self.trial(record) for record in study.trials.values()],
        }

    def frame(self) -> "pl.DataFrame":
        import polars as pl

        records, unit = list(self.study.trials.values()), self.study.unit
        trials = [self.summary(record) for record in records]
        searched = {name for record in records for name in record.params}
        for trial, record in zip(trials, records, strict=True):
            # A change of the search may have made a constant of a parameter.
            constants = {name: v for name, v in trial["params"].items() if name in searched}
            trial["params"] = record.params | {
                name: value for name, value in constants.items() if name not in record.params
            }
        indices = [record.best_index for record in records]
        columns = {
            "number": pl.Series([record.number for record in records], dtype=pl.Int64),
            "state": pl.Series([record.state for record in records], dtype=pl.String),
            f"{unit}s": pl.Series([len(record.history) for record in records], dtype=pl.Int64),
            f"best_{unit}": pl.Series([i if i is None else i + 1 for i in indices], dtype=pl.Int64),
        }
        if self.study.objective.limits:
            columns["feasible"] = pl.Series([r.is_feasible for r in records], dtype=pl.Boolean)
        if self.study.objective.has_several:
            front = set(self.study.front)
            columns["front"] = pl.Series([r in front for r in records], dtype=pl.Boolean)
        for part, suffix in (
            ("params", ""),
            ("metrics", ""),
            ("spread", "_std"),
            ("user_attrs", ""),
        ):
            rows = [trial.get(part, {}) for trial in trials]
            for name in dict.fromkeys(name for row in rows for name in row):
                values = _of_one_type([row.get(name) for row in rows])
                title = name + suffix
                while title in columns or title == "error":
                    title = f"{part}.{title}"
                dtype = pl.Float64 if part in ("metrics", "spread") else None
                columns[title] = pl.Series(values, dtype=dtype, strict=False)
        columns["error"] = pl.Series([record.error for record in records], dtype=pl.String)
        return pl.DataFrame(columns)


def _of_one_type(values: list[Any]) -> list[Any]:
    """The values as they are, or as JSON if they are lists, mappings or of mixed types."""
    types = {type(value) for value in values if value is not None}
    if types <= {int, float} or types in ({bool}, {str}):
        return values
    return [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
