"""Searched values of any kind as numbers or as a few levels, which can be drawn and weighed."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from optuna.distributions import FloatDistribution

from feedline.common.formatting import brief_names, short
from feedline.sweeps.runs.study import TrialRecord
from feedline.sweeps.search.optuna_bridge import distributions_of
from feedline.sweeps.settings.spaces import SearchSpace

MOST_LEVELS = 12


@dataclass(frozen=True)
class Parameter:
    name: str
    values: dict[TrialRecord, float]
    """Each trial that has the parameter maps to its number, or to an index into `levels`."""
    levels: list[str] | None = None
    log: bool = False

    def spell(self, value: float) -> str:
        return short(value) if self.levels is None else self.levels[int(value)]


def spell(value: Any) -> str:
    """Write a parameter's value as text. None is a value like any other.

    >>> spell(None), spell({"name": "SGD"}), spell({"name": "SGD", "momentum": 0.9})
    ('null', 'SGD', 'SGD momentum=0.9')
    """
    if isinstance(value, dict) and "name" in value:
        keywords = (f"{key}={spell(item)}" for key, item in value.items() if key != "name")
        return " ".join([spell(value["name"]), *keywords])
    return "null" if value is None else short(value)


def short_names(records: Sequence[TrialRecord]) -> dict[str, str]:
    """Shorten each searched name. An augmentation's keeps its column and its index."""
    names = brief_names(list(dict.fromkeys(name for record in records for name in record.params)))
    return {
        name: name.removeprefix("train.") if name.startswith("train.augment.") else brief
        for name, brief in names.items()
    }


def parameters_of(records: Sequence[TrialRecord], space: SearchSpace) -> list[Parameter]:
    """Return the parameters that vary among `records`."""
    found: list[Parameter] = []
    for name, brief in short_names(records).items():
        values = {record: record.params[name] for record in records if name in record.params}
        found += _views(brief, values, _range_of(values, space))
    return [parameter for parameter in found if len(set(parameter.values.values())) > 1]


def _range_of(values: dict[TrialRecord, Any], space: SearchSpace) -> FloatDistribution | None:
    """Find the continuous range that the values come from. A pick's key may not be their name."""
    record = next((record for record in values if isinstance(values[record], float)), None)
    if record is None:
        return None
    ranges = (
        distribution
        for key, distribution in distributions_of(record, space).items()
        if isinstance(distribution, FloatDistribution) and record.all_picks[key] == values[record]
    )
    return next(ranges, None)


def _views(
    name: str, values: dict[TrialRecord, Any], drawn_from: FloatDistribution | None = None
) -> Iterator[Parameter]:
    numbers = {record: value for record, value in values.items() if _is_number(value)}
    many = len(set(map(json.dumps, values.values()))) > MOST_LEVELS
    if numbers and (drawn_from or many):
        log = bool(drawn_from and drawn_from.log) and min(numbers.values()) > 0
        if len(numbers) < len(values):  # Such as a choice between null and a range.
            yield _levelled(name, values | dict.fromkeys(numbers, "a number"))
            name += " (value)"
        yield Parameter(name, numbers, log=log)
    elif many and all(isinstance(value, list) for value in values.values()):
        yield from _views(f"{name} (length)", {record: len(v) for record, v in values.items()})
        if all(_is_number(item) for value in values.values() for item in value):
            yield from _views(f"{name} (mean)", {r: fmean(v) for r, v in values.items() if v})
        else:
            yield _levelled(name, values)
    else:
        yield _levelled(name, values)


def _levelled(name: str, values: dict[TrialRecord, Any]) -> Parameter:
    distinct = {json.dumps(value): value for value in values.values()}
    ordered = sorted(distinct, key=lambda key: _order(distinct[key]))
    index_of = {key: index for index, key in enumerate(ordered)}
    indices: dict[TrialRecord, float] = {
        record: index_of[json.dumps(v)] for record, v in values.items()
    }
    return Parameter(name, indices, [spell(distinct[key]) for key in ordered])


def _order(value: Any) -> tuple[int, list[float], str]:
    items = value if isinstance(value, list) else [value]
    return (len(items), items, "") if all(map(_is_number, items)) else (0, [], spell(value))


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
