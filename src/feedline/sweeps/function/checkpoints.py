"""The stored form of a function's checkpoint, and all that its earlier version needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from feedline.errors import RunError
from feedline.sweeps.runs.checkpoint import pack, unpack

VERSION = 2

Landing = Literal["batch", "call", "loop", "track"]
"""Where a resumed call continues from a checkpoint.

That is its first batch, its first `trial.checkpoint()`, or the top of the loop that ends with that
call. A framework's callback sets the framework's own counters, so it continues from `trial.track`.
"""


@dataclass(frozen=True)
class Checkpoint:
    content: bytes
    rank: int
    landing: Landing
    digests: dict[str, str] | None
    """Those of the function's variables. A callback's checkpoint has none."""
    earlier: bytes | None
    """The last checkpoint at the start of a pass, unless this is one itself."""

    @staticmethod
    def pack(shared: Mapping[str, Any], ranks: Sequence[bytes], earlier: bytes | None) -> bytes:
        parts = {"ranks": list(map(as_array, ranks)), "earlier": earlier and as_array(earlier)}
        return pack({"version": VERSION, **shared, **parts})

    @classmethod
    def read(cls, content: bytes, rank: int) -> Self | None:
        """Return None for a checkpoint of version 1 that cannot be used."""
        if (saved := _unpacked(content, rank)) is None:
            return None
        earlier = None if saved["earlier"] is None else saved["earlier"].tobytes()
        return cls(content, rank, saved["landing"], saved["variables"], earlier)

    @property
    def fallback(self) -> bytes:
        """What the checkpoints that follow this one go back to."""
        return self.earlier or self.content

    def saved(self) -> Any:
        """Return a new copy of all that is stored, since an optimizer keeps the tensors it gets."""
        return _unpacked(self.content, self.rank)


def as_array(content: bytes) -> np.ndarray:
    return np.frombuffer(bytearray(content), np.uint8)


def _unpacked(content: bytes, rank: int) -> Any:
    """Return the stored values, with this rank's own part, or else rank 0's, merged in."""
    if (saved := unpack(content)) is None:
        return None
    if (version := saved.get("version", 1)) > VERSION:
        raise RunError(f"it has version {version}, and this feedline reads up to {VERSION}")
    saved |= unpack(saved["ranks"][rank if rank < len(saved["ranks"]) else 0].tobytes())
    return saved if version == VERSION else _upgraded(saved)


def _upgraded(saved: dict[str, Any]) -> dict[str, Any] | None:
    """Add what version 1 lacks. The earliest have no digest, and no kept parts of dicts.

    It has no record of the variables, so nothing shows that a function's own loop comes back to
    it. Only the checkpoints of the callback for Lightning need none.
    """
    if "lightning" not in saved["objects"]:
        return None
    for own in saved["own"].values():
        if own and "items" in own:
            own.setdefault("kept", [()])
    return {"digest": None, "landing": "track", "variables": None, "earlier": None} | saved
