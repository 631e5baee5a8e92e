"""Batches from a Ray dataset or a worker's shard of one, in the form that a Table gives."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from feedline.loading.columnar import Gatherer
from feedline.loading.devices import Feed
from feedline.loading.iterables import Cutting
from feedline.loading.recipe import Recipe
from feedline.table import Table

# Ray types each block by itself, so a small one says little about which columns are ragged.
# Blocks are joined until they reach one of these sizes.
_JOINED_ROWS, _JOINED_BYTES = 1024, 16 << 20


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
    held, start = None, skip
    for blocks in _groups(data):
        held = _joined(blocks if held is None else [held, *blocks])
        if ready := max(0, len(held) - start) // batch_size * batch_size:
            yield held.slice(start, ready)
            start += ready
        # One spent row stays, so that a column that was ragged once is ragged from then on.
        spent = max(0, min(start, len(held)) - 1)
        held, start = held.slice(spent), start - spent
    if held is not None and start < len(held):
        yield held.slice(start)


def _groups(data: Any) -> Iterator[list[Any]]:
    blocks, rows, size = [], 0, 0
    for block in filter(len, _blocks(data)):
        blocks.append(block)
        rows, size = rows + len(block), size + block.nbytes
        if rows >= _JOINED_ROWS or size >= _JOINED_BYTES:
            yield blocks
            blocks, rows, size = [], 0, 0
    if blocks:
        yield blocks


def _blocks(data: Any) -> Iterator[Any]:
    """Whole blocks, since Ray's cost is for each piece that it hands over."""
    blocks = partial(data.iter_batches, batch_size=None, batch_format="pyarrow")
    if not hasattr(data, "context"):  # A shard, whose order its owner has set.
        yield from blocks()
        return
    # Ranks and resumed runs each execute the dataset, and must find its rows in the same order.
    options = data.context.execution_options
    before, options.preserve_order = options.preserve_order, True
    try:
        yield from blocks()
    finally:
        options.preserve_order = before


def _joined(blocks: list[Any]) -> Any:
    """Unlike Arrow's own concatenation, Ray's reconciles tensor columns of different shapes."""
    from ray.data.block import BlockAccessor

    builder = BlockAccessor.for_block(blocks[0]).builder()
    for block in blocks:
        builder.add_block(block)
    return builder.build()
