"""Search spaces: a tree of settings in which some values are still to be picked.

A tree is resolved by asking a `Pick` for one flat dimension at a time. Samplers therefore need to
know nothing of nesting, and a dimension under a choice is asked for only when its option is taken.
Everything here takes values that have passed `settings.validation`.
"""

import copy
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Protocol, TypeGuard

from feedline.data.order import derive_seed
from feedline.errors import ArgumentError, ExperimentError, suggest
from feedline.sweeps.settings.mistakes import KeyPath, shown

RANGES = ("uniform", "loguniform", "int")
KINDS = ("choice", *RANGES, "layers")
DETAILS = ("step", "log")
"""The keys that a range may have beside its kind."""


@dataclass(frozen=True)
class Choice:
    """An index from 0 to `size - 1`. Its options have no order."""

    size: int


@dataclass(frozen=True)
class Uniform:
    """A real number from `low` to `high`, spread evenly, or evenly in its logarithm."""

    low: float
    high: float
    log: bool = False
    step: float | None = None
    """With a step, it is `low` plus a whole number of steps, and so is `high`."""

    @property
    def size(self) -> int:
        """The number of its values. It must have a step."""
        assert self.step is not None
        return round((self.high - self.low) / self.step) + 1

    def nth(self, number: int) -> float:
        """One of its values. It must have a step."""
        return float(_decimal(self.low) + number * _decimal(self.step))

    def at(self, share: float) -> float:
        """The value at this `share` of the range.

        It is rounded, since the last bits of `exp` and `log` differ between platforms.
        """
        if self.step is not None:
            return self.nth(min(int(share * self.size), self.size - 1))
        low, high = (math.log(self.low), math.log(self.high)) if self.log else (self.low, self.high)
        value = low * (1 - share) + high * share
        rounded = float(f"{math.exp(value) if self.log else value:.12g}")
        return min(max(rounded, self.low), self.high)


@dataclass(frozen=True)
class Int:
    """An integer from `low` to `high`, both included."""

    low: int
    high: int
    log: bool = False
    step: int = 1

    @property
    def size(self) -> int:
        return (self.high - self.low) // self.step + 1

    def nth(self, number: int) -> int:
        return self.low + number * self.step

    def at(self, share: float) -> int:
        """The value at this `share` of the range's logarithm."""
        real = Uniform(self.low - 0.5, self.high + 0.5, log=True).at(share)
        return min(max(round(real), self.low), self.high)


Dimension = Choice | Uniform | Int
Pick = Callable[[str, Dimension], Any]
"""Gives the value of a dimension. A key means the same dimension in every trial."""
Picks = dict[str, Any]


def _decimal(number: float | None) -> Fraction:
    """The number as it is written, so that three steps of 0.1 make 0.3."""
    return Fraction(str(number))


def dimension_of(space: Mapping[str, Any]) -> Dimension:
    """The dimension of one choice or range. A range ends at its last whole step."""
    if "choice" in space:
        return Choice(len(space["choice"]))
    (kind, (low, high)), step = kind_and_content(space), space.get("step")
    if step is not None:
        high = _decimal(high) - (_decimal(high) - _decimal(low)) % _decimal(step)
    if kind == "int":
        return Int(low, int(high), space.get("log", False), step or 1)
    return Uniform(float(low), float(high), kind == "loguniform", step)


def pick_of(space: Mapping[str, Any], value: Any) -> float | None:
    """The pick that gives `value` from a range, or from a choice of constants, if any does."""
    dimension = dimension_of(space)
    if isinstance(dimension, Choice):
        return space["choice"].index(value) if value in space["choice"] else None
    if isinstance(dimension, Int) and isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if _holds(dimension, value) else None


def _holds(dimension: Uniform | Int, value: Any) -> bool:
    types = (int,) if isinstance(dimension, Int) else (int, float)
    if type(value) not in types or not dimension.low <= value <= dimension.high:
        return False
    return dimension.step is None or math.isclose(nearest(dimension, value), value, rel_tol=1e-12)


def nearest(dimension: Dimension, value: float) -> float:
    """A sampler's `value` in the dimension's type, and without the rounding error of its steps."""
    if not isinstance(dimension, Choice) and dimension.step is not None:
        return dimension.nth(round(Fraction(value - dimension.low) / _decimal(dimension.step)))
    return float(value) if isinstance(dimension, Uniform) else int(value)


