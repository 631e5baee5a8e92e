"""Noticing that a trial is called from inside a Trainer, which only `ReportCallback` can resume."""

import inspect
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from feedline.errors import ModelError

_LOOPS = {
    "transformers.trainer": ("transformers", "train"),
    "lightning.pytorch.trainer.trainer": ("lightning", "fit"),
    "pytorch_lightning.trainer.trainer": ("lightning", "fit"),
}


def refuse_resumed_trainer(began: float) -> None:
    """Raise inside a Trainer that continues what it saved before the time `began`.

    The trial would lack that checkpoint's reports, or have another trial's weights. A checkpoint
    from elsewhere is a starting point, which is the same for every call of the function.
    """
    framework, variables = _running_trainer()
    if framework is None:
        return
    trainer = variables["self"]
    if framework == "transformers":
        argument, folders = "resume_from_checkpoint", [trainer.args.output_dir]
        checkpoint = variables[argument]
    else:
        argument, checkpoint = "ckpt_path", trainer.ckpt_path
        folders = [getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks]
    if _is_earlier_output(checkpoint, folders, began):
        raise ModelError(
            f"The Trainer has resumed from {checkpoint}, which an earlier call of the function "
            f"saved, so the trial lacks the reports up to there. Leave out {argument}, and add "
            f"{_callback(framework)}. To start every trial from one checkpoint, keep it outside "
            "the Trainer's own folder."
        )


def advice_inside_trainer() -> str | None:
    """Say why a checkpoint inside a Trainer is of no use, since its variables would not help."""
    framework, _ = _running_trainer()
    return framework and (
        "A trial cannot resume inside a Trainer's loop, and would start over. In place of "
        f"trial.track and trial.checkpoint, add {_callback(framework)}."
    )


def _callback(framework: str) -> str:
    return f"ReportCallback(trial) of feedline.integrations.{framework}, which resumes the trial"


def _running_trainer() -> tuple[str | None, Mapping[str, Any]]:
    """Return the framework whose training loop has called this, and that call's variables."""
    frame = inspect.currentframe() if any(map(sys.modules.__contains__, _LOOPS)) else None
    while frame is not None:
        framework, method = _LOOPS.get(frame.f_globals.get("__name__", ""), (None, None))
        if frame.f_code.co_name == method:
            return framework, frame.f_locals
        frame = frame.f_back
    return None, {}


def _is_earlier_output(checkpoint: Any, folders: list[Any], began: float) -> bool:
    if not checkpoint:
        return False
    path = Path(checkpoint).resolve()
    if not any(path.is_relative_to(Path(folder).resolve()) for folder in folders if folder):
        return False
    # The Trainer may have removed it since, to keep only its newest.
    return not path.exists() or path.stat().st_mtime < began
