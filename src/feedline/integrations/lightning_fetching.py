"""Keeping a loader's position in step with Lightning, which reads ahead and may not restore it.

A loader loads this module by itself once Lightning is imported, under either of its two names.
"""

import sys
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

from feedline.data.loader.access import is_endless, restore_seed
from feedline.data.loader.loader import Loader
from feedline.errors import StateMismatch

_ON_THE_WAY = ("feedline.", "lightning.", "pytorch_lightning.")

_begun: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()
"""For each of Lightning's fetchers, the loaders that have begun a pass for it."""


def begin_pass(loader: Loader) -> bool:
    """Return whether Lightning reads this pass one batch ahead, as it does without a length."""
    callers = _callers()
    if (fetcher := callers.get("_PrefetchDataFetcher")) is None:
        return False
    prefetches = fetcher.length is None and fetcher.prefetch_batches > 0
    begun = _begun.setdefault(fetcher, set())
    if _is_training(callers) and id(loader) not in begun:
        begun.add(id(loader))
        _restore(loader, callers["_FitLoop"], prefetches=prefetches)
    return prefetches


def keeps_position(loader: Loader) -> bool:
    """Whether to ignore a `set_epoch`. Lightning's epochs only cut an endless loader into parts."""
    return is_endless(loader) and _is_training(_callers())


def _restore(loader: Loader, loop: Any, *, prefetches: bool) -> None:
    """Load the loader's state from Lightning's checkpoint, where Lightning has left it unused.

    It does so if `estimated_stepping_batches` has set up the data before the loops were restored.
    After the end of an epoch it relies on `set_epoch`, which comes too late for a prefetched batch.
    """
    if loop.is_resuming:
        states = loop._combined_loader_states_to_load
    else:
        loops = loop.trainer._checkpoint_connector._loaded_checkpoint.get("loops", {})
        states = loops.get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])
    stateful = [one for one in loop._combined_loader.flattened if hasattr(one, "load_state_dict")]
    state = next((s for one, s in zip(stateful, states, strict=False) if one is loader), None)
    is_between_epochs = loop.is_resuming and not loop.restarting
    follows_epochs = not (prefetches or is_endless(loader))
    if state is None:
        return
    restore_seed(loader, state)
    if is_between_epochs and follows_epochs:
        return
    try:
        loader.load_state_dict(state)
    except StateMismatch:
        if state.get("offset") and not is_between_epochs:  # Otherwise the data is free to change.
            raise
    if follows_epochs:
        loader.set_epoch(loop.epoch_progress.current.processed)


def _is_training(callers: dict[str, Any]) -> bool:
    return "_FitLoop" in callers and "_EvaluationLoop" not in callers


def _callers() -> dict[str, Any]:
    """Return the objects whose methods are running, up to the first frame of other code."""
    callers: dict[str, Any] = {}
    # Reading this frame's own variables would make a cycle, which keeps the loader's workers.
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_ON_THE_WAY):
        owner = frame.f_locals.get("self")
        callers.setdefault(type(owner).__name__, owner)
        frame = frame.f_back
    return callers
