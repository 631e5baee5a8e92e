"""The state of the random generators that a trial makes for itself, and tracks."""

import random
from typing import Any

import numpy as np
import torch


def generator_state(generator: Any) -> dict[str, Any]:
    match generator:
        case random.Random():
            return {"generator": "python", "state": generator.getstate()}
        case np.random.Generator():
            return {"generator": "numpy", "state": generator.bit_generator.state}
        case np.random.RandomState():
            return {"generator": "RandomState", "state": generator.get_state(legacy=False)}
    return {"generator": generator.device.type, "state": generator.get_state()}


def set_generator_state(generator: Any, saved: dict[str, Any]) -> None:
    match generator:
        case random.Random():
            generator.setstate(saved["state"])
        case np.random.Generator():
            generator.bit_generator.state = saved["state"]
        case _:
            generator.set_state(saved["state"])


def generator_from(saved: dict[str, Any], device: torch.device) -> Any:
    """Return a new generator of the kind that this state fits."""
    if (kind := saved["generator"]) == "python":
        return random.Random()
    if kind in ("numpy", "RandomState"):
        bits = getattr(np.random, saved["state"]["bit_generator"])()
        return np.random.Generator(bits) if kind == "numpy" else np.random.RandomState(bits)
    return torch.Generator("cpu" if kind == "cpu" else device)


def spawned_by(generator: Any) -> int:
    """Return how many children a NumPy generator has had, which its state does not hold."""
    seeds = getattr(getattr(generator, "bit_generator", None), "seed_seq", None)
    return getattr(seeds, "n_children_spawned", 0)
