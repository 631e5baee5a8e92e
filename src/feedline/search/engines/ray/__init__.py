"""The ray engine: reused actors of Ray Tune, on this machine or on a cluster.

On the driver, `engine` hands out work to the actors that `pool` keeps alive. Each is a `worker`,
which runs `serving` in a thread, or on all `ranks` of a Ray Train group if trials are
data-parallel. Only `messages` pass between them, so no node needs to see the run folder.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from feedline.errors import RunError

if TYPE_CHECKING:
    from feedline.experiment.settings import Experiment
    from feedline.search.engines import Engine, EngineOptions

_TUNE_NEEDS = ("fsspec", "pandas", "pyarrow", "requests")


@contextmanager
def open_ray(options: "EngineOptions", experiment: "Experiment") -> Iterator["Engine"]:
    advice = "Or leave out --engine ray: on one machine, the local engine gives the same trials."
    require_tune("The ray engine", advice)
    from feedline.search.engines.ray.cluster import connected

    # Ray's start is seconds of waiting for one process after another, on one core.
    imports = threading.Thread(target=_import_ahead, args=(experiment,), daemon=True)
    imports.start()
    with connected(options, experiment) as plan:
        imports.join()
        from feedline.search.engines.ray.callbacks import checked_callbacks
        from feedline.search.engines.ray.engine import RayEngine
        from feedline.search.engines.ray.pool import open_pool

        callbacks = checked_callbacks(options.callbacks)
        with open_pool(plan) as pool, RayEngine(pool, callbacks) as engine:
            yield engine


def require_tune(user: str, advice: str = "") -> None:
    """Refuse to go on without Ray Tune, which is slow to import and needs more than Ray itself."""
    try:
        import_module("ray")
        missing = next((name for name in _TUNE_NEEDS if find_spec(name) is None), None)
    except ImportError as error:
        missing = error.name or "ray"
    if missing:
        raise RunError(
            f"{user} needs Ray Tune, but {missing} is not installed. "
            f"Run: pip install 'feedline[ray]'. {advice}".rstrip()
        )


def _import_ahead(experiment: "Experiment") -> None:
    # Not ray.tune itself, which would remember the scratch HOME of a private instance's start.
    names = ["pandas", "pyarrow.fs", "fsspec", "feedline.encoding.cache"]
    if experiment.search.sampler == "tpe" or experiment.search.pruner != "none":
        names.append("optuna")
    with suppress(ImportError):  # It is raised again where the module is needed.
        for name in names:
            import_module(name)
