"""What a worker does for a function: it calls it with a trial, and says how that ended."""

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, chdir, closing, contextmanager, nullcontext

import torch

from feedline.common.generators import seed_generators
from feedline.data.loader.ranks import assigned
from feedline.errors import FeedlineError, ModelError
from feedline.sweeps.engines.health import is_machine_failure, lost_a_child, note_failure
from feedline.sweeps.engines.job import Job, WorkerContext
from feedline.sweeps.events import Failed, Metrics
from feedline.sweeps.function.environ import Environ
from feedline.sweeps.function.failures import reason_for
from feedline.sweeps.function.jobs import Function, FunctionJob, ModuleValues, SharedFunction
from feedline.sweeps.function.module_state import ModuleState
from feedline.sweeps.function.named_data import NamedData
from feedline.sweeps.function.process import ProcessState
from feedline.sweeps.function.ranks import Ranks
from feedline.sweeps.function.trial import Trial
from feedline.sweeps.function.trial_run import TrialEnded, TrialRun
from feedline.sweeps.function.weight_files import WeightFiles
from feedline.sweeps.runs.upgrade import as_begun_in
from feedline.sweeps.script.global_options import read_options, set_options
from feedline.sweeps.script.loggers import set_loggers
from feedline.sweeps.script.main_module import script_as_main
from feedline.sweeps.script.module_values import digests_in, using_values
from feedline.sweeps.script.own_values import Place


class FunctionRunner:
    def __init__(self, context: WorkerContext) -> None:
        self._context, self._ranks = context, Ranks(context.dist)
        self._function: SharedFunction = context.data
        self._options = {**read_options(), **self._function.options}
        self._environment = dict(os.environ)
        self._module_state: ModuleState | None = None
        self._environ, self._named_data = Environ(), NamedData()
        self._loggers, self._imported = self._function.loggers, 0
        if self._function.path:  # A node that lacks those folders has the run's copy of the code.
            sys.path[:] = dict.fromkeys([*self._function.path, *sys.path, str(context.code.root)])

    def check(self, modules: Sequence[str], values: Callable[[], ModuleValues]) -> dict[Place, str]:
        """Refuse a function that cannot be loaded here. Return the digests of its modules."""
        try:
            with self._as_in_script(values):
                return digests_in(modules)
        except FeedlineError:
            raise
        except Exception as error:
            raise ModelError(
                f"A worker cannot load the function: {type(error).__name__}: {error}. Move what "
                "it names into a module that the script imports, or into the function itself."
            ) from error

    def run(self, job: Job) -> None:
        work: FunctionJob = job.payload
        checkpoint, history = job.checkpoints.get(work.number), job.histories.get(work.number, [])
        try:
            with self._as_in_script(work.script_values) as function:
                self._call(function, work, checkpoint, history)
        except Exception as error:
            note_failure(error)
            # The other ranks may be waiting for this one, and only the worker loop can end them.
            # A dead child counts as a lost worker, which is replaced for another attempt.
            if not work.catch or self._ranks.size > 1 or lost_a_child(error):
                raise
            # The signal that stops a job reaches the trial's children too, and may cause any error.
            if not self._context.stopping():
                self._context.emit([self.failure(error, job)])

    def failure(self, error: Exception, job: Job) -> Failed:
        trace = "".join(traceback.format_exception(error))
        reason = reason_for(error, self._context.dist.device)
        return Failed(job.payload.number, reason, trace, is_machine_failure(error))

    @contextmanager
    def _as_in_script(self, values: Callable[[], ModuleValues]) -> Iterator[Function]:
        """Give a fresh copy of the function, and the script's options and module values."""
        with as_begun_in(self._function.first_format):
            function, shared = self._function.get()
            set_loggers(self._loggers)
            self._loggers = ()
            with self._modules_restored(), using_values({**values(), **shared}):
                if self._imported != len(sys.modules):  # A module's import may have set others.
                    set_options(self._options)
                try:
                    with self._environ.restored():
                        yield function
                finally:
                    set_options(self._options)
                    self._imported = len(sys.modules)

    def _modules_restored(self) -> AbstractContextManager[None]:
        if (modules := self._function.modules) is None:
            return nullcontext()
        self._module_state = self._module_state or ModuleState(modules, self._environ)
        return self._module_state.restored(self._context.retire)

    def _call(
        self,
        function: Function,
        job: FunctionJob,
        checkpoint: bytes | None,
        history: Sequence[Metrics],
    ) -> None:
        device = self._context.dist.device
        process = ProcessState(self._options, self._environment)
        weights = WeightFiles(self._function.notes, job.number)
        run = TrialRun(job, self._context, self._ranks, process, weights, history)
        self._ranks.begin()
        if "torch._dynamo" in sys.modules:  # After a few trials' models, it would stop compiling.
            torch.compiler.reset()
        try:
            with (
                closing(run),
                closing(process),
                chdir(os.curdir),  # The next trial starts in the same folder.
                run.files,
                weights,
                self._named_data.noted(function),
                script_as_main(),
                assigned(device),
                run.seeds.applied(),
                run.waits.applied(),
                torch.enable_grad(),
            ):
                if checkpoint is not None:
                    run.resume(checkpoint)
                seed_generators(job.seed, device)
                run.call(lambda: function(Trial(run)))
        except (Exception, SystemExit, TrialEnded) as error:
            if run.error is not None:  # This traceback has the user's line, and its own has not.
                raise run.error.with_traceback(error.__traceback__) from None
            run.excuse_failure()
            if run.has_ended:  # It was pruned or stopped, whatever the user's handlers made of it.
                return
            if isinstance(error, SystemExit):
                problem = f"the function ended the program with {error!r}. Return from it instead."
                raise ModelError(problem).with_traceback(error.__traceback__) from None
            raise
