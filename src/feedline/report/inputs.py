"""Which inputs matter: the permutation importances that the run has stored, as plots."""

from dataclasses import dataclass

from feedline.common.formatting import counted
from feedline.report.evidence import Evidence
from feedline.report.figures import BLUE, FAINT, INK, Figure, axis, rounded, ticks
from feedline.report.text import clipped, metric_title, number
from feedline.tabular.experiment.results import TableResults
from feedline.tabular.training.findings import InputImportance, ShuffledInputs

_MOST_BARS = 15
_MINOR = 0.005
"""A smaller fall of R², ROC AUC or accuracy is drawn in grey."""
_DOMINANT = 10
"""An input is named if its fall is so many times that of the next."""


@dataclass(frozen=True)
class InputsOfLabel:
    label: str
    figure: Figure
    dominant: str | None
    """The input on which the model relies almost alone, if there is one."""


def input_plots(results: TableResults, evidence: list[Evidence]) -> list[InputsOfLabel]:
    """Return a plot for each label that has importances, in the order of the `evidence`."""
    found = results.study.importance
    return [
        InputsOfLabel(
            name, _bars(found[name], name if evidence[1:] else ""), _dominant(found[name])
        )
        for name in (item.label.name for item in evidence)
        if name in found and found[name].inputs
    ]


def _dominant(importance: InputImportance) -> str | None:
    first, *others = importance.inputs
    rival = max([_MINOR, *(other.fall for other in others)])
    return first.first if first.count == 1 and first.fall > _DOMINANT * rival else None


def _name(inputs: ShuffledInputs) -> str:
    if inputs.count == 1:
        return inputs.first
    return f"{clipped(inputs.first, 13)} to {clipped(inputs.last, 13)} ({inputs.count:,})"


def _bars(importance: InputImportance, title: str) -> Figure:
    shown, metric = importance.inputs[:_MOST_BARS], metric_title(importance.metric)
    falls = [max(inputs.fall, 0) for inputs in shown]
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": rounded(falls),
        "y": list(range(len(shown))),
        "texttemplate": " %{x:.3f}",
        "textposition": "outside",
        "hoverinfo": "skip",
        "width": 0.6,
        "marker": {"color": [BLUE if fall >= _MINOR else FAINT for fall in falls]},
    }
    rows = ticks(list(map(_name, shown)), 40)
    rows |= {"range": [len(shown) - 0.5, -0.5], "tickfont": {"color": INK}}
    most = 1.2 * max(falls[0], 2 * _MINOR)
    layout = {
        "xaxis": axis(f"fall in {metric}", range=[0, most], fixedrange=True),
        "yaxis": axis(**rows, fixedrange=True),
    }
    note = (
        f"With nothing shuffled, {metric} is {number(importance.score)} on these "
        f"{counted(importance.rows, 'validation row')}."
    )
    if any(inputs.count > 1 for inputs in shown):
        note += " A range of inputs was shuffled as one, and has their number in brackets."
    return Figure(title, [bars], layout, note, 60 + 24 * len(shown))
