"""The ray engine: reused actors of Ray Tune, on this machine or on a cluster.

On the driver, `engine` hands out work to the actors that `pool` keeps alive. Each is a `worker`,
which runs `serving` in a thread, or on all `ranks` of a Ray Train group if trials are
data-parallel. Only `messages` pass between them, so no node needs to see the run folder.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from feedline.errors import RunError

if TYPE_CHECKING:
    from feedline.search.engines import Engine, EngineOptions
    from feedline.search.experiment import Experiment


@contextmanager
def open_ray(options: "EngineOptions", experiment: "Experiment") -> Iterator["Engine"]:
    advice = "Or leave out --engine ray: on one machine, the local engine gives the same trials."
    require_tune("The ray engine", advice)
    from feedline.search.engines.ray.cluster import connected

    with connected(options, experiment) as plan:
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


_TUNE_NEEDS = ("fsspec", "pandas", "pyarrow", "requests")
