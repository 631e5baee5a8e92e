"""WebDataset's tars, in which neighbouring files such as `7.jpg` and `7.cls` make one row.

The row has the column `__key__`, which is the path up to the first dot of the file's name, and a
column of bytes for each extension.
"""

import re
import tarfile
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from feedline.data.corpus.shards.files import Shard
from feedline.data.corpus.shards.formats.base import Chunk, Listing, ShardFile, ShardFormat, damaged
from feedline.data.corpus.shards.formats.streams import (
    BLOCK_BYTES,
    COMPRESSED,
    InflateError,
    pieces,
    sequential_listing,
)
from feedline.data.corpus.values import binary_array
from feedline.errors import DataError

LARGEST_MEMBER = 1 << 30
SUFFIXES = (".tar", ".tgz", *(f".tar{end}" for end in COMPRESSED))

_ONLY_TIMES = re.compile(rb"(?s).{124}0{8}.{24}x.{100}ustar.{250}(\d+ [acm]time=[-\d.]+\n)+\0*")
"""An extended header that only refines a file's times. WebDataset writes one for each file, and
`tarfile` would spend most of its time on them."""

_Samples = list[tuple[str, dict[str, memoryview]]]


class _Refused(Exception):
    """A member that cannot be part of a row. The arguments are the problem and its fix."""


def _accepts(file: ShardFile) -> bool:
    return file.name.endswith(SUFFIXES)


def _list_blocks(file: ShardFile, wanted: Sequence[str] | None) -> Listing:
    return sequential_listing(file)


def _read_in_order(file: ShardFile, wanted: Sequence[str] | None) -> Iterator[Chunk]:
    shard, first, size = file.shard, 0, 0
    samples: _Samples = []
    try:
        for key, extension, content in _members(_Forward(pieces(file))):
            if not samples or key != samples[-1][0]:
                if size >= BLOCK_BYTES:
                    yield Chunk.of_rows(partial(_table, shard, samples), first)
                    first, size, samples = first + len(samples), 0, []
                samples.append((key, {}))
            if extension in samples[-1][1]:
                raise _Refused(f"a second file {key}.{extension}", "Give each row its own name")
            samples[-1][1][extension] = content
            size += len(content) + tarfile.BLOCKSIZE
    except (tarfile.TarError, InflateError, _Refused) as error:
        # The fault is in the last row that was begun, or at the start of the next.
        place = f"after the start of row {first + len(samples) - 1}" if samples else "in row 0"
        if isinstance(error, _Refused):
            problem, fix = error.args
            raise DataError(f"The shard {shard} has {problem} {place}. {fix}.") from None
        raise damaged(shard, f"it cannot be read {place} ({error})") from None
    if samples:
        yield Chunk.of_rows(partial(_table, shard, samples), first)


FORMAT = ShardFormat("WebDataset tar", SUFFIXES, _accepts, _list_blocks, None, _read_in_order)


class _Forward:
    """What `tarfile` needs of a file, for a stream that only moves forward.

    `tarfile` takes a cut or garbled header for the end of the archive, and `last` tells them apart.
    """

    def __init__(self, source: Iterator[bytes]) -> None:
        self._source, self._rest, self._place, self.last = source, memoryview(b""), 0, b""

    def tell(self) -> int:
        return self._place

    def seek(self, place: int) -> None:
        self.view(place - self._place)

    def read(self, size: int) -> bytes:
        if size == tarfile.BLOCKSIZE and _ONLY_TIMES.fullmatch(self._rest[: 2 * size]):
            self.view(2 * size)
        self.last = bytes(self.view(size))
        return self.last

    def view(self, size: int) -> memoryview:
        """Read without a copy, unless the bytes are in several pieces."""
        if not 0 <= size <= LARGEST_MEMBER:
            problem = f"a member of {size:,} bytes, over the limit of {LARGEST_MEMBER:,},"
            raise _Refused(problem, "Split that file, or leave it out")
        found, self._rest = self._rest[:size], self._rest[size:]
        if missing := size - len(found):
            parts = [found]
            while missing and (piece := memoryview(next(self._source, b""))):
                parts.append(piece[:missing])
                self._rest, missing = piece[missing:], missing - len(parts[-1])
            found = memoryview(b"".join(parts))
        self._place += len(found)
        return found


def _members(source: Any) -> Iterator[tuple[str, str, memoryview]]:
    """Yield the key, the extension and the content of each file that belongs to a row."""
    archive: Any = tarfile.TarFile(fileobj=source, encoding="utf-8", errors="backslashreplace")
    while member := archive.next():
        archive.members.clear()
        folder, slash, name = member.name.rpartition("/")
        stem, _, extension = name.partition(".")
        is_metadata = member.name.startswith("__") and member.name.partition("/")[0].endswith("__")
        if not (stem and extension) or is_metadata or member.isdir():
            continue
        if not member.isfile() or member.issparse():
            fix = "Write it with tar's --dereference and --hard-dereference, and without --sparse"
            raise _Refused(f"a link or a special file, {member.name},", fix)
        if len(content := source.view(member.size)) < member.size:
            raise tarfile.ReadError(f"it ends within {member.name}")
        yield folder + slash + stem, extension.lower(), content
    if source.last != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("a header is cut or garbled")
    while rest := source.read(BLOCK_BYTES):  # A compressed file has its checksum at the very end.
        if rest.count(0) < len(rest):
            raise tarfile.ReadError("more data follows the mark of its end")


def _table(shard: Shard, samples: _Samples) -> Any:
    seen: dict[str, dict[str, memoryview]] = {}
    for key, files in samples:
        if seen.setdefault(key, files).keys().isdisjoint(files):
            raise DataError(
                f"The files named {key}.* are not next to each other in the shard {shard}, so "
                "they make no row. Write it with tar --sort=name."
            )
    columns = {"__key__": pa.array([key for key, _ in samples], pa.string())}
    for name in dict.fromkeys(name for _, files in samples for name in files):
        columns[name] = binary_array([files.get(name) for _, files in samples])
    return pa.table(columns)
