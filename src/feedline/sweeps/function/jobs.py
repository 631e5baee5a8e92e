"""What the driver gives to the workers that run a function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.sweeps.events import Mode


@dataclass(frozen=True)
class SharedFunction:
    get: Callable[[], Callable[[Any], Any]]
    """Gives a fresh copy of the function, so that no trial sees what another has changed."""
    first_format: int
    """The format in which the run began."""
    path: Sequence[str] = ()
    """The driver's folders of the user's modules."""


@dataclass(frozen=True)
class FunctionJob:
    number: int
    seed: int
    params: dict[str, Any]
    metric: str
    mode: Mode
    steps: int | None
    catch: bool = True
    """Whether an error in the function fails its trial. Otherwise it is raised."""
