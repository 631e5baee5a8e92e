"""The variables of a worker's process, which tell libraries its rank and its devices.

A lone worker looks like a script that was started on a machine with just its GPU. The ranks of a
trial look as if torchrun had started them, on machines with just that trial's GPUs. CUDA reads the
variables when it is first used, so nothing may use it before they are final.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple

# AMD's runtime prefers its own variable, and otherwise reads NVIDIA's.
_VISIBLE = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
_OF_TORCHRUN = (
    *(
        f"{level}{name}"
        for level in ("", "LOCAL_", "GROUP_", "ROLE_")
        for name in ("RANK", "WORLD_SIZE")
    ),
    *("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_USE_AGENT_STORE"),
)


class Placement(NamedTuple):
    """Where a rank runs."""

    host: str
    gpu: str | None
    """As `CUDA_VISIBLE_DEVICES` names it."""


def stand_alone(index: int | None) -> str | None:
    """Hide all GPUs but the visible one with this index, and return that GPU's name."""
    for name in _OF_TORCHRUN:  # Those of the driver's launcher say nothing about a trial.
        os.environ.pop(name, None)
    visible = next(filter(None, map(os.environ.get, _VISIBLE)), None)
    gpu = None if index is None else visible.split(",")[index].strip() if visible else str(index)
    _show([] if gpu is None else [gpu])
    return gpu


def join_ranks(rank: int, ranks: Sequence[Placement], master: tuple[str, int]) -> int | None:
    """Become one of a trial's ranks. Return the index that this rank's GPU now has."""
    own, hosts = ranks[rank], list(dict.fromkeys(each.host for each in ranks))
    local = [number for number, each in enumerate(ranks) if each.host == own.host]
    local_rank = local.index(rank)
    levels = {
        "": (rank, len(ranks)),
        "ROLE_": (rank, len(ranks)),
        "LOCAL_": (local_rank, len(local)),
        "GROUP_": (hosts.index(own.host), len(hosts)),
    }
    for level, (number, size) in levels.items():
        os.environ.update({f"{level}RANK": str(number), f"{level}WORLD_SIZE": str(size)})
    os.environ.update(MASTER_ADDR=master[0], MASTER_PORT=str(master[1]))
    if own.gpu is None:
        # Without this, Accelerate overlooks ranks on CPUs, and each of them trains alone.
        os.environ["ACCELERATE_USE_CPU"] = "true"
        return None
    # NCCL connects the ranks of a machine directly only if they see each other's GPUs.
    gpus = list(dict.fromkeys(str(ranks[number].gpu) for number in local))
    # Libraries take the GPU at the local rank, modulo their number if ranks share them.
    gpus.remove(own.gpu)
    gpus.insert(index := local_rank % (len(gpus) + 1), own.gpu)
    _show(gpus)
    return index


def _show(gpus: Sequence[str]) -> None:
    names = {"CUDA_VISIBLE_DEVICES", *os.environ.keys() & _VISIBLE}
    os.environ.update(dict.fromkeys(names, ",".join(gpus)))
