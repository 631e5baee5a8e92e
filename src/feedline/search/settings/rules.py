"""What a searchable setting may be. A rule checks constants; `mistakes_in` extends it to spaces.

Each rule also gives its JSON Schema, so that editors and feedline agree.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Protocol

from feedline.errors import suggest
from feedline.search.settings.mistakes import KeyPath, Mistake, shown
from feedline.search.settings.notation import is_number, near_miss, range_problem
from feedline.search.spaces import entries, is_space, options_of

MAX_LAYERS = 100

Schema = dict[str, Any]
Searchable = Callable[["Rule"], Schema]
"""Gives the schema of a rule's constants and of the spaces over them."""


@dataclass(frozen=True)
class Columns:
    """The names that the data section gives. None where it leaves them open, or is wrong itself."""

    labels: Collection[str] | None = None
    inputs: Collection[str] | None = None

    def __contains__(self, name: object) -> bool:
        return name in (self.labels or ()) or name in (self.inputs or ())


class Rule(Protocol):
    @property
    def title(self) -> str:
        """The rule's name in the JSON Schema."""

    def check(self, value: Any, place: KeyPath, columns: Columns) -> Iterator[Mistake]:
        """The mistakes in `value`, which is no space, though its parts may be."""

    def schema(self, searchable: Searchable) -> Schema: ...


def mistakes_in(value: Any, rule: Rule, place: KeyPath, columns: Columns) -> Iterator[Mistake]:
    """The mistakes in a constant, or in a space and whatever it can yield."""
    if not is_space(value):
        miss = near_miss(value, place, columns)
        yield from [miss] if miss else rule.check(value, place, columns)
        return
    [(kind, content)] = value.items()
    place = (*place, kind)
    if kind == "choice":
        if not content:
            yield Mistake(place, "There is nothing to choose from. List at least one value.")
        for index, option in enumerate(content):
            yield from mistakes_in(option, rule, (*place, index), columns)
    elif kind == "layers":
        yield from _layers_mistakes(content, rule, place, columns)
    elif problem := range_problem(kind, content):
        yield Mistake(place, problem)
    else:
        yield from _end_mistakes(kind, content, rule, place, columns)


def _end_mistakes(
    kind: str, ends: list[Any], rule: Rule, place: KeyPath, columns: Columns
) -> Iterator[Mistake]:
    found = [mistake for end in ends for mistake in rule.check(end, place, columns)]
    if not found and kind != "int" and any(rule.check(float(ends[0]), place, columns)):
        text = f"'{kind}' draws fractions, but this takes whole numbers. Use 'int' or 'choice'."
        found = [Mistake(place, text)]
    yield from found[:1]


def _layers_mistakes(
    content: dict[str, Any], rule: Rule, place: KeyPath, columns: Columns
) -> Iterator[Mistake]:
    found = list(LAYERS.check(content, place, columns))
    if not found:
        width = next(options_of(content["width"]))
        sample = [width["int"][0] if is_space(width) else width]
        if any(rule.check(sample, place, columns)):
            found = [Mistake(place, "'layers' draws a list of sizes, which does not fit here.")]
    yield from found


def _expected(what: str, value: object, place: KeyPath) -> Mistake:
    hint = ""
    if isinstance(value, list) and value:
        hint = " To search over these values, write {choice: [...]}."
    elif isinstance(value, str) and value.lower() == "none" and "null" in what:
        hint = " Write null."
    return Mistake(place, f"Expected {what}, but found {shown(value)}.{hint}")


@dataclass(frozen=True)
class Number:
    title: str
    whole: bool = False
    least: float | None = None
    above: float | None = None
    below: float | None = None
    most: float | None = None
    nullable: bool = False

    def check(self, value: Any, place: KeyPath, columns: Columns) -> Iterator[Mistake]:
        if not (self.nullable if value is None else self._accepts(value)):
            words = ("at least", "above", "below", "at most")
            pairs = zip(words, self._bounds(), strict=True)
            bounds = " and ".join(f"{word} {bound}" for word, bound in pairs if bound is not None)
            what = f"{'a whole number' if self.whole else 'a number'} that is {bounds}"
            yield _expected(what + ", or null" * self.nullable, value, place)

    def schema(self, searchable: Searchable) -> Schema:
        kind = "integer" if self.whole else "number"
        words = ("minimum", "exclusiveMinimum", "exclusiveMaximum", "maximum")
        bounds = {w: b for w, b in zip(words, self._bounds(), strict=True) if b is not None}
        return {"type": [kind, "null"] if self.nullable else kind, **bounds}

    def _bounds(self) -> tuple[float | None, ...]:
        return self.least, self.above, self.below, self.most

    def _accepts(self, value: Any) -> bool:
        return (
            is_number(value)
            and (isinstance(value, int) or not self.whole)
            and (self.least is None or value >= self.least)
            and (self.above is None or value > self.above)
            and (self.below is None or value < self.below)
            and (self.most is None or value <= self.most)
        )


