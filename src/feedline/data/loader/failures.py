"""An error that takes its batch's place, so that it is raised in turn and the pass continues."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch._utils import ExceptionWrapper

from feedline.errors import DataError

# torch raises a plain RuntimeError, which names the memory or its file there.
_OF_SHARED_MEMORY = ("allocate shared memory", "</torch_")


class FailedBatch:
    """A batch that could not be made. A worker's error comes wrapped, with its traceback."""

    def __init__(self, error: Exception | ExceptionWrapper) -> None:
        self._error = error

    @classmethod
    def in_worker(cls, worker: int, error: Exception) -> "FailedBatch":
        if any(words in str(error) for words in _OF_SHARED_MEMORY):
            error = _no_shared_memory(error)
        where = f"in DataLoader worker process {worker}"
        return cls(ExceptionWrapper((type(error), error, error.__traceback__), where))  # type: ignore[no-untyped-call]

    def sent_from(self, worker: int) -> "FailedBatch":
        return self.in_worker(worker, self._error) if isinstance(self._error, Exception) else self

    def reraise(self) -> NoReturn:
        try:
            if isinstance(self._error, ExceptionWrapper):
                self._error.reraise()  # type: ignore[no-untyped-call]
            raise self._error  # type: ignore[misc]
        except StopIteration as error:
            # It would end the caller's loop silently.
            raise RuntimeError("Loading a batch raised StopIteration.") from error


def _no_shared_memory(cause: Exception) -> DataError:
    error = DataError(
        f"A worker hands its batches over in shared memory, which has no room: {cause}. To fix "
        "that, enlarge /dev/shm (in Docker, with --shm-size), or lower num_workers or "
        "prefetch_factor."
    )
    error.__cause__ = cause
    return error


def attempt(make: Callable[..., Any], *arguments: Any) -> Any:
    """Return the batch that `make` gives, or a failed one. One that has already failed stays so."""
    try:
        return arguments[0] if type(arguments[0]) is FailedBatch else make(*arguments)
    except Exception as error:
        return FailedBatch(error)
