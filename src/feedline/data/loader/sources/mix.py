"""A Mix: its rows are read as those of its joined sources, in an order that has a saved state."""

from collections.abc import Mapping
from typing import Any, cast

import torch

from feedline.data.corpus.base import identity_of, is_corpus, own_order
from feedline.data.corpus.mix import Mix
from feedline.data.loader import state
from feedline.data.loader.layout import Order, RankLayout
from feedline.data.loader.options import Options
from feedline.data.loader.position import SourceState
from feedline.data.loader.read_ahead import ReadAhead
from feedline.data.loader.sources.base import Reader, Source
from feedline.data.loader.sources.corpus import CorpusSource
from feedline.data.loader.sources.map_style import MapSource
from feedline.data.order import derive_seed
from feedline.data.order.mixture import Mixture, MixturePlan, WeightChange
from feedline.data.order.permutation import Rows
from feedline.data.order.steps import Position
from feedline.errors import ArgumentError, StateMismatch

_NUMBERS = ("part", "count", "count_at_change")


class MixSource(Source):
    def __init__(self, dataset: Mix) -> None:
        self._joined = (CorpusSource if is_corpus(dataset._rows) else MapSource)(dataset._rows)
        self.always_batched = self._joined.always_batched
        super().__init__(dataset, self._joined.size)

    @classmethod
    def accepts(cls, dataset: Any) -> bool:
        return isinstance(dataset, Mix)

    def check(self, options: Options) -> None:
        self._joined.check(options)
        options.refuse(
            ("order", "sampler", "batch_sampler"),
            "contradicts a Mix, whose weights set the order. Leave it out, and pass shuffle=True "
            "to shuffle each source.",
        )
        if not options.repeat:
            raise ArgumentError(
                "A Mix has no epochs, since each source runs through its own. Pass repeat=True, "
                "and end the loop by loader.current.step."
            )

    def order(self, options: Options, state: WeightChange | None) -> Order:
        return MixOrder(self.dataset, options, state)

    def reader(self, options: Options, layout: RankLayout, device: torch.device) -> Reader:
        return self._joined.reader(options, layout, device)

    def identity(self) -> None:
        """Return nothing, since a resume may add a source. `load_state` compares each of them."""

    def dump_state(self, layout: RankLayout, at: Position, own: SourceState) -> dict[str, Any]:
        return {"mix": cast(MixOrder, layout.order).dump(at)}

    def load_state(self, layout: RankLayout, at: Position, saved: Mapping[str, Any]) -> SourceState:
        return SourceState(order=cast(MixOrder, layout.order).change_in(saved.get("mix"), at))


class MixOrder(Order):
    """The order of a Mix under a loader's options, since the weights' last `change`."""

    endless = True

    def __init__(self, mix: Mix, options: Options, change: WeightChange | None) -> None:
        super().__init__("mix(shuffle)" if options.shuffle else "mix(sequential)", options)
        self._mix, self._names, self._change = mix, list(mix.sources), change
        found = [
            own_order(
                source,
                len(source),
                derive_seed(options.seed, "mix", name) if options.shuffle else None,
            )
            for name, source in mix.sources.items()
        ]
        orders = self._orders = [order for order, _ in found]
        mixture = self._mixture = Mixture(orders, mix._parts, change)
        plans = {n: plan for n, (_, plan) in enumerate(found) if plan and mix._parts[n]}

        def places(at: Position) -> list[int]:
            counts = mixture.counts(at.epoch, at.offset)
            return [at.epoch * orders[n].size + counts[n] for n in plans]

        if plans:
            spans = (p.window_rows * sum(mix._parts) // mix._parts[n] for n, p in plans.items())
            self.read_ahead = ReadAhead(list(plans.values()), places, min(spans) // 4, repeat=True)

    def check_seek(self, step: int) -> None:
        if self._change is not None:
            raise ArgumentError(
                f"Cannot seek to step {step}: the Mix's weights changed at row "
                f"{self._change.place}, so a step's number no longer decides its rows. "
                "Load a saved state instead."
            )

    def plan(self, batch_size: int | None) -> MixturePlan:
        return MixturePlan(
            self._mixture.chunks, None, batch_size or 1, drop_last=False, repeat=True
        )

    def locate(self, rows: Rows) -> tuple[list[str], Rows]:
        sources, within = self._mixture.locate(rows)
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
        return {"changed_at": change.place, "sources": sources}

    def change_in(self, saved: Any, position: Position) -> WeightChange | None:
        """Return the last change of the weights, when this Mix resumes from the `saved` one."""
        _check_form(saved, position)
        sources = saved["sources"]
        for name, source in sources.items():
            if name not in self._names:
                raise StateMismatch(
                    f"The saved state has the source {name!r}, but this Mix has only "
                    f"{', '.join(map(repr, self._names))}. To drop a source, give it the weight 0."
                )
            for key in (own := self._identity(self._names.index(name))):
                state.check_same(source, own, key, f"{key} of the source {name!r}")

        def numbers(key: str) -> list[int]:
            return [sources[name][key] if name in sources else 0 for name in self._names]

        is_same = numbers("part") == self._mix._parts
        place = saved["changed_at"] if is_same else position.offset
        counts = numbers("count_at_change" if is_same else "count")
        return WeightChange(position.epoch, place, tuple(counts)) if place else None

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
