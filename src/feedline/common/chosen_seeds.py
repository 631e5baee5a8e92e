"""Telling which seed the user gave a generator, where the generator still shows it."""

import random
from typing import Any

import numpy as np
import torch

_CHOSEN_BELOW = 1 << 17
"""People choose small seeds. A larger one was probably drawn, and differs in the next process."""


def chosen_seed(generator: Any) -> tuple[int, ...]:
    """Return the numbers that the user seeded it with, or none if those are unknown.

    A `random.Random` and a `RandomState` keep no seed, and show it only until their first draw.

    >>> chosen_seed(random.Random(42)), chosen_seed(random.Random())
    ((42,), ())
    """
    if isinstance(generator, torch.Generator):
        numbers = [generator.initial_seed()]
    elif isinstance(generator, random.Random):
        numbers = _of_python(generator)
    elif isinstance(generator, np.random.RandomState):
        numbers = _of_legacy_numpy(generator)
    else:
        numbers = _of_sequence(generator.seed_seq)
    return tuple(number for number in numbers if number < _CHOSEN_BELOW)


def _of_sequence(sequence: Any) -> list[int]:
    if not isinstance(sequence, np.random.SeedSequence):
        return []
    return [*map(int, np.ravel(np.array(sequence.entropy, object))), *sequence.spawn_key]


def _of_legacy_numpy(generator: np.random.RandomState) -> list[int]:
    words: Any = generator.get_state(legacy=False)["state"].get("key")
    if words is None:
        return []
    seed = int(words[0])
    return [seed] if np.array_equal(words, _twister_words(seed)) else []


def _of_python(generator: random.Random) -> list[int]:
    """Undo the two rounds of the Mersenne twister's `init_by_array`, for one word."""
    words = random.Random.getstate(generator)[1]
    before, mixed = (((words[n] + n) ^ _spread(words[n - 1], 1566083941)) % 2**32 for n in (4, 5))
    seed = (mixed - (int(_twister_words(19650218)[5]) ^ _spread(before, 1664525))) % 2**32
    return [seed] if words == random.Random(seed).getstate()[1] else []


def _spread(word: int, factor: int) -> int:
    return (word ^ word >> 30) * factor


def _twister_words(seed: int) -> Any:
    return np.random.RandomState(seed).get_state(legacy=False)["state"]["key"]
