"""Detecting this process's rank, and the device that its launcher gave it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from feedline.errors import ArgumentError

T = TypeVar("T")
CPU = torch.device("cpu")

_assigned: list[torch.device] = []


@dataclass(frozen=True)
class Topology:
    """A process's place in a job. `local_rank` counts within its machine."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    device: torch.device = CPU


def topology(group: Any = None) -> Topology:
    """Ask Ray Train, `torch.distributed` or torchrun's variables, else assume a single process.

    The rank and the world size count within `group`, if one is given. The device is the one that
    the launcher assigned, and the CPU outside any launcher.
    """
    rank, world_size = detect_ranks(group)
    if (context := _ray_train_context()) is not None:
        local_rank = context.get_local_rank()
    else:
        # A group started by hand names no local rank. Then it is most likely on one machine.
        names = ("LOCAL_RANK", "SLURM_LOCALID") if world_size > 1 else ("LOCAL_RANK",)
        known = (value for value in map(_variable, names) if value is not None)
        local_rank = next(known, detect_ranks()[0])
    return Topology(rank, world_size, local_rank, detect_device())


def all_gather(obj: T, group: Any = None) -> list[T]:
    """Return every rank's `obj`, in the order of the ranks. All of them must make this call.

    >>> all_gather({"loss": 0.5})
    [{'loss': 0.5}]
    """
    return exchange(obj, detect_ranks(group)[1], group)


def exchange(obj: T, world_size: int, group: Any) -> list[T]:
    if world_size == 1:
        return [obj]
    if not _has_group():
        raise ArgumentError(
            f"Gathering from {world_size} ranks needs a process group, and there is none. "
            "Call torch.distributed.init_process_group first."
        )
    if (members := dist.get_world_size(group)) != world_size:
        raise ArgumentError(
            f"The loader has world_size={world_size}, but the process group has {members} ranks. "
            "Pass the group of the ranks that share the data as group=."
        )
    gathered: list[Any] = [None] * world_size
    dist.all_gather_object(gathered, obj, group)
    return gathered


def detect_ranks(group: Any = None) -> tuple[int, int]:
    """Return the rank and the world size."""
    if group is not None:
        if (rank := dist.get_rank(group)) < 0:
            raise ArgumentError(
                f"This process, rank {dist.get_rank()}, is not a member of the given group. "
                "Pass each rank the data-parallel group that it belongs to."
            )
        return rank, dist.get_world_size(group)
    if (context := _ray_train_context()) is not None:
        return context.get_world_rank(), context.get_world_size()
    if _has_group():
        return dist.get_rank(), dist.get_world_size()
    named, world_size = _variable("RANK"), _variable("WORLD_SIZE")
    if named is None or world_size is None:
        return 0, 1
    if named >= world_size:
        raise ArgumentError(
            f"The environment has RANK={named} and WORLD_SIZE={world_size}, but ranks count from 0 "
            "to below the world size. Mend the variables, or pass rank= and world_size=."
        )
    return named, world_size


@contextmanager
def assigned(device: torch.device) -> Iterator[None]:
    """Make `device` this process's within the block, as a sweep does for a trial."""
    _assigned.append(device)
    try:
        yield
    finally:
        _assigned.pop()


def detect_device() -> torch.device:
    if _assigned:
        return _assigned[-1]
    if _ray_train_context() is not None:
        from ray.train.torch import get_device

        return get_device()
    if _in_tune_trial():
        return ray_device()
    local_rank = _variable("LOCAL_RANK")
    if local_rank is None or (_has_group() and _gloo_only()):
        return CPU
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPU has no backend for collectives, so no launcher assigns it.
    if accelerator is None or accelerator.type == "mps":
        return CPU
    # A scheduler may show each rank only its own device.
    return torch.device(accelerator.type, local_rank % torch.accelerator.device_count())


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _gloo_only() -> bool:
    return all(pair.endswith("gloo") for pair in dist.get_backend_config().split(","))


def _variable(name: str) -> int | None:
    # Some launchers write -1 for "not distributed".
    if (text := os.environ.get(name, "").strip()) in ("", "-1"):
        return None
    if not text.isdecimal():
        raise ArgumentError(f"The environment has {name}={text!r}. It must be a whole number.")
    return int(text)


def _ray_train_context() -> Any:
    if (train := sys.modules.get("ray.train")) is None:
        return None
    try:
        context = train.get_context()
        # Before its second version, Ray Train answers None outside a worker.
        return None if context.get_world_size() is None else context
    except (RuntimeError, DeprecationWarning):
        return None


def _in_tune_trial() -> bool:
    """Tell whether this Ray worker has loaded Ray Tune. A class trainable has no surer sign."""
    if "ray.tune" not in sys.modules or not (ray := sys.modules["ray"]).is_initialized():
        return False
    return bool(ray.get_runtime_context().get_actor_id() or ray.get_gpu_ids())


def ray_device() -> torch.device:
    # A trial without GPUs may still see them all, so only Ray's answer counts.
    if not (gpus := sys.modules["ray"].get_gpu_ids()):
        return CPU
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    first = str(gpus[0])
    return torch.device("cuda", visible.index(first) if first in visible else int(first))
