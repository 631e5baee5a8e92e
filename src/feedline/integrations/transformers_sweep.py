"""The callback that makes a Hugging Face `Trainer` a sweep's trial."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from numbers import Real
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
from transformers import Trainer, TrainerCallback

from feedline.data.loader import topology
from feedline.errors import ArgumentError
from feedline.integrations.transformers_overrides import overridden
from feedline.integrations.transformers_state import EpochPosition, TrainerProgress
from feedline.sweeps.function.trial import Trial

_TIMINGS = ("_runtime", "_per_second", "_model_preparation_time")

_trained: WeakSet[Trial] = WeakSet()


class ReportCallback(TrainerCallback):
    """Reports a `Trainer`'s metrics to a sweep's trial, which prunes and resumes it.

    It reports after each evaluation during training, or after each logged loss if there is none.
    The trial tracks the model as `model`, and takes its checkpoints between optimizer steps.
    """

    def __init__(self, trial: Trial) -> None:
        if not isinstance(trial, Trial):
            raise ArgumentError(
                f"ReportCallback got {trial!r:.80}. Give it the trial that fl.sweep passes to "
                "your function."
            )
        self._trial, self._overrides = trial, ExitStack()
        self._logged: dict[str, Any] = {}
        self._report_due = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._trainer = trainer = _calling_trainer()
        _require_followable(trainer, self._trial)
        _trained.add(self._trial)
        self._logged.clear()
        self._report_due = False
        self._position = EpochPosition(trainer)
        self._progress = TrainerProgress(trainer, self._position)
        # A callback has no say in where the Trainer's loops begin, so this wraps both of them.
        self._run_epoch, self._fetch = trainer._run_epoch, trainer.get_batch_samples
        self._override(trainer, _run_epoch=self._epoch, get_batch_samples=self._batches)
        # Or load_best_model_at_end could load what another trial has saved.
        self._override(args, output_dir=str(Path(args.output_dir, f"trial-{self._trial.number}")))
        self._track()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        numbers = {name: value for name, value in logs.items() if isinstance(value, Real)}
        self._logged |= {name: numbers[name] for name in numbers if not name.endswith(_TIMINGS)}
        self._report_due |= args.eval_strategy == "no" and "loss" in logs

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._report_due = True

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._overrides.close()

    def _override(self, owner: object, **attributes: Any) -> None:
        self._overrides.enter_context(overridden(owner, **attributes))

    def _track(self) -> None:
        trainer = self._trainer
        parts = {"optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        if trainer.accelerator.scaler is not None:
            parts["scaler"] = trainer.accelerator.scaler
        self._trial.track(model=trainer.model, **parts, trainer=self._progress)

    def _epoch(self, *, epoch: int, **arguments: Any) -> None:
        position = self._position
        if not position.is_catching_up:
            position.begin(epoch)
            self._run_epoch(epoch=epoch, **arguments)
        elif epoch < position.epoch:
            return
        else:
            self._resume_epoch(epoch=epoch, **arguments)
        self._report()

    def _resume_epoch(self, **arguments: Any) -> None:
        """Have the Trainer count from the checkpoint's step. `_batches` does the rest."""
        trainer, position = self._trainer, self._position
        batches = position.step * trainer.args.gradient_accumulation_steps
        arguments |= {"epochs_trained": position.epoch, "steps_trained_in_current_epoch": batches}
        arguments["resume_from_checkpoint"] = "the trial's checkpoint"
        unchanged: Callable[..., Any] = lambda first, *_: first  # noqa: E731
        position.rewind()
        with (
            overridden(trainer, get_resumed_dataloader=unchanged, _load_rng_state=unchanged),
            overridden(trainer.args, ignore_data_skip=False),
        ):
            self._run_epoch(**arguments)

    def _batches(self, iterator: Iterator[Any], count: int, device: torch.device) -> Any:
        """Fetch an optimizer step's batches. All that the step before does has happened by now."""
        position = self._position
        if position.is_catching_up:
            fetched = position.catch_up(lambda count: self._fetch(iterator, count, device), count)
            self._track()  # This undoes what has now run for a second time.
            self._logged.clear()
            self._logged |= self._progress.logged
            self._report_due = False
        else:
            self._report()
            first = (position.step + 1) * self._trainer.args.gradient_accumulation_steps
            counted = self._progress.counting(iterator, first)
            fetched = position.advance(lambda: self._fetch(counted, count, device))
        if fetched[0]:
            self._progress.logged = self._logged
            self._trial.checkpoint()
        return fetched

    def _report(self) -> None:
        if self._report_due:
            logged, self._logged, self._report_due = self._logged, {}, False
            self._trial.report(**logged)


def _calling_trainer() -> Any:
    """Find the Trainer, which gives its callbacks many of its parts but not itself."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), Trainer):
        frame = frame.f_back
    if frame is None:
        raise ArgumentError("ReportCallback works only among the callbacks of a Trainer.")
    return frame.f_locals["self"]


def _require_followable(trainer: Any, trial: Trial) -> None:
    if trial in _trained:
        raise ArgumentError(
            "A trial can follow one call of Trainer.train, and this is its second. Give "
            "ReportCallback to the last Trainer alone, and leave out auto_find_batch_size."
        )
    if trainer.state.global_step:
        raise ArgumentError(
            "The Trainer has resumed from a checkpoint of its own, whose reports the trial lacks. "
            "Leave out resume_from_checkpoint, since ReportCallback resumes the trial."
        )
    if trainer.is_deepspeed_enabled:
        raise ArgumentError("ReportCallback cannot save the state of DeepSpeed. Use DDP or FSDP2.")
    if trainer.args.world_size != (workers := topology().world_size):
        raise ArgumentError(
            f"The trial has {workers} workers, but its TrainingArguments have a world size of "
            f"{trainer.args.world_size}. Create them inside the function."
        )
