"""A Mix in a loader: its order, and its part of the saved state."""

from collections.abc import Mapping
from typing import Any

from feedline.data.corpus.base import identity_of
from feedline.data.corpus.mix import Mix
from feedline.data.loader import state
from feedline.data.loader.corpora import Prefetch, own_order
from feedline.data.loader.options import Options
from feedline.data.order import derive_seed
from feedline.data.order.mixture import Mixture, MixturePlan, WeightChange
from feedline.data.order.permutation import Rows
from feedline.data.order.steps import Position
from feedline.errors import ArgumentError, StateMismatch

_NUMBERS = ("part", "count", "count_at_change")


class MixOrder:
    """The order of a Mix under a loader's options, since the weights' last `change`."""

    def __init__(self, mix: Mix, options: Options, change: WeightChange | None) -> None:
        _check(options)
        self._mix, self._names, self._change = mix, list(mix.sources), change
        self._is_sharded = bool(options.sharded)
        self.name = "mix(shuffle)" if options.shuffle else "mix(sequential)"
        found = [
            own_order(
                source,
                len(source),
                derive_seed(options.seed, "mix", name) if options.shuffle else None,
            )
            for name, source in mix.sources.items()
        ]
        self._orders = [order for order, _ in found]
        self._mixture = Mixture(self._orders, mix._parts, change)
        fetched = {n: each for n, (_, each) in enumerate(found) if each and mix._parts[n]}

        def places(at: Position) -> list[int]:
            counts = self._mixture.counts(at.epoch, at.offset)
            return [at.epoch * self._orders[n].size + counts[n] for n in fetched]

        self.prefetch = None
        if fetched:
            spans = (
                each.window_rows * sum(mix._parts) // mix._parts[n] for n, each in fetched.items()
            )
            self.prefetch = Prefetch(list(fetched.values()), places, min(spans) // 4, repeat=True)

    def plan(self, batch_size: int | None) -> MixturePlan:
        return MixturePlan(
            self._mixture.chunks, None, batch_size or 1, drop_last=False, repeat=True
        )

    def locate(self, rows: Rows) -> tuple[list[str], Rows]:
        """Return the name of each row's source, and the row's number within that."""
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
        """Return the last change of the weights, if these follow on a state's `saved` part."""
        _check_form(saved, position)
        sources = saved["sources"]
        for name, source in sources.items():
            if name not in self._names:
                raise StateMismatch(
                    f"The saved state has the source {name!r}, but this Mix has only "
                    f"{', '.join(map(repr, self._names))}. To drop a source, give it the weight 0."
                )
            for key, own in self._identity(self._names.index(name)).items():
                state.check_same(source, key, own, f"{key} of the source {name!r}")

        def numbers(key: str) -> list[int]:
            return [sources[name][key] if name in sources else 0 for name in self._names]

        is_same = numbers("part") == self._mix._parts
        place = saved["changed_at"] if is_same else position.offset
        counts = numbers("count_at_change" if is_same else "count")
        return WeightChange(position.epoch, place, tuple(counts)) if place else None

    def _identity(self, source: int) -> dict[str, Any]:
        dataset, order = self._mix.sources[self._names[source]], self._orders[source]
        # Ranks that each have sources of their own must still agree on the state.
        data = None if self._is_sharded else identity_of(dataset) or order.size
        return {"data": data, "order": order.name}


def _check(options: Options) -> None:
    given = options.given()
    for name in ("order", "sampler", "batch_sampler"):
        if name in given:
            raise ArgumentError(
                f"{options.show(name)} contradicts a Mix, whose weights set the order. Leave it "
                "out, and pass shuffle=True to shuffle each source."
            )
    if not options.repeat:
        raise ArgumentError(
            "A Mix has no epochs, since each source runs through its own. Pass repeat=True, and "
            "end the loop by loader.current.step."
        )


def _check_form(saved: Any, position: Position) -> None:
    try:
        sources: list[Mapping[str, Any]] = list(saved["sources"].values())
        numbers = [saved["changed_at"], *(source[key] for source in sources for key in _NUMBERS)]
        is_sound = (
            all(type(number) is int and number >= 0 for number in numbers)
            and all("data" in source and "order" in source for source in sources)
            and sum(source["count"] for source in sources) == position.offset
            and sum(s["count_at_change"] for s in sources) == saved["changed_at"] <= position.offset
        )
    except (KeyError, TypeError, AttributeError):
        is_sound = False
    if not is_sound:
        raise state.damaged(f"its 'mix' is {saved!r:.200}")
