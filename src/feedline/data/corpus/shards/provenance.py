"""Following a corpus's rows back through its packing and its steps, to the rows of its files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data.corpus.base import by_value
from feedline.data.corpus.packing import Packing, Stretches, documents_in, split
from feedline.data.corpus.read_plan import Measure, StoredRow
from feedline.data.corpus.shards.counting import Counts
from feedline.data.corpus.shards.pipeline import Pipeline
from feedline.data.corpus.steps.base import ORIGIN, BlockContext
from feedline.data.order.counted import Pieces
from feedline.data.order.permutation import Rows


@dataclass(frozen=True)
class ShardProvenance:
    """The rows of a `pipeline` under a `measure`. Where their counts are known, the `i`th block of
    the layout has the items from `bounds[i]` to `bounds[i + 1]`.
    """

    pipeline: Pipeline
    measure: Measure
    bounds: Rows | None

    def skipped(self) -> Mapping[int, int]:
        return self.pipeline.skipped()

    def of_rows(self, rows: Rows) -> list[list[StoredRow]]:
        layout, length = self.pipeline.layout, self.measure.length
        assert layout is not None
        assert self.bounds is not None
        starts, places = rows * length, np.arange(len(rows)) * length
        parts, stretches = split(Stretches(starts, starts + length, places), self.bounds)
        return self._traced(layout.named(parts), stretches, len(rows))

    def of_pieces(self, pieces: Pieces, count: int) -> list[list[StoredRow]]:
        for _ in Counts(self.pipeline, self.measure).verified(pieces):
            pass  # Files or steps that have changed must not lead to other rows.
        places = pieces.rows * self.measure.length + pieces.offsets
        return self._traced(pieces.blocks, Stretches(pieces.starts, pieces.stops, places), count)

    def _traced(self, blocks: Rows, pieces: Stretches, count: int) -> list[list[StoredRow]]:
        """List each row's stored rows once, in the order in which it has them."""
        pipeline, found = self.pipeline, dict[int, list[StoredRow]]()
        # In ascending order, since the decoder of a compressed file cannot go back.
        for block, own in by_value(blocks).items():
            unit, number = pipeline.units.stored_block(block)
            file = repr(pipeline.units.catalog.shard(unit))
            locate = pipeline.units.catalog.locator(unit, number)
            origins = self._origins(block, len(pipeline.steps))
            held = self._rows_in(block, pieces.starts[own], pieces.stops[own])
            for piece, rows in zip(own.tolist(), held, strict=True):
                stored = rows if origins is None else [o for row in rows for o in origins[row]]
                found[piece] = [StoredRow(file, locate(origin).row) for origin in stored]
        traced: list[dict[StoredRow, None]] = [{} for _ in range(count)]
        for piece in pieces.places.argsort(kind="stable").tolist():
            traced[pieces.places[piece] // self.measure.length] |= dict.fromkeys(found[piece])
        return list(map(list, traced))

    def _rows_in(self, block: int, starts: Rows, stops: Rows) -> list[list[int]]:
        """Return the rows of a block of the output that have each stretch of its items."""
        if (column := self.measure.column) is None:
            return [[start] for start in starts.tolist()]
        packing = Packing((column,), self.measure.length, 0 if self.measure.gap else None)
        bounds = packing.documents(self.pipeline.cache.get(block), str).bounds
        return [documents_in(bounds, *span).tolist() for span in zip(starts, stops, strict=True)]

    def _origins(self, block: int, level: int) -> list[list[int]] | None:
        """Return the stored rows of each row after `level` steps, or None if they are the same."""
        pipeline = self.pipeline
        if not pipeline.steps:
            return None
        table: Any = pipeline.table(block, level=level)
        if all(step.keeps_origins for step in pipeline.steps[:level]):
            return [[origin] for origin in table[ORIGIN].to_pylist()]
        step, earlier = pipeline.steps[level - 1], self._origins(block, level - 1)
        given: Any = pipeline.table(block, level=level - 1)
        assert earlier is not None
        if step.keeps_origins and len(table) == len(given):
            return earlier
        # The step runs again, on rows whose origins are their own numbers.
        numbered = given.drop_columns(ORIGIN).append_column(ORIGIN, pa.array(range(len(given))))
        context = BlockContext(block, lambda row: pipeline.units.where(block, earlier[row][0]))
        inputs, joined = step.inputs(numbered, context), dict[int, list[int]]()
        for rows in inputs:  # Many rows may share one long list.
            if id(rows) not in joined:
                joined[id(rows)] = list(dict.fromkeys(o for row in rows for o in earlier[row]))
        return [joined[id(rows)] for rows in inputs]
