"""`fl.Trial`: what the user's function is given, and what becomes of its calls."""

import math
import numbers
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, NoReturn

import numpy as np
import torch

from feedline.common.generators import generator_states, restore_generators
from feedline.data.loader.loader import Loader, delivered_rows, is_in_pass, watch
from feedline.errors import FeedlineError, ModelError, RunError, suggest
from feedline.sweeps.engines.job import WorkerContext
from feedline.sweeps.events import (
    Checkpointed,
    Completed,
    Event,
    Failed,
    Metrics,
    Notice,
    Reported,
    Restarted,
)
from feedline.sweeps.function import tracking
from feedline.sweeps.function.jobs import FunctionJob
from feedline.sweeps.function.position import LoopPosition
from feedline.sweeps.function.ranks import BATCH, CHECKPOINT, REPORT, RETURN, Ranks
from feedline.sweeps.runs.checkpoint import pack, unpack
from feedline.sweeps.runs.recorder import Recorder, journalled, unusable_checkpoint
from feedline.sweeps.runs.timer import CheckpointTimer
from feedline.sweeps.runs.upgrade import is_in_earlier_run


class Trial:
    """One call of the swept function, with its parameters. The sweep creates it.

    Attributes:
        params: The space, with a value in place of each range and choice.
        number: Its number in the sweep, from 0.
        seed: The global generators were seeded with this before the call.
        device: Its device, which is also that of a loader with `device="auto"`.
    """

    def __init__(self, run: "TrialRun") -> None:
        self._run = run
        self.params, self.number, self.seed = run.job.params, run.job.number, run.job.seed
        self.device = run.device

    @property
    def step(self) -> int:
        """The number of reports so far, those before a resume included."""
        self._run.position.reads_step = True
        return self._run.recorder.step

    def track(self, /, **objects: Any) -> None:
        """Keep these in checkpoints and at the best report, and restore them in a resumed trial.

        Each has `state_dict` and `load_state_dict`, or is a plain dict for counters. Checkpoints
        are taken just before the first tracked `fl.Loader` delivers a global batch.
        """
        self._run.track(objects)

    def report(self, /, *unnamed: Any, **metrics: Any) -> None:
        """Record numbers or one-element tensors. If the trial is pruned, this does not return."""
        self._run.report(metrics, unnamed)

    def checkpoint(self) -> None:
        """Mark a safe point, in a loop that tracks no `fl.Loader`. It saves only if that is due."""
        self._run.safe_point(CHECKPOINT)

    def __repr__(self) -> str:
        return f"<Trial {self.number}: {self.params}>"


class TrialEnded(BaseException):
    """Unwinds the function. It is not an Exception, so that `except Exception` lets it pass."""


