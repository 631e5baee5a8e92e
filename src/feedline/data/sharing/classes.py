"""Class trainables whose `setup` gets shared values.

Ray keeps every class that it has run, so it must never get hold of the one that owns the storage.
That class therefore pickles as its parent, which does all the work and only borrows.
"""

import copyreg
import pickle
import weakref
from collections.abc import Callable
from functools import cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any

import cloudpickle

from feedline.data.sharing.handle import Shared
from feedline.data.sharing.location import Location

# Not an attribute of the class: unpickling a class in the process that made it overwrites its
# attributes with copies, and the copy of a handle owns nothing.
_owners: weakref.WeakKeyDictionary[type, Shared[Any]] = weakref.WeakKeyDictionary()
_borrowers: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def owning_subclass(base: type, handle: Shared[dict[str, Any]]) -> type:
    """Make a subclass of `base` that keeps `handle` open until it is closed or collected."""
    unique = f"{base.__name__}-{handle._location.name}"
    namespace: dict[str, Any] = {"__module__": __name__, "__qualname__": unique}
    if not hasattr(base, "close") or getattr(base.close, "__func__", None) is _close:
        namespace["close"] = classmethod(_close)
    borrower = _borrower(base, handle._location)
    # Tuner.restore checks the name.
    owner: type = _metaclass(type(base))(base.__name__, (borrower,), namespace)
    _owners[owner] = handle
    return owner


def __getattr__(name: str) -> type:
    """Find an owning class: cloudpickle consults `copyreg` only for classes that it can import."""
    for owner in list(_owners):
        if owner.__qualname__ == name:
            return owner
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@cache
def _metaclass(inherited: Any) -> Any:
    if copyreg.dispatch_table.get(inherited) is _reduce:
        return inherited
    made: Any = type("Owning", (inherited,), {})
    copyreg.pickle(made, _reduce)
    # For pools only. Ray must pickle the base itself, or would end up with two copies of it.
    ForkingPickler.register(made, partial(_reduce, pack=portable))
    return made


def _reduce(cls: type, pack: Callable[[type], object] = lambda base: base) -> Any:
    if cls not in _owners:  # A user's own subclass.
        return cls.__qualname__
    return _rebuild, (pack(cls.__mro__[2]), _owners[cls]._location)


def _rebuild(base: Callable[..., Any] | bytes, location: Location) -> type:
    # Ray Tune unpickles a trainable again and again, and starts from scratch for each new class.
    return _borrowers.get(location.name) or _borrower(restored(base), location)


def _borrower(base: Any, location: Location) -> type:
    handle: Shared[dict[str, Any]] = Shared(location)

    # No super(): Ray copies these methods into a subclass, whose parent a worker then rebuilds.
    class WithParameters(base):  # type: ignore[misc]
        _has_shared_parameters = True

        def setup(self, config: Any, **others: Any) -> Any:
            return base.setup(self, config, **(handle.get() | others))

        if hasattr(base, "reset") and not hasattr(base, "_has_shared_parameters"):

            def reset_config(self, new_config: Any) -> Any:
                self.cleanup()
                self.setup(new_config)
                return base.reset_config(self, new_config)

    WithParameters.__name__ = base.__name__
    _borrowers[location.name] = WithParameters
    return WithParameters


def _close(cls: type) -> None:
    """Free the storage now, and not when this class is collected."""
    for base in cls.__mro__:  # `tune.with_resources` makes a subclass.
        if base in _owners:
            _owners[base].close()
            return


def portable(code: Callable[..., Any]) -> Callable[..., Any] | bytes:
    """Return `code` in a form that a process pool can send, even if it is a lambda or local."""
    try:
        pickle.dumps(code)
    except (pickle.PicklingError, AttributeError, TypeError):
        return bytes(cloudpickle.dumps(code))
    return code


def restored(code: Callable[..., Any] | bytes) -> Any:
    return pickle.loads(code) if isinstance(code, bytes) else code
