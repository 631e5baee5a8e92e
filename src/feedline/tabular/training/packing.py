"""Joins a wide table's number columns, so that a batch costs one gather and not thousands."""

from dataclasses import replace
from itertools import groupby
from weakref import WeakKeyDictionary

import numpy as np

from feedline.data.table import Table
from feedline.data.table.columns import Dense
from feedline.data.table.table import storage
from feedline.tabular.encoding.schema import Input, Schema

_FEWEST_COLUMNS = 256
_MOST_BYTES = 1 << 30
"""Each worker holds a copy of its own, so a larger table stays as it is."""

_packed: WeakKeyDictionary[Table, tuple[Table, Schema] | None] = WeakKeyDictionary()


def packed(table: Table, schema: Schema) -> tuple[Table, Schema] | None:
    """Return the table with each run of numbers as one vector, or None if that does not pay.

    The new schema gives the same input matrix.
    """
    if len(schema.inputs) < _FEWEST_COLUMNS:
        return None
    if table not in _packed:
        _packed[table] = _pack(table, schema) if table.nbytes <= _MOST_BYTES else None
    return _packed[table]


def _pack(table: Table, schema: Schema) -> tuple[Table, Schema] | None:
    stored, rows = storage(table)
    if rows is not None:
        return None
    columns, inputs = dict(stored), dict[str, Input]()
    for is_number, group in groupby(schema.inputs.values(), lambda c: c.form == "number"):
        run = list(group)
        if not is_number:
            inputs |= {column.name: column for column in run}
            continue
        names = [n for c in run for n in ([c.name, c.missing] if c.flagged else [c.name])]
        values = np.array([table[name] for name in names], np.float32).T
        for column in run:
            del columns[column.name], columns[column.missing]
        first = run[0]
        columns[first.name] = Dense(np.ascontiguousarray(values))
        inputs[first.name] = replace(
            first, form="vector", shape=(len(names),), flagged=False, integer=False
        )
    return Table(columns, copy=False), Schema(inputs, schema.labels)
