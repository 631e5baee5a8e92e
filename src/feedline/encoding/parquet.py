"""This module writes frames as one Parquet file, in memory that hardly grows with the rows.

Until it closes a file, polars holds about 4 kB for each column of each row group, of which some 70
bytes end up in the footer. So polars writes each row group as a file of its own, and these are
joined here: the pages stay as they are, and the footers are merged, with their offsets moved.

A footer is in Thrift's compact protocol. The fields' numbers are those of `parquet.thrift`.
"""

import io
from collections.abc import Iterable, Iterator
from typing import IO, Any, TypeAlias

import polars as pl

GROUP_CELLS = 1 << 23
"""A row group is held in memory, and may have a column for each of thousands of classes."""

_MAGIC = b"PAR1"
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST = range(1, 10)
_STRUCT = 12
_ROWS, _ROW_GROUPS = 3, 4  # of FileMetaData
_COLUMNS, _GROUP_OFFSET, _ORDINAL = 1, 5, 7  # of RowGroup
_CHUNK_OFFSET, _METADATA = 2, 3  # of ColumnChunk
_PAGE_OFFSETS = 9, 10, 11, 14  # of ColumnMetaData

_Struct: TypeAlias = dict[int, tuple[int, Any]]
"""Each field's number maps to its type and value. A list is its items' type and its items."""


def write_parquet(frames: Iterable[pl.DataFrame], file: IO[bytes]) -> int:
    """Write one or more frames of one schema, without seeking, and return the number of rows."""
    footer: _Struct = {}
    groups: list[bytes] = []
    rows = position = 0
    for frame in _row_groups(frames):
        buffer = io.BytesIO()
        frame.write_parquet(buffer, row_group_size=max(len(frame), 1))
        content = buffer.getbuffer()
        end = buffer.seek(-8 - int.from_bytes(content[-8:-4], "little"), io.SEEK_END)
        footer = _read(buffer, _STRUCT)
        start = len(_MAGIC) if position else 0
        groups += [_moved(group, position - start) for group in footer[_ROW_GROUPS][1][1]]
        position += file.write(content[start:end])
        rows += len(frame)
    footer |= {_ROWS: (_I64, rows), _ROW_GROUPS: (_LIST, (_STRUCT, groups))}
    size = sum(map(file.write, _encoded(_STRUCT, footer)))
    file.write(size.to_bytes(4, "little") + _MAGIC)
    return rows


def _row_groups(frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    held: list[pl.DataFrame] = []
    cells = 0
    for frame in frames:
        held.append(frame)
        cells += frame.height * frame.width
        if cells >= GROUP_CELLS:
            yield pl.concat(held)
            held, cells = [], 0
    if held:
        yield pl.concat(held)


def _moved(group: _Struct, distance: int) -> bytes:
    """Encode a row group whose pages lie `distance` bytes further into the file."""

    def move(struct: _Struct, *fields: int) -> None:
        for field in struct.keys() & fields:
            if offset := struct[field][1]:  # Zero means that there is none.
                struct[field] = _I64, offset + distance

    move(group, _GROUP_OFFSET)
    group.pop(_ORDINAL, None)
    for chunk in group[_COLUMNS][1][1]:
        move(chunk, _CHUNK_OFFSET)
        move(chunk[_METADATA][1], *_PAGE_OFFSETS)
        # The other fields point to the optional page index, which has offsets of its own.
        for field in chunk.keys() - {_CHUNK_OFFSET, _METADATA}:
            del chunk[field]
    return b"".join(_encoded(_STRUCT, group))


def _read(stream: IO[bytes], kind: int) -> Any:
    if kind in (_I16, _I32, _I64):
        zigzag = _read_varint(stream)
        return (zigzag >> 1) ^ -(zigzag & 1)
    if kind == _BINARY:
        return stream.read(_read_varint(stream))
    if kind == _LIST:
        size, kind = divmod(stream.read(1)[0], 16)
        return kind, [
            _read(stream, kind) for _ in range(size if size < 15 else _read_varint(stream))
        ]
    if kind == _STRUCT:
        struct: _Struct = {}
        field = 0
        while header := stream.read(1)[0]:
            step, kind = divmod(header, 16)
            field = field + step if step else _read(stream, _I16)
            # A field's type alone tells whether it is true or false.
            struct[field] = kind, b"" if kind in (_TRUE, _FALSE) else _read(stream, kind)
        return struct
    return stream.read({_TRUE: 1, _FALSE: 1, _BYTE: 1, _DOUBLE: 8}[kind])


def _encoded(kind: int, value: Any) -> Iterator[bytes]:
    """Yield the bytes of a value. A struct may be encoded already."""
    if kind in (_I16, _I32, _I64):
        yield _varint((value << 1) ^ (value >> 63))
    elif kind == _BINARY:
        yield _varint(len(value)) + value
    elif isinstance(value, bytes):
        yield value
    elif kind == _LIST:
        kind, items = value
        yield bytes([min(len(items), 15) << 4 | kind])
        if len(items) >= 15:
            yield _varint(len(items))
        for item in items:
            yield from _encoded(kind, item)
    else:
        last = 0
        for field, (kind, item) in value.items():
            if 0 < field - last <= 15:
                yield bytes([(field - last) << 4 | kind])
            else:
                yield bytes([kind]) + _varint(field << 1)
            yield from _encoded(kind, item)
            last = field
        yield b"\0"


def _read_varint(stream: IO[bytes]) -> int:
    byte = stream.read(1)[0]
    return byte if byte < 128 else byte - 128 | _read_varint(stream) << 7


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
