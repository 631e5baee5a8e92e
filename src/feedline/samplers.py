"""Composable samplers for torch's own DataLoader. `feedline.Loader` needs none of them.

Chain them in this order: shuffle, repeat, skip, shard.

>>> rows = ReproducibleShuffleSampler(range(5), seed=0)
>>> mine = DistributedSampler(SkipSampler(RepeatSampler(rows), skip=2), num_workers=2, rank=1)
>>> list(islice(mine, 4))
[3, 0, 1, 3]

Each keeps the one that it wraps as `.sampler`, or as `.batch_sampler` in the batch forms. An
endless chain has the `len` of one pass, so `len(loader)` stays the number of steps in an epoch.
"""

from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from numbers import Integral
from typing import Any, TypeVar, cast

import numpy as np
from torch.utils.data import BatchSampler, Dataset, Sampler

from feedline.errors import ArgumentError

__all__ = [
    "DatasetWithIndex",
    "DistributedBatchSampler",
    "DistributedSampler",
    "RepeatBatchSampler",
    "RepeatSampler",
    "ReproducibleShuffleBatchSampler",
    "ReproducibleShuffleSampler",
    "SkipBatchSampler",
    "SkipSampler",
]

T = TypeVar("T")


class ReproducibleShuffleSampler(Sampler[T]):
    """A sampler that shuffles another anew on each pass, with one `numpy.random.RandomState(seed)`.

    Pass `n` is the same in every process, and is reached by making the `n` passes before it.
    `sampler` must have a length.
    """

    def __init__(self, sampler: Iterable[T], seed: int) -> None:
        self.sampler = _finite(sampler)
        self.seed = _whole("seed", seed, below=2**32)
        self._rng = np.random.RandomState(self.seed)

    def __iter__(self) -> Iterator[T]:
        return _shuffled(self.sampler, self._rng)

    def __len__(self) -> int:
        return _length(self.sampler)


class ReproducibleShuffleBatchSampler(Sampler[list[T]]):
    """A `ReproducibleShuffleSampler` for the order of batches. Each batch keeps its rows."""

    def __init__(self, batch_sampler: Iterable[list[T]], seed: int) -> None:
        self.batch_sampler = _finite(batch_sampler)
        self.seed = _whole("seed", seed, below=2**32)
        self._rng = np.random.RandomState(self.seed)

    def __iter__(self) -> Iterator[list[T]]:
        return _shuffled(self.batch_sampler, self._rng)

    def __len__(self) -> int:
        return _length(self.batch_sampler)


class RepeatSampler(Sampler[T]):
    """A sampler that repeats another without end. A pass that yields nothing raises."""

    def __init__(self, sampler: Iterable[T]) -> None:
        self.sampler = sampler

    def __iter__(self) -> Iterator[T]:
        return _repeated(self.sampler)

    def __len__(self) -> int:
        return _length(self.sampler)


class RepeatBatchSampler(Sampler[list[T]]):
    """A `RepeatSampler` for batches. No batch spans two passes."""

    def __init__(self, batch_sampler: Iterable[list[T]]) -> None:
        self.batch_sampler = batch_sampler

    def __iter__(self) -> Iterator[list[T]]:
        return _repeated(self.batch_sampler)

    def __len__(self) -> int:
        return _length(self.batch_sampler)


class SkipSampler(Sampler[T]):
    """A sampler that skips `skip` items in every pass. To skip once, wrap a `RepeatSampler`."""

    def __init__(self, sampler: Iterable[T], skip: int) -> None:
        self.sampler = sampler
        self.skip = _whole("skip", skip)

    def __iter__(self) -> Iterator[T]:
        yield from islice(self.sampler, self.skip, None)

    def __len__(self) -> int:
        return _length_after(self.sampler, self.skip)


class SkipBatchSampler(Sampler[list[T]]):
    """A `SkipSampler` for batches, in which `skip` counts batches."""

    def __init__(self, batch_sampler: Iterable[list[T]], skip: int) -> None:
        self.batch_sampler = batch_sampler
        self.skip = _whole("skip", skip)

    def __iter__(self) -> Iterator[list[T]]:
        yield from islice(self.batch_sampler, self.skip, None)

    def __len__(self) -> int:
        return _length_after(self.batch_sampler, self.skip)


