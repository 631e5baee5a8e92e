"""The stored format of a loader's state."""

import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from types import NoneType
from typing import Any

from feedline.data.loader.bookmarks import Bookmark, Cursor
from feedline.data.order.steps import Position
from feedline.errors import StateMismatch

VERSION = 3
"""Version 2 adds the key "dataset", and 3 has "mix". A state gets the lowest that holds it."""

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


@dataclass(frozen=True)
class Identity:
    """The settings that two loaders must share for a position to mean the same in both.

    `data` is a fingerprint or a length. `shards` is the world size if each rank has rows of its
    own, and `readers` the number of workers that take turns on an iterable dataset; else 1.
    """

    seed: int
    order: str
    data: str | int | None
    global_batch_size: int | None
    shards: int
    readers: int


def dump(
    identity: Identity,
    position: Position,
    bookmark: Bookmark | None,
    shard: int,
    mix: dict[str, Any] | None,
) -> dict[str, Any]:
    """Write a state. `shard` is the rank if the ranks have rows of their own, and else 0."""
    state = {"version": 1, **asdict(identity), **position._asdict()}
    if mix is not None:
        return state | {"version": 3, "mix": mix}
    if bookmark is None:
        return state
    cursors = [cursor and asdict(cursor) for cursor in bookmark.cursors]
    dataset = {"shard": shard, "turn": bookmark.turn, "cursors": cursors}
    return state | {"version": 2, "dataset": dataset}


def seed_of(state: Any) -> int:
    _check_form(state)
    return int(state["seed"])


def bookmark_of(state: Mapping[str, Any], own: Identity, shard: int) -> Bookmark | None:
    """Return the dataset's own state, unless it is that of another rank or of other workers."""
    if state["version"] != 2:
        return None
    try:
        saved = state["dataset"]
        cursors = [c and Cursor(*(c[f.name] for f in fields(Cursor))) for c in saved["cursors"]]
        numbers = [saved["shard"], saved["turn"], *(cursor.rows for cursor in cursors if cursor)]
        sound = len(cursors) == state["readers"] and all(type(n) is int and n >= 0 for n in numbers)
    except (KeyError, TypeError):
        sound = False
    if not sound:
        raise damaged(f"its 'dataset' is {state.get('dataset')!r:.200}")
    if (saved["shard"], state["shards"], state["readers"]) != (shard, own.shards, own.readers):
        return None
    return Bookmark(tuple(cursors), saved["turn"])


def load(state: Any, own: Identity, *, extent: int | None, needs_batch_size: bool) -> Position:
    """Return the position in `state`, if it means the same to a loader with the identity `own`."""
    _check_form(state)
    position = Position(*(state[key] for key in Position._fields))
    if position.offset:
        check_same(
            state, "shards", own.shards, "number of ranks with rows of their own (world size)"
        )
        check_same(state, "readers", own.readers, "number of workers on its iterable dataset")
    check_same(state, "seed", own.seed, "seed")
    check_same(state, "order", own.order, "order")
    if state["shards"] == own.shards:
        check_same(
            state, "data", own.data, "data (a fingerprint of its content, or else the length)"
        )
    if position.offset and needs_batch_size:
        what = "global batch size, on which this order depends,"
        check_same(state, "global_batch_size", own.global_batch_size, what)
    if position.offset and extent is not None and position.offset >= extent:
        raise damaged(f"its offset is {position.offset}, but an epoch ends at {extent}")
    if state["global_batch_size"] != own.global_batch_size:
        warnings.warn(
            f"The state was saved at a global batch size of {state['global_batch_size']}, and this "
            f"loader's is {own.global_batch_size}. No row is lost or repeated, but the batches "
            "differ. Pass global_batch_size= to keep them on any number of ranks.",
            stacklevel=3,
        )
    return position


def _check_form(state: Any) -> None:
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
    if state["arrived"] and (state["offset"] or not state["epoch"]):
        raise damaged(
            f"it claims to follow an epoch's end, at offset {state['offset']} "
            f"of epoch {state['epoch']}"
        )


def check_same(state: Mapping[str, Any], key: str, own: object, what: str) -> None:
    if state[key] != own:
        raise StateMismatch(
            f"The {what} is {state[key]!r} in the saved state, but {own!r} in this loader. Build "
            "the loader as it was, or start at an epoch with set_epoch instead of loading a state."
        )


def damaged(problem: str) -> StateMismatch:
    return StateMismatch(f"The loader state is damaged: {problem}. Use an earlier checkpoint.")
