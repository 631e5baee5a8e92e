"""What an experiment gets for the settings that it leaves out, which depends on its model.

A run folder stores the outcome, so a change here affects new runs alone.
"""

import math
from collections.abc import Mapping
from typing import Any

from feedline.training.config import TABULAR

_LEARNING = {"name": "AdamW", "betas": [0.9, 0.99]}


def is_bare(settings: Mapping[str, Any]) -> bool:
    """Whether the sections hold nothing but `data`, a seed and a trial count."""
    stated = {key: value for key, value in settings.items() if value != {}}
    search = stated.pop("search", {})
    return (
        stated.keys() <= {"data", "seed"} and isinstance(search, dict) and {*search} <= {"trials"}
    )


def section_defaults(model: str | None, *, grid: bool) -> dict[str, dict[str, Any]]:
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
        "model": {"params": params} if model is None else {},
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
        rates = {"lr": {"choice": [3e-3, 1e-2]}, "weight_decay": 0.01}
    else:
        search["trials"] = 8
        params = {
            "width": 128,
            "depth": {"int": [2, 3]},
            "dropout": {"uniform": [0.0, 0.3]},
            "frequency": {"loguniform": [0.1, 1.0]},
        }
        rates = {"lr": {"loguniform": [2e-3, 1e-2]}, "weight_decay": {"loguniform": [1e-2, 0.3]}}
    return {
        "model": {"params": params},
        "train": {"optimizer": _LEARNING | rates, "schedule": "cosine", "warmup": 0.05},
        "search": search,
    }


def default_batch_size(model: str | None, rows: int) -> int:
    """An epoch gets about a hundred steps, or a quarter of that for the default model."""
    steps, most = (24, 256) if model == TABULAR else (100, 512)
    return int(min(max(2 ** round(math.log2(rows / steps)), 32), most))


def default_epochs(model: str | None, steps_per_epoch: int) -> int:
    """A trial gets a thousand steps or two, which is what a small model needs for any table."""
    steps, fewest, most = (1200, 12, 60) if model == TABULAR else (2000, 5, 40)
    return min(max(math.ceil(steps / steps_per_epoch), fewest), most)
