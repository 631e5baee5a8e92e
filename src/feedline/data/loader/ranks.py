"""Detecting this process's rank, and the device that its launcher gave it."""

import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from feedline.errors import ArgumentError

T = TypeVar("T")
CPU = torch.device("cpu")

# Each launcher's variables for the rank and the local rank. mpirun often runs inside a Slurm job.
_CLUSTER_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("PMI_RANK", "MPI_LOCALRANKID"),
    ("SLURM_PROCID", "SLURM_LOCALID"),
)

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

    The rank and the world size count within `group`, a process group or a one-dimensional
    `DeviceMesh`. The device is the one that the launcher assigned, and the CPU outside any.
    """
    rank, world_size = detect_ranks(process_group(group))
    if (context := _ray_train_context()) is not None:
        local_rank = context.get_local_rank()
    elif (local_rank := _launchers_local_rank()) is None:
        # A group started by hand names no local rank. Then it is most likely on one machine.
        local_rank = detect_ranks()[0]
    return Topology(rank, world_size, local_rank, detect_device())


def all_gather(obj: T, group: Any = None) -> list[T]:
    """Return every rank's `obj`, in the order of the ranks. All of them must make this call.

    >>> all_gather({"loss": 0.5})
    [{'loss': 0.5}]
    """
    group = process_group(group)
    return exchange(obj, detect_ranks(group)[1], group)


def process_group(group: Any) -> Any:
    """Return the process group that the argument `group=` stands for."""
    if not isinstance(group, DeviceMesh):
        return group
    if group.ndim != 1:
        raise ArgumentError(
            f"group= is a mesh of the shape {tuple(group.shape)}, but it must have one dimension. "
            'Pass the data-parallel one, as in mesh["dp"]. If several are data-parallel, build a '
            "second mesh in which they are one."
        )
    if group.get_coordinate() is None:
        raise ArgumentError(
            f"This process, rank {dist.get_rank()}, is not in the given mesh. "
            "Pass each rank the data-parallel mesh that it belongs to."
        )
    return group.get_group()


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
    return gather_objects(obj, group)


def gather_objects(obj: T, group: Any) -> list[T]:
    gathered: list[Any] = [None] * dist.get_world_size(group)
    with own_device_current():
        dist.all_gather_object(gathered, obj, group)
    return gathered


def own_device_current() -> AbstractContextManager[Any]:
    """Make this rank's device the current one, unless the program has chosen another.

    NCCL sends objects through the current device, which is the first on all ranks until it is set.
    """
    device = detect_device()
    if device.type == "cpu" or _gloo_only() or torch.accelerator.current_device_index():
        return nullcontext()
    return torch.accelerator.device_index(device.index)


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
            "to below the world size. Fix the variables, or pass rank= and world_size=."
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
    if in_tune_trial():
        return ray_device()
    if _has_group() and _gloo_only():
        return CPU
    if (local_rank := _launchers_local_rank()) is None and not _has_group():
        return CPU
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPU has no backend for collectives, so no launcher assigns it.
    if accelerator is None or accelerator.type == "mps":
        return CPU
    if local_rank is None:  # As under mp.spawn, where the program sets its own device.
        bound: torch.device | None = getattr(dist.group.WORLD, "bound_device_id", None)
        return bound or torch.device(accelerator.type, torch.accelerator.current_device_index())
    # A scheduler may show each rank only its own device.
    return torch.device(accelerator.type, local_rank % torch.accelerator.device_count())


def _launchers_local_rank() -> int | None:
    if (local_rank := _variable("LOCAL_RANK")) is not None:
        return local_rank
    for rank_name, local_name in _CLUSTER_LAUNCHERS:
        if local_name in os.environ:
            rank, world_size = detect_ranks()
            # The processes that a task spawns inherit its variables, which do not describe them.
            if world_size > 1 and _variable(rank_name) in (None, rank):
                return _variable(local_name)
    return None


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


def in_tune_trial() -> bool:
    """Tell whether this Ray worker has loaded Ray Tune. A class trainable has no surer sign."""
    if "ray.tune" not in sys.modules or not (ray := sys.modules["ray"]).is_initialized():
        return False
    is_worker = ray.get_runtime_context().get_actor_id() or ray.get_gpu_ids()
    return bool(is_worker) and _ray_train_context() is None


def ray_device() -> torch.device:
    # A trial without GPUs may still see them all, so only Ray's answer counts.
    if not (gpus := sys.modules["ray"].get_gpu_ids()):
        return CPU
    first = str(gpus[0])
    for name in ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"):  # AMD's, and NVIDIA's.
        if first in (visible := os.environ.get(name, "").split(",")):
            return torch.device("cuda", visible.index(first))
    return torch.device("cuda", int(first))
