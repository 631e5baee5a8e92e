"""The Ray engine, on this machine or on a cluster. No node needs to see the run folder."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from feedline.errors import RunError

if TYPE_CHECKING:
    from feedline.sweeps.engines.job import Work
    from feedline.sweeps.engines.options import EngineOptions
    from feedline.sweeps.engines.pool import WorkerPool
    from feedline.sweeps.runs.observer import Observer

_TUNE_NEEDS = ("fsspec", "pandas", "pyarrow", "requests")


@contextmanager
def open_ray(
    options: "EngineOptions", workload: "Work", observer: "Observer"
) -> Iterator["WorkerPool"]:
    advice = (
        "Or use the local engine, which is the default. On one machine it gives the same trials."
    )
    require_ray("The ray engine", advice, tune=False)
    from feedline.sweeps.engines.plan import jobs_for
    from feedline.sweeps.engines.pool import WorkerPool
    from feedline.sweeps.engines.ray.backend import RayBackend
    from feedline.sweeps.engines.ray.cluster import connected, live_nodes
    from feedline.sweeps.engines.worker import WorkerSpec

    # Ray's start is seconds of waiting for one process after another, on one core.
    imports = threading.Thread(target=_import_ahead, args=(workload,), daemon=True)
    imports.start()
    with connected(options, workload.settings, observer) as plan:
        imports.join()
        backend = RayBackend(WorkerSpec(workload.runner, plan), observer)

        def room() -> int:
            return jobs_for(workload.settings, None, plan, live_nodes())

        with WorkerPool(backend, plan, None if options.jobs else room) as pool:
            yield pool


def require_ray(user: str, advice: str = "", *, tune: bool) -> None:
    """Raise an error without Ray, or without Ray Tune, which needs more than Ray itself."""
    try:
        import_module("ray")
        missing = next((name for name in _TUNE_NEEDS if tune and find_spec(name) is None), None)
    except ImportError as error:
        missing = error.name or "ray"
    if missing:
        raise RunError(
            f"{user} needs {'Ray Tune' if tune else 'Ray'}, but {missing} is not installed. "
            f"Run: pip install 'feedline[ray]'. {advice}".rstrip()
        )


def _import_ahead(workload: "Work") -> None:
    search = workload.settings.search
    optuna = ["optuna"] if search.tpe or search.pruner != "none" else []
    with suppress(ImportError):  # It is raised again where the module is needed.
        for name in [*workload.slow_imports, *optuna]:
            import_module(name)
