"""How the slow steps report to whoever shows a progress bar."""

from collections.abc import Callable
from typing import TypeAlias

Progress: TypeAlias = Callable[[str, int, int | None], None]
"""Gets a stage's name, how much of it is done, and its total if that is known."""


def silent(stage: str, done: int, total: int | None) -> None:
    """Shows nothing."""
