"""Progress and prints that nobody can receive any more, which must not end the work."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO


class SafeStream:
    """A stream that discards its text once a write has failed.

    The Ctrl-C that stops `feedline tune 2>&1 | tee log` ends `tee` first, and a log's disk may
    fill up. Neither is a reason to lose a checkpoint, or to count a trial that prints as failed.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError:
            self._discard()
        return len(text)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError:
            self._discard()

    def _discard(self) -> None:
        # Text that stayed in the buffer would fail again at exit, and change the exit status.
        with suppress(OSError), Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
