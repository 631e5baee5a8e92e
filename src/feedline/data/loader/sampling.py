"""The order that a user's `sampler` or `batch_sampler` describes."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, count, islice
from operator import index
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from feedline import samplers
from feedline.common import stages
from feedline.common.generators import may_seed, saved_generators, seeded_generators
from feedline.data.loader.continuing import lasting_iterator
from feedline.data.loader.layout import EpochPlan, Order
from feedline.data.loader.options import Options
from feedline.data.loader.replay import marks_of
from feedline.data.order import derive_seed
from feedline.data.order.inputs import digest
from feedline.data.order.permutation import Rows
from feedline.data.order.plans import BatchPlan, RowPlan
from feedline.data.rows import length_of
from feedline.errors import DataError

# The generators are seeded anew for each pull, so these two are part of the order for ever.
_ROWS_PER_PULL = 1024
_BATCHES_PER_PULL = 16

_KNOWN = ("torch.", "numpy", "builtins", "feedline.")
_LISTED: tuple[type, ...] = (type(iter([])), type(iter(())), type(iter(range(0))))
_CHANGEABLE = (list, dict, np.ndarray)
_NON_TORCH_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_SHARDING = (DistributedSampler, samplers.DistributedSampler, samplers.DistributedBatchSampler)
_DRAWING = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
_SEEDED = (
    DistributedSampler,
    samplers.ReproducibleShuffleSampler,
    samplers.ReproducibleShuffleBatchSampler,
)


class SamplerOrder(Order):
    """A sampler's order, in which an epoch has the same indices on every rank and after a resume.

    With a `limit`, the indices must be rows below it. Without, they may be keys of any kind.
    """

    pure, from_sampler = False, True

    def __init__(self, options: Options, limit: int | None) -> None:
        batched = self._batched = self.needs_batch_size = options.batch_sampler is not None
        sampler = options.batch_sampler if batched else options.sampler
        self._sampler, self._seed, self._limit = sampler, options.seed, limit
        self._per_pull = _BATCHES_PER_PULL if batched else _ROWS_PER_PULL
        self._passes, self._peeking = 0, False
        links = self._links = list(_chain(sampler))
        # With sharded=True each rank has its own seeds and lists, and must still agree on the name.
        names = (_name(link) + ("" if options.sharded else _detail(link)) for link in links)
        super().__init__(
            f"{'batch_sampler' if batched else 'sampler'}({', '.join(names)})",
            options,
            "A DistributedSampler" if any(isinstance(link, _SHARDING) for link in links) else None,
        )
        self.read_once = any(isinstance(link, Iterator) for link in links)
        self.runs_user_code = not all(type(link).__module__.startswith(_KNOWN) for link in links)
        self.varies = self.runs_user_code and any(hasattr(link, "set_epoch") for link in links)
        sizes = (getattr(link, "batch_size", None) for link in links if batched)
        self.own_batch_size = next((size for size in sizes if type(size) is int), None)
        # A sampler that is not told the epoch may count its passes, or keep a generator going.
        self._stateful = not all(
            hasattr(link, "set_epoch")
            or type(link).__module__.startswith(("torch", "numpy", "builtins"))
            for link in links
        )
        self._unused = _snapshot(sampler) if self._stateful else None

    @property
    def is_split_by_epoch(self) -> bool:
        return any(isinstance(link, DistributedSampler) and link.shuffle for link in self._links)

    @contextmanager
    def peeking(self) -> Iterator[None]:
        self._peeking = True
        try:
            yield
        finally:
            self._peeking = False

    def plan(self, batch_size: int | None) -> EpochPlan:
        extent, options = length_of(self._sampler), self.options
        if self._batched:
            return BatchPlan(self._batches, extent, options.repeat)
        chunks = partial(self._chunks, batch_size or 1)
        return RowPlan(chunks, extent, batch_size or 1, options.drop_last, options.repeat)

    def measured(self, plan: EpochPlan, epoch: int | None = None) -> EpochPlan:
        extent = length_of(self._sampler) if epoch is None else self._extent_in(epoch)
        return plan if extent == plan.extent else replace(plan, extent=extent)

    def copied_options(self) -> Options:
        sampler = _snapshot(self._unused if self._stateful else self._sampler)
        if self._batched:
            return replace(self.options, batch_sampler=sampler)
        return replace(self.options, sampler=sampler)

    def lasting_iterator(self) -> Iterator[Any] | None:
        return lasting_iterator(next(x for x in self._links if type(x) is not BatchSampler))

    def told_the_epoch(self) -> list[Any]:
        return self._links

    def _extent_in(self, epoch: int) -> int | None:
        """Return the length that the sampler will have once it is told the `epoch`."""
        # A copy is told, since being told twice may change a sampler's order.
        sampler = _snapshot(self._sampler)
        with seeded_generators(derive_seed("sampler", self._seed, epoch, 0)):
            _set_epoch(sampler, epoch)
            return length_of(sampler)

    def _chunks(self, batch_size: int, epoch: int, offset: int) -> Iterator[Rows]:
        for pulled in self._checked(self._replayed(epoch, batch_size), epoch, offset):
            if offset < len(pulled):
                yield self._rows(pulled[offset:])
            offset = max(0, offset - len(pulled))

    def _batches(self, epoch: int, offset: int) -> Iterator[tuple[int, Rows]]:
        place = 0
        pulls = self._checked(self._replayed(epoch, 1), epoch, offset)
        for number, batch in enumerate(chain.from_iterable(pulls)):
            if not batch:
                raise DataError(f"Batch {number} of the batch_sampler has no rows. Leave it out.")
            if number >= offset:
                yield place, self._rows(batch)
            place += len(batch)

    def _checked(self, pulls: Iterator[list[Any]], epoch: int, offset: int) -> Iterator[list[Any]]:
        """Check a sampler that has a generator. Others may differ since they react to training."""
        held = (value for link in self._links for value in getattr(link, "__dict__", {}).values())
        if not self._peeking and any(isinstance(value, _NON_TORCH_GENERATORS) for value in held):
            first = next(pulls)
            rows = first[0] if self._batched and first else first
            self.replay.note(epoch, marks_of(rows), resumes=offset > 0, kind="sampler")
            yield first
        yield from pulls

    def _replayed(self, epoch: int, per_batch: int) -> Iterator[list[Any]]:
        sampler, passes = self._sampler, self._passes
        if not self._stateful:
            passes = epoch
        elif self._peeking or epoch < passes:
            sampler, passes = _snapshot(self._unused), 0
        else:
            self._passes = epoch + 1
        # A sampler may be endless whatever its length says, so it is not run until it stops.
        most = (length_of(self._sampler) or 0) // self._per_pull + 1
        for missed in range(passes, epoch):
            for _ in islice(self._pulls(sampler, missed, self._per_pull), most):
                pass
        pulls = self._pulls(sampler, epoch, per_batch if self.runs_user_code else self._per_pull)
        return stages.in_stage(stages.SAMPLER, pulls)

    def _pulls(self, sampler: Any, epoch: int, piece: int) -> Iterator[list[Any]]:
        """Yield an epoch's items, at most `piece` at a time if the sampler may react to training.

        The pieces of a pull continue one stream of random numbers, so their size changes no order.
        """
        links = list(_chain(sampler))
        generator = torch.Generator().manual_seed(derive_seed("sampler", self._seed, epoch))
        items = None
        for number in count():
            seed = derive_seed("sampler", self._seed, epoch, number)
            left, continue_draws = self._per_pull, None
            while left:
                with seeded_generators(seed), _drawing_from(generator, links, seed):
                    if continue_draws is not None and may_seed():
                        continue_draws()
                    if items is None:
                        _set_epoch(sampler, epoch)
                        items = iter(sampler)
                        piece = self._per_pull if isinstance(items, _LISTED) else piece
                        items = map(_listed, items) if self._batched else items
                    wanted = min(left, piece) if may_seed() else left
                    pulled, left = list(islice(items, wanted)), left - wanted
                    continue_draws = saved_generators() if left else None
                yield pulled
                if len(pulled) < wanted:
                    return

    def _rows(self, indices: list[Any]) -> Rows:
        try:
            rows = np.fromiter(map(index, indices), np.int64, len(indices))
        except (TypeError, OverflowError):
            if self._limit is None:
                return np.fromiter(indices, object, len(indices))
            raise DataError(
                f"The sampler yields {indices[:3]!r:.80}, but this dataset takes row numbers. "
                "If each is a batch, pass it as batch_sampler."
            ) from None
        if (limit := self._limit) is None:
            return rows
        if len(outside := rows[(rows < -limit) | (rows >= limit)]):
            raise DataError(f"The sampler yields row {outside[0]}, but the data has {limit} rows.")
        return rows % limit


def own_generator(sampler: Any) -> torch.Generator | None:
    found = (getattr(link, "generator", None) for link in _chain(sampler))
    return next((own for own in found if isinstance(own, torch.Generator)), None)


def _set_epoch(sampler: Any, epoch: int) -> None:
    for link in _chain(sampler):
        if hasattr(link, "set_epoch"):
            link.set_epoch(epoch)


def _listed(batch: Any) -> list[Any]:
    """Copy a batch, since a batch sampler may fill one list again and again."""
    try:
        return list(batch)
    except TypeError:
        raise DataError(
            f"The batch_sampler yields {batch!r:.80}, not a list of rows. Pass it as sampler=."
        ) from None


def _name(link: Any) -> str:
    if not isinstance(link, _SHARDING):
        return type(link).__name__
    world_size = link.num_replicas if isinstance(link, DistributedSampler) else link.num_workers
    return f"{type(link).__name__} for a world size of {world_size}"


def _detail(link: Any) -> str:
    """Describe what besides its class is known to decide a sampler's order."""
    if isinstance(link, _SEEDED):
        return f" with the seed {link.seed}" if getattr(link, "shuffle", True) else ""
    if isinstance(link, range):
        return f" from {link.start} to {link.stop} by {link.step}"
    if isinstance(link, list | tuple | np.ndarray | torch.Tensor):
        with suppress(TypeError, ValueError, OverflowError):  # Keys that are no row numbers.
            # Each batch's length goes before the rows, since the cuts are part of the order.
            parts = [list(map(len, link)), *link] if len(link) and np.ndim(link[0]) else [link]
            return f" {digest(np.concatenate([np.asarray(part, np.int64) for part in parts]))}"
    return ""


