"""A fixed model of what a convolution costs at each sparsity, so that pruning is reproducible."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import nn

from convswap.compress.prune.masks import Quads, Quota

_WINOGRAD_MIN_CHANNELS = 16
_SPARSE_MIN_CHANNELS = 8
# A 1x1 layer on a large map waits for memory, however few its weights.
_POINTWISE_FLOOR_BY_MAP_SIDE: dict[float, float] = {28: 0.0, 56: 0.3}


@dataclass(frozen=True)
class KernelCosts:
    """In units of the layer's time as a dense, direct convolution."""

    sparse_overhead: float
    sparse_per_density: float
    winograd_by_map_side: Mapping[float, float]
    span: int | None = None  # of channels, if the sparse kernel needs its zeros in `Quads`
    row_winograd: float = 1.0  # for a Conv1d
    least_sparsity: float = 0.1  # at which the built-in rules propose the sparse kernel

    def of(self, conv: nn.Conv1d | nn.Conv2d, pixels: float, sparsity: np.ndarray) -> np.ndarray:
        """The time of the fastest implementation at each sparsity, in dense multiply-adds."""
        dense = 1.0
        if _suits_winograd(conv):
            in_row = isinstance(conv, nn.Conv1d)
            dense = self.row_winograd if in_row else _look_up(self.winograd_by_map_side, pixels)
        share = np.full_like(sparsity, dense, dtype=float)
        if gains_from_zeros(conv) and (self.span is None or conv.groups == 1):
            sparse = self.sparse_overhead + self.sparse_per_density * (1 - sparsity)
            share = np.minimum(share, sparse)
        if math.prod(conv.kernel_size) == 1:
            share = np.maximum(share, _look_up(_POINTWISE_FLOOR_BY_MAP_SIDE, pixels))
        return share * conv.weight.numel() * pixels

    def quota(self, conv: nn.Conv1d | nn.Conv2d, zeros: int) -> Quota:
        """These zeros, placed so that the sparse kernel can use them."""
        if self.span is None or conv.groups > 1:
            return zeros
        return Quads(zeros, self.span, conv.in_channels)


FLOAT_COSTS = KernelCosts(0.12, 1.15, {4: 1.0, 7: 0.65, 14: 0.42, 28: 0.37}, row_winograd=0.52)


def int8_costs(span: int, step_cost: float) -> KernelCosts:
    """`step_cost` is a sparse step's time over a dense one's."""
    return KernelCosts(0.08, step_cost, {7: 1.0, 14: 0.75, 28: 0.62}, span, least_sparsity=0.36)


def interpolate(table: Mapping[float, float], at: float) -> float:
    """Linearly between the table's rising keys, and level beyond them."""
    return float(np.interp(at, list(table), list(table.values())))


def gains_from_zeros(conv: nn.Conv1d | nn.Conv2d) -> bool:
    """False for stems and for depthwise and narrow-group layers, whose rows are too short."""
    return conv.in_channels // conv.groups >= _SPARSE_MIN_CHANNELS


def _suits_winograd(conv: nn.Conv1d | nn.Conv2d) -> bool:
    if isinstance(conv, nn.Conv1d):
        fits = conv.kernel_size[0] > 2 * conv.stride[0]
    else:
        fits = conv.kernel_size == (3, 3) and conv.stride == conv.dilation == (1, 1)
    channels = min(conv.in_channels, conv.out_channels)
    return fits and conv.groups == 1 and channels >= _WINOGRAD_MIN_CHANNELS


def _look_up(by_map_side: Mapping[float, float], pixels: float) -> float:
    return interpolate(by_map_side, math.sqrt(pixels))
