"""A sweep of the user's function, on the driver."""

import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

from feedline.common.identity import Identity, Summary, identify_as
from feedline.common.moves import Moves
from feedline.common.usercode import Code, module_sources, own_path, pickled_by_value
from feedline.data.order import derive_seed
from feedline.data.sharing.handle import share, share_named
from feedline.errors import WorkFailed
from feedline.sweeps.engines.assets import WorkerAssets
from feedline.sweeps.engines.pool import WorkerPool
from feedline.sweeps.function.jobs import Function, FunctionJob, ModuleValues, SharedFunction
from feedline.sweeps.function.request import FunctionRequest, innermost, name_of
from feedline.sweeps.function.results import FunctionResults, ParamsResults
from feedline.sweeps.function.settings import FunctionExperiment, ParamsExperiment
from feedline.sweeps.runs.folder import RunFolder
from feedline.sweeps.runs.observer import Observer
from feedline.sweeps.runs.resuming import RunStart, changes_since
from feedline.sweeps.runs.study import TrialRecord
from feedline.sweeps.runs.upgrade import (
    as_begun_in,
    follows_script,
    seeds_loaders,
)
from feedline.sweeps.script.global_options import Options, parts_of_identity, read_options
from feedline.sweeps.script.loggers import read_loggers
from feedline.sweeps.script.module_values import loaded_modules, shared_with, values_to_send
from feedline.sweeps.search.queue import FAILURES_THAT_STOP, TrialQueue
from feedline.sweeps.search.sweep import retrain_if_damaged
from feedline.sweeps.search.workload import Workload
from feedline.sweeps.settings.foreign import refuse_foreign_spaces

_NAME = "the function"


class ParamsWorkload(Workload):
    """What the sweeps of a function and of a command share: each job is one trial's `params`."""

    settings: ParamsExperiment

    def __init__(self) -> None:
        super().__init__()
        self._script_values: Callable[[], ModuleValues] = dict

    def follow(self, results: ParamsResults, *, replays: bool = False) -> None:
        """Make jobs of this run's trials. A replay's `trial.folder` is a temporary one."""
        self._results, self._folder = results, results.folder
        self._first_format = results.manifest.first_format
        self.runs_per_trial = self.settings.search.repeats
        if replays:
            scratch = self.enter_context(TemporaryDirectory(prefix="feedline-replay-"))
            self._folder = RunFolder(Path(scratch))

    def queue(self, jobs: int, observer: Observer) -> TrialQueue:
        return _FunctionQueue(self._results)

    def steps(self, record: TrialRecord | None = None) -> int | None:
        steps = self.settings.search.steps
        if record is None or steps is None:
            return steps
        # An earlier trial may keep its own length, or get that of an edited function.
        own: int | None = self._results.manifest.settings_of(record).search.steps
        return own and max(own, steps)

    def payload(self, records: Sequence[TrialRecord]) -> FunctionJob:
        [record] = records
        params = self._results.manifest.point_of(record).values["params"]
        settings, folder = self.settings, self._folder.users_files(record)
        sweep_seed = settings.seed
        if record.current_run is not record:
            sweep_seed = derive_seed(sweep_seed, "repeat", len(record.repeats))
            folder = f"{folder}-repeat-{len(record.repeats)}"
        # NumPy and Lightning take seeds of 32 bits at most.
        seed = derive_seed(sweep_seed, "trial", record.number) % 2**32
        objective = settings.objective, self.steps(record)
        loaders_seed = sweep_seed if seeds_loaders(self._first_format) else None
        own = self._script_values, folder
        return FunctionJob(record.number, seed, params, *objective, loaders_seed, *own)


