"""Reading a YAML file, or a mapping from Python, as plain JSON values within fixed limits.

The values are built from YAML's nodes, not by PyYAML's constructor. That gives each its line, finds
duplicate keys, and avoids YAML 1.1's guesses, by which `1e-4` is text, `007` is 7, `NO` is false
and `12:30` is 750.
"""

import codecs
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import yaml
from yaml.composer import Composer

from feedline.errors import ExperimentError
from feedline.sweeps.settings.mistakes import KeyPath, Mistake, dotted, refusal, shown

MAX_BYTES = 8 << 20
MAX_VALUES = 500_000
MAX_DEPTH = 32

_TOO_DEEP = f"Values are nested more than {MAX_DEPTH} deep, which is the limit."
_TOO_MANY = f"There are more than {MAX_VALUES:,} values, which is the limit."

_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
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


KeepsSpelling = Callable[[KeyPath], bool]
"""Tells whether the value at a path is a name, which stays text even if it looks like a number."""


@dataclass
class Document:
    source: str
    """Errors call the document by this name."""
    value: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    numeric_keys: list[KeyPath] = field(default_factory=list)
    """These keys were written as numbers, and became text like all others."""
    mistakes: list[Mistake] = field(default_factory=list)
    """These mistakes left the rest readable. Any other is raised at once."""

    def line_of(self, key: str) -> int | None:
        """Return the line of a dotted key such as `train.optimizer.name`.

        For a key that the file does not spell out, as under a choice, it is the line of the nearest
        one around it, and None if the whole section is left to its defaults.
        """
        lines = {dotted(path): line for path, line in self.lines.items() if path}
        while key and key not in lines:
            key = key.rpartition(".")[0]
        return lines.get(key)


def scalar(text: str) -> Any:
    """Return what an unquoted `text` means where it is not a name.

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


def _finite(value: Any, path: KeyPath, document: Document) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        document.mistakes.append(Mistake(path, f"{value} is not a finite number."))
    return value


def _unreadable(where: Any, problem: str, source: str) -> ExperimentError:
    return refusal([Mistake((), problem, where.start_mark.line + 1)], source)


class _Alias(yaml.Node):
    """An alias has a line of its own. Its value is the node that it stands for."""


class _BoundedComposer(_SafeLoader, Composer):  # type: ignore[misc]
    """Composes nodes within the limits, in Python: deep nesting would crash the C composer."""

    def __init__(self, text: str, source: str) -> None:
        _SafeLoader.__init__(self, text)
        self._source = source
        self._anchored: dict[str, tuple[yaml.Node, int, int]] = {}
        self._count = self._depth = self._deepest = 0

    def get_single_node(self) -> yaml.Node | None:
        root = Composer.get_node(self) if Composer.check_node(self) else None
        while Composer.check_node(self):
            start = self.peek_event()
            if (extra := self.compose_document()) and extra.value != "":
                problem = "A second YAML document starts here. Keep one per file."
                raise _unreadable(start, problem, self._source)
        return root

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            if (name := event.anchor) not in self._anchored:
                problem = f"*{name} needs a complete &{name} above it. Quote it if it is text."
                raise _unreadable(event, problem, self._source)
            node, count, height = self._anchored[name]
            self._admit(event, count, height, " An alias counts as all that it stands for.")
            return _Alias("", node, self.get_event().start_mark, None)

        before, deepest_before, self._deepest = self._count, self._deepest, 0
        is_key = isinstance(parent, yaml.MappingNode) and index is None
        self._admit(event, count=0 if is_key else 1, height=0)
        self.anchors = {}  # YAML lets an anchor be defined again, which PyYAML would refuse.
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        node.tag = event.tag  # A node has a tag only if one is written.
        if event.anchor:
            self._anchored[event.anchor] = node, self._count - before, self._deepest - self._depth
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _admit(self, event: yaml.Event, count: int, height: int, note: str = "") -> None:
        self._count += count
        self._deepest = max(self._deepest, self._depth + height)
        if self._count > MAX_VALUES:
            raise _unreadable(event, _TOO_MANY + note, self._source)
        if self._deepest > MAX_DEPTH:
            raise _unreadable(event, _TOO_DEEP, self._source)


def from_yaml(text: str, source: str, keeps_spelling: KeepsSpelling = lambda _: False) -> Document:
    """Read `text`. `source` names it in errors."""
    document = Document(source)
    values: dict[yaml.Node, Any] = {}

    def build(node: Any, path: KeyPath) -> Any:
        document.lines.setdefault(path, node.start_mark.line + 1)
        node = node.value if isinstance(node, _Alias) else node
        if node not in values:
            if node.tag not in (None, "tag:yaml.org,2002:str"):
                problem = f"The tag {node.tag!r} is not supported. Write a plain value."
                document.mistakes.append(Mistake(path, problem))
            values[node] = convert(node, path)
        return values[node]

    def convert(node: Any, path: KeyPath) -> Any:
        if isinstance(node, yaml.MappingNode):
            return mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            return [build(item, (*path, index)) for index, item in enumerate(node.value)]
        if node.style or node.tag:
            return node.value
        if keeps_spelling(path):
            absent = node.value in _NULLS and (isinstance(path[-1], str) or not node.value)
            return None if absent else node.value
        return _finite(scalar(node.value), path, document)

    def mapping(node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, item in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _unreadable(key, "A key must be a name. Quote it if it is one.", source)
            inner, line = (*path, key.value), key.start_mark.line + 1
            first = document.lines.setdefault(inner, line)
            value = build(item, inner)
            if key.value == "<<" and not key.style:
                for base in value if isinstance(value, list) else [value]:
                    if not isinstance(base, dict):
                        problem = f"'<<' merges mappings, but got {shown(base)}."
                        raise _unreadable(key, problem, source)
                    merged = base | merged
            elif key.value in own:
                problem = f"Duplicate key: it is also on line {first}. Keep one."
                document.mistakes.append(Mistake(inner, problem, line))
            else:
                own[key.value] = value
                if not key.style and type(scalar(key.value)) in (int, float):
                    document.numeric_keys.append(inner)
        return merged | own

    if (root := _compose(text, source)) is not None:
        document.value = build(root, ())
    return document


def _compose(text: str, source: str) -> Any:
    loader: Any = partial(_BoundedComposer, source=source)
    try:
        return yaml.compose(text, loader)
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


def from_file(
    path: Path, keeps_spelling: KeepsSpelling = lambda _: False, *, if_too_large: str = ""
) -> Document:
    """Read a YAML or JSON file. `if_too_large` is the advice for one beyond the limit."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ExperimentError(f"Cannot read the experiment {path}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        problem = f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for an experiment file."
        raise ExperimentError(f"{problem} {if_too_large}".rstrip())
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ExperimentError(f"{path}, line {line}, is not UTF-8. Save it as UTF-8.") from None
    return from_yaml(text, str(path), keeps_spelling)


