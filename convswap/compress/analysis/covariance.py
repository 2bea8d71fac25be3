"""The covariance of a layer's input patches, as blocks along a diagonal."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from convswap.compress.analysis.moments import product

_LARGEST_SOLVED = 256


@dataclass(frozen=True)
class Covariance:
    """Exact, with a block for each group, or approximate, with one for each spatial frequency.

    A feature map's statistics are much the same everywhere, so within a patch its frequencies
    hardly correlate. Leaving that out makes a 3x3 layer's products 9 times cheaper.
    """

    blocks: Tensor
    waves: Tensor | None = None  # `[frequency, position in the kernel]`, orthonormal

    @property
    def width(self) -> int:
        return self.blocks.shape[1]

    def variances(self) -> Tensor:
        """`[group, 1, tap]`"""
        diagonals = self.blocks.diagonal(dim1=1, dim2=2).clamp_min(0).unsqueeze(1)
        if self.waves is None:
            return diagonals
        return diagonals.mean(0, keepdim=True).repeat(1, 1, len(self.waves))

    def among(self, taps: Tensor) -> Tensor:
        """`[group, tap, tap]`, for taps that are the same channels at every position."""
        if self.waves is None:
            return self.blocks[:, taps][:, :, taps]
        channels = taps[: len(taps) // len(self.waves)]
        blocks = self.blocks[:, channels][:, :, channels]
        pairs = self.waves[:, :, None] * self.waves[:, None]
        return torch.einsum("fpq,fcd->pcqd", pairs, blocks).reshape(1, len(taps), -1)

    def divided(self, scale: Tensor) -> Covariance:
        """Of the patches over `scale`, which is a function of `variances`."""
        scale = scale[:, :, : self.width]
        return replace(self, blocks=(self.blocks / scale).div_(scale.mT))

    def plus(self, variance: float) -> Covariance:
        blocks = self.blocks.clone()
        blocks.diagonal(dim1=1, dim2=2).add_(variance)
        return replace(self, blocks=blocks)

    def inverse(self) -> Covariance:
        upper = _inverted(torch.linalg.cholesky(self.blocks)).mT.contiguous()
        return replace(self, blocks=product(upper, upper))

    def times(self, rows: Tensor) -> Tensor:
        """`rows @ covariance`, for rows shaped `[group, row, tap]`."""
        if self.waves is None:
            return product(rows, self.blocks)
        bent = product(by_frequency(rows, self.waves), self.blocks)
        return (self.waves.T @ bent.transpose(0, 1)).view(rows.shape)


def _inverted(lower: Tensor) -> Tensor:
    """By halves, so that most of the work is in products. LAPACK's inverse keeps to one thread."""
    size, half = lower.shape[1], lower.shape[1] // 2
    if size <= _LARGEST_SOLVED:
        identity = torch.eye(size, dtype=lower.dtype, device=lower.device)
        return torch.linalg.solve_triangular(lower, identity, upper=False)
    first, second = _inverted(lower[:, :half, :half]), _inverted(lower[:, half:, half:])
    inverse = lower.new_zeros(lower.shape)
    inverse[:, :half, :half], inverse[:, half:, half:] = first, second
    inverse[:, half:, :half] = -product(second, product(first.mT, lower[:, half:, :half]))
    return inverse


def cosine_waves(height: int, width: int) -> Tensor:
    def along(size: int) -> Tensor:
        steps = torch.arange(size, dtype=torch.float32)
        return F.normalize(torch.cos(math.pi / size * steps[:, None] * (steps + 0.5)), dim=1)

    return torch.kron(along(height), along(width))


def by_frequency(rows: Tensor, waves: Tensor) -> Tensor:
    """From `[1, row, tap]` to `[frequency, row, channel]`."""
    return (waves @ rows.reshape(rows.shape[1], len(waves), -1)).transpose(0, 1)
