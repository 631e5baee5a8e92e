"""What a table's run stores beyond any other run: facts about its data, and files of its own."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from feedline.common.usercode import file_of
from feedline.sweeps.events import Metrics
from feedline.sweeps.runs.folder import RunFolder
from feedline.sweeps.runs.manifest import Manifest
from feedline.sweeps.runs.snapshot import NO_FILE
from feedline.tabular.experiment.settings import Experiment, parse

TEST_PREDICTIONS = "test.safetensors"
"""The file of the best trial that holds `Tested.predictions`."""


@dataclass(frozen=True, kw_only=True)
class TableManifest(Manifest):
    workload = "table"
    folders = ("controls", "encoders", "final_fits")
    parse = staticmethod(parse)
    accepts_edits = False  # The weights of earlier trials are of use only with their own code.

    experiment: Experiment
    derived: dict[str, int]
    """The `train` settings that follow from the rows, if the experiment leaves them open."""
    source: str | None
    """The path of the data, or None for a data frame."""
    source_digest: str
    fingerprint: str
    """The digest of the encoded tables."""
    summary: dict[str, Any]
    notices: list[str]
    warnings: list[str]
    links: dict[str, str] = field(default_factory=dict)
    """This is `TrialConfig.links`, as the check of the model found it."""
    baseline: Metrics
    default_loss: bool
    """Whether the trials use the default loss. The baseline has no score in any other loss."""
    final_fit: bool = False
    """Whether the ensemble's members are trained once more, on all rows."""
    chooses_thresholds: bool = True
    """Whether a decision threshold is chosen if `search.metric` depends on one."""

    @property
    def folds(self) -> int:
        return int(self.summary["folds"])

    @property
    def models_per_trial(self) -> int:
        return self.folds * self.experiment.search.repeats

    @property
    def lacks_model_file(self) -> bool:
        """Whether the model is a class from a script or a notebook, which must be given again."""
        return file_of(self.experiment.model.reference) == NO_FILE


def encoders_in(folder: RunFolder) -> Path:
    """Return the folder of the fitted encoders, which has a numbered sub-folder for each fold."""
    return folder.root / "encoders"
