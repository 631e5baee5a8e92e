"""The command that writes a run as an ONNX file."""

import sys
from collections import defaultdict
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from feedline.cli.runs import RunPath, open_run
from feedline.cli.sweeps import Debug, Thresholds, parse_thresholds
from feedline.cli.terminal import say_written
from feedline.errors import abridged

if TYPE_CHECKING:
    from feedline.tabular.export.graph import Port


def export(
    run: RunPath,
    out: Annotated[Path, Option(metavar="FILE", help="The file to write, such as model.onnx.")],
    threshold: Thresholds = None,
    debug: Debug = False,
) -> None:
    """Write what predict does as one ONNX file. This runs the folder's copy of model.py."""
    from feedline.api.workloads import table_results
    from feedline.sweeps.runs.observer import Observer

    results, given = table_results(open_run(run)), parse_thresholds(threshold)

    from feedline.data.loader.ranks import CPU
    from feedline.tabular.experiment.predictor import Predictor
    from feedline.tabular.experiment.thresholds import describe_decisions
    from feedline.tabular.export.file import export_run

    with redirect_stdout(sys.stderr):
        predictor = Predictor(results, None, CPU)
        graph = export_run(results, predictor, out, Observer(), given)
    lines = [f"Wrote {out}", "Inputs:", *_listed(graph.inputs), "Outputs:"]
    lines.append(f"  {abridged([port.name for port in graph.outputs])}")
    lines += describe_decisions(results.binary_labels, predictor.thresholds(given))
    say_written(out, "\n".join(lines))


def _listed(ports: Iterable["Port"]) -> list[str]:
    """Return a line for each group of inputs that are fed alike."""
    groups = defaultdict(list)
    for port in ports:
        groups[f"{port.signature}. {port.description}"].append(port.name)
    return [f"  {abridged(names, 50)}: {how}" for how, names in groups.items()]
