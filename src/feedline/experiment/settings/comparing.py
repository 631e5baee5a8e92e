"""What changed between two experiments, as far as a run's results depend on it."""

from collections.abc import Iterator
from typing import Any

from feedline.experiment.settings.experiment import Experiment
from feedline.experiment.settings.writing import inline
from feedline.search.settings.mistakes import KeyPath, dotted
from feedline.search.spaces import is_space

_FREE_TO_CHANGE = {("data", "path"), ("search", "trials"), ("resources",), ("version",)}
_ABSENT = object()


def differences(before: Experiment, now: Experiment) -> list[str]:
    """One line per changed setting, such as `train.epochs: 10, now 20`.

    `data.path`, `search.trials` and `resources` may differ. So may the order of keys, except where
    it matters: that of columns, and of what a grid runs through.
    """
    found = list(_changes(before.to_dict(), now.to_dict(), ()))
    if not found and before.search.sampler == "grid":
        old, new = _searched(before), _searched(now)
        if old != new:
            found.append(f"the order of the grid: {inline(old)}, now {inline(new)}")
    return found


def _searched(experiment: Experiment) -> list[str]:
    return list(
        dict.fromkeys(key for point in experiment.space.corner_points() for key in point.picks)
    )


def _changes(old: Any, new: Any, place: KeyPath) -> Iterator[str]:
    if place in _FREE_TO_CHANGE:
        return
    if all(isinstance(side, dict) and not is_space(side) for side in (old, new)):
        for key in old | new:
            yield from _changes(old.get(key, _ABSENT), new.get(key, _ABSENT), (*place, key))
        ordered = place in {("data", "inputs"), ("data", "labels")}
        if ordered and old.keys() == new.keys() and list(old) != list(new):
            yield f"the order of {dotted(place)}: {inline(list(old))}, now {inline(list(new))}"
    elif old != new:
        yield f"{dotted(place)}: {_worded(old)}, now {_worded(new)}"


def _worded(value: Any) -> str:
    return "not given" if value is _ABSENT else inline(value)
