"""The kinds of column, and gathering a batch of rows from each.

A column holds read-only views of its buffers. Gathering takes an int64 array of rows from 0 to
`len(column) - 1`, and returns new arrays that belong to the caller.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.data.order.permutation import Rows
from feedline.data.table import tagged_json

Array: TypeAlias = NDArray[Any]

# File names may hold lone surrogates, which plain UTF-8 refuses.
_SURROGATES = "surrogatepass"

NULL = bytes.fromhex("ff6e756c6cc1e85b07a94d3692f0b87c")
"""These bytes stand for None among text or bytes. They are no UTF-8, and too many for chance."""


@dataclass(frozen=True, eq=False)
class Dense:
    """A column whose rows have one shape, held as an array `[N, ...]`."""

    values: Array

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", read_only(self.values))

    def __reduce__(self) -> tuple[Any, ...]:
        return Dense, (self.values,)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def slice(self, start: int, stop: int) -> "Dense":
        """Return a view of the rows from `start` to `stop`."""
        return Dense(self.values[start:stop])

    def take(self, rows: Rows) -> "Dense":
        """Copy the rows into a new column."""
        return Dense(self.gather(rows))

    def row(self, row: int) -> Any:
        return self.values[row].copy()

    def gather(self, rows: Rows) -> Array:
        """Copy the rows into an array `[B, ...]`."""
        return self.values.take(rows, axis=0)


@dataclass(frozen=True, eq=False)
class Ragged:
    """A column whose rows differ in length: row `i` is `values[offsets[i]:offsets[i + 1]]`.

    `values` may have further dimensions, which all rows share. `offsets` need not start at 0.

    >>> column = Ragged(np.array([1, 2, 3, 4]), np.array([0, 1, 4]))
    >>> padded, lengths = column.padded(np.array([1, 0]))
    >>> padded.tolist(), lengths.tolist()
    ([[2, 3, 4], [1, 0, 0]], [3, 1])
    """

    values: Array
    offsets: Rows

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", read_only(self.values))
        object.__setattr__(self, "offsets", read_only(self.offsets))

    def __reduce__(self) -> tuple[Any, ...]:
        return Ragged, (self.values, self.offsets)

    @classmethod
    def from_dense(cls, values: Array) -> "Ragged":
        """Make a ragged column from an array `[N, length, ...]`."""
        count, length, *rest = values.shape
        offsets = np.arange(count + 1, dtype=np.int64) * length
        return cls(values.reshape(count * length, *rest), offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def flat(self) -> Array:
        """The values of all rows, end to end."""
        return self.values[self.offsets[0] : self.offsets[-1]]

    @property
    def nbytes(self) -> int:
        return self.flat.nbytes + self.offsets.nbytes

    def lengths(self, rows: Rows | None = None) -> Rows:
        """The length of each of `rows`, or of every row."""
        if rows is None:
            return np.diff(self.offsets)
        return self.offsets[1:].take(rows) - self.offsets.take(rows)

    def slice(self, start: int, stop: int) -> "Ragged":
        """Return a view of the rows from `start` to `stop`."""
        return Ragged(self.values, self.offsets[start : stop + 1])

    def take(self, rows: Rows) -> "Ragged":
        """Copy the rows into a new column."""
        return Ragged(*self._packed(rows))

    def row(self, row: int) -> Array:
        return self.values[self.offsets[row] : self.offsets[row + 1]].copy()

    def gather(self, rows: Rows) -> list[Array]:
        """Copy each row into an array of its own."""
        values, offsets = self._packed(rows)
        return [values[start:stop] for start, stop in pairwise(offsets.tolist())]

    def padded(self, rows: Rows, pad_value: Any = 0, dtype: Any = None) -> tuple[Array, Rows]:
        """Return the rows, padded on the right to `[B, longest, ...]`, and their lengths."""
        lengths = self.lengths(rows)
        if len(rows) and rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all():
            values = self.slice(rows[0], rows[-1] + 1).flat  # They are contiguous already.
        else:
            values = self._packed(rows)[0]
        longest = int(lengths.max(initial=0))
        shape = (len(rows), longest, *values.shape[1:])
        padded = np.full(shape, pad_value, values.dtype if dtype is None else dtype)
        narrow = np.min_scalar_type(longest)  # It is compared several times as fast as int64.
        padded[np.arange(longest, dtype=narrow) < lengths.astype(narrow)[:, None]] = values
        return padded, lengths

    def _packed(self, rows: Rows) -> tuple[Array, Rows]:
        lengths = self.lengths(rows)
        offsets = offsets_of(lengths)
        places = np.repeat(self.offsets.take(rows) - offsets[:-1], lengths)
        places += np.arange(len(places))
        return self.values.take(places, axis=0), offsets


@dataclass(frozen=True, eq=False)
class Text:
    """A column of strings, held as a ragged column of UTF-8 bytes.

    >>> Text.from_strings(["a", "", "çé"]).gather(np.array([2, 1]))
    ['çé', '']
    """

    utf8: Ragged

    @classmethod
    def from_strings(cls, strings: Iterable[str]) -> Self:
        return cls.from_bytes([string.encode("utf-8", _SURROGATES) for string in strings])

    @classmethod
    def from_bytes(cls, encoded: Sequence[bytes]) -> Self:
        values = np.frombuffer(b"".join(encoded), np.uint8)
        return cls(Ragged(values, offsets_of(list(map(len, encoded)))))

    def __len__(self) -> int:
        return len(self.utf8)

    @property
    def nbytes(self) -> int:
        return self.utf8.nbytes

    def slice(self, start: int, stop: int) -> Self:
        """Return a view of the rows from `start` to `stop`."""
        return type(self)(self.utf8.slice(start, stop))

    def take(self, rows: Rows) -> Self:
        """Copy the rows into a new column."""
        return type(self)(self.utf8.take(rows))

    def row(self, row: int) -> Any:
        return self._decode(self.utf8.row(row).data)

    def gather(self, rows: Rows) -> list[Any]:
        """Decode the rows into a list."""
        data, offsets = self.utf8.values.data, self.utf8.offsets
        spans = zip(offsets.take(rows).tolist(), offsets[1:].take(rows).tolist(), strict=True)
        return [self._decode(data[start:stop]) for start, stop in spans]

    @staticmethod
    def _decode(data: memoryview) -> Any:
        try:
            return str(data, "utf-8", _SURROGATES)
        except UnicodeDecodeError:
            if data != NULL:
                raise
            return None


class Bytes(Text):
    """A column of byte strings, such as encoded images. It is held as text is, and not decoded.

    >>> Bytes.from_bytes([b"\\xff", b""]).gather(np.array([1, 0]))
    [b'', b'\\xff']
    """

    @staticmethod
    def _decode(data: memoryview) -> bytes | None:
        return None if (value := bytes(data)) == NULL else value


class Values(Text):
    """A column of Python values, such as lists of dicts. Each is held as JSON text.

    >>> Values.from_values([[{"role": "user"}], None]).gather(np.array([1, 0]))
    [None, [{'role': 'user'}]]
    """

    @classmethod
    def from_values(cls, values: Iterable[Any]) -> Self:
        return cls.from_strings(map(tagged_json.encode, values))

    @staticmethod
    def _decode(data: memoryview) -> Any:
        return tagged_json.decode(str(data, "utf-8", _SURROGATES))


TEXT_KINDS: dict[str, type[Text]] = {"text": Text, "bytes": Bytes, "values": Values}
"""The columns that are held as bytes, by the name of their kind."""


@dataclass(frozen=True, eq=False)
class Sparse:
    """A column whose rows have one shape, and are stored as their differences from `default`.

    An entry has an `index` into the flat row, and the `value` there. Gathered rows are dense.

    >>> column = Sparse.of(np.array([0, 0, 1]), np.array([2]), np.array([7]), np.ones(3, int))
    >>> column.gather(np.array([1, 0])).tolist()
    [[1, 1, 7], [1, 1, 1]]
    """

    entries: Ragged
    default: Array

    @classmethod
    def of(cls, offsets: Rows, indices: Array, values: Array, default: Array) -> "Sparse":
        entries = np.empty(len(values), cls.entry_dtype(default))
        entries["index"], entries["value"] = indices, values
        return cls(Ragged(entries, offsets), default)

    @staticmethod
    def entry_dtype(default: Array) -> np.dtype:
        return np.dtype([("index", np.min_scalar_type(default.size)), ("value", default.dtype)])

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def nbytes(self) -> int:
        return self.entries.nbytes

    def slice(self, start: int, stop: int) -> "Sparse":
        """Return a view of the rows from `start` to `stop`."""
        return Sparse(self.entries.slice(start, stop), self.default)

    def take(self, rows: Rows) -> "Sparse":
        """Copy the rows into a new column."""
        return Sparse(self.entries.take(rows), self.default)

    def row(self, row: int) -> Any:
        return self.gather(np.array([row]))[0]

    def gather(self, rows: Rows) -> Array:
        """Copy the rows into an array `[B, ...]`."""
        taken = self.entries.take(rows)
        dense = np.repeat(self.default[None], len(rows), axis=0)
        starts = np.repeat(np.arange(len(rows)) * self.default.size, taken.lengths())
        dense.reshape(-1)[starts + taken.values["index"]] = taken.values["value"]
        return dense


Column: TypeAlias = Dense | Ragged | Text | Sparse


def offsets_of(lengths: Sequence[int] | Array) -> Rows:
    """The offsets of rows that are stored end to end."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = np.cumsum(lengths, dtype=np.int64)
    return offsets


def read_only(array: Array) -> Array:
    view = np.asarray(array).view()
    view.setflags(write=False)
    return view
