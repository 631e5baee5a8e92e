"""The manifest and the results of a run that swept a function."""

from dataclasses import dataclass
from typing import Any

from feedline.common.usercode import file_of
from feedline.errors import ArgumentError, RunError, suggest
from feedline.sweeps.function.settings import FunctionExperiment, parse
from feedline.sweeps.runs.manifest import Manifest
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.snapshot import NO_FILE
from feedline.sweeps.runs.study import TrialRecord


@dataclass(frozen=True, kw_only=True)
class FunctionManifest(Manifest):
    workload = "function"
    parse = staticmethod(parse)
    restarts_if_failed = True  # No check finds a function's faults before its first trial.

    experiment: FunctionExperiment


@dataclass(frozen=True)
class FunctionResults(Results):
    manifest_type = FunctionManifest

    manifest: FunctionManifest

    @property
    def has_file(self) -> bool:
        """Whether the run folder holds the function, so that the command can run it."""
        return file_of(self.manifest.experiment.function) != NO_FILE

    def summary(self, record: TrialRecord) -> dict[str, Any]:
        """Its `params` are all that the function got, the constants too."""
        params = self.settings.space.point(record.picks).values["params"]
        return super().summary(record) | {"params": params}

    def how_to_replay(self, number: int) -> str:
        if self.has_file:
            return super().how_to_replay(number)
        return f"fl.Run({str(self.folder.path)!r}, function=...).replay({number})"

    def state(self, name: str) -> Any:
        """Return the state that a tracked object had when the best trial got its value."""
        from feedline.sweeps.runs.checkpoint import unpack

        if (best := self.study.best) is None:
            raise RunError(f"{self.folder.path} has no complete trial, and so no state.")
        files = self.folder.weights(best, best.attrs["end"]["files"])
        states = unpack(files[0]) if files else {}
        if name not in states:
            fix = suggest(name, states) or f"Call trial.track({name}=...) before it reports."
            raise ArgumentError(f"Trial {best.number} tracked nothing as {name!r}. {fix}")
        return states[name]