@dataclass(frozen=True)
class OneOf:
    title: str
    values: tuple[str, ...] | tuple[bool, ...]

    def check(self, value: Any, place: KeyPath, columns: Columns) -> Iterator[Mistake]:
        if isinstance(value, str) and isinstance(self.values[0], str):
            if value not in self.values:
                yield Mistake(place, f"{shown(value)} is unknown. {suggest(value, self.values)}")
        elif not any(value is known for known in self.values):
            yield _expected(" or ".join(map(shown, self.values)), value, place)

    def schema(self, searchable: Searchable) -> Schema:
        return {"enum": list(self.values)}


@dataclass(frozen=True)
class Text:
    title: str = "name"

    def check(self, value: Any, place: KeyPath, columns: Columns) -> Iterator[Mistake]:
        if not isinstance(value, str) or not value:
            yield _expected("a name", value, place)

    def schema(self, searchable: Searchable) -> Schema:
        return {"type": "string", "minLength": 1}


@dataclass(frozen=True)
class Anything:
    title: str = "value"

    def check(self, value: Any, place: KeyPath, columns: Columns) -> Iterator[Mistake]:
        for step, item in entries(value):
            yield from mistakes_in(item, self, (*place, step), columns)

    def schema(self, searchable: Searchable) -> Schema:
        return {}


@dataclass(frozen=True)
class Keywords:
    """A mapping. `others` is the rule for keys that are not `known`, or None to refuse them."""

    title: str
    known: Mapping[str, Rule] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    others: Rule | None = None

    def check(self, value: Any, place: KeyPath, columns: Columns) -> Iterator[Mistake]:
        if not isinstance(value, dict):
            keys = ", ".join(f"{key}: ..." for key in self.required or self.known or ["name"])
            yield _expected(f"a mapping such as {{{keys}}}", value, place)
            return
        for key in self.required:
            if key not in value:
                alike = get_close_matches(key, value.keys() - self.known.keys(), n=1)
                hint = f"Did you mean it by {alike[0]!r}?" if alike else "Add it."
                yield Mistake(place, f"The key {key!r} is missing. {hint}")
        for key, item in value.items():
            if rule := self.known.get(key, self.others):
                yield from mistakes_in(item, rule, (*place, key), columns)
            else:
                yield Mistake((*place, key), f"Unknown key. {suggest(key, self.known)}")

    def schema(self, searchable: Searchable) -> Schema:
        return {
            "type": "object",
            "properties": {key: searchable(rule) for key, rule in self.known.items()},
            "additionalProperties": searchable(self.others) if self.others else False,
            "required": list(self.required),
        }


@dataclass(frozen=True)
class ListOf:
    title: str
    item: Rule

    def check(self, value: Any, place: KeyPath, columns: Columns) -> Iterator[Mistake]:
        if not isinstance(value, list):
            yield Mistake(place, f"Expected a list, but found {shown(value)}. Put it in [ ].")
            return
        for index, item in enumerate(value):
            yield from mistakes_in(item, self.item, (*place, index), columns)

    def schema(self, searchable: Searchable) -> Schema:
        return {"type": "array", "items": searchable(self.item)}


@dataclass(frozen=True)
class ByColumn:
    """A mapping from the names of labels, or of inputs."""

    title: str
    item: Rule
    labels: bool

    def check(self, value: Any, place: KeyPath, columns: Columns) -> Iterator[Mistake]:
        role, names = ("label", columns.labels) if self.labels else ("input", columns.inputs)
        if not isinstance(value, dict):
            yield _expected(f"a mapping with an entry per {role}", value, place)
            return
        for name, item in value.items():
            if names is not None and name not in names:
                yield Mistake((*place, name), f"There is no such {role}. {suggest(name, names)}")
            else:
                yield from mistakes_in(item, self.item, (*place, name), columns)

    def schema(self, searchable: Searchable) -> Schema:
        return {"type": "object", "additionalProperties": searchable(self.item)}


@dataclass(frozen=True)
class Either:
    """A value that follows `special` if it `fits`, and `usual` otherwise."""

    title: str
    fits: Callable[[Any], bool]
    special: Rule
    usual: Rule

    def check(self, value: Any, place: KeyPath, columns: Columns) -> Iterator[Mistake]:
        return (self.special if self.fits(value) else self.usual).check(value, place, columns)

    def schema(self, searchable: Searchable) -> Schema:
        return {"anyOf": [self.special.schema(searchable), self.usual.schema(searchable)]}


@dataclass(frozen=True)
class Nullable:
    title: str
    rule: Rule

    def check(self, value: Any, place: KeyPath, columns: Columns) -> Iterator[Mistake]:
        return iter(()) if value is None else self.rule.check(value, place, columns)

    def schema(self, searchable: Searchable) -> Schema:
        return {"anyOf": [{"type": "null"}, self.rule.schema(searchable)]}


COUNT = Number("count", whole=True, least=1)
DEPTH = Number("depth", whole=True, least=0, most=MAX_LAYERS)
LAYERS = Keywords("layers", {"depth": DEPTH, "width": COUNT}, required=("depth", "width"))
