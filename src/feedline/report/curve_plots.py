"""The learning curves of all trials, and of the best one."""

from collections.abc import Sequence

from feedline.experiment.results import Results
from feedline.report.figures import (
    BLUE,
    FAINT,
    INK,
    ORANGE,
    Figure,
    Trace,
    axis,
    guide,
    line,
    thinned,
)
from feedline.report.search_plots import integer_ticks, worst_shown
from feedline.search.study import TrialRecord

_MOST_CURVES = 50
_MOST_EPOCHS = 100


def learning_curves(results: Results) -> list[Figure]:
    records = [record for record in results.study.leaderboard() if record.value is not None]
    if not records:
        return []
    role = "best" if records[0] is results.study.best else "leading"
    return [_of_trials(results, records, role), _of_leader(records[0], role)]


def _epochs(record: TrialRecord) -> list[int]:
    """Choose the indices into the trial's history to draw. The best epoch is among them."""
    return sorted({*thinned(range(len(record.history)), _MOST_EPOCHS), record.best_index or 0})


def _curve(name: str, record: TrialRecord, metric: str, colour: str, width: float = 2) -> Trace:
    epochs = _epochs(record)
    values = [record.history[epoch].get(metric) for epoch in epochs]
    curve = line(name, [epoch + 1 for epoch in epochs], values, colour, width)
    return curve | ({"mode": "markers", "marker": {"color": colour}} if len(epochs) == 1 else {})


def _of_trials(results: Results, records: Sequence[TrialRecord], role: str) -> Figure:
    metric, control = results.study.metric, results.study.control
    leader, *others = shown = thinned(records, _MOST_CURVES)
    data: list[Trace] = [
        _curve(f"trial {record.number}", record, metric, FAINT, 1) | {"showlegend": False}
        for record in others
    ]
    values = [value for curve in data for value in curve["y"] if value is not None]
    data.append(_curve(f"trial {leader.number} ({role})", leader, metric, ORANGE, 2.5))
    if control is not None and control.value is not None:
        data.append(_curve("control", control, metric, INK, 1.5))
    longest = max(len(record.history) for record in shown)
    if (baseline := results.baseline().get(metric)) is not None:
        data.append(guide("baseline", [1, max(longest, 2)], [baseline, baseline]))

    # The axis leaves out wild trials, but none of the lines that have a name.
    named = [value for curve in data[len(others) :] for value in curve["y"] if value is not None]
    values += named
    best = max(values) if results.study.mode == "max" else min(values)
    ends = [best, worst_shown(values, results.study.mode, baseline), *named]
    margin = 0.04 * (max(ends) - min(ends))
    layout = {
        "xaxis": axis("epoch", **integer_ticks(longest)),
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
        "xaxis": axis("epoch", **integer_ticks(len(record.history))),
        "yaxis": axis("loss"),
        "shapes": [mark | {"line": {"color": FAINT, "width": 1, "dash": "dot"}}],
    }
    note = f"The dotted line marks its best epoch, {kept}."
    if len(data) > 2:
        note += " The band is one standard deviation over folds and seeds."
    return Figure(f"The {role} trial's loss", data, layout, note)


def _band(record: TrialRecord, metric: str) -> list[Trace]:
    edges = [
        (epoch + 1, mean - deviation, mean + deviation)
        for epoch in _epochs(record)
        if (mean := record.history[epoch].get(metric)) is not None
        and (deviation := record.spreads[epoch].get(metric)) is not None
    ]
    if not edges:
        return []
    x, low, high = zip(*edges, strict=True)
    outline = line("spread", x + x[::-1], low + high[::-1], ORANGE, 0)
    filled = {"fill": "toself", "fillcolor": "rgba(217, 115, 13, 0.13)", "showlegend": False}
    return [outline | filled | {"hovertemplate": "", "hoverinfo": "skip"}]
