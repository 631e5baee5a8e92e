"""Checking settings in which any value may be a search space.

Their model declares constants only. Each space is therefore replaced by samples of what it can
yield, pydantic checks those, and its errors are traced back to where the file has them.
"""

from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from feedline.sweeps.settings.messages import reworded_setting
from feedline.sweeps.settings.mistakes import KeyPath, Mistake, shown
from feedline.sweeps.settings.sections import Count, Depth, Settings
from feedline.sweeps.settings.spaces import (
    DETAILS,
    KINDS,
    RANGES,
    entries,
    is_space,
    kind_and_content,
)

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

# Stands for a space with a mistake in its notation, which needs no second message.
_MALFORMED = object()


class LayerSizes(Settings):
    """A list of layer sizes."""

    model_config = ConfigDict(strict=True, use_attribute_docstrings=False)

    depth: Depth
    width: Count


@dataclass(frozen=True)
class Searchable:
    """A section of an experiment in which any value may be a search space."""

    path: KeyPath
    model: type[BaseModel] | None = None
    """This model checks the section's constants. Without one, any key and any value will do."""
    names: Mapping[str, Collection[str]] = field(default_factory=dict)
    """These names of the user's may be keys. They are listed by the role given to `name_of`."""
    passed_to: str | None = None
    """If the values go to the user's code, such as "the model", numbers as keys are refused."""

    def mistakes(self, section: dict[str, Any]) -> Iterator[Mistake]:
        names = {name for role in self.names.values() for name in role}
        for key, value in section.items():
            yield from _notation_mistakes(value, (*self.path, key), names)
        if self.model is None:
            return
        reported = set()
        for sample in _samples_of_parts(section, self.path, names):
            try:
                self.model.model_validate(sample.value, context=self.names)
            except ValidationError as error:
                for detail in error.errors():
                    mistake = sample.mistake(detail, self.model)
                    if mistake and mistake.path not in reported:
                        reported.add(mistake.path)
                        yield mistake


def _notation_mistakes(value: Any, path: KeyPath, names: Container[str]) -> Iterator[Mistake]:
    if mistake := notation_mistake(value, path, names):
        yield mistake
    elif is_space(value) and "layers" in value:
        yield from Searchable((*path, "layers"), LayerSizes).mistakes(value["layers"])
    else:
        for step, item in entries(value):
            yield from _notation_mistakes(item, (*path, step), names)


@dataclass(frozen=True)
class _Sample:
    """A value without spaces that a setting can take."""

    value: Any
    written: Any
    """The file has this in its place, at `path`, which may be under a choice."""
    path: KeyPath
    parts: Mapping[str | int, "_Sample"] = field(default_factory=dict)
    misfit: str | None = None
    """This is the message if the value is refused, since the file does not spell it out."""

    def mistake(self, detail: ErrorDetails, model: type[BaseModel]) -> Mistake | None:
        """Trace pydantic's error in this sample back to the file."""
        sample, steps = self, []
        for step in detail["loc"]:
            if step in sample.parts:  # Other steps are a union's tags, or a key that is missing.
                parent, sample = sample, sample.parts[step]
                steps.append(step)
        if detail["type"] == "extra_forbidden" or detail["loc"][-1:] == ("[key]",):
            sample = _Sample(None, None, (*parent.path, steps[-1]))
        if sample.value is _MALFORMED:
            return None
        text = sample.misfit or reworded_setting(detail, model, tuple(steps), sample.written)
        return Mistake(sample.path, text)


def _samples(value: Any, path: KeyPath, names: Container[str]) -> list[_Sample]:
    """Return each option of a choice, and the ends of a range."""
    if notation_mistake(value, path, names):
        return [_Sample(_MALFORMED, value, path)]
    if not is_space(value):
        return list(_samples_of_parts(value, path, names))
    kind, content = kind_and_content(value)
    inner = (*path, kind)
    if kind == "choice":
        options = (_samples(option, (*inner, index), names) for index, option in enumerate(content))
        return [sample for option in options for sample in option]
    if kind == "layers":
        if any(_notation_mistakes(value, path, names)):
            return [_Sample(_MALFORMED, value, path)]
        misfit = "'layers' draws a list of sizes, which does not fit here."
        widths = _samples(content["width"], inner, names)
        return [_Sample([width.value], value, inner, misfit=misfit) for width in widths]
    samples = [_Sample(end, end, inner) for end in content]
    if kind != "int":
        misfit = f"'{kind}' draws fractions, but this takes whole numbers. Use 'int' or 'choice'."
        samples.append(_Sample(float(content[0]), value, inner, misfit=misfit))
    return samples


def _samples_of_parts(value: Any, path: KeyPath, names: Container[str]) -> Iterator[_Sample]:
    """Yield as few versions of `value` as hold every sample of each part, not all combinations."""
    samples = {step: _samples(item, (*path, step), names) for step, item in entries(value)}
    if not samples:
        yield _Sample(value, value, path)
    for number in range(max(map(len, samples.values()), default=0)):
        parts = {step: own[number % len(own)] for step, own in samples.items()}
        values = {step: part.value for step, part in parts.items()}
        constant = values if isinstance(value, dict) else list(values.values())
        yield _Sample(constant, value, path, parts)


def notation_mistake(value: object, path: KeyPath, names: Container[str]) -> Mistake | None:
    """Return what is wrong with `value` itself as a space. Keys in `names` are the user's own."""
    if not is_space(value):
        return _near_miss(value, path, names)
    kind, content = kind_and_content(value)
    if kind == "choice" and not content:
        return Mistake((*path, kind), "There is nothing to choose from. List at least one value.")
    if kind in RANGES and (problem := _range_problem(kind, content)):
        return Mistake((*path, kind), problem)
    for key in filter(value.__contains__, DETAILS):
        if problem := _detail_problem(value, key):
            return Mistake((*path, key), problem)
    return None


def _near_miss(value: object, path: KeyPath, names: Container[str]) -> Mistake | None:
    """Find a mapping that was evidently meant as a space, and must not pass as a constant."""
    if not isinstance(value, dict):
        return None
    for key, content in value.items():
        if key in names:
            continue
        if len(value) > 1 and is_space({key: content}) and key != "layers":
            allowed = (key, *DETAILS) if key in RANGES else (key,)
            others = ", ".join(repr(other) for other in value if other not in allowed)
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


def _detail_problem(space: dict[str, Any], key: str) -> str | None:
    (kind, (low, _)), found = kind_and_content(space), space[key]
    if key == "step":
        if kind == "loguniform" or space.get("log") is True:
            return "A range on a log scale takes no step. Drop one, or use 'choice'."
        if not _is_number(found) or found <= 0 or (kind == "int" and not isinstance(found, int)):
            noun = "whole number" if kind == "int" else "number"
            return f"Expected a {noun} above 0, but found {shown(found)}."
    elif kind != "int":
        return f"For fractions, drop 'log' and write {_FORMS['loguniform']}."
    elif not isinstance(found, bool):
        return f"Expected true or false, but found {shown(found)}."
    elif found and low < 1:
        return f"The low end is {low}, but a log scale needs at least 1. Raise it."
    return None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
