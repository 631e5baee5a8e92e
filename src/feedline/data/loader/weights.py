"""The weights of a Mix in a loader's state, and how a resume continues them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from feedline.data.loader import state
from feedline.data.order.mixture import Phase, WeightRecord, merged
from feedline.data.order.steps import Position
from feedline.errors import StateMismatch


def dump(phases: Sequence[Phase]) -> list[Any]:
    """List each phase's start, and the weights that it changes, by their source's number.

    >>> dump([Phase(0, (7, 3, 0)), Phase(500, (7, 3, 5))])
    [[0, [(0, 7), (1, 3)]], [500, [(2, 5)]]]
    """
    return [
        [phase.start, [(n, new) for n, new in enumerate(phase.weights) if new != before.weights[n]]]
        for before, phase in pairwise([Phase(0, (0,) * len(phases[0].weights)), *phases])
    ]


def load(saved: Any, position: Position, names: list[str]) -> WeightRecord:
    """Return the record in a state's entry for its Mix, for sources with these `names`."""
    try:
        counts = {name: count for name, (_, _, count) in saved["sources"].items()}
        listed, phases = list(counts), []
        weights = dict.fromkeys(names, 0.0)
        for start, changed in saved["weights"]:
            weights |= {listed[number]: weight for number, weight in changed}
            phases.append(Phase(start, tuple(weights[name] for name in names)))
        starts = [phase.start for phase in phases]
        is_sound = (
            all(map(state.is_count, [saved["changed_at"], *starts, *counts.values()]))
            and starts == sorted(set(starts))
            and starts[0] <= min(position.offset, saved["changed_at"])
            and position.offset == sum(counts.values())
            and all(min(phase.weights) >= 0 and max(phase.weights) < math.inf for phase in phases)
        )
    except (LookupError, TypeError, ValueError, AttributeError):
        is_sound = False
    for name in sorted(counts.keys() - names) if is_sound else ():
        raise StateMismatch(
            f"The saved state has the source {name!r}, but this Mix has only "
            f"{', '.join(map(repr, names))}. To drop a source, give it the weight 0."
        )
    if not (is_sound and all(any(phase.weights) for phase in phases)):
        raise state.damaged(f"its 'mix' is {saved!r:.200}")
    own = tuple(counts.get(name, 0) for name in names)
    return WeightRecord(position.epoch, position.offset, own, tuple(phases), saved["changed_at"])


def continued(record: WeightRecord, planned: Sequence[Phase]) -> WeightRecord | None:
    """Return the record for a Mix with the `planned` phases, or None if those tell it all.

    If they are the saved Mix's, the record stays, with any changes that are yet to be replayed.
    Otherwise they hold from the saved place on.
    """
    since = max(record.changed_at, record.place)
    if not _are_same(_from(since, record.phases), _from(since, planned)):
        past = [phase for phase in record.phases if phase.start < record.place]
        phases = *past[:-1], *merged([*past[-1:], *_from(record.place, planned)])
        record = replace(record, phases=phases, changed_at=record.place)
    elif not _are_same(_from(record.changed_at, record.phases), _from(record.changed_at, planned)):
        record = replace(record, changed_at=since)  # The Mix has another past.
    return None if _are_same(record.phases, planned) else record


def _from(place: int, phases: Sequence[Phase]) -> list[Phase]:
    """Return the phases that hold from `place` on, as if the first began there."""
    *_, present = (phase for phase in phases if phase.start <= place)
    return [replace(present, start=place), *(phase for phase in phases if phase.start > place)]


def _are_same(phases: Sequence[Phase], others: Sequence[Phase]) -> bool:
    return len(phases) == len(others) and all(
        one.start == other.start and (one.weights == other.weights or one.parts == other.parts)
        for one, other in zip(phases, others, strict=True)
    )
