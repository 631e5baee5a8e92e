"""Whether a worker's process can be trusted with another trial."""

import torch

DEVICE_FAILED = "its device failed"

_fatal: list[str] = []


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator raises a plain RuntimeError.
    is_cpus = type(error) is RuntimeError and "allocate memory" in str(error)
    return is_cpus or isinstance(error, MemoryError | torch.OutOfMemoryError)


def note_failure(error: BaseException | None) -> None:
    """Take note of an error that the user's code has raised, and of those behind it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        # cuBLAS and cuDNN raise a plain RuntimeError too.
        is_devices = isinstance(error, torch.AcceleratorError) or "CUDA error" in str(error)
        if is_devices or is_out_of_memory(error):
            _fatal.append(DEVICE_FAILED if is_devices else "it ran out of memory")
        error = error.__cause__ or error.__context__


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