def middle(dimension: Dimension) -> float:
    match dimension:
        case Choice(size):
            return (size - 1) // 2
        case Int(log=False):
            return dimension.nth((dimension.size - 1) // 2)
        case _:
            return dimension.at(0.5)


def drawn(dimension: Dimension, bits: int) -> float:
    """The value that at least 53 random `bits` select."""
    match dimension:
        case Choice(size):
            return bits % size
        case Int(log=False):
            return dimension.nth(bits % dimension.size)
        case _:
            return dimension.at(bits % 2**53 / 2**53)


def is_space(value: object) -> TypeGuard[dict[str, Any]]:
    """Whether `value` itself has a space's form. `{layers: 3}` is an ordinary mapping."""
    if not isinstance(value, dict) or len(value.keys() - DETAILS) != 1:
        return False
    kind, content = kind_and_content(value)
    if len(value) > 1 and kind not in RANGES:
        return False
    if kind == "layers":
        return isinstance(content, dict) and bool({"depth", "width"} & content.keys())
    return kind in KINDS and isinstance(content, list)


def kind_and_content(space: Mapping[str, Any]) -> tuple[str, Any]:
    return next(pair for pair in space.items() if pair[0] not in DETAILS)


def is_continuous(space: Mapping[str, Any]) -> bool:
    return kind_and_content(space)[0] in ("uniform", "loguniform") and "step" not in space


def entries(value: object) -> list[tuple[str | int, Any]]:
    """The keys and values of a mapping, the positions and items of a list, or else nothing."""
    if isinstance(value, dict):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list) else []


def spaces_in(value: object, place: KeyPath = ()) -> Iterator[tuple[KeyPath, dict[str, Any]]]:
    """Each space in `value` with its place, at any depth."""
    if is_space(value):
        yield place, value
    for step, item in entries(value):
        yield from spaces_in(item, (*place, step))


def options_of(value: Any) -> Iterator[Any]:
    """What `value` may be once its outermost choices are made."""
    if is_space(value) and "choice" in value:
        for option in value["choice"]:
            yield from options_of(option)
    else:
        yield value


@dataclass(frozen=True)
class Point:
    """One trial's settings, as JSON values that it shares with nothing else."""

    picks: Picks
    """Each dimension's value, by key. `SearchSpace.point` makes the same point of them."""
    params: dict[str, Any]
    """The searched values by dotted name, such as `train.optimizer.lr`.

    A chosen mapping leaves out the entries that are searched in turn: they have their own names.
    """
    values: dict[str, dict[str, Any]]
    """The space's sections, with a value in place of each range and choice."""


class SearchSpace:
    """Sections of settings by dotted name, in which any value may be a range or a choice.

    The values of a space's only section are named without the section's prefix.
    """

    def __init__(self, sections: Mapping[str, dict[str, Any]], seed: int) -> None:
        self.seed, self._has_one_section = seed, len(sections) == 1
        # A section itself is no space, whatever its keys are called.
        parts: list[Tree] = [
            _parts(section, name, "" if self._has_one_section else name)
            for name, section in sections.items()
        ]
        self._tree = _Parts(dict(sections), parts)

    @property
    def is_empty(self) -> bool:
        """Whether it has no setting at all, as for a function that asks for its parameters."""
        return not any(self._tree.written.values())

    def resolve(self, pick: Pick) -> Point:
        """The point that `pick` selects. It is asked once for each dimension that is in play."""
        picks: Picks = {}
        params: dict[str, Any] = {}

        def record(key: str, dimension: Dimension) -> float:
            picks[key] = value = _within(dimension, pick(key, dimension), key)
            return value

        return Point(picks, params, self._tree.resolve(record, params))

    def point(self, picks: Mapping[str, Any]) -> Point:
        """The point that had these `Point.picks`."""
        return self.resolve(lambda key, _: picks.get(key))

    def random_point(self, number: int) -> Point:
        """Each value depends on the seed, `number` and its own key alone."""
        return self.resolve(lambda key, dimension: self.draw(number, key, dimension))

    def point_with(self, values: Mapping[str, Any], number: int) -> Point:
        """The point with these values, by dotted name or its last parts. The rest is random."""
        names = list(dict.fromkeys(name for p in self.corner_points() for name in p.params))
        wanted: dict[str, Any] = {}
        picks: Picks | None = {}
        for given, value in sorted(values.items(), key=lambda pair: len(pair[0])):
            found = [name for name in names if f".{name}".endswith(f".{given}")]
            if not self._enter(wanted, found[0] if len(found) == 1 else given, value):
                raise ArgumentError(f"{given!r} is not searched. {suggest(given, names)}")
            if (picks := self._tree.match(wanted)) is None:
                raise ArgumentError(
                    f"The search space holds no point with {given}: {shown(value)}. "
                    "Widen the space, or give a value within it."
                )
        chosen = picks or {}
        return self.resolve(lambda key, dim: chosen.get(key, self.draw(number, key, dim)))

    def picks_within(self, values: Mapping[str, Any]) -> Picks:
        """The picks for those of another space's `Point.values` that this space holds too."""
        return _picks_within(self._tree, values)

    def _enter(self, wanted: dict[str, Any], name: str, value: Any) -> bool:
        """Put `value` at its dotted `name` in the nested `wanted`, if the name has a section."""
        for section, written in self._tree.written.items():
            rest = name.removeprefix(f"{section}.")
            if rest == name and not self._has_one_section:
                continue
            *steps, last = [rest] if rest in written else rest.split(".")
            if [*steps, last][0] in written:
                holder = wanted.setdefault(section, {})
                for step in steps:
                    holder = holder.setdefault(step, {})
                holder[last] = copy.deepcopy(value)
                return True
        return False

    def draw(self, number: int, key: str, dimension: Dimension) -> float:
        return drawn(dimension, derive_seed(self.seed, "pick", number, key))

    def grid_size(self) -> int:
        """The number of points in the grid. The space must hold no continuous range."""
        return self._tree.size()

    def grid_point(self, number: int) -> Point:
        """A point of the grid, in which the last setting changes fastest."""
        if not 0 <= number < (size := self.grid_size()):
            raise ArgumentError(f"The grid has points 0 to {size - 1}, but no {number}.")
        return self.point(self._tree.nth(number))

    def corner_points(self) -> list[Point]:
        """A middle point, then each option and each end of a range in turn, without repeats."""

        def around_middle(corner: Picks) -> Point:
            return self.resolve(lambda key, dimension: corner.get(key, middle(dimension)))

        points: dict[str, Point] = {}
        for point in map(around_middle, [{}, *self._tree.corners()]):
            points.setdefault(json.dumps(point.values), point)
        return list(points.values())


