"""Batches from a Ray dataset or a worker's shard of one, in the form that a Table gives."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from feedline.loading.columnar import Gatherer
from feedline.loading.devices import Feed
from feedline.loading.iterables import Cutting
from feedline.loading.recipe import Recipe
from feedline.table import Table

# Ray's cost is per block that it hands over, so it is asked for many batches at once.
_ROWS_PER_BLOCK = 1 << 14


def read_ray(
    data: Any,
    cutting: Cutting,
    recipe: Recipe,
    gatherer: Callable[[Table], Gatherer],
    epoch: int,
    offset: int,
) -> Feed:
    size, place = cutting.batch_size, offset
    for frame in _frames(data, size, offset):
        table = Table.from_frame(frame)
        gather = None if recipe.collate_fn else gatherer(table)
        for start in range(0, len(table), size):
            count = min(size, len(table) - start)
            if (step := cutting.step(epoch, place, count)) is None:
                break
            rows = np.arange(len(step.rows), dtype=np.int64) + start + step.skipped
            place += count
            if gather is not None:
                yield step, recipe.finish(gather.read(rows), step)
                continue
            with recipe.seeded(step):
                batch = recipe.build(table.__getitems__(rows.tolist()), step)
            yield step, batch


def _frames(data: Any, batch_size: int, skip: int) -> Iterator[Any]:
    """Arrow tables of whole batches, and the rest in a last one, after `skip` rows."""
    import pyarrow as pa

    held = None
    for frame in data.iter_batches(batch_size=None, batch_format="pyarrow"):
        frame, skip = frame.slice(min(skip, len(frame))), max(0, skip - len(frame))
        if not len(frame):
            continue
        held = pa.concat_tables([held, frame], promote_options="permissive") if held else frame
        if ready := len(held) // batch_size * batch_size:
            yield held.slice(0, ready)
            held = held.slice(ready)
    if held:
        yield held
