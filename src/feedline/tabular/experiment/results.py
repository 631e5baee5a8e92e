"""The results of a run that tuned a model on a table."""

from dataclasses import dataclass
from typing import Any

from feedline.sweeps.events import Metrics
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.study import TrialRecord
from feedline.tabular.experiment.ensembling import EnsembleRecord
from feedline.tabular.experiment.manifest import TableManifest
from feedline.tabular.experiment.study import TableStudy


@dataclass(frozen=True)
class TableResults(Results):
    manifest_type = TableManifest
    study_type = TableStudy

    manifest: TableManifest
    study: TableStudy

    @property
    def pending(self) -> str | None:
        best, control = self.study.best, self.study.control
        if self.remaining or best is None:
            return super().pending
        if self.manifest.experiment.search.control and (
            control is None or control.state == "unfinished"
        ):
            return "The control"
        if self.study.test is None and self.manifest.summary["rows"]["test"]:
            return "The test of the best trial"
        return "The ensemble" if self.lacks_ensemble else None

    @property
    def ensemble(self) -> EnsembleRecord | None:
        return EnsembleRecord.of(self.study)

    @property
    def lacks_ensemble(self) -> bool:
        """Whether `search.ensemble` is on, and none was chosen since a trial last completed."""
        return self.manifest.experiment.search.ensemble and self.ensemble is None

    def summary(self, record: TrialRecord) -> dict[str, Any]:
        """The best trial's metrics include those of its test."""
        trial = super().summary(record)
        if record is self.study.best:
            trial["metrics"] |= self.study.test or {}
        return trial

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        if self.study.control:
            values["control"] = self.trial(self.study.control)
        if self.manifest.experiment.search.ensemble:
            values["ensemble"] = self.ensemble and self.ensemble.to_dict()
        return values

    def baseline(self) -> Metrics:
        best = self.study.best
        tested = best.attrs["test"]["baseline"] if best and "test" in best.attrs else {}
        return self.manifest.baseline | tested
