"""This module encodes the numbers of a wide table as blocks, and not one column at a time."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from feedline.common.usercode import Code
from feedline.data.table.blocks import Block, BlockedColumns
from feedline.data.table.columns import Array, Dense
from feedline.tabular.encoding.cells.spelling import Mask
from feedline.tabular.encoding.column_types.number import NumberColumn, scaled
from feedline.tabular.encoding.encoders import Encoders
from feedline.tabular.encoding.schema import Input, Label
from feedline.tabular.encoding.staging.column import MANY_COLUMNS, side_by_side
from feedline.tabular.encoding.staging.stage import Stage

_UNBOUNDED = -np.inf, np.inf


def encoded_chunks(
    encoders: Encoders, code: Code, stage: Stage, unknown: Counter[str], meta: Sequence[str]
) -> Iterator[BlockedColumns]:
    """Yield the columns of `Encoders.chunks`, with the numbers in blocks if they are many."""
    saved = encoders.saved
    numbers = {name: each for name, each in saved.encoders.items() if type(each) is NumberColumn}
    if len(numbers) <= MANY_COLUMNS:
        for chunk in encoders.chunks(stage, unknown, meta):
            yield BlockedColumns(list(chunk), (), chunk)
        return
    described: tuple[Input | Label, ...] = (*saved.inputs.values(), *saved.labels.values())
    order = list(dict.fromkeys([*(n for c in described for n in (c.name, c.missing)), *meta]))
    names, marks = list(numbers), [saved.inputs[name].missing for name in numbers]
    rest = {name: each for name, each in saved.encoders.items() if name not in numbers}
    others = Encoders(replace(saved, encoders=rest), code).chunks(stage, unknown, meta)
    unknown.update(dict.fromkeys(saved.inputs, 0))  # Equal counts are told in the columns' order.
    encoded = _encode(numbers, stage, unknown)
    for chunk, (values, missing) in zip(others, encoded, strict=True):
        yield BlockedColumns(order, [Block(names, values), Block(marks, missing)], chunk)


def _encode(
    numbers: Mapping[str, NumberColumn], stage: Stage, unknown: Counter[str]
) -> Iterator[tuple[Array, Mask]]:
    """Yield each chunk's values and missing marks, both as `[columns, rows]`."""
    columns = [stage[name] for name in numbers]
    settings = np.array(
        [(*(n.low + n.high or _UNBOUNDED), n.mean, n.scale, n.fill) for n in numbers.values()]
    )
    for index, first in enumerate(columns[0]):
        shape = len(columns), len(first)
        values, missing = np.empty(shape, np.float32), np.empty(shape, bool)
        for part, piece in side_by_side(columns, index):
            low, high, *scaling = settings[part].T[..., None]
            values[part], missing[part] = scaled(piece, *scaling).values, np.isnan(piece)
            # The few columns with a value beyond their bounds are left to their own encoders.
            for row in np.flatnonzero(((piece < low) | (piece > high)).any(axis=1)):
                name = columns[part.start + row].name
                bounded = numbers[name].transform(piece[row])
                assert isinstance(bounded.values, Dense)
                values[part.start + row] = bounded.values.values
                unknown[name] += bounded.unknown
        yield values, missing
