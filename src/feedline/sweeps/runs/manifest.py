"""A run's `run.json`: what the run was begun with."""

import platform
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

from feedline import __version__
from feedline.errors import RunError
from feedline.sweeps.runs.folder import RunFolder
from feedline.sweeps.runs.upgrade import FORMAT_VERSION

if TYPE_CHECKING:
    from feedline.sweeps.runs.study import TrialRecord
    from feedline.sweeps.settings.sections import SweepSettings
    from feedline.sweeps.settings.spaces import Point, SearchSpace


def timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def _versions() -> dict[str, str]:
    from importlib.metadata import version

    return {
        "feedline": __version__,
        "torch": version("torch"),
        "numpy": version("numpy"),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
    }


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What every run stores. A workload's subclass may add fields that hold JSON values."""

    workload: ClassVar[str]
    parse: ClassVar[Callable[..., "SweepSettings"]]
    """Turns what `experiment.to_dict()` stored back into settings."""
    restarts_if_failed: ClassVar[bool] = False
    """Whether a changed run that holds nothing but failures is deleted, and not refused."""
    accepts_edits: ClassVar[bool] = True
    """Whether `accept_changes` covers edits of the code, and not only the values that it uses."""
    folders: ClassVar[tuple[str, ...]] = ()
    """The sub-folders that the workload adds to the run folder."""

    format: int = FORMAT_VERSION
    """The format in which the run is stored, which tells how `identity` was computed."""
    first_format: int = FORMAT_VERSION
    """The format in which the run began, which tells the defaults that it keeps."""
    experiment: "SweepSettings"
    identity: dict[str, str]
    """A digest for each part of the user's code and for each value that it uses, by name."""
    places: dict[str, str]
    """For each file that the experiment names, the path of its copy in the folder `code`."""
    code_checksums: dict[str, int] = field(default_factory=dict)
    """The CRC-32 of each file in the folder `code`."""
    accepted: list[dict[str, Any]] = field(default_factory=list)
    """The changes that resumes have accepted, each with the number of trials ended by then.

    A change of the search also has the `experiment` before it, and the trials `begun` under that.
    """
    versions: dict[str, str] = field(default_factory=_versions)
    created: str = field(default_factory=timestamp)

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        def arguments(values: dict[str, Any]) -> dict[str, Any]:
            if values["workload"] != cls.workload:
                raise RunError(
                    f"{folder.path} holds a sweep of a {values['workload']}, not of a "
                    f"{cls.workload}. Give another --out."
                )
            values["experiment"] = cls.parse(values["experiment"])
            return {each.name: values[each.name] for each in fields(cls)}

        return cls(**folder.metadata(arguments))

    @cached_property
    def earlier_settings(self) -> list[tuple[int, "SweepSettings"]]:
        """The settings before each change of the search, with the trials that had begun by then."""
        changes = (each for each in self.accepted if "experiment" in each)
        return [(each["begun"], type(self).parse(each["experiment"])) for each in changes]

    def settings_of(self, record: "TrialRecord") -> Any:
        """Return the settings under which the trial began. It keeps them for good."""
        earlier = (settings for end, settings in self.earlier_settings if record.number < end)
        return next(earlier, self.experiment)

    def point_of(self, record: "TrialRecord") -> "Point":
        if id(settings := self.settings_of(record)) not in self._spaces:
            self._spaces[id(settings)] = settings.space
        return self._spaces[id(settings)].point(record.picks)

    @cached_property
    def _spaces(self) -> dict[int, "SearchSpace"]:
        return {}

    def write(self, folder: RunFolder) -> None:
        values = asdict(self) | {"experiment": self.experiment.to_dict()}
        folder.write_metadata({"workload": self.workload, "folders": self.folders, **values})
