"""Plots of the search, in which each trial is a point, a bar or a learning curve."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from feedline.common.formatting import counted
from feedline.report.figures import (
    BLUE,
    FAINT,
    INK,
    ORANGE,
    RED,
    Figure,
    Trace,
    axis,
    guide,
    line,
    rounded,
    thinned,
    ticks,
)
from feedline.report.importance import Importance
from feedline.report.parameters import MOST_LEVELS, Parameter
from feedline.report.text import inert, number
from feedline.sweeps.events import Mode
from feedline.sweeps.runs.results import Results
from feedline.sweeps.runs.study import TrialRecord
from feedline.tabular.experiment.results import TableResults

MOST_POINTS = 400
MOST_PARAMETERS = 18
_MOST_BARS = 8
_MOST_METRICS = 11
_MOST_CURVES = 50
_MOST_EPOCHS = 100
_GOLDEN = (math.sqrt(5) - 1) / 2
_MARKERS = {
    "pruned": {"color": FAINT, "size": 7},
    "complete": {"color": BLUE, "size": 7, "opacity": 0.65},
    "infeasible": {"color": BLUE, "size": 7, "symbol": "circle-open", "opacity": 0.65},
    "off the scale": {"color": FAINT, "size": 8, "symbol": "diamond-open"},
    "failed": {"color": RED, "size": 7, "symbol": "x", "opacity": 0.7},
    "best": {"color": ORANGE, "size": 11, "line": {"color": "white", "width": 1.5}},
}


@dataclass(frozen=True)
class TrialScatter:
    """The ended trials as points, with the metric upwards."""

    results: Results
    records: list[TrialRecord]
    """The best trial comes first. Very many are thinned evenly over their ranks."""
    edge: float
    """The axis's worse end, which holds the trials that failed or would flatten all others."""

    @classmethod
    def of(cls, results: Results) -> "TrialScatter | None":
        study = results.study
        # A function may give up its trial before the first report.
        ended = [
            r for r in study.leaderboard() if r.state != "unfinished" and (r.history or r.error)
        ]
        values = [v for r in ended if r.state != "failed" and (v := r.value) is not None]
        if not values:
            return None
        edge = worst_shown(values, study.mode, results.baseline().get(study.metric))
        return cls(results, thinned(ended, MOST_POINTS), edge)

    def points(self, locate: Callable[[TrialRecord], tuple[float, str] | None]) -> list[Trace]:
        """Draw the trials. `locate` gives a trial's x and its caption, or None to leave it out."""
        kinds: dict[str, list[tuple[float, float, str]]] = {kind: [] for kind in _MARKERS}
        for record in self.records:
            if located := locate(record):
                kind, y = self._height(record)
                score = "failed" if kind == "failed" else number(record.value)
                kinds[kind].append((located[0], y, f"trial {record.number}: {score}{located[1]}"))
        return [
            {
                "type": "scatter",
                "mode": "markers",
                "name": kind,
                "x": rounded(x for x, _, _ in points),
                "y": rounded(y for _, y, _ in points),
                "text": [text for _, _, text in points],
                "hoverinfo": "text",
                "marker": _MARKERS[kind],
            }
            for kind, points in kinds.items()
            if points
        ]

    def _height(self, record: TrialRecord) -> tuple[str, float]:
        if record.state == "failed" or (value := record.value) is None:
            return "failed", self.edge
        if record is self.results.study.best:
            return "best", value
        if record.objective.cost(value) > record.objective.cost(self.edge):
            return "off the scale", self.edge
        return record.outcome, value


def worst_shown(values: Sequence[float], mode: Mode, baseline: float | None) -> float:
    """Return the axis's worse end: just past the last value near the others or the baseline.

    >>> worst_shown([1, 2, 3, 1e9], "min", None), worst_shown([0.9, 0.9, 0.4], "max", 0.1)
    (3.1, 0.375)
    """
    sign = -1 if mode == "max" else 1
    costs = {sign * value for value in values}
    best = min(costs)
    limit = best + 10 * (median(costs) - best)
    if baseline is not None:
        limit = max(limit, best + 1.5 * (sign * baseline - best))
    worst = max(each for each in costs if each <= limit)
    return sign * (worst + 0.05 * (worst - best or abs(best) or 1))


