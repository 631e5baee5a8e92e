"""How much of this machine the process may use, found without importing torch."""

import ctypes
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_SYSTEM = Path("/")


def usable_cpus(system: Path = _SYSTEM) -> int:
    """The cores that this process may run on, or fewer under a container's or a job's quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    limits = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _control_groups(system, "cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No such file, or a quota of "max".
                quota, period = map(int, " ".join((group / f).read_text() for f in files).split())
                if quota > 0:
                    limits.append(max(math.floor(quota / period), 1))
    return min(limits)


def local_ranks() -> int:
    """The ranks that share this machine's cores, as far as the launcher tells."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or 1)


def idle_seconds() -> float | None:
    """How long the cores that this process may run on have been idle in all, if Linux tells."""
    with suppress(OSError, AttributeError, ValueError, IndexError):
        own = {f"cpu{number}".encode() for number in os.sched_getaffinity(0)}
        lines = (line.split(maxsplit=6) for line in Path("/proc/stat").read_bytes().splitlines())
        # Some sandboxes show only zeros.
        if ticks := sum(int(line[4]) + int(line[5]) for line in lines if line[0] in own):
            return ticks / os.sysconf("SC_CLK_TCK")
    return None


def usable_memory(system: Path = _SYSTEM) -> int:
    """The bytes of memory that are free, or fewer under a container's or a job's limit."""
    import psutil

    limits = [psutil.virtual_memory().available]
    for group in _control_groups(system, "memory"):
        for file in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((group / file).read_text()))
    return min(limits)


def _control_groups(system: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and all above it, in version 2 or 1. The limits of each apply."""
    try:
        memberships = (system / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, group in (line.split(":", 2) for line in memberships):
        if not controllers or controller in controllers.split(","):
            for level in (Path(group), *Path(group).parents):
                yield system / "sys/fs/cgroup" / controllers / level.relative_to("/")


def usable_gpus() -> int:
    """The CUDA devices that torch can use. Only a machine with a driver pays for asking it."""
    if not any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dxg")):
        return 0
    count = "import torch; print(torch.cuda.device_count() * torch.cuda.is_available())"
    answer = subprocess.run([sys.executable, "-P", "-c", count], capture_output=True, check=False)
    return int(answer.stdout.split()[-1]) if answer.returncode == 0 else 0


def release_free_memory() -> None:
    """Give the heap's free pages back to the system, if the C library is glibc."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