class DistributedSampler(Sampler[T]):
    """A sampler that gives item `i` to rank `i % num_workers`. `num_workers` counts the ranks.

    Nothing is padded or dropped, so over a finite sampler the ranks' lengths may differ by one.
    """

    def __init__(self, sampler: Iterable[T], num_workers: int, rank: int) -> None:
        self.sampler = sampler
        self.num_workers = _whole("num_workers", num_workers, least=1)
        self.rank = _whole("rank", rank, below=self.num_workers)

    def __iter__(self) -> Iterator[T]:
        yield from islice(self.sampler, self.rank, None, self.num_workers)

    def __len__(self) -> int:
        return len(range(self.rank, _length(self.sampler), self.num_workers))


class DistributedBatchSampler(Sampler[list[T]]):
    """A `DistributedSampler` that gives each rank whole batches."""

    def __init__(self, batch_sampler: Iterable[list[T]], num_workers: int, rank: int) -> None:
        self.batch_sampler = batch_sampler
        self.num_workers = _whole("num_workers", num_workers, least=1)
        self.rank = _whole("rank", rank, below=self.num_workers)

    def __iter__(self) -> Iterator[list[T]]:
        yield from islice(self.batch_sampler, self.rank, None, self.num_workers)

    def __len__(self) -> int:
        return len(range(self.rank, _length(self.batch_sampler), self.num_workers))


class DatasetWithIndex(Dataset[tuple[int, Any]]):
    """A dataset of `(index, dataset[index])`, so that each batch tells which rows it holds.

    >>> DatasetWithIndex("abc")[2]
    (2, 'c')
    """

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> tuple[int, Any]:
        return index, self.dataset[index]

    def __getitems__(self, indices: list[int]) -> list[tuple[int, Any]]:
        fetch = getattr(self.dataset, "__getitems__", None)
        samples = fetch(indices) if fetch else [self.dataset[index] for index in indices]
        return list(zip(indices, samples, strict=True))

    def __len__(self) -> int:
        return len(self.dataset)


def _whole(name: str, value: object, least: int = 0, below: int | None = None) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number and (below is None or number < below):
            return number
    span = f"of at least {least}" if below is None else f"from {least} to {below - 1}"
    raise ArgumentError(f"{name} is {value!r}, but must be a whole number {span}.")


def _length(sampler: object) -> int:
    return len(cast(Sized, sampler))


def _length_after(sampler: object, skip: int) -> int:
    return _length(sampler) if _is_endless(sampler) else max(_length(sampler) - skip, 0)


def _is_endless(sampler: object) -> bool:
    """Tell whether the chain holds a repeat, under only samplers that pass all of it on."""
    while isinstance(sampler, _PASS_ALL_ON):
        sampler = sampler.sampler if hasattr(sampler, "sampler") else sampler.batch_sampler
    return isinstance(sampler, RepeatSampler | RepeatBatchSampler)


def _finite(sampler: Iterable[T]) -> Iterable[T]:
    name = type(sampler).__name__
    if _is_endless(sampler):
        raise ArgumentError(f"Cannot shuffle an endless {name}. Shuffle first, then repeat.")
    try:
        _length(sampler)
    except TypeError:
        raise ArgumentError(
            f"Cannot shuffle a {name} without a length, since it may be endless. "
            "If it ends, give it a __len__ or pass list(sampler)."
        ) from None
    return sampler


def _shuffled(sampler: Iterable[T], rng: np.random.RandomState) -> Iterator[T]:
    # A generator draws nothing until its first item. A DataLoader with workers makes an iterator
    # that it never uses, which would otherwise make the order depend on `num_workers`.
    length = _length(sampler)
    items: list[Any] = list(islice(sampler, length + 1))
    if len(items) > length:
        raise ArgumentError(
            f"Cannot shuffle a {type(sampler).__name__} that yields more than its length of "
            f"{length}, since it may be endless. Shuffle first, then repeat."
        )
    rng.shuffle(items)
    yield from items


def _repeated(sampler: Iterable[T]) -> Iterator[T]:
    while True:
        empty = True
        for item in sampler:
            empty = False
            yield item
        if empty:
            raise ArgumentError(
                f"Cannot repeat a {type(sampler).__name__} whose pass yields nothing. Repeat "
                "before you skip or shard, and pass a sampler, not an iterator that gets used up."
            )


_PASS_ALL_ON = (
    BatchSampler,
    DistributedBatchSampler,
    DistributedSampler,
    SkipBatchSampler,
    SkipSampler,
)
