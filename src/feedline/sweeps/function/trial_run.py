"""What becomes of a trial's calls: its reports, checkpoints, resume and end."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from difflib import get_close_matches
from types import SimpleNamespace
from typing import Any, NoReturn

from feedline.common.generators import generator_states, restore_generators
from feedline.data.loader.access import delivered_rows, is_in_pass, watch
from feedline.data.loader.loader import Loader
from feedline.data.loader.meter import TrialWaits
from feedline.data.loader.seeds import TrialSeeds
from feedline.errors import FeedlineError, ModelError, RunError, suggest
from feedline.sweeps.engines.job import WorkerContext
from feedline.sweeps.events import (
    Annotated,
    Checkpointed,
    Completed,
    Event,
    Failed,
    Metrics,
    Notice,
    Pruned,
    Reported,
    Restarted,
)
from feedline.sweeps.function import sharded, tracking
from feedline.sweeps.function.checkpoints import Checkpoint, Landing, as_array
from feedline.sweeps.function.flow import Loop
from feedline.sweeps.function.frames import is_called_by_integration
from feedline.sweeps.function.frameworks import advice_inside_trainer, refuse_resumed_trainer
from feedline.sweeps.function.jobs import FunctionJob
from feedline.sweeps.function.loop_position import CallState, LoopPosition
from feedline.sweeps.function.metrics import is_number, last_report, plain_metric
from feedline.sweeps.function.process import ProcessState
from feedline.sweeps.function.ranks import BATCH, CHECKPOINT, PRUNE, REPORT, RETURN, SUGGEST, Ranks
from feedline.sweeps.function.suggestions import Suggestions, as_json, is_pruning
from feedline.sweeps.function.trial_files import TrialFiles
from feedline.sweeps.function.weight_files import WeightFiles
from feedline.sweeps.runs.checkpoint import pack
from feedline.sweeps.runs.recorder import Recorder, journalled, unusable_checkpoint
from feedline.sweeps.runs.suggestion import Parameter
from feedline.sweeps.runs.timer import CheckpointTimer
from feedline.sweeps.runs.upgrade import is_in_earlier_run

# A trial that is told to stop where it cannot resume continues this long, to reach a better place.
_SECONDS_TO_A_SAFE_POINT = 5
# Each kind of safe point has a timer, since a loop may be able to resume only at the rarer ones.
_ANYWHERE, _AFTER_REPORT, _PASS_START = range(3)
_NOT_BACK = "its function did not come back to where it was taken"
_NO_FINAL_VALUE = (
    "the function reports in Optuna's form, but returned no value ({}). Return the trial's value, "
    "or raise optuna.TrialPruned to give it up."
)


class TrialEnded(BaseException):
    """Unwinds the function. It is not an Exception, so that `except Exception` lets it pass."""


class _RunElsewhere(SimpleNamespace):
    """Takes the place of the `TrialRun` in a trial that was pickled, as for joblib's workers."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise ModelError(
            "This trial is a pickled copy, which only has the parameters. Return the result to "
            "the function that got the trial, and report it there."
        )


