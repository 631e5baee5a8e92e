"""What a run of a function keeps in its `run.json`, and its results."""

from dataclasses import asdict, dataclass, field, fields
from typing import Any

from feedline.common.usercode import file_of
from feedline.errors import ArgumentError, RunError, suggest
from feedline.sweeps.function.settings import FunctionExperiment, parse
from feedline.sweeps.runs.folder import RunFolder
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.snapshot import NO_FILE
from feedline.sweeps.runs.study import Study, TrialRecord


@dataclass(frozen=True)
class FunctionManifest:
    experiment: FunctionExperiment
    digests: dict[str, str]
    """The digest of each part of the function's code and data, by name."""
    places: dict[str, str]
    """For each file that the experiment names, its copy in the folder `code`."""
    versions: dict[str, str]
    created: str
    accepted: list[dict[str, Any]] = field(default_factory=list)
    """The changes that resumes have let pass, each with the number of trials ended by then."""

    @classmethod
    def read(cls, folder: RunFolder) -> "FunctionManifest":
        def from_values(values: dict[str, Any]) -> FunctionManifest:
            if values.get("workload") != "function":
                raise RunError(
                    f"{folder.path} holds a sweep of a table, not of a function. Give another out."
                )
            values["experiment"] = parse(values["experiment"])
            return cls(**{each.name: values[each.name] for each in fields(cls)})

        return folder.metadata(from_values)

    def write(self, folder: RunFolder) -> None:
        values = asdict(self) | {"experiment": self.experiment.to_dict()}
        folder.write_metadata({"workload": "function", **values})


@dataclass(frozen=True)
class FunctionResults(Results):
    manifest: FunctionManifest

    @classmethod
    def of(cls, folder: RunFolder, manifest: FunctionManifest) -> "FunctionResults":
        search = manifest.experiment.search
        return cls(Study(folder, search.metric, search.mode, "step"), manifest.experiment, manifest)

    @property
    def has_file(self) -> bool:
        """Whether the run folder holds the function, so that the command can run it."""
        return file_of(self.manifest.experiment.function) != NO_FILE

    def trial(self, record: TrialRecord) -> dict[str, Any]:
        """Its `params` are all that the function got, the constants too."""
        params = self.settings.space.point(record.picks).values["params"]
        return super().trial(record) | {"params": params}

    def how_to_replay(self, number: int) -> str:
        if self.has_file:
            return super().how_to_replay(number)
        return f"fl.Run({str(self.folder.path)!r}, function=...).replay({number})"

    def state(self, name: str) -> Any:
        """Return the state of a tracked object at the best trial's best report."""
        from feedline.sweeps.runs.checkpoint import unpack

        if (best := self.study.best) is None:
            raise RunError(f"{self.folder.path} has no complete trial, and so no state.")
        files = self.folder.weights(best, best.attrs["end"]["files"])
        states = unpack(files[0]) if files else {}
        if name not in states:
            fix = suggest(name, states) or f"Call trial.track({name}=...) before it reports."
            raise ArgumentError(f"Trial {best.number} tracked nothing as {name!r}. {fix}")
        return states[name]
