"""The errors that a user can fix. Each says what was found, where, and what to do."""

import errno
import os
from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class FeedlineError(Exception):
    """The base of every error that feedline raises on purpose."""


class ArgumentError(FeedlineError, ValueError):
    """A call whose arguments are out of range or contradict each other."""


class DataError(FeedlineError, ValueError):
    """A file, table or sample that cannot be used as it is."""


class StateMismatch(FeedlineError, ValueError):
    """A saved loader state that is damaged, or belongs to another seed, order or data."""


class SharingError(FeedlineError):
    """An object that cannot be shared, or whose storage is gone."""


class ExperimentError(FeedlineError, ValueError):
    """A mistake in an experiment's settings. `key` is the dotted name of the one at fault."""

    def __init__(self, message: str, key: str | None = None) -> None:
        super().__init__(message)
        self.key = key

    @classmethod
    def at(cls, key: str, problem: str) -> "ExperimentError":
        return cls(f"{key}: {problem}", key)


class ModelError(FeedlineError):
    """A model, or other code of the user's, that breaks its contract."""


class RunError(FeedlineError):
    """A run folder that cannot be opened or resumed, or an engine that cannot be started."""


class WorkFailed(FeedlineError):
    """The input was accepted but the work failed, as when every trial does or the disk is full."""


def is_out_of_room(error: OSError) -> bool:
    """Whether a write failed for a full disk or a quota, and not for its path or permissions."""
    codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    # polars gives the system's words without its number.
    return error.errno in codes or any(os.strerror(code) in str(error) for code in codes)


def abridged(items: Sequence[str], shown: int = 8) -> str:
    """The first items, and how many follow.

    >>> abridged(["a", "b", "c"], 2)
    'a, b and 1 more'
    """
    rest = f" and {len(items) - shown:,} more" if len(items) > shown else ""
    return ", ".join(items[:shown]) + rest


def suggest(name: object, known: Iterable[object]) -> str:
    """A sentence that offers the known name nearest to `name`, or else lists the known ones.

    >>> suggest("clas", ["age", "class"])
    "Did you mean 'class'?"
    >>> suggest("income", ["age", "class"])
    "Choose from 'age', 'class'."
    """
    names = [str(option) for option in known]
    folded = {option.casefold(): option for option in names}
    if nearest := get_close_matches(str(name).casefold(), folded, n=1):
        return f"Did you mean {folded[nearest[0]]!r}?"
    return f"Choose from {abridged(list(map(repr, names)), 12)}." if names else ""
