"""Writing settings on one line, and listing what changed between two sets of them."""

import re
from collections.abc import Container, Iterator
from typing import Any

import yaml

from feedline.sweeps.settings.document import scalar
from feedline.sweeps.settings.mistakes import KeyPath, dotted
from feedline.sweeps.settings.sections import SweepSettings
from feedline.sweeps.settings.spaces import SearchSpace, is_space

# YAML allows a key 1,024 characters unless '?' marks it, and an escape takes up to 10.
LONGEST_KEY = 100

_PLAIN = re.compile(r"[^\W\d][\w./-]*(?:[ :][\w./-]+)*")
_ABSENT = object()
# These settings decide no trial's result, so a run may be resumed with others.
_FREE_TO_CHANGE = {
    ("version",),
    ("resources",),
    *(("search", key) for key in ("trials", "time", "trial_timeout", "keep")),
}


def _key(key: str) -> str:
    return f"? {inline(key)}" if len(key) > LONGEST_KEY else inline(key)


def inline(value: Any) -> str:
    """Write `value` as YAML on one line. Text is quoted unless all readers take it for text.

    >>> print(inline({"lr": [1e-05, 0.1], "columns": ["age", "no", "007", "a, b"]}))
    {lr: [1.0e-05, 0.1], columns: [age, "no", "007", "a, b"]}
    """
    if isinstance(value, dict):
        pairs = (f"{_key(key)}: {inline(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(inline, value)) + "]"
    if isinstance(value, str) and _PLAIN.fullmatch(value) and scalar(value) == value:
        return value
    style = '"' if isinstance(value, str) else None
    text = yaml.safe_dump(value, default_style=style, allow_unicode=True, width=float("inf"))
    return text.partition("\n")[0]


def changes(
    before: SweepSettings,
    now: SweepSettings,
    *,
    free: Container[KeyPath],
    ordered: Container[KeyPath] = (),
) -> list[str]:
    """Return one line per change that results depend on, such as `train.epochs: 10, now 20`.

    The settings in `free` may differ. So may the order of keys, except in the mappings `ordered`
    and in a grid, whose order numbers the trials.
    """

    def compare(old: Any, new: Any, path: KeyPath) -> Iterator[str]:
        if path in free or path in _FREE_TO_CHANGE:
            return
        if all(isinstance(side, dict) and not is_space(side) for side in (old, new)):
            for key in old | new:
                yield from compare(old.get(key, _ABSENT), new.get(key, _ABSENT), (*path, key))
            if path in ordered and old.keys() == new.keys():
                yield from _reordered(dotted(path), list(old), list(new))
        elif old != new:
            was, value = ("not given" if side is _ABSENT else inline(side) for side in (old, new))
            yield f"{dotted(path)}: {was}, now {value}"

    found = list(compare(before.to_dict(), now.to_dict(), ()))
    if not found and now.search.sampler == "grid":
        return _reordered("the grid", _axes(before.space), _axes(now.space))
    return found


def _axes(space: SearchSpace) -> list[str]:
    return list(dict.fromkeys(key for point in space.corner_points() for key in point.picks))


def _reordered(what: str, old: list[str], new: list[str]) -> list[str]:
    return [] if old == new else [f"the order of {what}: {inline(old)}, now {inline(new)}"]
