"""This module finds the files that cells name."""

import os
from pathlib import Path

import polars as pl

from feedline.tabular.encoding.cells.spelling import BadCell


def existing_files(cells: pl.Series, folder: Path) -> dict[int, str]:
    """Return the absolute path for each row that has a value. Relative ones start at `folder`."""
    paths = {row: str(folder / cell) for row, cell in enumerate(cells) if cell is not None}
    for row, path in paths.items():
        # Unlike `Path.is_file`, this does not raise for a cell that is too long to be a path.
        if not os.path.isfile(path):  # noqa: PTH113
            raise BadCell(
                row,
                f"names no file: there is none at {path[:300]}. Correct the path, which is "
                "relative to the table, or empty the cell.",
            )
    return paths
