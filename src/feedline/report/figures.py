"""The look that all plots share. A figure is the JSON that plotly.js takes.

The user's text enters one only through `text.inert`, and never as an axis's own values, which
plotly would take for numbers or dates.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from feedline.report.text import inert

INK, MUTED, FAINT, GRID = "#1b2430", "#5d6877", "#b4bdc9", "#edf0f4"
BLUE, ORANGE, RED = "#2160c4", "#d9730d", "#c0392b"
SERIES = (BLUE, ORANGE, "#12917a", "#9556b8")

_FONTS = "-apple-system, BlinkMacSystemFont, 'Segoe UI', Roboto, 'Liberation Sans', sans-serif"

Trace = dict[str, Any]
T = TypeVar("T")

TEMPLATE = {
    "layout": {
        "font": {"family": _FONTS, "size": 12, "color": MUTED},
        "margin": {"l": 8, "r": 12, "t": 8, "b": 8},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "bordercolor": FAINT, "font": {"color": INK}},
        "legend": {"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom"},
        **{
            name: {
                "automargin": True,
                "gridcolor": GRID,
                "zeroline": False,
                "exponentformat": "e",
                "minexponent": 5,
                "ticklabelstandoff": 6,
                "ticks": "",
                "ticklabeloverflow": "allow",
                "title": {"standoff": 8, "font": {"size": 12}},
            }
            for name in ("xaxis", "yaxis")
        },
    }
}


@dataclass(frozen=True)
class Figure:
    title: str
    data: list[Trace]
    layout: dict[str, Any]
    note: str = ""
    height: int = 300
    large: bool = False
    """A large figure takes two columns and two rows of its grid."""


def axis(title: str = "", /, **options: Any) -> dict[str, Any]:
    return {"type": "linear", "title": {"text": inert(title, 44)}, **options}


def ticks(names: Sequence[str], most: int = 24) -> dict[str, Any]:
    """Return the axis options that put each name at its index."""
    return {
        "tickvals": list(range(len(names))),
        "ticktext": [inert(name, most) for name in names],
        "range": [-0.5, len(names) - 0.5],
        "showgrid": False,
    }


def line(
    name: str,
    x: Iterable[Any],
    y: Iterable[Any],
    colour: str,
    width: float = 2,
    dash: str = "solid",
) -> Trace:
    return {
        "type": "scatter",
        "mode": "lines",
        "name": inert(name, 28),
        "x": rounded(x),
        "y": rounded(y),
        "line": {"color": colour, "width": width, "dash": dash},
        "hovertemplate": "%{fullData.name}<br>%{x:.4~g}, %{y:.4~g}<extra></extra>",
    }


def guide(name: str, x: Iterable[float], y: Iterable[float]) -> Trace:
    """Draw a dotted reference line, such as the baseline."""
    return line(name, x, y, MUTED, 1, "dot")


def rounded(values: Iterable[Any]) -> list[float | None]:
    """Round to seven digits, since more would only make the file larger."""
    return [None if value is None else float(f"{value:.7g}") for value in values]


def thinned(items: Sequence[T], most: int) -> list[T]:
    """Return at most `most` items, evenly spaced, with the first and the last.

    >>> thinned(range(10), 4), thinned("ab", 4)
    ([0, 3, 6, 9], ['a', 'b'])
    """
    if len(items) <= most:
        return list(items)
    return [items[step * (len(items) - 1) // (most - 1)] for step in range(most)]
