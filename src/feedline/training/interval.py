"""How often a trial takes a checkpoint. The driver reads this too, so it imports no torch."""

import os
from contextlib import suppress

from feedline.errors import ArgumentError


def checkpoint_seconds() -> float:
    text = os.environ.get("FEEDLINE_CHECKPOINT_SECONDS") or "10"
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise ArgumentError(f"FEEDLINE_CHECKPOINT_SECONDS is {text!r}. Use a number, 0 or more.")
