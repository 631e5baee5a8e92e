"""YAML text, or a mapping from Python, as plain JSON values within fixed limits.

The values are built from the parser's events, not by PyYAML's constructor. That gives each its
line, finds duplicate keys, refuses an oversized file before expanding it, and avoids YAML 1.1's
guesses, by which `1e-4` is text, `007` is 7, `NO` is false and `12:30` is 750.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from os import PathLike, fspath
from typing import Any, NoReturn

import yaml

from feedline.search.settings.mistakes import KeyPath, Mistake, dotted, refusal, shown

MAX_BYTES = 8 << 20
MAX_VALUES = 500_000
MAX_DEPTH = 32

TOO_DEEP = f"Values are nested more than {MAX_DEPTH} deep, which is the limit."
TOO_MANY = f"There are more than {MAX_VALUES:,} values, which is the limit."

_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_NULLS = {"", "~", "null", "Null", "NULL"}
_FLAGS = {
    spelling: value
    for value, words in ((True, ("true", "yes", "on")), (False, ("false", "no", "off")))
    for word in words
    for spelling in (word, word.title(), word.upper())
}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_REAL = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(?:inf|nan)", re.IGNORECASE)
_LONGEST_INTEGER = 100


@dataclass
class Document:
    value: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    mistakes: list[Mistake] = field(default_factory=list)
    """Those that left the rest readable. Any other is raised at once."""


def scalar(text: str) -> Any:
    """What an unquoted `text` means where it is not a name.

    >>> [scalar(text) for text in ("1e-4", "010", "no", "~", "12:30", "2024-01-31")]
    [0.0001, 10, False, None, '12:30', '2024-01-31']
    """
    if text in _NULLS:
        return None
    if text in _FLAGS:
        return _FLAGS[text]
    if _INTEGER.fullmatch(text) and len(text) <= _LONGEST_INTEGER:
        return int(text)
    if _REAL.fullmatch(text):
        return float(text)
    return float(text.replace(".", "")) if _NOT_FINITE.fullmatch(text) else text


def _holds_a_name(place: KeyPath) -> bool:
    """Whether a value keeps its spelling. `DataSpec` converts those that it needs as numbers."""
    match place:
        case ("data", "split", "validation" | "test") | ("data", "inputs", _, "params", *_):
            return False
        case ("data", "inputs", int(), _, "params", *_):
            return False
    return place[:1] == ("data",)


def _value_mistakes(value: object, place: KeyPath) -> Iterator[Mistake]:
    if isinstance(value, float) and not math.isfinite(value):
        yield Mistake(place, f"{value} is not a finite number.")


def _key_mistakes(key: object, place: KeyPath) -> Iterator[Mistake]:
    if place[:2] == ("model", "params") and type(key) in (int, float):
        yield Mistake(
            (*place, str(key)),
            f"Keys reach the model as text. Write '{key}' in quotes, or use a list.",
        )


@dataclass(frozen=True)
class _Built:
    value: Any
    count: int = 1
    depth: int = 0


class _Reader:
    def __init__(self, text: str, source: str) -> None:
        self.document = Document()
        self._source = source
        self._events: Iterator[Any] = yaml.parse(text, Loader=_PARSER)
        self._anchors: dict[str, _Built] = {}
        self._count = 0

    def read(self) -> Document:
        starts = (event for event in self._events if isinstance(event, yaml.DocumentStartEvent))
        if next(starts, None):
            self.document.value = self._node(next(self._events), (), 0).value
        for start in starts:
            if _scalar_text(next(self._events)) != "":
                self._refuse(start, "A second YAML document starts here. Keep one per file.")
        return self.document

    def _refuse(self, event: Any, text: str) -> NoReturn:
        raise refusal([Mistake((), text, _line(event))], self._source)

    def _node(self, event: Any, place: KeyPath, depth: int) -> _Built:
        self.document.lines.setdefault(place, _line(event))
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        if depth > MAX_DEPTH:
            self._refuse(event, TOO_DEEP)
        before = self._count
        self._count += 1
        if self._count > MAX_VALUES:
            self._refuse(event, TOO_MANY)
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            text = f"The tag {event.tag!r} is not supported. Write a plain value."
            self.document.mistakes.append(Mistake(place, text))
        value, height = (
            (self._scalar(event, place), 0)
            if isinstance(event, yaml.ScalarEvent)
            else self._list(place, depth)
            if isinstance(event, yaml.SequenceStartEvent)
            else self._mapping(place, depth)
        )
        built = _Built(value, self._count - before, height)
        if event.anchor:
            self._anchors[event.anchor] = built
        return built

    def _alias(self, event: Any, depth: int) -> _Built:
        if event.anchor not in self._anchors:
            name = event.anchor
            self._refuse(
                event, f"*{name} needs a complete &{name} above it. Quote it if it is text."
            )
        built = self._anchors[event.anchor]
        self._count += built.count
        if self._count > MAX_VALUES:
            self._refuse(event, f"{TOO_MANY} An alias counts as all that it stands for.")
        if depth + built.depth > MAX_DEPTH:
            self._refuse(event, TOO_DEEP)
        return built

    def _scalar(self, event: Any, place: KeyPath) -> Any:
        if event.style or event.tag:
            return event.value
        if _holds_a_name(place):
            absent = event.value in _NULLS and (isinstance(place[-1], str) or not event.value)
            return None if absent else event.value
        value = scalar(event.value)
        self.document.mistakes.extend(_value_mistakes(value, place))
        return value

    def _list(self, place: KeyPath, depth: int) -> tuple[Any, int]:
        items: list[_Built] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._node(event, (*place, len(items)), depth + 1))
        return [item.value for item in items], 1 + max((item.depth for item in items), default=0)

    def _mapping(self, place: KeyPath, depth: int) -> tuple[Any, int]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        height = 0
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = _scalar_text(event)
            if key is None:
                self._refuse(event, "A key must be a name. Quote it if it is one.")
            first = self.document.lines.setdefault((*place, key), _line(event))
            item = self._node(next(self._events), (*place, key), depth + 1)
            height = max(height, item.depth)
            if key == "<<" and not event.style:
                for base in item.value if isinstance(item.value, list) else [item.value]:
                    if not isinstance(base, dict):
                        self._refuse(event, f"'<<' merges mappings, but got {shown(base)}.")
                    merged = base | merged
            elif key in own:
                text = f"Duplicate key: it is also on line {first}. Keep one."
                self.document.mistakes.append(Mistake((*place, key), text, _line(event)))
            else:
                own[key] = item.value
                if not event.style:
                    self.document.mistakes.extend(_key_mistakes(scalar(key), place))
        return merged | own, height + 1


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _scalar_text(event: Any) -> str | None:
    return event.value if isinstance(event, yaml.ScalarEvent) else None


def from_yaml(text: str, source: str) -> Document:
    """Read `text`. `source` names it in errors."""
    try:
        return _Reader(text, source).read()
    except yaml.MarkedYAMLError as error:
        mark, opened = error.problem_mark, error.context_mark
        line = mark.line + 1 if mark else None
        problem = f"This is not valid YAML: {error.problem}"
        if opened and opened.line + 1 != line:
            problem += f", {error.context} that starts on line {opened.line + 1}"
        tabbed = mark and "\t" in "".join(text.split("\n")[mark.line : mark.line + 1])
        advice = "Indent with spaces, not tabs" if tabbed else "Check indentation, brackets, quotes"
        raise refusal([Mistake((), f"{problem}. {advice}.", line)], source) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, text.find(chr(error.character))) + 1
        problem = f"The control character {chr(error.character)!r} is not valid YAML. Remove it."
        raise refusal([Mistake((), problem, line)], source) from None


def from_python(mapping: object) -> Document:
    """Copy `mapping`, making lists of tuples, ranges and arrays, and text of paths."""
    document = Document()
    count = 0

    def copy(value: Any, place: KeyPath) -> Any:
        nonlocal count
        count += 1
        if len(place) > MAX_DEPTH or count > MAX_VALUES:
            raise refusal([Mistake(place[:2], TOO_MANY if count > MAX_VALUES else TOO_DEEP)])
        if hasattr(value, "tolist") and not isinstance(value, type):
            value = value.tolist()
        if isinstance(value, Mapping):
            copied: dict[str, Any] = {}
            for key, item in value.items():
                name = shown(key) if isinstance(key, bool) else str(key)
                document.mistakes.extend(_key_mistakes(key, place))
                if name in copied:
                    document.mistakes.append(Mistake((*place, name), "Duplicate key. Keep one."))
                copied[name] = copy(item, (*place, name))
            return copied
        if isinstance(value, list | tuple | range):
            return [copy(item, (*place, index)) for index, item in enumerate(value)]
        if isinstance(value, PathLike):
            return fspath(value)
        if value is None or isinstance(value, str | int | float):
            document.mistakes.extend(_value_mistakes(value, place))
        elif not _holds_a_name(place):
            text = (
                f"{shown(value)} cannot be saved with the run. Give {dotted(place[-1:]) or 'it'} "
                "as numbers, text, true or false, None, or lists and dicts of those."
            )
            document.mistakes.append(Mistake(place, text))
        return value

    document.value = copy(mapping, ())
    return document
