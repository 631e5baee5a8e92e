"""A mistake in an experiment, its place, and the one error that reports them all."""

import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice

from feedline.errors import ExperimentError

KeyPath = tuple[str | int, ...]
"""The keys and list positions that lead from the top of an experiment to a value."""

_MOST_SHOWN = 30
# Finding each one's nearest key takes time, and a file with more is no experiment at all.
MOST_SOUGHT = 200


@dataclass(frozen=True)
class Mistake:
    path: KeyPath
    text: str
    line: int | None = None
    """The line is given only where the path does not tell it, as for a duplicate key."""


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def shown(value: object) -> str:
    """Shorten a value for a message, and spell null, true and false as the file does."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return reprlib.repr(value)


def refusal(
    mistakes: Iterable[Mistake], source: str, lines: Mapping[KeyPath, int] = {}
) -> ExperimentError:
    """Return one error that lists the mistakes in the order of the file."""

    def line_of(mistake: Mistake) -> int:
        around = (mistake.path[:length] for length in range(len(mistake.path), -1, -1))
        return mistake.line or next((lines[path] for path in around if path in lines), 0)

    found = sorted(dict.fromkeys(islice(mistakes, MOST_SOUGHT)), key=line_of)
    at_least = "at least " if len(found) == MOST_SOUGHT else ""
    rows = [f"{source} has {at_least}{len(found)} mistake{'s' if len(found) > 1 else ''}:"]
    for mistake in found[:_MOST_SHOWN]:
        line = f"line {number}: " if (number := line_of(mistake)) else ""
        key = f"{dotted(mistake.path)}: " if mistake.path else ""
        rows.append(f"  {line}{key}{mistake.text}")
    if len(found) > _MOST_SHOWN:
        rows.append(f"  and {at_least}{len(found) - _MOST_SHOWN} more")
    return ExperimentError("\n".join(rows))
