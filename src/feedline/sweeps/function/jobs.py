"""What the driver gives to the workers that run a function."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from feedline.sweeps.objective import Objective
from feedline.sweeps.script.loggers import LoggerSettings
from feedline.sweeps.script.own_values import Place

Function = Callable[[Any], Any]
ModuleValues = Mapping[Place, Any]


@dataclass(frozen=True)
class SharedFunction:
    get: Callable[[], tuple[Function, ModuleValues]]
    """Gives a fresh copy of the function, so that no trial sees what another has changed.

    With it come the objects that it has in common with the user's imported modules.
    """
    first_format: int
    """The format in which the run began."""
    path: Sequence[str] = ()
    """The driver's folders of the user's modules."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The global options that the script has."""
    modules: Sequence[str] | None = None
    """The user's imported modules. With None, what a trial does to them is not undone."""
    notes: str | None = None
    """A folder in which the trials note who has last saved each file of weights."""
    loggers: Sequence[LoggerSettings] = ()


@dataclass(frozen=True)
class FunctionJob:
    number: int
    seed: int
    params: dict[str, Any]
    objective: Objective
    steps: int | None
    sweep_seed: int | None = None
    """The loaders' default seeds follow from this. With None, they are all 0."""
    script_values: Callable[[], ModuleValues] = dict
    """Gives the values of the user's modules that a worker's import of them does not."""
    folder: str = ""
    """The path of `trial.folder`, which may not exist yet."""
    catch: bool = True
    """Whether an error in the function fails its trial. Otherwise it is raised."""

    @property
    def metric(self) -> str:
        return self.objective.metric
