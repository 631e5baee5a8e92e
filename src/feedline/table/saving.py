"""Writing the file of a saved table. `feedline.table.format` describes it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from xxhash import xxh3_64_intdigest

from feedline import atomic
from feedline.errors import ArgumentError
from feedline.table.columns import Array, Column, Rows
from feedline.table.content import StoredType, Streams, fingerprint
from feedline.table.format import ALIGNMENT, HEADER, MAGIC, VERSION


class Output:
    """A file being written: first each stream of each column, then the index."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._starts: dict[str, list[int]] = {}
        file.write(bytes(HEADER.size))

    def add_stream(self, name: str, pieces: Iterable[Array]) -> None:
        self._file.write(bytes(-self._file.tell() % ALIGNMENT))
        self._starts.setdefault(name, []).append(self._file.tell())
        for piece in pieces:
            self._file.write(piece.data)

    def add_index(self, length: int, columns: Mapping[str, Streams]) -> None:
        entries = [
            {
                "name": name,
                **vars(column.type),
                "starts": self._starts[name],
                "hashes": column.hashes(),
            }
            for name, column in columns.items()
        ]
        index = {"rows": length, "fingerprint": fingerprint(length, columns), "columns": entries}
        text, start = json.dumps(index, separators=(",", ":")).encode(), self._file.tell()
        self._file.write(text)
        self._file.seek(0)
        self._file.write(HEADER.pack(MAGIC, VERSION, start, len(text), xxh3_64_intdigest(text)))


def prepare(path: Path) -> None:
    """Make the folder for `path`, and refuse to replace anything but a table."""
    if path.is_dir():
        raise ArgumentError(f"{path} is a folder, and a table is saved as one file. Name a file.")
    if path.exists():
        with path.open("rb") as file:
            if not MAGIC.startswith(file.read(len(MAGIC))):
                raise ArgumentError(
                    f"{path} exists and is not a saved table. Remove it, or choose another path."
                )
    path.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def output(path: Path) -> Iterator[Output]:
    prepare(path)
    with atomic.replacing(path) as file:
        yield Output(file)


def save(path: Path, length: int, columns: Mapping[str, Column], rows: Rows | None) -> None:
    streams = {name: Streams(StoredType.of(column)) for name, column in columns.items()}
    with output(path) as file:
        for name, column in columns.items():
            offsets: list[Array] = []
            file.add_stream(name, _values(streams[name].feed(column, rows), offsets))
            if offsets:
                file.add_stream(name, offsets)
        file.add_index(length, streams)


def _values(pieces: Iterable[tuple[int, Array]], offsets: list[Array]) -> Iterator[Array]:
    """Yield the pieces of stream 0, and put the others aside."""
    for stream, piece in pieces:
        if stream == 0:
            yield piece
        else:
            offsets.append(piece)
