"""What an experiment gets for the settings that it leaves out, which depends on its model.

A run folder stores the settings with their defaults filled in. After a change here, the command
that began an older run would no longer match it, so such a change needs a step in `upgrade`.
"""

import math
from collections.abc import Mapping
from typing import Any

from feedline.sweeps.settings.sections import DEFAULT_TRIALS
from feedline.tabular.training.config import MLP_NAME, TABULAR

_ADAMW = {"name": "AdamW", "betas": [0.9, 0.99]}
_SCHEDULE = {"schedule": "cosine", "warmup": 0.05, "ema": 0.99}


def section_defaults(model: str, *, grid: bool) -> dict[str, dict[str, Any]]:
    """Return the defaults of `model`, `train` and `search` that differ from their fields' own."""
    if model == TABULAR:
        return _tabular(grid=grid)
    if grid:
        params = {"width": {"choice": [64, 256]}, "depth": {"int": [1, 2]}, "dropout": 0.1}
        rates = {"lr": {"choice": [1e-3, 1e-2]}, "weight_decay": 0.01}
    else:
        params = {
            "width": {"choice": [64, 128, 256]},
            "depth": {"int": [1, 3]},
            "dropout": {"uniform": [0.0, 0.3]},
        }
        rates = {"lr": {"loguniform": [3e-4, 2e-2]}, "weight_decay": {"loguniform": [1e-4, 1e-1]}}
    return {
        "model": {"params": params} if model == MLP_NAME else {},
        "train": {"optimizer": {"name": "AdamW", **rates}},
    }


def _tabular(*, grid: bool) -> dict[str, dict[str, Any]]:
    search: dict[str, Any] = {
        "sampler": "random",
        "pruner": "none",
        "folds": "auto",
        "ensemble": True,
    }
    if grid:
        params = {"width": 128, "depth": {"int": [2, 3]}, "dropout": {"choice": [0.0, 0.2]}}
        rates = {"lr": {"choice": [5e-3, 2e-2]}, "weight_decay": 0.1}
    else:
        params = {
            "width": 128,
            "depth": {"int": [2, 3]},
            "dropout": {"uniform": [0.0, 0.25]},
            "frequency": {"loguniform": [0.3, 30.0]},
        }
        rates = {"lr": {"loguniform": [6e-3, 3e-2]}, "weight_decay": {"loguniform": [1e-2, 0.3]}}
    return {
        "model": {"params": params},
        "train": {"optimizer": _ADAMW | rates, **_SCHEDULE},
        "search": search,
    }


def default_trials(model: str) -> int:
    """Return the number of trials of a search that has neither a grid nor a time."""
    return 6 if model == TABULAR else DEFAULT_TRIALS


def default_length(
    model: str, rows: int, row_cost: float, train: Mapping[str, Any]
) -> dict[str, int]:
    """Return the `train` settings that follow from the number of training rows.

    For the default model they change with about the square root of the rows, and patience ends most
    trials earlier unless `train` states their length. Other models get about a hundred steps in an
    epoch, and 2,000 in all.
    """
    if model == TABULAR:
        epochs = min(max(round(150 * (400 / (rows * row_cost)) ** 0.57), 10), 150)
        length = {"batch_size": _power_of_two(2.5 * math.sqrt(rows), 16, 256), "epochs": epochs}
        is_stated = train["epochs"] or train["validate_every"]
        return length if is_stated else length | {"patience": epochs // 3}
    size = _power_of_two(rows / 100, 32, 512)
    steps = math.ceil(rows / ((train["batch_size"] or size) * train["accumulate"]))
    return {"batch_size": size, "epochs": min(max(math.ceil(2000 / steps), 5), 40)}


def _power_of_two(near: float, least: int, most: int) -> int:
    return int(min(max(2 ** round(math.log2(near)), least), most))
