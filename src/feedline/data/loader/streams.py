"""An iterable dataset's own state, with which a resume reads nothing twice."""

import copy
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import repeat
from types import WrapperDescriptorType
from typing import Any

from feedline.common.usercode import signature_of
from feedline.errors import StateMismatch


@dataclass(frozen=True)
class Cursor:
    """One reader's place: the rows that it has read, and its dataset's and iterator's states."""

    rows: int
    ended: bool
    dataset: Any
    iterator: Any


@dataclass(frozen=True)
class StreamPosition:
    """Each reader's cursor, or None if it has delivered nothing, and the reader that comes next."""

    cursors: tuple[Cursor | None, ...]
    turn: int = 0


class FirstState:
    """A dataset's own state before the loader read it, which no position has."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._is_taken = dataset, False
        self._state: Any = None

    def take(self) -> None:
        if not self._is_taken and has_whole_state(self._dataset):
            with suppress(Exception):  # It may have no state until it is iterated.
                self._state = _saved(self._dataset)
        self._is_taken = True

    def restore(self) -> bool:
        """Return whether the dataset has a state at all."""
        _load(self._dataset, self._state)
        return has_whole_state(self._dataset)


class Stream:
    """One epoch's iterator over a dataset, which begins at a `cursor` if it is given one."""

    def __init__(
        self,
        dataset: Any,
        epoch: int,
        cursor: Cursor | None,
        first: FirstState | None,
        *,
        midway: bool,
    ) -> None:
        self._dataset = dataset if has_whole_state(dataset) else None
        if first and cursor is not None:
            first.take()
        # Within an epoch the state must override `set_epoch`, and between epochs the reverse.
        if cursor is not None and not midway:
            _load(dataset, cursor.dataset)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        if first:  # Asking for a state may start an iterator, which must know its epoch.
            first.take()
        if cursor is not None and midway:
            _load(dataset, cursor.dataset)
        self.samples: Iterator[Any] = iter(dataset)
        self._iterator: Any = self.samples if _is_stateful(self.samples) else None
        if cursor is not None and midway:
            _load(self.samples, cursor.iterator)
        if not isinstance(getattr(type(self.samples), "__iter__", None), WrapperDescriptorType):
            # Slicing a batch from it would call its `__iter__` again, which may start it anew.
            self.samples = map(next, repeat(self.samples))

    def position(self, rows: int, *, ended: bool) -> StreamPosition | None:
        if self._dataset is None and self._iterator is None:
            return None
        try:
            return StreamPosition(
                (Cursor(rows, ended, _saved(self._dataset), _saved(self._iterator)),)
            )
        except NotImplementedError:
            return None


def _is_stateful(value: Any) -> bool:
    """Tell whether it has torch's pair of methods. Some libraries' own take further arguments."""
    if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
        return False
    try:
        signature_of(value.state_dict).bind()
    except (TypeError, ValueError):
        return False
    return True


def _saved(value: Any) -> Any:
    # The loader reads ahead, and a state may be the very object that the dataset keeps changing.
    return None if value is None else copy.deepcopy(value.state_dict())


def _load(value: Any, state: Any) -> None:
    if state is None:
        return
    if not hasattr(value, "load_state_dict"):
        raise StateMismatch(
            f"The saved state holds that of the dataset or its iterator, but a "
            f"{type(value).__name__} has no load_state_dict. Build the dataset as it was."
        )
    value.load_state_dict(copy.deepcopy(state))


def has_whole_state(dataset: Any) -> bool:
    """The state of a Hugging Face stream omits the rows in its shuffle buffer."""
    return _is_stateful(dataset) and not _shuffle_buffers(dataset)


def shuffle_seeds(dataset: Any) -> list[int]:
    """Return the seeds with which a Hugging Face stream was shuffled."""
    sequences = (stage.generator.bit_generator.seed_seq for stage in _shuffle_buffers(dataset))
    seeds = (getattr(sequence, "entropy", None) for sequence in sequences)
    return [seed for seed in seeds if isinstance(seed, int)]


def _shuffle_buffers(dataset: Any) -> list[Any]:
    streams = sys.modules.get("datasets.iterable_dataset")
    if streams is None or not isinstance(dataset, streams.IterableDataset):
        return []
    stages = [dataset._ex_iterable]
    for stage in stages:
        stages.extend(getattr(stage, "ex_iterables", ()))
        if hasattr(stage, "ex_iterable"):
            stages.append(stage.ex_iterable)
    return [stage for stage in stages if isinstance(stage, streams.BufferShuffledExamplesIterable)]
