"""The rules for a file that the user asks for, such as predictions or a report."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from feedline.errors import ArgumentError, RunError, WorkFailed, is_out_of_room

_SIGNS_OF_A_RUN = ("journal.jsonl", ".lock")


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Make the folder of an output file, and explain a failure to write there."""
    try:
        if path.is_dir():
            raise ArgumentError(f"{path} is a folder. Give the name of a file to write.")
        if run := _run_that_needs(path):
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


def _run_that_needs(path: Path) -> Path | None:
    """Return the run folder that writing to `path` would damage, if there is one."""
    from feedline.sweeps.runs.folder import RunFolder

    path = Path(os.path.realpath(path))
    for root in path.parents:
        if (root / "run.json").is_file() and any((root / n).exists() for n in _SIGNS_OF_A_RUN):
            part = path.relative_to(root).parts[0]
            try:
                own = RunFolder(root).metadata(lambda values: list(values["folders"]))
            except RunError:  # The run cannot be read, so any of its folders may be needed.
                own = [part] if root / part != path else []
            is_stored = part in ("code", "trials", *own) and path.is_file()
            if is_stored or part in ("run.json", *_SIGNS_OF_A_RUN):
                return root
    return None
