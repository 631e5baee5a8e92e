"""What the driver gives to the workers that run a command."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from feedline.sweeps.function.jobs import FunctionJob


@dataclass(frozen=True)
class CommandData:
    patterns: Mapping[str, str]
    directory: str
    python_path: str
    """The driver's `PYTHONPATH`. A worker's own might mislead another Python."""


@dataclass(frozen=True)
class CommandJob:
    trial: FunctionJob
    arguments: Sequence[str]
    """They still have their placeholders."""
    catch: bool = True
    """It has no effect, since a program's error cannot be raised here."""
