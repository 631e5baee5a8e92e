"""A callback for Lightning."""

import math
import signal
from typing import Any
from weakref import WeakSet

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader

from feedline.data.loader import topology
from feedline.data.loader.access import is_endless
from feedline.data.loader.loader import Loader
from feedline.errors import ArgumentError
from feedline.integrations.batch_rows import rows_in
from feedline.sweeps.function.tracking import CountsRows
from feedline.sweeps.function.trial import Trial

__all__ = ["ReportCallback"]

_fitted: WeakSet[Trial] = WeakSet()


class ReportCallback(Callback):
    """Reports a `Trainer`'s logged metrics to a sweep's trial, which prunes and resumes it.

    It reports after each epoch that ran a validation, or after every epoch if the module has none.
    If the loader repeats, so that the epoch never ends, it reports after each validation.
    The trial tracks the module as `model`, and takes its checkpoints between epochs.
    """

    def __init__(self, trial: Trial) -> None:
        if not isinstance(trial, Trial):
            raise ArgumentError(
                f"ReportCallback got {trial!r:.80}. Give it the trial that fl.sweep passes to "
                "your function."
            )
        if (workers := topology().world_size) > 1:
            raise ArgumentError(
                f"resources.workers is {workers}, but ReportCallback trains a trial on one device. "
                "Set it to 1, and run more trials at once with jobs."
            )
        self._trial = trial
        self._report_due = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        device, own = trainer.strategy.root_device, self._trial.device
        if trainer.world_size > 1 or (device.type != "cpu" and device != own):
            devices = 1 if own.index is None else [own.index]
            raise ArgumentError(
                f"The Trainer has a world size of {trainer.world_size} on {device}, but the "
                f"trial's one device is {own}. Pass accelerator={own.type!r}, devices={devices}, "
                "taken from trial.device."
            )
        self._sigterm_handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._trial in _fitted:
            raise ArgumentError(
                "A trial can follow one call of Trainer.fit, and this is its second. "
                "Give ReportCallback to the last Trainer alone."
            )
        _fitted.add(self._trial)
        # The sweep stops a worker by SIGTERM. Lightning would exit on it, and lose the epoch.
        if signal.getsignal(signal.SIGTERM) is not self._sigterm_handler:
            signal.signal(signal.SIGTERM, self._sigterm_handler)
        self._state = _TrainerState(trainer)
        self._trial.track(model=pl_module, lightning=self._state)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._state.was_loaded:
            # The checkpoint was taken right here, so this undoes what has now run a second time.
            self._trial.track(model=pl_module, lightning=self._state)
            self._state.was_loaded = False
        # Only now has every hook of the epoch before logged, and every scheduler stepped.
        self._report(trainer)
        self._state.between_epochs = True
        self._trial.checkpoint()
        self._state.between_epochs = False

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        loaders, state = _flattened(trainer.train_dataloader), self._state
        if trainer.num_training_batches == math.inf and any(map(_is_endless, loaders)):
            self._report(trainer)  # No end of the epoch will come.
        state.rows += rows_in(batch, loaders[0], getattr(loaders[0], "batch_size", None), batch_idx)
        limit = trainer.limit_train_batches
        is_cut = isinstance(limit, int) and limit == trainer.num_training_batches
        state.in_pass = is_cut or not trainer.is_last_batch

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report_due |= trainer.state.fn == "fit" and not trainer.sanity_checking

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report_due |= not trainer.enable_validation

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._report(trainer)

    def _report(self, trainer: Trainer) -> None:
        if self._report_due:
            self._report_due = False
            self._trial.report(**trainer.callback_metrics)


class _TrainerState(CountsRows):
    """What a `Trainer` holds beside its module's weights, at the start of an epoch.

    Lightning's own restart needs a `ckpt_path` before any callback runs, and skips a plateau
    scheduler's step. So this sets the counters, and Lightning continues as after any epoch.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.between_epochs = self.was_loaded = False

    def _parts(self) -> dict[str, Any]:
        trainer: Any = self._trainer  # Its type lacks the attributes that its connectors set.
        loop = trainer.fit_loop.epoch_loop
        parts = {
            "epochs": trainer.fit_loop.epoch_progress,
            "batches": loop.batch_progress,
            "automatic steps": loop.automatic_optimization.optim_progress,
            "manual steps": loop.manual_optimization.optim_step_progress,
            "precision": trainer.precision_plugin,
            "datamodule": trainer.datamodule,
            **{f"optimizer {i}": each for i, each in enumerate(trainer.optimizers)},
            **{f"scheduler {i}": c.scheduler for i, c in enumerate(trainer.lr_scheduler_configs)},
            **{f"callback {each.state_key}": each for each in trainer.callbacks},
        }
        for number, loader in enumerate(_flattened(trainer.train_dataloader)):
            if _is_endless(loader):  # The position of any other follows from the epoch.
                parts[f"loader {number}"] = loader
        return {name: part for name, part in parts.items() if part is not None}

    def _generators(self) -> list[torch.Generator]:
        """Return the generators that the training DataLoaders or their samplers were given."""
        loaders = _flattened(self._trainer.train_dataloader)
        samplers = [getattr(loader, "sampler", None) for loader in loaders]
        found = (getattr(owner, "generator", None) for owner in (*loaders, *samplers))
        return [generator for generator in found if isinstance(generator, torch.Generator)]

    def state_dict(self) -> dict[str, Any]:
        trainer = self._trainer
        module = trainer.lightning_module
        checkpoint = self._hooks_view()
        module.on_save_checkpoint(checkpoint)
        checkpoint.pop("state_dict", None)
        return {
            "between_epochs": self.between_epochs,
            "parts": {name: part.state_dict() for name, part in self._parts().items()},
            "epoch_loop": trainer.fit_loop.epoch_loop.on_save_checkpoint(),
            "metrics": dict(trainer.callback_metrics),
            "generators": [generator.get_state() for generator in self._generators()],
            "module": checkpoint,
            "rows": (self.rows, self.in_pass),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state["between_epochs"]:
            raise ArgumentError(
                "it was taken inside an epoch. With ReportCallback, track no fl.Loader, and do "
                "not call trial.checkpoint()"
            )
        trainer = self._trainer
        trainer.lightning_module.on_load_checkpoint(self._hooks_view() | state["module"])
        for name, part in self._parts().items():
            # Lightning already holds a first batch, which it drops only for a later epoch.
            is_at_start = isinstance(part, Loader) and not trainer.current_epoch
            if (saved := state["parts"].get(name)) and not is_at_start:
                part.load_state_dict(saved)
        trainer.fit_loop.epoch_loop.on_load_checkpoint(state["epoch_loop"])
        trainer.callback_metrics.update(state["metrics"])
        for generator, saved in zip(self._generators(), state["generators"], strict=True):
            generator.set_state(saved)
        self.rows, self.in_pass = state.get("rows", (0, False))
        self.was_loaded = True

    def _hooks_view(self) -> dict[str, Any]:
        """Return the entries of a checkpoint that a module's own hooks commonly read."""
        trainer = self._trainer
        weights = trainer.lightning_module.state_dict()
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "state_dict": weights,
        }


def _flattened(loaders: Any) -> list[Any]:
    return list(CombinedLoader(loaders).flattened)


def _is_endless(loader: Any) -> bool:
    return isinstance(loader, Loader) and is_endless(loader)
