"""Choosing a loader's order from its arguments, and laying it out on one rank."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from feedline.data.corpus.base import identity_of
from feedline.data.loader.corpora import Prefetch, own_order, prefetch_of
from feedline.data.loader.datasets import DataSource
from feedline.data.loader.mixing import MixOrder
from feedline.data.loader.options import Options
from feedline.data.loader.sampling import SamplerOrder
from feedline.data.loader.state import Identity
from feedline.data.order import Blocks, Weighted, derive_seed
from feedline.data.order.mixture import WeightChange
from feedline.data.order.plans import BatchPlan, RowPlan
from feedline.data.order.steps import Position, RankShare, Step
from feedline.data.order.streams import sequential
from feedline.errors import ArgumentError

EpochPlan = RowPlan | BatchPlan


@dataclass(frozen=True)
class Ordering:
    """An order applied to a dataset. `plan` takes the number of rows in a batch, if one is set.

    It is `pure` if walking an epoch again is free of side effects, and `sharded` if its rows are
    this rank's already. If it `needs_batch_size`, that decides the order. `readers` is the
    number of workers that take turns on an iterable dataset. It `looks_ahead` if its next batch
    can only be seen by reading it.
    """

    name: str
    plan: Callable[[int | None], EpochPlan]
    sharded: bool
    pure: bool = True
    needs_batch_size: bool = False
    readers: int = 1
    looks_ahead: bool = False
    sampled: SamplerOrder | None = None
    mixed: MixOrder | None = None
    prefetch: Prefetch | None = None


@dataclass(frozen=True)
class RankLayout:
    """An ordering on one rank of a job.

    `batch_size` counts the rows of a batch of the `plan`, of which this rank takes its `share`.
    `shards` is the number of ranks with a plan of their own. `key` seeds the user's code.
    """

    rank: int
    world_size: int
    shards: int
    batch_size: int | None
    plan: EpochPlan
    share: RankShare
    key: int
    prefetch: Prefetch | None

    @property
    def shard(self) -> int:
        return self.rank if self.shards > 1 else 0

    def numbered(self, position: Position) -> Position:
        """Return `position` with its step number for `seek`, where the plan can work that out."""
        step = self.plan.step_at(position.epoch, position.offset)
        return position if step is None else position._replace(step=step)

    def steps(self, start: Position) -> Iterator[Step]:
        return self.share.of(self.plan.walk(start))

    def rows(self, epoch: int) -> Iterator[Any]:
        """Yield this rank's rows in an epoch, as a sampler would: before any is dropped."""
        plan = replace(self.plan, repeat=False)
        plan = replace(plan, drop_last=False) if isinstance(plan, RowPlan) else plan
        for step in self.share.of(plan.walk(Position(epoch))):
            yield from step.real_rows.tolist()


def choose_ordering(source: DataSource, options: Options, change: WeightChange | None) -> Ordering:
    if source.mix is not None:
        mixed, sharded = MixOrder(source.mix, options, change), bool(options.sharded)
        return Ordering(mixed.name, mixed.plan, sharded, mixed=mixed, prefetch=mixed.prefetch)
    if source.kind != "map":
        return _iterable_ordering(source, options)
    if options.sampler is not None or options.batch_sampler is not None:
        return _sampled(source, options)
    data, order, sharded = source.for_orders(), options.order, bool(options.sharded)
    drop_last, repeat, itinerary = options.drop_last, options.repeat, None
    if order is None:
        seed = options.seed if options.shuffle else None
        stream, itinerary = own_order(source.samples, data.size, seed)
    elif isinstance(order, Weighted | Blocks):
        stream = order._apply(data, options.seed)
    else:
        batched = order._apply(data, options.seed, drop_last, repeat)
        return Ordering(batched.name, batched.plan, sharded, needs_batch_size=True)
    return Ordering(
        stream.name,
        lambda size: RowPlan(stream.chunks, stream.size, size or 1, drop_last, repeat),
        sharded,
        prefetch=prefetch_of(itinerary, repeat) if itinerary else None,
    )


def lay_out(ordering: Ordering, options: Options, rank: int, world_size: int) -> RankLayout:
    shards = world_size if ordering.sharded else 1
    size = options.global_batch_size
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
    plan = ordering.plan(size)
    return RankLayout(rank, world_size, shards, size, plan, share, key, ordering.prefetch)


def identify(
    dataset: object, source: DataSource, options: Options, ordering: Ordering, layout: RankLayout
) -> Identity:
    # Ranks that each have a dataset of their own must still agree on the state.
    data: str | int | None = None
    if source.mix is None and (layout.shards == 1 or ordering.sampled is not None):
        data = identity_of(dataset) or source.size
    formed = ordering.sampled.batch_size if ordering.sampled else None
    size = formed or layout.batch_size
    size = size and size * layout.shards
    return Identity(options.seed, ordering.name, data, size, layout.shards, ordering.readers)


def _sampled(source: DataSource, options: Options) -> Ordering:
    batched = options.batch_sampler is not None
    sampled = SamplerOrder(
        options.batch_sampler if batched else options.sampler,
        batched=batched,
        seed=options.seed,
        limit=None if source.columns is None else source.size,
        alike=not options.sharded,
    )

    def plan(size: int | None) -> EpochPlan:
        if batched:
            return BatchPlan(sampled.batches, sampled.extent, options.repeat)
        return RowPlan(sampled.chunks, sampled.extent, size or 1, options.drop_last, options.repeat)

    sharded = _sharded(options, "A DistributedSampler" if sampled.is_sharded else None)
    return Ordering(
        sampled.name,
        plan,
        sharded,
        pure=False,
        needs_batch_size=batched,
        looks_ahead=sampled.is_one_shot,
        sampled=sampled,
    )


def _iterable_ordering(source: DataSource, options: Options) -> Ordering:
    given = options.given()
    for name in ("shuffle", "order", "sampler", "batch_sampler"):
        if name in given:
            raise ArgumentError(
                f"{options.show(name)} needs a dataset with indices, but a "
                f"{type(source.samples).__name__} can only be read from start to end. Shuffle "
                "inside the dataset, or load it into a Table."
            )
    readers = max(options.workers.num_workers, 1)
    # A worker's last batch of an epoch is filled up, but leaves the next epoch whole.
    runs_on = options.fills and not options.workers.num_workers
    chunks, regular = sequential(source.size or 0).chunks, readers == 1
    return Ordering(
        "iterable",
        lambda size: RowPlan(chunks, source.size, size or 1, options.drop_last, runs_on, regular),
        _sharded(options, "A Ray Data shard" if source.kind == "ray shard" else None),
        pure=False,
        needs_batch_size=readers > 1,
        readers=readers,
        looks_ahead=True,
    )


def _sharded(options: Options, implied_by: str | None) -> bool:
    if implied_by and options.sharded is False:
        raise ArgumentError(
            f"{implied_by} gives this rank's rows only, and sharded=False would split them again. "
            "Leave sharded= out."
        )
    return bool(implied_by or options.sharded)