def progress(scatter: TrialScatter) -> Figure:
    study = scatter.results.study
    leaders: list[TrialRecord] = []
    for record in sorted(study.trials.values(), key=lambda record: record.number):
        if record.is_feasible and (not leaders or study.rank(record) < study.rank(leaders[-1])):
            leaders.append(record)
    data = scatter.points(lambda record: (record.number, ""))
    if leaders := thinned(leaders, MOST_POINTS):
        x = [*(record.number for record in leaders), max(study.trials)]
        y = [record.value for record in [*leaders, leaders[-1]]]
        steps = line("best so far", x, y, INK, 1)
        steps["line"]["shape"] = "hv"
        data.insert(0, steps | {"hovertemplate": "", "hoverinfo": "skip"})
    layout = {"xaxis": _counting_axis("trial", len(study.trials)), "yaxis": axis(study.metric)}
    sampled = len(scatter.records) == MOST_POINTS < len(study.trials)
    note = f"Here and below, the points are {MOST_POINTS} trials of all ranks." if sampled else ""
    return Figure("The course of the search", data, layout | {"showlegend": True}, note)


def trade_offs(scatter: TrialScatter) -> list[Figure]:
    """Plot the first metric against each other one that counts, with the front and the limits."""
    study = scatter.results.study
    front = thinned(study.front, MOST_POINTS) if study.objective.has_several else []
    metrics = {record: record.metrics for record in [*scatter.records, *front]}

    def against(name: str) -> Figure:
        def locate(record: TrialRecord) -> tuple[float, str] | None:
            value = metrics[record].get(name)
            return None if value is None else (value, f"<br>{inert(name)}: {number(value)}")

        data = scatter.points(locate)
        if front:
            x, y = [metrics[r][name] for r in front], [record.value for record in front]
            # A line would zigzag if the front has more dimensions than the plot.
            style = {
                "mode": "lines+markers" if len(study.objective.metrics) == 2 else "markers",
                "marker": {"color": ORANGE, "size": 13, "symbol": "circle-open"},
                "text": [f"trial {record.number}" for record in front],
                "hovertemplate": "%{text}<br>%{x:.4~g}, %{y:.4~g}<extra></extra>",
            }
            is_joined = name in study.objective.metrics
            data.insert(
                0,
                line("front", x, y, ORANGE, 1) | style | ({} if is_joined else {"mode": "markers"}),
            )
        ends = [end for n, *both in study.objective.limits if n == name for end in both]
        mark = {
            "type": "line",
            "y0": 0,
            "y1": 1,
            "yref": "paper",
            "line": {"color": RED, "width": 1, "dash": "dot"},
        }
        shapes = [mark | {"x0": end, "x1": end} for end in ends if math.isfinite(end)]
        layout = {"xaxis": axis(name), "yaxis": axis(study.metric), "shapes": shapes}
        notes = ["No trial beats one on the front in all metrics."] * bool(front)
        notes += ["The dotted line is a constraint."] * bool(shapes)
        title = f"The front, along {name}" if front else f"The constraint on {name}"
        return Figure(title, data, layout | {"showlegend": True}, " ".join(notes))

    return list(map(against, study.objective.names[1:_MOST_METRICS]))


def _counting_axis(title: str, count: int) -> dict[str, Any]:
    """Return an axis that counts up to `count`, with no tick between two numbers."""
    return axis(title, dtick=1) if count <= 10 else axis(title)


def against_metric(scatter: TrialScatter, parameter: Parameter) -> Figure:
    values, levels, notes = parameter.values, parameter.levels, []
    slots: dict[float, int] = {}
    if levels is None:
        xaxis = axis(type="log", dtick=_log_step(parameter)) if parameter.log else axis()
    else:
        leading = list(dict.fromkeys(values[r] for r in scatter.records if r in values))
        slots = {level: slot for slot, level in enumerate(sorted(leading[:MOST_LEVELS]))}
        xaxis = axis(**ticks([parameter.spell(level) for level in slots], 18))
        if len(slots) < len(levels):
            notes.append(f"The best {len(slots)} of {len(levels):,} values.")
    if any(record not in values for record in scatter.records):
        notes.append(f"It applies to {counted(len(values), 'trial')}.")

    def locate(record: TrialRecord) -> tuple[float, str] | None:
        if (value := values.get(record)) is None or (levels and value not in slots):
            return None
        jitter = 0.3 * ((record.number * _GOLDEN + 0.5) % 1 - 0.5)
        return slots[value] + jitter if levels else value, f"<br>{inert(parameter.spell(value))}"

    layout = {"xaxis": xaxis, "yaxis": axis(scatter.results.study.metric), "showlegend": False}
    return Figure(parameter.name, scatter.points(locate), layout, " ".join(notes), 230)


