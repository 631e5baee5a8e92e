"""Where a loader's seed comes from, and the warning when the default one repeats a stream."""

import warnings
from collections.abc import Hashable
from enum import Enum
from itertools import islice
from typing import Any

import torch

from feedline.common.generators import DrawWatch
from feedline.data.loader.devices import BatchStream
from feedline.data.loader.ranks import exchange, in_tune_trial
from feedline.data.loader.sampling import own_generator
from feedline.errors import ArgumentError


class Default(Enum):
    """An argument that was left out, where that differs from any value written out."""

    OMITTED = "omitted"


def choose_seed(seed: int | Default | None, generator: Any, sampler: Any) -> tuple[int, bool]:
    """Return the seed, and whether it was drawn from a generator."""
    if generator is None and seed is not None:
        return (0 if isinstance(seed, Default) else seed), False
    if not (seed is None or isinstance(seed, Default)):
        raise ArgumentError(
            f"seed={seed!r} contradicts generator=: the seed is drawn from a generator. "
            "Leave one out."
        )
    if generator is None:
        generator = own_generator(sampler) or torch.default_generator
    if not isinstance(generator, torch.Generator):
        raise ArgumentError(f"generator must be a torch.Generator, not {generator!r:.80}.")
    drawn = torch.empty((), dtype=torch.int64, device=generator.device).random_(generator=generator)
    return int(drawn), True


def shared_seed(seed: int, world_size: int, group: Any) -> int:
    """Return rank 0's seed. All ranks must make this call."""
    try:
        return exchange(seed, world_size, group)[0]
    except ArgumentError as error:
        raise ArgumentError(
            f"With seed=None or generator=, the {world_size} ranks must agree on a seed. {error} "
            "Or pass them all the same number as seed=."
        ) from None


class _DefaultStreams:
    """The random streams that this process's loaders with the default seed have begun."""

    def __init__(self) -> None:
        self._begun: set[Hashable] = set()
        self._warned = False

    def forget(self) -> None:
        self._begun, self._warned = set(), False

    def noting(self, feed: BatchStream, stream: Hashable, *, shuffled: bool) -> BatchStream:
        """Record the `stream` if it is random: `shuffled`, or its first batch draws numbers."""
        with DrawWatch() as watch:
            first = list(islice(feed, 1))
        if first and (shuffled or watch.drew):
            # Ray Tune's trials repeat a stream on purpose, and may follow each other in an actor.
            if stream in self._begun and not self._warned and not in_tune_trial():
                self._warned = True
                warnings.warn(
                    "This loader repeats the order and the random draws of an earlier one, since "
                    "both have the default seed. Pass seed=None for fresh ones, as in DataLoader, "
                    "or seed=0 if that is intended. A loader that is built anew for each epoch "
                    "can also be told the epoch with loader.set_epoch(epoch).",
                    stacklevel=3,
                )
            self._begun.add(stream)
        while first:  # Popping it frees the batch before the pass ends.
            yield first.pop()
        yield from feed


default_streams = _DefaultStreams()


def forget_loaders() -> None:
    """Begin a trial, whose loaders repeat the streams of earlier trials on purpose."""
    default_streams.forget()
