"""The results of a run that tuned a model on a table."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from feedline.sweeps.events import Metrics
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.study import State, TrialRecord
from feedline.tabular.encoding.schema import Label, Schema
from feedline.tabular.experiment.ensembling import ENSEMBLE_PREDICTIONS, EnsembleRecord
from feedline.tabular.experiment.final_fit import final_fits
from feedline.tabular.experiment.manifest import TEST_PREDICTIONS, TableManifest, encoders_in
from feedline.tabular.experiment.study import TableStudy
from feedline.tabular.experiment.thresholds import positive_classes, thresholds_in
from feedline.tabular.training.metrics import task_metrics

_NOTABLE_SECONDS = 5.0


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
        if self.lacks_ensemble:
            return "The ensemble"
        return "The final fit" if self.final_fit == "unfinished" else None

    @property
    def final_fit(self) -> State | None:
        """The state of the ensemble's final fit, which `predict` uses if it is complete."""
        records = final_fits(self.study, self.manifest).values()
        states = {record.state if record else "unfinished" for record in records}
        worst_first: list[State] = ["unfinished", "failed", "complete"]
        return next((state for state in worst_first if state in states), None)

    @property
    def stand_in(self) -> str | None:
        """Why other models predict than those that the finished sweep should have, if they do."""
        run = self.folder.path
        finish = f"To finish the sweep: feedline tune {run}"
        if self.lacks_ensemble and (best := self.study.best):
            return (
                f"The ensemble of {run} has yet to be chosen, so trial {best.number} predicts "
                f"alone. {finish}"
            )
        instead = "so the models that were trained on a part of the rows predict"
        if self.final_fit == "unfinished":
            return f"The final fit of {run} is unfinished, {instead}. {finish}"
        for record in final_fits(self.study, self.manifest).values():
            if record and record.state == "failed":
                return f"The final fit of trial {record.number} failed, {instead}: {record.error}"
        return None

    @property
    def ensemble(self) -> EnsembleRecord | None:
        return EnsembleRecord.of(self.study)

    @property
    def lacks_ensemble(self) -> bool:
        """Whether `search.ensemble` is on, and none was chosen since a trial last completed."""
        return self.manifest.experiment.search.ensemble and self.ensemble is None

    @cached_property
    def schema(self) -> Schema:
        """The schema of the first fold. All folds have the same labels and classes."""
        from feedline.tabular.encoding.encoders.saved import FILE_NAME, Saved

        path = encoders_in(self.folder) / "0" / FILE_NAME
        saved = Saved.from_json(self.folder.read(path), path)
        return Schema(saved.inputs, saved.labels)

    @property
    def input_count(self) -> int:
        """A searched input counts once."""
        columns = self.manifest.summary["columns"]
        return len({c.get("option_of", c["name"]) for c in columns if c["role"] == "input"})

    @property
    def binary_labels(self) -> dict[str, Label]:
        """The labels of two classes. Without any, the encoders need not be read."""
        columns = self.manifest.summary["columns"]
        names = [c["name"] for c in columns if c["role"] == "label" and c.get("class_count") == 2]
        labels = (self.schema.labels[name] for name in names)
        return {label.name: label for label in labels if label.form == "category"}

    @property
    def thresholds(self) -> dict[str, float]:
        """The decision thresholds of the ensemble, or else of the best trial, by label."""
        scored = self.ensemble or self.study.best
        return thresholds_in(scored.metrics, self.schema) if scored and self.binary_labels else {}

    def test_predictions(self) -> dict[str, NDArray[Any]]:
        """Read a tested run's `Tested.predictions`: the ensemble's, or else the best trial's."""
        assert self.study.best is not None
        file = ENSEMBLE_PREDICTIONS if self.ensemble else TEST_PREDICTIONS
        return safetensors.numpy.load(self.folder.intact(self.folder.of(self.study.best) / file))

    @cached_property
    def task_metrics(self) -> dict[str, dict[str, Metrics]]:
        """The test metrics and counts of rows, by multilabel and task."""
        columns = self.manifest.summary["columns"]
        names = [column["name"] for column in columns if column.get("type") == "multilabel"]
        if not names or self.study.test is None:
            return {}
        arrays, found = self.test_predictions(), {}
        for name in names:
            truth = arrays[f"truth/{name}"]
            counts = (truth >= 0).sum(axis=0).tolist(), (truth == 1).sum(axis=0).tolist()
            each = task_metrics(truth, arrays[f"predicted/{name}"])
            found[name] = {
                task: {"rows": rows, "positives": positives, **metrics}
                for task, rows, positives, metrics in zip(
                    self.schema.labels[name].classes, *counts, each, strict=True
                )
            }
        return found

    def summary(self, record: TrialRecord) -> dict[str, Any]:
        """The best trial's metrics include those of its test."""
        trial = super().summary(record)
        if record is self.study.best:
            trial["metrics"] |= self.study.test or {}
        return trial

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        if labels := self.binary_labels:
            values["positive"] = positive_classes(labels)
        if thresholds := self.thresholds:
            values["thresholds"] = thresholds
        if tasks := self.task_metrics:
            values["tasks"] = tasks
        if self.study.control:
            values["control"] = self.trial(self.study.control)
        if self.manifest.experiment.search.ensemble:
            values["ensemble"] = self.ensemble and self.ensemble.to_dict()
        if self.manifest.final_fit:
            values["final_fit"] = self.final_fit or "unfinished"
        return values

    def _remedy(self, records: list[TrialRecord], seconds: float) -> str | None:
        """A table's loaders are feedline's own, so the remedy lies in the experiment's settings."""
        if seconds < _NOTABLE_SECONDS:
            return None
        return (
            "That is the time to gather and augment batches of the encoded table. Drop or shrink "
            "the widest inputs, or augment less. If the table exceeds the memory, set train.blocks."
        )

    def baseline(self) -> Metrics:
        best = self.study.best
        tested = best.attrs["test"]["baseline"] if best and "test" in best.attrs else {}
        return self.manifest.baseline | tested
