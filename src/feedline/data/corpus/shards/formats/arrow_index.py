"""The counts in the headers of an Arrow file's record batches.

pyarrow gives them only with the batches' values. The footer and the headers are FlatBuffers, whose
fields are numbered in Arrow's `File.fbs` and `Message.fbs`.
"""

import struct
from typing import NamedTuple

import numpy as np

from feedline.data.corpus.shards.formats.base import ShardFile, damaged, read_joined
from feedline.data.table.columns import Array

_TRAILER = struct.Struct("<i6s")
_BATCHES_IN_FOOTER, _BATCH_IN_MESSAGE, _ROWS_IN_BATCH, _NODES_IN_BATCH = 3, 2, 0, 1
_PLACE = np.dtype([("start", "<i8"), ("header", "<i4"), ("padding", "<i4"), ("body", "<i8")])
_CONTINUATION = b"\xff" * 4


class Counts(NamedTuple):
    """Each record batch's `rows`, and its `lengths` and `nulls` as `[batches, nodes]`.

    The nodes are the schema's fields, each followed by those within it.
    """

    rows: Array
    lengths: Array
    nulls: Array


def record_batches(file: ShardFile, nodes: int) -> Counts:
    """Read the counts of a file whose footer pyarrow has accepted."""
    stop = file.shard.size - _TRAILER.size
    [content] = file.read([(stop - _TRAILER.unpack(file.tail[-_TRAILER.size :])[0], stop)])
    places = _Fields(content, 0).vector(_BATCHES_IN_FOOTER, _PLACE)
    spans = [(start, start + header) for start, header, _, _ in places.tolist()]
    if not all(0 <= low < high <= stop for low, high in spans):
        raise damaged(file.shard, "a record batch lies outside the file")
    rows, counts = np.empty(len(spans), np.int64), np.empty((len(spans), nodes, 2), np.int64)
    for number, header in enumerate(read_joined(file, spans)):
        try:
            message = _Fields(header, 8 if header[:4] == _CONTINUATION else 4)
            batch = _Fields(header, message.place(_BATCH_IN_MESSAGE))
            rows[number] = batch.integer(_ROWS_IN_BATCH)
            counts[number] = batch.vector(_NODES_IN_BATCH, np.dtype("(2,)<i8")).reshape(nodes, 2)
        except (struct.error, ValueError):
            raise damaged(file.shard, f"record batch {number} has a garbled header") from None
    if (rows < 0).any() or (counts < 0).any():
        raise damaged(file.shard, "a record batch has a negative count")
    return Counts(rows, counts[..., 0], counts[..., 1])


class _Fields:
    """The fields of the FlatBuffers table to which the offset at `pointer` leads."""

    def __init__(self, content: bytes | memoryview, pointer: int) -> None:
        self._content = content
        self._start = pointer + self._number("<I", pointer)
        self._index = self._start - self._number("<i", self._start)

    def place(self, field: int) -> int:
        """Return where a field is stored, or 0 if it has its default."""
        entry = 4 + 2 * field
        is_listed = entry < self._number("<H", self._index)
        offset = self._number("<H", self._index + entry) if is_listed else 0
        return offset and self._start + offset

    def integer(self, field: int) -> int:
        return (place := self.place(field)) and self._number("<q", place)

    def vector(self, field: int, dtype: np.dtype) -> Array:
        if not (place := self.place(field)):
            return np.empty(0, dtype)
        start = place + self._number("<I", place)
        return np.frombuffer(self._content, dtype, self._number("<I", start), start + 4)

    def _number(self, form: str, place: int) -> int:
        return int(struct.unpack_from(form, self._content, place)[0])
