"""The loader's order for a corpus, and what a Mix needs of it for each of its sources."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.data.corpus.read_plan import Place, ReadPlan, SavedOrder
from feedline.data.loader import state
from feedline.data.loader.layout import Order
from feedline.data.loader.options import Options
from feedline.data.loader.read_ahead import ReadAhead
from feedline.data.loader.seeds import in_earlier_run
from feedline.data.order.plans import RowPlan
from feedline.data.order.steps import LanedStep, Position, Span, Step

_EARLIER_DEFAULT = "shuffle(window=8, run=1)"


class PlannedOrder(Order):
    """The order of a corpus's plan, or the one that a `saved` state has chosen for good."""

    def __init__(self, plan: ReadPlan, options: Options, saved: SavedOrder | None) -> None:
        self._own = plan
        self.read_plan = plan = resumed(plan, 1, saved)
        super().__init__(plan.order.name, options)
        self.indexed = plan.is_counted
        self.read_ahead = ReadAhead(
            [plan],
            lambda at: [Place(*at[:2])],
            lambda: plan.window_rows // 4,
            plan.lanes,
            options.repeat,
        )

    def plan(self, batch_size: int | None) -> RowPlan:
        plan, options = self.read_plan, self.options
        extent = plan.order.size if plan.is_counted else None
        cut = RowPlan(plan.chunks, extent, batch_size or 1, options.drop_last, options.repeat)
        return cut if plan.is_counted and plan.lanes == 1 else replace(cut, arrange=self._by_lane)

    def name_for(self, saved: str) -> str:
        return self.name if saved == self.name else self._own.remake(1, saved).order.name

    def dump(self, position: Position) -> dict[str, Any]:
        windows = self.read_plan.dump(Place(*position[:2]))
        return {} if self.indexed else {"lanes": windows}

    def load(self, saved: Mapping[str, Any], position: Position) -> SavedOrder | None:
        return checked(self._own, 1, SavedOrder(saved["order"], saved.get("lanes")))

    def uncounted_plans(self) -> dict[int, ReadPlan]:
        return {} if self.indexed else {0: self.read_plan}

    def _by_lane(self, step: Step) -> LanedStep:
        plan, spans = self.read_plan, step.spans or [Span(step.epoch, step.place, step.end)]
        lanes = [plan.lanes_of(span, plan.lanes) for span in spans]
        if self.indexed:
            return LanedStep.of(step, lanes[0] if len(lanes) == 1 else np.concatenate(lanes))
        epochs = np.repeat([span.epoch for span in spans], list(map(len, lanes)))
        return LanedStep.of(step, np.concatenate(lanes), epochs)


def resumed(plan: ReadPlan, sources: int, saved: SavedOrder | None) -> ReadPlan:
    """Return a corpus's plan for when it is one of so many `sources`, and has a `saved` order."""
    if saved is None and in_earlier_run():  # All trials of a run are compared in one order.
        return plan.remake(sources, _EARLIER_DEFAULT)
    if saved is None:
        return plan if sources == 1 else plan.remake(sources, None)
    plan = plan.remake(sources, saved.name)
    if saved.windows is not None and plan.order.name == saved.name:
        plan.restore(saved.windows)
    return plan


def checked(plan: ReadPlan, sources: int, saved: SavedOrder) -> SavedOrder | None:
    """Return `saved` if it is sound, or None if the plan needs nothing of it."""
    if saved.windows is None:
        return None if resumed(plan, sources, None).order.name == saved.name else saved
    try:
        resumed(plan, sources, saved)
    except (ValueError, TypeError, KeyError):
        raise state.damaged(f"its 'lanes' has {saved.windows!r:.200}") from None
    return saved
