"""The fast path: gathering whole batches from columns, with no Python work for each row."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, islice, pairwise, repeat
from operator import methodcaller
from typing import Any

import numpy as np
import torch

from feedline.data.loader.builder import BatchBuilder
from feedline.data.loader.devices import BatchStream, Resident, upload
from feedline.data.loader.padding import padding
from feedline.data.order.permutation import Rows
from feedline.data.order.steps import Step
from feedline.data.table.columns import Array, Dense, Ragged, Sparse, Text
from feedline.errors import ArgumentError, suggest

# Narrow columns are gathered for this many rows at a time: one call then serves many batches, and
# the column stays in the cache meanwhile. Wide rows would only push each other out of it.
_GROUP_ROWS = 1 << 17
_GROUP_BYTES = 1 << 24
_NARROW_BYTES = 16
# Reading a column from front to back and then reordering in the cache beats reading it at random.
# That repays one sort for this many narrow columns, if the rows are many and far apart.
_SORT_FROM_COLUMNS = 8
_SORT_FROM_ROWS = 1 << 15


class BatchGroup:
    """The rows of several consecutive batches."""

    def __init__(self, batches: list[Rows], selection: Rows | None, sort: bool) -> None:
        self.sizes = list(map(len, batches))
        self.rows = batches[0] if len(batches) == 1 else np.concatenate(batches)
        self.batches = batches
        if selection is not None:
            self.rows = selection.take(self.rows)
            self.batches = list(self.split(self.rows))
        self._uploaded: Sequence[torch.Tensor] | None = None
        self._route = _route(self.rows) if sort else [self.rows]

    def take(self, values: Array) -> Array:
        for rows in self._route:
            # The rows are known to be in range, and "wrap" has the cheapest check.
            values = values.take(rows, 0, mode="wrap")
        return values

    def split(self, values: Array) -> Iterator[Array]:
        if self.sizes.count(self.sizes[0]) == len(self.sizes):
            return iter(values.reshape(len(self.sizes), self.sizes[0], *values.shape[1:]))
        return (values[start:stop] for start, stop in pairwise(accumulate(self.sizes, initial=0)))

    def on(self, device: torch.device) -> Sequence[torch.Tensor]:
        """Return each batch's rows on `device`, sent there in one transfer."""
        if self._uploaded is None or self._uploaded[0].device != device:
            self._uploaded = torch.split(upload(torch.from_numpy(self.rows), device), self.sizes)
        return self._uploaded


Field = Callable[[BatchGroup], Iterator[Any]]
"""A function that yields one entry of a batch, for each batch of a group."""


