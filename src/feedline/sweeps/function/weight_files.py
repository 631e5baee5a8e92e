"""Noticing that a trial loads the weights which another trial has saved over its own.

Early stopping often saves to one `best.pt`. When trials run at once, one would be ranked by the
model of another. So each trial notes, in a folder of the sweep, which files it has saved last.
"""

import inspect
from contextlib import suppress
from pathlib import Path

from feedline.common.identity import digest_of
from feedline.common.reads import Reads, unrecorded
from feedline.errors import ModelError

_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".pth.tar")


class WeightFiles(Reads):
    """Follows one call. `notes` is the sweep's folder, which only the driver's machine has."""

    def __init__(self, notes: str | None, number: int) -> None:
        super().__init__()
        self._notes, self._number = notes, str(number)
        self._saved: set[str] = set()
        self._trained: set[str] = set()
        """Those saved twice or after a report. The others may be downloads, the same for all."""
        self._has_reported = False
        self._problem: str | None = None

    def reported(self) -> None:
        """Refuse the report if it may come from another trial's weights."""
        self._has_reported = True
        if self._problem is not None:
            raise ModelError(self._problem)

    def on_replace(self, path: str) -> None:
        if self._notes is None or not path.endswith(_SUFFIXES) or _is_in_dataset():
            return
        if self._has_reported or path in self._saved:
            self._trained.add(path)
        self._saved.add(path)
        with unrecorded(), suppress(OSError):
            Path(self._notes, digest_of([path])).write_text(self._number)

    def on_read(self, path: str) -> None:
        if self._notes is None or path not in self._trained:
            return
        with unrecorded(), suppress(OSError):
            if (last := Path(self._notes, digest_of([path])).read_text()) not in ("", self._number):
                self._problem = (
                    f"the trial loads {path}, which trial {last} has overwritten since this one "
                    "saved it. Save it in trial.folder, or put trial.number into its name."
                )


def _is_in_dataset() -> bool:
    """What a dataset saves is a cache of its rows, which all trials may share."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name not in ("__getitem__", "__getitems__"):
        frame = frame.f_back
    return frame is not None
