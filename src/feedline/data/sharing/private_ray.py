"""A Ray instance that stays on this machine.

Left alone, Ray listens on the machine's outward address, may join a cluster that is already
running, and asks cloud metadata services where it is, even with usage statistics off.

This is the only module that uses Ray's internals. It checks their effect, so a Ray that has moved
them or ignores them is refused.
"""

import gc
import ipaddress
import os
import secrets
import site
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from feedline.errors import ArgumentError, RunError

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_HIDE_GPUS = "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO"
_PATIENCE_SECONDS = 30


@contextmanager
def private_settings() -> Iterator[dict[str, str]]:
    """Make any Ray instance private that this process or a child starts within the block.

    It listens on loopback, needs a token of its own, and sends no usage report and no metadata
    query. That last takes a scratch `HOME`, which only the head node needs, and only at its start.
    The block gets the variables that name the real one: put them back into `os.environ` once the
    head runs, and give them to workers as `env_vars`. All variables are restored at the end.
    """
    import ray

    if ray.is_initialized():
        raise RunError(
            "This process is already connected to Ray, so it cannot start a private instance. "
            "Use that connection, or call ray.shutdown() first."
        )
    real_home = {"HOME": str(Path.home())}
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
            # Ray 2.55 warns at each start unless it is told to do what later versions do.
            _HIDE_GPUS: os.environ.get(_HIDE_GPUS, "0"),
        }
        with _in_force(settings):
            _require_loopback(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]
            yield real_home


@contextmanager
def private_ray(**options: Any) -> Iterator[Any]:
    """Run a private Ray instance for the length of the block, and give Ray's context for it.

    `options` are those of `ray.init`; the dashboard is off unless they turn it on. The block and
    the workers see the real `HOME`. Processes that the block starts inherit the token.
    """
    import ray

    if name := min(options.keys() & {"address", "dashboard_host", "_node_ip_address"}, default=""):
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
        others, started = set(psutil.Process().children()), set()
        try:
            context = ray.init(address="local", runtime_env=runtime_env, **options)
            started = set(psutil.Process().children()) - others
            os.environ.update(real_home)
            [node] = ray.nodes()  # type: ignore[no-untyped-call]
            _require_loopback(node["NodeManagerAddress"])
            _require_token(node)
            yield context
        finally:
            ray.shutdown()
            psutil.wait_procs(started, _PATIENCE_SECONDS)


@contextmanager
def without_notices() -> Iterator[None]:
    """Keep Ray's notices of dead workers and nodes off standard output, if this Ray allows it.

    Ray prints them even with `log_to_driver=False`, and has no public switch for them.
    """
    with ExitStack() as undo:
        with suppress(ImportError, AttributeError):
            undo.enter_context(_switched_off("ray._private.worker", "_worker_logs_enabled"))
        yield


def kill_instance() -> None:
    """Disconnect from this process's instance and end it by SIGKILL, if this Ray allows it.

    It is for an instance that ignores SIGTERM, for each of whose processes Ray would wait a second.
    """
    import ray

    doomed = []
    with suppress(ImportError, AttributeError):
        node: Any = import_module("ray._private.worker")._global_node
        for _, process in node.live_processes():
            with suppress(psutil.NoSuchProcess):
                doomed += [daemon := psutil.Process(process.pid), *daemon.children(recursive=True)]
        node.all_processes.clear()  # Ray now leaves them alone. It needs them alive to disconnect.
    try:
        ray.shutdown()
    finally:
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def _in_force(settings: Mapping[str, str | None]) -> Iterator[None]:
    """Set the variables, and apply those that Ray reads only once in the life of a process."""
    with ExitStack() as last, ExitStack() as undo:
        undo.callback(_restore, dict(os.environ), settings)
        _assign(settings)
        try:
            undo.enter_context(_switched_off("ray._private.ray_constants", "ENABLE_RAY_CLUSTER"))
            needs_token = _reload_authentication()
        except (ImportError, AttributeError, TypeError) as error:
            raise _refusal(f"its internals have changed ({error})") from error
        last.callback(_reload_authentication)
        if not needs_token:
            raise _refusal("it ignores RAY_AUTH_MODE=token")
        yield


@contextmanager
def _switched_off(module: str, flag: str) -> Iterator[None]:
    """Turn off one of Ray's flags for the block. Raises if this Ray has no such flag."""
    owner = import_module(module)
    before = getattr(owner, flag)
    setattr(owner, flag, False)
    try:
        yield
    finally:
        setattr(owner, flag, before)


def _reload_authentication() -> bool:
    """Make Ray read its mode and its token again, and return whether it now needs a token."""
    raylet: Any = import_module("ray._raylet")
    # All are looked up first, so that a missing one leaves Ray as it was.
    config, tokens = raylet.Config, raylet.AuthenticationTokenLoader.instance()
    mode, by_token = raylet.get_authentication_mode, raylet.AuthenticationMode.TOKEN
    gc.collect()  # A client of the last instance must not go looking for a token that is gone.
    config.initialize("")
    tokens.reset_cache()
    return bool(mode() == by_token)


def _require_loopback(address: str) -> None:
    if not ipaddress.ip_address(address).is_loopback:
        raise _refusal(f"it chose the address {address}, which other machines can reach")


def _require_token(node: Mapping[str, Any]) -> None:
    """Check that the running node turns away a request that has no token."""
    try:
        status = _status(node["NodeManagerAddress"], node["RuntimeEnvAgentPort"])
    except (KeyError, OSError, HTTPException) as error:
        raise _refusal(f"its need for a token cannot be checked ({error!r})") from error
    if status != HTTPStatus.UNAUTHORIZED:
        raise _refusal(f"it answered a request without a token with status {status}")


def _status(host: str, port: int) -> int:
    """Return the HTTP status of a plain request. Ray names a port just before it listens there."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            with closing(HTTPConnection(host, port, _PATIENCE_SECONDS)) as connection:
                connection.request("GET", "/")
                return connection.getresponse().status
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def _refusal(reason: str) -> RunError:
    return RunError(
        f"Ray {version('ray')} cannot run as a private instance: {reason}. Upgrade feedline, "
        "install a Ray from 2.55 to 2.61, or start Ray yourself and connect to it."
    )


def _restore(before: Mapping[str, str], names: Iterable[str]) -> None:
    """Put back the variables that have these names, and those that Ray has set."""
    rays = (name for name in os.environ if name.startswith(("RAY_", "PYTHONBREAKPOINT")))
    _assign({name: before.get(name) for name in {*names, *rays}})


def _assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
