"""Reading a map-style dataset's rows, with each row's seed passed down through its wrappers."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from feedline.common.own_generators import OwnGenerators


@dataclass(frozen=True)
class RowSeeds:
    """A seed for each row of a batch. `position` is the batch's epoch and its place in that.

    `apply` seeds the global generators, and `own` those of the dataset that computes the row.
    """

    values: Sequence[int]
    position: tuple[int, int]
    apply: Callable[[int], None]
    own: OwnGenerators | None = None

    def read(self, dataset: Any, row: Any, seed: int) -> Any:
        """Read one row under its seed, as a batch of one."""
        if (own := self.own) is None or own.has_none(dataset):
            self.apply(seed)
            return read_rows(dataset, [row])

        def seeded() -> Any:
            self.apply(seed)
            own.seed(dataset, seed)
            return read_rows(dataset, [row])

        return own.run(dataset, seeded)


class SeededDataset(ABC):
    """A dataset that is told its rows' seeds, and seeds the generators itself where it must."""

    @abstractmethod
    def read_seeded(self, rows: Sequence[Any], seeds: RowSeeds) -> list[Any]: ...


def wants_seeds(dataset: Any) -> bool:
    """Tell whether the dataset is a `SeededDataset`, or passes its rows on from one."""
    if isinstance(dataset, Subset) and reads_like(dataset, Subset):
        return wants_seeds(dataset.dataset)
    if isinstance(dataset, ConcatDataset) and reads_like(dataset, ConcatDataset):
        return any(map(wants_seeds, dataset.datasets))
    return isinstance(dataset, SeededDataset)


def read_rows(dataset: Any, rows: Sequence[Any], seeds: RowSeeds | None = None) -> Any:
    """Read a batch's samples. Without `seeds`, nothing is seeded and no per-epoch row is stored."""
    if seeds is None:
        many = getattr(dataset, "__getitems__", None)
        return many(rows) if many else [dataset[row] for row in rows]
    # Only the generators of the part that has the row are seeded, however many parts there are.
    if wants_seeds(dataset) or (seeds.own and seeds.own.of(dataset)):
        if hasattr(type(dataset), "read_seeded"):
            return dataset.read_seeded(rows, seeds)
        if reads_like(dataset, Subset):
            return read_rows(dataset.dataset, [dataset.indices[row] for row in rows], seeds)
        if reads_like(dataset, ConcatDataset):
            return read_concatenated(dataset, rows, seeds)
    pairs = zip(rows, seeds.values, strict=True)
    return [sample for row, seed in pairs for sample in seeds.read(dataset, row, seed)]


def read_row(dataset: Any, row: Any, seeds: RowSeeds | None = None, seed: int = 0) -> Any:
    """Read one sample, and name its row in any error."""
    try:
        if seeds is None:
            [sample] = read_rows(dataset, [row])
        elif isinstance(dataset, (Subset, ConcatDataset, SeededDataset)):
            [sample] = read_rows(dataset, [row], replace(seeds, values=[seed]))
        else:
            [sample] = seeds.read(dataset, row, seed)
    except Exception as error:
        error.add_note(f"This happened in row {row!r} of the {type(dataset).__name__}.")
        raise
    return sample


def reads_batches(dataset: Any) -> bool:
    """Tell whether the dataset has code of its own that reads a whole batch in one call."""
    if reads_like(dataset, Subset):
        return reads_batches(dataset.dataset)
    return not hasattr(type(dataset), "read_seeded") and hasattr(dataset, "__getitems__")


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
