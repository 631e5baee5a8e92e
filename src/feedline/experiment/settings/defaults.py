"""What is searched when an experiment does not say."""

from typing import Any

OPTIMIZER = "AdamW"


def mlp_params(*, grid: bool) -> dict[str, Any]:
    if grid:
        return {"width": {"choice": [64, 256]}, "depth": {"int": [1, 2]}, "dropout": 0.1}
    return {
        "width": {"choice": [64, 128, 256]},
        "depth": {"int": [1, 3]},
        "dropout": {"uniform": [0.0, 0.3]},
    }


def optimizer(*, grid: bool) -> dict[str, Any]:
    if grid:
        return {"name": OPTIMIZER, "lr": {"choice": [1e-3, 1e-2]}, "weight_decay": 0.01}
    return {
        "name": OPTIMIZER,
        "lr": {"loguniform": [3e-4, 2e-2]},
        "weight_decay": {"loguniform": [1e-4, 1e-1]},
    }
