"""The file of a saved table, and how it is written and read.

A table is one file, so replacing it is atomic and any number of columns needs one mapping:

- a header: the magic bytes, the version, and the index's place, size and xxh3 hash;
- the columns' streams, little-endian, each aligned to 64 bytes;
- the index, in JSON: the row count, the fingerprint, and each column's type and streams.

Version 2 adds columns of bytes. Version 3 adds blocks, in which the streams of like columns run end
to end under one entry of the index. Version 4 adds columns of Python values, and sparse columns. A
table gets the lowest version that holds it.
"""

import json
import math
import mmap
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from feedline.common import atomic
from feedline.data.order.permutation import Rows
from feedline.data.table.blocks import Block, BlockedColumns
from feedline.data.table.columns import TEXT_KINDS, Array, Column, Dense, Ragged, Sparse
from feedline.data.table.content import (
    BlockStream,
    ColumnStreams,
    StoredType,
    block_hashes,
    fingerprint,
    hashed,
    little_endian,
)
from feedline.errors import ArgumentError, DataError

MAGIC = b"\x89FEEDTBL"
VERSION = 4
ALIGNMENT = 64
HEADER = struct.Struct("<8sQQQQ")


@dataclass(frozen=True, eq=False)
class TableFile:
    """An opened file. It keeps the content that it was opened with, even if the path is reused.

    It pickles as a reference, which refuses to load if the path has come to hold other content.
    """

    path: Path
    content: Array
    fingerprint: str
    columns: Mapping[str, Column]
    hashes: Mapping[str, tuple[str, ...]]
    """Each column outside a block has a hash for each of its streams."""
    blocks: Sequence[tuple[Block, Sequence[str]]] = ()
    """Each block comes with a hash for each of its columns."""

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (str(self.path), self.fingerprint)

    def __deepcopy__(self, memo: object) -> "TableFile":
        return self

    def release_pages(self) -> None:
        """Stop counting the pages that were read as this process's memory. They stay readable."""
        view = self.content.base
        if isinstance(view, memoryview) and view.readonly and hasattr(view.obj, "madvise"):
            view.obj.madvise(mmap.MADV_DONTNEED)

    def verify(self) -> None:
        """Read all values, and compare them with the hashes that were saved."""
        changed = [
            name
            for name, saved in self.hashes.items()
            if hashed(self.columns[name]).hashes() != saved
        ]
        for block, hashes in self.blocks:
            compared = zip(block.names, hashes, block_hashes(block.values), strict=True)
            changed += (name for name, saved, found in compared if saved != found)
        if changed:
            raise damaged(self.path, f"the values of column {changed[0]!r} have changed")


def open_file(path: Path) -> TableFile:
    """Map the file, after checking its header, its size and its index, but not its values."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size == 0:
                raise damaged(path, "it is empty")
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise DataError(
            f"Cannot open the table {path}: {error.strerror}. Give a file that Table.save wrote."
        ) from error
    return parse(np.frombuffer(mapping, np.uint8), path)


def reopen(path: str, fingerprint: str) -> TableFile:
    file = open_file(Path(path))
    if file.fingerprint != fingerprint:
        raise DataError(
            f"The table {path} has been replaced since this reference to it was made: its "
            f"fingerprint was {fingerprint} and is now {file.fingerprint}. Open it again."
        )
    return file


def parse(content: Array, path: Path) -> TableFile:
    """Parse the bytes of a table's file. Its columns are views of them."""
    header = content[: HEADER.size].tobytes()
    if not MAGIC.startswith(header[: len(MAGIC)]):
        raise DataError(
            f"{path} is not a saved table. Give a file that Table.save wrote, or read this one "
            "into a data frame and use Table.from_frame."
        )
    if len(header) < HEADER.size:
        raise damaged(path, f"it has only {len(header)} bytes")
    _, version, start, size, checksum = HEADER.unpack(header)
    if version > VERSION:
        raise DataError(
            f"The table {path} has format version {version}, and this feedline reads up to "
            f"version {VERSION}. Upgrade feedline."
        )
    if len(content) != start + size:
        raise damaged(path, f"it has {len(content)} bytes instead of {start + size}")
    text = content[start:].tobytes()
    if xxh3_64_intdigest(text) != checksum:
        raise damaged(path, "its index has changed")
    try:
        index = json.loads(text)
        entries, rows = index["columns"], index["rows"]
        columns: Mapping[str, Column] = {e["name"]: _column(content, e, rows) for e in entries}
        hashes = {entry["name"]: tuple(entry["hashes"]) for entry in entries}
        blocks = [(_block(content, e, rows), e["hashes"]) for e in index.get("blocks", ())]
        if blocks:
            columns = BlockedColumns(index["order"], [block for block, _ in blocks], columns)
        return TableFile(path, content, index["fingerprint"], columns, hashes, blocks)
    except (ValueError, TypeError, LookupError) as error:
        raise damaged(path, f"its index does not describe it ({error})") from error


