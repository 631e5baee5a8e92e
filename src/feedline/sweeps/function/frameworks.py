"""Noticing a Trainer that has resumed from a checkpoint of its own, behind the trial's back."""

import inspect
import sys
from pathlib import Path
from typing import Any

from feedline.errors import ModelError

_TRANSFORMERS = "transformers.trainer"
_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


def refuse_resumed_trainer(began: float) -> None:
    """Raise inside a Trainer that continues what it saved before the time `began`.

    The trial would lack that checkpoint's reports, or have another trial's weights. A checkpoint
    from elsewhere is a starting point, which is the same for every call of the function.
    """
    if sys.modules.keys().isdisjoint((_TRANSFORMERS, *_LIGHTNING)):
        return
    frame = inspect.currentframe()
    while (frame := frame and frame.f_back) is not None:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if (module, function) == (_TRANSFORMERS, "train"):
            trainer, checkpoint = frame.f_locals["self"], frame.f_locals["resume_from_checkpoint"]
            if _is_earlier_output(checkpoint, [trainer.args.output_dir], began):
                raise _resumed(checkpoint, "resume_from_checkpoint", "transformers")
        elif module in _LIGHTNING and function == "fit":
            trainer = frame.f_locals["self"]
            folders = [getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks]
            if _is_earlier_output(trainer.ckpt_path, folders, began):
                raise _resumed(trainer.ckpt_path, "ckpt_path", "lightning")


def _is_earlier_output(checkpoint: Any, folders: list[Any], began: float) -> bool:
    if not checkpoint:
        return False
    path = Path(checkpoint).resolve()
    if not any(path.is_relative_to(Path(folder).resolve()) for folder in folders if folder):
        return False
    # The Trainer may have removed it since, to keep only its newest.
    return not path.exists() or path.stat().st_mtime < began


def _resumed(checkpoint: Any, argument: str, framework: str) -> ModelError:
    return ModelError(
        f"The Trainer has resumed from {checkpoint}, which an earlier call of the function saved, "
        f"so the trial lacks the reports up to there. Leave out {argument}, and add "
        f"ReportCallback(trial) of feedline.integrations.{framework}, which resumes the trial. To "
        "start every trial from one checkpoint, keep it outside the Trainer's own folder."
    )
