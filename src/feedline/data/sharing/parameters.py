"""Binding shared objects to a training function or class."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

from feedline.common.identity import StandIn
from feedline.common.usercode import signature_of
from feedline.data.sharing.classes import owning_subclass, portable, restored
from feedline.data.sharing.handle import Shared, share_named
from feedline.data.sharing.packing import Resource
from feedline.errors import ArgumentError, suggest


def with_parameters(trainable: Callable[..., Any], /, **parameters: Any) -> Any:
    """Like `functools.partial`, but the values are shared, and each call gets a fresh view of them.

    The result goes to Ray Tune, Ray Train or a process pool, and owns the storage: keep it for as
    long as it is used, and `close()` it to free the storage early.

    A class with a `setup` method gets the values there. When Tune reuses its actor, `cleanup` and
    `setup` run again before `reset_config`, so no trial sees another's writes.

    >>> def train(config, data):
    ...     return config["scale"] * sum(data)
    >>> with_parameters(train, data=[1, 2, 3])({"scale": 10})
    60
    """
    if not callable(trainable):
        raise ArgumentError(
            f"with_parameters takes a function or a class, but got a {type(trainable).__name__}."
        )
    if isinstance(trainable, type) and hasattr(trainable, "setup"):
        _check_names(trainable.setup, f"{trainable.__name__}.setup", parameters, reserved=2)
        return owning_subclass(trainable, share_named(parameters, parameters))
    name = _name_of(trainable)
    _check_names(trainable, name, parameters, reserved=0)
    bound = Bound(trainable, **dict.fromkeys(parameters, ...))
    # What Ray Tune looks for on a function.
    kept = {
        key: getattr(trainable, key)
        for key in ("_resources", "__mixins__")
        if hasattr(trainable, key)
    }
    vars(bound).update(kept, __name__=name, _handle=share_named(parameters, parameters))
    return bound


class Bound(functools.partial[Any], Resource, StandIn):
    """A function with shared parameters.

    It is a partial so that Ray sees the remaining signature, and whether it is a generator.
    """

    _handle: Shared[dict[str, Any]]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(*self.args, *args, **(self.keywords | self._handle.get() | kwargs))

    def _stands_for(self) -> dict[str, Any]:
        return self._handle._stands_for()

    def close(self) -> None:
        """Free the storage now, and not when this object is collected."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (portable(self.func), self.args, self.keywords, vars(self))

    def reduce_shared(self) -> tuple[Any, ...]:
        # Left as it is, the function has the arrays that it captures shared too.
        return _rebuild, (self.func, self.args, self.keywords, vars(self))

    def __copy__(self) -> "Bound":
        return _rebuild(self.func, self.args, self.keywords, vars(self))

    def __deepcopy__(self, memo: object) -> "Bound":
        return self.__copy__()


def _rebuild(
    function: Callable[..., Any] | bytes,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    attributes: dict[str, Any],
) -> Bound:
    bound = Bound(restored(function), *args, **keywords)
    vars(bound).update(attributes)
    return bound


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _check_names(
    function: Callable[..., Any], label: str, names: Iterable[str], *, reserved: int
) -> None:
    """Refuse a name that `function` would not take, after its first `reserved` arguments."""
    try:
        signature = signature_of(function)
    except ValueError:  # Some built-in functions have none.
        return
    for name in names:
        try:
            signature.bind_partial(*[None] * reserved, **{name: None})
        except TypeError:
            known = [
                parameter.name
                for parameter in list(signature.parameters.values())[reserved:]
                if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            ]
            raise ArgumentError(
                f"{label}{signature} has no parameter {name!r} that can be bound by name. "
                f"{suggest(name, known) or 'Add it to the signature.'}"
            ) from None
