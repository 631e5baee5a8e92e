"""Batches from a Ray dataset or a worker's shard of one, in the form that a Table gives."""

import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from feedline.data.loader.builder import BatchBuilder
from feedline.data.loader.columnar import Gatherer, gatherer
from feedline.data.loader.digests import rows_digest
from feedline.data.loader.failures import FailedBatch
from feedline.data.loader.layout import Order, RankLayout
from feedline.data.loader.options import Options
from feedline.data.loader.sources.base import Reader, Source, refuse_resident
from feedline.data.loader.sources.iterable import Parts, StreamBatcher, StreamOrder, StreamReader
from feedline.data.order.steps import Span, Step
from feedline.data.table import Table
from feedline.data.table.columns import Dense, Ragged
from feedline.data.table.sources import ray_batches
from feedline.data.table.table import storage

# Ray types each block by itself, so a small one says little about which columns are ragged.
# Blocks are joined until they reach one of these sizes.
_JOINED_ROWS, _JOINED_BYTES = 1024, 16 << 20


class RaySource(Source):
    @classmethod
    def accepts(cls, dataset: Any) -> bool:
        data = sys.modules.get("ray.data")
        return data is not None and isinstance(dataset, data.Dataset | data.DataIterator)

    def check(self, options: Options) -> None:
        refuse_resident(options, self.dataset)
        kind = type(self.dataset).__name__
        options.refuse(
            ["num_workers"],
            f"cannot read a Ray {kind}, which Ray's own workers prepare. Leave it out.",
        )

    def order(self, options: Options, state: Any) -> Order:
        is_shard = isinstance(self.dataset, sys.modules["ray.data"].DataIterator)
        return StreamOrder(self, options, "A Ray Data shard" if is_shard else None)

    def reader(self, options: Options, layout: RankLayout, device: torch.device) -> Reader:
        return StreamReader(self.dataset, options, layout, _read)


def _read(
    data: Any, batcher: StreamBatcher, builder: BatchBuilder, epoch: int, offset: int, _: None
) -> Iterator[Parts]:
    size, epochs = batcher.batch_size, _Epochs(epoch, offset)
    by_row = builder.collate_fn is not None or not builder.batched
    is_compared = batcher.share.world_size > 1
    for frame in _frames(epochs.groups(data, batcher.fills), size, offset):
        table = Table.from_frame(frame)
        gather = None if by_row else _block_gatherer(table, builder)
        for start in range(0, len(table), size):
            if not (steps := batcher.steps(epochs.advance(min(size, len(table) - start)))):
                break
            if is_compared:
                rows = table.__getitems__(range(min(size, len(table), 32)))
                steps[0].first_rows, is_compared = rows_digest(rows), False
            yield [(step, _batch(table, gather, builder, start, step)) for step in steps]


def _batch(
    table: Table, gather: Gatherer | None, builder: BatchBuilder, start: int, step: Step
) -> Any:
    rows = np.arange(len(step.rows), dtype=np.int64) + start + step.skipped
    try:
        if gather is not None:
            return builder.finish(gather.read(rows), step)
        with builder.seeded(step):
            return builder.build(table.__getitems__(rows.tolist()), step)
    except Exception as error:
        return FailedBatch(error)


def _block_gatherer(table: Table, builder: BatchBuilder) -> Gatherer:
    """Gather from a Ray block. A column that `pad_values` names is ragged, whatever its rows."""
    columns = dict(storage(table).columns)
    for name in builder.pad_values if isinstance(builder.pad_values, Mapping) else ():
        if isinstance(column := columns.get(name), Dense) and column.values.ndim > 1:
            columns[name] = Ragged.from_dense(column.values)
    return gatherer(columns, None, builder)


@dataclass
class _Epochs:
    """The start of the next batch, and the `sizes` of the epochs read to their end since then."""

    epoch: int
    place: int
    sizes: deque[int] = field(default_factory=deque)

    def groups(self, data: Any, endless: bool) -> Iterator[list[Any]]:
        while True:
            size = 0
            for blocks in _groups(data):
                size += sum(map(len, blocks))
                yield blocks
            if not (endless and size):
                return
            self.sizes.append(size)

    def advance(self, count: int) -> list[Span]:
        """Move past the next `count` rows, which have been read, and return their places."""
        spans = []
        while self.sizes and (left := self.sizes[0] - self.place) < count:
            if left > 0:
                spans.append(Span(self.epoch, self.place, self.sizes[0]))
                count -= left
            self.sizes.popleft()
            self.epoch, self.place = self.epoch + 1, max(0, -left)
        self.place += count
        return [*spans, Span(self.epoch, self.place - count, self.place)]


def _frames(groups: Iterator[list[Any]], batch_size: int, skip: int) -> Iterator[Any]:
    """Skip `skip` rows, then yield Arrow tables of whole batches, and the rest in a last one."""
    held, start = None, skip
    for blocks in groups:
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
    # Whole blocks, since Ray's cost is for each piece that it hands over.
    for block in filter(len, ray_batches(data, None)):
        blocks.append(block)
        rows, size = rows + len(block), size + block.nbytes
        if rows >= _JOINED_ROWS or size >= _JOINED_BYTES:
            yield blocks
            blocks, rows, size = [], 0, 0
    if blocks:
        yield blocks


def _joined(blocks: list[Any]) -> Any:
    """Concatenate blocks with Ray's developer API, which unlike Arrow reconciles tensor shapes."""
    from ray.data.block import BlockAccessor

    builder = BlockAccessor.for_block(blocks[0]).builder()
    for block in blocks:
        builder.add_block(block)
    return builder.build()
