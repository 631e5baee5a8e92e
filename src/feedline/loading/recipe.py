"""Turning a step's rows into a batch with the user's code, under seeded generators."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from feedline.loading.casting import Dtypes, cast
from feedline.loading.collating import collate
from feedline.loading.generators import seed_data_generators, seeded_generators
from feedline.loading.rng import Rng
from feedline.order import derive_seed
from feedline.order.steps import Step

Transform = Callable[[Any, Rng], Any]
Collate = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Recipe:
    """Everything but the rows that decides a batch, the same in this process and in a worker.

    `key` is the seed, mixed with the rank if the ranks have rows of their own.
    """

    key: int
    collate_fn: Collate | None
    dtypes: Dtypes
    transform: Transform | None
    seed_rows: bool

    def seeded(self, step: Step) -> AbstractContextManager[None]:
        return seeded_generators(self.batch_seed(step))

    def load(self, dataset: Any, step: Step) -> Any:
        """The batch of a map-style dataset."""
        rows = step.rows.tolist()
        many = getattr(dataset, "__getitems__", None)
        with self.seeded(step):
            if not self.seed_rows:
                return self.build(many(rows) if many else [dataset[row] for row in rows], step)
            samples: list[Any] = []
            seeds = step.row_keys(derive_seed(self.key, "rows")).tolist()
            for row, seed in zip(rows, seeds, strict=True):
                seed_data_generators(seed)
                samples.extend(many([row]) if many else [dataset[row]])
            seed_data_generators(self.batch_seed(step))
            return self.build(samples, step)

    def build(self, samples: list[Any], step: Step) -> Any:
        """Collate, cast and transform. The caller has seeded the generators."""
        batch = self.collate_fn(samples) if self.collate_fn else collate(samples, step.rows)
        batch = cast(batch, self.dtypes)
        return batch if self.transform is None else self.transform(batch, self._rng(step, None))

    def finish(self, batch: Any, step: Step, device: torch.device | None = None) -> Any:
        """Transform a batch that was gathered from columns."""
        if self.transform is None:
            return batch
        with self.seeded(step):
            return self.transform(batch, self._rng(step, device))

    def batch_seed(self, step: Step) -> int:
        return derive_seed(self.key, "batch", step.epoch, step.place + step.skipped)

    def _rng(self, step: Step, device: torch.device | None) -> Rng:
        return Rng(derive_seed(self.key, "rng"), step, device)
