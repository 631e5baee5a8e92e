"""From an encoded table to the batches that a model gets."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from feedline.common.machine import release_free_memory
from feedline.data.loader import Loader, Rng
from feedline.data.loader.devices import keep_resident, upload
from feedline.data.loader.loader import seed_own_generators
from feedline.data.order import Blocks, Weighted, derive_seed
from feedline.data.table import Table
from feedline.data.table.columns import Ragged
from feedline.data.table.table import storage, without
from feedline.errors import ExperimentError
from feedline.sweeps.engines.distributed import DistributedContext
from feedline.tabular.encoding.schema import Schema
from feedline.tabular.training.augment import Augmentation, StoredBatch
from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.model import Wiring
from feedline.tabular.training.packing import packed

# Rows are gathered, augmented and made one-hot many batches at a time, up to about this many
# values: enough to spread the cost of each operation, few enough to stay in the CPU's cache.
_VALUES_AT_ONCE = 2**20
_ROWS_AT_ONCE = 8192
# An evaluation batch passes through the model whole, so it is smaller.
_VALUES_EVALUATED = 2**16
_ROWS_EVALUATED = 2048
# Each batch's small results stay in the heap, between the holes that its large inputs leave. glibc
# cannot reuse such a hole for the next batch, so a pass would come to hold the whole dense table.
_VALUES_PER_TRIM = 2**24

# Trials share these, and with them the copy that a loader keeps on a GPU.
_narrowed: WeakKeyDictionary[Table, dict[frozenset[str], Table]] = WeakKeyDictionary()


class Batch(NamedTuple):
    rows: int
    arguments: dict[str, Tensor]
    labels: dict[str, Tensor]
    present: dict[str, Tensor]
    """The masks of the rows that have each label."""
    weight: float = 1.0
    """The loader's `weight`, which is 0 for a rank's filler."""

    def head(self, rows: int) -> "Batch":
        parts = self.arguments, self.labels, self.present
        arguments, labels, present = (
            {name: tensor[:rows] for name, tensor in part.items()} for part in parts
        )
        return Batch(min(rows, self.rows), arguments, labels, present)


@dataclass(frozen=True)
class BatchPipeline:
    """Takes a table's rows through a loader and the augmentation to one model's arguments."""

    schema: Schema
    """The columns as they are stored, before any `crop`."""
    augmentation: Augmentation
    wiring: Wiring
    dist: DistributedContext

    def packing(self, table: Table) -> tuple["BatchPipeline", Table]:
        """Return a quicker pair for a wide table, unless something asks for columns by name."""
        if (
            self.wiring.by_name
            or self.augmentation.steps
            or not (found := packed(table, self.schema))
        ):
            return self, table
        table, schema = found
        return replace(self, schema=schema, wiring=replace(self.wiring, schema=schema)), table

    def loader(self, table: Table, rows: int, *, training: bool, **order: Any) -> Loader:
        def transform(batch: StoredBatch, rng: Rng) -> StoredBatch:
            batch = _padded(batch, self.schema)
            if training:
                return self.augmentation.train(batch, rng)
            return self.augmentation.evaluate(batch)

        if not self.augmentation.steps:
            table = _needed(table, self.wiring)
        columns = storage(table).columns
        loader = Loader(
            table,
            global_batch_size=rows,
            transform=transform,
            # By name, since an input may be called "labels".
            pad_values={name: 0 for name in columns if isinstance(columns[name], Ragged)},
            shuffle=training,
            device=self.dist.device,
            resident=_resident(table, self.dist),
            rank=self.dist.rank,
            world_size=self.dist.world_size,
            **order,
        )
        seed_own_generators(loader, False)  # An augmentation is given `rng` to draw from.
        return loader


class TrainingBatches:
    """Makes the batches of every epoch, which depend on the config but not the trial's number."""

    def __init__(
        self, pipeline: BatchPipeline, config: TrialConfig, table: Table, repeat: int = 0
    ) -> None:
        pipeline, table = pipeline.packing(table)
        schema, dist = pipeline.schema, pipeline.dist
        self._wiring, self._size = pipeline.wiring, config.batch_size * config.accumulate
        self._seconds = 0.0
        self.steps = config.steps_per_epoch(len(table), dist.world_size)
        if not self.steps:
            raise ExperimentError(
                f"Training needs two rows for each of its {dist.world_size} workers, and the "
                f"data has {len(table)} training rows. Use more rows or fewer resources.workers."
            )
        # The order and the draws do not depend on the loader's batch size, so slices of a large
        # batch are the small batches. Not so for a rank's share, for the user's own transform, or
        # for rows that are padded to their batch's longest.
        ragged = any(column.ragged for column in schema.inputs.values())
        sliced = dist.world_size == 1 and pipeline.augmentation.rowwise and not ragged
        at_once = min(_VALUES_AT_ONCE // schema.in_features, _ROWS_AT_ONCE)
        self._per_load = max(at_once // self._size, 1) if sliced else 1

        seed = derive_seed(config.seed, "repeat", repeat) if repeat else config.seed
        self._false_labels = _shuffled_labels(table, schema, seed) if config.shuffle_labels else {}
        rows, order = self._size * self._per_load, self._order(config, table, schema)
        self._loader = pipeline.loader(table, rows, training=True, seed=seed, order=order)

    def _order(self, config: TrialConfig, table: Table, schema: Schema) -> Weighted | Blocks | None:
        if not config.balance:
            return Blocks(config.blocks) if config.blocks else None
        if config.blocks:
            raise ExperimentError(
                "train.balance draws rows from the whole table, and train.blocks reads it block "
                "by block. Use one of the two.",
                key="train.balance",
            )
        label = next((label for label in schema.labels.values() if label.form == "category"), None)
        if label is None:
            raise ExperimentError(
                "train.balance needs a category label, and there is none.", key="train.balance"
            )
        columns: Any = self._false_labels or table
        classes = np.where(columns[label.missing], label.size, columns[label.name])
        return Weighted(1 / np.bincount(classes)[classes])

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        """Yield the batches of `epoch` from step `start` on."""
        first = start - start % self._per_load
        self._loader.seek(epoch * len(self._loader) + first // self._per_load)
        loads, schema = iter(self._loader), self._wiring.schema
        for step in range(first, self.steps, self._per_load):
            began = time.perf_counter()
            stored = next(loads)
            for name, values in self._false_labels.items():
                rows = self._loader.current.rows
                false = values[rows] if len(rows) else values[:1]
                stored[name] = upload(torch.as_tensor(false), self._loader.device)
            whole = _batch(stored, self._wiring, self._loader.current.weight)
            batches = _slices(whole, self._size, schema) if self._per_load > 1 else [whole]
            self._seconds += time.perf_counter() - began
            yield from batches[max(start - step, 0) : self.steps - step]

    def take_seconds(self) -> float:
        """Return the time spent making batches since the last call."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds


class EvaluationBatches:
    """Yields a table's rows in order, each on one rank. The table need not hold the labels."""

    def __init__(self, pipeline: BatchPipeline, config: TrialConfig, table: Table) -> None:
        pipeline, table = pipeline.packing(table)
        rows = evaluated_rows(pipeline.schema, config)
        self.loader = pipeline.loader(table, rows, training=False, seed=0)
        self._wiring, values = pipeline.wiring, rows * pipeline.schema.in_features
        self._trim_every = (
            -(-_VALUES_PER_TRIM // values) if pipeline.dist.device.type == "cpu" else 0
        )

    def __iter__(self) -> Iterator[Batch]:
        for number, stored in enumerate(self.loader, 1):
            if self._trim_every and not number % self._trim_every:
                release_free_memory()
            yield _batch(stored, self._wiring, self.loader.current.weight)


def sampled_matrix(pipeline: BatchPipeline, table: Table) -> Tensor:
    """Return the input matrix of some random rows, on the CPU and the same on every rank."""
    alone = replace(pipeline, dist=DistributedContext(torch.device("cpu")))
    rows = max(min(_ROWS_AT_ONCE, 8 * _VALUES_AT_ONCE // pipeline.schema.in_features), 256)
    stored = next(iter(alone.loader(table, rows, training=True, seed=0)))
    (matrix,) = pipeline.wiring.arguments(stored).values()
    return matrix


def _resident(table: Table, dist: DistributedContext) -> bool:
    """Keep the table on the GPU, if the tables of all folds leave most of it to the model."""
    if dist.device.type != "cuda":
        return False
    free, total = torch.cuda.mem_get_info(dist.device)
    # More jobs than GPUs share a card too, which only its free memory shows.
    return keep_resident(table, dist.device, min(total * dist.gpu_share / 8, free / 2))


def evaluated_rows(schema: Schema, config: TrialConfig) -> int:
    """Return the size of an evaluation batch."""
    return max(config.batch_size, min(_VALUES_EVALUATED // schema.in_features, _ROWS_EVALUATED))


def _needed(table: Table, wiring: Wiring) -> Table:
    """Leave out the missing-value masks that the model never sees: up to half the columns."""
    unused, known = wiring.unused_masks(), _narrowed.setdefault(table, {})
    if unused not in known:
        known[unused] = without(table, unused)
    return known[unused]


def _shuffled_labels(table: Table, schema: Schema, seed: int) -> dict[str, Any]:
    # RandomState, unlike Generator, keeps its stream from one NumPy version to the next.
    rows = np.random.RandomState(derive_seed(seed, "control") % 2**32).permutation(len(table))
    names = [name for label in schema.labels.values() for name in (label.name, label.missing)]
    return {name: np.asarray(table[name])[rows] for name in names}


def _padded(batch: dict[str, Tensor], schema: Schema) -> dict[str, Tensor]:
    """Scale bytes to floats, and pad sequences to their column's length, beside their own."""
    for name, column in schema.inputs.items():
        if column.form == "vector" and not column.integer and batch[name].dtype == torch.uint8:
            batch[name] = batch[name] / 255
        if column.has_lengths:
            rows, width = batch[name].shape[:2]
            lengths = batch.get(f"{name}_lengths")
            if lengths is None:
                lengths = torch.full((rows,), width, device=batch[name].device)
            batch[f"{name}_lengths"] = lengths.long()
            if (lacking := (1 if column.ragged else column.shape[0]) - width) > 0:
                inner = (0, 0) * (batch[name].ndim - 2)
                batch[name] = torch.nn.functional.pad(batch[name], (*inner, 0, lacking))
    return batch


def _batch(stored: Mapping[str, Tensor], wiring: Wiring, weight: float) -> Batch:
    arguments = wiring.arguments(stored)
    labels = [label for label in wiring.schema.labels.values() if label.name in stored]
    return Batch(
        len(arguments[wiring.names[0]]),
        arguments,
        {label.name: stored[label.name] for label in labels},
        {label.name: ~stored[label.missing] for label in labels},
        weight,
    )


def _slices(whole: Batch, size: int, schema: Schema) -> list[Batch]:
    def split(tensor: Tensor) -> Sequence[Tensor]:
        # Unlike the pieces of `split`, these may be written into by a model, as in `x += bias`.
        return torch.unsafe_split(tensor, size)

    def split_mask(name: str, mask: Tensor) -> Sequence[Tensor]:
        if not schema.labels[name].complete:
            return split(mask)
        # A view costs as much as gathering its rows, and these would all be alike.
        return [*[mask[:size]] * (len(rows) - 1), mask[: rows[-1]]]

    def by_batch(columns: dict[str, Sequence[Tensor]]) -> list[dict[str, Tensor]]:
        batches: list[dict[str, Tensor]] = [{} for _ in rows]
        for name, pieces in columns.items():
            for batch, piece in zip(batches, pieces, strict=True):
                batch[name] = piece
        return batches

    rows = [min(size, whole.rows - start) for start in range(0, whole.rows, size)]
    arguments = by_batch({name: split(tensor) for name, tensor in whole.arguments.items()})
    labels = by_batch({name: split(tensor) for name, tensor in whole.labels.items()})
    present = by_batch({name: split_mask(name, mask) for name, mask in whole.present.items()})
    return list(map(Batch, rows, arguments, labels, present))
