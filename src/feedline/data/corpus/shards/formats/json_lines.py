"""JSON Lines, plain or compressed, and JSON files that are one array of objects.

A plain file is cut into stretches of bytes, and each stretch has the lines that begin in it.
pyarrow decodes them. Where it fails or would change a value, Python's `json` does, which also
finds the line that is at fault.
"""

import codecs
import io
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from feedline.data.corpus.shards.files import Shard
from feedline.data.corpus.shards.formats.base import (
    UNKNOWN,
    Block,
    Chunk,
    Listing,
    Locate,
    RowInFile,
    ShardFile,
    ShardFormat,
    damaged,
)
from feedline.data.corpus.shards.formats.streams import (
    BLOCK_BYTES,
    COMPRESSED,
    InflateError,
    RangedFile,
    codec_of,
    fingerprint,
    opened,
    sequential_listing,
)
from feedline.data.corpus.shards.schemas import project
from feedline.data.corpus.values import exact_array, without_columns
from feedline.errors import DataError

LONGEST_LINE = 256 << 20
"""This also limits a file that is one array, since it is decoded whole."""

SUFFIXES = tuple(own + end for own in (".jsonl", ".ndjson", ".json") for end in ("", *COMPRESSED))

_EXACT_INTEGERS = 2**53
_COUNTED_BYTES = 1 << 24
_Wanted = Sequence[str] | None


def _accepts(file: ShardFile) -> bool:
    return file.name.endswith(SUFFIXES)


def _list_blocks(file: ShardFile, wanted: _Wanted) -> Listing:
    if file.head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise DataError(f"The shard {file.shard} is in UTF-16. Write it again in UTF-8.")
    if codec_of(file) or _is_array(file.head):
        return sequential_listing(file)
    size = file.shard.size
    starts = enumerate(range(0, size, BLOCK_BYTES))
    blocks = [
        Block(number, UNKNOWN, min(BLOCK_BYTES, size - start), {}) for number, start in starts
    ]
    return Listing(fingerprint(file), None, blocks)


def _read_block(file: ShardFile, footer: bytes, number: int, wanted: _Wanted) -> Any:
    lines, first = _stretch(file, number)
    return _decoded(file.shard, lines, first, wanted)


def _locator(file: ShardFile, number: int) -> Locate:
    lines, first = _stretch(file, number)
    return _lines_from(first(), lines)


def _read_in_order(file: ShardFile, wanted: _Wanted) -> Iterator[Chunk]:
    shard, stream, first = file.shard, opened(file), 1
    lines: list[bytes] = []
    try:
        if _is_array(stream.peek()):
            yield from _array_chunks(shard, stream, wanted)
            return
        while True:
            lines, line = [], partial(int, first)
            _read_lines(shard, stream, BLOCK_BYTES, line, lines)
            if not lines:
                return
            yield Chunk(partial(_decoded, shard, lines, line, wanted), _lines_from(first, lines))
            first += len(lines)
    except InflateError as error:
        raise damaged(shard, f"line {first + len(lines)} cannot be inflated ({error})") from None


FORMAT = ShardFormat(
    "JSON Lines file", SUFFIXES, _accepts, _list_blocks, _read_block, _read_in_order, _locator
)


def _stretch(file: ShardFile, number: int) -> tuple[list[bytes], Callable[[], int]]:
    """Return the lines that begin in a stretch, and a function that finds the first's number."""
    start, stop = number * BLOCK_BYTES, (number + 1) * BLOCK_BYTES
    stream = io.BufferedReader(RangedFile(file, stop), 2 * BLOCK_BYTES)
    if start:  # The line that reaches into the stretch belongs to an earlier one.
        stream.seek(start - 1)
        stream.readline(BLOCK_BYTES + 1)
    begin = stream.tell()

    def first() -> int:
        spans = ((n, min(n + _COUNTED_BYTES, begin)) for n in range(0, begin, _COUNTED_BYTES))
        return 1 + sum(_count_lines(file, span) for span in spans)

    lines: list[bytes] = []
    _read_lines(file.shard, stream, stop - begin, first, lines)
    return lines, first


@lru_cache(maxsize=1 << 14)  # A step that skips rows may ask for many places.
def _count_lines(file: ShardFile, span: tuple[int, int]) -> int:
    return file.read([span])[0].count(b"\n")


def _read_lines(
    shard: Shard, stream: IO[bytes], size: int, first: Callable[[], int], lines: list[bytes]
) -> None:
    """Add the lines that begin in the next `size` bytes to `lines`."""
    while size > 0 and (line := stream.readline(LONGEST_LINE + 1)):
        if len(line) > LONGEST_LINE:
            raise DataError(
                f"There are more than {LONGEST_LINE:,} bytes in line {first() + len(lines)} of "
                f"{shard}. Write one JSON object in each line, and split longer documents."
            )
        lines.append(line.removeprefix(codecs.BOM_UTF8))
        size -= len(line)


