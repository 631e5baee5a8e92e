"""The stored format of a loader's state."""

import warnings
from collections.abc import Callable, Mapping
from types import NoneType
from typing import Any

from feedline.data.loader.digests import split_digest
from feedline.data.loader.layout import RankLayout
from feedline.data.order.steps import Position
from feedline.errors import StateMismatch

DataIdentity = Callable[[], str | int | None]
"""A function that returns the data's fingerprint or length. Its first call may read all rows."""

VERSION = 4
_OLDER_VERSIONS: dict[int, set[str]] = {1: set(), 2: {"dataset"}}
"""Versions up to 3 differ only in the keys that a source may add, and from 3 on allow any. In
version 4, the loader also seeds the generators that the user's code owns, and a corpus may have
lanes.

So an older state is read as it is. A state is written in the oldest version that can hold it.
"""

_TYPES: dict[str, tuple[type, ...]] = {
    "version": (int,),
    "seed": (int,),
    "order": (str,),
    "data": (str, int, NoneType),
    "global_batch_size": (int, NoneType),
    "shards": (int,),
    "readers": (int,),
    "epoch": (int,),
    "offset": (int,),
    "step": (int,),
    "arrived": (bool,),
}


def dump(
    layout: RankLayout,
    data: DataIdentity,
    position: Position,
    of_source: dict[str, Any],
    *,
    seeds_own: bool,
) -> dict[str, Any]:
    older = next((n for n, keys in _OLDER_VERSIONS.items() if keys == set(of_source)), 3)
    version = VERSION if seeds_own else older
    return {"version": version, **_settings(layout, data), **position._asdict(), **of_source}


def dump_checks(layout: RankLayout, dataset: Any, *, replays: Position | None) -> dict[str, Any]:
    """Return the entries that recognise a split, and an epoch that a resume reads again."""
    is_replayed = replays is not None and replays.offset and layout.shards == 1
    entries = {
        "split": None if layout.has_own_dataset else split_digest(dataset),
        "first_rows": layout.order.replay.marks(replays.epoch) if replays and is_replayed else None,
    }
    return {key: value for key, value in entries.items() if value is not None}


def check_split(state: Mapping[str, Any], layout: RankLayout, dataset: Any) -> None:
    own = None if layout.has_own_dataset else split_digest(dataset)
    if own is not None and state.get("split", own) != own:
        raise StateMismatch(
            "The dataset is a Subset with other indices than when the state was saved, so rows "
            "would be lost, and held-out rows trained on. Make the same split in every run, as "
            "with random_split(..., generator=torch.Generator().manual_seed(0)), or save its "
            "indices with the checkpoint."
        )


def seeds_own_generators(state: Mapping[str, Any]) -> bool:
    """Return whether the saved loader seeded a dataset's own generators, as no release did."""
    return bool(state["version"] >= 4)


def load(state: Mapping[str, Any], layout: RankLayout, data: DataIdentity) -> Position:
    """Return the position in `state`, if it means the same to a loader with this layout."""
    own, size = _settings(layout, data), "global_batch_size"
    position = Position(*(state[key] for key in Position._fields))
    if position.offset:
        check_same(state, own, "shards", "number of ranks with rows of their own (world size)")
        check_same(state, own, "readers", "number of workers on its iterable dataset")
    check_same(state, own, "seed", "seed")
    check_same(state, {"order": layout.order.name_for(state["order"])}, "order", "order")
    if state["shards"] == own["shards"]:
        check_same(state, own, "data", "data (a fingerprint of its content, or else the length)")
    if position.offset and layout.order.needs_batch_size:
        check_same(state, own, size, "global batch size, on which this order depends,")
    extent = layout.plan.extent if layout.shards == 1 and layout.order.pure else None
    if position.offset and extent is not None and position.offset >= extent:
        raise damaged(f"its offset is {position.offset}, but an epoch ends at {extent}")
    if state[size] != own[size]:
        warnings.warn(
            f"The state was saved at a global batch size of {state[size]}, and this "
            f"loader's is {own[size]}. No row is lost or repeated, but the batches "
            "differ. Pass global_batch_size= to keep them on any number of ranks.",
            stacklevel=3,
        )
    return position


def _settings(layout: RankLayout, data: DataIdentity) -> dict[str, Any]:
    """Return what two loaders must share for a position to mean the same in both."""
    size = layout.order.own_batch_size or layout.batch_size
    return {
        "seed": layout.order.options.seed,
        "order": layout.order.name,
        # Ranks that each have a dataset of their own must still agree on the state.
        "data": None if layout.has_own_dataset else data(),
        "global_batch_size": size and size * layout.shards,
        "shards": layout.shards,
        "readers": layout.order.readers,
    }


def check_form(state: Any) -> None:
    """Raise unless the state has a known version, and all the keys of that version."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise StateMismatch(
            f"This is not the state of a feedline Loader: {state!r:.200}. "
            "Pass what loader.state_dict() returned."
        )
    if type(state["version"]) is int and state["version"] > VERSION:
        raise StateMismatch(
            f"The state has version {state['version']}, and this feedline reads up to version "
            f"{VERSION}. Upgrade feedline."
        )
    for key, types in _TYPES.items():
        if key not in state:
            raise damaged(f"it has no {key!r}, only {', '.join(map(repr, state))}")
        value = state[key]
        if type(value) not in types or (type(value) is int and value < 0 and key != "seed"):
            raise damaged(f"its {key!r} is {value!r:.80}")
    if state["version"] < 1:
        raise damaged(f"its 'version' is {state['version']}")
    for key in _OLDER_VERSIONS.get(state["version"], set()) - set(state):
        raise damaged(f"it has no {key!r}")
    origin, marks = state.get("origin", [0, 0]), state.get("first_rows", [])
    if not (isinstance(origin, list) and len(origin) == 2 and all(map(is_count, origin))):
        raise damaged(f"its 'origin' is {origin!r:.80}")
    if not (isinstance(marks, list) and all(isinstance(mark, str) for mark in marks)):
        raise damaged(f"its 'first_rows' is {marks!r:.80}")
    if state["arrived"] and (state["offset"] or not state["epoch"]):
        raise damaged(
            f"it claims to follow an epoch's end, at offset {state['offset']} "
            f"of epoch {state['epoch']}"
        )


def check_same(state: Mapping[str, Any], own: Mapping[str, Any], key: str, what: str) -> None:
    if state[key] != own[key]:
        raise StateMismatch(
            f"The {what} is {state[key]!r} in the saved state, but {own[key]!r} in this loader. "
            "Build the loader as it was, or start at an epoch with set_epoch and load no state."
        )


def is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def damaged(problem: str) -> StateMismatch:
    return StateMismatch(f"The loader state is damaged: {problem}. Use an earlier checkpoint.")
