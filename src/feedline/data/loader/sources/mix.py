"""A Mix: its rows are read as those of its joined sources, in an order that has a saved state."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.data.corpus.base import by_value, identity_of, is_corpus, own_order
from feedline.data.corpus.mix import Mix
from feedline.data.corpus.read_plan import Place, ReadPlan, SavedOrder
from feedline.data.loader import state, weights
from feedline.data.loader.layout import Order, RankLayout
from feedline.data.loader.options import Options
from feedline.data.loader.planned import checked, resumed
from feedline.data.loader.read_ahead import ReadAhead
from feedline.data.loader.sources.base import Reader, Source
from feedline.data.loader.sources.corpus import CorpusSource
from feedline.data.loader.sources.map_style import MapSource
from feedline.data.loader.sources.uncounted import UncountedSource
from feedline.data.order import derive_seed
from feedline.data.order.mixture import Mixture, MixturePlan, WeightRecord
from feedline.data.order.permutation import Rows
from feedline.data.order.steps import LanedStep, Position, Step
from feedline.errors import ArgumentError


class MixState(NamedTuple):
    """The record of changed weights, and the orders that a state has chosen for some sources."""

    record: WeightRecord | None
    orders: Mapping[str, SavedOrder]


class MixSource(Source):
    def __init__(self, dataset: Mix) -> None:
        self._steps, rows = dataset._refresh(), dataset._rows
        self._joined: Source
        if rows is None:
            self._joined = UncountedSource(dataset)
        else:
            self._joined = (CorpusSource if is_corpus(rows) else MapSource)(rows)
        self.always_batched = self._joined.always_batched
        self.unsupported = self._joined.unsupported
        super().__init__(dataset, self._joined.size)

    @classmethod
    def accepts(cls, dataset: Any) -> bool:
        return isinstance(dataset, Mix)

    def check(self, options: Options) -> None:
        options.refuse(
            ("order", "sampler", "batch_sampler"),
            "contradicts a Mix, whose weights set the order. Leave it out, and pass shuffle=True "
            "to shuffle each source.",
        )
        self._joined.check(options)
        if not options.repeat:
            raise ArgumentError(
                "A Mix has no epochs, since each source runs through its own. Pass repeat=True, "
                "and end the loop by loader.current.step."
            )

    def is_stale(self) -> bool:
        return bool(self.dataset._refresh() != self._steps)

    def order(self, options: Options, state: MixState | WeightRecord | None) -> Order:
        record, orders = state if isinstance(state, MixState) else (state, {})
        if record and not record.phases:  # The releases pickled only the last change's counts.
            phase = replace(self.dataset._phases()[0], start=record.place)
            record = replace(record, phases=(phase,), changed_at=record.place)
        return MixOrder(self.dataset, options, MixState(record, orders))

    def reader(self, options: Options, layout: RankLayout, device: torch.device) -> Reader:
        return self._joined.reader(options, layout, device)

    def identity(self) -> None:
        """Return nothing, since a resume may add a source. The order compares each of them."""


class MixOrder(Order):
    """The order of a Mix under a loader's options."""

    endless = True

    def __init__(self, mix: Mix, options: Options, saved: MixState) -> None:
        super().__init__("mix(shuffle)" if options.shuffle else "mix(sequential)", options)
        self._mix, self._names, self._record = mix, list(mix.sources), saved.record
        found = [
            own_order(source, derive_seed(options.seed, "mix", name) if options.shuffle else None)
            for name, source in mix.sources.items()
        ]
        self._own = {n: own for n, own in enumerate(found) if isinstance(own, ReadPlan)}
        plans = self._plans = {
            n: resumed(plan, len(self._own), saved.orders.get(self._names[n]))
            for n, plan in self._own.items()
        }
        self._orders: list[Any] = [plans[n].order if n in plans else o for n, o in enumerate(found)]
        self._phases = mix._phases()
        mixture = self._mixture = Mixture(self._orders, self._phases, saved.record)
        phases = [*self._phases, *(saved.record.phases if saved.record else ())]
        drawn = {n: plan for n, plan in plans.items() if any(p.weights[n] for p in phases)}
        self._lanes = max((plan.lanes for plan in drawn.values()), default=1)

        @cache
        def lanes_in(epoch: int, phase: int) -> int:
            """Only the sources in use decide, so that a replay lists its rows as they were."""
            used = mixture.schedule(epoch).phases[phase].weights
            return max((plan.lanes for n, plan in drawn.items() if used[n]), default=1)

        def places(at: Position) -> list[Place | None]:
            schedule = mixture.schedule(at.epoch)
            counts, phase = schedule.counts(at.offset), schedule.number_at(at.offset)
            used = schedule.phases[phase].weights
            return [Place(at.epoch, counts[n]) if used[n] else None for n in drawn]

        def stride() -> int:
            return min(drawn[n].window_rows * total // part for n, part, total in shares) // 4

        shares = {(n, p.parts[n], sum(p.parts)) for p in phases for n in drawn if p.weights[n]}
        self._lanes_in = lanes_in
        if drawn:
            self.read_ahead = ReadAhead(list(drawn.values()), places, stride, self._lanes, True)

    def check_seek(self, position: Position) -> None:
        self._mixture.schedule(position.epoch).number_at(position.offset)

    def plan(self, batch_size: int | None) -> MixturePlan:
        arrange = self._by_lane if self._lanes > 1 or self.uncounted_plans() else None
        return MixturePlan(
            self._mixture.chunks, None, batch_size or 1, False, True, arrange=arrange
        )

    def uncounted_plans(self) -> dict[int, ReadPlan]:
        return {n: plan for n, plan in self._plans.items() if not plan.is_counted}

    def split(self, rows: Rows) -> tuple[Rows, Rows]:
        return self._mixture.locate(rows)

    def locate(self, rows: Rows) -> tuple[list[str], Rows]:
        sources, within = self.split(rows)
        return [self._names[source] for source in sources.tolist()], within

    def epochs(self, position: Position, extent: int | None) -> dict[str | None, float]:
        counts = self._mixture.counts(position.epoch, position.offset)
        places = [Place(position.epoch, count) for count in counts]
        uncounted = self.uncounted_plans()
        return {
            name: uncounted[n].epochs(at) if n in uncounted else at.epoch + at.count / order.size
            for n, (name, order, at) in enumerate(
                zip(self._names, self._orders, places, strict=True)
            )
        }

    def dump(self, position: Position) -> dict[str, Any]:
        """Describe each source at `position`. `changed_at` is 0 unless a resume changed weights."""
        schedule, record = self._mixture.schedule(position.epoch), self._record
        counts = schedule.counts(position.offset)
        mix = {
            "sources": {
                name: [*self._identity(n).values(), counts[n]] for n, name in enumerate(self._names)
            },
            "weights": weights.dump(schedule.phases),
            "changed_at": record.changed_at if record and record.epoch == position.epoch else 0,
        }
        lanes = {
            self._names[n]: plan.dump(Place(position.epoch, counts[n]))
            for n, plan in self.uncounted_plans().items()
        }
        return {"mix": mix, "lanes": lanes} if lanes else {"mix": mix}

    def load(self, saved: Mapping[str, Any], position: Position) -> MixState | None:
        record = weights.load(saved.get("mix"), position, self._names)
        lanes, orders = saved.get("lanes") or {}, {}
        if not isinstance(lanes, Mapping):
            raise state.damaged(f"its 'lanes' is {lanes!r:.200}")
        for name, (data, order_name, _) in saved["mix"]["sources"].items():
            source = {"data": data, "order": order_name}
            own = self._identity(number := self._names.index(name))
            if (plan := self._own.get(number)) is not None and own["order"] != source["order"]:
                own["order"] = plan.remake(len(self._own), str(source["order"])).order.name
            for key in own:
                state.check_same(source, own, key, f"{key} of the source {name!r}")
            given = SavedOrder(source["order"], lanes.get(name))
            if plan is not None and (order := checked(plan, len(self._own), given)):
                orders[name] = order
        continued = weights.continued(record, self._phases)
        return MixState(continued, orders) if continued or orders else None

    def as_saved(self, loaded: Any, saved: Mapping[str, Any], position: Position) -> MixState:
        record = weights.load(saved["mix"], position, self._names)
        return MixState(record, loaded.orders if loaded else {})

    def _by_lane(self, step: Step) -> LanedStep:
        """List a batch's rows by lane. A source without lanes deals its rows to them in turn."""
        schedule = self._mixture.schedule(step.epoch)
        counts = schedule.counts(step.place)
        width = self._lanes_in(step.epoch, schedule.number_at(step.place))
        lanes, epochs = np.empty_like(step.rows), np.empty_like(step.rows)
        for source, own in by_value(self.split(step.rows)[0]).items():
            if (plan := self._plans.get(source)) is None:
                lanes[own] = np.arange(counts[source], counts[source] + len(own)) % width
                continue
            first = 0
            for span in plan.spans(Place(step.epoch, counts[source]), len(own)):
                part = own[first : first + span.stop - span.start]
                lanes[part], epochs[part] = plan.lanes_of(span, width), span.epoch
                if not plan.is_counted:  # The mixture counts rows on through the source's epochs.
                    step.rows[part] -= counts[source] + first - span.start
                first += len(part)
        return LanedStep.of(step, lanes, epochs)

    def _identity(self, source: int) -> dict[str, Any]:
        dataset, order = self._mix.sources[self._names[source]], self._orders[source]
        # Ranks that each have sources of their own must still agree on the state.
        data = None if self.sharded else identity_of(dataset) or order.size
        return {"data": data, "order": order.name}