class TrialRun:
    """The state of a trial in one job. It is the watcher of the first loader that is tracked."""

    def __init__(self, job: FunctionJob, context: WorkerContext, ranks: Ranks) -> None:
        self.job, self.device = job, context.dist.device
        self._context, self._ranks = context, ranks
        self.recorder = Recorder(job.number, job.metric, job.mode, best_state=b"")
        self.position = LoopPosition()
        self.has_ended = False
        self.error: FeedlineError | None = None
        """The misuse that has ended the trial."""
        self.objects: dict[str, Any] = {}
        self._parts: dict[str, tracking.DictParts] = {}
        self._loader: Loader | None = None
        self._names: dict[str, None] = {}
        self._timer = CheckpointTimer(context.stopping)
        self._thread, self._since = threading.get_ident(), time.perf_counter()
        self._had_safe_point = False
        self._checkpoint: bytes | None = None
        """The checkpoint to resume from, until the function is back where it was taken."""
        self._resumes_at = BATCH
        self._is_catching_up = False

    def resume(self, checkpoint: bytes, history: Sequence[Metrics]) -> None:
        try:
            saved = self._unpacked(checkpoint)
            reports = journalled(saved["step"], saved["digest"], history) if saved else []
        except RunError as error:
            self._context.emit([unusable_checkpoint(self.job.number, error)])
            return
        if saved is None:
            self._warn(
                "A trial cannot know where it was, since it reads neither trial.step nor "
                "loader.epoch, and tracks no dict. It starts over. To resume, loop with "
                "`for epoch in range(trial.step, epochs)`."
            )
            return
        self.recorder.restore(reports, saved["best_state"].tobytes())
        self._resumes_at, self._names = saved["at"], saved["names"]
        self._checkpoint, self._is_catching_up, self.position.has_resumed = checkpoint, True, True

    def track(self, objects: Mapping[str, Any]) -> None:
        with self._guarded():
            for name, obj in objects.items():
                tracking.require_trackable(name, obj)
                self.position.tracks_dict |= tracking.is_plain(obj)
                self._parts[name] = tracking.parts_of(obj)
        self.objects.update(objects)
        if self._loader is not None:
            watch(self._loader, None)
        self._loader = next((o for o in self.objects.values() if isinstance(o, Loader)), None)
        if self._loader is not None:
            watch(self._loader, self)
        if self._checkpoint is not None:
            # If the generators can wait for the batch, the rest of the set-up draws as it once did.
            self._is_catching_up = self._resumes_at == BATCH
            self._restore(self._checkpoint, objects, generators=not self._is_catching_up)

    def report(self, metrics: Mapping[str, Any], unnamed: tuple[Any, ...]) -> None:
        job = self.job
        with self._guarded():
            if unnamed:
                raise ModelError(
                    f"trial.report takes metrics by name, as in trial.report({job.metric}=0.5). "
                    "Pass a dict as trial.report(**metrics)."
                )
            if self._is_catching_up:
                return
            self._checkpoint = None
            [stopping] = self._ranks.meet(REPORT, self._context.stopping())
            last = job.steps is not None and self.recorder.step + 1 >= job.steps
            event = self._record(metrics, last=last)
            self.position.reported()
        if job.number in self._context.emit([*self._advice(event.metrics), event]):
            self._end()
        # Without safe points there is nothing to wait for. A trial's end is worth waiting for.
        if stopping and not self._had_safe_point and not last:
            self._end()

    def epoch_read(self) -> None:
        self.position.reads_epoch = True

    def current_read(self) -> None:
        self.position.reads_current = True

    def pass_ended(self) -> None:
        self.position.is_in_pass = False

    def before_batch(self, *, begins_pass: bool, endless: bool) -> None:
        if threading.get_ident() != self._thread:  # Another thread would be reading ahead.
            return
        can_resume, advice = self.position.before_batch(begins_pass=begins_pass, endless=endless)
        if advice is not None:
            self._warn(advice)
        self.safe_point(BATCH, can_resume=can_resume)

    def safe_point(self, at: int, *, can_resume: bool = True) -> None:
        if self.has_ended:
            self._end()
        self._had_safe_point = True
        if self._checkpoint is not None:
            if at == BATCH and self._is_catching_up:
                # This undoes what the top of the epoch has now done for a second time.
                others = {name: o for name, o in self.objects.items() if o is not self._loader}
                self._restore(self._checkpoint, others, generators=True)
            elif self._is_catching_up:
                return
            self._checkpoint, self._is_catching_up = None, False
        if self._ranks.size == 1 and not self._timer.due():
            return
        with self._guarded():
            flags = (self._timer.due(), self._context.stopping()) if can_resume else (False, False)
            due, stopping = self._ranks.meet(at, *flags)
            if (due or stopping) and self.objects:
                with self._timer.saving():
                    self._save(at)
        if stopping:
            self._end()

    def finish(self, returned: Any) -> None:
        """Emit the trial's end, now that the function has returned."""
        number, metric = self.job.number, self.job.metric
        if self._is_catching_up and not self.has_ended:
            self._start_over("its function did not come back to where it was taken")
        with self._guarded():
            self._ranks.meet(RETURN)
            last = _last_report(returned, metric)
            is_value = last is not None and metric in last and not is_in_earlier_run()
            if is_value:
                self.recorder.best_cost = None  # No earlier report competes with it.
            events: list[Event] = [] if last is None else [self._record(last, last=True)]
        if self.recorder.best_cost is not None:
            state = self.recorder.best_state
            events.append(Completed(number, [state] if state else [], returned=is_value))
        elif is_value:
            events.append(Failed(number, f"diverged: {metric} is not finite in what it returned."))
        else:
            events.append(Failed(number, self._why_no_result(returned)))
        self._context.emit(events)

    def close(self) -> None:
        if self._loader is not None:
            watch(self._loader, None)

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

    def _start_over(self, why: str) -> NoReturn:
        number = self.job.number
        self._context.emit([unusable_checkpoint(number, why), Restarted(number, why)])
        self._end()

    def _record(self, metrics: Mapping[str, Any], *, last: bool) -> Reported:
        counted = metrics.items() if self._ranks.rank == 0 else ()
        values = {str(name): _plain(name, value) for name, value in counted}
        self._names.update(dict.fromkeys(values))
        began, self._since = self._since, time.perf_counter()
        seconds = {"compute": self._since - began}
        event = self.recorder.record(values, self._tracked_state, last=last, seconds=seconds)
        if (loader := self._loader) is None:
            return event
        rows = delivered_rows(loader) * self._ranks.size
        return replace(event, rows=rows, in_pass=is_in_pass(loader))

    def _tracked_state(self) -> bytes:
        return tracking.packed(self.objects) if self.objects else b""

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
            return f"the function never reported {metric!r}. {suggest(metric, self._names)}"
        found = "" if returned is None else f", and returned a {type(returned).__name__}"
        return (
            f"the function reported nothing{found}. "
            f"Call trial.report({metric}=...), or return the number."
        )

    def _save(self, at: int) -> None:
        own = {name: tracking.own_state(o, self._parts[name]) for name, o in self.objects.items()}
        ranks = self._ranks.gather(pack({"generators": generator_states(self.device), "own": own}))
        if self._ranks.rank == 0:
            saved = {
                "step": self.recorder.step,
                "digest": self.recorder.digest,
                "at": at,
                "names": self._names,
                "best": self.recorder.best_cost,
                "best_state": _array(self.recorder.best_state),
                "objects": {name: tracking.state_of(obj) for name, obj in self.objects.items()},
                "ranks": list(map(_array, ranks)),
            }
            content = pack(saved if self.position.is_known else None)
            self._context.emit([Checkpointed(self.job.number, content)])

    def _unpacked(self, checkpoint: bytes) -> Any:
        """Return what `_save` stored, with this rank's own part, or else rank 0's, merged in."""
        if (saved := unpack(checkpoint)) is None:
            return None
        rank = self._ranks.rank if self._ranks.rank < len(saved["ranks"]) else 0
        return _upgraded(saved | unpack(saved["ranks"][rank].tobytes()))

    def _restore(self, checkpoint: bytes, objects: Mapping[str, Any], *, generators: bool) -> None:
        saved = self._unpacked(checkpoint)  # A copy, as an optimizer keeps the tensors it gets.
        for name in filter(saved["objects"].__contains__, objects):
            try:
                states = saved["objects"][name], saved["own"][name]
                tracking.restore(objects[name], *states, self._parts[name], self.device)
            except Exception as error:
                self._start_over(f"it does not fit {name} ({' '.join(str(error).split())[:300]})")
        if generators:
            restore_generators(saved["generators"], self.device)


