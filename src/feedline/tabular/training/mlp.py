"""The plain built-in model, and the parts that the default one shares with it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from feedline.errors import ExperimentError


class MLP(nn.Module):
    """The model has `depth` hidden ReLU layers of `width` units, or one for each size in `width`.

    Run folders hold its weights by name, so the names of its layers are a stored format.
    `depth` and `dropout` have been checked with the experiment's settings.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        width: int | Sequence[int] = 64,
        depth: int | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        sizes = [in_features, *hidden_sizes(width, depth)]
        self.hidden = nn.ModuleList(map(nn.Linear, sizes, sizes[1:]))
        self.output = nn.Linear(sizes[-1], out_features)
        self.dropout = dropout

    def forward(self, features: Tensor) -> Tensor:
        for layer in self.hidden:
            features = layer(features).relu_()
            if self.dropout and self.training:
                features = apply_dropout(features, self.dropout)
        logits: Tensor = self.output(features)
        return logits


def apply_dropout(values: Tensor, probability: float, stacked: bool = False) -> Tensor:
    """Apply dropout, making four decisions of each random draw.

    On a CPU, torch's own draws a double for each value, which can cost more than the layer.
    If `stacked`, the first dimension holds members, which all get the same draws.
    """
    shape = values.shape[-2:] if stacked else values.shape
    if values.device.type != "cpu":
        if stacked:
            return values * nn.functional.dropout(values.new_ones(shape), probability)
        return nn.functional.dropout(values, probability)
    count, dropped = shape.numel(), min(round(probability * 2**16), 2**16 - 1)
    words = torch.empty(-(-count // 4), dtype=torch.int64).random_(-(2**63), None)
    kept = words.numpy().view(np.uint16)[:count] >= dropped
    factors = torch.from_numpy(kept * np.float32(2**16 / (2**16 - dropped)))
    return values * factors.view(shape)


def hidden_sizes(width: int | Sequence[int], depth: int | None) -> list[int]:
    if not isinstance(width, list | tuple):
        sizes = [width] * (2 if depth is None else depth)
    elif depth is None or depth == len(width):
        sizes = list(width)
    else:
        raise ExperimentError(
            f"model.params.width lists {len(width)} layers, but depth is {depth}. Leave depth out.",
            key="model.params.width",
        )
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ExperimentError(
            f"model.params.width is {width!r}. Use a positive whole number, or a list of them.",
            key="model.params.width",
        )
    return sizes  # type: ignore[return-value]
