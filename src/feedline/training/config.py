"""Everything that decides one trial's result, apart from the data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from feedline.search.events import Mode


@dataclass(frozen=True)
class TrialConfig:
    """An experiment's `model` and `train` sections with every search space resolved."""

    epochs: int
    batch_size: int
    number: int = 0
    seed: int = 0
    model: str | None = None
    """`file.py:Class`, or None for the built-in mlp."""
    params: Mapping[str, Any] = field(default_factory=dict)
    optimizer: Mapping[str, Any] = field(default_factory=lambda: {"name": "AdamW"})
    optimizer_names: Sequence[str] = ()
    """All that the sweep chooses from. A keyword that only some take reaches only those."""
    loss: str | Mapping[str, Any] | None = None
    loss_weights: Mapping[str, float] | None = None
    schedule: Literal["none", "cosine", "one_cycle"] = "none"
    clip: float | None = None
    patience: int | None = None
    balance: bool = False
    precision: Literal["float32", "bf16"] = "float32"
    blocks: int | None = None
    augment: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    metric: str = "val_loss"
    mode: Mode = "min"
    repeats: int = 1
    shuffle_labels: bool = False
    """Train on labels that belong to other rows: the control."""

    def members(self, folds: int) -> list[tuple[int, int]]:
        """The fold and the repeat of each of the trial's models, in the order of their weights."""
        return [(fold, repeat) for repeat in range(self.repeats) for fold in range(folds)]
