"""What workers print. It is taken from their descriptors, so compiled code and children count."""

import codecs
import ctypes
import fcntl
import os
import sys
from contextlib import suppress

from feedline.common.formatting import printable_output
from feedline.common.streams import SafeStream

_CAPACITY = 1 << 20
_LIBC = ctypes.CDLL(None)


class OutputPipe:
    """A pipe for a process's output. Its owner hands `writer` to that process, and closes it."""

    def __init__(self) -> None:
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        if sys.platform == "linux":  # A trial then rarely waits for a busy reader.
            with suppress(OSError):
                fcntl.fcntl(self._reader, fcntl.F_SETPIPE_SZ, _CAPACITY)
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self.has_ended = False
        """Whether all writers have closed it, and all that they wrote was read."""

    def fileno(self) -> int:
        return self._reader

    def read(self) -> str:
        """Return what was written since the last call, without waiting for more."""
        try:
            content = os.read(self._reader, _CAPACITY)
        except BlockingIOError:
            return ""
        self.has_ended = not content
        return self._decoder.decode(content, final=self.has_ended)

    def close(self) -> None:
        os.close(self._reader)


def flush_output() -> None:
    """Write out what Python and C have buffered, so that it does not count for the next job."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):  # A trial may have closed it.
            stream.flush()
    _LIBC.fflush(None)


def echo(text: str) -> None:
    """Show a worker's output on standard error, where it cannot mix with the results."""
    stream = sys.stderr
    if not text.endswith("\n"):  # A live display would take each state of a bar for a line.
        stream = getattr(stream, "rich_proxied_file", stream)
    print(printable_output(text, live=True), end="", file=SafeStream(stream), flush=True)
