"""Running a step of a corpus on one block."""

import numpy as np
import pyarrow as pa

from feedline.data.corpus.steps.base import ORIGIN, BlockContext


def context(key=0):
    return BlockContext(key, lambda origin: f"row {origin} of a.jsonl")


def run(step, columns, block=None):
    """Return the step's output for a block whose stored rows are numbered from 100."""
    rows = pa.table(columns)
    return step.apply(rows.append_column(ORIGIN, [100 + np.arange(len(rows))]), block or context())


def values(table):
    return table.drop_columns(ORIGIN).to_pydict()


def origins(table):
    return table[ORIGIN].to_pylist()
