"""Binding shared objects to a training function or class."""

import functools
import inspect
import pickle
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self

import cloudpickle

from feedline.errors import ArgumentError, suggest
from feedline.sharing.handle import Shared, share_named
from feedline.sharing.packing import Resource

# Not an attribute of the class: unpickling a class in the process that made it, as Ray Tune does,
# overwrites its attributes with copies, and the copy of a handle owns nothing.
_owners: weakref.WeakKeyDictionary[type, Shared[Any]] = weakref.WeakKeyDictionary()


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
        return _subclass(trainable, share_named(parameters, parameters))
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


class Bound(functools.partial[Any], Resource):
    """A function with shared parameters.

    It is a partial so that Ray sees the remaining signature, and whether it is a generator.
    """

    _handle: Shared[dict[str, Any]]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.func(*self.args, *args, **(self.keywords | self._handle.get() | kwargs))

    def close(self) -> None:
        """Free the storage now, and not when this object is collected."""
        self._handle.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (_portable(self.func), self.args, self.keywords, vars(self))

    def __copy__(self) -> "Bound":
        return _rebuild(self.func, self.args, self.keywords, vars(self))

    def __deepcopy__(self, memo: object) -> "Bound":
        return self.__copy__()


def _portable(function: Callable[..., Any]) -> Callable[..., Any] | bytes:
    """A process pool uses plain pickle, which refuses lambdas and local functions."""
    try:
        pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError):
        return bytes(cloudpickle.dumps(function))
    return function


def _rebuild(
    function: Callable[..., Any] | bytes,
    args: tuple[Any, ...],
    keywords: dict[str, Any],
    attributes: dict[str, Any],
) -> Bound:
    bound = Bound(
        pickle.loads(function) if isinstance(function, bytes) else function, *args, **keywords
    )
    vars(bound).update(attributes)
    return bound


def _subclass(base: Any, owner: Shared[dict[str, Any]]) -> type:
    handle: Shared[dict[str, Any]] = Shared(owner._ticket)

    class WithParameters(base):  # type: ignore[misc]
        def setup(self, config: Any, **others: Any) -> Any:
            return super().setup(config, **(handle.get() | others))

        if hasattr(base, "reset") and base not in _owners:

            def reset_config(self, new_config: Any) -> Any:
                self.cleanup()
                self.setup(new_config)
                return super().reset_config(new_config)

    WithParameters.__name__ = base.__name__  # Tuner.restore checks it.
    if not hasattr(base, "close") or getattr(base.close, "__func__", None) is _close:
        WithParameters.close = classmethod(_close)
    _owners[WithParameters] = owner
    return WithParameters


def _close(cls: type) -> None:
    """Free the storage now. Once Ray has run a class, it never lets it be collected."""
    for base in cls.__mro__:  # `tune.with_resources` makes a subclass.
        if base in _owners:
            _owners[base].close()
            return


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _check_names(
    function: Callable[..., Any], label: str, names: Iterable[str], *, reserved: int
) -> None:
    """Refuse a name that `function` would not take, after its first `reserved` arguments."""
    try:
        signature = inspect.signature(function)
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
