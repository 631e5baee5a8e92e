"""What a worker does for a command: it runs it, and reports the metrics that it prints."""

import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import count
from multiprocessing.connection import wait
from pathlib import Path

from feedline.common.reads import unrecorded
from feedline.errors import FeedlineError, WorkFailed
from feedline.sweeps.command import template
from feedline.sweeps.command.jobs import CommandData, CommandJob
from feedline.sweeps.command.scanning import Scanner
from feedline.sweeps.engines.job import Job, WorkerContext
from feedline.sweeps.engines.printing import OutputPipe, echo
from feedline.sweeps.events import Completed, Event, Failed, Metrics
from feedline.sweeps.function.jobs import FunctionJob
from feedline.sweeps.runs.folder import made_for_trial
from feedline.sweeps.runs.recorder import Recorder

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_SECONDS_TO_POLL, _SECONDS_TO_FAIL = 0.1, 5
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)


class CommandRunner:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context

    def run(self, job: Job) -> None:
        work: CommandJob = job.payload
        try:
            with unrecorded():
                end = _CommandRun(work.trial, self._context).run(_arguments_of(work))
        except (FeedlineError, OSError, ValueError) as error:
            end = self.failure(error, job)
        if end is not None:
            self._context.emit([end])

    def failure(self, error: Exception, job: Job) -> Failed:
        machine = isinstance(error, OSError | WorkFailed)
        return Failed(job.payload.trial.number, str(error), machine=machine)


class _CommandRun:
    def __init__(self, trial: FunctionJob, context: WorkerContext) -> None:
        self._trial, self._context = trial, context
        self._data: CommandData = context.data
        self._scanner, self._since = Scanner(self._data.patterns), time.perf_counter()
        self._recorder = Recorder(trial.number, trial.objective, best_state=None)
        self._names: set[str] = set()

    def run(self, arguments: Sequence[str]) -> Event | None:
        """Return the trial's end, unless it was pruned or stopped."""
        number, metric, deadline = self._trial.number, self._trial.metric, math.inf
        with _started(arguments, self._data) as (process, output):
            for text in output:
                if self._context.stopping() or self._report(self._scanner.feed(text), last=False):
                    return None
                # A traceback may quote the line that prints the metric, and then has the cause.
                if mistake := self._scanner.mistake:
                    deadline = min(deadline, time.monotonic() + _SECONDS_TO_FAIL)
                    if time.monotonic() > deadline:
                        return Failed(number, mistake)
        # A batch system's SIGTERM reaches the command too, which may then end with any status.
        if self._context.stopping():
            return None
        self._report(self._scanner.finish(), last=True)
        if status := process.returncode:
            return self._failure(status)
        if mistake := self._scanner.mistake:
            return Failed(number, mistake)
        for name in self._trial.objective.names:
            if name not in self._names:
                pattern = self._data.patterns[name]
                reason = f"the command printed no line that matches {pattern}, for {name!r}."
                return Failed(number, reason)
        if self._recorder.best_rank is None:
            return Failed(number, f"diverged: {metric} is not finite in any report.")
        return Completed(number, [])

    def _report(self, reports: Iterable[Metrics], *, last: bool) -> bool:
        """Return whether the pruner has ended the trial."""
        for metrics in reports:
            self._names.update(metrics)
            began, self._since, steps = self._since, time.perf_counter(), self._trial.steps
            last |= steps is not None and self._recorder.step + 1 >= steps
            seconds = {"compute": self._since - began}
            event = self._recorder.record(metrics, lambda: None, last=last, seconds=seconds)
            if self._trial.number in self._context.emit([event]):
                return True
        return False

    def _failure(self, status: int) -> Failed:
        number = -status if status < 0 else status - 128
        names = {int(each): each.name for each in signal.Signals}
        cause = f" ({names[number]})" if number in names else ""
        said = f": {line[-300:]}" if (line := self._scanner.last_line) else "."
        reason = f"the command ended with status {status}{cause}{said}"
        return Failed(self._trial.number, reason, machine=number in _FROM_OUTSIDE)


def _arguments_of(work: CommandJob) -> list[str]:
    trial = work.trial
    values = dict(template.named_values(trial.params))
    values |= {template.NUMBER: trial.number, template.SEED: trial.seed}
    if template.FOLDER in template.placeholders(work.arguments):
        values[template.FOLDER] = str(_empty_folder(trial.folder))
    return template.filled(work.arguments, values)


def _empty_folder(path: str) -> Path:
    """Set an earlier attempt's files aside. A program that resumed from them would skip reports."""
    folder = made_for_trial(path)
    if any(folder.iterdir()):
        folder.rename(next(p for n in count(1) if not (p := Path(f"{path}-{n}")).exists()))
        folder.mkdir()
    return folder


@contextmanager
def _started(
    arguments: Sequence[str], data: CommandData
) -> Iterator[tuple["subprocess.Popen[bytes]", Iterator[str]]]:
    """Run the command under its supervisor. After the block, none of its processes is left."""
    with closing(pipe := OutputPipe()):
        with os.fdopen(pipe.writer, "wb") as writer:
            process = subprocess.Popen(
                [sys.executable, "-P", _SUPERVISOR, data.python_path, *arguments],
                cwd=data.directory,
                stdin=subprocess.PIPE,
                stdout=writer,
                stderr=writer,
                process_group=0,  # It must outlive the worker's group.
            )
        with process:
            try:
                yield process, _output(process, pipe)
            finally:
                assert process.stdin is not None
                process.stdin.close()
                for _ in _output(process, pipe):
                    pass


def _output(process: "subprocess.Popen[bytes]", pipe: OutputPipe) -> Iterator[str]:
    """Pass the output on as the worker's own, and yield it, or nothing at short intervals."""
    has_ended = False
    while not (has_ended or pipe.has_ended):
        has_ended = process.poll() is not None
        wait([pipe.fileno()], 0 if has_ended else _SECONDS_TO_POLL)
        echo(text := pipe.read())
        yield text
