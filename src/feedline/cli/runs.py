"""The commands that take a run folder: show, predict, replay and report."""

import json
import shlex
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from feedline.cli.failures import WORK_FAILED
from feedline.cli.sweeps import Debug, Thresholds, parse_thresholds
from feedline.cli.terminal import print_file, say_written
from feedline.common import atomic
from feedline.common.formatting import counted
from feedline.errors import ArgumentError
from feedline.sweeps.runs.outputs import writing_to

if TYPE_CHECKING:
    from feedline.sweeps.runs.results import Results

RunPath = Annotated[Path, Argument(metavar="RUN", help="The run folder.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
Raw = Annotated[
    bool, Option("--raw", help="Do not escape text that a spreadsheet would run as a formula.")
]


def show(
    run: RunPath,
    as_json: AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print the trials as CSV.")] = False,
    raw: Raw = False,
    every: Annotated[bool, Option("--all", help="List all trials and all metrics.")] = False,
    trial: Annotated[
        int | None, Option(metavar="N", help="Show one trial, with its history and its output.")
    ] = None,
    study: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write an Optuna journal file, for optuna-dashboard."),
    ] = None,
) -> None:
    """Show a sweep's trials and its best result, also while it runs."""
    from feedline.cli.summary import print_leaderboard, print_output, print_summary, print_trial

    if as_json + as_csv + (study is not None) > 1:
        raise ArgumentError("--json, --csv and --study are different outputs. Give one of them.")
    if trial is not None and (as_csv or study is not None):
        raise ArgumentError("--csv and --study cover all trials. Leave out --trial, or use --json.")
    results = open_run(run)
    if trial is not None:
        record = results.study.trial(trial)
        if as_json:
            print(json.dumps(results.trial(record) | {"output": results.folder.output(record)}))
        else:
            print_trial(record)
            print_output(results.folder, record)
    elif as_json:
        print(json.dumps(results.to_dict()))
    elif as_csv:
        _print_csv(results, raw=raw)
    elif study is not None:
        _write_study(results, study)
    else:
        print_leaderboard(results, every=every)
        print_summary(results)


def predict(
    run: RunPath,
    data: Annotated[Path, Argument(metavar="DATA", help="The rows. Labels may be absent.")],
    out: Annotated[Path, Option(metavar="FILE", help="A .csv, .tsv, .jsonl, .parquet or .arrow.")],
    threshold: Thresholds = None,
    allow_empty: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="An input that all rows may lack. May be repeated."),
    ] = None,
    raw: Raw = False,
    debug: Debug = False,
) -> None:
    """Apply the tuned model to new rows. This runs the folder's copy of model.py."""
    from feedline.api.workloads import table_results
    from feedline.cli.progress import watching

    results, given = table_results(open_run(run)), parse_thresholds(threshold)
    if out.exists() and data.exists() and out.samefile(data):
        raise ArgumentError(f"--out would overwrite the data in {data}. Give another file.")

    from feedline.sweeps.engines.inline import in_foreground
    from feedline.tabular.encoding.output import write_predictions
    from feedline.tabular.experiment.predictor import Predictor
    from feedline.tabular.experiment.thresholds import describe_decisions

    resources = results.manifest.experiment.resources
    with watching() as observer, redirect_stdout(sys.stderr), in_foreground(resources) as device:
        predictor = Predictor(results, None, device)
        frames = predictor.frames(data, observer, threshold=given, allow_empty=allow_empty or ())
        with writing_to(out):
            written = write_predictions(frames, out, raw=raw)
        for sentence in describe_decisions(results.binary_labels, predictor.thresholds(given)):
            observer.note(sentence)
    _tell_of_escapes(written.escaped)
    say_written(out, f"Wrote {counted(written.rows, 'row')} to {out}")


def replay(
    run: RunPath,
    trial: Annotated[int, Option(metavar="N", help="The trial's number.")],
    as_json: AsJson = False,
    data: Annotated[
        Path | None, Option(metavar="PATH", help="The training data, if it has moved.")
    ] = None,
    debug: Annotated[
        bool, Option("--debug", help="Raise an error in the model, for a debugger.")
    ] = False,
) -> None:
    """Train one trial again in the foreground. This runs the folder's copy of the code."""
    from feedline.api.workloads import stored_workload
    from feedline.cli.summary import print_trial
    from feedline.sweeps.runs.observer import Observer
    from feedline.sweeps.search.replay import replay_trial

    results = open_run(run)
    # Plain lines and the real standard output, which a debugger's prompt needs.
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        workload = stored_workload(results, data=data)
        record = replay_trial(workload, results, trial, Observer(), catch=not debug)
    if as_json:
        print(json.dumps(results.trial(record)))
    else:
        print_trial(record)
    if record.state == "failed":
        raise typer.Exit(WORK_FAILED)


def report(
    run: RunPath,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Default: report.html in the run folder.")
    ] = None,
) -> None:
    """Write the sweep's evidence as one HTML file that works offline."""
    from feedline.report import render

    page, path = render(open_run(run)), out or run / "report.html"
    # A link that came with someone else's run folder must not choose the place.
    with writing_to(path), (atomic.output if out else atomic.replacing)(path) as file:
        file.write(page.encode(errors="backslashreplace"))
    say_written(path, f"Wrote {path}")


def open_run(run: Path) -> "Results":
    from feedline.api.workloads import read_results
    from feedline.sweeps.runs.folder import RunFolder

    return read_results(RunFolder(run))


def _print_csv(results: "Results", *, raw: bool) -> None:
    from feedline.sweeps.runs.observer import Observer
    from feedline.tabular.encoding.output import escape_formulas
    from feedline.tabular.experiment.results import TableResults
    from feedline.tabular.experiment.thresholds import describe_decisions

    frame, escaped = (results.frame(), 0) if raw else escape_formulas(results.frame())
    print_file(frame.write_csv())
    _tell_of_escapes(escaped)
    if isinstance(results, TableResults):
        for sentence in describe_decisions(results.binary_labels, {}):
            Observer().note(sentence)


def _tell_of_escapes(cells: int) -> None:
    from feedline.sweeps.runs.observer import Observer

    if cells:
        Observer().note(
            f"Put a ' before {counted(cells, 'cell')} that a spreadsheet would run as a formula. "
            "--raw writes them as they are."
        )


def _write_study(results: "Results", path: Path) -> None:
    from feedline.sweeps.search.optuna_bridge import export_study

    # Optuna would add to a journal that is already there.
    with tempfile.TemporaryDirectory() as folder, writing_to(path):
        fresh = Path(folder, "study.log")
        export_study(results.study, results.settings.space, fresh)
        with atomic.output(path) as file:
            file.write(fresh.read_bytes())
    say_written(path, f"Wrote {path}. To open it: optuna-dashboard {shlex.quote(str(path))}")
