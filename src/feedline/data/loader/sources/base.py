"""What a kind of data gives the loader: an order, a reader, and its part of the saved state."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from feedline.data.corpus.base import identity_of
from feedline.data.loader import devices
from feedline.data.loader.builder import BatchBuilder
from feedline.data.loader.devices import BatchStream
from feedline.data.loader.layout import Order, RankLayout
from feedline.data.loader.options import Options
from feedline.data.loader.position import SourceState
from feedline.data.loader.seeds import in_earlier_run
from feedline.data.order import derive_seed
from feedline.data.order.steps import Position
from feedline.data.rows import length_of
from feedline.errors import ArgumentError


class Reader(ABC):
    """A reader makes one rank's batches. It is kept between passes, with any persistent workers."""

    runs_user_code = True
    """Whether it calls code that may draw from the global generators."""
    gathers = False
    """Whether it copies whole batches out of stored columns."""
    stays_on_cpu = False
    """Whether its batches are certain to be on the CPU."""

    def __init__(self, options: Options, layout: RankLayout) -> None:
        self.options, self.layout = options, layout
        self.builder = builder_for(options, layout.key)
        self.pins = bool(options.pin_memory) and devices.can_pin()
        self.worker_seed = derive_seed(layout.key, "workers", layout.share.rank)

    @abstractmethod
    def feed(self, start: Position, state: Any) -> BatchStream:
        """Return one pass's steps with their batches. `state` is the reader's own at `start`."""

    def peek(self, start: Position, skip: int) -> BatchStream:
        """Return only the batch after the first `skip`, without disturbing a running pass."""
        return islice(self.feed(start, None), skip, skip + 1)


class Source(ABC):
    """One dataset under a loader. `size` is its number of rows, or None if that is unknown."""

    always_batched = False
    """Whether it gives batches even for `batch_size=None`."""
    has_stored_rows = False
    """Whether its rows are read as they are stored, so that no code can make them vary."""
    unsupported: Sequence[str] = ("sampler", "batch_sampler", "order", "collate_fn", "num_workers")
    """The loader's arguments that it refuses, because its order or its reader would ignore them."""

    def __init__(self, dataset: Any, size: int | None = None) -> None:
        self.dataset, self.size = dataset, size
        self._length = None if size is None else length_of(dataset)

    @classmethod
    @abstractmethod
    def accepts(cls, dataset: Any) -> bool: ...

    @abstractmethod
    def order(self, options: Options, state: Any) -> Order:
        """Return the order that the options ask for. `state` is the order's own, if it has one."""

    @abstractmethod
    def reader(self, options: Options, layout: RankLayout, device: torch.device) -> Reader: ...

    def check(self, options: Options) -> None:
        """Refuse `unsupported`, and the options that need columns. A kind may override this."""
        kind = type(self.dataset).__name__
        options.refuse(self.unsupported, f"does not apply to a {kind}. Leave it out.")
        refuse_resident(options, self.dataset)
        if options.pad_values is not None:
            raise ArgumentError(
                f"pad_values={options.pad_values!r} is for ragged columns, which a {kind} does not "
                "have. Pad in a collate_fn, or make a Table with Table.from_dataset."
            )

    def unbatched(self) -> "Source":
        """Return the source to use when `batch_size=None` asks for single samples."""
        return self

    def is_resized(self) -> bool:
        """Tell whether the dataset's length has changed. `len(loader)` asks, so this is cheap."""
        return self._length is not None and length_of(self.dataset) != self._length

    def is_stale(self) -> bool:
        """Tell whether the dataset has changed in a way that this source would not see."""
        return False

    def set_epoch(self, epoch: int) -> bool:
        """Handle `loader.set_epoch`. Return True if a batch that was read ahead is now invalid."""
        return False

    def rewind(self) -> bool:
        """Put a dataset that keeps its own place back to its start. Return whether it is one."""
        return False

    def identity(self) -> str | int | None:
        """Return the value by which a saved state recognises the data."""
        return identity_of(self.dataset) or self.size

    def dump_state(self, layout: RankLayout, at: Position, own: SourceState) -> dict[str, Any]:
        """Return the entries that this source adds to the loader's state."""
        return layout.order.dump(at)

    def load_state(self, layout: RankLayout, at: Position, saved: Mapping[str, Any]) -> SourceState:
        """Read the entries of `dump_state` from `saved`, or raise a `StateMismatch`."""
        return SourceState(order=layout.order.load(saved, at))


def builder_for(options: Options, key: int) -> BatchBuilder:
    """Return the builder. All trials of a run pad and seed as its first did, so they compare."""
    builder = options.builder(key)
    if in_earlier_run():
        return replace(builder, pads_by_name=False, seeds_own_generators=False)
    return builder


def refuse_resident(options: Options, dataset: Any) -> None:
    if options.resident:
        raise ArgumentError(
            f"resident=True needs a Table or a dict of arrays, not a {type(dataset).__name__}. "
            "Make one with Table.from_dataset."
        )


def is_path_or_frame(value: Any) -> bool:
    """Tell whether the value can be indexed or iterated, but not as a dataset of its rows."""
    is_path = isinstance(value, str | bytes) or hasattr(value, "__fspath__")
    return is_path or hasattr(value, "__arrow_c_stream__")


def not_a_dataset(value: Any) -> ArgumentError:
    kind = type(value).__name__
    if isinstance(value, str) and "://" in value:  # It may hold a credential.
        return ArgumentError("The dataset is a URL. Open it with feedline.Shards.")
    if hasattr(value, "__arrow_c_stream__"):
        return ArgumentError(f"The dataset is a {kind}. Pass Table.from_frame(frame) instead.")
    if is_path_or_frame(value):
        return ArgumentError(
            f"The dataset is the text or path {value!r:.80}. "
            "Open a saved table with Table.open or Parquet files with feedline.Shards, or read a "
            "file with feedline.encode."
        )
    return ArgumentError(
        f"A {kind} is no dataset. Pass a Table, a dict of arrays, a torch dataset or a Ray dataset."
    )
