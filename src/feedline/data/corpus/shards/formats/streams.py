"""A shard as a file object, inflated if need be. It holds no open file or connection."""

import io
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
from xxhash import xxh3_128_digest

from feedline.data.corpus.shards.formats.base import UNKNOWN, Block, Listing, ShardFile
from feedline.errors import FeedlineError

BLOCK_BYTES = 1 << 20
"""The order of the rows depends on this, so it can never change."""

COMPRESSED = (".gz", ".zst", ".zstd")

_CODECS = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",  # pzstd begins with a frame that is to be skipped.
}
_USUAL_RATIO = 3
_LOCAL_PIECE, _REMOTE_PIECE, _SHORTEST_PIECE = 1 << 20, 1 << 22, 1 << 14
_CAREFUL_PIECE = 64


class InflateError(Exception):
    """A compressed file ends early or is damaged. All bytes before that place have been read."""


class RangedFile(io.RawIOBase):
    """Each read is one request. Past `expected`, requests start small and then grow."""

    def __init__(self, file: ShardFile, expected: int | None = None) -> None:
        self._file, self._place = file, 0
        self._expected = file.shard.size if expected is None else expected

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._place = offset + (0, self._place, self._file.shard.size)[whence]
        return self._place

    def readinto(self, buffer: Any) -> int:
        start = self._place
        limit = max(self._expected, 2 * start - self._expected) + _SHORTEST_PIECE
        if (stop := min(start + len(buffer), limit, self._file.shard.size)) <= start:
            return 0
        buffer[: stop - start] = self._file.read([(start, stop)])[0]
        self._place = stop
        return stop - start


class _Inflated(io.RawIOBase):
    def __init__(self, file: ShardFile, codec: str) -> None:
        self._file, self._codec, self._place = file, codec, 0
        self._stream = self._open()
        self._error: InflateError | None = None

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._place

    def readinto(self, buffer: Any) -> int:
        if self._error:
            raise self._error
        try:
            content = self._stream.read(len(buffer))
        except FeedlineError:
            raise
        except (pa.ArrowException, OSError) as error:
            self._error = InflateError(str(error))
            if not (content := b"".join(self._before_error(len(buffer)))):
                raise self._error from None
        buffer[: len(content)] = content
        self._place += len(content)
        return len(content)

    def _open(self) -> Any:
        raw = pa.PythonFile(RangedFile(self._file), "r")
        return pa.CompressedInputStream(
            pa.BufferedInputStream(raw, _piece(self._file)), self._codec
        )

    def _before_error(self, most: int) -> Iterator[bytes]:
        """A read that fails gives nothing, so inflate again to find the very place of the fault."""
        with suppress(pa.ArrowException, OSError):
            stream = self._open()
            for start in range(0, self._place, BLOCK_BYTES):
                stream.read(min(BLOCK_BYTES, self._place - start))
            for _ in range(most // _CAREFUL_PIECE):
                yield stream.read(_CAREFUL_PIECE)


def codec_of(file: ShardFile) -> str | None:
    """Use the content, since a download may have inflated a file and kept its name."""
    return next((codec for magic, codec in _CODECS.items() if file.head.startswith(magic)), None)


def opened(file: ShardFile) -> io.BufferedReader:
    """Return the file's content, to be read in order."""
    if codec := codec_of(file):
        return io.BufferedReader(_Inflated(file, codec), BLOCK_BYTES)
    return io.BufferedReader(RangedFile(file), _piece(file))


def fingerprint(file: ShardFile, *others: bytes) -> bytes:
    """Identify a file that has no footer by its size and its two ends."""
    return xxh3_128_digest(b"".join([file.shard.size.to_bytes(8), file.head, file.tail, *others]))


def sequential_listing(file: ShardFile, schema: Any = None) -> Listing:
    stored = file.shard.size
    block = Block(0, UNKNOWN, stored * (_USUAL_RATIO if codec_of(file) else 1), {}, stored)
    return Listing(fingerprint(file), None, [block], schema, is_sequential=True)


def _piece(file: ShardFile) -> int:
    return _LOCAL_PIECE if file.shard.is_local else _REMOTE_PIECE
