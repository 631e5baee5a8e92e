"""Embeddings of numbers, which let a network follow steps and bends as a tree's splits do.

The ideas are those of Gorishniy and others, "On Embeddings for Numerical Features in Tabular Deep
Learning" (2022), and of Holzmüller and others, "Better by Default" (2024).
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

_SIZE = 6
_COSINES = 6
_FREQUENCY_RANGE = 50
"""A number's cosines span this factor: slow ones follow bends, and fast ones single out values."""
_FULL_SIZE_UP_TO = 24
"""Beyond this many numbers, their embeddings get smaller, so that the cost grows slowly."""


class NumberEmbeddings(nn.Module):
    """Maps each number's piecewise-linear bins, and a few cosines of it, to a small vector.

    Numbers come as `[..., count, rows]`. Each is first centred on its median, scaled by its
    quartile range, and squashed to within 3 of zero, so that outliers weigh little.
    """

    centres: Tensor
    spreads: Tensor
    bin_slopes: Tensor
    bin_offsets: Tensor

    def __init__(self, count: int, bins: int, frequency: float) -> None:
        super().__init__()
        shrink = min(_FULL_SIZE_UP_TO / count, 1)
        size, cosines, bins = (max(round(n * shrink), 1) for n in (_SIZE, _COSINES, bins))
        self.out_features = count * (1 + size)
        self.register_buffer("centres", torch.zeros(count, 1))
        self.register_buffer("spreads", torch.ones(count, 1))
        self.register_buffer("bin_slopes", torch.ones(count, bins, 1))
        self.register_buffer("bin_offsets", torch.zeros(count, bins, 1))
        spaced = (torch.arange(cosines)[:, None] + torch.rand(count, cosines, 1)) / cosines
        self.frequencies = nn.Parameter(frequency / _FREQUENCY_RANGE**spaced)
        self.phases = nn.Parameter(torch.rand(count, cosines, 1))
        self.of_bins = nn.Parameter(torch.zeros(count, size, bins))
        self.of_cosines = nn.Parameter(torch.randn(count, size, cosines) * 0.4 / math.sqrt(cosines))

    @torch.no_grad()
    def fit(self, numbers: Tensor) -> None:
        """Take the scales and the bins from a sample on the CPU."""
        values = np.sort(numbers.numpy(), axis=1)
        self.centres.copy_(torch.from_numpy(np.median(values, axis=1, keepdims=True)))
        self.spreads.copy_(torch.tensor([[_spread(column)] for column in values]))
        squashed = self._squashed(torch.from_numpy(values).to(self.centres)).cpu().numpy()
        slopes, offsets = np.zeros((2, *self.bin_slopes.shape[:2]))
        for index, column in enumerate(squashed):
            edges = _bin_edges(column, slopes.shape[1])
            widths = np.diff(edges)
            slopes[index, : len(widths)] = 1 / widths
            offsets[index, : len(widths)] = -edges[:-1] / widths - 0.5
        self.bin_slopes.copy_(torch.from_numpy(slopes[..., None]))
        self.bin_offsets.copy_(torch.from_numpy(offsets[..., None]))

    def _squashed(self, numbers: Tensor) -> Tensor:
        scaled = ((numbers - self.centres) / self.spreads).clamp(-1e6, 1e6)
        return scaled * (1 + scaled.square() / 9).rsqrt()

    def forward(self, numbers: Tensor) -> list[Tensor]:
        """Return the squashed numbers and their embeddings: `out_features` rows in all."""
        squashed = self._squashed(numbers)
        each = squashed[..., None, :]
        # Not addcmul, which is not vectorised when two of its operands are broadcast.
        bins = (each * self.bin_slopes).add_(self.bin_offsets).clamp_(-0.5, 0.5)
        cosines = (each * (self.frequencies * math.tau)).add_(self.phases * math.tau).cos()
        return [squashed, (self.of_bins @ bins + self.of_cosines @ cosines).flatten(-3, -2)]


def _spread(values: np.ndarray) -> float:
    """Return the quartile range of sorted values, or of the distinct ones if most are equal."""
    for some in (values, np.unique(values)):
        low, high = np.interp([0.25, 0.75], np.linspace(0, 1, len(some)), some)
        if high > low:
            return float(high - low)
    return 1.0


def _bin_edges(values: np.ndarray, bins: int) -> np.ndarray:
    """Return the edges of at most `bins` bins for sorted values.

    Half follow the rows and half the distinct values, which keeps a column of mostly zeros from
    spending all its bins there.
    """
    distinct = np.unique(values.round(3))  # A narrower bin would magnify rounding errors.
    if len(distinct) <= bins + 1:
        return distinct
    by_rows = values[np.linspace(0, len(values) - 1, bins // 2 + 1).astype(int)].round(3)
    by_rows = np.unique(by_rows)
    rest = np.setdiff1d(distinct, by_rows)
    places = (np.arange(bins + 1 - len(by_rows)) + 0.5) / (bins + 1 - len(by_rows))
    return np.union1d(by_rows, rest[(places * len(rest)).astype(int)])
