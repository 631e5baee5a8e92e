"""A run folder's results at one moment, in the forms that are shown and exported."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from feedline.experiment.manifest import Manifest
from feedline.search.events import Metrics
from feedline.search.folder import RunFolder
from feedline.search.formatting import counted
from feedline.search.study import Study, TrialRecord

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True)
class Results:
    folder: RunFolder
    manifest: Manifest
    study: Study

    @classmethod
    def read(cls, folder: RunFolder) -> "Results":
        manifest = Manifest.read(folder)
        experiment = manifest.experiment
        return cls(folder, manifest, Study(folder, experiment.search.metric, experiment.mode))

    @property
    def remaining(self) -> int:
        """The trials that have yet to end."""
        return self.manifest.experiment.trial_count - self.study.finished

    @property
    def pending(self) -> str | None:
        """What is still to be done, if the sweep is not finished."""
        best, control = self.study.best, self.study.control
        if self.remaining:
            return counted(self.remaining, "trial")
        if best is None:
            return None
        if self.manifest.experiment.search.control and (
            control is None or control.state == "unfinished"
        ):
            return "The control"
        untested = best.test is None and self.manifest.summary["rows"]["test"]
        return "The test of the best trial" if untested else None

    def baseline(self) -> Metrics:
        best = self.study.best
        tested = best.attrs["test"]["baseline"] if best and best.test is not None else {}
        return self.manifest.baseline | tested

    def trial(self, record: TrialRecord) -> dict[str, Any]:
        return record.to_dict(with_test=record is self.study.best)

    def to_dict(self) -> dict[str, Any]:
        study = self.study
        return {
            "best": study.best and self.trial(study.best),
            "trials": [self.trial(record) for record in study.trials.values()],
        } | ({"control": self.trial(study.control)} if study.control else {})

    def frame(self) -> "pl.DataFrame":
        import polars as pl

        records = list(self.study.trials.values())
        trials = [self.trial(record) for record in records]
        indices = [record.best_index for record in records]
        columns = [
            pl.Series("number", [record.number for record in records], pl.Int64),
            pl.Series("state", [record.state for record in records], pl.String),
            pl.Series("epochs", [len(record.history) for record in records], pl.Int64),
            pl.Series("best_epoch", [i if i is None else i + 1 for i in indices], pl.Int64),
        ]
        for part, suffix in (("params", ""), ("metrics", ""), ("spread", "_std")):
            rows = [trial.get(part, {}) for trial in trials]
            for name in dict.fromkeys(name for row in rows for name in row):
                values = _of_one_type([row.get(name) for row in rows])
                dtype = None if part == "params" else pl.Float64
                columns.append(pl.Series(name + suffix, values, dtype, strict=False))
        errors = pl.Series("error", [record.error for record in records], pl.String)
        return pl.DataFrame([*columns, errors])


def _of_one_type(values: list[Any]) -> list[Any]:
    """The values as they are, or as JSON if they are lists, mappings or of mixed types."""
    types = {type(value) for value in values if value is not None}
    if types <= {int, float} or types in ({bool}, {str}):
        return values
    return [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
