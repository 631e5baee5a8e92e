"""A Mix: its rows are read as those of its joined sources, in an order that has a saved state."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from feedline.data.corpus.base import by_value, identity_of, is_corpus, own_order
from feedline.data.corpus.mix import Mix
from feedline.data.corpus.read_plan import Place, ReadPlan, SavedOrder
from feedline.data.loader import state
from feedline.data.loader.layout import Order, RankLayout
from feedline.data.loader.options import Options
from feedline.data.loader.planned import checked, resumed
from feedline.data.loader.read_ahead import ReadAhead
from feedline.data.loader.sources.base import Reader, Source
from feedline.data.loader.sources.corpus import CorpusSource
from feedline.data.loader.sources.map_style import MapSource
from feedline.data.loader.sources.uncounted import UncountedSource
from feedline.data.order import derive_seed
from feedline.data.order.mixture import Mixture, MixturePlan, WeightChange
from feedline.data.order.permutation import Rows
from feedline.data.order.steps import LanedStep, Position, Step
from feedline.errors import ArgumentError, StateMismatch

_NUMBERS = ("part", "count", "count_at_change")


class MixState(NamedTuple):
    """The weights' last change, and the orders that a state has chosen for some sources."""

    change: WeightChange | None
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

    def order(self, options: Options, state: MixState | WeightChange | None) -> Order:
        # The releases pickled a loader with the change alone.
        saved = state if isinstance(state, MixState) else MixState(state, {})
        return MixOrder(self.dataset, options, saved)

    def reader(self, options: Options, layout: RankLayout, device: torch.device) -> Reader:
        return self._joined.reader(options, layout, device)

    def identity(self) -> None:
        """Return nothing, since a resume may add a source. The order compares each of them."""


class MixOrder(Order):
    """The order of a Mix under a loader's options, since the weights' last change."""

    endless = True

    def __init__(self, mix: Mix, options: Options, saved: MixState) -> None:
        super().__init__("mix(shuffle)" if options.shuffle else "mix(sequential)", options)
        self._mix, self._names, self._change = mix, list(mix.sources), saved.change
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
        mixture = self._mixture = Mixture(self._orders, mix._parts, saved.change)
        drawn = {n: plan for n, plan in plans.items() if mix._parts[n]}
        self._lanes = max((plan.lanes for plan in drawn.values()), default=1)

        def places(at: Position) -> list[Place]:
            counts = mixture.counts(at.epoch, at.offset)
            return [Place(at.epoch, counts[n]) for n in drawn]

        if drawn:
            spans = (p.window_rows * sum(mix._parts) // mix._parts[n] for n, p in drawn.items())
            stride = min(spans) // 4
            self.read_ahead = ReadAhead(list(drawn.values()), places, stride, self._lanes, True)

    def check_seek(self, step: int) -> None:
        if self._change is not None:
            raise ArgumentError(
                f"Cannot seek to step {step}: the Mix's weights changed at row "
                f"{self._change.place}, so a step's number no longer decides its rows. "
                "Load a saved state instead."
            )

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

    def dump(self, position: Position) -> dict[str, Any]:
        """Describe each source at `position`. `changed_at` is 0 if the weights have not changed."""
        change = self._change
        if change is None or change.epoch != position.epoch:
            change = WeightChange(position.epoch, 0, (0,) * len(self._names))
        counts = self._mixture.counts(position.epoch, position.offset)
        numbers = zip(self._mix._parts, counts, change.counts, strict=True)
        sources = {
            name: self._identity(source) | dict(zip(_NUMBERS, values, strict=True))
            for source, (name, values) in enumerate(zip(self._names, numbers, strict=True))
        }
        lanes = {
            self._names[n]: plan.dump(Place(position.epoch, counts[n]))
            for n, plan in self.uncounted_plans().items()
        }
        mix = {"mix": {"changed_at": change.place, "sources": sources}}
        return mix | {"lanes": lanes} if lanes else mix

    def load(self, saved: Mapping[str, Any], position: Position) -> MixState | None:
        _check_form(mix := saved.get("mix"), position)
        sources, lanes, orders = saved["mix"]["sources"], saved.get("lanes") or {}, {}
        if not isinstance(lanes, Mapping):
            raise state.damaged(f"its 'lanes' is {lanes!r:.200}")
        for name, source in sources.items():
            if name not in self._names:
                raise StateMismatch(
                    f"The saved state has the source {name!r}, but this Mix has only "
                    f"{', '.join(map(repr, self._names))}. To drop a source, give it the weight 0."
                )
            own = self._identity(number := self._names.index(name))
            if (plan := self._own.get(number)) is not None and own["order"] != source["order"]:
                own["order"] = plan.remake(len(self._own), str(source["order"])).order.name
            for key in own:
                state.check_same(source, own, key, f"{key} of the source {name!r}")
            given = SavedOrder(source["order"], lanes.get(name))
            if plan is not None and (order := checked(plan, len(self._own), given)):
                orders[name] = order
        change = self._change_since(mix, position)
        return MixState(change, orders) if change or orders else None

    def _change_since(self, saved: Any, position: Position) -> WeightChange | None:
        """Return the last change of the weights, when this Mix resumes from the `saved` one."""
        sources = saved["sources"]

        def numbers(key: str) -> list[int]:
            return [sources[name][key] if name in sources else 0 for name in self._names]

        is_same = numbers("part") == self._mix._parts
        place = saved["changed_at"] if is_same else position.offset
        counts = numbers("count_at_change" if is_same else "count")
        return WeightChange(position.epoch, place, tuple(counts)) if place else None

    def _by_lane(self, step: Step) -> LanedStep:
        """List a batch's rows by lane. A source without lanes deals its rows to them in turn."""
        counts = self._mixture.counts(step.epoch, step.place)
        lanes, epochs = np.empty_like(step.rows), np.empty_like(step.rows)
        for source, own in by_value(self.split(step.rows)[0]).items():
            if (plan := self._plans.get(source)) is None:
                lanes[own] = np.arange(counts[source], counts[source] + len(own)) % self._lanes
                continue
            first = 0
            for span in plan.spans(Place(step.epoch, counts[source]), len(own)):
                part = own[first : first + span.stop - span.start]
                lanes[part], epochs[part] = plan.lanes_of(span, self._lanes), span.epoch
                if not plan.is_counted:  # The mixture counts rows on through the source's epochs.
                    step.rows[part] -= counts[source] + first - span.start
                first += len(part)
        return LanedStep.of(step, lanes, epochs)

    def _identity(self, source: int) -> dict[str, Any]:
        dataset, order = self._mix.sources[self._names[source]], self._orders[source]
        # Ranks that each have sources of their own must still agree on the state.
        data = None if self.sharded else identity_of(dataset) or order.size
        return {"data": data, "order": order.name}


def _check_form(saved: Any, position: Position) -> None:
    try:
        sources: list[Mapping[str, Any]] = list(saved["sources"].values())
        numbers = [saved["changed_at"], *(source[key] for source in sources for key in _NUMBERS)]
        is_sound = (
            all(map(state.is_count, numbers))
            and all("data" in source and "order" in source for source in sources)
            and sum(source["count"] for source in sources) == position.offset
            and sum(s["count_at_change"] for s in sources) == saved["changed_at"] <= position.offset
        )
    except (KeyError, TypeError, AttributeError):
        is_sound = False
    if not is_sound:
        raise state.damaged(f"its 'mix' is {saved!r:.200}")
