"""Datasets that can only be read from start to end. Offsets count the rows read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from feedline.loading.devices import Feed
from feedline.loading.parcels import Parcel
from feedline.loading.recipe import Recipe
from feedline.loading.seeding import borrowed_globals, seed_globals
from feedline.loading.workers import Workers, one_pass
from feedline.order import derive_seed
from feedline.order.plans import nothing_to_repeat
from feedline.order.steps import Position, Share, Step

Read = Callable[[int, int], Feed]
"""Gives the rest of an epoch from an offset, fillers included. `numbered` completes its steps."""


@dataclass(frozen=True)
class Cutting:
    """How a stream is cut into global batches, and which part of each is this rank's."""

    batch_size: int
    drop_last: bool
    share: Share

    def step(self, epoch: int, place: int, count: int) -> Step | None:
        """The step for the next `count` rows, or None if they are too few."""
        if count < (self.batch_size if self.drop_last else 1):
            return None
        rows = np.arange(place, place + count, dtype=np.int64)
        return self.share.narrow(Step(epoch, 0, rows, place, place + count))


def numbered(read: Read, start: Position, *, repeat: bool, even: bool) -> Feed:
    """One pass. It reads a batch ahead, to know the last one of an epoch when it comes."""
    epoch, offset, number, _ = start
    while True:
        feed = read(epoch, offset)
        if (ahead := next(feed, None)) is None and repeat and not offset:
            raise nothing_to_repeat()
        while ahead is not None:
            (step, batch), ahead = ahead, next(feed, None)
            step.step, step.last = number, ahead is None
            number += 1
            if even or step.weight:
                yield step, batch
        if not repeat:
            return
        epoch, offset = epoch + 1, 0


def read_samples(dataset: Any, cutting: Cutting, recipe: Recipe, epoch: int, offset: int) -> Feed:
    """Batch an iterable of samples. Every rank reads them all, under the same seeds."""
    size, samples, place = cutting.batch_size, None, 0
    while True:
        count = min(size, offset - place) if place < offset else size
        with borrowed_globals(derive_seed(recipe.key, "stream", epoch, place)):
            if samples is None:
                samples = _begin(dataset, recipe, epoch)
            pulled = list(islice(samples, count))
            step = cutting.step(epoch, place, len(pulled)) if place >= offset else None
            if step is not None:
                if cutting.share.world_size > 1:
                    seed_globals(recipe.batch_seed(step))
                batch = recipe.build(pulled[step.skipped :][: len(step.rows)], step)
        if step is not None:
            yield step, batch
        if len(pulled) < count:
            return
        place += count


def _begin(dataset: Any, recipe: Recipe, epoch: int) -> Iterator[Any]:
    if hasattr(dataset, "set_epoch"):
        dataset.set_epoch(epoch)
    samples, place, end = iter(dataset), 0, object()
    if not recipe.seed_rows:
        yield from samples
        return
    while True:
        seed_globals(derive_seed(recipe.key, "stream row", epoch, place))
        if (sample := next(samples, end)) is end:
            return
        yield sample
        place += 1


class StreamPool:
    """Workers that each batch their own copy of an iterable dataset, and take turns."""

    def __init__(
        self, workers: Workers, dataset: Any, cutting: Cutting, recipe: Recipe, seed: int, pin: bool
    ) -> None:
        self._job = _Job(dataset, cutting, recipe)
        self._loader = workers.loader(self._job, dataset, seed, pin)

    def __call__(self, epoch: int, offset: int) -> Feed:
        self._job.epoch[0] = epoch
        place = 0
        for step, batch in one_pass(self._loader):
            # Each worker has counted its own rows only.
            shift = place - step.place
            step.rows, step.place, step.end = step.rows + shift, place, step.end + shift
            place = step.end
            if step.place >= offset:
                yield step, batch


class _Job(IterableDataset[Any]):
    def __init__(self, dataset: Any, cutting: Cutting, recipe: Recipe) -> None:
        self._dataset, self._cutting, self._recipe = dataset, cutting, recipe
        # Shared memory, so that persistent workers see each new epoch.
        self.epoch = torch.tensor([0]).share_memory_()  # type: ignore[no-untyped-call]

    def __iter__(self) -> Iterator[Parcel]:
        recipe, info = self._recipe, get_worker_info()
        if info is not None and info.id:
            recipe = replace(recipe, key=derive_seed(recipe.key, "worker", info.id))
        return map(Parcel, read_samples(self._dataset, self._cutting, recipe, int(self.epoch), 0))