def _chain(sampler: Any) -> Iterator[Any]:
    """Yield the sampler and those that it wraps."""
    seen = set()
    while sampler is not None and id(sampler) not in seen:
        seen.add(id(sampler))
        yield sampler
        inner = getattr(sampler, "batch_sampler", None)
        sampler = getattr(sampler, "sampler", None) if inner is None else inner


@contextmanager
def _drawing_from(generator: torch.Generator, links: list[Any], seed: int) -> Iterator[None]:
    """Stand in for the generators of torch's samplers, which no saved position could restore."""
    swapped: list[tuple[Any, Any, torch.Generator]] = []
    for link in links:
        if isinstance(own := getattr(link, "generator", None), torch.Generator):
            swapped.append((link, own, generator))
        elif not may_seed() and isinstance(link, _DRAWING):
            swapped.append((link, own, _as_if_seeded(link, seed)))
    try:
        for link, _, stand_in in swapped:
            link.generator = stand_in
        yield
    finally:
        for link, own, _ in swapped:
            link.generator = own


def _as_if_seeded(sampler: Any, seed: int) -> torch.Generator:
    """Return a generator that gives the order which seeding torch's global one would."""
    generator = torch.Generator().manual_seed(seed)
    if isinstance(sampler, RandomSampler):  # It draws only a seed from the global generator.
        generator.manual_seed(int(torch.empty((), dtype=torch.int64).random_(generator=generator)))
    return generator


def _snapshot(sampler: Any) -> Any:
    """Copy a chain of samplers, and what a pass may change in it. Its data stays shared."""
    copies = {id(link): _shallow(link) for link in _chain(sampler)}
    for link in _chain(sampler):
        attributes = {} if copies[id(link)] is link else getattr(copies[id(link)], "__dict__", {})
        for name, value in attributes.items():
            if id(value) in copies:
                attributes[name] = copies[id(value)]
            elif isinstance(value, _NON_TORCH_GENERATORS):
                attributes[name] = copy.deepcopy(value)
            elif type(value) in _CHANGEABLE and getattr(value, "ndim", 1) == 1:
                attributes[name] = copy.copy(value)
    return copies[id(sampler)]


def _shallow(link: Any) -> Any:
    try:
        return copy.copy(link)
    except TypeError:  # A generator, for one.
        return link
