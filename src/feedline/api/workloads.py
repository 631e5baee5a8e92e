"""Telling whether an experiment or a run folder is of a table, a function or a command."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feedline.common.usercode import Code
from feedline.errors import ArgumentError, ExperimentError
from feedline.sweeps.runs.folder import RunFolder, default_folder
from feedline.sweeps.runs.results import Results
from feedline.sweeps.settings.document import from_file

if TYPE_CHECKING:
    from feedline.sweeps.command.workload import CommandRequest
    from feedline.sweeps.function.request import FunctionRequest
    from feedline.sweeps.search.workload import Workload
    from feedline.tabular.experiment.results import TableResults


def read_results(folder: RunFolder) -> Results:
    if (kind := _stored_kind(folder)) == "command":
        from feedline.sweeps.command.results import CommandResults

        return CommandResults.read(folder)
    if kind == "function":
        from feedline.sweeps.function.results import FunctionResults

        return FunctionResults.read(folder)
    from feedline.tabular.experiment.results import TableResults

    return TableResults.read(folder)


def table_results(results: Results) -> "TableResults":
    """Return the results, for something that needs a table's model."""
    from feedline.tabular.experiment.results import TableResults

    if results.manifest.workload == "command":
        raise ArgumentError(
            f"{results.folder.path} swept a command, so feedline has no model of it."
        )
    if not isinstance(results, TableResults):
        raise ArgumentError(
            f"{results.folder.path} swept a function, so feedline cannot build its model. Build it "
            "from run.best['params'], and load run.state('model')."
        )
    return results


def function_request(experiment: Any) -> "tuple[FunctionRequest, Path] | None":
    """Return the request and its default run folder, if the experiment names a function."""
    if _kind_of(experiment) != "function":
        return None
    path = _path_of(experiment)
    from feedline.sweeps.function import results, settings
    from feedline.sweeps.function.request import FunctionRequest

    if path is None:
        parsed = settings.parse(experiment)
        return FunctionRequest(parsed, Code()), default_folder(parsed.function.rpartition(":")[2])
    if (folder := RunFolder(path)).exists():
        return FunctionRequest.stored(results.FunctionResults.read(folder), None), path
    request = FunctionRequest(
        settings.FunctionExperiment.checked(from_file(path)), Code(path.absolute().parent), path
    )
    return request, default_folder(path.stem)


def command_request(experiment: Any) -> "tuple[CommandRequest, Path] | None":
    """Return the request and its default run folder, if the experiment names a command."""
    if _kind_of(experiment) != "command":
        return None
    from feedline.sweeps.command import results, settings
    from feedline.sweeps.command.workload import CommandRequest

    if (path := _path_of(experiment)) is None:
        return CommandRequest(settings.parse(experiment), Path.cwd()), default_folder("command")
    if (folder := RunFolder(path)).exists():
        return CommandRequest.stored(results.CommandResults.read(folder)), path
    parsed = settings.CommandExperiment.checked(from_file(path, settings.keeps_spelling))
    return CommandRequest(parsed, path.absolute().parent, path), default_folder(path.stem)


def workload_for(
    experiment: Any, table: Mapping[str, Any], *, out: Path | None, **overrides: Any
) -> "tuple[Workload, Path]":
    """Return the workload and its run folder. `table` has what only a table's sweep takes."""
    if (found := function_request(experiment)) is not None:
        from feedline.sweeps.function.workload import FunctionWorkload

        _require_none(table, "This experiment sweeps a function")
        return FunctionWorkload(found[0].with_overrides(**overrides)), out or found[1]
    if (named := command_request(experiment)) is not None:
        from feedline.sweeps.command.workload import CommandWorkload

        _require_none(table, "This experiment sweeps a command")
        return CommandWorkload(named[0].with_overrides(**overrides)), out or named[1]
    from feedline.tabular.experiment.request import Request
    from feedline.tabular.experiment.workload import TableWorkload

    data, model = table.get("data"), table.get("model")
    asked = Request.of(experiment, data=data, model=model, out=out, may_resume=True)
    own = {name: table.get(name) for name in ("epochs", "split", "threshold")}
    return TableWorkload(asked.with_overrides(**own, **overrides)), asked.out


def stored_workload(
    results: Results, function: Any = None, encoders: Sequence[type] = (), **table: Any
) -> "Workload":
    """Return the workload that began a run, for a replay. `table` has `data` and `model`."""
    from feedline.sweeps.command.results import CommandResults
    from feedline.sweeps.function.results import FunctionResults

    if isinstance(results, CommandResults):
        from feedline.sweeps.command.workload import CommandRequest, CommandWorkload

        _require_none(table, f"{results.folder.path} swept a command")
        return CommandWorkload(CommandRequest.stored(results))
    if isinstance(results, FunctionResults):
        from feedline.sweeps.function.request import FunctionRequest
        from feedline.sweeps.function.workload import FunctionWorkload

        _require_none(table, f"{results.folder.path} swept a function")
        return FunctionWorkload(FunctionRequest.stored(results, function))
    from feedline.tabular.experiment.request import Request
    from feedline.tabular.experiment.workload import TableWorkload

    return TableWorkload(Request.stored(results.folder, encoders=encoders, **table))


def _path_of(experiment: Any) -> Path | None:
    return Path(experiment) if isinstance(experiment, str | os.PathLike) else None


def _kind_of(experiment: Any) -> str:
    """Return the name of the workload of a dict, an experiment file or a run folder."""
    if (path := _path_of(experiment)) is not None and (folder := RunFolder(path)).exists():
        return _stored_kind(folder)
    written = experiment
    with suppress(ExperimentError):  # The table's reader reports it.
        written = from_file(path).value if path else experiment
    keys = written if isinstance(written, Mapping) else ()
    return next((kind for kind in ("function", "command") if kind in keys), "table")


def _stored_kind(folder: RunFolder) -> str:
    return folder.metadata(lambda values: str(values["workload"]))


def _require_none(table: Mapping[str, Any], why: str) -> None:
    for name, value in table.items():
        if value is not None:
            raise ArgumentError(f"{why}, and {name} is for a table. Leave it out.")
