"""The global random generators, from which a model draws its initial weights and its dropout."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from feedline.usercode import Code


def seed_generators(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def generator_states(device: torch.device) -> dict[str, Any]:
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def restore_generators(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])
    if device.type == "cuda" and states["cuda"] is not None:
        torch.cuda.set_rng_state(states["cuda"], device)


@contextmanager
def borrowed_generators(device: torch.device) -> Iterator[None]:
    """Leave the generators as they were, for work that is done in the user's own process."""
    states = generator_states(device)
    try:
        yield
    finally:
        restore_generators(states, device)


def load_apart(code: Code, reference: str) -> Any:
    """`code.load`, whatever the file seeds, draws or does to the thread count when it is imported.

    It is imported during a worker's first trial, which must not differ from a later one.
    """
    device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")  # type: ignore[no-untyped-call]
    threads = torch.get_num_threads()
    try:
        with borrowed_generators(device):
            seed_generators(0, device)
            return code.load(reference)
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
