"""Reaching Ray, and finding how many trials it has room for."""

import logging
import os
import signal
import socket
import subprocess
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import psutil
import ray

from feedline.data.sharing.private_ray import kill_instance, private_ray, without_notices
from feedline.errors import ArgumentError, RunError
from feedline.sweeps.engines.plan import Node, WorkerPlan, plan_for, this_machine

_NICENESS = "RAY_worker_niceness"

if TYPE_CHECKING:
    from feedline.sweeps.engines.options import EngineOptions
    from feedline.sweeps.runs.observer import Observer
    from feedline.sweeps.settings.sections import SweepSettings

_SECONDS_TO_ANSWER = 5
_SMALLER = "Lower resources.workers, cpus or gpus, or use a larger cluster."
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@contextmanager
def connected(
    options: "EngineOptions", settings: "SweepSettings", observer: "Observer"
) -> Iterator[WorkerPlan]:
    """Use the program's connection to Ray, or else make one for the length of the block."""
    with ExitStack() as stack:
        plan = None
        if ray.is_initialized():
            _require_same_cluster(options.address)
        else:
            with _own_signal_handlers():
                if options.address:
                    stack.enter_context(_joined(options.address))
                else:
                    plan, size = _private_plan(settings, options.jobs)
                    stack.enter_context(sweeps_instance(**size, **_QUIET))
            stack.enter_context(without_notices())
        yield plan or _cluster_plan(settings, options.jobs, observer)


def live_nodes() -> list[Node]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def bundle_of(plan: WorkerPlan) -> dict[str, float]:
    """One worker's resources, as a placement group takes them."""
    return {"CPU": plan.cpus} | ({"GPU": plan.gpus} if plan.gpus else {})


def _cluster_plan(settings: "SweepSettings", jobs: int | None, observer: "Observer") -> WorkerPlan:
    """Ray does not say whether a cluster can grow, so the user's figures are trusted."""
    nodes = live_nodes()
    plan = plan_for(settings, jobs, nodes)
    if shortage := plan.shortage(nodes, "Ray"):
        observer.warn(f"{shortage} The sweep waits for more nodes. If none will come: {_SMALLER}")
    elif (room := plan.room_on(nodes) // plan.workers) < plan.jobs:
        observer.warn(
            f"jobs is {plan.jobs}, but Ray has room for {room} now. "
            "The others start if the cluster grows."
        )
    return plan


def _private_plan(settings: "SweepSettings", jobs: int | None) -> tuple[WorkerPlan, dict[str, int]]:
    """The plan and the instance's size. As on the local engine, `jobs` may exceed the cores."""
    machine = this_machine(settings)
    plan = plan_for(settings, jobs, [machine])
    if shortage := plan.shortage([machine], "Ray"):
        raise RunError(f"{shortage} {_SMALLER}")
    machine["CPU"] = max(machine["CPU"], plan.jobs * plan.workers * plan.cpus)
    plan = replace(plan, jobs=min(plan.jobs, plan.room_on([machine]) // plan.workers))
    return plan, {"num_cpus": machine["CPU"], "num_gpus": machine["GPU"]}


@contextmanager
def _joined(address: str) -> Iterator[None]:
    try:
        ray.init(address=_answering(address), **_QUIET)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise RunError(
            f"Cannot join the Ray cluster at {address}: {str(error).strip()}\nRun feedline on "
            "one of its nodes, with the cluster's versions of Ray and Python, and its token."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def _answering(address: str) -> str:
    """`address`, once Ray's head node has answered there. Ray itself would retry for minutes."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address == "auto":
        return address
    advice = (
        "Give the head node's HOST:PORT as `ray start --head` prints it, usually with port 6379. "
        "Without an address, feedline starts Ray on this machine."
    )
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if "://" in address:
        advice += " From outside the cluster, use `ray job submit`."
    if host is None or port is None or "/" in address:
        raise RunError(f"{address!r} is not the address of a Ray node. {advice}")
    try:
        with socket.create_connection((host, port), _SECONDS_TO_ANSWER) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true"):
                return address
            # Ray speaks HTTP/2, whose greeting is answered with a frame of type 4.
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
            if connection.recv(4, socket.MSG_WAITALL)[3:] == b"\x04":
                return address
    except OSError as error:
        raise RunError(
            f"Nothing answers at {address} ({error.strerror or error}). {advice}"
        ) from None
    raise RunError(f"What answers at {address} is not Ray's head node. {advice}")


def _require_same_cluster(address: str | None) -> None:
    if ray.util.client.ray.is_connected():
        raise RunError(
            "This program reaches Ray through a ray:// address, over which no data can travel. "
            "Run it on a node of the cluster, for example with `ray job submit`."
        )
    current = ray.get_runtime_context().gcs_address
    if address not in (None, "auto", current) and _resolved(str(address)) != current:
        raise ArgumentError(
            f"The address is {address}, but this program is already connected to Ray at "
            f"{current}. Leave the address out, or call ray.shutdown() first."
        )


def _resolved(address: str) -> str:
    """`address` as Ray spells it: with the host's number, and this node's for the loopback."""
    host, _, port = address.rpartition(":")
    with suppress(OSError):
        host = socket.gethostbyname(host)
    return f"{ray.util.get_node_ip_address() if host == '127.0.0.1' else host}:{port}"


@contextmanager
def _own_signal_handlers() -> Iterator[None]:
    """`ray.init` makes SIGTERM end the program at once."""
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if before is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)


@contextmanager
def sweeps_instance(**options: Any) -> Iterator[None]:
    """Like `private_ray`, but deaf to SIGTERM.

    Slurm sends that to every process of a job, and the checkpoints still have to cross Ray.
    """
    with ExitStack() as stack:
        if _NICENESS not in os.environ:  # Ray's workers would yield to every other process.
            os.environ[_NICENESS] = "0"
            stack.callback(os.environ.pop, _NICENESS, None)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])  # Children inherit it.
        try:
            others = set(psutil.Process().children())
            stack.enter_context(private_ray(**options))
            stack.callback(kill_instance)
            rays = set(psutil.Process().children()) - others
            agents = [agent for process in rays for agent in process.children(recursive=True)]
            stack.enter_context(_ended_with_driver(agents))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield


@contextmanager
def _ended_with_driver(agents: list[psutil.Process]) -> Iterator[None]:
    """Ray's agents would outlive a killed driver by a minute, trying to tell it so."""
    command = ["sh", "-c", 'read -r _; kill -9 "$@"', "sh", *(str(agent.pid) for agent in agents)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as watcher:
        try:
            yield
        finally:
            watcher.kill()
