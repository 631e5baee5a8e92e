"""`fl.Trial`: what the user's function is given, and what becomes of its calls."""

import math
import numbers
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, NoReturn

import numpy as np
import torch

from feedline.common.generators import generator_states, restore_generators
from feedline.data.loader.loader import Loader, watch
from feedline.errors import FeedlineError, ModelError, RunError, suggest
from feedline.sweeps.engines.job import WorkerContext, digest_of, require_journalled
from feedline.sweeps.events import (
    Checkpointed,
    Completed,
    Event,
    Failed,
    Metrics,
    Notice,
    Reported,
    Restarted,
    cost,
)
from feedline.sweeps.function import tracking
from feedline.sweeps.function.jobs import FunctionJob
from feedline.sweeps.function.position import LoopPosition
from feedline.sweeps.function.ranks import BATCH, CHECKPOINT, REPORT, RETURN, Ranks
from feedline.sweeps.runs.checkpoint import pack, unpack
from feedline.sweeps.runs.timer import CheckpointTimer

_OVER = "It starts over."


class Trial:
    """One run of the function, with its parameters. A sweep makes it.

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
        return self._run.step

    def track(self, /, **objects: Any) -> None:
        """Keep these in checkpoints and at the best report, and restore them in a resumed trial.

        Each has `state_dict` and `load_state_dict`, or is a plain dict for counters. Checkpoints
        are taken just before the first tracked `fl.Loader` delivers a global batch.
        """
        self._run.track(objects)

    def report(self, /, *unnamed: Any, **metrics: Any) -> None:
        """Add numbers or one-element tensors to the history. If that prunes, it does not return."""
        self._run.report(metrics, unnamed)

    def checkpoint(self) -> None:
        """Mark a safe point, in a loop that tracks no `fl.Loader`. It saves only if that is due."""
        self._run.safe_point(CHECKPOINT)

    def __repr__(self) -> str:
        return f"<Trial {self.number}: {self.params}>"


class TrialEnded(BaseException):
    """It unwinds the function. It is no Exception, so that `except Exception` lets it pass."""


class TrialRun:
    """The state of a trial in one job. It is the watcher of the first loader that is tracked."""

    def __init__(self, job: FunctionJob, context: WorkerContext, ranks: Ranks) -> None:
        self.job, self.device = job, context.dist.device
        self._context, self._ranks = context, ranks
        self.step = self._digest = 0
        self.position = LoopPosition()
        self.has_ended = False
        self.error: FeedlineError | None = None
        """The misuse that has ended the trial."""
        self.objects: dict[str, Any] = {}
        self._parts: dict[str, tracking.DictParts] = {}
        self._loader: Loader | None = None
        self._names: dict[str, None] = {}
        self._best: tuple[float, bytes | None] | None = None
        self._timer = CheckpointTimer(context.stopping)
        self._thread, self._since = threading.get_ident(), time.perf_counter()
        self._had_safe_point = False
        self._checkpoint: bytes | None = None
        """The one to resume from, until the function is back where it was taken."""
        self._resumes_at = BATCH
        self._is_catching_up = False

    def resume(self, checkpoint: bytes, history: Sequence[Metrics]) -> None:
        try:
            saved = unpack(checkpoint)
            if saved is not None:
                require_journalled(saved["step"], saved.get("digest"), history)
        except RunError as error:
            self._warn(
                f"The checkpoint of trial {self.job.number} cannot be used: {error}. {_OVER}"
            )
            return
        if saved is None:
            self._warn(
                f"A trial cannot know where it was, since it reads neither trial.step nor "
                f"loader.epoch, and tracks no dict. {_OVER} To resume, loop with "
                "`for epoch in range(trial.step, epochs)`."
            )
            return
        self.step, self._resumes_at, self._names = saved["step"], saved["at"], saved["names"]
        self._digest = digest_of(history[: self.step])
        if saved["best"] is not None:
            self._best = saved["best"], saved["best_state"].tobytes()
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
            last = job.steps is not None and self.step + 1 >= job.steps
            event = self._note(metrics, last=last)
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
            if due or stopping:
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
            events: list[Event] = []
            if isinstance(returned, Mapping):
                events.append(self._note(returned, last=True))
            elif _is_number(returned):
                events.append(self._note({metric: returned}, last=True))
        if self._best is not None:
            events.append(Completed(number, [self._best[1]] if self._best[1] else []))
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
        notice = Notice(f"The checkpoint of trial {self.job.number} cannot be used: {why}. {_OVER}")
        self._context.emit([notice, Restarted(self.job.number, why)])
        self._end()

    def _note(self, metrics: Mapping[str, Any], *, last: bool) -> Reported:
        """Count a report, and keep the tracked objects' state if it is the best so far."""
        counted = metrics.items() if self._ranks.rank == 0 else ()
        values = {str(name): _plain(name, value) for name, value in counted}
        self._names.update(dict.fromkeys(values))
        if (value := values.get(self.job.metric)) is not None:
            own = cost(value, self.job.mode)
            if self._best is None or own < self._best[0]:
                self._best = own, tracking.packed(self.objects) if self.objects else None
        self.step, self._digest = self.step + 1, digest_of([values], self._digest)
        began, self._since = self._since, time.perf_counter()
        seconds = {"compute": self._since - began}
        return Reported(self.job.number, self.step, values, seconds=seconds, last=last)

    def _advice(self, metrics: Metrics) -> Iterator[Notice]:
        metric = self.job.metric
        if metric not in self._names and self.step == 1:
            for alike in get_close_matches(metric, metrics, n=1, cutoff=0.85):
                yield Notice(f"The metric is {metric!r}, but the first report has {alike!r}.")
        if self.step == 2 and self.objects and not self._had_safe_point:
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
        began = time.perf_counter()
        if not self.objects:
            return  # There is nothing to go on from.
        own = {name: tracking.own_state(o, self._parts[name]) for name, o in self.objects.items()}
        ranks = self._ranks.gather(pack({"generators": generator_states(self.device), "own": own}))
        if self._ranks.rank == 0:
            best, best_state = self._best or (None, None)
            saved = {
                "step": self.step,
                "digest": self._digest,
                "at": at,
                "names": self._names,
                "best": best,
                "best_state": _array(best_state or b""),
                "objects": {name: tracking.state_of(obj) for name, obj in self.objects.items()},
                "ranks": list(map(_array, ranks)),
            }
            content = pack(saved if self.position.is_known else None)
            self._context.emit([Checkpointed(self.job.number, content)])
        self._timer.restart(cost=time.perf_counter() - began)

    def _restore(self, checkpoint: bytes, objects: Mapping[str, Any], *, generators: bool) -> None:
        saved = unpack(checkpoint)  # Each time anew, since an optimizer keeps the tensors it gets.
        is_known_rank = self._ranks.rank < len(saved["ranks"])
        own = unpack(saved["ranks"][self._ranks.rank if is_known_rank else 0].tobytes())
        for name in filter(saved["objects"].__contains__, objects):
            try:
                states = saved["objects"][name], own["own"][name]
                tracking.restore(objects[name], *states, self._parts[name], self.device)
            except Exception as error:
                self._start_over(f"it does not fit {name} ({' '.join(str(error).split())[:300]})")
        if generators:
            restore_generators(own["generators"], self.device)


def _array(content: bytes) -> np.ndarray:
    return np.frombuffer(bytearray(content), np.uint8)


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