def from_python(mapping: object, keeps_spelling: KeepsSpelling = lambda _: False) -> Document:
    """Copy `mapping`, making lists of tuples, ranges and arrays, and text of paths."""
    document = Document("The experiment")
    count = 0

    def copy(value: Any, path: KeyPath) -> Any:
        nonlocal count
        count += 1
        if len(path) > MAX_DEPTH or count > MAX_VALUES:
            problem = _TOO_MANY if count > MAX_VALUES else _TOO_DEEP
            raise refusal([Mistake(path[:2], problem)], document.source)
        if hasattr(value, "tolist") and not isinstance(value, type):
            value = value.tolist()
        if isinstance(value, Mapping):
            copied: dict[str, Any] = {}
            for key, item in value.items():
                name = shown(key) if isinstance(key, bool) else str(key)
                if type(key) in (int, float):
                    document.numeric_keys.append((*path, name))
                if name in copied:
                    document.mistakes.append(Mistake((*path, name), "Duplicate key. Keep one."))
                copied[name] = copy(item, (*path, name))
            return copied
        if isinstance(value, list | tuple | range):
            return [copy(item, (*path, index)) for index, item in enumerate(value)]
        if isinstance(value, timedelta) and path[:1] == ("search",):
            return value.total_seconds()
        if isinstance(value, PathLike):
            return fspath(value)
        if value is None or isinstance(value, str | int | float):
            return _finite(value, path, document)
        if not keeps_spelling(path):
            text = (
                f"{shown(value)} cannot be saved with the run. Give {dotted(path[-1:]) or 'it'} "
                "as numbers, text, true or false, None, or lists and dicts of those."
            )
            document.mistakes.append(Mistake(path, text))
        return value

    document.value = copy(mapping, ())
    return document