class FunctionWorkload(ParamsWorkload):
    runner = "feedline.sweeps.function.runner:FunctionRunner"
    results_type = FunctionResults
    settings: FunctionExperiment

    def __init__(self, request: FunctionRequest) -> None:
        super().__init__()
        self._request, self.settings, self.code = request, request.experiment, request.code

    def prepare(
        self, start: RunStart[FunctionResults], pool: WorkerPool, observer: Observer
    ) -> FunctionResults:
        if start.stored is None or start.may_restart or start.revises:
            refuse_foreign_spaces(self.settings.params, ("params",))
        start.folder.restrict_to(filter(None, [self._request.file]))
        # A run that may start over must not begin again with data that was encoded by old rules.
        with nullcontext() if start.may_restart else as_begun_in(start.first_format):
            function = self._request.load()
        identity = identify_as({_NAME: function}, None)
        sources = {name: module_sources(name) for name in identity.modules | identity.imports}
        # Workers import the user's other modules. The function's own may be a script that sweeps.
        by_value = {name for name in identity.modules if not sources[name]}
        by_value.add(getattr(innermost(function), "__module__", ""))
        options = read_options()
        follows = start.may_restart or follows_script(start.first_format)
        summarise = partial(_summary, function, identity, options if follows else {})
        start.check_identity(summarise, function, observer)

        modules = loaded_modules(f for name in sources.keys() - by_value for f in sources[name])
        if not follows_script(start.first_format):
            modules, options = [], {}
        in_common = shared_with(modules, (key for key in identity.globals if key[0] in by_value))
        with pickled_by_value(by_value):
            shared = share_named((function, in_common), {name_of(function): function})
        self.enter_context(shared)
        start.store_code(sources.values())
        path = list(map(str, own_path()))
        restored = modules if follows_script(start.first_format) else None
        notes = self.enter_context(TemporaryDirectory(prefix="feedline-weights-"))
        assets = SharedFunction(
            shared.get, start.first_format, path, options, restored, notes, read_loggers()
        )
        pool.provide(assets, Code(start.folder.code))
        theirs = pool.call("check", modules, dict)
        with pickled_by_value(by_value):
            if values := values_to_send(modules, theirs, identity.globals, in_common):
                self._script_values = self.enter_context(share(values)).get
                pool.call("check", [], self._script_values)
        self.follow(results := start.commit())
        if best := results.study.best:
            retrain_if_damaged(results.study, [best], best.attrs["end"]["files"], observer)
        return results

    def prepare_replay(self, results: FunctionResults, observer: Observer) -> WorkerAssets:
        self.follow(results, replays=True)
        first_format = results.manifest.first_format
        with as_begun_in(first_format):
            function = self._request.load()
        options = read_options() if follows_script(first_format) else {}
        summarise = partial(_summary, function, identify_as({_NAME: function}, None), options)
        if changes := changes_since(results, summarise, function):
            observer.warn(f"Since the sweep, there are changes to {', '.join(changes)}.")
        shared = SharedFunction(lambda: (function, {}), first_format)
        return WorkerAssets(shared, Code())


def _summary(
    function: Function, identity: Identity, options: Options, moves: Moves | None
) -> Summary:
    summary = (identity if moves is None else identify_as({_NAME: function}, moves)).summary()
    return summary._replace(parts=summary.parts | parts_of_identity(options))


class _FunctionQueue(TrialQueue):
    """Ends the sweep if the first trials all fail in one way, whatever their parameters."""

    def __init__(self, results: ParamsResults) -> None:
        super().__init__(results.manifest, results.study)
        self._results, self._first = results, len(results.study.trials)
        self._can_succeed = any(record.value is not None for record in self.study.trials.values())

    def take(self, running_jobs: int) -> list[TrialRecord]:
        if not self._can_succeed and len(self.study.trials) < self.trial_count:
            self._stop_if_all_fail_alike(list(self.study.trials.values())[self._first :])
        return super().take(running_jobs)

    def _stop_if_all_fail_alike(self, records: list[TrialRecord]) -> None:
        # Failures come quickly. A trial that began before them and still runs may well succeed.
        failed = list(takewhile(lambda record: record.state == "failed", records))
        causes = {re.sub(r"[\d.]+", "", str(record.error)) for record in failed}
        reported = {name for record in records for row in record.history for name in row}
        scored = reported.issuperset(self.study.objective.names)
        self._can_succeed = scored or len(causes) > 1
        if self._can_succeed or len(failed) < FAILURES_THAT_STOP or self.one_value_explains(failed):
            return
        raise WorkFailed(
            f"The first {len(failed)} trials all failed in the same way, so the sweep has stopped. "
            f"Trial {failed[0].number}: {failed[0].error}\n"
            f"To look into it: {self._results.how_to_replay(failed[0].number)}"
        )