def _within(dimension: Dimension, value: Any, key: str) -> float:
    low, high = (
        (0, dimension.size - 1)
        if isinstance(dimension, Choice)
        else (dimension.low, dimension.high)
    )
    if value is None or not low <= value <= high:
        raise ExperimentError(
            f"The pick for {key} is {shown(value)}, which is not in this experiment's {dimension}."
        )
    return nearest(dimension, value)


class Tree(Protocol):
    def resolve(self, pick: Pick, params: dict[str, Any]) -> Any:
        """A fresh value without spaces. What was searched is entered in `params`, by name."""

    def size(self) -> int:
        """The number of points in the grid. The tree must hold no continuous range."""

    def nth(self, number: int) -> Picks:
        """The picks of one point in the grid, where the last dimension changes fastest."""

    def corners(self) -> Iterator[Picks]:
        """The picks that reach each option and each end of a range, leaving the others open."""

    def match(self, value: Any) -> Picks | None:
        """The picks that give `value`, of which a mapping may leave parts open, or else None."""


@dataclass(frozen=True)
class _Range:
    key: str
    name: str
    dimension: Uniform | Int

    def resolve(self, pick: Pick, params: dict[str, Any]) -> Any:
        params[self.name] = value = pick(self.key, self.dimension)
        return value

    def size(self) -> int:
        return self.dimension.size

    def nth(self, number: int) -> Picks:
        return {self.key: self.dimension.nth(number)}

    def corners(self) -> Iterator[Picks]:
        yield {self.key: self.dimension.low}
        yield {self.key: self.dimension.high}

    def match(self, value: Any) -> Picks | None:
        return {self.key: value} if _holds(self.dimension, value) else None


@dataclass(frozen=True)
class _Parts:
    """A mapping or a list whose parts are searched independently, or a constant, which has none."""

    written: Any
    parts: list[Tree]

    def resolve(self, pick: Pick, params: dict[str, Any]) -> Any:
        values = [part.resolve(pick, params) for part in self.parts]
        if isinstance(self.written, dict):
            return dict(zip(self.written, values, strict=True))
        return values if isinstance(self.written, list) else self.written

    def size(self) -> int:
        return math.prod(part.size() for part in self.parts)

    def nth(self, number: int) -> Picks:
        picks: Picks = {}
        for part in reversed(self.parts):
            number, digit = divmod(number, part.size())
            picks |= part.nth(digit)
        return picks

    def corners(self) -> Iterator[Picks]:
        for part in self.parts:
            yield from part.corners()

    def match(self, value: Any) -> Picks | None:
        if not self.parts:
            return {} if value == self.written else None
        if isinstance(value, list) and len(value) != len(self.parts):
            return None
        steps = self.written if isinstance(self.written, dict) else range(len(self.parts))
        parts = dict(zip(map(str, steps), self.parts, strict=True))
        picks: Picks = {}
        for step, item in entries(value):
            if str(step) not in parts or (found := parts[str(step)].match(item)) is None:
                return None
            picks |= found
        return picks if isinstance(value, dict | list) else None


