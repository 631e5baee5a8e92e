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
_BUFFER, _CAREFUL_PIECE = 1 << 16, 64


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


class _Joined(io.RawIOBase):
    def __init__(self, source: Iterator[bytes]) -> None:
        self._source, self._rest, self._place = source, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._place

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._source, b""))
        size = min(len(buffer), len(rest))
        buffer[:size], self._rest = rest[:size], rest[size:]
        self._place += size
        return size


def codec_of(file: ShardFile) -> str | None:
    """Use the content, since a download may have inflated a file and kept its name."""
    return next((codec for magic, codec in _CODECS.items() if file.head.startswith(magic)), None)


def pieces(file: ShardFile) -> Iterator[bytes]:
    """Yield the file's content, in pieces of a few MiB."""
    size, codec = file.shard.size, codec_of(file)
    step = _LOCAL_PIECE if file.shard.is_local else _REMOTE_PIECE
    if codec is None:
        for start in range(0, size, step):
            yield file.read([(start, min(start + step, size))])[0]
        return

    def inflated() -> Any:
        stored = pa.BufferedInputStream(pa.PythonFile(RangedFile(file), "r"), step)
        return pa.CompressedInputStream(stored, codec)

    stream, count = inflated(), 0
    try:
        while piece := stream.read(BLOCK_BYTES):
            count += 1
            yield piece
    except FeedlineError:
        raise
    except (pa.ArrowException, OSError) as error:
        # A read that fails gives nothing, so inflate again to get close to the fault.
        with suppress(pa.ArrowException, OSError):
            stream = inflated()
            for _ in range(count):
                stream.read(BLOCK_BYTES)
            while piece := stream.read(_CAREFUL_PIECE):
                yield piece
        raise InflateError(str(error)) from None


def opened(file: ShardFile) -> io.BufferedReader:
    """Return the file's content, to be read in order."""
    return io.BufferedReader(_Joined(pieces(file)), _BUFFER)


def fingerprint(file: ShardFile, *others: bytes) -> bytes:
    """Identify a file that has no footer by its size and its two ends."""
    return xxh3_128_digest(b"".join([file.shard.size.to_bytes(8), file.head, file.tail, *others]))


def sequential_listing(file: ShardFile, schema: Any = None) -> Listing:
    stored = file.shard.size
    block = Block(0, UNKNOWN, stored * (_USUAL_RATIO if codec_of(file) else 1), {}, stored)
    return Listing(fingerprint(file), None, [block], schema, is_sequential=True)
