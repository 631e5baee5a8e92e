"""Mappings that other tuners read as search spaces, and that would pass for constants here.

They are refused only when a search begins, so a stored run that has such a constant still resumes.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from feedline.sweeps.settings.mistakes import KeyPath, Mistake, refusal
from feedline.sweeps.settings.spaces import entries, is_space

_ENDS = (("min", "max"), ("low", "high"), ("lower", "upper"))
_OPTIONS = ("values", "options")
_RANGES = ("range", "bounds", "logint", "lograndint", "qrandint", "int_uniform")
_DETAILS = {"distribution", "probabilities", "type", "log", "log_scale", "step", "q"}


def refuse_foreign_spaces(section: Mapping[str, Any], path: KeyPath) -> None:
    """Raise an ExperimentError that gives each one's spelling as a space, and as a constant."""
    if found := [m for key in section for m in _mistakes(section[key], (*path, key))]:
        raise refusal(found, "The experiment")


def _mistakes(value: Any, path: KeyPath) -> Iterator[Mistake]:
    if is_space(value) and "choice" in value:
        for index, option in enumerate(value["choice"]):
            if _meant_by(option) is None:  # Such an option is the way to write it as a constant.
                yield from _mistakes(option, (*path, "choice", index))
    elif (space := _meant_by(value)) is not None:
        text = f"To search this, write {json.dumps(space)}. To pass it as a constant, write "
        yield Mistake(path, f"{text}{json.dumps({'choice': [value]})}.")
    else:
        for step, item in entries(value):
            yield from _mistakes(item, (*path, step))


def _meant_by(value: Any) -> dict[str, Any] | None:
    """Return the space that is nearest to another tuner's."""
    if not isinstance(value, dict):
        return None
    keys = value.keys() - _DETAILS
    for name in _OPTIONS:
        if keys == {name} and isinstance(value[name], list):
            return {"choice": value[name]}
    candidates = [[value[low], value[high]] for low, high in _ENDS if keys == {low, high}]
    match candidates or [value[name] for name in _RANGES if keys == {name}]:
        case [[int() | float() as low, int() | float() as high]]:
            flagged = value.get("log") or value.get("log_scale")
            is_log = flagged or "log" in str(value.get("distribution"))
            is_whole = isinstance(low, int) and isinstance(high, int)
            return {"loguniform" if is_log else "int" if is_whole else "uniform": [low, high]}
    return None
