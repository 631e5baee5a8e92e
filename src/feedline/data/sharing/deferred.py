"""Objects that cannot be pickled, and so are built where they are used."""

import os
import secrets
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from feedline.common.identity import StandIn
from feedline.errors import ArgumentError

T = TypeVar("T")

# By process id too: a forked child must neither use its parent's connections nor close them.
_built: dict[tuple[int, str], Any] = {}
_locks: dict[int, threading.RLock] = {}


@dataclass(frozen=True, eq=False)
class Lazy(StandIn, Generic[T]):
    """The stand-in for `factory(*args, **kwargs)` that `lazy` returns."""

    _token: str
    _factory: Callable[..., T]
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any]

    def get(self) -> T:
        """Return this process's object, and build it on the first call."""
        return build(self._token, self._factory, self._args, self._kwargs)

    def _stands_for(self) -> Any:
        return self._factory, self._args, self._kwargs

    def __repr__(self) -> str:
        return f"lazy({getattr(self._factory, '__name__', self._factory)})"


def lazy(factory: Callable[..., T], /, *args: Any, **kwargs: Any) -> Lazy[T]:
    """Stand in for `factory(*args, **kwargs)`, at any depth of an object that is shared.

    It is built once in each process that needs it, and that process's trials all get the same
    object. So unlike with other shared values, a trial sees the changes that earlier ones made.

    >>> from feedline import share
    >>> with share({"lock": lazy(threading.Lock)}) as handle:
    ...     handle.get()["lock"] is handle.get()["lock"]
    True
    """
    if not callable(factory):
        raise ArgumentError(
            f"lazy takes a function that builds the object, but got a {type(factory).__name__}. "
            "Write lazy(load, path), not lazy(load(path))."
        )
    stand_in = Lazy(secrets.token_hex(16), factory, args, kwargs)
    weakref.finalize(stand_in, _built.pop, (os.getpid(), stand_in._token), None)
    return stand_in


def build(
    token: str, factory: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> T:
    key = os.getpid(), token
    with _locks.setdefault(os.getpid(), threading.RLock()):
        if key not in _built:
            _built[key] = factory(*args, **kwargs)
        built: T = _built[key]
        return built


def reduce_lazy(stand_in: Lazy[Any]) -> tuple[Any, ...]:
    """Pickle `stand_in` so that it loads as the object that it stands for."""
    return build, (stand_in._token, stand_in._factory, stand_in._args, stand_in._kwargs)
