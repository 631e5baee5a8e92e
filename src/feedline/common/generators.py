"""Seeding, saving and restoring the global random generators of Python, NumPy and torch.

The two ways of seeding decide stored results, so neither may ever change.
"""

import ctypes
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
import torch

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
"""The kinds of generator that the user's code may own."""

_CPU = torch.device("cpu")
_BLANK_TWISTER = {"key": [0] * 624, "pos": 0}
_TWISTER_BYTES = 4 * 625


class _ThisThread(threading.local):
    may_seed = True
    borrows = 0
    seeded = 0


_thread = _ThisThread()


def may_seed() -> bool:
    """Tell whether the user's data code runs under seeded generators in this thread."""
    return _thread.may_seed


def in_data_code() -> bool:
    """Tell whether this thread is running the user's data code, under generators seeded for it."""
    return _thread.seeded > 0


def is_foreground() -> bool:
    """Tell whether this thread may borrow generators without disturbing the one that trains."""
    is_main = threading.current_thread() is threading.main_thread()
    return _thread.may_seed and (is_main or _thread.borrows > 0)


def allow_seeding() -> None:
    """Begin a worker process, which is free to seed whatever thread it was forked from."""
    _thread.may_seed = True


@contextmanager
def unseeded() -> Iterator[None]:
    """Within the block, this thread neither seeds nor restores the generators for data code."""
    before, _thread.may_seed = _thread.may_seed, False
    try:
        yield
    finally:
        _thread.may_seed = before


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the generators for a model's initial weights or its dropout."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def seed_data_generators(seed: int) -> None:
    """Seed the CPU's generators for a dataset, a sampler, a `collate_fn` or a transform."""
    if not _thread.may_seed:
        return
    # All three are Mersenne twisters, and the last two read only 32 bits. Equal seeds would give
    # them the same stream.
    random.seed(seed)
    np.random.seed(seed >> 31 & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed)


def generator_states(device: torch.device) -> dict[str, Any]:
    """Return the generators' states, in the form in which checkpoints store them."""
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


def saved_generators() -> Callable[[], None]:
    """Return a function that puts the CPU's generators back to where they are now."""
    states = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()

    def restore() -> None:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])

    return restore


class borrowed_generators:
    """Lets a block seed the generators and draw from them, and then puts the caller's back."""

    def __init__(self, device: torch.device = _CPU) -> None:
        self._gpu = device if device.type == "cuda" else None

    def __enter__(self) -> None:
        self._cuda = torch.cuda.get_rng_state(self._gpu) if self._gpu else None
        self._restore = _borrow()

    def __exit__(self, *exception: object) -> None:
        self._restore()
        if self._gpu and self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda, self._gpu)


class seeded_generators:
    """Runs the user's data code under `seed`, and then puts the caller's generators back."""

    __slots__ = ("_restore", "_seed")

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __enter__(self) -> None:
        self._restore = _borrow() if _thread.may_seed else None
        seed_data_generators(self._seed)
        _thread.seeded += 1

    def __exit__(self, *exception: object) -> None:
        _thread.seeded -= 1
        if self._restore is not None:
            self._restore()


def _borrow() -> Callable[[], None]:
    """Save the CPU's generators, and return the function that restores them."""
    python_state, torch_state = random.getstate(), torch.default_generator.get_state()
    restore_numpy = _borrow_numpy()
    _thread.borrows += 1

    def restore() -> None:
        _thread.borrows -= 1
        random.setstate(python_state)
        torch.default_generator.set_state(torch_state)
        restore_numpy()

    return restore


def _borrow_numpy() -> Callable[[], None]:
    """Save NumPy's global state, perhaps changing it, and return the function that restores it.

    `get_state` and `set_state` pass each word through Python, which costs as much as a small batch.
    """
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(generator) is not np.random.MT19937 or not _twister_layout_is_known():
        return partial(np.random.set_state, np.random.get_state(legacy=False))
    twister = _twister_bytes(generator)
    # Normal values are made in pairs. One that comes without a draw was waiting as the spare.
    normal = np.random.standard_normal()
    has_spare = _twister_bytes(generator) == twister

    def restore() -> None:
        if has_spare:
            spare = {"has_gauss": 1, "gauss": normal}
            np.random.set_state({"bit_generator": "MT19937", "state": _BLANK_TWISTER, **spare})
        else:  # This drops any spare, many times faster.
            np.random.set_bit_generator(generator)  # type: ignore[attr-defined]
        ctypes.memmove(_twister_memory(generator), twister, _TWISTER_BYTES)

    return restore


@contextmanager
def watched_generators() -> Iterator[Callable[[], bool]]:
    """Undo a block's draws, and give it a function that tells whether it has made any.

    A background thread does neither, since it would take back the draws of the one that trains.
    """
    if not is_foreground():
        yield lambda: False
        return
    with borrowed_generators():
        before = _marks()
        yield lambda: _marks() != before


def _marks() -> tuple[Any, ...]:
    """Return a value that changes with a draw from any of the generators."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    is_twister = type(generator) is np.random.MT19937 and _twister_layout_is_known()
    numpy_state = _twister_bytes(generator) if is_twister else repr(generator.state)
    return random.getstate(), numpy_state, torch.default_generator.get_state().numpy().tobytes()


@cache
def _twister_layout_is_known() -> bool:
    """Return whether an MT19937 is stored as its 624 words, followed by its position."""
    generator = np.random.MT19937(0)
    generator.random_raw(7)
    state = generator.state["state"]
    return _twister_bytes(generator) == np.array([*state["key"], state["pos"]], np.uint32).tobytes()


def _twister_bytes(generator: np.random.BitGenerator) -> bytes:
    return _twister_memory(generator).raw


@lru_cache(maxsize=1)
def _twister_memory(generator: np.random.BitGenerator) -> "ctypes.Array[ctypes.c_char]":
    return (ctypes.c_char * _TWISTER_BYTES).from_address(generator.ctypes.state_address)
