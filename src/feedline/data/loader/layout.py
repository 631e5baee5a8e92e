"""A loader's order, and one rank's share of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import chain, islice
from typing import Any

import numpy as np

from feedline.data.corpus.read_plan import ReadPlan
from feedline.data.loader.digests import rows_digest
from feedline.data.loader.options import Options
from feedline.data.loader.read_ahead import ReadAhead
from feedline.data.loader.replay import ReplayCheck
from feedline.data.order import derive_seed
from feedline.data.order.permutation import Rows
from feedline.data.order.plans import BatchPlan, RowPlan
from feedline.data.order.steps import Position, RankShare, Step
from feedline.errors import ArgumentError

EpochPlan = RowPlan | BatchPlan


class NoLength(ArgumentError, TypeError):
    """The loader has no length. Frameworks recognise that by the TypeError."""


class Order(ABC):
    """The sequence of a source's rows in each epoch. `name` identifies it in a saved state.

    The defaults describe a pure function of the seed and the epoch, over numbered rows.
    """

    pure = True
    """Whether an epoch can be listed again without side effects."""
    indexed = True
    """Whether its rows are indices into the dataset. Otherwise they are places in the pass."""
    endless = False
    """Whether an epoch never ends."""
    read_once = False
    """Whether the next batch can be seen only by consuming it."""
    from_sampler = False
    """Whether the user's sampler gives it. All ranks then have the same dataset."""
    runs_user_code = False
    varies = False
    """Whether the length of an epoch may depend on its number."""
    needs_batch_size = False
    """Whether another batch size gives another sequence."""
    own_batch_size: int | None = None
    """The size of the batches, if the order forms them without being told a size."""
    readers = 1
    """The number of workers that take turns, each on its own copy of the dataset."""
    read_ahead: ReadAhead | None = None
    first_rows: str | None = None
    """The digest of the newest pass's first global batch, if the user's code decides its rows."""

    def __init__(self, name: str, options: Options, sharded_by: str | None = None) -> None:
        """`sharded_by` names what gives each rank rows of its own, whatever the options say."""
        if sharded_by and options.sharded is False:
            raise ArgumentError(
                f"{sharded_by} gives this rank's rows only, and sharded=False would split them "
                "again. Leave sharded= out."
            )
        self.name, self.options = name, options
        self.sharded = bool(sharded_by or options.sharded)
        self.replay = ReplayCheck()

    @abstractmethod
    def plan(self, batch_size: int | None) -> EpochPlan:
        """Cut the sequence into global batches."""

    def is_sharded(self, rank: int, world_size: int) -> bool:
        """Tell whether it has only the rows of this rank."""
        return self.sharded

    @property
    def is_split_by_epoch(self) -> bool:
        """Whether the epoch decides which rows are this rank's own."""
        return False

    def measured(self, plan: EpochPlan, epoch: int | None = None) -> EpochPlan:
        """Return `plan`, or a copy with the length that an epoch has now, or will in `epoch`."""
        return plan

    def peeking(self) -> AbstractContextManager[None]:
        """Return a context in which listing an epoch does not count as a pass."""
        return nullcontext()

    def copied_options(self) -> Options:
        """Return options for a second order, which has the same epochs and disturbs none here."""
        return self.options

    def lasting_iterator(self) -> Iterator[Any] | None:
        """Return the user's iterator, if each pass continues it where the last one stopped."""
        return None

    def told_the_epoch(self) -> list[Any]:
        """Return the user's samplers or dataset, whose `set_epoch` is called at each pass."""
        return []

    def check_seek(self, position: Position) -> None:  # noqa: B027
        """Raise if the order has no record of its rows at `position`."""

    def name_for(self, saved: str) -> str:
        """Return the name that this order takes when it loads a state with the order `saved`."""
        return self.name

    def dump(self, position: Position) -> dict[str, Any]:
        """Return the entries that this order adds to the loader's state."""
        return {}

    def load(self, saved: Mapping[str, Any], position: Position) -> Any:
        """Return the order's own state from the entries of `dump`, or raise a `StateMismatch`."""
        return None

    def as_saved(self, loaded: Any, saved: Mapping[str, Any], position: Position) -> Any:
        """Return the result of `load` without the changes that a resume in this order brings."""
        return loaded

    def epochs(self, position: Position, extent: int | None) -> dict[str | None, float]:
        """Return how often each source has been read at `position`, in epochs of this `extent`."""
        return {None: position.epoch + (position.offset / extent if extent else 0.0)}

    def uncounted_plans(self) -> dict[int, ReadPlan]:
        """Return the plans whose rows are places, by the number that `split` gives their source."""
        return {}

    def split(self, rows: Rows) -> tuple[Rows, Rows]:
        """Return the number of each row's source, and a copy of its row there."""
        return np.zeros_like(rows), rows.copy()

    def locate(self, rows: Rows) -> tuple[list[str] | None, Rows]:
        """Return `current.sources` and `current.rows` for a step's rows."""
        return None, rows.copy()


