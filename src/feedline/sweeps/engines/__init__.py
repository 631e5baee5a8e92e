"""Where trials run.

On the driver, `pool` hands jobs to workers and their events to the sweep. Each worker runs the loop
in `worker`. Between them lies a `backend`: `inline`, `local` processes, or `ray` actors.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING

from feedline.errors import ArgumentError, suggest
from feedline.sweeps.engines.options import EngineOptions

if TYPE_CHECKING:
    from feedline.sweeps.engines.job import Work
    from feedline.sweeps.engines.pool import WorkerPool
    from feedline.sweeps.runs.observer import Observer

Engine = Callable[[EngineOptions, "Work", "Observer"], AbstractContextManager["WorkerPool"]]

default_engine: ContextVar[Engine | None] = ContextVar("default_engine", default=None)
"""If it is set, it opens the pool of each sweep that names neither an engine nor an address."""


def open_pool(
    options: EngineOptions, workload: "Work", observer: "Observer"
) -> AbstractContextManager["WorkerPool"]:
    """A pool whose workers start up while the caller prepares the data."""
    name = options.engine
    if name not in ("local", "ray"):
        raise ArgumentError(f"There is no engine {name!r}. {suggest(name, ['local', 'ray'])}")
    if options.jobs is not None and (not isinstance(options.jobs, int) or options.jobs < 1):
        raise ArgumentError(f"jobs is {options.jobs!r}. Use a whole number, 1 or more.")
    if name == "ray":
        from feedline.sweeps.engines.ray import open_ray

        return open_ray(options, workload, observer)

    if options.address:
        raise ArgumentError("An address needs the ray engine. Add --engine ray.")
    if options.name is None and (engine := default_engine.get()):
        return engine(options, workload, observer)

    from feedline.sweeps.engines.local import open_local

    return open_local(options.jobs, workload)
