"""Where trials run. An engine carries jobs to workers and events back, and decides nothing."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from feedline.errors import ArgumentError, WorkFailed, suggest

if TYPE_CHECKING:
    from feedline.experiment.settings import Experiment
    from feedline.search.jobs import Setting, Task
    from feedline.search.sweep import Sweep


class WorkerDied(WorkFailed):
    """A worker's process ended in the middle of a task."""


class Engine(Protocol):
    @property
    def jobs(self) -> int:
        """How many jobs run at once."""

    def provide(self, setting: "Setting") -> None:
        """Make the data and the code available to all workers. Called once, before any work."""

    def perform(self, task: "Task") -> Any:
        """Run `work.perform` in some worker. Raises its `FeedlineError`, or `WorkerDied`."""

    def run(self, sweep: "Sweep") -> None:
        """Run the sweep's jobs until it has no more, or until those running have stopped."""


@dataclass(frozen=True)
class EngineOptions:
    name: str | None = None
    jobs: int | None = None
    address: str | None = None
    callbacks: Sequence[Any] = ()


def open_engine(options: EngineOptions, experiment: "Experiment") -> AbstractContextManager[Engine]:
    """An engine whose workers start up while the caller encodes the data."""
    name = options.name or ("ray" if options.address else "local")
    if name not in ("local", "ray"):
        raise ArgumentError(f"There is no engine {name!r}. {suggest(name, ['local', 'ray'])}")
    if options.jobs is not None and (not isinstance(options.jobs, int) or options.jobs < 1):
        raise ArgumentError(f"jobs is {options.jobs!r}. Use a whole number, 1 or more.")
    if name == "ray":
        from feedline.search.engines.ray import open_ray

        return open_ray(options, experiment)

    for needs_ray, given in (
        ("An address", options.address),
        ("A Tune callback", options.callbacks),
        (f"resources.workers: {experiment.resources.workers}", experiment.resources.workers > 1),
    ):
        if given:
            raise ArgumentError(f"{needs_ray} needs the ray engine. Add --engine ray.")
    from feedline.search.engines.local import open_local

    return open_local(options.jobs, experiment)
