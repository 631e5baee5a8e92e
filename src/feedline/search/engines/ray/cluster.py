"""Reaching Ray, and finding how many trials it has room for."""

import logging
import math
import os
import signal
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import ray

from feedline.errors import ArgumentError, RunError
from feedline.search.engines.ray.instance import sweeps_instance
from feedline.search.formatting import counted
from feedline.search.machine import usable_cpus, usable_gpus

if TYPE_CHECKING:
    from feedline.experiment.settings import Experiment
    from feedline.search.engines import EngineOptions

Node = Mapping[str, float]
"""A node's resources, by Ray's names for them."""

_SECONDS_TO_ANSWER = 5
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


@dataclass(frozen=True)
class Plan:
    """`jobs` trials at once, each of `workers` workers with these cores and GPUs."""

    jobs: int
    workers: int
    cpus: int
    gpus: float

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})


def plan_for(
    experiment: "Experiment", jobs: int | None, nodes: Sequence[Node], kinds: Sequence[Node] = ()
) -> Plan:
    """As many `jobs` as fit on the `nodes`, or more if an autoscaler can add `kinds` of node."""
    cpus, gpus, workers = (getattr(experiment.resources, k) for k in ("cpus", "gpus", "workers"))
    if gpus == "auto":
        gpus = int(any(node.get("GPU") for node in (*nodes, *kinds)))
    if gpus > 1:
        raise RunError(
            f"resources.gpus is {gpus}, but a worker uses one GPU. "
            f"Set it to 1, and resources.workers to {gpus * workers}."
        )

    def room_on(node: Node) -> int:
        by_cpus = int(node.get("CPU", 0) // cpus)
        if not gpus:
            return by_cpus
        return min(by_cpus, int(node.get("GPU", 0)) * math.floor(1 / gpus + 1e-9))

    room, grows = sum(map(room_on, nodes)), any(map(room_on, kinds))
    if room < workers and not grows:
        has_cpus, has_gpus = (sum(node.get(key, 0) for node in nodes) for key in ("CPU", "GPU"))
        raise RunError(
            f"A trial needs {_amount(workers * cpus, workers * gpus, gpus)}, for "
            f"{counted(workers, 'worker')}, but Ray has {_amount(has_cpus, has_gpus, gpus)} on "
            f"{counted(len(nodes), 'node')}, with room for {counted(room, 'such worker')}. "
            "Lower resources.workers, cpus or gpus, or use a larger cluster."
        )
    most = max(room // workers, 1)
    jobs = most if jobs is None else jobs if grows else min(jobs, most)
    return Plan(min(jobs, experiment.trial_count), workers, cpus, gpus)


def _amount(cpus: float, gpus: float, with_gpus: float) -> str:
    amounts = {"CPU": cpus} | ({"GPU": gpus} if with_gpus else {})
    return " and ".join(f"{n:g} {name}{'s' * (n != 1)}" for name, n in amounts.items())


@contextmanager
def connected(options: "EngineOptions", experiment: "Experiment") -> Iterator[Plan]:
    """Use the program's connection to Ray, or else make one for the length of the block."""
    with ExitStack() as stack:
        if ray.is_initialized():
            _require_same_cluster(options.address)
        else:
            with _own_signal_handlers():
                if options.address:
                    stack.enter_context(_joined(options.address))
                else:
                    stack.enter_context(
                        sweeps_instance(**_size(experiment, options.jobs), **_QUIET)
                    )
            stack.enter_context(_without_notices())
        yield plan_on_cluster(experiment, options.jobs)


def plan_on_cluster(experiment: "Experiment", jobs: int | None) -> Plan:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    # Only the second version of Ray's autoscaler, the default, says which nodes it may start.
    config = ray._private.state.state.get_cluster_config()
    groups = config.node_group_configs if config else ()
    return plan_for(experiment, jobs, nodes, [dict(g.resources) for g in groups if g.max_count])


def _size(experiment: "Experiment", jobs: int | None) -> dict[str, int]:
    """A private instance's. As on the local engine, `jobs` may be more than there are cores."""
    cpus, gpus = usable_cpus(), 0 if experiment.resources.gpus == 0 else usable_gpus()
    plan = plan_for(experiment, None, [{"CPU": cpus, "GPU": gpus}])
    return {"num_cpus": max(cpus, (jobs or 0) * plan.workers * plan.cpus), "num_gpus": gpus}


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
        address = ray._private.services.get_ray_address_from_environment(address, None)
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
            "This program reaches Ray through a ray:// address, over which no table can travel. "
            "Run it on a node of the cluster, for example with `ray job submit`."
        )
    current = ray.get_runtime_context().gcs_address
    if address in (None, "auto", current):
        return
    if (
        ":" not in address
        or ray._private.services.canonicalize_bootstrap_address(address) != current
    ):
        raise ArgumentError(
            f"The address is {address}, but this program is already connected to Ray at "
            f"{current}. Leave the address out, or call ray.shutdown() first."
        )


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
def _without_notices() -> Iterator[None]:
    """Ray tells of each dead worker and node on standard output, which is for the results."""
    worker = ray._private.worker
    before, worker._worker_logs_enabled = worker._worker_logs_enabled, False
    try:
        yield
    finally:
        worker._worker_logs_enabled = before
