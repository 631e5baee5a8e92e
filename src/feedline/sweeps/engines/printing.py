"""What workers print. It is taken from their descriptors, so compiled code and children count."""

import codecs
import ctypes
import fcntl
import os
import sys
import tempfile
from contextlib import suppress

from feedline.common.formatting import printable_output
from feedline.common.streams import SafeStream

_LARGEST_PIPE, _LARGEST_FILE = 1 << 20, 1 << 24
_Decoder = codecs.getincrementaldecoder("utf-8")
_LIBC = ctypes.CDLL(None)


class OutputPipe:
    """A pipe for a process's output. Its owner hands `writer` to that process, and closes it."""

    def __init__(self) -> None:
        self._reader, self.writer = os.pipe()
        os.set_blocking(self._reader, False)
        self._decoder = _Decoder("backslashreplace")
        self.has_ended = False
        """Whether all writers have closed it, and all that they wrote was read."""

    def fileno(self) -> int:
        return self._reader

    def read(self) -> str:
        """Return what was written since the last call, without waiting for more."""
        try:
            content = os.read(self._reader, _LARGEST_PIPE)
        except BlockingIOError:
            return ""
        self.has_ended = not content
        return self._decoder.decode(content, final=self.has_ended)

    def close(self) -> None:
        os.close(self._reader)


class OwnOutput:
    """Redirects this process's output to a file without a name, and reads it from there.

    Compiled code that holds the GIL would fill a pipe, and then wait for its reader for ever.
    """

    def __init__(self) -> None:
        flush_output()
        with tempfile.TemporaryFile() as file:
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
            self._file, self._position = os.dup(file.fileno()), 0
        for descriptor in (1, 2):
            os.dup2(self._file, descriptor)
        sys.stdout, sys.stderr = (
            SafeStream(open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False))  # noqa: SIM115
            for descriptor in (1, 2)
        )
        self._decoder = _Decoder("backslashreplace")

    def read(self) -> str:
        """Return what was written since the last call."""
        size = os.fstat(self._file).st_size
        start = self._position if self._position <= size else 0  # `> /dev/stderr` empties it.
        content = os.pread(self._file, size - start, start)
        self._position = start + len(content)
        if self._position > _LARGEST_FILE:
            os.ftruncate(self._file, 0)
            self._position = 0
        return self._decoder.decode(content)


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
