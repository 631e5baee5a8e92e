"""Formatting numbers, durations and the user's text for the report."""

import html

from feedline.common.formatting import printable

_TITLES = {
    "f1": "F1",
    "mcc": "MCC",
    "roc_auc": "ROC AUC",
    "pr_auc": "PR AUC",
    "mae": "MAE",
    "rmse": "RMSE",
    "r2": "R²",
    "spearman": "Spearman",
}


def metric_title(name: str) -> str:
    return _TITLES.get(name, name)


def number(value: float | None) -> str:
    """Format a metric so that the values in one column line up.

    >>> [number(value) for value in (0.5, -1e-9, 12.3456, 250000.7, 3e12, 0.0)]
    ['0.5000', '-1.00e-09', '12.35', '250,001', '3.00e+12', '0.0000']
    """
    if value is None:
        return "\N{EN DASH}"
    size = abs(value)
    if 0 < size < 1e-3 or size >= 1e9:
        return f"{value:.2e}"
    return f"{value:,.{4 if size < 10 else 2 if size < 1000 else 0}f}"


def duration(seconds: float) -> str:
    """Format a duration in the unit that suits it.

    >>> duration(0.042), duration(12.34), duration(600), duration(9000)
    ('42 ms', '12.3 s', '10.0 min', '2.5 h')
    """
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    size, unit = (1, "s") if seconds < 120 else (60, "min") if seconds < 7200 else (3600, "h")
    return f"{seconds / size:,.1f} {unit}"


def clipped(text: str, most: int = 80) -> str:
    """Cut the middle out of a long `text`, since long names tend to differ at their ends.

    >>> clipped("model.params.encoder.width", 15)
    'model.p…r.width'
    """
    half = (most - 1) // 2
    return text if len(text) <= most else f"{text[:half]}…{text[-half:]}"


def inert(text: str, most: int = 60) -> str:
    """Escape the user's `text` for a plot, where plotly would read tags and entities in it.

    It must not become part of a `hovertemplate`, which has a syntax of its own.

    >>> inert("<b>&amp;")
    '&lt;b&gt;&amp;amp;'
    """
    return html.escape(clipped(printable(text), most), quote=False)
