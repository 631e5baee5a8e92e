"""A loader's arguments, and the checks that need no look at the data."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any

import torch

from feedline.common.usercode import signature_of
from feedline.data.loader.builder import BatchBuilder, Collate, Dtypes, Transform
from feedline.data.loader.ranks import detect_ranks
from feedline.data.loader.workers import Workers
from feedline.data.order import Blocks, Bucketed, Grouped, Weighted
from feedline.data.order.inputs import whole
from feedline.errors import ArgumentError

OrderArgument = Weighted | Grouped | Bucketed | Blocks

_NUMBERS = {"batch_size": 1, "global_batch_size": 1, "rank": 0, "world_size": 1}
_FLAGS = ("shuffle", "drop_last", "repeat", "even", "lengths", "seed_rows", "resident")
_CONTRADICTIONS = {
    ("sampler", "shuffle"): "a sampler sets the order itself",
    ("sampler", "order"): "a sampler sets the order itself",
    **{
        ("batch_sampler", other): "a batch sampler forms and orders the batches itself"
        for other in ("batch_size", "global_batch_size", "shuffle", "drop_last", "sampler", "order")
    },
    ("group", "rank"): "a group knows its ranks",
    ("group", "world_size"): "a group knows its ranks",
    ("collate_fn", "pad_values"): "a collate_fn gets the rows unpadded",
    ("resident", "collate_fn"): "a resident table gives whole batches, never rows",
    ("resident", "num_workers"): "workers cannot read the device's memory",
}


@dataclass(frozen=True)
class Options:
    """The checked arguments of a `Loader`. `device` is None if the launcher chooses it.

    The fields with defaults are missing from the pickles of earlier releases.
    """

    batch_size: int | None
    global_batch_size: int | None
    shuffle: bool
    seed: int
    drop_last: bool
    order: OrderArgument | None
    repeat: bool
    even: bool
    transform: Transform | None
    dtypes: Dtypes
    pad_values: Any
    lengths: bool
    device: torch.device | None
    resident: bool
    rank: int | None
    world_size: int | None
    group: Any
    sharded: bool | None
    seed_rows: bool
    sampler: Any
    batch_sampler: Any
    collate_fn: Collate | None
    pin_memory: bool
    workers: Workers
    count: Callable[[Any], Any] | None = None
    batched: bool = True
    seed_is_drawn: bool = False
    """Whether the user gave no number, so that a loaded state replaces the seed."""
    seed_is_shared: bool = True
    """Whether all ranks are known to have this seed."""
    seed_is_default: bool = False
    """Whether the user gave neither `seed` nor `generator`, so that 0 may take the draw's place."""
    seed_follows: bool = False
    """Whether the seed came from torch's generator by default, and no pass has begun."""
    seeds_own_generators: bool = False
    """Whether the generators that the user's code owns are seeded, as no release did."""
    dataset_seeds: tuple[int, ...] = ()
    """The seeds that the user had given the dataset's generators when the loader was built."""

    def __post_init__(self) -> None:
        # NumPy's integers become Python's, since they end up in a state of JSON values.
        object.__setattr__(self, "seed", whole("seed", self.seed))
        for name, least in _NUMBERS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, whole(name, value, least))
        self._check_kinds()
        given = self.given()
        for (one, other), reason in _CONTRADICTIONS.items():
            if one in given and other in given:
                raise ArgumentError(
                    f"{self.show(one)} contradicts {self.show(other)}: {reason}. Leave one out."
                )
        if self.count is not None and not self.even:
            raise ArgumentError(
                "count= contradicts even=False: the counts are summed over all ranks, so each "
                "must take every step. Leave one out."
            )
        if self.rank is not None and self.world_size is not None:
            self.ranks()

    @property
    def fills(self) -> bool:
        """Whether an iterable dataset's last batch of an epoch is filled up from the next."""
        return self.repeat and not self.drop_last

    @property
    def own_sampler(self) -> Any:
        return self.batch_sampler if self.sampler is None else self.sampler

    @property
    def micro_batch_size(self) -> int | None:
        return None if self.global_batch_size is None else self.batch_size

    def builder(self, key: int) -> BatchBuilder:
        """Return the options that shape a batch. The others may not pickle for a worker."""
        return BatchBuilder(key, **{name: getattr(self, name) for name in _OF_BUILDER})

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Raise if one of the named arguments was given. The `reason` follows it in the message."""
        for name in names:
            if name in self.given():
                raise ArgumentError(f"{self.show(name)} {reason}")

    def given(self) -> dict[str, Any]:
        """Return the arguments that are neither None nor False."""
        named = {name: v for name, v in vars(self).items() if v is not None and v is not False}
        return named | ({"num_workers": count} if (count := self.workers.num_workers) else {})

    def show(self, name: str) -> str:
        value = self.given()[name]
        return f"{name}={value if isinstance(value, int | float) else f'<{type(value).__name__}>'}"

    def ranks(self) -> tuple[int, int]:
        """Return the rank and the world size, as given or else as detected now."""
        rank, world_size = self.rank, self.world_size
        if rank is None and world_size == 1:
            return 0, 1
        if rank is None or world_size is None:
            found_rank, found_size = detect_ranks(self.group)
            if world_size not in (None, found_size):
                raise ArgumentError(
                    f"world_size={world_size} was given, but this job has {found_size} ranks, so "
                    "the rank is unknown. Pass rank= too, or the process group as group=."
                )
            rank, world_size = found_rank if rank is None else rank, found_size
        if rank >= world_size:
            raise ArgumentError(
                f"rank={rank} is out of range for world_size={world_size}. "
                f"Ranks count from 0 to {world_size - 1}."
            )
        return rank, world_size

    def _check_kinds(self) -> None:
        for name in _FLAGS:
            if (flag := getattr(self, name)) not in (True, False, None):
                raise ArgumentError(f"{name} must be True or False, not {flag!r:.80}.")
            object.__setattr__(self, name, bool(flag))
        if self.sharded not in (True, False, None):
            raise ArgumentError(f"sharded must be True, False or None, not {self.sharded!r:.80}.")
        for name in ("transform", "collate_fn", "count"):
            if (function := getattr(self, name)) is not None and not callable(function):
                raise ArgumentError(f"{name} must be a function, not {function!r:.80}.")
        if self.transform is not None:
            _check_transform(self.transform)
        for name in ("sampler", "batch_sampler"):
            if (given := getattr(self, name)) is not None and not isinstance(given, Iterable):
                raise ArgumentError(f"{name} must be iterable, not {given!r:.80}.")
        if self.order is not None and not isinstance(self.order, OrderArgument):
            raise ArgumentError(
                f"order must be a Weighted, Grouped, Bucketed or Blocks, not {self.order!r:.80}. "
                "Pass a list of rows, or a sampler, as sampler=."
            )


def _check_transform(transform: Transform) -> None:
    try:
        signature = signature_of(transform, follow_wrapped=False)
    except ValueError:  # Some built-in functions have none.
        return
    try:
        signature.bind(None, None)
    except TypeError:
        raise ArgumentError(
            f"transform takes {signature}, but is called as transform(batch, rng). "
            "Give it both parameters, even if it draws nothing."
        ) from None


_OF_BUILDER = {each.name for each in fields(BatchBuilder)} & {each.name for each in fields(Options)}
