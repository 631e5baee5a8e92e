"""The manifest and the results of a run that swept a command."""

from dataclasses import dataclass
from typing import Any

from feedline.errors import ArgumentError
from feedline.sweeps.command.settings import CommandExperiment, parse
from feedline.sweeps.function.results import FunctionManifest, FunctionResults


@dataclass(frozen=True, kw_only=True)
class CommandManifest(FunctionManifest):
    workload = "command"
    parse = staticmethod(parse)

    experiment: CommandExperiment
    directory: str
    """The folder in which the command runs."""


@dataclass(frozen=True)
class CommandResults(FunctionResults):
    manifest_type = CommandManifest

    manifest: CommandManifest

    @property
    def has_file(self) -> bool:
        return True

    def state(self, name: str, trial: int | None = None) -> Any:
        raise ArgumentError(
            f"{self.folder.path} swept a command, which tracks no state. What trial n has saved "
            f"in {{trial.folder}} is in {self.folder.path / 'trials/<n>/files'}."
        )
