"""Reading a map-style dataset's rows, with each row's seed passed down through its wrappers."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import ConcatDataset, Subset


@dataclass(frozen=True)
class RowSeeds:
    """A seed for each row of a batch. `position` is the batch's epoch and its place in that."""

    values: Sequence[int]
    position: tuple[int, int]
    apply: Callable[[int], None]


class SeededDataset(ABC):
    """A dataset that is told its rows' seeds, and seeds the generators itself where it must."""

    @abstractmethod
    def read_seeded(self, rows: Sequence[Any], seeds: RowSeeds) -> list[Any]: ...


def wants_seeds(dataset: Any) -> bool:
    """Tell whether the dataset is a `SeededDataset`, or passes its rows on from one."""
    if reads_like(dataset, Subset):
        return wants_seeds(dataset.dataset)
    if reads_like(dataset, ConcatDataset):
        return any(map(wants_seeds, dataset.datasets))
    return isinstance(dataset, SeededDataset)


def read_rows(dataset: Any, rows: Sequence[Any], seeds: RowSeeds | None = None) -> Any:
    """Read a batch's samples. Without `seeds`, nothing is seeded and no per-epoch row is stored."""
    if seeds is None:
        many = getattr(dataset, "__getitems__", None)
        return many(rows) if many else [dataset[row] for row in rows]
    if isinstance(dataset, SeededDataset):
        return dataset.read_seeded(rows, seeds)
    if not wants_seeds(dataset):
        samples: list[Any] = []
        for row, seed in zip(rows, seeds.values, strict=True):
            seeds.apply(seed)
            samples.extend(read_rows(dataset, [row]))
        return samples
    if isinstance(dataset, Subset):
        return read_rows(dataset.dataset, [dataset.indices[row] for row in rows], seeds)
    return read_concatenated(dataset, rows, seeds)


def read_concatenated(
    dataset: ConcatDataset[Any], rows: Sequence[Any], seeds: RowSeeds | None
) -> list[Any]:
    """Read the rows of each part in one call."""
    starts, size = [0, *dataset.cumulative_sizes], len(dataset)
    wanted: dict[int, dict[int, int]] = {}  # For each part, its row for each place in the batch.
    for place, row in enumerate(rows):
        if not -size <= row < size:
            raise IndexError(f"Row {row} is out of range for a ConcatDataset of {size} rows.")
        part = bisect_right(starts, row % size) - 1
        wanted.setdefault(part, {})[place] = row % size - starts[part]
    samples: dict[int, Any] = {}
    for part, own in wanted.items():
        own_seeds = seeds and replace(seeds, values=[seeds.values[place] for place in own])
        found = read_rows(dataset.datasets[part], list(own.values()), own_seeds)
        samples.update(zip(own, found, strict=True))
    return [samples[place] for place in range(len(rows))]


def length_of(dataset: Any) -> int | None:
    try:
        return len(dataset) if isinstance(dataset, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def reads_like(dataset: Any, kind: type) -> bool:
    """Tell whether `dataset` is a `kind` that overrides nothing about how its rows are read."""
    return isinstance(dataset, kind) and all(
        getattr(type(dataset), method, None) is getattr(kind, method, None)
        for method in ("__getitem__", "__getitems__", "__len__")
    )
