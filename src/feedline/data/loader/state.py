"""The stored format of a loader's state.

Every state has the same keys, and none holds a dict. torch.distributed.checkpoint would split that
into keys of its own, and load only those that the state of the new loader has. So all that varies
is JSON text under `details`. A stream's own state may be any object, and is in a tuple under
`dataset`, which torch stores whole.
"""

import json
import zlib
from collections.abc import Callable, Mapping
from itertools import pairwise
from types import NoneType
from typing import Any

from feedline.data.loader.digests import split_digest
from feedline.data.loader.layout import RankLayout
from feedline.data.order.steps import Position
from feedline.errors import StateMismatch

DataIdentity = Callable[[], str | int | None]
"""A function that returns the data's fingerprint or length. Its first call may read all rows."""

VERSION = 4

_FOR_ANY_RANKS = (
    " For states that resume on any number of ranks, let the loader split the rows: give it "
    "global_batch_size= and shuffle=, and neither a DistributedSampler nor sharded=True."
)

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
    layout: RankLayout, data: DataIdentity, position: Position, entries: dict[str, Any]
) -> dict[str, Any]:
    """Return a state. All `entries` but `dataset` must be JSON values."""
    details = {key: value for key, value in entries.items() if key != "dataset"}
    dataset = (entries["dataset"],) if "dataset" in entries else None
    state = {"version": VERSION, **_settings(layout, data), **position._asdict()}
    details["belongs_to"] = _mark(state, dataset)
    return state | {"details": json.dumps(details, separators=(",", ":")), "dataset": dataset}


def read(state: Any) -> dict[str, Any]:
    """Return the entries of a state of any version as one dict, or raise if it is not whole.

    It has the entry `released` if the loader must continue as versions 1 to 3 would have.
    """
    _check_form(state)
    saved = {**state, **_unpacked(state)} if state["version"] == VERSION else _upgraded(state)
    if saved.get("dataset") is None:
        saved.pop("dataset", None)
    _check_entries(saved)
    return saved


def _mark(state: Mapping[str, Any], dataset: Any) -> int:
    """Return what ties the details to the other keys, which a partial load may have left out."""
    return zlib.crc32(json.dumps([*(state[key] for key in _TYPES), dataset is not None]).encode())


def _unpacked(state: Mapping[str, Any]) -> dict[str, Any]:
    for key in {"details", "dataset"} - set(state):
        raise damaged(f"it has no {key!r}")
    try:
        details = dict(json.loads(state["details"]))
    except (TypeError, ValueError):
        raise damaged(f"its 'details' is {state['details']!r:.80}") from None
    # JSON turns the tuple into a list.
    dataset = state["dataset"]
    if not (dataset is None or (isinstance(dataset, tuple | list) and len(dataset) == 1)):
        raise damaged(f"its 'dataset' is {dataset!r:.200}")
    if details.get("belongs_to") != _mark(state, dataset):
        raise StateMismatch(
            "The loader state was edited, or loaded only in part: its details belong to another "
            "state. Load all of its keys from one checkpoint, and move with seek or set_epoch. If "
            "an earlier release saved it through torch.distributed.checkpoint, read it with "
            "feedline.read_loader_state."
        )
    return details | {"dataset": dataset and dataset[0]}


def _upgraded(state: Mapping[str, Any]) -> dict[str, Any]:
    """Read a flat state. From version 2 on it may have a stream's entries, and from 3 a Mix's."""
    if "details" in state:
        raise StateMismatch(
            "Only a part of the loader state was loaded, because an earlier release saved it with "
            "other keys. Leave the loader out of torch.distributed.checkpoint.load, and call "
            "loader.load_state_dict(feedline.read_loader_state(folder))."
        )
    if state["version"] == 2 and "dataset" not in state:
        raise damaged("it has no 'dataset'")
    saved = {**state, "released": True}
    if (mix := state.get("mix")) is not None:
        try:
            sources, since = mix["sources"], mix["changed_at"]
            saved["mix"] = {
                "sources": {n: [s["data"], s["order"], s["count"]] for n, s in sources.items()},
                "weights": [[since, list(enumerate(s["part"] for s in sources.values()))]],
                "changed_at": since,
            }
        except (KeyError, TypeError, AttributeError):
            raise damaged(f"its 'mix' is {mix!r:.200}") from None
    return saved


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


def load(state: Mapping[str, Any], layout: RankLayout, data: DataIdentity) -> Position:
    """Return the position in `state`, if it means the same to a loader with this layout."""
    own, size = _settings(layout, data), "global_batch_size"
    position = Position(*(state[key] for key in Position._fields))
    if position.offset:
        ranks = "number of ranks with rows of their own (world size)"
        check_same(state, own, "shards", ranks, _FOR_ANY_RANKS)
        check_same(state, own, "readers", "number of workers on its iterable dataset")
    check_same(state, own, "seed", "seed")
    check_same(state, {"order": layout.order.name_for(state["order"])}, "order", "order")
    if state["shards"] == own["shards"]:
        check_same(state, own, "data", "data (a fingerprint of its content, or else the length)")
    if position.offset and layout.order.needs_batch_size:
        check_same(state, own, size, "global batch size, on which this order depends,")
    return position


def check_offset(position: Position, layout: RankLayout) -> None:
    extent = layout.plan.extent if layout.shards == 1 and layout.order.pure else None
    if position.offset and extent is not None and position.offset >= extent:
        raise damaged(f"its offset is {position.offset}, but an epoch ends at {extent}")


def _settings(layout: RankLayout, data: DataIdentity) -> dict[str, Any]:
    """Return what two loaders must share for a position to mean the same in both."""
    return {
        "seed": layout.order.options.seed,
        "order": layout.order.name,
        # Ranks that each have a dataset of their own must still agree on the state.
        "data": None if layout.has_own_dataset else data(),
        "global_batch_size": layout.global_batch_size,
        "shards": layout.shards,
        "readers": layout.order.readers,
    }


def _check_form(state: Any) -> None:
    """Raise unless the state has a known version, and the keys that all versions have."""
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


def _check_entries(state: Mapping[str, Any]) -> None:
    origin, marks = state.get("origin", [0, 0]), state.get("first_rows", [])
    if not (isinstance(origin, list) and len(origin) == 2 and all(map(is_count, origin))):
        raise damaged(f"its 'origin' is {origin!r:.80}")
    if not (isinstance(marks, list) and all(isinstance(mark, str) for mark in marks)):
        raise damaged(f"its 'first_rows' is {marks!r:.80}")
    changes = state.get("changes", [])
    is_sound = isinstance(changes, list) and all(map(_is_change, changes))
    if not is_sound or any(one[0] >= other[0] for one, other in pairwise(changes)):
        raise damaged(f"its 'changes' is {changes!r:.200}")


def _is_change(value: Any) -> bool:
    if not (isinstance(value, list) and len(value) == 4):
        return False
    *position, size = value
    return all(map(is_count, position)) and (size is None or (is_count(size) and size > 0))


def check_same(
    state: Mapping[str, Any], own: Mapping[str, Any], key: str, what: str, advice: str = ""
) -> None:
    if state[key] != own[key]:
        raise StateMismatch(
            f"The {what} is {state[key]!r} in the saved state, but {own[key]!r} in this loader. "
            "Build the loader as it was, or start at an epoch with set_epoch and load no state."
            f"{advice}"
        )


def is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def damaged(problem: str) -> StateMismatch:
    return StateMismatch(f"The loader state is damaged: {problem}. Use an earlier checkpoint.")
