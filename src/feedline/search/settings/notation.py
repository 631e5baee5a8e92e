"""Checking that a search space is written correctly, whatever setting it stands for."""

from collections.abc import Container
from difflib import get_close_matches
from typing import Any

from feedline.search.settings.mistakes import KeyPath, Mistake, shown
from feedline.search.spaces import KINDS, RANGES, is_space

_FORMS = {
    "choice": "{choice: [a, b, ...]}",
    "uniform": "{uniform: [low, high]}",
    "loguniform": "{loguniform: [low, high]}",
    "int": "{int: [low, high]}",
    "layers": "{layers: {depth: ..., width: ...}}",
}
# Spellings from other tuners. "int" is too short to match by likeness: "init" is a fair name.
_ALIASES = {
    "categorical": "choice",
    "grid": "choice",
    "grid_search": "choice",
    "float": "uniform",
    "int": "int",
    "itn": "int",
    "ints": "int",
    "integer": "int",
    "randint": "int",
}


def notation_mistake(value: object, path: KeyPath, names: Container[str]) -> Mistake | None:
    """Return what is wrong with `value` itself as a space. Keys in `names` are the user's own."""
    if not is_space(value):
        return _near_miss(value, path, names)
    [(kind, content)] = value.items()
    if kind == "choice" and not content:
        return Mistake((*path, kind), "There is nothing to choose from. List at least one value.")
    if kind in RANGES and (problem := _range_problem(kind, content)):
        return Mistake((*path, kind), problem)
    return None


def _near_miss(value: object, path: KeyPath, names: Container[str]) -> Mistake | None:
    """Find a mapping that was evidently meant as a space, and must not pass as a constant."""
    if not isinstance(value, dict):
        return None
    for key, content in value.items():
        if key in names:
            continue
        if len(value) > 1 and is_space({key: content}) and key != "layers":
            others = ", ".join(repr(other) for other in value if other != key)
            return Mistake(path, f"A search space has one key, as in {_FORMS[key]}: drop {others}.")
        if len(value) == 1 and key in KINDS and key != "layers":
            return Mistake((*path, key), f"Found {shown(content)}. Write {_FORMS[key]}.")
        if len(value) == 1 and (kind := _kind_meant(key)) and is_space({kind: content}):
            return Mistake((*path, key), f"There is no such search space. Did you mean {kind!r}?")
    return None


def _kind_meant(key: str) -> str | None:
    alike = get_close_matches(key.lower(), set(KINDS) - {"int"}, n=1, cutoff=0.8)
    return alike[0] if alike else _ALIASES.get(key.lower())


def _range_problem(kind: str, ends: list[Any]) -> str | None:
    if len(ends) != 2 or not all(map(_is_number, ends)):
        return f"Found {shown(ends)}. Give two numbers, as in {_FORMS[kind]}, or use 'choice'."
    low, high = ends
    if kind == "int" and not (isinstance(low, int) and isinstance(high, int)):
        return f"The ends {low} and {high} must be whole numbers. For fractions, use 'uniform'."
    if low > high:
        return f"The low end {low} is above the high end {high}. Swap them."
    if kind == "loguniform" and low <= 0:
        return f"The low end is {low}, but both must be above 0. Raise it, or use 'uniform'."
    return None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
