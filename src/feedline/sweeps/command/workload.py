"""A sweep of a command, on the driver."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from feedline.common.identity import Summary
from feedline.common.named_files import OF_OUTPUTS, find_files, find_named, suffix_of
from feedline.common.reads import Stamp
from feedline.common.usercode import Code
from feedline.errors import ModelError, RunError
from feedline.sweeps.command import template
from feedline.sweeps.command.jobs import CommandData, CommandJob
from feedline.sweeps.command.results import CommandResults
from feedline.sweeps.command.settings import CommandExperiment
from feedline.sweeps.engines.assets import WorkerAssets
from feedline.sweeps.engines.pool import WorkerPool
from feedline.sweeps.function.workload import ParamsWorkload
from feedline.sweeps.runs.file_record import FileRecord
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.runs.resuming import RunStart, changes_since
from feedline.sweeps.runs.study import TrialRecord
from feedline.sweeps.settings.foreign import refuse_foreign_spaces

_OF_OUTPUTS = OF_OUTPUTS - {".json", ".yaml"}  # A command is often given its settings in these.


@dataclass(frozen=True)
class CommandRequest:
    experiment: CommandExperiment
    directory: Path
    """The folder in which the command runs."""
    file: Path | None = None
    """The experiment file, if there is one."""

    @classmethod
    def stored(cls, results: CommandResults) -> "CommandRequest":
        if not (directory := Path(results.manifest.directory)).is_dir():
            raise RunError(
                f"The command of {results.folder.path} ran in {directory}, which is gone. Resume "
                f"it from its new place: feedline tune EXPERIMENT --out {results.folder.path}"
            )
        return cls(results.manifest.experiment, directory)

    def with_overrides(self, **overrides: Any) -> "CommandRequest":
        return replace(self, experiment=self.experiment.with_overrides(**overrides))

    def check(self) -> None:
        """Refuse what cannot work on this machine."""
        refuse_foreign_spaces(self.experiment.params, ("params",))
        program = self.experiment.arguments[0]
        path = self.directory / program if "/" in program else program
        if not template.placeholders([program]) and shutil.which(path) is None:
            raise ModelError(
                f"The command's program {program!r} was not found, or is not executable. Write a "
                "script as 'python train.py' or './train.sh', from the experiment file's folder."
            )

    def summary(self, moves: object = None) -> Summary:
        """The files that the command names, and the user's modules that its scripts import."""
        files = find_files(self.named_paths())
        for script in [path for path in files if path.endswith(".py")]:
            code, reference = Code(self.directory), f"{script}:main"
            with suppress(ModelError):
                files |= find_files(str(code.home(reference) / n) for n in code.sources(reference))
        return Summary({}, [], files, set())

    def named_paths(self) -> list[str]:
        return [os.path.normpath(self.directory / name) for name in self._names() if name]

    def _names(self) -> Iterator[str]:
        for point in self.experiment.space.corner_points():
            values = dict(template.named_values(point.values["params"]))
            arguments = template.filled(self.experiment.arguments, values)
            for before, argument in zip(["", *arguments], arguments, strict=False):
                yield from (argument, argument.partition("=")[2])
                if before == "-m":
                    module = argument.replace(".", "/")
                    yield from (f"{module}.py", f"{module}/__main__.py")


class CommandWorkload(ParamsWorkload):
    runner = "feedline.sweeps.command.runner:CommandRunner"
    results_type = CommandResults
    settings: CommandExperiment

    def __init__(self, request: CommandRequest) -> None:
        super().__init__()
        self._request, self.settings = request, request.experiment
        self.code, python_path = Code(request.directory), os.environ.get("PYTHONPATH", "")
        self._data = CommandData(self.settings.metrics, str(request.directory), python_path)

    def prepare(
        self, start: RunStart[CommandResults], pool: WorkerPool, observer: Observer
    ) -> CommandResults:
        if start.stored is None or start.may_restart or start.revises:
            refuse_foreign_spaces(self.settings.params, ("params",))
        summary = self._request.summary()
        sources = map(Path, [*summary.files, *find_named(self._request.named_paths())])
        start.folder.restrict_to(filter(None, [self._request.file, *sources]))
        start.check_identity(lambda moves: summary, None, observer)
        _watch(start, summary.files)
        pool.provide(self._data, Code(start.folder.code))
        results = start.commit(directory=self._data.directory)
        self.follow(results)
        return results

    def prepare_replay(self, results: CommandResults, observer: Observer) -> WorkerAssets:
        self.follow(results, replays=True)
        if changes := changes_since(results, self._request.summary, None):
            observer.warn(f"Since the sweep, there are changes to {', '.join(changes)}.")
        return WorkerAssets(self._data, Code())

    def payload(self, records: Sequence[TrialRecord]) -> Any:
        """A trial runs the present command, unless that was changed for other parameters."""
        trial, own = super().payload(records), self._results.manifest.settings_of(records[0])
        now, then = (template.placeholders(each.arguments) for each in (self.settings, own))
        same = {*now} ^ {*then} <= {*template.OF_THE_TRIAL}
        return CommandJob(trial, (self.settings if same else own).arguments)


def _watch(start: RunStart[CommandResults], named: Mapping[str, Stamp]) -> None:
    """Nobody sees what a command opens. So each file that it names counts as read."""
    files = start.files
    known = FileRecord.read(start.folder).files if start.stored else named
    for path, stamp in named.items():
        if path not in files.stamps and not files.is_output(path):
            files.stamps[path] = stamp
            files.note(path, None)
        # A log, a model or a file that has appeared since the run began may be the command's own.
        suffix = suffix_of(path)
        if suffix in _OF_OUTPUTS or (path not in known and suffix not in (".py", ".yaml")):
            files.writable.add(path)