@dataclass(frozen=True)
class _Alternatives:
    key: str
    name: str
    written: list[Any]
    options: list[Tree]

    def resolve(self, pick: Pick, params: dict[str, Any]) -> Any:
        index = pick(self.key, Choice(len(self.options)))
        params[self.name] = None  # Keeps its place ahead of the parameters under it.
        value = self.options[index].resolve(pick, params)
        if not is_space(self.written[index]):
            params[self.name] = _fixed_part(self.written[index], value)
        return value

    def size(self) -> int:
        return sum(option.size() for option in self.options)

    def nth(self, number: int) -> Picks:
        index, number = _locate(number, self.options)
        return {self.key: index} | self.options[index].nth(number)

    def corners(self) -> Iterator[Picks]:
        for index, option in enumerate(self.options):
            yield {self.key: index}
            yield from ({self.key: index} | corner for corner in option.corners())

    def match(self, value: Any) -> Picks | None:
        for index, option in enumerate(self.options):
            if (picks := option.match(value)) is not None:
                return {self.key: index} | picks
        return None


def _picks_within(tree: Tree, value: Any) -> Picks:
    if not (
        isinstance(tree, _Parts) and isinstance(tree.written, dict) and isinstance(value, dict)
    ):
        return tree.match(value) or {}
    parts = zip(tree.written, tree.parts, strict=True)
    found = (_picks_within(part, value[key]) for key, part in parts if key in value)
    return {key: pick for picks in found for key, pick in picks.items()}


def _fixed_part(written: Any, value: Any) -> Any:
    """`value` without its searched entries, so that all trials of one option show the same."""
    if is_space(written):
        return value
    if isinstance(written, dict):
        fixed = [key for key in written if not is_space(written[key])]
        return {key: _fixed_part(written[key], value[key]) for key in fixed}
    return list(map(_fixed_part, written, value)) if isinstance(written, list) else value


def _locate(number: int, alternatives: list[Any]) -> tuple[int, int]:
    """Which of the grids, laid end to end, holds point `number`, and its number there."""
    for index, alternative in enumerate(alternatives):
        if number < (size := alternative.size()):
            return index, number
        number -= size
    raise IndexError(number)


@dataclass(frozen=True)
class _Layers:
    key: str
    name: str
    depth: Tree
    width: Any

    def resolve(self, pick: Pick, params: dict[str, Any]) -> Any:
        widths = self._stack(self.depth.resolve(pick, {})).resolve(pick, {})
        params[self.name] = list(widths)
        return widths

    def size(self) -> int:
        return sum(self._stack(depth).size() for depth, _ in self._depths())

    def nth(self, number: int) -> Picks:
        depths = self._depths()
        index, number = _locate(number, [self._stack(depth) for depth, _ in depths])
        depth, picks = depths[index]
        return picks | self._stack(depth).nth(number)

    def corners(self) -> Iterator[Picks]:
        yield from self.depth.corners()
        depth, deepest = max(self._depths(), key=lambda pair: pair[0])
        yield from (deepest | corner for corner in self._stack(depth).corners())

    def match(self, value: Any) -> Picks | None:
        if not isinstance(value, list) or (depth := self.depth.match(len(value))) is None:
            return None
        widths = self._stack(len(value)).match(value)
        return None if widths is None else depth | widths

    def _stack(self, depth: int) -> _Parts:
        return _Parts([], [_grow(self.width, f"{self.key}.width.{i}", "") for i in range(depth)])

    def _depths(self) -> list[tuple[int, Picks]]:
        every = map(self.depth.nth, range(self.depth.size()))
        return [(self.depth.resolve(_replay(picks), {}), picks) for picks in every]


def _replay(picks: Picks) -> Pick:
    return lambda key, _: picks[key]


def _parts(value: Any, key: str, name: str) -> _Parts:
    parts = []
    for step, item in entries(value):
        # Without quotes, the key "a.b" would be taken for "b" under "a".
        part = json.dumps(step) if set(str(step)) & set('.["') else step
        parts.append(_grow(item, f"{key}.{part}", f"{name}.{step}" if name else str(step)))
    return _Parts(value, parts)


def _grow(value: Any, key: str, name: str) -> Tree:
    if not is_space(value):
        return _parts(value, key, name)
    kind, content = kind_and_content(value)
    if kind == "choice":
        options = [_grow(option, f"{key}[{i}]", name) for i, option in enumerate(content)]
        return _Alternatives(key, name, content, options)
    if kind == "layers":
        return _Layers(key, name, _grow(content["depth"], f"{key}.depth", ""), content["width"])
    dimension = dimension_of(value)
    assert not isinstance(dimension, Choice)
    return _Range(key, name, dimension)