@dataclass(frozen=True)
class RankLayout:
    """An order on one rank of a job.

    `batch_size` counts the rows of a batch of the `plan`, of which this rank takes its `share`.
    `shards` is the number of ranks with a plan of their own. `key` seeds the user's code.
    """

    order: Order
    rank: int
    world_size: int
    shards: int
    batch_size: int | None
    plan: EpochPlan
    share: RankShare
    key: int

    @property
    def shard(self) -> int:
        return self.rank if self.shards > 1 else 0

    @property
    def has_own_dataset(self) -> bool:
        """Whether each rank was given another dataset."""
        return self.shards > 1 and not self.order.from_sampler

    @property
    def global_batch_size(self) -> int | None:
        size = self.order.own_batch_size or self.batch_size
        return size and size * self.shards

    def resized(self, size: int) -> "RankLayout":
        """Return the layout at another global batch size."""
        return self if size == self.global_batch_size else self._resized(size)

    @cached_property
    def _resized(self) -> Callable[[int], "RankLayout"]:
        """Each size has one layout, since a reader and what it has read ahead belong to that."""
        return cache(partial(lay_out, self.order, self.order.options, self.rank, self.world_size))

    def steps(self, start: Position) -> Iterator[Step]:
        steps = self.plan.walk(start)
        is_compared = self.order.from_sampler and self.share.world_size > 1
        return self.share.of(self._noting_first_rows(steps) if is_compared else steps)

    def _noting_first_rows(self, steps: Iterator[Step]) -> Iterator[Step]:
        self.order.first_rows = None
        for step in islice(steps, 1):
            self.order.first_rows = rows_digest(step.rows)
            yield step
        yield from steps

    def rows(self, epoch: int) -> Iterator[Any]:
        """List this rank's rows in an epoch, as a sampler would: before any is dropped."""
        if not self.order.indexed:
            raise NoLength("An iterable dataset has no sampler to list its rows.")
        if self.order.endless:
            raise NoLength("The data never ends, so it has no sampler to list its rows.")
        plan = replace(self.plan, repeat=False)
        plan = replace(plan, drop_last=False) if isinstance(plan, RowPlan) else plan
        steps = self.share.of(plan.walk(Position(epoch)))
        rows = chain.from_iterable(step.real_rows.tolist() for step in steps)
        with self.order.peeking():
            first = list(islice(rows, 1))
        return chain(first, rows)

    def count_rows(self, epoch: int) -> int:
        """Return the number of `rows(epoch)`."""
        if (extent := self.plan.extent) is None:
            raise NoLength("The sampler has no length: the dataset or sampler does not tell one.")
        if not isinstance(self.plan, RowPlan):
            return sum(1 for _ in self.rows(epoch))
        full, rest = divmod(extent, self.plan.batch_size)
        return full * self.share.count(self.plan.batch_size) + self.share.count(rest)


def lay_out(
    order: Order, options: Options, rank: int, world_size: int, size: int | None = None
) -> RankLayout:
    """Return a rank's layout. A global batch `size` takes the place of that of the options."""
    shards = world_size if order.is_sharded(rank, world_size) else 1
    size = size or options.global_batch_size
    budgeted = getattr(options.order, "_max_tokens", None) is not None
    if size is None and (options.batch_size or not (budgeted or options.batch_sampler is not None)):
        size = (options.batch_size or 1) * world_size
    if size is not None and size % shards:
        raise ArgumentError(
            f"global_batch_size={size} does not divide by the world size of {world_size}, as it "
            "must when each rank has rows of its own. Choose a multiple, or pass batch_size=."
        )
    size = size and size // shards
    micro = options.micro_batch_size
    if shards > 1:
        share, key = RankShare(micro_batch_size=micro), derive_seed(options.seed, "shard", rank)
    else:
        # An endless pass has no end to reach early: without fillers, a rank might wait for ever.
        even = options.even or options.repeat
        share, key = RankShare(rank, world_size, even, micro), options.seed
    return RankLayout(order, rank, world_size, shards, size, order.plan(size), share, key)
