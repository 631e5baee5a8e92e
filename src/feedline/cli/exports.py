"""A sweep's trials for other programs."""

import shlex
import tempfile
from pathlib import Path

from feedline import atomic
from feedline.cli.failures import writing_to
from feedline.cli.terminal import print_file, say
from feedline.experiment.results import Results
from feedline.search.formatting import counted
from feedline.search.observer import Observer


def print_csv(results: Results, *, raw: bool) -> None:
    from feedline.encoding.predictions import escape_formulas

    frame, escaped = (results.frame(), 0) if raw else escape_formulas(results.frame())
    print_file(frame.write_csv())
    tell_of_escapes(escaped)


def tell_of_escapes(cells: int) -> None:
    if cells:
        Observer().note(
            f"Put a ' before {counted(cells, 'cell')} that a spreadsheet would run as a formula. "
            "--raw writes them as they are."
        )


def write_study(results: Results, path: Path) -> None:
    from feedline.search.optuna_bridge import export_study

    # Optuna would add to a journal that is already there.
    with tempfile.TemporaryDirectory() as folder, writing_to(path):
        fresh = Path(folder, "study.log")
        export_study(results.study, results.manifest.experiment.space, fresh)
        atomic.write(path, fresh.read_bytes())
    say(f"Wrote {path}. To open it: optuna-dashboard {shlex.quote(str(path))}")
