"""One of torch's optimizers, with a learning rate and a weight decay for each row of a stack."""

from collections.abc import Sequence

import torch
from torch import Tensor

from feedline.tabular.training.config import TrialConfig
from feedline.tabular.training.fused.stack import NotFusable
from feedline.tabular.training.optimizers import (
    build_optimizer,
    optimizer_defaults,
    optimizer_settings,
)

# These treat each value by itself, and move it in proportion to the learning rate.
_FUSABLE = ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD")


def require_fusable(config: TrialConfig) -> None:
    name = config.optimizer["name"]
    if name not in _FUSABLE:
        raise NotFusable(f"{name} cannot keep the members apart")
    if config.optimizer.get("maximize"):
        raise NotFusable("the optimizer maximizes")


class RowOptimizer:
    """torch's optimizer moves a matrix of zeros at rate 1. Each row then scales its move."""

    def __init__(self, configs: Sequence[TrialConfig], weights: Tensor) -> None:
        name, keywords = optimizer_settings(configs[0])
        rows = [optimizer_defaults(name) | optimizer_settings(config)[1] for config in configs]
        rates, decays = (
            torch.tensor([[row[key]] for row in rows]).to(weights) for key in ("lr", "weight_decay")
        )
        self._weights, self._clip = weights, configs[0].clip
        self._rates, self._decays = rates, decays if decays.any() else None
        self._decoupled = name == "AdamW" or keywords.get("decoupled_weight_decay", False)
        self._moves = torch.zeros_like(weights)
        neutral = {**keywords, "name": name, "lr": 1.0, "weight_decay": 0.0}
        self.inner = build_optimizer(
            configs[0].model_copy(update={"optimizer": neutral}), [self._moves]
        )

    def step(self, gradients: Tensor, rate: float) -> None:
        """Update the weights at `rate` times each row's learning rate. Overwrites `gradients`."""
        if self._clip is not None:
            norms = torch.linalg.vector_norm(gradients, dim=1, keepdim=True)
            gradients *= (self._clip / (norms + 1e-6)).clamp(max=1)  # As in clip_grad_norm_.
        if self._decays is not None and not self._decoupled:
            gradients.addcmul_(self._weights, self._decays)
        self._moves.zero_().grad = gradients
        self.inner.step(lambda: gradients, rate)
        if self._decays is not None and self._decoupled:
            self._moves.addcmul_(self._weights, self._decays, value=-rate)
        self._weights.addcmul_(self._moves, self._rates)
