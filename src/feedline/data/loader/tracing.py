"""Finding the stored rows that went into a global batch, for `Loader.trace`."""

from bisect import bisect_right
from typing import Any, cast

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from feedline.data.cache.dataset import Cached
from feedline.data.corpus.base import by_value
from feedline.data.corpus.mix import Mix
from feedline.data.corpus.pack import Pack
from feedline.data.corpus.read_plan import StoredRow
from feedline.data.loader.history import History
from feedline.data.order.permutation import Rows
from feedline.data.order.steps import LanedStep, Position, Step
from feedline.data.rows import reads_like
from feedline.data.table import Table
from feedline.data.table.table import place_in_file
from feedline.errors import ArgumentError

Traced = list[list[StoredRow]]


def trace(dataset: Any, history: History, known: Position, number: int) -> list[dict[str, Any]]:
    """Describe each row of a step's global batch, in the run that came to `known`."""
    order, step = history.layout.order, _step_at(history, known, number)
    names, (sources, rows) = order.locate(step.rows)[0], order.split(step.rows)
    plans, traced = order.uncounted_plans(), dict[int, list[StoredRow]]()
    for source, own in by_value(sources if names else np.zeros(len(rows), np.int64)).items():
        if (plan := plans.get(source)) is not None:
            epochs: Any = cast(LanedStep, step).epochs
            found = plan.provenance.of_pieces(plan.pieces(epochs[own], rows[own]), len(own))
        else:
            data = dataset.sources[names[own[0]]] if names and isinstance(dataset, Mix) else dataset
            found = _stored_rows(data, rows[own]) if order.indexed else _indices(rows[own])
        traced.update(zip(own.tolist(), found, strict=True))
    return [
        {"source": names and names[n], "rows": [stored._asdict() for stored in traced[n]]}
        for n in range(len(rows))
    ]


def _step_at(history: History, known: Position, number: int) -> Step:
    layout = history.layout_at(number)
    order, problem = layout.order, "the data has no batch there"
    if layout.shards > 1:
        problem = "each rank has rows of its own, which this one cannot see"
    elif order.read_once and order.from_sampler:
        problem = "the sampler is an iterator, which can be read only once"
    elif order.readers > 1:
        problem = "each worker reads a stream of its own"
    elif not order.pure and layout.plan.extent is None:
        problem = f"the {'sampler' if order.from_sampler else 'dataset'} has no length"
    else:
        start, plan = history.locate(number, known), layout.plan
        if order.varies and any(order.measured(plan, e) is not plan for e in {0, start.epoch}):
            problem = "the sampler's length changes with the epoch"
        else:
            with order.peeking():
                if (step := next(plan.walk(start), None)) is not None:
                    return step
    raise ArgumentError(
        f"Cannot trace step {number}, since {problem}. Log loader.current.rows in the loop instead."
    )


def _stored_rows(dataset: Any, rows: Rows) -> Traced:
    """Return each row's stored rows. Unless those lie deeper, they are the dataset's own."""
    deeper = _deeper(dataset, rows) if rows.dtype != object else [None] * len(rows)
    return [found or own for found, own in zip(deeper, _indices(rows), strict=True)]


def _deeper(dataset: Any, rows: Rows) -> list[Any]:
    """Return the rows of files or of a packed Table that each row was made from, or else None."""
    if isinstance(dataset, Cached):
        return _deeper(dataset.dataset, rows)
    if reads_like(dataset, Subset):
        inner = np.array([dataset.indices[row] for row in rows.tolist()])
        return _deeper(dataset.dataset, inner) if inner.dtype.kind in "iu" else [None] * len(rows)
    if reads_like(dataset, ConcatDataset):
        starts, found = [0, *dataset.cumulative_sizes], dict[int, Any]()
        rows = rows % len(dataset)
        parts = np.array([bisect_right(starts, row) - 1 for row in rows.tolist()])
        for part, own in by_value(parts).items():
            places = _deeper(dataset.datasets[part], rows[own] - starts[part])
            found.update(zip(own.tolist(), places, strict=True))
        return [found[n] for n in range(len(rows))]
    if isinstance(dataset, Table):
        in_file = (place_in_file(dataset, row) for row in rows.tolist())
        return [place and [StoredRow(*place)] for place in in_file]
    if hasattr(type(dataset), "read_plan") and (plan := dataset.read_plan(None)) is not None:
        return list(plan.provenance.of_rows(rows % len(dataset)))
    if isinstance(dataset, Pack):
        table, documents = dataset._table_rows(rows % len(dataset))
        return [[stored for [stored] in _stored_rows(table, own)] for own in documents]
    return [None] * len(rows)


def _indices(rows: Rows) -> Traced:
    return [[StoredRow(None, row)] for row in rows.tolist()]
