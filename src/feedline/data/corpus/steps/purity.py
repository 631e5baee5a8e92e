"""What a cache must know of a user's function: its identity, and whether a failure is the row's."""

import errno
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np
import torch

from feedline.common.bytecode import FunctionCode
from feedline.common.generators import GENERATORS
from feedline.common.identity import Walker, digest_of, identify
from feedline.common.reads import Stamp
from feedline.errors import is_out_of_room

_CONTAINERS = (list, tuple, dict, set, frozenset, bytearray, deque)
_LARGE = 1024
_ERRORS_OF_PATHS = (
    None,
    errno.ENOENT,
    errno.EISDIR,
    errno.ENOTDIR,
    errno.ENAMETOOLONG,
    errno.EINVAL,
)


class FunctionIdentity:
    """A function's digest, which changes when its user changes a variable, but not through use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._digest: str | None = None
        self._outline: str | None = None
        self.files: dict[str, Stamp] = {}
        self.without_files = ""
        """The last digest, apart from the stamps of the `files` that the function names."""

    def __reduce__(self) -> tuple[Any, ...]:
        return FunctionIdentity, (self._function,)  # An outline holds this process's addresses.

    def digest(self) -> str:
        outline = _Outline(self._function).digest
        if self._digest is None or outline != self._outline:
            identity = identify(function=self._function)
            self._digest, self._outline, self.files = identity.digest, outline, identity.files
            self.without_files = identity.digest_with([])
        return self._digest

    @contextmanager
    def in_use(self) -> Iterator[Callable[[], bool]]:
        """Disregard what the function changes within the block, such as a memo.

        The block gets a function that tells whether one of the function's own generators moved.
        """
        before = _Outline(self._function)
        if before.digest != self._outline:
            self._digest = None
        generators = [each for each in before.identity.objects if isinstance(each, GENERATORS)]
        states = content_digest(generators)
        try:
            yield lambda: content_digest(generators) != states
        finally:
            self._outline = _Outline(self._function).digest


class _Outline(Walker):
    """A quick walk that knows large values by their address, their size and a sample."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__({"function": function})
        self.digest = digest_of(self.identity.values.values()) + self.identity.environment()

    def compound(self, value: Any) -> Iterator[Any]:
        if isinstance(value, _CONTAINERS) and len(value) > _LARGE:
            yield id(value), len(value)
        elif isinstance(value, np.ndarray) and value.size > _LARGE:
            yield id(value)
            yield from super().compound(value.flat[:: value.size // _LARGE])
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            is_large = not torch.nn.parameter.is_lazy(value) and value.numel() > _LARGE
            sample = value.detach().flatten()[:: value.numel() // _LARGE] if is_large else value
            yield from super().compound(sample)
        elif str(type(value).__module__).partition(".")[0] == "tokenizers":
            yield id(value), len(getattr(value, "get_added_tokens_decoder", dict)())
        else:
            yield from super().compound(value)


def has_random_hashes(function: Any) -> bool:
    """Whether the function itself calls `hash`, which gives each process other values for text."""
    if not isinstance(function, FunctionType) or os.environ.get("PYTHONHASHSEED", "").isdigit():
        return False
    return FunctionCode.of(function).variables.get("hash", False) is None


def content_digest(value: Any) -> str:
    """Return a digest by which to compare values. NaN is equal to NaN."""
    return identify(value=value).digest


def is_transient(error: BaseException | None) -> bool:
    """Whether an error, or one that led to it, may not happen on another machine or another day."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        kinds = (MemoryError, ImportError, ConnectionError, TimeoutError, torch.OutOfMemoryError)
        if isinstance(error, kinds) or "can't allocate memory" in str(error):
            return True
        if isinstance(error, OSError) and (
            error.errno not in _ERRORS_OF_PATHS or is_out_of_room(error)
        ):
            return True
        error = error.__cause__ or error.__context__
    return False
