"""The commands that take an experiment: tune, init, check and schema."""

import json
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from feedline.cli.terminal import print_file, say
from feedline.errors import ArgumentError

Target = Annotated[
    Path,
    Argument(
        metavar="DATA|EXPERIMENT|RUN",
        help="A table with --label, images in class folders, an experiment file, or a run folder.",
    ),
]
Labels = Annotated[
    list[str] | None,
    Option(
        "--label",
        metavar="COLUMN",
        help="A column to predict, or a pattern such as 'tf_*'. May be repeated.",
    ),
]
Meta = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="A column to carry along, unseen by the model. May be repeated."),
]
Split = Annotated[
    str | None,
    Option(
        metavar="HOW",
        help="random, group=COLUMN, time=COLUMN or column=COLUMN. Default: as the table shows.",
    ),
]
Thresholds = Annotated[
    list[str] | None,
    Option(
        "--threshold",
        metavar="[LABEL=]P",
        help="Predict the positive class from this probability on. May be repeated.",
    ),
]
Debug = Annotated[bool, Option("--debug", help="Show tracebacks.")]


class EngineName(StrEnum):
    local = "local"
    ray = "ray"


def _count(help: str, least: int = 1) -> Any:
    return Option(metavar="N", min=least, help=help)


def tune(
    target: Target,
    labels: Labels = None,
    meta: Meta = None,
    split: Split = None,
    out: Annotated[
        Path | None, Option(metavar="RUN", help="The run folder. Default: one under runs.")
    ] = None,
    trials: Annotated[int | None, _count("How many trials. Raise it to extend a sweep.")] = None,
    epochs: Annotated[int | None, _count("The most epochs of a trial.")] = None,
    jobs: Annotated[int | None, _count("Trials at once. Default: by the cores and GPUs.")] = None,
    seed: Annotated[int | None, _count("Decides the split, the order and the weights.", 0)] = None,
    threshold: Thresholds = None,
    time: Annotated[
        str | None,
        Option(metavar="DURATION", help="A time limit, such as 2h. You can resume later."),
    ] = None,
    keep: Annotated[int | None, _count("Keep only the weights of the best N trials.")] = None,
    accept_changes: Annotated[
        bool,
        Option("--accept-changes", help="Resume despite a changed search, globals or function."),
    ] = False,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Run the failed trials again, from their checkpoints.")
    ] = False,
    engine: Annotated[EngineName | None, Option(help="Where trials run. Default: local.")] = None,
    address: Annotated[
        str | None, Option(help="A Ray cluster's address. Default: a private local instance.")
    ] = None,
    debug: Debug = False,
) -> None:
    """Search for the best model. The same command resumes a sweep that was stopped."""
    from feedline.api.workloads import read_results, workload_for
    from feedline.cli.progress import watching
    from feedline.sweeps.engines.options import EngineOptions
    from feedline.sweeps.runs.folder import RunFolder
    from feedline.sweeps.search.driver import run_sweep

    experiment = _experiment(target, labels, meta)
    table = {"epochs": epochs, "split": _split(split), "threshold": parse_thresholds(threshold)}
    overrides = {"trials": trials, "seed": seed, "time": time, "keep": keep}
    options = EngineOptions(engine and engine.value, jobs, address)
    workload, out = workload_for(experiment, table, out=out, **overrides)
    with watching() as observer:
        run_sweep(
            workload,
            out,
            options,
            observer,
            accept_changes=accept_changes,
            retry_failed=retry_failed,
        )

    from feedline.cli.summary import print_summary

    print_summary(read_results(RunFolder(out)))


def init(
    data: Annotated[Path, Argument(metavar="DATA", help="The table.")],
    labels: Labels = None,
    meta: Meta = None,
    split: Split = None,
    debug: Debug = False,
) -> None:
    """Print the experiment file that is inferred from a table, ready to edit."""
    from feedline.cli.progress import watching
    from feedline.tabular.encoding.reading.image_folder import ImageFolder
    from feedline.tabular.encoding.survey import infer
    from feedline.tabular.experiment.request import Request
    from feedline.tabular.experiment.settings import dump

    if not labels and not ImageFolder.at(data):
        raise ArgumentError(f"Name the column to predict: feedline init {data} --label COLUMN")
    request = Request.of(_experiment(data, labels, meta)).with_overrides(split=_split(split))
    spec, notices = infer(request.experiment.data, source=request.source, code=request.code)
    with watching() as observer:
        for notice in notices:
            observer.note(notice)
    print_file(dump(request.experiment.model_copy(update={"data": spec})))


