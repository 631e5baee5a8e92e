"""Keeping text from running as a formula when a CSV file is opened in a spreadsheet."""

import polars as pl

_FORMULA = r"^\s*[=+@-]"
_HARMLESS = r"^\s*([+-]|[+-]([0-9][0-9.,]*|[.,][0-9]+)([eE][+-]?[0-9]+)?%?)\s*$"


def escape_formulas(frame: pl.DataFrame, *, header: bool = True) -> tuple[pl.DataFrame, int]:
    """The frame with `'` before each cell and name that would run, and how many those are.

    Numbers and a lone sign, as for a strand of DNA, stay as they are.

    >>> frame, count = escape_formulas(pl.DataFrame({"id": ["=1+1", "-5", "-"]}))
    >>> frame["id"].to_list(), count
    (["'=1+1", '-5', '-'], 1)
    """
    names, count = _escaped(pl.Series(frame.columns, dtype=pl.String))
    count *= header
    columns: dict[str, pl.Series] = {}
    for name, cells in zip(names, frame, strict=True):
        if cells.dtype in (pl.String, pl.Categorical, pl.Enum):
            cells, found = _escaped(cells.alias("cells").cast(pl.String))
            count += found
        while name in columns:
            name = f"'{name}"
        columns[name] = cells
    return pl.DataFrame(columns), count


def _escaped(cells: pl.Series) -> tuple[pl.Series, int]:
    runs = (cells.str.contains(_FORMULA) & ~cells.str.contains(_HARMLESS)).fill_null(False)
    count = int(runs.sum())
    return ("'" + cells).zip_with(runs, cells) if count else cells, count
