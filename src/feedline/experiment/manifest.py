"""A run's `run.json`: all that is settled before the first trial."""

import json
from dataclasses import asdict, dataclass, fields
from typing import Any

from feedline.errors import RunError
from feedline.experiment.settings import Experiment, parse
from feedline.search.events import Metrics

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    experiment: Experiment
    derived: dict[str, int]
    """The epochs and the batch size, for an experiment that leaves them open."""
    source: str | None
    """Where the data lay. None for a data frame."""
    source_digest: str
    fingerprint: str
    """Of the encoded tables."""
    summary: dict[str, Any]
    notices: list[str]
    warnings: list[str]
    places: dict[str, str]
    """For each file that the experiment names, its copy in the folder `code`."""
    class_digest: str | None
    """Of a model class that has no file, and must be given again to open the run."""
    baseline: Metrics
    default_loss: bool
    """Whether the trials use the default loss, in which alone the baseline has a score."""
    versions: dict[str, str]
    created: str

    def to_json(self) -> bytes:
        values = asdict(self) | {"experiment": self.experiment.to_dict()}
        return json.dumps({"format": FORMAT_VERSION, **values}, indent=2).encode() + b"\n"

    @classmethod
    def from_json(cls, content: bytes, where: object) -> "Manifest":
        try:
            values = json.loads(content)
            if values["format"] > FORMAT_VERSION:
                raise RunError(
                    f"{where} has format {values['format']}, and this feedline reads up to "
                    f"{FORMAT_VERSION}. Upgrade feedline."
                )
            values["experiment"] = parse(values["experiment"])
            return cls(**{field.name: values[field.name] for field in fields(cls)})
        except (KeyError, TypeError, ValueError) as error:
            raise RunError(f"{where} is damaged ({error!r}). Restore it from a copy.") from error
