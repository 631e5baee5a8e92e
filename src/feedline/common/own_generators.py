"""Seeding the generators that the user's data code owns, as albumentations' transforms do.

A generator is seeded in place, and gets its state back afterwards. So a sampler or a training loop
that shares it draws the same numbers with any number of workers. The seeds decide stored results,
so they may never change.
"""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import torch
from xxhash import xxh3_128_intdigest

from feedline.common.chosen_seeds import chosen_seed
from feedline.common.generators import GENERATORS, is_foreground
from feedline.common.reach import Reach

T = TypeVar("T")

_KINDS = (*GENERATORS, np.random.BitGenerator)
_PCG = (np.random.PCG64, np.random.PCG64DXSM)


def find_generators(owner: Any) -> list[Any]:
    """Return the generators that an object can reach, apart from the global ones."""
    found = [
        each.bit_generator if isinstance(each, np.random.Generator) else each
        for each in Reach([owner], _KINDS).found
    ]
    return list({id(each): each for each in found if _is_own(each)}.values())


def chosen_seeds(owner: Any) -> tuple[int, ...]:
    """Return the seeds that the user gave the generators which an object can reach."""
    return tuple(seed for each in find_generators(owner) for seed in chosen_seed(each))


def are_seeded_alike(first: list[Any], second: list[Any]) -> bool:
    """Tell whether two lists hold different generators that are in the same states."""
    states = [[_mark(_saved(each)) for each in generators] for generators in (first, second)]
    return first != second and states[0] == states[1]


@dataclass
class _Owned:
    owner: Any  # Keeping it keeps its id unique.
    generators: list[Any]
    is_confirmed: bool
    is_stale: bool = False
    numbers: tuple[list[Any], list[int]] | None = None  # With the generators that they are for.


class OwnGenerators:
    """One reader's loan of such generators. The end of a `with` block gives their states back."""

    def __init__(self) -> None:
        self._owned: dict[int, _Owned] = {}
        self._restore: dict[int, partial[Any]] = {}
        self._renewing: set[int] = set()
        self._epoch = self._place = 0
        self.is_idle = False
        """A reader sets this to say that the rest of the pass has nothing to seed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OwnGenerators, ()

    def at(self, epoch: int, place: int) -> Self:
        """Move to a batch. Each pass looks for the generators anew."""
        if epoch != self._epoch or place < self._place or not place:
            self._owned, self.is_idle = {}, False
        self._epoch, self._place = epoch, place
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        while self._restore:
            self._restore.popitem()[1]()

    def of(self, owner: Any) -> list[Any]:
        return self._find(owner).generators

    def has_none(self, owner: Any) -> bool:
        """Tell whether the owner had no generator even after its first work in this pass."""
        return (owned := self._find(owner)).is_confirmed and not owned.generators

    def update(self, owner: Any, generators: list[Any]) -> None:
        """Take note of the generators that an owner has after a change within a pass."""
        self._find(owner).generators = generators

    def seed(self, owner: Any, seed: int) -> None:
        owned = self._find(owner)
        if owned.numbers is None or owned.numbers[0] != owned.generators:
            owned.numbers = owned.generators, self._numbers(owned.generators)
        self.seed_each(zip(owned.numbers[1], owned.generators, strict=True), seed)

    def _numbers(self, generators: list[Any]) -> list[int]:
        """Give generators that the user has left in the same state one number, and so one seed.

        They are meant to draw alike, as those of an image's and its mask's transforms are.
        """
        first: dict[bytes, int] = {}
        marks = (_mark(self._restore.get(id(each)) or _saved(each)) for each in generators)
        return [first.setdefault(mark, number) for number, mark in enumerate(marks)]

    def seed_each(self, numbered: Iterable[tuple[int, Any]], seed: int) -> None:
        for number, generator in numbered:
            if id(generator) not in self._restore:
                self._restore[id(generator)] = _saved(generator)
            _seed(generator, xxh3_128_intdigest(b"%d %d" % (seed, number)))

    def run(self, owner: Any, work: Callable[[], T], *, repeatable: bool = True) -> T:
        """Do some work that seeds `owner`'s generators, and draws from them.

        A generator may be made on first use. If the first work of a pass makes one, it is repeated.
        """
        owned = self._find(owner)
        result = work()
        if not owned.is_confirmed:
            owned.is_confirmed = True
            if self._has_new(owned) and repeatable:
                result = work()
                if self._has_new(owned):  # It makes one each time, and so seeds that itself.
                    self._renewing.add(id(owner))
        return result

    def _find(self, owner: Any) -> _Owned:
        if (owned := self._owned.get(id(owner))) is None:
            owned = _Owned(owner, find_generators(owner), id(owner) in self._renewing)
            self._owned[id(owner)] = owned
        elif owned.is_stale:
            owned.generators, owned.is_stale = find_generators(owner), False
        return owned

    def _has_new(self, owned: _Owned) -> bool:
        before, owned.generators = owned.generators, find_generators(owned.owner)
        if set(map(id, before)).issuperset(map(id, owned.generators)):
            return False
        for other in self._owned.values():  # The owner's parts may have it too.
            if other is not owned:
                other.is_stale = True
        return True


def reset(generators: list[Any]) -> AbstractContextManager[Callable[[], bool]]:
    """Put the generators in one fixed state for a block, and let it ask whether it has drawn."""
    return _reset(generators) if generators and is_foreground() else nullcontext(lambda: False)


@contextmanager
def _reset(generators: list[Any]) -> Iterator[Callable[[], bool]]:
    with OwnGenerators() as own:
        own.seed_each(enumerate(generators), 0)
        before = [_mark(_saved(each)) for each in generators]
        yield lambda: [_mark(_saved(each)) for each in generators] != before


def _is_own(generator: Any) -> bool:
    if isinstance(generator, torch.Generator):
        return generator is not torch.default_generator and generator.device.type == "cpu"
    shared = [getattr(draw, "__self__", None) for draw in (random.random, np.random.rand)]
    shared.append(np.random.get_bit_generator())  # type: ignore[attr-defined]
    return not isinstance(generator, random.SystemRandom) and generator not in shared


def _saved(generator: Any) -> partial[Any]:
    """Return the function that puts the generator's present state, its last argument, back."""
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.BitGenerator):
        return partial(setattr, generator, "state", generator.state)
    if isinstance(generator, np.random.RandomState):
        return partial(generator.set_state, generator.get_state(legacy=False))
    return partial(generator.set_state, generator.get_state())


def _mark(saved: partial[Any]) -> bytes:
    """Return a saved state as a value that can be compared."""
    state = saved.args[-1]
    return pickle.dumps(state.numpy() if isinstance(state, torch.Tensor) else state)


def _seed(generator: Any, bits: int) -> None:
    """Seed the generator from 128 random bits."""
    if isinstance(generator, random.Random):
        generator.seed(bits)
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(bits >> 65)
    elif isinstance(generator, np.random.RandomState):
        try:
            generator.seed(bits >> 96)
        except TypeError:  # Only its default, the Mersenne twister, takes a seed.
            kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
            generator.set_state(np.random.RandomState(kind(bits)).get_state(legacy=False))
    elif type(generator) in _PCG:  # This is ten times faster than making a new one.
        state = {"state": bits, "inc": bits >> 64 | 1}
        name = type(generator).__name__
        generator.state = {"bit_generator": name, "state": state, "has_uint32": 0, "uinteger": 0}
    else:
        generator.state = type(generator)(bits).state
