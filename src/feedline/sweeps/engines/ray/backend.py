"""The backend whose workers are Ray's actors. A trial's ranks are placed whole, or not at all."""

import math
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from feedline.data.sharing.handle import Shared, share
from feedline.sweeps.engines.assets import PortableAssets, WorkerAssets
from feedline.sweeps.engines.backend import NODE_LEFT, Command, Deliver, Died
from feedline.sweeps.engines.ray.actor import WorkerActor, open_assets
from feedline.sweeps.engines.ray.cluster import bundle_of
from feedline.sweeps.engines.worker import WorkerSpec
from feedline.sweeps.runs.observer import Observer

_SECONDS_UNTIL_WARNING = 60
_SECONDS_TO_ANSWER = 2


@dataclass(eq=False)
class _Rank:
    actor: Any
    node: Any
    """The future id of its node."""
    delivered: Any = None
    """The future of the last command."""
    is_running: bool = False


@dataclass(frozen=True, eq=False)
class _RayGroup:
    ranks: list[_Rank]
    placement: PlacementGroup | None


class RayBackend:
    def __init__(self, spec: WorkerSpec, observer: Observer) -> None:
        self._spec, self._observer = spec, observer
        self._actor_class: Any = ray.remote(WorkerActor)
        self._groups: list[_RayGroup] = []
        self._collecting: dict[Any, tuple[_RayGroup, _Rank]] = {}
        self._shared: Shared[PortableAssets] | None = None
        self._warn_at = math.inf

    def pack(self, assets: WorkerAssets) -> Callable[[], WorkerAssets]:
        root = assets.code.root
        files = {
            file.relative_to(root).as_posix(): file.read_bytes() for file in root.rglob("*.py")
        }
        self._shared = share(PortableAssets(assets.pickled(), files))
        self._warn_at = time.monotonic() + _SECONDS_UNTIL_WARNING
        return partial(open_assets, self._shared)

    def start(self, slot: int) -> _RayGroup:
        plan = self._spec.plan
        # A lone actor starts sooner without a placement group, and Ray queues it just as well.
        placement = placement_group([bundle_of(plan)] * plan.workers) if plan.workers > 1 else None
        self._groups.append(group := _RayGroup([], placement))
        for number in range(plan.workers):
            strategy = placement and PlacementGroupSchedulingStrategy(placement, number)
            actor = self._actor_class.options(
                num_cpus=plan.cpus,
                num_gpus=plan.gpus,
                max_concurrency=2,  # One `collect` is always waiting.
                scheduling_strategy=strategy or "DEFAULT",
            ).remote(replace(self._spec, rank=number))
            group.ranks.append(rank := _Rank(actor, actor.node.remote()))
            self._collecting[actor.collect.remote()] = group, rank
        return group

    def send(self, group: _RayGroup, command: Command) -> None:
        for rank in group.ranks:
            rank.delivered = rank.actor.deliver.remote(command, rank.delivered)

    def poll(self, deliver: Deliver) -> None:
        self._warn_if_waiting()
        for future in ray.wait(list(self._collecting), timeout=0.1)[0]:
            group, rank = self._collecting.pop(future)
            try:
                messages = ray.get(future)
            except RayError as error:
                messages = [Died(_reason_for(error, rank))]
            else:
                rank.is_running = True
                self._collecting[rank.actor.collect.remote()] = group, rank
            for message in messages:
                # The other ranks of a trial may notice a lost node before Ray's client does.
                has_left = isinstance(message, Died) and any(map(_has_lost_its_node, group.ranks))
                deliver(group, Died(NODE_LEFT) if has_left else message)

    def stop(self, group: _RayGroup) -> None:
        self._groups.remove(group)
        self._collecting = {k: v for k, v in self._collecting.items() if v[0] is not group}
        for rank in group.ranks:
            ray.kill(rank.actor)
        if group.placement is not None:
            remove_placement_group(group.placement)

    def close(self) -> None:
        # Without a connection, `ray.kill` would start an instance with Ray's open defaults.
        while self._groups and ray.is_initialized():
            self.stop(self._groups[-1])
        if self._shared is not None:
            self._shared.close()

    def _warn_if_waiting(self) -> None:
        if any(group.ranks[0].is_running for group in self._groups):
            self._warn_at = time.monotonic() + _SECONDS_UNTIL_WARNING
        elif time.monotonic() > self._warn_at:
            self._warn_at = math.inf
            self._observer.warn(
                "Still waiting for Ray to start a worker. Other work may hold the cluster's "
                "resources, or a node may be starting: see `ray status`."
            )


def _has_lost_its_node(rank: _Rank) -> bool:
    try:
        name = ray.get(rank.node, timeout=1)
    except RayError:  # It never ran.
        return False
    node = next((each for each in ray.nodes() if each["NodeID"] == name and each["Alive"]), None)
    if node is not None:  # Ray lists a node that was cut off as alive for many more seconds.
        address = node["NodeManagerAddress"], node["NodeManagerPort"]
        with suppress(OSError), socket.create_connection(address, _SECONDS_TO_ANSWER):
            return False
    return True


def _reason_for(error: RayError, rank: _Rank) -> str:
    """Why an actor is gone, in a few words. Ray's own account runs to a page."""
    if isinstance(error, OutOfMemoryError):
        return "Ray killed it, since its node ran out of memory"
    with suppress(RayError):
        ray.get(rank.node, timeout=1)
        return "its process ended, as when it crashes or memory runs out"
    return str(error).strip().rpartition("\n")[2]  # It never ran.
