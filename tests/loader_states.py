"""Looking into a loader's state, and writing one as the releases did."""

import json

from feedline.data.loader.state import read
from feedline.data.order.mixture import Phase


def details(state):
    return json.loads(state["details"])


def with_details(state, **entries):
    return state | {"details": json.dumps(details(state) | entries)}


def as_released(state):
    """Return the state of version 1 at the same position."""
    return {key: state[key] for key in list(state)[:11]} | {"version": 1}


def meaning(state):
    """Return what a state of any version says. The releases stored only the weights' ratio."""
    entries = read(state)
    for key in ("version", "details", "belongs_to", "released"):
        entries.pop(key, None)
    if mix := entries.get("mix"):
        mix["weights"] = [
            (start, Phase(start, tuple(weight for _, weight in changed)).parts)
            for start, changed in mix["weights"]
        ]
    return entries
