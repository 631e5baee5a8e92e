"""This module makes a model's arguments in the graph, as its `BatchPipeline` does for a batch."""

from collections.abc import Iterator

import numpy as np

from feedline.tabular.encoding.schema import Input, Schema
from feedline.tabular.export.columns import Encoded, FoldColumns
from feedline.tabular.export.graph import Value, concat, op, pick
from feedline.tabular.training.network import Network
from feedline.tabular.training.tabular import Tabular


def arguments_of(network: Network, fold: FoldColumns) -> list[Value]:
    """Return a value for each of the `names` of the network's wiring."""
    wiring, columns = network.wiring, _cropped(network, fold)
    if wiring.shaped:
        (column,) = wiring.schema.inputs.values()
        return [_expanded(columns[column.name].values, column)]
    if not wiring.by_name:
        return [_matrix(wiring.schema, columns, fold).fit(matrix_width(network), np.float32(0))]
    offered = {f"{name}_missing": column.missing for name, column in columns.items()}
    offered |= {f"{name}_lengths": c.lengths for name, c in columns.items() if c.lengths}
    offered |= {
        name: _expanded(columns[name].values, c) for name, c in wiring.schema.inputs.items()
    }
    return [offered[name] for name in wiring.names]


def matrix_width(network: Network) -> int:
    """The default model takes the widest fold's matrix, so one trace serves all of its folds."""
    model = network.model
    return model.in_features if isinstance(model, Tabular) else network.wiring.schema.in_features


def _cropped(network: Network, fold: FoldColumns) -> dict[str, Encoded]:
    """Of all augmentations only `crop` applies to predictions. It alone changes a shape."""
    shapes = {name: column.shape for name, column in network.schema.inputs.items()}
    columns = {name: fold[name] for name in shapes}
    for step in network.pipeline.augmentation.steps:
        name, shape = step.column.name, step.column.shape
        if shape != shapes[name]:
            columns[name], shapes[name] = _centre(columns[name], shapes[name], shape), shape
    return columns


def _centre(column: Encoded, whole: tuple[int, ...], part: tuple[int, ...]) -> Encoded:
    values, missing, lengths = column
    if lengths is None:
        for axis, (size, kept) in enumerate(zip(whole, part, strict=True), 1):
            values = values.slice((size - kept) // 2, (size + kept) // 2, axis)
        return Encoded(values, missing)
    starts = op("Max", lengths - part[0], 0) / 2
    letters = op("GatherElements", values, starts.unsqueeze() + np.arange(part[0]), axis=1)
    return Encoded(letters, missing, op("Min", lengths, part[0]))


def _expanded(values: Value, column: Input) -> Value:
    if column.form != "sequence":
        return values
    letters = len(column.alphabet)
    return pick(np.eye(letters + 1, letters, -1, dtype=np.float32), values)


def _matrix(schema: Schema, columns: dict[str, Encoded], fold: FoldColumns) -> Value:
    """Join the block of all numbers, its marks and the other columns, and then sort them."""
    parts, order, numbers = [], list[int](), len(fold.number_places)
    if numbers:
        parts += [fold.numbers.values, fold.numbers.missing.cast("float32")]
    end = 2 * numbers
    for name, column in schema.inputs.items():
        if (place := fold.number_places.get(name)) is not None:
            order += [place, numbers + place] if column.flagged else [place]
        else:
            parts += _flat(columns[name], column)
            order += range(end, end := end + column.width)
    return concat(parts).take(order)


def _flat(encoded: Encoded, column: Input) -> Iterator[Value]:
    values = encoded.values
    if column.form == "category":
        values = values.unsqueeze().equals(np.arange(column.size))
    elif column.ragged:
        values = values.cast("float32").fit(column.shape[0], np.float32(0))
    yield _expanded(values, column).cast("float32").reshape_rows(column.size)
    if column.flagged:
        yield encoded.missing.unsqueeze().cast("float32")
