"""Lending seeded global generators to the user's code, and giving the caller's back."""

import ctypes
import random
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

_BLANK_TWISTER = {"key": [0] * 624, "pos": 0}
_TWISTER_BYTES = 4 * 625


def seed_globals(seed: int) -> None:
    """Seed Python, NumPy and torch's CPU generator. Only call it inside `borrowed_globals`."""
    # All three are Mersenne twisters, and the last two read only 32 bits. Equal seeds would give
    # them the same stream.
    random.seed(seed)
    np.random.seed(seed >> 31 & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)


class borrowed_globals:
    """Runs a block under seeded global generators, and leaves the caller's as they were."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __enter__(self) -> None:
        self._saved = random.getstate(), torch.default_generator.get_state(), _borrow_numpy()
        seed_globals(self._seed)

    def __exit__(self, *exception: object) -> None:
        python_state, torch_state, restore_numpy = self._saved
        random.setstate(python_state)
        torch.default_generator.set_state(torch_state)
        restore_numpy()


def _borrow_numpy() -> Callable[[], None]:
    """Save NumPy's global state, perhaps changing it, and give the function that restores it.

    `get_state` and `set_state` pass each word through Python, which costs as much as a small batch.
    """
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937:
        return partial(np.random.set_state, np.random.get_state(legacy=False))
    address = generator.ctypes.state_address
    twister = ctypes.string_at(address, _TWISTER_BYTES)
    # Normal values are made in pairs. One that comes without a draw was waiting as the spare.
    normal = np.random.standard_normal()
    has_spare = ctypes.string_at(address, _TWISTER_BYTES) == twister
    spare = {"has_gauss": int(has_spare), "gauss": normal if has_spare else 0.0}

    def restore() -> None:
        np.random.set_state({"bit_generator": "MT19937", "state": _BLANK_TWISTER, **spare})
        ctypes.memmove(generator.ctypes.state_address, twister, _TWISTER_BYTES)

    return restore
