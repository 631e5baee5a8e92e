"""The rules for a file that the user asks for, such as predictions or a report."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from feedline.errors import ArgumentError, WorkFailed, is_out_of_room


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Make the folder of an output file, and explain a failure to write there."""
    from feedline.sweeps.runs.folder import run_that_needs

    try:
        if path.is_dir():
            raise ArgumentError(f"{path} is a folder. Give the name of a file to write.")
        if run := run_that_needs(path):
            raise ArgumentError(
                f"{path} is one of the run's own files in {run}. Give another path."
            )
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        reason = error.strerror or error
        if is_out_of_room(error):
            raise WorkFailed(f"Cannot write {path}: {reason}. Make room.") from error
        raise ArgumentError(f"Cannot write {path}: {reason}. Give another path.") from error
