"""A Ray instance that stays on this machine.

Left alone, Ray listens on the machine's outward address, may join a cluster that is already
running, and asks cloud metadata services where it is, even with usage statistics off.
"""

import gc
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from feedline.errors import ArgumentError, RunError

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@contextmanager
def private_settings() -> Iterator[dict[str, str]]:
    """Make any Ray instance private that this process or a child starts within the block.

    It listens on loopback, needs a token of its own, and sends no usage report and no metadata
    query. That last takes a scratch `HOME`, which only the head node needs, and only at its start.
    The block gets the variables that name the real one: put them back into `os.environ` once the
    head runs, and give them to workers as `env_vars`. All variables are restored at the end.
    """
    import ray
    from ray._private import ray_constants

    if ray.is_initialized():
        raise RunError(
            "This process is already connected to Ray, so it cannot start a private instance. "
            "Use that connection, or call ray.shutdown() first."
        )
    real_home = {"HOME": str(Path.home())}
    outward = ray_constants.ENABLE_RAY_CLUSTER
    with tempfile.TemporaryDirectory(prefix="feedline-ray-") as home:
        # Ray queries the metadata services unless it finds this file, and has no other switch.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        Path(home, "token").write_text(secrets.token_hex(32))
        settings = {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),  # Ray itself may be installed under the real one.
            "RAY_ADDRESS": "local",
            # A URL that no client can open. Even with the dashboard off, Ray Train would poll
            # port 8265, and hand the token to whatever listens there.
            "RAY_API_SERVER_ADDRESS": "http://:0",
            "RAY_REDIS_ADDRESS": None,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this means loopback only.
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": None,
            "RAY_AUTH_TOKEN_PATH": str(Path(home, "token")),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "none:",  # `ray start` reports even that it is off.
            "GLOO_SOCKET_IFNAME": _LOOPBACK,
            "NCCL_SOCKET_IFNAME": _LOOPBACK,
            # Workers started ahead of time lack the real HOME, so no task could use them.
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        try:
            with _environment(settings):
                ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read the variable on import.
                _reload_authentication()
                yield real_home
        finally:
            ray_constants.ENABLE_RAY_CLUSTER = outward
            _reload_authentication()


@contextmanager
def private_ray(**options: Any) -> Iterator[Any]:
    """Run a private Ray instance for the length of the block, and give Ray's context for it.

    `options` are those of `ray.init`; the dashboard is off unless they turn it on. The block and
    the workers see the real `HOME`. Processes that the block starts inherit the token.
    """
    import ray

    for name in sorted(options.keys() & {"address", "dashboard_host", "_node_ip_address"}):
        raise ArgumentError(
            f"A private Ray instance stays on loopback, so it takes no {name}={options[name]!r}. "
            "To use another address, call ray.init yourself."
        )
    with private_settings() as real_home:
        del os.environ["RAY_ADDRESS"]  # A worker's child would start an instance of its own.
        runtime_env = dict(options.pop("runtime_env", None) or {})
        runtime_env["env_vars"] = real_home | dict(runtime_env.get("env_vars") or {})
        if options.setdefault("include_dashboard", False):
            del os.environ["RAY_API_SERVER_ADDRESS"]
        try:
            context = ray.init(address="local", runtime_env=runtime_env, **options)
            os.environ.update(real_home)
            yield context
        finally:
            ray.shutdown(wait_for_processes=True)


@contextmanager
def _environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables, or unset those that are None. Afterwards undo that, and what Ray has set."""
    before = dict(os.environ)
    _assign(values)
    try:
        yield
    finally:
        rays = (name for name in os.environ if name.startswith(("RAY_", "PYTHONBREAKPOINT")))
        names = {*values, *rays}
        _assign({name: before.get(name) for name in names})


def _assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _reload_authentication() -> None:
    """Ray keeps the mode and the token that it first saw for the life of the process."""
    from ray import _raylet

    gc.collect()  # A client of the last instance must not go looking for a token that is gone.
    _raylet.Config.initialize("")  # type: ignore[attr-defined]
    _raylet.AuthenticationTokenLoader.instance().reset_cache()  # type: ignore[attr-defined]
