"""Where a loader's seed comes from, if the user gives none."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import count
from typing import Any

import torch

from feedline.common.generators import in_data_code
from feedline.data.loader.agreement import SeedAgreement
from feedline.data.loader.options import Options
from feedline.data.loader.ranks import in_tune_trial
from feedline.data.loader.sampling import own_generator
from feedline.data.order import derive_seed
from feedline.errors import ArgumentError


class Default(Enum):
    """An argument that was left out, where that differs from any value written out."""

    OMITTED = "omitted"


@dataclass
class TrialSeeds:
    """The default seeds in one call of a trial's function. They are the same in every trial.

    `sweep_seed` is None in a run that began when the default seed was 0. `built` counts the loaders
    that took a seed when the trial built them, and `received` those that were built outside it.
    """

    sweep_seed: int | None
    built: int = 0
    received: Counter[str] = field(default_factory=Counter)

    @contextmanager
    def applied(self) -> Iterator[None]:
        # This is no context variable, since the threads that a trial starts must see it too.
        global _trial
        outer, _trial = _trial, self
        try:
            yield
        finally:
            _trial = outer


_trial: TrialSeeds | None = None
_unseeded_loaders = count()


def is_from_release(options: Options) -> bool:
    """Tell whether the loader continues an earlier release's run, pickle or way of seeding."""
    return in_earlier_run() or not options.seeds_own_generators


def in_earlier_run() -> bool:
    """Tell whether this is a trial of a run that began when the default seed was 0."""
    return _trial is not None and _trial.sweep_seed is None


def choose_seed(seed: int | Default | None, generator: Any, sampler: Any) -> dict[str, Any]:
    """Return the fields of `Options` that describe the seed of a new loader."""
    if not (seed is None or isinstance(seed, Default)):
        if generator is not None:
            raise ArgumentError(
                f"seed={seed!r} contradicts generator=: the seed is drawn from a generator. "
                "Leave one out."
            )
        return {"seed": seed}
    is_default, follows = generator is None and seed is not None, False
    own, is_shared = own_generator(sampler), False
    if is_default and in_earlier_run():
        seed, is_shared = 0, True
    elif generator is not None:
        seed = _draw(generator)
        if not (own is None or own is generator or in_earlier_run()):
            seed = derive_seed(seed, _draw(own))
    elif own is not None or not is_default or in_data_code():
        seed = _draw(own or torch.default_generator)
    elif _trial is not None and _trial.sweep_seed is not None:
        seed = derive_seed(_trial.sweep_seed, "loader", _trial.built)
        _trial.built += 1
    elif in_tune_trial():
        seed, is_shared = 0, True
    else:
        seed, follows = _draw(torch.default_generator), True
    return {
        "seed": seed,
        "seed_is_drawn": True,
        "seed_is_shared": is_shared,
        "seed_is_default": is_default,
        "seed_follows": follows,
    }


def _draw(generator: Any) -> int:
    if not isinstance(generator, torch.Generator):
        raise ArgumentError(f"generator must be a torch.Generator, not {generator!r:.80}.")
    drawn = torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)
    return int(drawn)


def with_final_seed(options: Options, seed: int) -> Options:
    """Return the options with a seed that nothing but a loaded state replaces."""
    return replace(
        options, seed=seed, seed_is_shared=True, seed_is_default=False, seed_follows=False
    )


class DrawnSeed:
    """This process's draw for one loader, and the seed that the loader should use because of it.

    The draw is made when the loader is built, so a resumed script draws where the first one did.
    Until its first pass, a loader that drew from torch's generator still follows two events. One
    is that a trial uses it. The other is that the script seeds torch for the first time.
    """

    def __init__(self, options: Options, *, is_new: bool) -> None:
        self._draw = options.seed
        self._agreement: SeedAgreement | None = None
        # torch begins with a random seed of 64 bits, and scripts choose small ones.
        initial = torch.initial_seed()
        is_unseeded = is_new and options.seed_follows and initial >= 2**32
        self._unseeded = (initial, next(_unseeded_loaders)) if is_unseeded else None
        self._was_reseeded = False

    def followed(self, options: Options, description: str) -> Options:
        """Return the options after the events that the seed follows. No other rank is asked."""
        if options.seed_is_default and in_earlier_run():
            return with_final_seed(options, 0)
        if not options.seed_follows:
            return options
        if _trial is not None and _trial.sweep_seed is not None:
            # A resumed trial may use its loaders in another order, so each kind has its own count.
            self._draw = derive_seed(_trial.sweep_seed, description, _trial.received[description])
            _trial.received[description] += 1
            self._was_reseeded = True
            return replace(options, seed=self._draw, seed_follows=False)
        if self._unseeded is not None and self._unseeded[0] != torch.initial_seed():
            self._draw = derive_seed(torch.initial_seed(), "loader", self._unseeded[1])
            self._unseeded, self._was_reseeded = None, True
            return replace(options, seed=self._draw)
        return options

    def announce(self, options: Options, description: str) -> SeedAgreement | None:
        """Let the first rank post its draw, as soon as there is a store."""
        if self._agreement is None or self._agreement.ranks != options.ranks():
            self._agreement = SeedAgreement.open(options, description, self._draw)
        return self._agreement

    def agreed(self, options: Options, description: str, *, begins: bool) -> Options:
        """Return the options with the seed of all ranks. It is final once a pass `begins`."""
        world_size = options.ranks()[1]
        if (agreement := self.announce(options, description)) is not None:
            if self._was_reseeded:
                agreement.redraw(self._draw)
                self._was_reseeded = False
            if begins:
                return with_final_seed(options, agreement.settle())
            return replace(options, seed=agreement.look())
        if world_size > 1 and not options.seed_is_default:
            raise ArgumentError(
                f"With seed=None or generator=, the {world_size} ranks must agree on a seed, "
                "and they have no process group. Call torch.distributed.init_process_group "
                "first, or pass them all the same number as seed=."
            )
        seed, follows = 0 if world_size > 1 else options.seed, options.seed_follows and not begins
        if (seed, follows) == (options.seed, options.seed_follows):
            return options
        return replace(options, seed=seed, seed_follows=follows)

    def keep(self, seed: int) -> None:
        """Propose the seed that is in use, since a batch that was read under it is still held."""
        self._draw = seed