class TrialRun:
    """The state of a trial in one job. It is the watcher of the first loader that is tracked."""

    def __init__(
        self,
        job: FunctionJob,
        context: WorkerContext,
        ranks: Ranks,
        process: ProcessState,
        weights: WeightFiles,
        history: Sequence[Metrics],
    ) -> None:
        """`history` has the reports of the trial's earlier calls."""
        self.job, self.device = job, context.dist.device
        self._context, self._ranks, self._weights = context, ranks, weights
        self.recorder = Recorder(job.number, job.objective, best_state=b"")
        self.seeds = TrialSeeds(job.sweep_seed)
        self.waits = TrialWaits()
        self.has_ended = False
        self.error: FeedlineError | None = None
        """The misuse that has ended the trial."""
        self.objects: dict[str, Any] = {}
        self._parts: dict[str, tracking.DictParts] = {}
        self._position = LoopPosition(self.objects, process)
        self._history, self._has_resumed, self._has_strayed = history, False, False
        self.files = TrialFiles(self._is_repeating, lambda: self._is_catching_up)
        self._names: dict[str, None] = {}
        self._timers = [CheckpointTimer(context.stopping) for _ in range(3)]
        self._thread, self._since = threading.get_ident(), time.perf_counter()
        self._had_safe_point, self._began = False, time.time()
        self._stop_by: float | None = None
        self._checkpoint: Checkpoint | None = None
        """The checkpoint to resume from, until the function is back where it was taken."""
        self._fallback: bytes | None = None
        """The last checkpoint at the start of a pass."""
        self._first: dict[Landing, CallState] = {}
        """The position at which a resumed call would land in each way, as this call had it."""
        self._warned: set[bool] = set()
        self.suggestions = Suggestions(job.params, self._ask)
        self.user_attrs: dict[str, Any] = {}
        self._named_steps: set[int] = set()
        self._is_advised = self._heeds_advice = self._has_unread_advice = False
        self._reporting = threading.RLock()
        """Threads take turns, so that the driver gets the reports in the order of their numbers."""

    def __deepcopy__(self, memo: object) -> "TrialRun":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        job, attrs = replace(self.job, script_values=dict), as_json(self.user_attrs)
        return _RunElsewhere, (), {"job": job, "suggestions": self.suggestions, "user_attrs": attrs}

    @property
    def _is_catching_up(self) -> bool:
        checkpoint = self._checkpoint
        return checkpoint is not None and (checkpoint.landing != "track" or not self.objects)

    def _is_repeating(self) -> bool:
        is_again = self._has_resumed or bool(self._history)
        return is_again and self.recorder.step <= len(self._history)

    @property
    def _is_misled(self) -> bool:
        """Whether it has resumed, and then read back a file that is not as it was."""
        return self._has_resumed and self.files.misread is not None

    def resume(self, content: bytes) -> None:
        try:
            if (checkpoint := Checkpoint.read(content, self._ranks.rank)) is None:
                return
            saved = checkpoint.saved()
            reports = journalled(saved["step"], saved["digest"], self._history)
        except RunError as error:
            self._context.emit([unusable_checkpoint(self.job.number, error)])
            return
        self.recorder.restore(reports, saved["best_state"].tobytes())
        self._checkpoint, self._names, self._had_safe_point = checkpoint, saved["names"], True
        self._has_resumed, self._named_steps = True, set(saved.get("named_steps", ()))
        self._heeds_advice = saved.get("heeds_advice", False)
        self.user_attrs = saved.get("user_attrs", {})
        self.files.resume(saved.get("files", []), self._ranks.rank, saved.get("time", 0))

    def track(self, objects: Mapping[str, Any]) -> None:
        with self._guarded():
            for name, obj in objects.items():
                tracking.require_trackable(name, obj)
                self._parts[name] = tracking.parts_of(obj)
        self.objects.update(objects)
        self.close()
        position = self._position
        position.tracks += 1
        position.loader = next((o for o in self.objects.values() if isinstance(o, Loader)), None)
        if position.loader is not None:
            watch(position.loader, self)
        if self._checkpoint is not None:
            # If the generators can wait, the rest of the set-up draws as it once did.
            self._restore(self._checkpoint, objects, generators=not self._is_catching_up)
        self.approach_loop(in_header=False)

    def approach_loop(self, *, in_header: bool) -> None:
        """Note the top of a loop that may end each round with `trial.checkpoint()`, or land there.

        `trial.track` just before the loop leads here, and so does `trial.step` in its header.
        """
        position, checkpoint = self._position, self._checkpoint
        if position.loader is not None or not self.objects or position.is_looking:
            return
        if is_called_by_integration() or not (loop := position.next_loop(in_header=in_header)):
            return
        now = self._first["loop"] = position.here(loop, is_quick=True)
        if checkpoint and checkpoint.landing == "loop" and now.has_place_of(checkpoint.digests):
            self._land(checkpoint, loop)

    def report(self, metrics: Mapping[str, Any], unnamed: tuple[Any, ...]) -> None:
        with self._reporting:
            self._report(metrics, unnamed)

    def _report(self, metrics: Mapping[str, Any], unnamed: tuple[Any, ...]) -> None:
        job = self.job
        with self._guarded():
            metrics, at = self._arguments_of_report(metrics, unnamed)
            refuse_resumed_trainer(self._began)
            if self._is_catching_up:
                return
            if at in self._named_steps:
                self._warn("A trial reports a step twice. As in Optuna, only the first counts.")
                return
            self._named_steps.update(() if at is None else [at])
            self._checkpoint = None
            self.files.is_in_loop = True
            stopping, is_misled = self._ranks.meet(
                REPORT, self._context.stopping(), self._is_misled
            )
            if is_misled:
                self._go_back(self._misread())
            last = job.steps is not None and self.recorder.step + 1 >= job.steps
            event = replace(self._record(metrics, last=last), at=at)
            self._position.reported()
        is_pruned = job.number in self._context.emit([*self._advice(event.metrics), event])
        if at is not None:
            self._is_advised = self._has_unread_advice = is_pruned
        elif is_pruned:
            self._end()
        # Without safe points there is nothing to wait for. A trial's end is worth waiting for.
        if stopping and not self._had_safe_point and not last:
            self._end()

    def _arguments_of_report(
        self, named: Mapping[str, Any], unnamed: tuple[Any, ...]
    ) -> tuple[Mapping[str, Any], int | None]:
        """Return a report's metrics, and the step that it names if it has Optuna's form."""
        metric, keywords = self.job.metric, ["value", "step"][len(unnamed) :]
        # Without a suggestion, value= and step= are two metrics like any others.
        if not unnamed and not (self.suggestions.values and named.keys() == {*keywords}):
            return named, None
        if (
            len(unnamed) > 2
            or named.keys() != {*keywords}
            or isinstance(next(iter(unnamed), 0), Mapping)
        ):
            raise ModelError(
                f"trial.report takes metrics by name, as in trial.report({metric}=0.5), or a value "
                "and its step. Pass a dict as trial.report(**metrics)."
            )
        value, step = *unnamed, *(named[key] for key in keywords)
        if not is_number(step) or not 0 <= step < math.inf:
            raise ModelError(f"The step of a report is {step!r:.80}. Give a whole number from 0.")
        names = self.job.objective.metrics
        is_several = isinstance(value, tuple | list) and len(value) == len(names)
        return dict(zip(names, value, strict=True)) if is_several else {metric: value}, int(step)

    def should_prune(self) -> bool:
        self._heeds_advice, self._has_unread_advice = True, False
        return self._is_advised

    def _ask(self, parameter: Parameter) -> Any:
        with self._guarded():
            self._ranks.meet(SUGGEST)
        return self._context.ask(parameter)

    def set_user_attr(self, name: str, value: Any) -> None:
        if self._is_catching_up and name in self.user_attrs:  # The checkpoint's value is later.
            return
        self.user_attrs[name] = value
        self._context.emit([Annotated(self.job.number, name, as_json(value))])

    def before_batch(self, *, begins_pass: bool, endless: bool) -> None:
        if threading.get_ident() != self._thread:  # Another thread would be reading ahead.
            return
        position = self._position
        kind = _AFTER_REPORT if position.follows_report else _ANYWHERE
        if begins_pass:
            position.begin_pass()
        self._safe_point("batch", _PASS_START if begins_pass or (endless and kind) else kind)
        position.begins_pass = position.follows_report = False

    def checkpoint(self) -> None:
        if is_called_by_integration():
            self._safe_point("track", _PASS_START)
        elif (position := self._position).loader is None:
            self._safe_point("call", _PASS_START if position.follows_report else _ANYWHERE)
            position.follows_report = False

    def _safe_point(self, landing: Landing, kind: int) -> None:
        if self.has_ended:
            self._end()
        self._had_safe_point = self.files.is_in_loop = True
        if (checkpoint := self._checkpoint) is not None:
            if checkpoint.landing == "batch" != landing:
                return
            if self._is_catching_up:
                self._land(checkpoint)
            self._checkpoint = None
        if landing not in self._first and landing in ("batch", "call") and self.objects:
            self._first[landing] = self._position.here(is_quick=True)
        # A resume from here would skip the `should_prune` that is about to end the trial.
        if self._has_unread_advice and (self._heeds_advice or self.recorder.step == 1):
            return
        timer = self._timers[kind]
        if self._ranks.size == 1 and not timer.due():
            return
        with self._guarded():
            at = BATCH if landing == "batch" else CHECKPOINT
            due, stopping = self._ranks.meet(at, timer.due(), self._context.stopping())
            if (due or stopping) and self.objects:
                with timer.saving():
                    stopping &= self._try_to_save(landing, kind, stopping=stopping)
        if stopping:
            self._end()

    def _try_to_save(self, landing: Landing, kind: int, *, stopping: bool) -> bool:
        """Take a checkpoint if it will be of use. Return whether this is a good place to stop."""
        now = obstacle = None
        if landing != "track":
            loop = self._position.ended_loop() if landing == "call" else None
            now, landing = self._position.here(loop), "loop" if loop else landing
            obstacle = self._position.obstacle(now, self._first.get(landing))
        if stopping and self._stop_by is None:
            self._stop_by = time.monotonic() + _SECONDS_TO_A_SAFE_POINT
        is_late = self._stop_by is not None and time.monotonic() > self._stop_by
        is_hopeless = obstacle is not None and obstacle.lasts and kind == _PASS_START
        at = BATCH if landing == "batch" else CHECKPOINT
        flags = obstacle is not None, is_late or is_hopeless
        is_useless, gives_up = self._ranks.meet(at, *((True, True) if self._is_misled else flags))
        if obstacle is not None and obstacle.lasts not in self._warned:
            self._warned.add(obstacle.lasts)
            self._warn(advice_inside_trainer() or str(obstacle))
        if is_useless:
            return gives_up
        began = time.perf_counter()
        self._save(landing, now, is_fallback=kind == _PASS_START)
        for timer in self._timers[:kind]:
            timer.restart(cost=time.perf_counter() - began)
        return True

    def _land(self, checkpoint: Checkpoint, loop: Loop | None = None) -> None:
        """Continue from the checkpoint if the function is back where it was, or give it up."""
        # This undoes what the code since `track` has now done for a second time.
        others = {name: o for name, o in self.objects.items() if o is not self._position.loader}
        used = self._position.here(loop, is_quick=True).used_by_data & others.keys()
        as_read = {name: tracking.digest_of_state(others[name]) for name in used}
        self._restore(checkpoint, others, generators=True)
        now = self._first[checkpoint.landing] = self._position.here(loop)
        why = now.difference(checkpoint.digests or {})
        if why is None and (
            changed := sorted(n for n in used if as_read[n] != tracking.digest_of_state(others[n]))
        ):
            why = f"`{changed[0]}` had changed again when the loader read its first batch"
        if why is None and now.looks_for_files and (path := self.files.missing()):
            why = f"it had written {path}, which is gone"
        with self._guarded():
            [differs] = self._ranks.meet(CHECKPOINT, why is not None)
        if differs:
            self._go_back(why or "a variable of another rank is not as it was")
        self._checkpoint, self._fallback = None, checkpoint.fallback

    def call(self, function: Callable[[], Any]) -> None:
        """Run the function, and emit the trial's end."""
        try:
            returned = function()
        except Exception as error:
            if not is_pruning(error):
                raise
            self._give_up()
        else:
            self._finish(returned)

    def _give_up(self) -> None:
        if self._is_catching_up and not self.has_ended:
            self._go_back(_NOT_BACK)
        with self._guarded():
            if self._ranks.meet(PRUNE, self._is_misled)[0]:
                self._go_back(self._misread())
        self._context.emit([Pruned(self.job.number)])

    def _finish(self, returned: Any) -> None:
        """Emit the trial's end, now that the function has returned."""
        number, metric = self.job.number, self.job.metric
        if self._is_catching_up and not self.has_ended:
            self._go_back(_NOT_BACK)
        with self._guarded():
            last = last_report(returned, self.job.objective) if self._ranks.rank == 0 else None
            has_report, is_misled = self._ranks.meet(RETURN, last is not None, self._is_misled)
            if is_misled:
                self._go_back(self._misread())
            if has_report:  # All ranks join in it.
                last = last or {}
            is_value = last is not None and metric in last and not is_in_earlier_run()
            if is_value:
                self.recorder.best_rank = None  # No earlier report competes with it.
            events: list[Event] = [] if last is None else [self._record(last, last=True)]
            self._refuse_if_strayed()
        if self.files.misread is not None:
            events.append(Notice(f"Trial {number} has started over, and {self._leftover()}"))
        # Under Optuna the trials share their globals, so such a file would be the best trial's.
        stops = bool(self.suggestions.values)
        events += (Notice(text, stops) for text in self._weights.warnings())
        lacking = [name for name in self.job.objective.names if name not in self._names]
        if self._named_steps and not is_value and not is_in_earlier_run():
            events.append(Failed(number, _NO_FINAL_VALUE.format(type(returned).__name__)))
        elif self.recorder.best_rank is not None and lacking:
            events.append(Failed(number, self._never_reported(lacking[0])))
        elif self.recorder.best_rank is not None:
            state = self.recorder.best_state
            events.append(Completed(number, [state] if state else [], returned=is_value))
        elif is_value:
            events.append(Failed(number, f"diverged: {metric} is not finite in what it returned."))
        else:
            events.append(Failed(number, self._why_no_result(returned)))
        self._context.emit(events)

    def excuse_failure(self) -> None:
        """Start over, if the function may have failed on a file that the last call left."""
        if self._is_misled and not self.has_ended and self._ranks.size == 1:
            with suppress(TrialEnded):
                self._go_back(self._misread())

    def close(self) -> None:
        if self._position.loader is not None:
            watch(self._position.loader, None)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Let a misuse end the trial, whatever the function does about exceptions."""
        if self.has_ended:
            self._end()
        try:
            yield
        except FeedlineError as error:
            self.error, self.has_ended = error, True
            raise TrialEnded from error

    def _end(self) -> NoReturn:
        self.has_ended = True
        raise TrialEnded

    def _warn(self, text: str) -> None:
        self._context.emit([Notice(text)])

    def _go_back(self, why: str) -> NoReturn:
        """End this call. The next has the checkpoint at the start of the pass, or none."""
        number, earlier = self.job.number, self._checkpoint.earlier if self._checkpoint else None
        notice = unusable_checkpoint(number, why, has_earlier=earlier is not None)
        replaced = [] if earlier is None else [Checkpointed(number, earlier)]
        self._context.emit([notice, Restarted(number, why), *replaced])
        self._end()

    def _misread(self) -> str:
        path = self.files.misread or "a file of another rank"
        return (
            f"it reads back {path}, which has changed since. Keep what that holds, such as the "
            "best weights, in a tracked dict"
        )

    def _leftover(self) -> str:
        return (
            f"it reads {self.files.misread} as its interrupted call left it. Delete or rewrite "
            "that file at the start of the function, or keep what it holds in a tracked dict."
        )

    def _refuse_if_strayed(self) -> None:
        """No earlier place is left to go back to, and the user's files are never changed."""
        if self._has_strayed and self.files.misread is not None:
            raise ModelError(f"the trial reports other values than before, and {self._leftover()}")

    def _record(self, metrics: Mapping[str, Any], *, last: bool) -> Reported:
        self._weights.reported()
        counted = metrics.items() if self._ranks.rank == 0 else ()
        values = {str(name): plain_metric(name, value) for name, value in counted}
        self._names.update(dict.fromkeys(values))
        if self._ranks.rank == 0 and self.recorder.step < len(self._history):
            self._has_strayed |= values != self._history[self.recorder.step]
        self._refuse_if_strayed()
        began, self._since = self._since, time.perf_counter()
        seconds = {"compute": self._since - began}
        if loading := min(self.waits.take_seconds(), seconds["compute"]):
            seconds = {"loading": loading, "compute": seconds["compute"] - loading}
        event = self.recorder.record(
            values, self._tracked_state(values), last=last, seconds=seconds
        )
        if loading and (advice := self.waits.new_advice(f"Trial {self.job.number}")):
            event = replace(event, advice=advice)
        if (loader := self._position.loader) is None:
            for obj in self.objects.values():
                if isinstance(obj, tracking.CountsRows):
                    return replace(event, rows=obj.rows * self._ranks.size, in_pass=obj.in_pass)
            return event
        rows = delivered_rows(loader) * self._ranks.size
        return replace(event, rows=rows, in_pass=is_in_pass(loader))

    def _tracked_state(self, values: Metrics) -> Callable[[], bytes]:
        """Gather what is sharded, if this report may be the best. Only rank 0 knows that."""
        is_sharded = self._ranks.size > 1 and any(map(sharded.is_sharded, self.objects.values()))
        gathers = is_sharded and self._ranks.meet(REPORT, self.job.metric in values)[0]
        whole = tracking.gathered(self.objects) if gathers else {}
        return lambda: tracking.packed(self.objects, whole)

    def _advice(self, metrics: Metrics) -> Iterator[Notice]:
        metric = self.job.metric
        if metric not in self._names and self.recorder.step == 1:
            for alike in get_close_matches(metric, metrics, n=1, cutoff=0.85):
                yield Notice(f"The metric is {metric!r}, but the first report has {alike!r}.")
        if self.recorder.step == 2 and self.objects and not self._had_safe_point:
            yield Notice(
                "A trial that tracks no fl.Loader and never calls trial.checkpoint() takes no "
                "checkpoint, so it starts over when the sweep is resumed."
            )

    def _why_no_result(self, returned: Any) -> str:
        metric = self.job.metric
        if metric in self._names:
            return (
                f"diverged: {metric} is not finite in any report. A lower learning rate may help."
            )
        if self._names:
            return self._never_reported(metric)
        found = "" if returned is None else f", and returned a {type(returned).__name__}"
        return (
            f"the function reported nothing{found}. "
            f"Call trial.report({metric}=...), or return the number."
        )

    def _never_reported(self, metric: str) -> str:
        others = [name for name in self._names if name not in self.job.objective.names]
        fix = suggest(metric, others) or "Report it by name, or return it with the other metrics."
        return f"the function never reported {metric!r}. {fix}"

    def _save(self, landing: Landing, position: CallState | None, *, is_fallback: bool) -> None:
        own = {
            "generators": generator_states(self.device),
            "loaders_built": self.seeds.built,
            "own": {n: tracking.own_state(o, self._parts[n]) for n, o in self.objects.items()},
            "variables": position and position.digests,
        }
        parts = self._ranks.gather((pack(own), self.files.digests()))
        whole = tracking.gathered(self.objects)
        if self._ranks.rank == 0:
            ranks, files = zip(*parts, strict=True)
            saved = {
                "files": files,
                "time": time.time_ns(),
                "step": self.recorder.step,
                "digest": self.recorder.digest,
                "landing": landing,
                "names": self._names,
                "named_steps": sorted(self._named_steps),
                "heeds_advice": self._heeds_advice,
                "user_attrs": as_json(self.user_attrs),
                "best_state": as_array(self.recorder.best_state),
                "objects": tracking.states_of(self.objects, whole),
            }
            content = Checkpoint.pack(saved, ranks, None if is_fallback else self._fallback)
            self._fallback = content if is_fallback else self._fallback
            self._context.emit([Checkpointed(self.job.number, content)])

    def _restore(
        self, checkpoint: Checkpoint, objects: Mapping[str, Any], *, generators: bool
    ) -> None:
        saved = checkpoint.saved()
        for name in filter(saved["objects"].__contains__, objects):
            try:
                states = saved["objects"][name], saved["own"][name]
                tracking.restore(objects[name], *states, self._parts[name], self.device)
            except Exception as error:
                self._go_back(f"it does not fit {name} ({' '.join(str(error).split())[:300]})")
        if generators:
            restore_generators(saved["generators"], self.device)
            self.seeds.built = saved.get("loaders_built", 0)
