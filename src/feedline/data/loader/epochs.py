"""Noticing the epoch that the user sets on a sampler or a stream, as with a DataLoader."""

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
            (part, name)
            for part in parts
            if hasattr(part, "set_epoch")
            for name in _NAMES
            if isinstance(getattr(part, name, None), Integral)
        ]
        self._seen = [0] * len(self._places)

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


def _read(part: Any, name: str) -> Any:
    epoch = getattr(part, name)
    is_class_default = name not in getattr(part, "__dict__", {name}) and (
        type(getattr(type(part), name, None)) is int
    )
    return KnownEpoch(epoch) if is_class_default else epoch
