"""Whether an error is the trial's fault, and whether a worker can be trusted with another trial."""

import traceback
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from subprocess import CalledProcessError

import torch

from feedline.errors import WorkFailed

DEVICE_FAILED = "its device failed"

_fatal: list[str] = []


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator raises a plain RuntimeError.
    is_cpus = type(error) is RuntimeError and "allocate memory" in str(error)
    return is_cpus or isinstance(error, MemoryError | torch.OutOfMemoryError)


def is_machine_failure(error: BaseException) -> bool:
    """Whether the cause may lie outside the trial, as in a disk, the network, memory or a GPU."""
    return any(
        isinstance(cause, OSError | WorkFailed)
        or is_out_of_memory(cause)
        or (_is_devices(cause) and "device-side assert" not in str(cause))
        or str(cause).startswith("DataLoader timed out")
        for cause in _causes(error)
    )


def lost_a_child(error: BaseException) -> bool:
    """Whether a process that the trial had started has died, such as a loader's worker."""
    return any(map(_reports_a_dead_child, _causes(error)))


def _reports_a_dead_child(error: BaseException) -> bool:
    if isinstance(error, CalledProcessError):
        return error.returncode < 0
    if isinstance(error, ConnectionError | EOFError):  # A tensor is fetched from its sender.
        frames = traceback.walk_tb(error.__traceback__)
        return any(frame.f_globals.get("__package__") == "multiprocessing" for frame, _ in frames)
    torchs = ("DataLoader worker (pid", "Pin memory thread exited")
    return isinstance(error, BrokenExecutor) or str(error).startswith(torchs)


def _is_devices(error: BaseException) -> bool:
    # cuBLAS and cuDNN raise a plain RuntimeError too.
    return isinstance(error, torch.AcceleratorError) or "CUDA error" in str(error)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those behind it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def note_failure(error: BaseException) -> None:
    """Take note of an error that the user's code has raised, and of those behind it."""
    for cause in _causes(error):
        if _is_devices(cause):
            _fatal.append(DEVICE_FAILED)
        elif is_out_of_memory(cause):
            _fatal.append("it ran out of memory")


def why_unfit(device: torch.device) -> str | None:
    """Why the process must be replaced. After a device-side assert, every CUDA call fails."""
    if device.type == "cuda" and not _fatal:
        try:
            torch.cuda.synchronize(device)
        except RuntimeError:
            return DEVICE_FAILED
    return _fatal[-1] if _fatal else None


def forget_failures() -> None:
    """Clear the notes in the user's own process, which nothing replaces."""
    _fatal.clear()
