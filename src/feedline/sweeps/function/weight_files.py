"""Noticing that trials save their weights over each other's.

Early stopping often saves to one `best.pt`. When trials run at once, one would be ranked by the
model of another. So each trial notes, in a folder of the sweep, which files it has saved last.
A function that saves "the best so far" sees no other trial's value, and leaves the last model.
"""

import inspect
from contextlib import suppress
from pathlib import Path

from feedline.common.identity import digest_of
from feedline.common.reads import Reads, unrecorded
from feedline.errors import ModelError
from feedline.sweeps.function.trial_files import may_reach_results

_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".pth.tar")


class WeightFiles(Reads):
    """Follows one call. `notes` is the sweep's folder, which only the driver's machine has."""

    def __init__(self, notes: str | None, number: int) -> None:
        super().__init__()
        self._notes, self._number = notes, str(number)
        self._saved: set[str] = set()
        self._trained: set[str] = set()
        """Those saved twice or after a report. The others may be downloads, the same for all."""
        self._overwritten: set[str] = set()
        """Those that another trial had saved before."""
        self._loaded: set[str] = set()
        self._has_reported = False
        self._problem: str | None = None

    def reported(self) -> None:
        """Refuse the report if it may come from another trial's weights."""
        self._has_reported = True
        if self._problem is not None:
            raise ModelError(self._problem)

    def warnings(self) -> list[str]:
        """Name the files that seem to be results, since the trial itself had no use for them."""
        return [
            f"Trials overwrite each other's {path}, so it will hold the last trial's model and "
            "not the best one's. No trial sees the variables of another, such as a best score so "
            "far. Save it in trial.folder, or use trial.track and run.state."
            for path in sorted(self._overwritten - self._loaded)
            if Path(path).is_file()
        ]

    def on_replace(self, path: str) -> None:
        if self._notes is None or not path.endswith(_SUFFIXES) or _is_in_dataset():
            return
        if self._has_reported or path in self._saved:
            self._trained.add(path)
        self._saved.add(path)
        if self._other_writer(self._notes, path) and Path(path).exists() and may_reach_results():
            self._overwritten.add(path)
        with unrecorded(), suppress(OSError):
            Path(self._notes, digest_of([path])).write_text(self._number)

    def on_read(self, path: str) -> None:
        if self._notes is None or not path.endswith(_SUFFIXES):
            return
        self._loaded.add(path)
        if path in self._trained and (last := self._other_writer(self._notes, path)):
            self._problem = (
                f"the trial loads {path}, which trial {last} has overwritten since this one "
                "saved it. Save it in trial.folder, or put trial.number into its name."
            )

    def _other_writer(self, notes: str, path: str) -> str:
        """Return the number of the trial that saved the file last, if that is another one."""
        with unrecorded(), suppress(OSError):
            if (last := Path(notes, digest_of([path])).read_text()) != self._number:
                return last
        return ""


def _is_in_dataset() -> bool:
    """What a dataset saves is a cache of its rows, which all trials may share."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name not in ("__getitem__", "__getitems__"):
        frame = frame.f_back
    return frame is not None