def _log_step(parameter: Parameter) -> int | str:
    """Ticks at powers of ten, or also at 2 and 5 times those in a narrow range."""
    decades = math.log10(max(parameter.values.values()) / min(parameter.values.values()))
    return "D2" if decades < 1.5 else math.ceil(decades / 5)


def shares(importance: Importance) -> Figure:
    shown = importance.shares[:_MOST_BARS]
    names = [parameter.name for parameter in importance.parameters[: len(shown)]]
    sure = {contrast.name for contrast in importance.contrasts}
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": rounded(shown),
        "y": list(range(len(shown))),
        "texttemplate": " %{x:.0%}",
        "textposition": "outside",
        "hoverinfo": "skip",
        "width": 0.55,
        "marker": {"color": [BLUE if name in sure else FAINT for name in names]},
    }
    rows = ticks(names, 30) | {"range": [len(names) - 0.5, -0.5], "tickfont": {"color": INK}}
    layout = {
        "xaxis": axis(visible=False, range=[0, 1.2 * shown[0]], fixedrange=True),
        "yaxis": axis(**rows, fixedrange=True),
    }
    rest = len(importance.shares) - len(shown)
    note = f"Importance by PED-ANOVA over {counted(importance.trials, 'trial')}"
    note += f", without the {rest:,} least." if rest else "."
    return Figure("", [bars], layout, note, 16 + 28 * len(shown))


def spread(results: Results) -> Figure | None:
    """Plot the leaders' means and standard deviations, if a trial has several models."""
    metric = results.study.metric
    found = [
        (record, deviation)
        for record in results.study.leaderboard()[:10]
        if record.state == "complete" and (deviation := record.spread.get(metric)) is not None
    ]
    if not found:
        return None
    points = {
        "type": "scatter",
        "mode": "markers",
        "x": list(range(len(found))),
        "y": rounded(record.value for record, _ in found),
        "error_y": {"array": rounded(d for _, d in found), "color": FAINT, "width": 0},
        "marker": {"size": 9, "color": [ORANGE] + [BLUE] * (len(found) - 1)},
        "hoverinfo": "y",
    }
    names = [str(record.number) for record, _ in found]
    layout = {"xaxis": axis("trial", **ticks(names)), "yaxis": axis(metric)}
    note = "Mean and standard deviation. Where the bars overlap, the order may be chance."
    over = "seeds" if found[0][0].repeats else "folds and seeds"
    return Figure(f"The leaders' spread over {over}", [points], layout, note)


def learning_curves(results: TableResults) -> list[Figure]:
    records = [record for record in results.study.leaderboard() if record.value is not None]
    if not records:
        return []
    role = "best" if records[0] is results.study.best else "leading"
    return [_of_trials(results, records, role, results.study.control), _of_leader(records[0], role)]


def metric_curves(results: Results) -> list[Figure]:
    """Plot all trials' course in the sweep's metric, and then in each other that they report."""
    records = [record for record in results.study.leaderboard() if record.value is not None]
    if not records:
        return []
    role = "best" if records[0] is results.study.best else "leading"
    names = dict.fromkeys(name for row in records[0].history for name in row)
    others = [name for name in names if name != results.study.metric]
    figures = [replace(_of_trials(results, records, role), title=results.study.metric)]
    for name in others[:_MOST_METRICS]:
        curves = _curves(thinned(records, _MOST_CURVES), name, role)
        longest = max(len(record.history) for record in records)
        layout = {"xaxis": _counting_axis(results.study.unit, longest), "yaxis": axis(name)}
        figures.append(Figure(name, curves, layout | {"showlegend": False}))
    if rest := len(others[_MOST_METRICS:]):
        figures[-1] = replace(figures[-1], note=f"show --json has {counted(rest, 'more metric')}.")
    return figures


