"""Noticing the epoch that the user sets on a sampler or a stream, as with a DataLoader."""

import dis
import inspect
from collections.abc import Iterable
from numbers import Integral
from typing import Any

from torch.serialization import add_safe_globals

_NAMES = ("epoch", "_epoch", "current_epoch")


class KnownEpoch(int):
    """An epoch that a loader has seen. Setting even the same number again replaces it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


add_safe_globals([int])  # Lets `torch.load` read a checkpoint that holds `sampler.epoch`.


class EpochWatch:
    """Reads the attribute in which each of the `parts` keeps what its `set_epoch` was given."""

    def __init__(self, parts: Iterable[Any]) -> None:
        self._places = [
            (part, name) for part in parts if hasattr(part, "set_epoch") for name in _names_in(part)
        ]
        # An attribute such as `seed` may begin with a value that was never meant as an epoch.
        self._seen = [0 if "epoch" in name else _read(part, name) for part, name in self._places]

    def new_epoch(self, next_epoch: int) -> int | None:
        """Return the epoch that the user has set since the last call, if there is one."""
        before, chosen = self._seen, None
        now = [_read(part, name) for part, name in self._places]
        for seen, epoch in zip(before, now, strict=True):
            if isinstance(epoch, KnownEpoch) or not isinstance(epoch, Integral) or int(epoch) < 0:
                continue
            # Without a mark, an earlier epoch may be that of another loader over the same part.
            if isinstance(seen, KnownEpoch) or (epoch != seen and int(epoch) >= next_epoch):
                chosen = int(epoch) if chosen is None else chosen
        self.accept()
        return chosen

    def accept(self) -> None:
        """Take the present epochs as known, as those are that the loader has set itself."""
        for part, name in self._places:
            epoch = getattr(part, "__dict__", {}).get(name)
            # A state must hold plain values.
            if type(epoch) is int and not hasattr(part, "state_dict"):
                vars(part)[name] = KnownEpoch(epoch)
        self._seen = [_read(part, name) for part, name in self._places]


def _names_in(part: Any) -> list[str]:
    """Return the usual attributes that the part has, or else those that `set_epoch` assigns to."""
    usual = [name for name in _NAMES if isinstance(getattr(part, name, None), Integral)]
    if usual or not (code := getattr(inspect.unwrap(part.set_epoch), "__code__", None)):
        return usual
    names: list[str] = []
    loaded: list[str] = []
    for each in dis.get_instructions(code):
        if each.opname.startswith("LOAD_FAST"):  # Newer Pythons load two variables at once.
            loaded += each.argval if isinstance(each.argval, tuple) else [each.argval]
            continue
        if each.opname == "STORE_ATTR" and tuple(loaded) == code.co_varnames[1::-1]:
            names.append(each.argval)  # This is `self.name = epoch`.
        loaded = []
    return names


def _read(part: Any, name: str) -> Any:
    epoch: Any = getattr(part, name, None)
    is_class_default = name not in getattr(part, "__dict__", {name}) and (
        type(getattr(type(part), name, None)) is int
    )
    return KnownEpoch(epoch) if is_class_default else epoch
