"""An experiment's `run.json`: all that is settled before the first trial."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from feedline.errors import RunError
from feedline.sweeps.events import Metrics
from feedline.sweeps.runs.folder import RunFolder
from feedline.tabular.experiment.settings import Experiment, parse

TEST_PREDICTIONS = "test.safetensors"
"""The file of the best trial that holds `Tested.predictions`."""


@dataclass(frozen=True)
class Manifest:
    experiment: Experiment
    derived: dict[str, int]
    """The `train` settings that follow from the rows, if the experiment leaves them open."""
    source: str | None
    """Where the data lay. None for a data frame."""
    source_digest: str
    fingerprint: str
    """The digest of the encoded tables."""
    summary: dict[str, Any]
    notices: list[str]
    warnings: list[str]
    places: dict[str, str]
    """For each file that the experiment names, its copy in the folder `code`."""
    class_digest: str | None
    """The digest of a model class that has no file, and must be given again to open the run."""
    baseline: Metrics
    default_loss: bool
    """Whether the trials use the default loss, in which alone the baseline has a score."""
    versions: dict[str, str]
    created: str

    @property
    def folds(self) -> int:
        return int(self.summary["folds"])

    @property
    def models_per_trial(self) -> int:
        return self.folds * self.experiment.search.repeats

    @classmethod
    def read(cls, folder: RunFolder) -> "Manifest":
        def from_values(values: dict[str, Any]) -> Manifest:
            if values.get("workload", "table") != "table":
                raise RunError(
                    f"{folder.path} holds a sweep of a function. Give another --out for a table."
                )
            values["experiment"] = parse(values["experiment"])
            return cls(**{field.name: values[field.name] for field in fields(cls)})

        return folder.metadata(from_values)

    def write(self, folder: RunFolder) -> None:
        values = asdict(self) | {"experiment": self.experiment.to_dict()}
        folder.write_metadata({"workload": "table", **values})
