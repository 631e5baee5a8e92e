"""The results of a run that tuned a model on a table."""

from dataclasses import dataclass
from typing import Any

from feedline.sweeps.events import Metrics
from feedline.sweeps.runs.folder import RunFolder
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.study import Study
from feedline.tabular.experiment.ensembling import EnsembleRecord
from feedline.tabular.experiment.manifest import Manifest


@dataclass(frozen=True)
class TableResults(Results):
    manifest: Manifest

    @classmethod
    def read(cls, folder: RunFolder) -> "TableResults":
        manifest = Manifest.read(folder)
        experiment = manifest.experiment
        study = Study(folder, experiment.search.metric, experiment.mode, experiment.unit)
        return cls(study, experiment, manifest)

    @property
    def pending(self) -> str | None:
        best, control = self.study.best, self.study.control
        if self.remaining or best is None:
            return super().pending
        if self.manifest.experiment.search.control and (
            control is None or control.state == "unfinished"
        ):
            return "The control"
        if best.test is None and self.manifest.summary["rows"]["test"]:
            return "The test of the best trial"
        return "The ensemble" if self.lacks_ensemble else None

    @property
    def ensemble(self) -> EnsembleRecord | None:
        return EnsembleRecord.of(self.study)

    @property
    def lacks_ensemble(self) -> bool:
        """Whether `search.ensemble` is on, and none has been chosen of today's complete trials."""
        return self.manifest.experiment.search.ensemble and self.ensemble is None

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        if self.manifest.experiment.search.ensemble:
            values["ensemble"] = self.ensemble and self.ensemble.to_dict()
        return values

    def baseline(self) -> Metrics:
        best = self.study.best
        tested = best.attrs["test"]["baseline"] if best and best.test is not None else {}
        return self.manifest.baseline | tested