def damaged(path: Path, reason: str) -> DataError:
    return DataError(f"The table {path} is damaged: {reason}. Copy it or save it again.")


def _column(content: Array, entry: Mapping[str, Any], rows: int) -> Column:
    dtype, shape, starts = entry["dtype"], entry["shape"], entry["starts"]
    if entry["kind"] == "dense":
        return Dense(_stream(content, starts[0], dtype, (rows, *shape)))
    offsets = _stream(content, starts[1], "int64", (rows + 1,))
    if entry["kind"] == "sparse":
        default = _stream(content, starts[2], dtype, shape)
        entries = _stream(content, starts[0], Sparse.entry_dtype(default), (int(offsets[-1]),))
        return Sparse(Ragged(entries, offsets), default)
    ragged = Ragged(_stream(content, starts[0], dtype, (int(offsets[-1]), *shape)), offsets)
    return ragged if entry["kind"] == "ragged" else TEXT_KINDS[entry["kind"]](ragged)


def _block(content: Array, entry: Mapping[str, Any], rows: int) -> Block:
    names = entry["names"]
    return Block(names, _stream(content, entry["start"], entry["dtype"], (len(names), rows)))


def _stream(content: Array, start: int, dtype: str | np.dtype, shape: tuple[int, ...]) -> Array:
    array = np.frombuffer(content, little_endian(dtype), math.prod(shape), start)
    return array.astype(dtype, copy=False).view(dtype).reshape(shape)


def prepare_path(path: Path) -> None:
    """Make the folder for `path`, and refuse to replace anything but a table."""
    if path.is_dir():
        raise ArgumentError(f"{path} is a folder, and a table is saved as one file. Name a file.")
    if path.exists():
        if not path.is_file():
            raise ArgumentError(
                f"{path} is a pipe or a device, which cannot be mapped. Name a file."
            )
        with path.open("rb") as file:
            if not MAGIC.startswith(file.read(len(MAGIC))):
                raise ArgumentError(
                    f"{path} exists and is not a saved table. Remove it, or choose another path."
                )
    path.parent.mkdir(parents=True, exist_ok=True)


def write_streams(
    path: Path,
    length: int,
    columns: Mapping[str, ColumnStreams],
    pieces: Callable[[str, int], Iterable[bytes | memoryview]],
    *,
    blocks: Sequence[BlockStream] = (),
    order: Sequence[str] = (),
    durable: bool = True,
) -> None:
    """Write a table's file, in which `pieces(name, number)` make up each stream of each column.

    With `blocks` of further columns, `order` has the names of all.
    """
    prepare_path(path)
    with atomic.replacing(path, durable=durable) as file:
        position = file.write(bytes(HEADER.size))
        entries = []
        for name, column in columns.items():
            starts: tuple[int, ...] = ()
            for stream in range(column.streams):
                position += file.write(bytes(-position % ALIGNMENT))
                starts += (position,)
                for piece in pieces(name, stream):
                    position += file.write(piece)
            entry = {"name": name, **vars(column.type), "starts": starts, "hashes": column.hashes()}
            entries.append(entry)
        grouped = []
        for block in blocks:
            file.write(bytes(-file.tell() % ALIGNMENT))
            entry = {"names": block.names, "dtype": block.type.dtype, "start": file.tell()}
            file.writelines(block)
            grouped.append(entry | {"hashes": block.hashes})
        whole = fingerprint(length, columns, blocks)
        index = {"rows": length, "fingerprint": whole, "columns": entries}
        version = 2 if any(column.type.kind == "bytes" for column in columns.values()) else 1
        if blocks:
            index, version = index | {"blocks": grouped, "order": order}, 3
        if any(column.type.kind in ("values", "sparse") for column in columns.values()):
            version = 4
        text, start = json.dumps(index, separators=(",", ":")).encode(), file.tell()
        file.write(text)
        file.seek(0)
        file.write(HEADER.pack(MAGIC, version, start, len(text), xxh3_64_intdigest(text)))


def write_file(
    path: Path,
    length: int,
    columns: Mapping[str, Column],
    rows: Rows | None,
    *,
    durable: bool = True,
) -> None:
    streams = {name: ColumnStreams(StoredType.of(column)) for name, column in columns.items()}
    waiting: dict[tuple[str, int], list[memoryview]] = {}

    def pieces(name: str, stream: int) -> Iterator[memoryview]:
        """Read a column once: its other streams wait until its values are written."""
        if stream:
            yield from waiting.pop((name, stream))
            return
        for number, piece in streams[name].feed(columns[name], rows):
            if number == 0:
                yield piece
            else:
                waiting.setdefault((name, number), []).append(piece)

    write_streams(path, length, streams, pieces, durable=durable)