def _epochs(record: TrialRecord, metric: str) -> list[int]:
    """Choose the indices into the trial's history to draw. The best is among them."""
    reported = [index for index, row in enumerate(record.history) if metric in row]
    return sorted(
        {*thinned(reported, _MOST_EPOCHS), *{record.best_index or 0}.intersection(reported)}
    )


def _curve(name: str, record: TrialRecord, metric: str, colour: str, width: float = 2) -> Trace:
    epochs = _epochs(record, metric)
    values = [record.history[epoch][metric] for epoch in epochs]
    curve = line(name, [epoch + 1 for epoch in epochs], values, colour, width)
    return curve | ({"mode": "markers", "marker": {"color": colour}} if len(epochs) == 1 else {})


def _curves(records: Sequence[TrialRecord], metric: str, role: str) -> list[Trace]:
    """Draw the first trial in colour, over the others."""
    leader, *others = records
    faint = [_curve(f"trial {each.number}", each, metric, FAINT, 1) for each in others]
    own = _curve(f"trial {leader.number} ({role})", leader, metric, ORANGE, 2.5)
    return [*(curve | {"showlegend": False} for curve in faint), own]


def _of_trials(
    results: Results, records: Sequence[TrialRecord], role: str, control: TrialRecord | None = None
) -> Figure:
    metric = results.study.metric
    shown = thinned(records, _MOST_CURVES)
    data, others = _curves(shown, metric, role), len(shown) - 1
    values = [value for curve in data[:others] for value in curve["y"] if value is not None]
    if control is not None and control.value is not None:
        data.append(_curve("control", control, metric, INK, 1.5))
    longest = max(len(record.history) for record in shown)
    if (baseline := results.baseline().get(metric)) is not None:
        data.append(guide("baseline", [1, max(longest, 2)], [baseline, baseline]))

    # The axis leaves out wild trials, but none of the lines that have a name.
    named = [value for curve in data[others:] for value in curve["y"] if value is not None]
    values += named
    best = min(values, key=results.study.objective.cost)
    ends = [best, worst_shown(values, results.study.mode, baseline), *named]
    margin = 0.04 * (max(ends) - min(ends))
    layout = {
        "xaxis": _counting_axis(results.study.unit, longest),
        "yaxis": axis(metric, range=[min(ends) - margin, max(ends) + margin]),
        "showlegend": True,
    }
    sampled = len(shown) < len(records)
    note = f"{len(shown)} of {len(records):,} trials, of all ranks." if sampled else ""
    return Figure("All trials", data, layout, note)


def _of_leader(record: TrialRecord, role: str) -> Figure:
    data = [
        *_band(record, "val_loss"),
        _curve("training", record, "train_loss", BLUE),
        _curve("validation", record, "val_loss", ORANGE),
    ]
    kept = (record.best_index or 0) + 1
    mark = {"type": "line", "x0": kept, "x1": kept, "y0": 0, "y1": 1, "yref": "paper"}
    layout = {
        "xaxis": _counting_axis(record.unit, len(record.history)),
        "yaxis": axis("loss"),
        "shapes": [mark | {"line": {"color": FAINT, "width": 1, "dash": "dot"}}],
    }
    note = f"The dotted line marks its best {record.unit}, {kept}."
    if len(data) > 2:
        note += " The band is one standard deviation over folds and seeds."
    return Figure(f"The {role} trial's loss", data, layout, note)


def _band(record: TrialRecord, metric: str) -> list[Trace]:
    edges = [
        (epoch + 1, mean - deviation, mean + deviation)
        for epoch in _epochs(record, metric)
        if (mean := record.history[epoch].get(metric)) is not None
        and (deviation := record.spreads[epoch].get(metric)) is not None
    ]
    if not edges:
        return []
    x, low, high = zip(*edges, strict=True)
    outline = line("spread", x + x[::-1], low + high[::-1], ORANGE, 0)
    filled = {"fill": "toself", "fillcolor": "rgba(217, 115, 13, 0.13)", "showlegend": False}
    return [outline | filled | {"hovertemplate": "", "hoverinfo": "skip"}]
