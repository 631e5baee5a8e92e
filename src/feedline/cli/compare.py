"""The command that puts runs side by side."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from feedline.cli.runs import open_run
from feedline.errors import ArgumentError


def compare(
    runs: Annotated[list[Path], Argument(metavar="RUN RUN ...", help="Two or more run folders.")],
) -> None:
    """Compare runs' settings and metrics, with paired differences on shared test rows."""
    if len(runs) < 2:
        raise ArgumentError(f"{runs[0]} is only one run. Give two or more, or use feedline show.")

    from feedline.cli.comparison import print_comparison

    print_comparison([open_run(run) for run in runs])
