"""What a saved state means to a loader: its position, and the history that led there."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from feedline.data.loader import state
from feedline.data.loader.history import Change, History
from feedline.data.loader.layout import RankLayout, lay_out
from feedline.data.loader.options import Options
from feedline.data.loader.position import SourceState
from feedline.data.loader.seeds import with_final_seed
from feedline.data.loader.sources.base import Source
from feedline.data.order.steps import Position


class Restored(NamedTuple):
    position: Position
    source_state: SourceState
    changes: tuple[Change, ...]


def restore(saved: Mapping[str, Any], source: Source, layout: RankLayout) -> Restored:
    """Continue from the result of `state.read` in this layout, or raise a `StateMismatch`."""
    position = state.load(saved, layout, source.identity)
    state.check_split(saved, layout, source.dataset)
    history = _history(saved, layout, position)
    state.check_offset(position, history.layout_at(position.step))
    own = source.load_state(layout, position, saved)
    if "origin" in saved:
        own = own._replace(origin=tuple(saved["origin"]))
    return Restored(position, own, history.changes)


def saved_run(
    source: Source, options: Options, state_dict: Mapping[str, Any]
) -> tuple[History, Position]:
    """Return the history and the position of the run that saved this state.

    The history has an order of its own, so no pass is disturbed and no other rank is asked.
    """
    saved = state.read(state_dict)
    if options.seed_is_drawn:
        options = with_final_seed(options, saved["seed"])
    ranks = options.ranks() if saved["shards"] > 1 else (0, 1)

    def laid_out(order_state: Any) -> RankLayout:
        size = saved["global_batch_size"] if options.batch_sampler is None else None
        return lay_out(source.order(options, order_state), options, *ranks, size)

    known, own, changes = restore(saved, source, layout := laid_out(None))
    order_state = layout.order.as_saved(own.order, saved, known)
    return History(layout if order_state is None else laid_out(order_state), changes), known


def warn_of_other_size(saved: Mapping[str, Any], layout: RankLayout) -> None:
    """Warn if the global batch size has changed though the user did not choose it."""
    before, now = saved["global_batch_size"], layout.global_batch_size
    if before != now and layout.order.options.global_batch_size is None:
        warnings.warn(
            f"The state was saved at a global batch size of {before}, and this loader's is {now}. "
            "No row is lost or repeated, but the batches differ. Pass global_batch_size= to keep "
            "them on any number of ranks, or to change them on purpose.",
            stacklevel=3,
        )


def _history(saved: Mapping[str, Any], layout: RankLayout, position: Position) -> History:
    if saved["shards"] != layout.shards:  # The ranks had other rows.
        return History(layout).changed(position, None)
    history = History(layout, tuple(Change(*change) for change in saved.get("changes", ())))
    size = saved["global_batch_size"] if layout.order.options.batch_sampler is None else None
    before = layout.resized(size) if size else layout
    if "details" not in saved and (layout.order.pure or layout.order.options.repeat):
        # The releases recorded no change of the batch size, and counted all steps at the last.
        found = before.plan.locate(position.step)
        if found and found.offset != position.offset:
            return history.changed(position, None)
    if layout.order.pure and History(before, history.changes).numbered(position) != position:
        return History(layout).changed(position, None)  # It had another `drop_last` or `repeat`.
    if saved["global_batch_size"] != layout.global_batch_size:
        return history.changed(position, size)
    return history