@dataclass(frozen=True)
class Gatherer:
    """A gatherer makes batches from fields: dicts if the fields have `names`, or else lists.

    Row `i` is row `selection[i]` of the columns, if there is a selection. `narrow` has the bytes
    in a row of each column that is gathered for a whole group at once.
    """

    fields: Sequence[Field]
    names: Sequence[str] | None
    selection: Rows | None
    narrow: Sequence[int]

    def read(self, rows: Rows) -> Any:
        return next(self.batches([rows]))

    def batch(self, step: Step) -> Any:
        return self.read(step.rows)

    def feed(self, steps: Iterator[Step]) -> BatchStream:
        return chain.from_iterable(self._groups(steps))

    def _groups(self, steps: Iterator[Step]) -> Iterator[BatchStream]:
        # The groups start small, so that the first batch does not wait for hundreds of others.
        count, most_rows = 1, min(_GROUP_ROWS, _GROUP_BYTES // max(1, sum(self.narrow)))
        while group := list(islice(steps, count)):
            yield zip(group, self.batches([step.rows for step in group]), strict=True)
            count = max(1, min(8 * count, 1024, most_rows // len(group[0].rows)))

    def batches(self, batches: list[Rows]) -> Iterator[Any]:
        group = BatchGroup(batches, self.selection, sort=len(self.narrow) >= _SORT_FROM_COLUMNS)
        entries = zip(*[field(group) for field in self.fields], strict=True)
        if self.names is None:
            return map(list, entries)
        return map(dict, map(zip, repeat(self.names), entries))


def gatherer(
    columns: Mapping[Any, Resident], selection: Rows | None, builder: BatchBuilder
) -> Gatherer:
    """Build a gatherer for the columns. If they are numbered from 0, its batches are lists."""
    numeric = [name for name, column in columns.items() if not isinstance(column, Text)]
    ragged = [name for name, column in columns.items() if isinstance(column, Ragged)]
    casts = _by_column("dtypes", builder.dtypes, numeric, "numeric")
    named = _by_column("pad_values", builder.pad_values, ragged, "ragged")
    pads = builder.pad_values if builder.pads_by_name else {**dict.fromkeys(ragged, 0), **named}
    fields: dict[Any, Field] = {}
    for name, column in columns.items():
        field: Field
        if isinstance(column, Dense):
            field = partial(_dense, column)
        elif isinstance(column, Text):
            field = partial(_text, column)
        elif isinstance(column, Sparse):
            field = partial(_sparse, column)
        elif isinstance(column, Ragged):
            pad = padding(name, column.values.dtype, pads, casts.get(name))
            field = partial(_padded, column, pad)
        else:
            field = partial(_tensor, column)
        fields[name] = partial(_cast, field, casts[name]) if name in casts else field
        if builder.lengths and isinstance(column, Ragged):
            if f"{name}_lengths" in columns:
                raise ArgumentError(
                    f"The lengths of the ragged column {name!r} would hide the column "
                    f"'{name}_lengths'. Rename that, or pass lengths=False."
                )
            fields[f"{name}_lengths"] = partial(_lengths, column)
    widths = [c.values[:1].nbytes for c in columns.values() if isinstance(c, Dense)]
    narrow = [width for width in widths if width <= _NARROW_BYTES]
    return Gatherer(list(fields.values()), None if 0 in fields else list(fields), selection, narrow)


def _route(rows: Rows) -> list[Rows]:
    """Return indices that, taken in turn, take `rows`. They sort roughly first, if that pays."""
    if len(rows) < _SORT_FROM_ROWS or (span := int(np.ptp(rows))) < 2 * _GROUP_ROWS:
        return [rows]
    # NumPy sorts 16-bit values by radix.
    coarse = ((rows - rows.min()) >> (span.bit_length() - 16)).astype(np.uint16)
    order = coarse.argsort(kind="stable")
    back = np.empty_like(order)
    back[order] = np.arange(len(order))
    return [rows.take(order), back]


def _dense(column: Dense, group: BatchGroup) -> Iterator[torch.Tensor]:
    values = column.values
    # Tensors made from separate NumPy slices share neither a storage nor a version counter.
    if values.nbytes <= _NARROW_BYTES * len(values):
        return map(torch.from_numpy, group.split(group.take(values)))
    return map(torch.from_numpy, map(values.take, group.batches, repeat(0)))


def _sparse(column: Sparse, group: BatchGroup) -> Iterator[torch.Tensor]:
    return map(torch.from_numpy, map(column.gather, group.batches))


def _tensor(column: torch.Tensor, group: BatchGroup) -> Iterator[torch.Tensor]:
    return map(column.index_select, repeat(0), group.on(column.device))


def _text(column: Text, group: BatchGroup) -> Iterator[list[str]]:
    return map(column.gather, group.batches)


def _lengths(column: Ragged, group: BatchGroup) -> Iterator[torch.Tensor]:
    return map(torch.from_numpy, group.split(column.lengths(group.rows)))


def _padded(column: Ragged, pad_value: Array, group: BatchGroup) -> Iterator[torch.Tensor]:
    for rows in group.batches:
        yield torch.from_numpy(column.padded(rows, pad_value, pad_value.dtype)[0])


def _cast(field: Field, dtype: torch.dtype, group: BatchGroup) -> Iterator[torch.Tensor]:
    return map(methodcaller("to", dtype), field(group))


def _by_column(argument: str, given: Any, known: list[Any], kind: str) -> Mapping[Any, Any]:
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys(known, given)
    for name in given:
        if name not in known:
            hint = suggest(name, known) or f"The data has no {kind} columns."
            raise ArgumentError(f"{argument} names {name!r}, which is no {kind} column. {hint}")
    return given
