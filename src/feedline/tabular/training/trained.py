"""A complete trial as a run folder holds it. The driver passes it on without importing torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from feedline.tabular.training.config import TrialConfig


@dataclass(frozen=True)
class TrainedTrial:
    config: TrialConfig
    weights: Sequence[bytes]
    """The file of each of its models."""
    share: float = 1.0
    """Its weight in an ensemble."""