def check(
    target: Target,
    labels: Labels = None,
    meta: Meta = None,
    split: Split = None,
    debug: Debug = False,
) -> None:
    """Find what would break the sweep, in seconds."""
    from feedline.api.workloads import command_request, function_request
    from feedline.cli.progress import watching
    from feedline.cli.summary import print_columns, print_verdict
    from feedline.sweeps.engines.inline import open_inline
    from feedline.sweeps.settings.foreign import refuse_foreign_spaces
    from feedline.tabular.experiment.check import check_corners, describe_data, fusing_advice
    from feedline.tabular.experiment.jobs import TableData
    from feedline.tabular.experiment.request import Request
    from feedline.tabular.experiment.workload import TableWorkload

    experiment = _experiment(target, labels, meta)
    if (found := function_request(experiment)) is not None:
        refuse_foreign_spaces(found[0].experiment.params, ("params",))
        found[0].load()
        say(f"The settings are valid, and {found[0].experiment.function} takes a trial.", "green")
        return
    if (named := command_request(experiment)) is not None:
        named[0].check()
        say("The settings are valid, and the command's program exists.", "green")
        return
    request = Request.of(experiment).with_overrides(split=_split(split))
    with watching() as observer:
        prepared = request.prepare(observer.progress)
        describe_data(request, prepared, observer)
    print_columns(prepared.folds[0].schema)
    with open_inline(TableWorkload.runner, request.experiment.resources) as pool:
        pool.provide(TableData(prepared.folds), request.code)
        findings = check_corners(request, prepared.folds, pool)
    for notice in findings.notices:
        observer.note(notice)
    findings.raise_faults()
    print_verdict(findings.probes, fusing_advice(request, prepared.folds))


def schema(
    function: Annotated[
        bool, Option("--function", help="For a file that names a function.")
    ] = False,
    command: Annotated[bool, Option("--command", help="For a file that names a command.")] = False,
) -> None:
    """Print the experiment file's JSON Schema, for editors."""
    if function and command:
        raise ArgumentError("--function and --command are different schemas. Give one of them.")
    package = (
        "sweeps.function" if function else "sweeps.command" if command else "tabular.experiment"
    )
    print(json.dumps(import_module(f"feedline.{package}.settings").json_schema(), indent=2))


def parse_thresholds(options: list[str] | None) -> float | dict[str, float] | None:
    """What `--threshold` stands for: one probability for all labels, or one for each of some."""
    thresholds = {}
    for option in options or ():
        label, _, probability = option.rpartition("=")
        try:
            thresholds[label] = float(probability)
        except ValueError:
            raise ArgumentError(
                f"--threshold is {option!r}. Give a probability such as 0.2, or LABEL=0.2."
            ) from None
    if "" in thresholds and len(options or ()) > 1:
        raise ArgumentError("Several --threshold options each need their label, as in LABEL=0.2.")
    return thresholds.get("", thresholds or None)


def _split(option: str | None) -> str | dict[str, Any] | None:
    """The `data.split` that `--split` stands for. Commas separate the parts of a time."""
    if option is None or option == "random":
        return option
    kind, _, column = option.partition("=")
    if kind not in ("group", "time", "column") or not column:
        raise ArgumentError(
            f"--split is {option!r}. Give random, group=COLUMN, time=COLUMN or column=COLUMN."
        )
    return {kind: column.split(",") if kind == "time" else column}


def _experiment(target: Path, labels: list[str] | None, meta: list[str] | None) -> Any:
    """The experiment that the arguments stand for, as `fl.tune` takes it."""
    from feedline.sweeps.runs.folder import RunFolder
    from feedline.tabular.encoding.reading.image_folder import LABEL, ImageFolder

    if not labels and ImageFolder.at(target):
        labels = [LABEL]
    is_experiment = target.suffix.lower() in (".yaml", ".yml") or RunFolder(target).exists()
    if labels and not is_experiment:
        return {"data": {"path": str(target), "labels": labels, "meta": meta or []}}
    if not is_experiment and target.suffix.lower() != ".json":
        if not target.exists() and not any(sign in str(target) for sign in "*?["):
            raise ArgumentError(
                f"{target} does not exist. Give a table, an experiment file or a run folder."
            )
        raise ArgumentError(
            f"Name the column of {target} to predict, with --label COLUMN. "
            "If it is an experiment file, its name must end in .yaml."
        )
    if labels or meta:
        raise ArgumentError(
            f"--label and --meta go with a table, but {target} has its own data.labels and "
            "data.meta. Leave them out."
        )
    return target
