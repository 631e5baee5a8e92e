"""The random numbers that a transform gets."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from feedline.data.loader.devices import upload
from feedline.data.order.counter import Bits, bits_at
from feedline.data.order.inputs import whole
from feedline.data.order.steps import Step
from feedline.errors import ArgumentError

Shape = int | Sequence[int]


class Rng:
    """A source of random tensors whose first dimension is the batch's rows.

    A row's draws depend on the seed, the epoch, its place in the order and the number of the
    call. The batch size, the world size and the worker count change nothing.
    """

    def __init__(self, key: int, step: Step, device: torch.device | None = None) -> None:
        self._key, self._step, self._device = key, step, device
        self._row_keys: Bits | None = None
        self._calls = 0

    def uniform(self, shape: Shape) -> torch.Tensor:
        """Draw float32 values uniformly from [0, 1)."""
        top = (self._bits(shape) >> np.uint64(40)).view(np.int64).astype(np.float32)
        top *= np.float32(2.0**-24)
        return self._tensor(top)

    def normal(self, shape: Shape) -> torch.Tensor:
        """Draw float32 values of mean 0 and deviation 1, equal on all machines up to rounding."""
        # Box and Muller's method, in NumPy: torch's vector and scalar loops round differently, so
        # a value would depend on its place in the batch.
        bits = self._bits(shape)
        radius = (bits >> np.uint64(24)).view(np.int64).astype(np.float32)
        radius += np.float32(0.5)
        radius *= np.float32(2.0**-40)
        radius = np.sqrt(np.float32(-2) * np.log(radius))
        angle = (bits & np.uint64(0xFFFFFF)).view(np.int64).astype(np.float32)
        angle *= np.float32(math.tau * 2.0**-24)
        return self._tensor(radius * np.cos(angle))

    def integers(self, low: int, high: int, shape: Shape) -> torch.Tensor:
        """Draw int64 values uniformly from [`low`, `high`)."""
        low, high = whole("low", low), whole("high", high)
        if not -(2**63) <= low < high <= 2**63 or high - low >= 2**64:
            raise ArgumentError(
                f"rng.integers needs low below high, within int64, but got {low} and {high}."
            )
        bits, span = self._bits(shape), high - low
        # The values past the last whole multiple of the span would favour the low numbers.
        while (uneven := bits > np.uint64(2**64 - 2**64 % span - 1)).any():
            bits[uneven] = bits_at(self._key, bits[uneven])
        return self._tensor((bits % np.uint64(span)).view(np.int64) + np.int64(low))

    def _bits(self, shape: Shape) -> Bits:
        sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
        sizes = tuple(whole("Each size in a shape", size, 0) for size in sizes)
        if sizes[:1] != (count := len(self._step.rows),):
            raise ArgumentError(
                f"rng was asked for the shape {sizes}, but the batch has {count} rows. "
                f"Draws belong to rows, so begin the shape with {count}."
            )
        if self._row_keys is None:
            self._row_keys = self._step.row_keys(self._key)
        self._calls += 1
        call_keys = bits_at(self._row_keys, np.array([self._calls]))
        return bits_at(call_keys[:, None], np.arange(math.prod(sizes[1:]))).reshape(sizes)

    def _tensor(self, values: NDArray[Any]) -> torch.Tensor:
        tensor = torch.from_numpy(values)
        return tensor if self._device is None else upload(tensor, self._device)