def _filled(lines: list[bytes]) -> list[int]:
    return [index for index, line in enumerate(lines) if line and not line.isspace()]


def _lines_from(first: int, lines: list[bytes]) -> Locate:
    filled = cache(partial(_filled, lines))
    return lambda row: RowInFile(first - 1 + filled()[row], is_line=True)


def _decoded(shard: Shard, lines: list[bytes], first: Callable[[], int], wanted: _Wanted) -> Any:
    filled = _filled(lines)
    if filled and all(lines[index].startswith(b"{") for index in filled):
        with suppress(pa.ArrowException):
            table = _by_arrow(b"".join(lines), wanted)
            if len(table) == len(filled) and not any(map(_may_be_rounded, table.columns)):
                return table
    rows = []
    for index in filled:
        try:
            rows.append(_as_object(json.loads(lines[index].decode())))
        except (ValueError, RecursionError) as error:
            cause = str(error)
            if isinstance(error, json.JSONDecodeError):  # Its own text would name line 1.
                cause = f"{error.msg}: character {error.pos}"
                if error.doc[: error.pos].endswith("\r") and error.msg == "Extra data":
                    cause = "its lines end in a carriage return alone, and need a line feed"
            raise DataError(
                f"There is no valid JSON object in line {first() + index} of {shard} ({cause}). "
                "Each line must hold one whole object. Fix or remove the line."
            ) from None
    return _table(rows, wanted)


def _by_arrow(content: bytes, wanted: _Wanted) -> Any:
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(content) + 1)
    table = pyarrow.json.read_json(pa.BufferReader(content), options)
    table.validate(full=True)
    table = project(table, wanted)
    schema = pa.schema(_with_text(pa.struct(table.schema)))
    if schema == table.schema:
        return table
    exactly = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore")
    return pyarrow.json.read_json(pa.BufferReader(content), options, exactly)


def _with_text(kind: Any) -> Any:
    """Return the type with text in the place of each timestamp, which pyarrow has guessed."""
    if pa.types.is_struct(kind):
        return pa.struct(field.with_type(_with_text(field.type)) for field in kind)
    if pa.types.is_list(kind):
        return pa.list_(_with_text(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _may_be_rounded(array: Any) -> bool:
    """Tell whether a float is so large that it may have been an integer with more digits."""
    if pa.types.is_struct(array.type):
        return any(map(_may_be_rounded, array.flatten()))
    if pa.types.is_list(array.type):
        return _may_be_rounded(pc.list_flatten(array))
    is_float = pa.types.is_floating(array.type)
    return bool(is_float and (pc.max(pc.abs(array)).as_py() or 0) >= _EXACT_INTEGERS)


def _as_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"it has {json.dumps(value):.40}")
    return value


def _table(rows: list[dict[str, Any]], wanted: _Wanted) -> Any:
    fields = _fields(rows, "", wanted or ())
    return pa.table(fields) if fields else without_columns(len(rows))


def _fields(rows: list[Any], prefix: str, wanted: Sequence[str]) -> dict[str, Any]:
    keys = dict.fromkeys(key for row in rows for key in row)
    return {key: _array([row.get(key) for row in rows], prefix + key, wanted) for key in keys}


def _array(values: list[Any], name: str, wanted: Sequence[str]) -> Any:
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {dict} or (dict in kinds and any(w.startswith(f"{name}.") for w in wanted)):
        objects = [value if isinstance(value, dict) else {} for value in values]
        if fields := _fields(objects, f"{name}.", wanted):
            mask = pa.array([not isinstance(value, dict) for value in values])
            return pa.StructArray.from_arrays(fields.values(), list(fields), mask=mask)
    return exact_array(values)


def _is_array(head: bytes) -> bool:
    return head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


def _array_chunks(shard: Shard, stream: IO[bytes], wanted: _Wanted) -> Iterator[Chunk]:
    fix = "Write it as JSON Lines, with one object in each line."
    content = stream.read(LONGEST_LINE + 1)
    if (size := len(content)) > LONGEST_LINE:
        raise DataError(f"The shard {shard} is one array of over {LONGEST_LINE:,} bytes. {fix}")
    try:
        rows = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError(f"The shard {shard} is no valid JSON array ({error}). {fix}") from None
    del content
    for number, row in enumerate(rows):
        if not isinstance(row, dict):
            raise DataError(
                f"There is {row!r:.40} in row {number} of {shard}, and no object. {fix}"
            )
    step = len(rows) * BLOCK_BYTES // size + 1
    for start in range(0, len(rows), step):
        yield Chunk.of_rows(partial(_table, rows[start : start + step], wanted), start)
