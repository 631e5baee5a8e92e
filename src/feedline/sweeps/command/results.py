"""The manifest and the results of a run that swept a command."""

from dataclasses import dataclass

from feedline.sweeps.command.settings import CommandExperiment, parse
from feedline.sweeps.function.results import ParamsManifest, ParamsResults


@dataclass(frozen=True, kw_only=True)
class CommandManifest(ParamsManifest):
    workload = "command"
    parse = staticmethod(parse)

    experiment: CommandExperiment
    directory: str
    """The folder in which the command runs."""


@dataclass(frozen=True)
class CommandResults(ParamsResults):
    manifest_type = CommandManifest

    manifest: CommandManifest
