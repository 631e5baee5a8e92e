"""A mistake in an experiment, where it lies, and the one error that reports them all."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice

from feedline.errors import ExperimentError

KeyPath = tuple[str | int, ...]
"""The keys and list positions that lead from the top of an experiment to a value."""

_MOST_SHOWN = 30
# Finding each one's nearest key takes time, and a file with more is no experiment at all.
_MOST_SOUGHT = 200


@dataclass(frozen=True)
class Mistake:
    place: KeyPath
    text: str
    line: int | None = None
    """Given only where the place does not tell it, as for the second of two equal keys."""


def dotted(place: KeyPath) -> str:
    return ".".join(map(str, place))


def shown(value: object) -> str:
    """A value for a message: short, and with the file's spelling of null, true and false."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return reprlib.repr(value)


def line_at(place: KeyPath, lines: Mapping[KeyPath, int]) -> int | None:
    """The line of `place`, or of the nearest thing around it that the file spells out."""
    while place and place not in lines:
        place = place[:-1]
    return lines.get(place)


def refusal(
    mistakes: Iterable[Mistake], source: str = "The experiment", lines: Mapping[KeyPath, int] = {}
) -> ExperimentError:
    """One error that lists the mistakes in the order of the file."""
    found = list(dict.fromkeys(islice(mistakes, _MOST_SOUGHT)))
    at_least = "at least " * (len(found) == _MOST_SOUGHT)
    placed = [(mistake.line or line_at(mistake.place, lines), mistake) for mistake in found]
    placed.sort(key=lambda pair: pair[0] or 0)
    rows = [f"{source} has {at_least}{len(found)} mistake{'s' if len(found) > 1 else ''}:"]
    for line, mistake in placed[:_MOST_SHOWN]:
        where = [f"line {line}"] * (line is not None) + [dotted(mistake.place)] * bool(
            mistake.place
        )
        rows.append("  " + ": ".join([*where, mistake.text]))
    if len(found) > _MOST_SHOWN:
        rows.append(f"  and {at_least}{len(found) - _MOST_SHOWN} more")
    return ExperimentError("\n".join(rows))
