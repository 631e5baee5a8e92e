"""The manifest and the results of a run that swept a function."""

from dataclasses import dataclass
from typing import Any

from feedline.common.usercode import file_of
from feedline.errors import ArgumentError, RunError, suggest
from feedline.sweeps.function.settings import FunctionExperiment, ParamsExperiment, parse
from feedline.sweeps.runs.manifest import Manifest
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.snapshot import NO_FILE
from feedline.sweeps.runs.study import TrialRecord


@dataclass(frozen=True, kw_only=True)
class ParamsManifest(Manifest):
    restarts_if_failed = True  # No check finds a function's faults before its first trial.

    experiment: ParamsExperiment


@dataclass(frozen=True)
class ParamsResults(Results):
    """What the results of a function and of a command share."""

    manifest: ParamsManifest

    @property
    def has_file(self) -> bool:
        """Whether the run folder says what to run, so that `feedline tune RUN` works."""
        return True

    def summary(self, record: TrialRecord) -> dict[str, Any]:
        """Its `params` are all that the function got, the constants too."""
        params = self.manifest.point_of(record).values["params"]
        asked = {name: each.value for name, each in record.suggestions.items()}
        return super().summary(record) | {"params": params | asked}


@dataclass(frozen=True, kw_only=True)
class FunctionManifest(ParamsManifest):
    workload = "function"
    parse = staticmethod(parse)

    experiment: FunctionExperiment


@dataclass(frozen=True)
class FunctionResults(ParamsResults):
    manifest_type = FunctionManifest

    manifest: FunctionManifest

    @property
    def has_file(self) -> bool:
        return file_of(self.manifest.experiment.function) != NO_FILE

    def how_to_replay(self, number: int) -> str:
        if self.has_file:
            return super().how_to_replay(number)
        return f"fl.Run({str(self.folder.path)!r}, function=...).replay({number})"

    def state(self, name: str, trial: int | None = None) -> Any:
        """Return a tracked object's state when a trial got its value, by default the best trial."""
        from feedline.sweeps.runs.checkpoint import unpack

        if (record := self.study.best if trial is None else self.study.trial(trial)) is None:
            raise RunError(f"{self.folder.path} has no complete trial, and so no state.")
        if record.state != "complete":
            raise RunError(f"Trial {trial} is {record.state}. Only a complete trial has a state.")
        if "discard" in record.attrs:
            raise RunError(
                f"The state of trial {record.number} was deleted, since `keep` spares only the "
                "best trials. Choose a better trial."
            )
        files = self.folder.weights(record, record.attrs["end"]["files"])
        states = unpack(files[0]) if files else {}
        if name not in states:
            fix = suggest(name, states) or f"Call trial.track({name}=...) before it reports."
            raise ArgumentError(f"Trial {record.number} tracked nothing as {name!r}. {fix}")
        return states[name]
