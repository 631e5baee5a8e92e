"""The few rows on which a model is tried."""

from collections.abc import Iterable
from itertools import count

import numpy as np
from torch import nn

from feedline.encoding.schema import Schema
from feedline.table import Table

_FEWEST_ROWS = 7
_CANDIDATES = 4096
_CLASSES_SHOWN = 3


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
    least = max(_FEWEST_ROWS, _CLASSES_SHOWN * len(schema.labels))
    primes = (n for n in count(least) if all(n % factor for factor in range(2, n)))
    return next(prime for prime in primes if all(size % prime for size in sizes))


def sample(table: Table, schema: Schema, rows: int) -> Table:
    """Random rows, which may repeat, with a few different values of each label if there is room.

    A loss may count on those, since a real batch is far larger.
    """
    random = np.random.default_rng(0)
    candidates = random.choice(len(table), min(len(table), _CANDIDATES), replace=False)
    view = table.select(candidates)
    chosen: list[int] = []
    for label in schema.labels.values():
        present = ~np.asarray(view[label.missing])
        _, firsts = np.unique(np.asarray(view[label.name])[present], return_index=True)
        chosen.extend(candidates[present][np.sort(firsts)[:_CLASSES_SHOWN]])
    chosen.extend(np.resize(candidates[::-1], rows))
    return table.select(np.array(chosen[:rows]))
