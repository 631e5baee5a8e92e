"""The trials that a run is to have, also after an accepted change of its search."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from feedline.sweeps.runs.manifest import Manifest
from feedline.sweeps.runs.study import Study
from feedline.sweeps.settings.spaces import Point


@dataclass(frozen=True)
class Agenda:
    """The lists begin at trial `first`, which is the first under the present settings."""

    first: int
    start_with: Sequence[dict[str, Any]]
    """The points of `search.start_with` that no earlier trial was given."""
    grid: Sequence[int]
    """The numbers of the grid's points that no earlier trial has had."""
    trial_count: int

    @classmethod
    def of(cls, manifest: Manifest, study: Study) -> "Agenda":
        first, tried = 0, list[dict[str, Any]]()
        for end, earlier in manifest.earlier_settings:
            tried += [p for p in earlier.search.start_with if p not in tried][: end - first]
            first = end
        search, space = manifest.experiment.search, manifest.experiment.space
        start_with = [point for point in search.start_with if point not in tried]
        if search.sampler != "grid":
            return cls(first, start_with, (), search.trials)
        grid: Sequence[int] = range(space.grid_size())
        if first:
            # A journal that was cut back may have fewer trials than `first`.
            records = list(study.trials.values())[:first]
            done = {_text(manifest.point_of(record)) for record in records}
            grid = [number for number in grid if _text(space.grid_point(number)) not in done]
        return cls(first, start_with, grid, min(search.trials, first + len(grid)))


def carry_over(manifest: Manifest, study: Study) -> None:
    """Give the trials of earlier spaces the picks that their values have in the present space."""
    if manifest.earlier_settings:
        space, (first, _) = manifest.experiment.space, manifest.earlier_settings[-1]
        for record in list(study.trials.values())[:first]:
            record.carried = space.picks_within(manifest.point_of(record).values)


def _text(point: Point) -> str:
    # 1 and 1.0 are the same value.
    return json.dumps(json.loads(json.dumps(point.values), parse_int=float), sort_keys=True)
