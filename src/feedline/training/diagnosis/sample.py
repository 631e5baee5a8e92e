"""The few rows on which a model is tried."""

from collections.abc import Iterable
from itertools import count

import numpy as np
from torch import nn

from feedline.encoding.schema import Schema
from feedline.table import Table


def unlike_any_size(model: nn.Module, schema: Schema) -> int:
    """A number of rows that cannot be taken for another dimension, nor be a factor of one."""
    shapes: Iterable[Iterable[int]] = [
        (schema.in_features, schema.out_features, len(schema.inputs)),
        *((*column.shape, column.size) for column in schema.inputs.values()),
        *((label.size,) for label in schema.labels.values()),
        *(
            tensor.shape
            for tensor in (*model.parameters(), *model.buffers())
            if not nn.parameter.is_lazy(tensor)
        ),
    ]
    sizes = {size for shape in shapes for size in shape if size}
    primes = (n for n in count(7) if all(n % factor for factor in range(2, n)))
    return next(prime for prime in primes if all(size % prime for size in sizes))


def sample(table: Table, schema: Schema, rows: int, seed: int = 0) -> Table:
    """Random rows, among which each label has a value in two if there is room. Rows may repeat."""
    random = np.random.default_rng(seed)
    chosen: list[int] = []
    for label in schema.labels.values():
        if not label.complete:
            present = np.flatnonzero(~np.asarray(table[label.missing]))
            chosen.extend(random.choice(present, min(2, len(present)), replace=False))
    chosen.extend(random.choice(len(table), rows, replace=len(table) < rows))
    return table.select(np.array(chosen[:rows]))