def _upgraded(saved: dict[str, Any]) -> dict[str, Any]:
    """Add what the earliest checkpoints lack: the reports' digest, and the kept parts of dicts."""
    for own in saved["own"].values():
        if own and "items" in own:
            own.setdefault("kept", [()])
    return {"digest": None} | saved


def _array(content: bytes) -> np.ndarray:
    return np.frombuffer(bytearray(content), np.uint8)


def _last_report(returned: Any, metric: str) -> Mapping[str, Any] | None:
    """Return the metrics in what the function returned, if that holds any."""
    if isinstance(returned, Mapping):
        return returned
    if _is_number(returned):
        return {metric: returned}
    is_values = isinstance(returned, tuple) and returned and all(map(_is_number, returned))
    if not is_values or is_in_earlier_run():
        return None
    if len(returned) > 1:
        raise ModelError(
            f"the function returned {len(returned)} numbers, but the sweep has one metric. Return "
            f"{metric} alone, or name each number in a dict: {{{metric!r}: ..., 'other': ...}}."
        )
    return {metric: returned[0]}


def _is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return math.prod(value.shape) == 1
    return isinstance(value, numbers.Real | np.bool_)


def _plain(name: object, value: Any) -> float | None:
    """The value as the journal keeps it, where None stands for one that is not finite."""
    if value is None:
        return None
    if not _is_number(value):
        shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
        raise ModelError(
            f"The metric {name!r} is a {type(value).__name__}{shape}. "
            "Report numbers or one-element tensors, such as a mean."
        )
    value = value.item() if hasattr(value, "item") else value
    number = int(value) if isinstance(value, int) else float(value)
    return number if math.isfinite(number) else None
