"""An exponential moving average (EMA) of a model's weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor


class WeightAverage:
    """Follows `weights`, or continues from `saved` values. Without a `decay` it does nothing.

    At first the decay is smaller, so that the initial weights are soon forgotten.
    """

    def __init__(
        self, weights: Sequence[Tensor], decay: float | None, saved: Sequence[Tensor] = ()
    ) -> None:
        self._weights = [tensor.detach() for tensor in weights] if decay else []
        self._least_share = 1 - (decay or 0)
        self.values = [
            value.to(tensor, copy=True)
            for tensor, value in zip(self._weights, saved or self._weights, strict=False)
        ]

    def update(self, steps_taken: int) -> None:
        share = max(self._least_share, 4 / (steps_taken + 3))
        for value, tensor in zip(self.values, self._weights, strict=True):
            value.lerp_(tensor, share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, the weights are their averages."""
        own = [tensor.clone() for tensor in self._weights]
        self._assign(self.values)
        try:
            yield
        finally:
            self._assign(own)

    def _assign(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self._weights, values, strict=True):
            tensor.copy_(value)
