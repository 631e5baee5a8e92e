"""The time that the sweep spent on loading, computing and validation."""

from collections import defaultdict
from dataclasses import dataclass

from feedline.report.figures import BLUE, FAINT, ORANGE, Figure, axis, rounded, thinned, ticks
from feedline.report.text import duration
from feedline.sweeps.runs.study import Study

_ACTIVITIES = {"loading": ORANGE, "compute": BLUE, "validation": FAINT}
_MOST_BARS, _NUMBERED_BARS = 500, 20


@dataclass(frozen=True)
class Timing:
    seconds: dict[str, float]
    """Each activity's time is summed over all trials and extra trainings."""
    figure: Figure
    waiting: Figure | None


def timing_of(study: Study) -> Timing | None:
    kinds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for record in [*study.leaderboard(), *study.unranked.values()]:
        for epoch in record.all_seconds:
            spent = kinds[
                f"{record.state} trials" if record.is_ranked else record.kind.replace("_", " ")
            ]
            for activity, value in epoch.items():
                spent[activity] += value
    timed = [name for name in _ACTIVITIES if any(name in spent for spent in kinds.values())]
    seconds = {name: sum(spent[name] for spent in kinds.values()) for name in timed}
    if not (total := sum(seconds.values())):
        return None
    size, unit = (1, "seconds") if total < 600 else (60, "minutes")
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": activity,
            "x": rounded(spent[activity] / size for spent in kinds.values()),
            "y": list(range(len(kinds))),
            "width": 0.55,
            "marker": {"color": _ACTIVITIES[activity]},
            "hovertext": [duration(spent[activity]) for spent in kinds.values()],
            "hoverinfo": "text+name",
        }
        for activity in timed
    ]
    layout = {
        "barmode": "stack",
        "legend": {"traceorder": "normal"},
        "xaxis": axis(unit),
        "yaxis": axis(**ticks(list(kinds)) | {"range": [len(kinds) - 0.5, -0.5]}),
    }
    return Timing(seconds, Figure("", bars, layout, height=90 + 34 * len(kinds)), _waiting(study))


def _waiting(study: Study) -> Figure | None:
    """Draw the share of its time that each trial waited for data."""
    waits = ((number, *record.waiting) for number, record in sorted(study.trials.items()))
    shares = thinned([(n, loading / total) for n, loading, total in waits if total], _MOST_BARS)
    if not any(share for _, share in shares):
        return None
    bars = {
        "type": "bar",
        "x": [number for number, _ in shares],
        "y": rounded(share for _, share in shares),
        "marker": {"color": _ACTIVITIES["loading"]},
        "hovertemplate": "trial %{x}: %{y:.1%}<extra></extra>",
    }
    whole = {"dtick": 1} if len(shares) <= _NUMBERED_BARS else {"tickformat": "d"}
    layout = {
        "xaxis": axis("trial", showgrid=False, **whole),
        "yaxis": axis("of its time", range=[0, 1], tickformat=".0%"),
    }
    return Figure("Waiting for data", [bars], layout, height=220)
