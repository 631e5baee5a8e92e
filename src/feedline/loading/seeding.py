"""Lending seeded global generators to the user's code, and giving the caller's back."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    """Seed Python, NumPy and torch's CPU generator. Only call it inside `borrowed_globals`."""
    # All three are Mersenne twisters, and the last two read only 32 bits. Equal seeds would give
    # them the same stream.
    random.seed(seed)
    np.random.seed(seed >> 31 & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)


@contextmanager
def borrowed_globals(seed: int) -> Iterator[None]:
    """Run a block under seeded global generators, and leave the caller's as they were."""
    python_state = random.getstate()
    numpy_state = np.random.get_state(legacy=False)
    torch_state = torch.default_generator.get_state()
    try:
        seed_globals(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.default_generator.set_state(torch_state)
